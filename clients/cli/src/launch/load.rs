//! Tells load from start-up and from idling, and decides how long to profile.
//!
//! Time is cut into slices. One is *busy* if requests arrive or the CPU is at work. A busy slice is
//! *load* unless it looks like start-up: other programs are being executed, or, with no requests, new
//! code keeps running or a server has had no client yet. What stays busy for long is load anyway.

use std::time::Duration;

const SLICE: Duration = Duration::from_millis(200);
const WARMUP: Duration = Duration::from_secs(1);
/// How long a start-up may keep the CPU busy with the same code.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many times longer it may take while it moves on to new code or programs.
const MORE_PATIENCE: u32 = 6;

const BUSY_REQUESTS_PER_SECOND: f64 = 30.0;
const BUSY_CPU_SHARE: f64 = 0.1;
/// DynamoRIO builds tens of thousands of blocks in a second that it spends on nothing else.
const NEW_BLOCKS_PER_CPU_SECOND: f64 = 2000.0;

const SHORTEST_PROFILE: Duration = Duration::from_millis(1500);
const LONGEST_PROFILE: Duration = Duration::from_secs(8);
const ENOUGH_REQUESTS: u64 = 2000;
const ENOUGH_CPU: Duration = Duration::from_secs(1);
/// A profile is given up if the program idles this long before it has seen enough.
const LONGEST_LULL: Duration = Duration::from_secs(1);

/// Totals since the launch.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub time: Duration,
    pub cpu: Duration,
    pub requests: u64,
    /// Distinct blocks that have run.
    pub blocks: u64,
    pub execs: u64,
    /// How often the main thread was seen not to want the CPU.
    pub naps: u64,
}

impl Activity {
    fn since(self, earlier: Self) -> Self {
        Self {
            time: self.time.saturating_sub(earlier.time),
            cpu: self.cpu.saturating_sub(earlier.cpu),
            requests: self.requests.saturating_sub(earlier.requests),
            blocks: self.blocks.saturating_sub(earlier.blocks),
            naps: self.naps.saturating_sub(earlier.naps),
            execs: self.execs.saturating_sub(earlier.execs),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Continue,
    Begin,
    Abandon,
    Finish,
}

#[derive(Default)]
pub struct Detector {
    warmup: Duration,
    duration: Option<Duration>,
    slice_start: Activity,
    /// How long the latest slices have been so without a break.
    busy: Duration,
    loaded: Duration,
    idle: Duration,
    profile_start: Option<Activity>,
}

impl Detector {
    pub fn new(warmup: Option<Duration>, duration: Option<Duration>) -> Self {
        Self { warmup: warmup.unwrap_or(WARMUP), duration, ..Self::default() }
    }

    /// `awaits_clients` says whether the program is a server that has accepted no connection.
    /// `has_counts` says whether it has run at all since the profile began.
    pub fn observe(
        &mut self,
        now: Activity,
        awaits_clients: impl FnOnce() -> bool,
        has_counts: impl FnOnce() -> bool,
    ) -> Step {
        let slice = now.since(self.slice_start);
        if slice.time >= SLICE {
            self.slice_start = now;
            self.classify(slice, awaits_clients);
        }
        let Some(start) = self.profile_start else {
            if self.loaded < self.warmup && self.busy < self.warmup.max(PATIENCE) {
                return Step::Continue;
            }
            self.profile_start = Some(now);
            return Step::Begin;
        };
        let seen = now.since(start);
        let is_enough = seen.requests >= ENOUGH_REQUESTS || seen.cpu >= ENOUGH_CPU;
        match self.duration {
            Some(duration) if seen.time >= duration && has_counts() => Step::Finish,
            Some(duration) if seen.time.saturating_sub(duration) >= LONGEST_PROFILE => Step::Finish,
            Some(_) => Step::Continue,
            None if seen.time >= SHORTEST_PROFILE && is_enough => Step::Finish,
            None if self.idle >= LONGEST_LULL && !is_enough && !self.warmup.is_zero() => {
                self.profile_start = None;
                Step::Abandon
            }
            None if seen.time >= LONGEST_PROFILE => Step::Finish,
            None => Step::Continue,
        }
    }

    fn classify(&mut self, slice: Activity, awaits_clients: impl FnOnce() -> bool) {
        let (seconds, cpu) = (slice.time.as_secs_f64(), slice.cpu.as_secs_f64());
        let serves = slice.requests as f64 >= BUSY_REQUESTS_PER_SECOND * seconds;
        // On a crowded machine a program gets less of the CPU than it wants.
        let computes = cpu >= BUSY_CPU_SHARE * seconds || slice.naps == 0;
        let is_settled = slice.blocks as f64 <= NEW_BLOCKS_PER_CPU_SECOND * cpu;
        let is_load = slice.execs == 0 && (serves || (computes && is_settled && !awaits_clients()));
        let extend = |streak, holds| if holds { streak + slice.time } else { Duration::ZERO };
        // A start-up that shares its core takes longer, and is no nearer to being load for that.
        let spent = if serves { slice.time } else { slice.time.min(slice.cpu) };
        let counted = if is_settled && slice.execs == 0 { spent } else { spent / MORE_PATIENCE };
        self.busy = if serves || computes { self.busy + counted } else { Duration::ZERO };
        self.idle = extend(self.idle, !serves && !computes);
        self.loaded = extend(self.loaded, is_load);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stretch of behaviour: seconds, CPU share, and requests, new blocks and execs in a second.
    struct Stretch(u32, f64, [u64; 3]);

    /// The steps taken and when, in tenths of a second.
    fn steps(is_server: bool, stretches: &[Stretch]) -> Vec<(Step, u128)> {
        let (mut detector, mut now, mut steps) =
            (Detector::new(None, None), Activity::default(), Vec::new());
        for &Stretch(seconds, share, [requests, blocks, execs]) in stretches {
            for _ in 0..seconds * 10 {
                now.time += Duration::from_millis(100);
                now.cpu += Duration::from_secs_f64(share / 10.0);
                now.requests += requests / 10;
                now.blocks += blocks / 10;
                now.execs += execs / 10;
                now.naps += u64::from(share < 1.0);
                match detector.observe(now, || is_server && now.requests == 0, || true) {
                    Step::Continue => {}
                    step => steps.push((step, now.time.as_millis() / 100)),
                }
                if steps.last().is_some_and(|&(step, _)| step == Step::Finish) {
                    return steps;
                }
            }
        }
        steps
    }

    #[test]
    fn a_servers_start_up_and_idling_are_not_load() {
        let life =
            [Stretch(20, 1.0, [0, 40_000, 0]), Stretch(5, 1.0, [0; 3]), Stretch(60, 0.03, [0; 3])];
        assert_eq!(steps(true, &life), []);
    }

    #[test]
    fn a_start_up_on_a_crowded_core_is_not_load() {
        let life =
            [Stretch(80, 0.25, [0, 10_000, 0]), Stretch(20, 0.25, [0; 3]), Stretch(9, 0.0, [0; 3])];
        assert_eq!(steps(true, &life), []);
    }

    #[test]
    fn a_start_up_script_is_not_load() {
        assert_eq!(steps(false, &[Stretch(5, 0.5, [100, 0, 20]), Stretch(60, 0.0, [0; 3])]), []);
    }

    #[test]
    fn heavy_load_gets_a_short_profile_and_light_load_a_long_one() {
        let run = |share, requests| {
            steps(true, &[Stretch(2, 0.0, [0; 3]), Stretch(30, share, [requests, 0, 0])])
        };
        assert_eq!(run(1.0, 10_000), [(Step::Begin, 30), (Step::Finish, 45)]);
        assert_eq!(run(0.02, 100), [(Step::Begin, 30), (Step::Finish, 110)]);
    }

    #[test]
    fn computing_is_load_once_it_has_settled_or_gone_on_for_long() {
        let life = [Stretch(2, 1.0, [0, 40_000, 0]), Stretch(30, 1.0, [0; 3])];
        assert_eq!(steps(false, &life), [(Step::Begin, 30), (Step::Finish, 45)]);
        assert_eq!(steps(true, &life), [(Step::Begin, 118), (Step::Finish, 133)]);
    }

    #[test]
    fn a_fixed_duration_waits_for_a_program_that_got_no_cpu() {
        let mut detector = Detector::new(Some(Duration::ZERO), Some(Duration::from_secs(1)));
        let steps = [(0, false), (2, false), (3, true), (9, false)].map(|(seconds, has_counts)| {
            let now = Activity { time: Duration::from_secs(seconds), ..Activity::default() };
            detector.observe(now, || false, || has_counts)
        });
        assert_eq!(steps, [Step::Begin, Step::Continue, Step::Finish, Step::Finish]);
    }

    #[test]
    fn a_short_burst_is_not_worth_the_one_profile() {
        let life = [
            Stretch(2, 0.1, [200, 0, 0]),
            Stretch(10, 0.0, [0; 3]),
            Stretch(30, 1.0, [10_000, 0, 0]),
        ];
        assert_eq!(
            steps(true, &life),
            [(Step::Begin, 10), (Step::Abandon, 30), (Step::Begin, 130), (Step::Finish, 145)]
        );
    }
}
