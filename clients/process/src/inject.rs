//! Makes system calls in the target, on a borrowed thread, while its other threads run.
//!
//! The thread never depends on the controller to get back. It makes each call in [`STUB`], which
//! then pops a frame of registers and returns. Frames lie below the red zone and form a chain: any
//! deferred calls, the call that restores the signal mask, and last the thread's own state. Flags,
//! vector registers and the kernel's restart state are never touched.

use crate::error::{Context, Error, Result};
use crate::seccomp::Filters;
use crate::trace::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND, ERESTARTSYS, Stop, Tracee};
use crate::{PAGE, Span, Target, span, word_bytes};
use libc::user_regs_struct as Registers;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::{Pid, gettid};
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};

/// `syscall; pop rax, rdi, rsi, rdx, r10, r8, r9, rcx, r11; ret 128`
const STUB: [u8; 18] = *b"\x0f\x05\x58\x5f\x5e\x5a\x41\x5a\x41\x58\x41\x59\x59\x41\x5b\xc2\x80\0";
const SYSCALL_SIZE: u64 = 2;
const RED_ZONE: u64 = dynopt_optimizer::emit::RED_ZONE as u64;
const USER_CODE_SEGMENT: u64 = 0x33;
/// How many threads are asked before giving up.
const CANDIDATES: usize = 8;
/// Three frames and their red zones. A thread at the end of its stack is tried again later.
const STACK_NEEDED: u64 = 3 * (RED_ZONE + 80);
const STACK_RETRIES: usize = 50;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl Call {
    pub fn new<const N: usize>(name: &'static str, number: i64, given: [u64; N]) -> Self {
        let mut arguments = [0; 6];
        arguments[..N].copy_from_slice(&given);
        Self { name, number, arguments }
    }

    /// Takes inaccessible address space at `at`, or anywhere if that is zero.
    pub fn reserve(at: u64, size: u64) -> Self {
        let fixed = if at == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
        Self::new("mmap", libc::SYS_mmap, [at, size, 0, flags as u64, u64::MAX, 0])
    }

    pub fn protect(pages: &Span, access: i32) -> Self {
        let name = if access & libc::PROT_EXEC == 0 { "mprotect" } else { "mprotect(PROT_EXEC)" };
        Self::new(name, libc::SYS_mprotect, [pages.start, pages.end - pages.start, access as u64])
    }

    pub fn advise(pages: &Span, advice: i32) -> Self {
        let arguments = [pages.start, pages.end - pages.start, advice as u64];
        Self::new("madvise", libc::SYS_madvise, arguments)
    }

    pub fn unlock(pages: &Span) -> Self {
        Self::new("munlock", libc::SYS_munlock, [pages.start, pages.end - pages.start])
    }

    pub fn control(option: i32, value: u64) -> Self {
        Self::new("prctl", libc::SYS_prctl, [option as u64, value])
    }

    pub fn set_signal_mask(at: u64) -> Self {
        Self::new("rt_sigprocmask", libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as u64, at, 0, 8])
    }
}

/// A stopped thread that can be made to call the kernel.
pub(crate) struct Borrowed<'a> {
    target: &'a Target,
    thread: Tracee,
    filters: Filters,
    locks_memory: bool,
    stub: u64,
    /// The registers to give back.
    own: Registers,
    /// Set from the first call on.
    loan: Option<Loan>,
}

struct Loan {
    mask: u64,
    /// What the stub overwrote.
    padding: Vec<u8>,
    /// The first frame of the chain.
    stack: u64,
}

impl Borrowed<'_> {
    /// Declines the process unless its seccomp filters allow `call`.
    pub fn require(&self, call: &Call) -> Result<()> {
        if self.filters.allow(call, self.stub + SYSCALL_SIZE) {
            return Ok(());
        }
        Err(Error::declined(format!("its seccomp filter forbids {}", call.name)))
    }

    pub fn call(&mut self, call: Call) -> Result<u64> {
        self.attempt(call)?.map_err(|errno| match errno {
            Errno::EACCES | Errno::EPERM => {
                Error::declined(format!("a security policy forbids it {}", call.name))
            }
            errno => Error::System { what: call.name, cause: errno.into() },
        })
    }

    /// For calls that may fail or be forbidden.
    pub fn optional(&mut self, call: Call) -> Result<Option<u64>> {
        match self.attempt(call) {
            Err(Error::Declined(_)) => Ok(None),
            outcome => outcome.map(Result::ok),
        }
    }

    /// Takes address space, and gives each of `parts`, which are offsets into it, its access.
    pub fn map(&mut self, at: u64, size: u64, parts: &[(Span, i32)]) -> Result<u64> {
        let base = self.call(Call::reserve(at, size))?;
        if self.locks_memory {
            // After `mlockall(MCL_FUTURE)`, all of it would become resident.
            self.call(Call::unlock(&span(base, size)))?;
        }
        self.optional(Call::advise(&span(base, size), libc::MADV_NOHUGEPAGE))?;
        for (part, access) in parts {
            self.call(Call::protect(&(base + part.start..base + part.end), *access))?;
        }
        Ok(base)
    }

    /// Runs `work` and then `last`, which the thread makes by itself if `work` never finishes.
    pub fn finally<T>(
        &mut self,
        last: Call,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.require(&last)?;
        let outer = self.take()?.stack;
        self.take()?.stack = self.push(outer, &self.calling(&last, outer))?;
        let value = work(self)?;
        self.call(last)?;
        self.take()?.stack = outer;
        Ok(value)
    }

    fn attempt(&mut self, call: Call) -> Result<Result<u64, Errno>> {
        self.require(&call)?;
        let stack = self.take()?.stack;
        self.thread.set_registers(self.calling(&call, stack))?;
        for _entry_and_exit in 0..2 {
            self.thread.run_to_system_call()?;
            self.expect(Stop::SystemCall)?;
        }
        Ok(match self.thread.registers()?.rax as i64 {
            errno @ -4095..0 => Err(Errno::from_raw(-errno as i32)),
            value => Ok(value as u64),
        })
    }

    fn expect(&self, stop: Stop) -> Result<()> {
        // Every signal but SIGSTOP and SIGKILL is blocked.
        if self.thread.wait()? == stop { Ok(()) } else { Err(Error::Stopped) }
    }

    /// The registers that make `call` and go on with the frame at `stack`.
    fn calling(&self, call: &Call, stack: u64) -> Registers {
        let [rdi, rsi, rdx, r10, r8, r9] = call.arguments;
        let (rax, orig_rax) = (call.number as u64, u64::MAX);
        Registers {
            rip: self.stub,
            rsp: stack,
            rax,
            orig_rax,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..self.own
        }
    }

    /// Writes the frame that resumes `r`, whose stack pointer is `stack`, and gives its address.
    fn push(&self, stack: u64, r: &Registers) -> Result<u64> {
        let frame = [r.rax, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, r.rcx, r.r11, r.rip];
        let at = stack.wrapping_sub(RED_ZONE + size_of_val(&frame) as u64);
        self.write_stack(at, &frame).map(|()| at)
    }

    /// Unlike [`Target::write`], this fails on a guard page, as the thread's own access would.
    fn write_stack(&self, at: u64, words: &[u64]) -> Result<()> {
        let bytes = word_bytes(words);
        let remote = RemoteIoVec { base: at as usize, len: bytes.len() };
        match process_vm_writev(Pid::from_raw(self.thread.0), &[IoSlice::new(&bytes)], &[remote]) {
            Ok(written) if written == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::EFAULT) => Err(Error::Memory(at)),
            Err(errno) => Err(errno).during("writing to a thread's stack"),
        }
    }

    /// Takes the thread off its own code, unless that has been done.
    fn take(&mut self) -> Result<&mut Loan> {
        let loan = match self.loan.take() {
            Some(loan) => loan,
            None => {
                let mask = self.thread.signal_mask()?;
                let resume = self.push(self.own.rsp, &restarted(self.own))?;
                // The next frame skips a red zone too, which has room for the mask.
                let mask_at = resume.wrapping_sub(8);
                let unblock = Call::set_signal_mask(mask_at);
                self.require(&unblock)?;
                let marker = gettid().as_raw() as u64;
                self.write_stack(mask_at.wrapping_sub(8), &[marker, mask])?;
                // An address space can outlive an `exec`, so make sure that it is this thread's.
                if self.target.words(mask_at - 8)? != [marker, mask] {
                    return Err(Error::Exited);
                }
                let stack = self.push(resume, &self.calling(&unblock, resume))?;
                let padding = self.target.bytes(self.stub, STUB.len())?;
                self.target.write(self.stub, &STUB)?;
                self.thread.set_registers(self.calling(&unblock, resume))?;
                self.thread.set_signal_mask(u64::MAX)?;
                Loan { mask, padding, stack }
            }
        };
        Ok(self.loan.insert(loan))
    }

    fn give_back(self) -> Result<()> {
        let Some(loan) = &self.loan else { return Ok(()) };
        // From this kind of stop the kernel itself restarts an interrupted system call.
        self.thread.stop_again(0)?;
        self.expect(Stop::Interrupted)?;
        self.thread.set_signal_mask(loan.mask)?;
        self.thread.set_registers(self.own)?;
        self.target.write(self.stub, &loan.padding)
    }
}

/// What the kernel makes of a stopped thread's registers when no signal handler runs.
fn restarted(r: Registers) -> Registers {
    let rax = match r.rax as i64 {
        _ if (r.orig_rax as i64) < 0 => return r,
        ERESTARTNOHAND..=ERESTARTSYS => r.orig_rax,
        ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall as u64,
        _ => return r,
    };
    Registers { rax, rip: r.rip.wrapping_sub(SYSCALL_SIZE), ..r }
}

impl Target {
    /// Runs `work` with one thread stopped. If `work` fails, the thread finds its own way back.
    pub(crate) fn borrow<T: Send>(
        &self,
        work: impl FnOnce(&mut Borrowed) -> Result<T> + Send,
    ) -> Result<T> {
        let stub = self.stub_address()?;
        let mut work = Some(work);
        let mut failure = Error::Exited;
        let mut candidates: VecDeque<i32> = self.threads()?.into_iter().take(CANDIDATES).collect();
        let mut retries = 0..STACK_RETRIES;
        while let Some(tid) = candidates.pop_front() {
            let outcome = self.trace(|| {
                let mut thread = self.stop_to_borrow(tid, stub)?;
                let work = work.take().expect("only attempts that did not run it are repeated");
                let value = work(&mut thread)?;
                thread.give_back().map(|()| value)
            });
            match outcome {
                Err(unfit @ (Error::Exited | Error::Timeout(_))) if work.is_some() => {
                    failure = unfit;
                }
                Err(full @ Error::Memory(_)) if work.is_some() => {
                    failure = full;
                    candidates.extend(retries.next().map(|_| tid));
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                outcome => return outcome.map(|(value, _)| value),
            }
        }
        Err(failure)
    }

    fn stop_to_borrow(&self, tid: i32, stub: u64) -> Result<Borrowed<'_>> {
        let thread = self.seize(tid)?.ok_or(Error::Exited)?;
        thread.interrupt();
        let mut own = loop {
            let stop = thread.wait()?;
            let registers = thread.settle()?;
            match stop {
                Stop::Interrupted => break registers,
                Stop::Signal(signal) => thread.stop_again(signal)?,
                _ => return Err(Error::Stopped),
            }
        };
        if !self.is_alive() {
            return Err(Error::Exited);
        }
        let status = self.thread_status(tid)?;
        if status.field("x86_Thread_features").contains("shstk") {
            return Err(Error::declined("it uses a CET shadow stack"));
        }
        if own.cs != USER_CODE_SEGMENT || thread.dispatches_system_calls() {
            return Err(Error::declined("it emulates another system's programs"));
        }
        if (own.orig_rax as i64) < 0 {
            own.rip = self.after_preemption(thread, own.rip)?;
        }
        let room = own.rsp.wrapping_sub(STACK_NEEDED);
        let remote = RemoteIoVec { base: room as usize, len: 1 };
        if process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(&mut [0])], &[remote])
            == Err(Errno::EFAULT)
        {
            return Err(Error::Memory(room));
        }
        let filters = Filters::read(thread, status.number("Seccomp"))?;
        let locks_memory = status.number("VmLck") != 0;
        Ok(Borrowed { target: self, thread, filters, locks_memory, stub, own, loan: None })
    }

    /// Where a thread at `pc` goes on. The kernel aborts an `rseq` critical section only if it
    /// finds the thread inside it, and would find a borrowed thread in the stub.
    fn after_preemption(&self, thread: Tracee, pc: u64) -> Result<u64> {
        let Some(area) = thread.rseq_area().filter(|&area| area != 0) else { return Ok(pc) };
        let [_cpu, section] = self.words(area)?;
        Ok(match self.words(section) {
            Ok([_version, start, size, abort]) if span(start, size).contains(&pc) => abort,
            _ => pc,
        })
    }

    /// Executable bytes that nothing uses: the padding of the vDSO, or after a code segment.
    pub(crate) fn stub_address(&self) -> Result<u64> {
        let size = STUB.len() as u64;
        if let Some(vdso) = self.maps()?.iter().find(|map| map.path == "[vdso]") {
            // The vDSO ends with section headers, which hold no run of zeros as long as this.
            let tail = self.bytes(vdso.span.end - 64 - size, 64 + STUB.len())?;
            let (before, place) = tail.split_at(64);
            if before == [0; 64] && (place == [0; STUB.len()] || place == STUB) {
                return Ok(vdso.span.end - size);
            }
        }
        let layout = self.known_layout()?;
        let ends = layout.permanent().filter(|object| !object.elf.is_vdso).flat_map(|object| {
            object.elf.segments.iter().filter(|s| s.executable).map(|s| s.span.end)
        });
        let mut places = ends.map(|end| (end, end.next_multiple_of(PAGE) - size));
        let place = places.find(|(end, place)| end <= place).map(|(_, place)| place);
        place.ok_or_else(|| Error::declined("its code has no padding to make a system call from"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::poll;
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};
    use std::time::Duration;

    /// The tracer's exit is all that the thread would see of a killed controller.
    #[test]
    fn an_abandoned_thread_makes_its_deferred_call_and_resumes_its_own() {
        let mut cat = Command::new("cat");
        let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut input, mut output) = (cat.stdin.take().unwrap(), cat.stdout.take().unwrap());
        let mut echo = || input.write_all(b"x").and_then(|()| output.read_exact(&mut [0])).unwrap();
        echo();
        let target = Target::open(cat.id() as i32).unwrap();
        let field = |name| target.thread_status(target.pid()).unwrap().field(name).to_owned();
        let mask = field("SigBlk");
        let abandoned = target.borrow(|thread| {
            thread.finally(Call::control(libc::PR_SET_TIMERSLACK, 777), |thread| {
                thread.call(Call::control(libc::PR_SET_TIMERSLACK, 1))?;
                Err::<(), _>(Error::Stopped)
            })
        });
        std::assert_matches!(abandoned, Err(Error::Stopped));
        poll(Duration::from_secs(60), || (field("SigBlk") == mask).then_some(())).unwrap();
        echo();
        let slack = target.borrow(|thread| thread.call(Call::control(libc::PR_GET_TIMERSLACK, 0)));
        assert_eq!(slack.unwrap(), 777);
        drop(input);
        assert!(cat.wait().unwrap().success());
    }
}
