//! The recorder: takes records out of the ring, keeps the window, and writes the trace.
//!
//! Every record is decoded before it is written, so a program that overwrites the ring gets an error
//! rather than a trace that no one can read. Whatever goes wrong here, the program runs on.

use super::control::{Caller, Listener, Order};
use super::options::Options;
use super::output::Output;
use super::subject::Subject;
use anyhow::{Context, Result, bail, ensure};
use dynopt_trace::{BlockId, End, Event, Events};
use dynopt_wire::kind;
use dynopt_wire::ring::{CAPACITY, MAX_PAYLOAD, Ring, window};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long to nap when the ring is nearly empty, with the window open and before that.
const NAP_MS: u8 = 1;
const WAITING_NAP_MS: u8 = 10;
/// A process that is killed leaves no time for an image, so one is taken this long into the window.
const SPARE_IMAGE: Duration = Duration::from_millis(500);
const OVERWRITTEN: &str = "the program has overwritten the collector's memory";

pub struct Recorder {
    listener: Listener,
    recording: Recording,
}

struct Recording {
    ring: &'static Ring,
    options: Options,
    output: Output,
    subject: Subject,
    started: Instant,
    opened: Option<Instant>,
    /// The instructions of each block, and of all that ran. Only a limit needs the latter.
    instructions: Vec<u32>,
    total: u64,
    has_tried_exec: bool,
}

impl Recorder {
    /// Does all that can be refused before the program starts.
    pub fn new(ring: &'static Ring, pid: i32, options: Options) -> Result<Self> {
        let output = Output::create(&options.output)
            .with_context(|| format!("cannot write the trace to {}", options.output.display()))?;
        let mut recording = Recording {
            ring,
            options,
            output,
            subject: Subject::new(pid),
            started: Instant::now(),
            opened: None,
            instructions: Vec::new(),
            total: 0,
            has_tried_exec: false,
        };
        recording.open_if_due();
        Ok(Self { listener: Listener::bind(pid)?, recording })
    }

    /// Reports a failure on the program's standard error, and to whoever ordered the stop.
    pub fn run(self) {
        let Self { listener, mut recording } = self;
        // Whoever reads the program's output must see its end when the program closes it.
        let _ = std::fs::File::open("/dev/null").map(nix::unistd::dup2_stdout);
        // SAFETY: no handler is installed. A file that grows too large is then an error like another.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let mut stopper = None;
        let end = recording.follow(&listener, &mut stopper);
        recording.ring.window.store(window::CLOSED, SeqCst);
        let path = recording.options.output.clone();
        let failure = match end.and_then(|end| recording.finish(end)) {
            Ok(()) => String::new(),
            Err(error) => format!("no trace in {}: {error:#}", path.display()),
        };
        if !failure.is_empty() {
            warn(&failure);
        }
        // Whoever has an answer must find nobody listening.
        let mut callers: Vec<_> = std::iter::from_fn(|| listener.next(0)).collect();
        callers.extend(stopper.map(|caller| (Order::Stop, caller)));
        drop(listener);
        for (order, caller) in callers {
            caller.answer(if order == Order::Stop { &failure } else { "the window has closed" });
        }
    }
}

/// Unlike `eprintln!`, this outlives the reader of standard error.
fn warn(message: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("dyntrace: {message}\n").as_bytes());
}

impl Recording {
    /// Returns when the trace is to end.
    fn follow(&mut self, listener: &Listener, stopper: &mut Option<Caller>) -> Result<End> {
        let (mut events, mut payload) = (Events::default(), Vec::new());
        let mut spare_image = Some(SPARE_IMAGE);
        loop {
            // Looking first and reading second loses none of the last records.
            let is_alive = self.subject.is_alive();
            let unread = self.ring.unread();
            if let Some(end) = self.drain(unread, &mut events, &mut payload)? {
                return Ok(end);
            }
            let open_for = self.opened.map(|opened| opened.elapsed());
            let has_lasted = |time: Option<Duration>| time.is_some() && open_for >= time;
            if !is_alive {
                return Ok(if self.has_tried_exec { End::Executed } else { End::Killed });
            } else if stopper.is_some() || has_lasted(self.options.duration) {
                return Ok(End::WindowClosed);
            } else if has_lasted(spare_image) && self.subject.has_run() {
                (_, spare_image) = (self.subject.take_image(), None);
            }
            self.open_if_due();
            let nap = if self.opened.is_some() { NAP_MS } else { WAITING_NAP_MS };
            match listener.next(if unread > CAPACITY / 8 { 0 } else { nap }) {
                Some((Order::Start, caller)) => {
                    self.open();
                    caller.answer("");
                }
                Some((Order::Stop, caller)) if self.opened.is_none() => {
                    caller.answer("the window has not been opened: `dynopt trace start` does that")
                }
                Some((Order::Stop, caller)) => *stopper = Some(caller),
                None => {}
            }
        }
    }

    fn open_if_due(&mut self) {
        if !self.options.wait && self.started.elapsed() >= self.options.delay.unwrap_or_default() {
            self.open();
        }
    }

    fn open(&mut self) {
        if self.opened.is_none() {
            self.opened = Some(Instant::now());
            self.ring.window.store(window::OPEN, SeqCst);
        }
    }

    /// Acts on the next `unread` words, unless the trace ends before that.
    fn drain(
        &mut self,
        mut unread: usize,
        events: &mut Events,
        payload: &mut Vec<[u8; 4]>,
    ) -> Result<Option<End>> {
        ensure!(unread <= CAPACITY, OVERWRITTEN);
        while unread > 0 {
            let [kind, size] = [0, 1].map(|offset| self.ring.peek(offset, 1)[0][0].load(Relaxed));
            let words = (size as usize).div_ceil(4);
            ensure!(words <= MAX_PAYLOAD && 2 + words <= unread, OVERWRITTEN);
            payload.clear();
            for part in self.ring.peek(2, words) {
                payload.extend(part.iter().map(|word| word.load(Relaxed).to_le_bytes()));
            }
            let payload = &payload.as_flattened()[..size as usize];
            match kind {
                kind::EXITING => return Ok(Some(End::Exited)),
                kind::EXECUTING => self.executing(),
                kind::FAILED => bail!("{}", payload.escape_ascii()),
                _ if self.write(events.decode(kind, payload).context(OVERWRITTEN)?)? => {}
                _ => return Ok(Some(End::WindowClosed)),
            }
            self.ring.consume(2 + words);
            unread -= 2 + words;
        }
        Ok(None)
    }

    fn executing(&mut self) {
        self.has_tried_exec = true;
        if self.opened.is_some() {
            let _ = self.subject.take_image();
        }
    }

    /// Returns whether there is room for more under the limit.
    fn write(&mut self, mut event: Event) -> Result<bool> {
        match &mut event {
            Event::Block(block) => {
                self.subject.note_block(block.start);
                self.instructions.push(block.instructions);
            }
            Event::Run { blocks, .. } => *blocks = self.within_limit(blocks),
            &mut Event::Return { number, .. } => {
                self.has_tried_exec &=
                    ![libc::SYS_execve, libc::SYS_execveat].contains(&number.into())
            }
            _ => {}
        }
        self.output.writer.write(event)?;
        Ok(self.options.limit.is_none_or(|limit| self.total < limit))
    }

    /// Up to the block that reaches the limit.
    fn within_limit<'a>(&mut self, blocks: &'a [BlockId]) -> &'a [BlockId] {
        let Some(limit) = self.options.limit else { return blocks };
        let reaches = |&block: &BlockId| {
            self.total += u64::from(self.instructions[block as usize]);
            self.total >= limit
        };
        blocks.iter().position(reaches).map_or(blocks, |last| &blocks[..=last])
    }

    fn finish(mut self, end: End) -> Result<()> {
        if end == End::Executed {
            warn("the program has executed another, which is not traced; name that one instead");
        }
        ensure!(self.opened.is_some(), "the program ended before the window opened");
        ensure!(self.subject.has_run(), "the collector recorded nothing");
        if let (Err(error), None) = (self.subject.take_image(), &self.subject.image) {
            warn(&format!(
                "the trace can be simulated only as it ran, since the program's modules cannot be read: {error:#}"
            ));
        }
        self.output.finish(end, self.subject.image.as_ref())
    }
}
