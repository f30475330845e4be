//! The controller's side of `drrun -c libdynopt.so`.
//!
//! The client starts this command before the program runs. It checks the options, waits for load,
//! reads the counts from shared memory, orders the detach, and optimizes each process that has
//! detached. If it exits or dies at any point, the program detaches and runs on natively.

mod counts;
mod family;
mod link;
mod load;
mod log;
mod options;
mod state;

pub use state::{Launched, state};

use crate::controller::{self, Source};
use anyhow::{Context, Result};
use counts::Counts;
use dynopt_optimizer::{Addr, Memory, Program};
use dynopt_process::Target;
use dynopt_profile::Saved;
use dynopt_protocol::{Phase, RUN, Stage};
use family::{Family, Process};
use link::Link;
use load::{Activity, Detector, Step};
use log::Log;
use options::{LaunchOptions, Mode};
use std::ffi::OsString;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How often the controller looks at the program when nothing wakes it.
const TICK: Duration = Duration::from_millis(50);

/// The controller of a launch, which libdynopt.so starts
#[derive(clap::Args)]
pub struct Args {
    /// The client's options
    #[arg(last = true)]
    options: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let mut link = Link::inherit().context("only libdynopt.so can start this command")?;
    let (options, log) = match options::parse(args.options) {
        Ok(parsed) => parsed,
        Err(status) => return link.answer(status),
    };
    let header = link.header;
    if options.mode == Mode::Cache {
        header.phase.set(Phase::Cached);
        return link.answer(RUN);
    }
    link.guard()?;
    let family = Family::new(header, link.inode);
    let mut launch = Launch { link, options, log, family };
    let outcome = if launch.options.optimizer.profile.is_empty() {
        launch.profile()
    } else {
        launch.replay()
    };
    if let Err(error) = &outcome {
        launch.log.write(format_args!("not optimized: {error:#}"));
        launch.link.set_reason(&format!("{error:#}"));
        header.phase.set(Phase::Declined);
        launch.link.order_detach();
        launch.link.answer(RUN)?;
    }
    Ok(())
}

/// The memory of a process that has no redirects yet, read without looking for any.
struct Unpatched<'a>(&'a Target);

impl Memory for Unpatched<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> bool {
        self.0.read_raw(at, into).is_ok()
    }
}

struct Launch {
    link: Link,
    options: LaunchOptions,
    log: Log,
    family: Family,
}

impl Launch {
    /// Optimizes from saved profiles, while the client holds the program at its start.
    fn replay(&mut self) -> Result<()> {
        self.link.header.phase.set(Phase::Replaying);
        self.link.answer(RUN)?;
        let mut attempt = || loop {
            self.family.refresh()?;
            if let Some(process) = self.family.next_detached() {
                return optimize(process, |_| Source::Saved, &self.options, &self.log);
            } else if self.family.is_over() {
                return Ok(());
            }
            self.link.wait(TICK);
        };
        let outcome = attempt();
        if let Err(error) = &outcome {
            let files: Vec<_> =
                self.options.optimizer.profile.iter().map(|path| path.to_string_lossy()).collect();
            eprintln!(
                "dynopt: not using {}: {error:#}; the program runs natively",
                files.join(", ")
            );
        }
        outcome
    }

    fn profile(&mut self) -> Result<()> {
        let header = self.link.header;
        self.family.refresh()?;
        if self.options.optimizer.save_profile.is_none() {
            header.save_at_exit.store(0, SeqCst);
        }
        header.phase.set(Phase::Waiting);
        self.link.answer(RUN)?;
        self.link.close_streams()?;
        let Some(counts) = self.count()? else { return Ok(()) };
        self.save(&counts);
        header.phase.set(Phase::Optimizing);
        self.link.order_detach();
        self.log.write(format_args!("profiled {} blocks; detaching", counts.blocks()));
        while !self.family.is_over() {
            if let Some(process) = self.family.next_detached() {
                let source = |target: &Target| Source::Fresh(counts.profile(&Unpatched(target)));
                match optimize(process, source, &self.options, &self.log) {
                    Ok(()) => self.family.adopt_missed_children(),
                    Err(error) => self.log.write(format_args!("not optimized: {error:#}")),
                }
            } else {
                self.link.wait(TICK * 10);
            }
            self.family.refresh()?;
        }
        Ok(())
    }

    /// Waits for load and counts under it. `None` if every process has gone before that is over.
    fn count(&mut self) -> Result<Option<Counts>> {
        let (header, counters) = (self.link.header, self.link.counters);
        let mut naps = 0;
        let mut detector = Detector::new(self.options.warmup, self.options.duration);
        let (started, mut before, mut inspected, mut may_listen) =
            (Instant::now(), Counts::default(), None, None);
        loop {
            self.family.refresh()?;
            if header.members[0].stage.get() == Stage::Exiting
                && header.save_at_exit.load(SeqCst) != 0
            {
                self.save(&Counts::read(counters));
            }
            // A process that has left by itself stays native: its status says why.
            while let Some(process) = self.family.next_detached() {
                process.settle();
            }
            if self.family.is_over() {
                return Ok(None);
            }
            // A runtime that cannot be optimized may also arrive later, in a library.
            let modules = header.modules_loaded.load(SeqCst);
            if header.inspect.load(SeqCst) != 0 || inspected.is_some_and(|seen| seen != modules) {
                inspected = Some(modules);
                self.family.inspect()?;
                Link::release(&header.inspect);
            }
            // Not even `-warmup 0` begins before the libraries are loaded.
            if inspected.is_none() {
                self.link.wait(TICK);
                continue;
            }
            naps += u64::from(!self.family.is_runnable());
            let activity = Activity {
                naps,
                time: started.elapsed(),
                cpu: self.family.cpu(),
                requests: header.requests.load(SeqCst),
                blocks: counters.blocks().len() as u64,
                execs: header.execs.load(SeqCst).into(),
            };
            let awaits_clients = || {
                let listens = header.listens.load(SeqCst) != 0;
                header.accepts.load(SeqCst) == 0
                    && (listens || *may_listen.get_or_insert_with(|| self.family.may_listen()))
            };
            let has_counts = || Counts::read(counters).since(&before).blocks() > 0;
            match detector.observe(activity, awaits_clients, has_counts) {
                Step::Continue => {}
                Step::Begin => {
                    if self.options.warmup != Some(Duration::ZERO) {
                        before = Counts::read(counters);
                    }
                    header.phase.set(Phase::Profiling);
                    self.log.write(format_args!("profiling"));
                }
                Step::Abandon => {
                    header.phase.set(Phase::Waiting);
                    self.log.write(format_args!("the load has stopped; waiting for more"));
                }
                Step::Finish => return Ok(Some(Counts::read(counters).since(&before))),
            }
            self.link.wait(TICK);
        }
    }

    /// Saves the profile if that was asked for, while the program cannot exit. A failure is only logged.
    fn save(&mut self, counts: &Counts) {
        let save = |target: &Target, path| {
            let loaded = target.modules()?;
            let program = Program {
                modules: &loaded.modules,
                memory: &Unpatched(target),
                generates_code: loaded.generates_code,
            };
            Saved::capture(&counts.profile(program.memory), &program)?.save(path)
        };
        if let (Some(path), Some(process)) =
            (self.options.optimizer.save_profile.take(), self.family.busiest())
        {
            match save(&process.target, &path) {
                Ok(()) => self.log.write(format_args!("saved {}", path.display())),
                Err(error) => self.log.write(format_args!("not saved: {error:#}")),
            }
        }
        Link::release(&self.link.header.save_at_exit);
    }
}

/// Optimizes a process that has detached, and is done with it either way.
fn optimize(
    process: &mut Process,
    source: impl FnOnce(&Target) -> Source,
    options: &LaunchOptions,
    log: &Log,
) -> Result<()> {
    let times = process.detach_times().map(|times| times.map(controller::milliseconds));
    let (target, detach) = (&process.target, times.map(|[pause, _]| pause));
    let outcome = controller::optimize(target, source(target), &options.optimizer).and_then(|report| {
        log.write(format_args!(
            "{}, pid: {}, dynimized; planned in {} ms; threads stopped for {} ms to detach and {} ms to install",
            target.name(),
            target.pid(),
            report.plan_ms,
            detach.unwrap_or_default(),
            report.pause_ms,
        ));
        controller::amend(target, |report| {
            report.detach_pause_ms = detach;
            report.detach_ms = times.map(|[_, whole]| whole);
        })
    });
    process.settle();
    outcome
}
