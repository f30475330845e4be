//! Finds the threads that work, and stops single ones for a moment to see where they are.

use super::areas::TargetStore;
use super::profiler::{Step, Watch};
use anyhow::{Result, ensure};
use dynopt_counter::Store;
use dynopt_optimizer::Addr;
use dynopt_process::{Error, Target, Thread};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

/// A process works once it has used this much CPU time at this share of a core, or more.
/// An idle MySQL's timers use half as much, and 100 simple queries a second twice as much.
const MIN_WORK: Duration = Duration::from_millis(10);
pub const MIN_LOAD: f64 = 0.01;
/// The load is read this often. It rises at once, and falls to no less than this share each time.
const LOAD_INTERVAL: Duration = Duration::from_millis(100);
const LOAD_DECAY: f64 = 0.8;
const THREADS_PER_SAMPLE: usize = 2;
const PAGE: u64 = 4096;
/// How much of a stack is searched above its pointer, and below it, where finished calls linger.
const LIVE_STACK: u64 = 32 * PAGE;
const STALE_STACK: u64 = 8 * PAGE;

pub struct Sample {
    pub pc: Addr,
    /// Whether the thread was running its own code, and not in a system call.
    pub running: bool,
    /// Its thread had run on when this was read, so the words are only hints.
    pub stack: Vec<u8>,
}

/// Whose execution is counted: the target's own, or that of processes that it forks.
pub trait Subject {
    /// Where the counting copy is written and its counts are read.
    fn store(&self) -> &dyn Store;
    /// The cores' worth of CPU time that it uses.
    fn load(&self) -> f64;
    /// A few threads, and with `stale` also the part of their stacks where finished calls linger.
    fn sample(&self, stale: bool) -> Result<Vec<Sample>>;
    /// Whether a sample can find a thread running, and not only in a system call.
    fn stops_anywhere(&self) -> bool {
        true
    }
    /// How many times longer than usual its rounds may go on.
    fn slowness(&self) -> u32 {
        1
    }
    /// Lets it run while counting is on.
    fn run_for(&self, time: Duration) -> Result<()> {
        thread::sleep(time);
        Ok(())
    }
    /// For how long the last run, which `took` that long, was in the way of the whole machine.
    fn cost(&self, took: Duration) -> Duration {
        took
    }
}

/// One process as a [`Subject`].
pub struct Sampler<'a> {
    store: TargetStore<'a>,
    load: Cell<f64>,
    /// When the load was last read, and the CPU time then.
    reading: Cell<(Instant, Duration)>,
    threads: RefCell<Threads>,
}

struct Threads {
    /// Each one's time on a CPU at the last survey, in nanoseconds.
    times: HashMap<i32, u64>,
    /// Those that ran between the last two surveys, with the running sum of their times.
    active: Vec<(i32, u64)>,
    next_survey: Instant,
}

fn cpu_time(target: &Target) -> Result<Duration> {
    let time = clock_getcpuclockid(Pid::from_raw(target.pid())).and_then(clock_gettime);
    Ok(time.ok().filter(|_| target.is_alive()).ok_or(Error::Exited)?.into())
}

impl<'a> Sampler<'a> {
    /// Neither stops nor changes the target.
    pub fn wait_for_load(target: &'a Target, watch: &Watch) -> Result<Self> {
        let mut threads =
            Threads { times: HashMap::new(), active: Vec::new(), next_survey: Instant::now() };
        threads.survey(target)?;
        let (start, mut told) = (Instant::now(), false);
        let mut since = (start, cpu_time(target)?);
        loop {
            thread::sleep(Duration::from_millis(20));
            watch.check()?;
            let now = (Instant::now(), cpu_time(target)?);
            let (elapsed, work) = (now.0 - since.0, now.1.saturating_sub(since.1));
            let load = work.div_duration_f64(elapsed);
            if (work >= MIN_WORK && load >= MIN_LOAD) || watch.patience.is_zero() {
                threads.survey(target)?;
                let (load, reading, threads) = (load.into(), now.into(), threads.into());
                return Ok(Self { store: TargetStore(target), load, reading, threads });
            }
            if elapsed.mul_f64(MIN_LOAD) > MIN_WORK {
                since = now;
            }
            ensure!(
                start.elapsed() < watch.patience,
                "it is idle: for {} s it used under {}% of a core; attach again under load, or with --wait 0",
                watch.patience.as_secs_f64(),
                100.0 * MIN_LOAD
            );
            if start.elapsed() > Duration::from_secs(1) && !std::mem::replace(&mut told, true) {
                (watch.progress)(Step::Waiting);
            }
        }
    }
}

impl Sample {
    pub fn of(target: &Target, Thread { registers, .. }: Thread, stale: bool) -> Self {
        let stack = Self::stack(target, registers.rsp, stale);
        Self { pc: Addr(registers.rip), running: (registers.orig_rax as i64) < 0, stack }
    }

    fn stack(target: &Target, sp: u64, stale: bool) -> Vec<u8> {
        let start = (sp / 8 * 8).saturating_sub(if stale { STALE_STACK } else { 0 });
        let mut stack = Vec::new();
        for page in (start / PAGE * PAGE..sp.saturating_add(LIVE_STACK)).step_by(PAGE as usize) {
            let mut bytes = [0; PAGE as usize];
            match target.read_raw(Addr(page), &mut bytes) {
                Ok(()) => stack.extend(&bytes[start.saturating_sub(page) as usize..]),
                Err(_) if page > sp => break,
                Err(_) => {}
            }
        }
        stack
    }
}

impl Subject for Sampler<'_> {
    fn store(&self) -> &dyn Store {
        &self.store
    }

    fn load(&self) -> f64 {
        let (then, used) = self.reading.get();
        if then.elapsed() >= LOAD_INTERVAL
            && let Ok(time) = cpu_time(self.store.0)
        {
            let recent = time.saturating_sub(used).div_duration_f64(then.elapsed());
            self.load.set(recent.max(LOAD_DECAY * self.load.get()));
            self.reading.set((Instant::now(), time));
        }
        self.load.get()
    }

    fn sample(&self, stale: bool) -> Result<Vec<Sample>> {
        let target = self.store.0;
        let stopped = target.sample(&self.threads.borrow_mut().choose(target)?)?;
        Ok(stopped.into_iter().map(|thread| Sample::of(target, thread, stale)).collect())
    }
}

impl Threads {
    /// The times only guide the choice of threads, so a reused pid would do no harm here.
    fn survey(&mut self, target: &Target) -> Result<()> {
        let start = Instant::now();
        let (mut active, mut times, mut sum) = (Vec::new(), HashMap::new(), 0u64);
        for tid in target.threads()? {
            let text = fs::read_to_string(format!("/proc/{}/task/{tid}/schedstat", target.pid()));
            let time = text.ok().and_then(|text| text.split(' ').next()?.parse::<u64>().ok());
            // A kernel that keeps no such times makes all threads equal.
            let gained = time.filter(|&time| time > 0).map_or(1, |time| {
                times.insert(tid, time);
                time.saturating_sub(self.times.get(&tid).copied().unwrap_or(0))
            });
            sum = sum.saturating_add(gained);
            active.extend((gained > 0).then_some((tid, sum)));
        }
        self.times = times;
        if !active.is_empty() {
            self.active = active;
        }
        self.next_survey = Instant::now() + (50 * start.elapsed()).max(Duration::from_millis(200));
        Ok(())
    }

    /// A few threads, each drawn as often as it runs.
    fn choose(&mut self, target: &Target) -> Result<Vec<i32>> {
        if Instant::now() >= self.next_survey {
            self.survey(target)?;
        }
        let Some(&(_, total)) = self.active.last() else { return Ok(Vec::new()) };
        let thread = |draw| self.active[self.active.partition_point(|thread| thread.1 <= draw)].0;
        let mut chosen: Vec<i32> =
            (0..THREADS_PER_SAMPLE).map(|_| thread(fastrand::u64(..total))).collect();
        chosen.sort_unstable();
        chosen.dedup();
        Ok(chosen)
    }
}
