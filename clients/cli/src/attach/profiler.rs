//! Drives the counting copy: seeds it, lets it grow until little escapes it, then measures.
//!
//! Counting slows a thread down, so in a busy target it runs in short bursts with rests between.

use super::areas;
use super::pace;
use super::sampler::{MIN_LOAD, Sample, Subject};
use anyhow::{Result, ensure};
use dynopt_counter::{Counter, Round, is_copyable};
use dynopt_optimizer::code::Code;
use dynopt_optimizer::{Addr, Profile, Program};
use dynopt_process::Target;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(super) const INTERRUPTED: &str = "interrupted; it runs its original code";

/// The copy has grown enough when threads leave it less than once in this many blocks.
const BLOCKS_PER_LEAK: u64 = 100_000;
/// Enough blocks to judge that by, and enough for a profile. They set the pace at a light load.
const BLOCKS_TO_JUDGE: u64 = 200_000;
const BLOCKS_TO_MEASURE: u64 = 5_000_000;
/// How long growing or measuring may take, in a busy target and in a lightly loaded one.
const BUSY_LIMIT: Duration = Duration::from_secs(4);
const LIGHT_LIMIT: Duration = Duration::from_secs(10);
/// Growing that has gone on this long has had samples enough of its own.
const WELL_SAMPLED: Duration = Duration::from_millis(2500);
const DURATION: Duration = Duration::from_secs(1);
/// Bursts are short while each one takes the copy only a call deeper.
const GROWING_BURST: Duration = Duration::from_millis(2);
const BURST: Duration = Duration::from_millis(10);
/// All threads run this many times as long as they were last stopped before they are stopped again.
const RUN_PER_PAUSE: u32 = 50;
const MAX_INTERVAL: Duration = Duration::from_millis(700);
const FEW_SAMPLES: usize = 2;
const MANY_SAMPLES: usize = 12;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// Enough samples to tell the share of generated code.
const SAMPLES_TO_JUDGE: usize = 64;
/// The time between the samples of a series, and for all of them.
const SAMPLE_GAP: Duration = Duration::from_micros(500);
const SAMPLING_LIMIT: Duration = Duration::from_millis(300);

/// What [`super::attach`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Waiting,
    Exploring,
    Measuring,
    Optimizing,
}

/// How the caller follows and limits an attach.
#[derive(Clone, Copy)]
pub struct Watch<'a> {
    /// How long to measure. By default, until the profile has enough counts.
    pub duration: Option<Duration>,
    /// How long to wait for an idle target to get work. Zero profiles it however little it does.
    pub patience: Duration,
    pub progress: &'a dyn Fn(Step),
    /// Once set, the attach soon fails and leaves the target native.
    pub cancelled: &'a AtomicBool,
}

impl Default for Watch<'_> {
    fn default() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self {
            duration: None,
            patience: Duration::from_secs(10),
            progress: &|_| {},
            cancelled: &NEVER,
        }
    }
}

impl Watch<'_> {
    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), "interrupted");
        Ok(())
    }
}

struct Profiler<'a> {
    target: &'a Target,
    program: Program<'a>,
    counter: Counter<'a>,
    subject: &'a dyn Subject,
    watch: &'a Watch<'a>,
    busy: bool,
    /// Where running threads were while counts were measured.
    samples: Vec<Addr>,
    next_sample: Instant,
    next_pause: Instant,
    longest_pause: Duration,
}

/// Gives the profile and the longest pause. Redirects and open gates are the caller's to remove.
pub fn profile(
    target: &Target,
    subject: &dyn Subject,
    watch: &Watch,
) -> Result<(Profile, Duration)> {
    (watch.progress)(Step::Exploring);
    let loaded = target.modules()?;
    let areas = areas::reserve(target, &loaded.modules)?;
    let program =
        Program { modules: &loaded.modules, memory: target, generates_code: loaded.generates_code };
    let code = Code::new(program);
    let mut profiler = Profiler {
        target,
        program,
        counter: Counter::open(&code, subject.store(), areas)?,
        busy: pace::follow(subject.load()),
        subject,
        watch,
        samples: Vec::new(),
        next_sample: Instant::now(),
        next_pause: Instant::now(),
        longest_pause: Duration::ZERO,
    };
    profiler.seed()?;
    profiler.explore()?;
    (watch.progress)(Step::Measuring);
    profiler.measure()?;
    Ok((profiler.finish()?, profiler.longest_pause))
}

impl Profiler<'_> {
    /// A redirect slows its function even between bursts, so a busy target gets few. A lightly
    /// loaded one gets all that can be found, since each saves rounds that would take long.
    fn seed(&mut self) -> Result<()> {
        for _ in 0..if self.busy { FEW_SAMPLES } else { MANY_SAMPLES } {
            for sample in self.subject.sample(!self.busy)? {
                self.counter.seed_pc(sample.pc);
                self.counter.seed_stack(&sample.stack, usize::MAX);
            }
            self.subject.run_for(SAMPLE_GAP)?;
        }
        self.counter.grow()?;
        self.redirect()
    }

    /// Adds ways in for a thread whose work the last burst missed.
    fn catch_up(&mut self, sample: &Sample) {
        if !self.counter.has_visited(&sample.stack) || !self.busy {
            self.counter.seed_stack(&sample.stack, usize::MAX);
        }
        if !self.counter.has_counted(sample.pc) {
            self.counter.seed_pc(sample.pc);
            self.counter.seed_stack(&sample.stack, sample.running.into());
        }
    }

    fn redirect(&mut self) -> Result<()> {
        if self.counter.pending_redirects() > 0 && Instant::now() >= self.next_pause {
            let pause = self.target.redirect(&self.counter.take_redirects())?.duration;
            self.longest_pause = self.longest_pause.max(pause);
            self.next_pause =
                Instant::now() + (RUN_PER_PAUSE * pause).clamp(SAMPLE_INTERVAL, MAX_INTERVAL);
        }
        Ok(())
    }

    fn sample_if_due(&mut self) -> Result<Vec<Sample>> {
        let start = Instant::now();
        // Only samples tell how much generated code runs.
        if start < self.next_sample && !self.program.generates_code {
            return Ok(Vec::new());
        }
        let samples = self.subject.sample(false)?;
        // A thread that waits for a CPU behind many others takes long to stop.
        self.next_sample = start + SAMPLE_INTERVAL.max(10 * start.elapsed()).min(MAX_INTERVAL);
        Ok(samples)
    }

    /// Counts for a moment, and extends the copy by what ran.
    fn round(&mut self, measure: bool) -> Result<Round> {
        self.watch.check()?;
        self.busy = pace::follow(self.subject.load());
        let burst = if self.busy && !measure { GROWING_BURST } else { BURST };
        if measure && self.busy {
            self.counter.read(false)?;
        }
        self.counter.switch(true)?;
        let start = Instant::now();
        self.subject.run_for(burst)?;
        if self.busy {
            self.counter.switch(false)?;
        }
        let counted = self.subject.cost(start.elapsed());
        self.counter.read(measure)?;
        for sample in &self.sample_if_due()? {
            self.samples.extend((measure && sample.running).then_some(sample.pc));
            self.catch_up(sample);
        }
        let round = self.counter.grow()?;
        self.redirect()?;
        pace::rest(counted);
        Ok(round)
    }

    fn limit(&self) -> Duration {
        self.subject.slowness() * if self.busy { BUSY_LIMIT } else { LIGHT_LIMIT }
    }

    fn explore(&mut self) -> Result<()> {
        let start = Instant::now();
        let (mut window, mut rounds) = (Round::default(), 0);
        while start.elapsed() < self.limit() {
            let round = self.round(false)?;
            window =
                Round { blocks: window.blocks + round.blocks, leaks: window.leaks + round.leaks };
            rounds += 1;
            if window.blocks >= BLOCKS_TO_JUDGE && rounds >= 4 {
                let is_tight = window.leaks * BLOCKS_PER_LEAK < window.blocks;
                if is_tight && (start.elapsed() > WELL_SAMPLED || !self.finds_more()?) {
                    break;
                }
                (window, rounds) = (Round::default(), 0);
            }
        }
        Ok(())
    }

    /// Whether samples lead to code that the copy lacks. A thread that returns to the original code
    /// is no leak, so only they can tell.
    fn finds_more(&mut self) -> Result<bool> {
        if !self.counter.awaits_entrance() {
            self.running_samples(MANY_SAMPLES)?.iter().for_each(|sample| self.catch_up(sample));
        }
        Ok(self.counter.awaits_entrance())
    }

    /// About `wanted` of them, or fewer if its threads mostly wait or are slow to stop.
    fn running_samples(&self, wanted: usize) -> Result<Vec<Sample>> {
        let (mut samples, mut spent, mut longest) = (Vec::new(), Duration::ZERO, Duration::ZERO);
        for _ in 0..if self.subject.stops_anywhere() { 2 * wanted } else { 0 } {
            self.watch.check()?;
            let start = Instant::now();
            self.subject.run_for(SAMPLE_GAP)?;
            samples.extend(self.subject.sample(false)?.into_iter().filter(|sample| sample.running));
            let took = start.elapsed();
            (spent, longest) = (spent + took, longest.max(took));
            // A single stall must not end the series.
            if samples.len() >= wanted || spent - longest > SAMPLING_LIMIT {
                break;
            }
        }
        Ok(samples)
    }

    fn measure(&mut self) -> Result<()> {
        let (start, mut blocks) = (Instant::now(), 0);
        self.counter.read(false)?;
        loop {
            blocks += self.round(true)?.blocks;
            let (elapsed, limit) = (start.elapsed(), self.limit());
            let is_done = match self.watch.duration {
                Some(duration) => elapsed >= duration && (blocks > 0 || elapsed >= limit),
                None => elapsed >= limit || (elapsed >= DURATION && blocks >= BLOCKS_TO_MEASURE),
            };
            if is_done {
                let works = blocks >= BLOCKS_TO_MEASURE || self.subject.load() >= MIN_LOAD / 2.0;
                ensure!(
                    works || self.watch.patience.is_zero(),
                    "it went idle; attach again under load"
                );
                return Ok(());
            }
        }
    }

    fn finish(&mut self) -> Result<Profile> {
        self.counter.switch(false)?;
        if self.program.generates_code {
            // A busy target has had few rounds, and so few samples would tell its share by chance.
            let more = self.running_samples(SAMPLES_TO_JUDGE)?;
            self.samples.extend(more.iter().map(|sample| sample.pc));
        }
        // What else dynopt added, such as a retired copy or a wrapper, is not the program's code.
        let added = self.target.added_spans()?;
        self.samples
            .retain(|&pc| self.counter.holds(pc) || !added.iter().any(|span| span.contains(&pc.0)));
        let profile = self.counter.profile(&self.samples);
        if profile.blocks.iter().all(|block| !is_copyable(self.program, block.start)) {
            ensure!(
                !self.counter.is_full(),
                "it has no room left for a counting copy; restart it to profile it again"
            );
            ensure!(
                !profile.blocks.is_empty(),
                "it ran no code that could be counted; attach again under load"
            );
        }
        Ok(profile)
    }
}
