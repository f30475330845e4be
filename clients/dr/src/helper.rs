//! Starts a helper program that the client's own program cannot notice: it gets no child that `wait`
//! reports and no SIGCHLD, and the helper shares no session, signal state or private descriptor.

use crate::launch;
use core::ffi::{CStr, c_char};
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use nolibc::file::{Fd, Text};
use nolibc::{sys, syscall};

/// Runs `program` with `files` and then a pipe, and waits for the first byte on that pipe.
/// Returns the byte and the pipe, or `None` if the helper failed.
pub fn consult<const COUNT: usize>(
    program: &CStr,
    arguments: impl Iterator<Item = *const c_char> + Clone,
    files: [&Fd; COUNT],
) -> Option<(u8, Fd)> {
    let (mut ends, mut verdict) = ([0i32; 2], 0u8);
    // SAFETY: the pointer is to a local.
    (unsafe { syscall!(SYS_pipe2, &raw mut ends, libc::O_CLOEXEC) } == 0).then_some(())?;
    let [reader, writer] = ends.map(Fd);
    let mut all = [&writer; 4];
    all[..COUNT].copy_from_slice(&files);
    spawn(program, arguments, &all[..=COUNT]);
    drop(writer);
    loop {
        // SAFETY: the pointer is to a local.
        match unsafe { syscall!(SYS_read, reader.0, &raw mut verdict, 1) } {
            1 => return Some((verdict, reader)),
            error if error == -libc::EINTR as isize => {}
            _ => return None,
        }
    }
}

/// Maps a new file in memory at `place`. It is sealed, so that neither side can make the other fault.
pub fn share<T>(name: &CStr, place: &AtomicPtr<T>) -> Option<Fd> {
    let size = size_of::<T>();
    may_write(size).then_some(())?;
    // SAFETY: the name is terminated, and the kernel picks the address.
    unsafe {
        let file = Fd::new(syscall!(
            SYS_memfd_create,
            name.as_ptr(),
            libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING
        ))?;
        (syscall!(SYS_ftruncate, file.0, size) == 0).then_some(())?;
        syscall!(
            SYS_fcntl,
            file.0,
            libc::F_ADD_SEALS,
            libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL
        );
        let start = syscall!(
            SYS_mmap,
            0,
            size,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.0,
            0
        );
        place.store(usize::try_from(start).ok()? as *mut T, Relaxed);
        Some(file)
    }
}

/// Whether a file may grow to `size` without raising SIGXFSZ.
pub fn may_write(size: usize) -> bool {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { syscall!(SYS_getrlimit, libc::RLIMIT_FSIZE, &raw mut limit) };
    limit.rlim_cur >= size as u64
}

/// Runs `program` with standard output and error, and `files` as descriptors 3 and up, in drrun's
/// working directory. Of the environment it gets only the `DYNOPT_` variables.
///
/// A failure shows as `files` being closed unused.
fn spawn(program: &CStr, arguments: impl Iterator<Item = *const c_char> + Clone, files: &[&Fd]) {
    let mut subreaper = 0i32;
    // SAFETY: the children make only system calls on their own copy of memory, and never return.
    unsafe {
        syscall!(SYS_prctl, libc::PR_GET_CHILD_SUBREAPER, &raw mut subreaper);
        let adopts_orphans = subreaper != 0 || sys::pid() == 1;
        // With no exit signal, a child is hidden from `wait`. An exec would undo that, so it forks again.
        let child = syscall!(SYS_clone, 0);
        if child == 0 {
            syscall!(SYS_setsid);
            let helper = syscall!(SYS_clone, libc::SIGCHLD);
            if helper == 0 {
                execute(program, arguments, files);
            } else if helper > 0 && adopts_orphans {
                close_from(0);
                while syscall!(SYS_wait4, helper, 0, 0, 0) == -libc::EINTR as isize {}
            }
            sys::exit(0);
        }
        while child > 0
            && !adopts_orphans
            && syscall!(SYS_wait4, child, 0, libc::__WCLONE, 0) == -libc::EINTR as isize
        {}
    }
}

/// # Safety
/// Only in a forked child, whose descriptors and signal state it replaces.
unsafe fn execute(
    program: &CStr,
    arguments: impl Iterator<Item = *const c_char> + Clone,
    files: &[&Fd],
) -> Option<()> {
    let variables =
        launch::environment().entries().filter(|entry| entry.to_bytes().starts_with(b"DYNOPT_"));
    let arguments = terminated([program.as_ptr()].into_iter().chain(arguments))?;
    let variables = terminated(variables.map(CStr::as_ptr))?;
    let end = 3 + files.len();
    let (default_action, no_signals) = ([0usize; 4], 0u64);
    // SAFETY: every pointer is to a local or to a terminated string or array.
    unsafe {
        if let Some(start) = launch::start() {
            syscall!(SYS_chdir, Text::join(&[start.directory])?.c_str().as_ptr());
        }
        // Moving them all out of the way first keeps one from overwriting another.
        let spare = files.iter().map(|file| file.0 as usize + 1).fold(end, usize::max);
        for (index, file) in files.iter().enumerate() {
            syscall!(SYS_dup2, file.0, spare + index);
        }
        for index in 0..files.len() {
            syscall!(SYS_dup2, spare + index, 3 + index);
        }
        close_from(end);
        syscall!(SYS_close, 0);
        for signal in 1..=64 {
            syscall!(SYS_rt_sigaction, signal, &raw const default_action, 0, 8);
        }
        syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const no_signals, 0, 8);
        syscall!(SYS_execve, program.as_ptr(), arguments, variables);
    }
    None
}

fn terminated(strings: impl Iterator<Item = *const c_char> + Clone) -> Option<*const u8> {
    let array = sys::allocate(8 * (strings.clone().count() + 1))?;
    for (slot, string) in array.as_chunks_mut().0.iter_mut().zip(strings.chain([ptr::null()])) {
        *slot = (string as usize).to_ne_bytes();
    }
    Some(array.as_ptr())
}

/// # Safety
/// Nothing may use those descriptors afterwards.
unsafe fn close_from(first: usize) {
    // SAFETY: closing takes no pointer.
    unsafe {
        if syscall!(SYS_close_range, first, u32::MAX, 0) < 0 {
            (first..1 << 16).for_each(|number| drop(Fd(number as i32)));
        }
    }
}
