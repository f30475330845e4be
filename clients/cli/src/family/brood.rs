//! Profiles workers that end too soon to be attached to, by following one after another.
//!
//! Each round waits for a worker that has inherited the parent's latest counting copy, samples it
//! from its birth on, and reads its counts as it exits. By then its work has left the stack, so the
//! samples on the way are what finds that. Nothing that it reports reaches the parent unvetted.

use super::tree::{self, Id};
use super::vet::Instructions;
use crate::attach::{self, Sample, Subject, TargetStore, Watch};
use anyhow::{Context, Result};
use dynopt_counter::{Brood, Reading, Store};
use dynopt_optimizer::{Profile, Program};
use dynopt_process::{Error, Target};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::time::{Duration, Instant};

const BIRTH_PATIENCE: Duration = Duration::from_secs(2);
/// After so many waits in vain, the load has ended.
const MAX_MISSES: u32 = 4;
/// So many workers in a row may get away.
const MAX_ESCAPES: u32 = 200;
/// A worker is followed until it ends, or has used about this much CPU time. The clock on the wall
/// would not do: it may first have to wait for a request, or for a CPU.
const ENOUGH_WORK: Duration = Duration::from_millis(30);
const LONGEST_FOLLOWED: Duration = Duration::from_secs(1);
/// The gaps between samples start at about this and grow, so that a life of any length gets a few.
const FIRST_GAP: Duration = Duration::from_micros(100);
const GAP_GROWTH: u32 = 3;
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// A round takes a worker's birth, where in one process it takes a few milliseconds.
const SLOWNESS: u32 = 10;

struct Follower<'a> {
    parent: &'a Target,
    instructions: Instructions<'a>,
    store: Brood<TargetStore<'a>>,
    cores: u32,
    /// Of the last worker.
    samples: RefCell<Vec<Sample>>,
    /// The part of the last round that slowed nobody.
    spared: Cell<Duration>,
    /// Rounds since the last birth, and births since a worker was last read.
    misses: Cell<u32>,
    escapes: Cell<u32>,
}

/// What was seen of one worker, not yet vetted.
#[derive(Default)]
struct Life {
    samples: Vec<Sample>,
    readings: Vec<Reading>,
    /// For how long it alone counted, and the CPU time that it used.
    alone: Duration,
    work: Duration,
}

/// Leaves the parent native.
pub fn profile(parent: &Target, watch: &Watch) -> Result<Profile> {
    let loaded = parent.modules()?;
    let program =
        Program { modules: &loaded.modules, memory: parent, generates_code: loaded.generates_code };
    let follower = Follower {
        parent,
        instructions: Instructions::new(program),
        store: Brood::new(TargetStore(parent)),
        cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        samples: RefCell::default(),
        spared: Cell::default(),
        misses: Cell::default(),
        escapes: Cell::default(),
    };
    attach::profile_through(parent, &follower, watch)
}

/// So that the samples do not fall in step with the workers, which all live much the same life.
fn about(time: Duration) -> Duration {
    time.mul_f64(0.5 + fastrand::f64())
}

impl Life {
    /// Neither later workers nor this one go on counting, since nobody would read them.
    fn follow(worker: &Target, parent: &Target, baselines: &[Reading]) -> Result<Self> {
        let (mut life, mut start) = (Self::default(), None);
        let (mut gap, enough) = (about(FIRST_GAP), about(ENOUGH_WORK));
        worker.follow(|thread, is_ending| {
            let start = *start.get_or_insert_with(|| {
                let _ = attach::switch_off(parent);
                Instant::now()
            });
            life.alone = start.elapsed();
            life.work = tree::cpu_time(worker.pid()).ok_or(Error::Exited)?;
            let is_last = is_ending || life.work >= enough || life.alone >= LONGEST_FOLLOWED;
            life.samples.push(Sample::of(worker, thread, is_last));
            if !is_last {
                let next = (gap * GAP_GROWTH).min(about(LONGEST_GAP));
                return Ok(Some(std::mem::replace(&mut gap, next)));
            }
            let readings = baselines.iter().map(|baseline| baseline.again(&TargetStore(worker)));
            life.readings = readings.collect::<Result<_, _>>().map_err(|_| Error::Exited)?;
            Ok(None)
        })?;
        let _ = attach::switch_off(worker);
        Ok(life)
    }
}

impl Follower<'_> {
    fn has_load(&self) -> bool {
        self.misses.get() < MAX_MISSES
    }

    /// The next worker to be forked.
    fn newborn(&self) -> Option<Id> {
        let (start, pid) = (Instant::now(), self.parent.pid());
        let (parent, mut known) =
            (tree::stat(pid)?, HashSet::<i32>::from_iter(tree::children(pid)));
        while start.elapsed() < BIRTH_PATIENCE && self.parent.is_alive() {
            let new = tree::children(pid).into_iter().filter(|&child| known.insert(child));
            let id = |child| tree::worker_of(&parent, child).map(|stat| Id::of(&stat));
            if let Some(worker) = new.filter_map(id).next() {
                return self.parent.is_alive().then_some(worker);
            }
            std::thread::sleep(
                (start.elapsed() / 16).clamp(Duration::from_micros(100), Duration::from_millis(5)),
            );
        }
        None
    }

    /// Takes the worker's samples, and adds what it counted beyond `baselines`.
    fn add(&self, life: Life, baselines: &[Reading]) -> Result<()> {
        let vet = |sample: Sample| {
            // A pc that is in a copy, or forged, gives way to one that means nothing.
            let pc = Some(sample.pc).filter(|&pc| self.instructions.start_at(pc));
            Sample { pc: pc.unwrap_or_default(), running: false, ..sample }
        };
        self.samples.replace(life.samples.into_iter().map(vet).collect());

        let pairs = || baselines.iter().zip(&life.readings);
        let claims = pairs()
            .flat_map(|(baseline, now)| baseline.claims(now, |at| self.instructions.start_at(at)));
        let (claims, parent): (Vec<_>, _) = (claims.collect(), self.parent);
        if !claims.is_empty() {
            parent
                .pause(|_| {
                    Ok(claims.iter().try_for_each(|claim| claim.stake(&TargetStore(parent))))
                })?
                .0?;
        }
        Ok(pairs().try_for_each(|(baseline, now)| self.store.add(baseline, now))?)
    }
}

impl Subject for Follower<'_> {
    fn store(&self) -> &dyn Store {
        &self.store
    }

    fn load(&self) -> f64 {
        self.has_load().into()
    }

    fn stops_anywhere(&self) -> bool {
        false
    }

    fn slowness(&self) -> u32 {
        if self.has_load() { SLOWNESS } else { 0 }
    }

    fn sample(&self, _stale: bool) -> Result<Vec<Sample>> {
        Ok(self.samples.take())
    }

    /// A worker that gets away only makes for an empty round.
    fn run_for(&self, _: Duration) -> Result<()> {
        let areas = attach::counting_areas(self.parent)?.into_iter();
        let baselines: Vec<_> =
            areas.map(|area| self.store.baseline(area)).collect::<Result<_, _>>()?;
        let start = Instant::now();
        let worker = self.has_load().then(|| self.newborn()).flatten();
        self.spared.set(start.elapsed());
        self.misses.set(if worker.is_some() { 0 } else { self.misses.get() + 1 });
        let Some(worker) = worker else { return Ok(()) };

        let follow = || Life::follow(&worker.open()?, self.parent, &baselines);
        let outcome = follow().and_then(|life| {
            let spared = life.alone.saturating_sub(life.work / self.cores);
            self.spared.set(self.spared.get() + spared);
            self.add(life, &baselines)
        });
        self.escapes.set(if outcome.is_ok() { 0 } else { self.escapes.get() + 1 });
        match self.escapes.get() {
            ..MAX_ESCAPES => Ok(()),
            _ => outcome.context(format!("none of {MAX_ESCAPES} new workers could be followed")),
        }
    }

    fn cost(&self, took: Duration) -> Duration {
        took.saturating_sub(self.spared.get())
    }
}
