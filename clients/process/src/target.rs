//! A handle on one process.
//!
//! Everything goes through descriptors opened once: the `/proc` directory stands for the process
//! and the `mem` file for its address space. So neither a reused pid nor the program that follows
//! an `exec` is ever taken for the target.

use crate::arena::Arena;
use crate::error::{Context, Error, Result};
use crate::trace::poll;
use crate::{Span, loader::Layout, printable};
use dynopt_optimizer::{Addr, image::Redirect};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::stat::Mode;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How many threads in a row may exit under a read of `/proc`.
const MAX_EXITS: usize = 100;

pub struct Target {
    pid: i32,
    name: String,
    pub(crate) dir: File,
    mem: File,
    cache: Mutex<Cache>,
}

/// What this handle remembers. Nothing in it is needed to undo.
#[derive(Default)]
pub(crate) struct Cache {
    pub ledger: Option<u64>,
    /// Whether the last search for the ledger found none. Only plain reads rely on this.
    pub is_untouched: bool,
    /// Some of the arenas; none is ever given back.
    pub arenas: Vec<Arena>,
    /// The undo log, sorted, and the generation of it that was read.
    pub log: Option<(u64, Arc<Vec<Redirect>>)>,
    /// The libraries as the optimizer last saw them.
    pub layout: Option<Arc<Layout>>,
    /// Arenas whose next free addresses were given out, and the modules that they were given for.
    pub promised: Vec<(u64, Span)>,
}

/// Held until it is dropped or its holder dies.
#[derive(Debug)]
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

/// Locks are bytes of the target's `mem` file, which only those who may trace it can open.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Controller,
    Tracer,
}

impl Role {
    fn byte(self) -> libc::flock {
        let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
        libc::flock { l_type, l_whence, l_start: self as i64, l_len: 1, l_pid: 0 }
    }
}

/// The text of a `status` file.
pub(crate) struct Status(String);

impl Status {
    pub fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// Zero if the field is missing.
    pub fn number(&self, name: &str) -> i32 {
        self.field(name).split(' ').next().and_then(|n| n.parse().ok()).unwrap_or(0)
    }

    pub fn is_dead(&self) -> bool {
        self.field("State").starts_with(['Z', 'X'])
    }
}

fn open_in(dir: &File, path: &str, access: OFlag) -> io::Result<File> {
    Ok(openat(dir, path, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

fn read_all(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    file.read_to_end(&mut bytes).map(|_| bytes)
}

fn status_in(dir: &File, path: &str) -> Result<Status> {
    let bytes = open_in(dir, path, OFlag::O_RDONLY).and_then(read_all).during("reading /proc")?;
    Ok(Status(String::from_utf8_lossy(&bytes).into_owned()))
}

fn threads_in(dir: &File) -> Result<Vec<i32>> {
    let tasks = fs::read_dir(format!("/proc/self/fd/{}/task", dir.as_raw_fd()));
    let tasks = tasks.during("listing threads")?;
    Ok(tasks.filter_map(|task| task.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// Runs `work` on the path of one of the files that describe the address space. A thread stops
/// showing them as it exits, so the outcome counts only if the thread was there to the end.
fn with_memory_file<T>(dir: &File, name: &str, work: impl Fn(&str) -> T) -> Result<T> {
    let has_memory = |task: &String| {
        status_in(dir, &format!("{task}/status")).is_ok_and(|it| !it.field("VmSize").is_empty())
    };
    for _ in 0..MAX_EXITS {
        let task = match Some(".".to_owned()).filter(has_memory) {
            Some(main) => main,
            None => (threads_in(dir)?.iter().map(|tid| format!("task/{tid}")))
                .find(has_memory)
                .ok_or(Error::Exited)?,
        };
        let outcome = work(&format!("{task}/{name}"));
        if has_memory(&task) {
            return Ok(outcome);
        }
    }
    Err(Error::Exited)
}

pub(crate) fn no_permission(pid: i32) -> Error {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let advice = match (yama.trim(), nix::unistd::geteuid().is_root()) {
        ("3", _) => "kernel.yama.ptrace_scope is 3, which forbids all tracing",
        (_, true) => "CAP_SYS_PTRACE is missing, or a security module forbids it",
        ("1" | "2", _) => "kernel.yama.ptrace_scope restricts tracing, so run as root",
        _ => "run as root, or as its user if it has not changed user",
    };
    Error::Permission { pid, advice }
}

impl Target {
    /// Neither stops nor changes the process.
    pub fn open(pid: i32) -> Result<Self> {
        let dir = File::open(format!("/proc/{pid}")).map_err(|_| Error::NoSuchProcess(pid))?;
        let status = status_in(&dir, "status")?;
        if status.number("Tgid") != pid {
            return Err(Error::Thread { thread: pid, process: status.number("Tgid") });
        }
        if status.number("Kthread") != 0 {
            return Err(Error::NotX86_64(pid));
        }
        let mem = match with_memory_file(&dir, "mem", |path| open_in(&dir, path, OFlag::O_RDWR))? {
            Err(e) if e.kind() == io::ErrorKind::PermissionDenied => Err(no_permission(pid)),
            mem => mem.during("opening the process's memory"),
        }?;
        let name = open_in(&dir, "comm", OFlag::O_RDONLY).and_then(read_all);
        let name = printable(name.during("reading /proc")?.trim_ascii_end());
        let target = Self { pid, name, dir, mem, cache: Mutex::default() };
        // A 64-bit program's stack, at least, lies above 4 GiB.
        if target.maps()?.iter().all(|map| map.span.end <= 1 << 32) {
            return Err(Error::NotX86_64(pid));
        }
        Ok(target)
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// As `ps` showed it when the target was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the process still runs the program that it ran when it was opened.
    pub fn is_alive(&self) -> bool {
        // An unmapped address gives an error; only an address space that has gone gives end-of-file.
        !matches!(self.mem.read_at(&mut [0], 0), Ok(0))
    }

    /// Makes the caller the process's only controller, or fails with [`Error::Busy`].
    pub fn lock(&self) -> Result<Lock> {
        // Until now, another controller was free to make a ledger.
        self.try_lock(Role::Controller).inspect(|_| self.cache().is_untouched = false)
    }

    /// Like [`Self::lock`], but gives another controller that long to finish.
    pub fn lock_within(&self, patience: Duration) -> Result<Lock> {
        self.wait_for_turn(patience, || self.lock())
    }

    pub(crate) fn wait_for_turn(
        &self,
        patience: Duration,
        lock: impl Fn() -> Result<Lock>,
    ) -> Result<Lock> {
        let attempt = || Some(lock()).filter(|outcome| !matches!(outcome, Err(Error::Busy(_))));
        poll(patience, attempt).unwrap_or(Err(Error::Busy(self.pid)))
    }

    /// Whether a live controller, the caller included, holds [`Self::lock`].
    pub fn is_locked(&self) -> bool {
        let mut lock = Role::Controller.byte();
        fcntl(&self.mem, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type != libc::F_UNLCK as i16
    }

    pub(crate) fn try_lock(&self, role: Role) -> Result<Lock> {
        let file = self.open_file("mem", OFlag::O_RDWR)?;
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&role.byte())) {
            Err(Errno::EAGAIN | Errno::EACCES) => Err(Error::Busy(self.pid)),
            result => result.map(|_| Lock(file)).during("locking the process"),
        }
    }

    /// The ids of its threads, the main thread first.
    pub fn threads(&self) -> Result<Vec<i32>> {
        threads_in(&self.dir)
    }

    /// Reads memory as it is, redirects included.
    pub fn read_raw(&self, at: Addr, into: &mut [u8]) -> Result<()> {
        self.mem.read_exact_at(into, at.0).map_err(|_| self.fault(at.0))
    }

    pub(crate) fn bytes(&self, at: u64, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.read_raw(Addr(at), &mut bytes).map(|()| bytes)
    }

    pub(crate) fn words<const N: usize>(&self, at: u64) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read_raw(Addr(at), words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    /// Ignores page protections. A kill cannot tear a write that lies within one page.
    pub(crate) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.mem.write_all_at(bytes, at).map_err(|_| self.fault(at))
    }

    fn fault(&self, at: u64) -> Error {
        if self.is_alive() { Error::Memory(at) } else { Error::Exited }
    }

    /// Opens one of the `/proc` files that describe the address space.
    pub(crate) fn open_file(&self, name: &str, access: OFlag) -> Result<File> {
        self.use_file(name, |path| open_in(&self.dir, path, access))
    }

    pub(crate) fn read_file(&self, name: &str) -> Result<String> {
        let read = |path: &str| open_in(&self.dir, path, OFlag::O_RDONLY).and_then(read_all);
        Ok(String::from_utf8_lossy(&self.use_file(name, read)?).into_owned())
    }

    fn use_file<T>(&self, name: &str, work: impl Fn(&str) -> io::Result<T>) -> Result<T> {
        match with_memory_file(&self.dir, name, work)? {
            _ if !self.is_alive() => Err(Error::Exited),
            Err(e) if e.kind() == io::ErrorKind::PermissionDenied => Err(no_permission(self.pid)),
            outcome => outcome.during("reading /proc"),
        }
    }

    pub(crate) fn thread_status(&self, tid: i32) -> Result<Status> {
        status_in(&self.dir, &format!("task/{tid}/status"))
    }

    pub(crate) fn read_thread_file(&self, tid: i32, name: &str) -> Option<String> {
        let file = open_in(&self.dir, &format!("task/{tid}/{name}"), OFlag::O_RDONLY);
        Some(String::from_utf8_lossy(&file.and_then(read_all).ok()?).into_owned())
    }

    pub(crate) fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
