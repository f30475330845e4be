//! What cannot be made safe is refused with a reason, and runs on.

use crate::subject::*;
use dynopt_process::{Error, State, Target};
use nix::sys::ptrace;
use nix::unistd::Pid;
use std::process::Command;

fn assert_declined(subject: &mut Subject, reason: &str) {
    let (target, sites) = (subject.target(), subject.address("sites"));
    let given = target.check().unwrap_err().0;
    assert!(given.contains(reason), "{given}");
    assert!(target.reserve(sites..sites + 1).is_err());
    assert_eq!(subject.ask("marked"), 0);
}

#[test]
fn open_names_the_cause() {
    let mut subject = Subject::start();
    subject.ask("idle 1");
    let target = subject.target();
    assert_eq!(target.name(), "process-subject");
    let thread = target.threads().unwrap()[1];
    std::assert_matches!(Target::open(thread).err(), Some(Error::Thread { .. }));
    for pid in [0, -1, i32::MAX] {
        std::assert_matches!(Target::open(pid).err(), Some(Error::NoSuchProcess(_)));
    }
    subject.child.kill().unwrap();
    eventually("it is gone", || matches!(Target::open(subject.pid()), Err(Error::Exited)));
    eventually("its last thread is gone", || !target.is_alive());
    std::assert_matches!(target.modules(), Err(Error::Exited));
}

#[test]
fn the_program_after_an_exec_is_not_the_target() {
    let mut subject = Subject::start();
    let target = subject.target();
    let id = subject.optimize(&target);
    subject.ask("exec");
    assert!(!target.is_alive());
    std::assert_matches!(target.activate(&[id]), Err(Error::Exited));
    std::assert_matches!(target.pause(|_| Ok(())), Err(Error::Exited));
    assert_eq!(subject.target().images().unwrap(), []);
}

#[test]
fn a_debugger() {
    let mut subject = Subject::start();
    ptrace::seize(Pid::from_raw(subject.pid()), ptrace::Options::empty()).unwrap();
    assert_declined(&mut subject, "debugger");
    assert_eq!(subject.target().state().unwrap(), State::Native);
}

#[test]
fn a_static_executable() {
    for flag in ["-static", "-static-pie"] {
        assert_declined(&mut Subject::run(&mut Command::new(program(flag, &[flag]))), "statically");
    }
}

#[test]
fn runtimes_and_rival_lookups_are_not_even_given_a_ledger() {
    for (symbol, reason) in [("crosscall2", "Go runtime"), ("_dl_find_object", "both")] {
        let mut subject = Subject::start();
        let export = format!("-DEXPORT={symbol}");
        subject.ask(&format!("open {}", plugin(symbol, &["-DVERSION=1", &export])));
        let maps = subject.proc("maps");
        assert_declined(&mut subject, reason);
        assert!(subject.target().check_passively().unwrap_err().0.contains(reason));
        std::assert_matches!(subject.target().set_report(b"no"), Err(Error::Declined(_)));
        assert_eq!(subject.proc("maps"), maps);
    }
}

#[test]
fn a_filter_that_would_kill() {
    for filter in ["kill-on-exec", "kill-on-mprotect", "strict"] {
        let mut subject = Subject::start();
        subject.ask(filter);
        assert_declined(&mut subject, "seccomp");
        assert!(subject.target().check_passively().is_err());
    }
}

#[test]
fn a_harmless_filter_passes_if_it_can_be_read() {
    let mut subject = Subject::start();
    subject.ask("no-huge");
    subject.ask("kill-on-madvise");
    let target = subject.target();
    match target.check() {
        Ok(()) => assert!(!target.huge_pages(subject.optimize(&target)).unwrap()),
        Err(_) => assert_declined(&mut subject, "only root"),
    }
}

#[test]
fn a_ban_on_new_code() {
    let mut subject = Subject::start();
    if subject.ask("deny-exec") != 0 {
        return eprintln!("skipped: this kernel has no PR_SET_MDWE");
    }
    assert_declined(&mut subject, "PR_SET_MDWE");
    subject.target().set_report(b"declined").unwrap();
}
