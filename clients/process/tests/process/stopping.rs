//! Pauses and borrowed threads go unnoticed. The subject aborts if they do not.

use crate::subject::*;
use dynopt_process::Error;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::time::Duration;

#[test]
fn no_wait_ends_early() {
    for kind in 0..7 {
        let mut subject = Subject::start();
        subject.ask(&format!("wait {kind}"));
        subject.ask(&format!("main-waits {kind}"));
        let target = subject.target();
        subject.optimize(&target);
        target.sample(&target.threads().unwrap()).unwrap();
        target.undo().unwrap();
        assert_eq!(subject.ask("marked"), 0);
    }
}

#[test]
fn a_thousand_threads_all_stop_and_go_on() {
    let mut subject = Subject::start();
    subject.ask("idle 999");
    let target = subject.target();
    let id = subject.optimize(&target);
    let is_stopped = |tid| subject.proc(&format!("task/{tid}/stat")).contains(") t ");
    let all = || Ok(target.threads()?.into_iter().filter(|&tid| is_stopped(tid)).count());
    let ((stopped, blocked), _) = target.pause(|s| Ok((all()?, s.blocked().len()))).unwrap();
    assert!(stopped + blocked >= 1000);
    assert_eq!(all().map_err(|error: Error| error.to_string()), Ok(0));
    for pause in [target.undo().unwrap(), target.activate(&[id]).unwrap()] {
        assert_eq!(pause.threads, 1000);
    }
}

#[test]
fn threads_come_and_go_and_signals_arrive() {
    let mut subject = Subject::start();
    for command in ["chore 0", "chore 1", "chore 1", "chore 2", "main-grinds"] {
        subject.ask(command);
    }
    let target = subject.target();
    let id = subject.optimize(&target);
    for _ in 0..20 {
        target.check().unwrap();
        target.undo().unwrap();
        target.activate(&[id]).unwrap();
    }
    eventually("every signal has arrived", || subject.ask("lost-signals") == 0);
}

#[test]
fn a_followed_thread_runs_on_and_takes_its_signals() {
    let mut subject = Subject::start();
    subject.ask("chore 2");
    subject.ask("main-grinds");
    let mut looks = 0;
    let look = |_, _| {
        looks += 1;
        Ok((looks < 20).then_some(Duration::from_millis(2)))
    };
    subject.target().follow(look).unwrap();
    assert_eq!(looks, 20);
    eventually("every signal has arrived", || subject.ask("lost-signals") == 0);
}

#[test]
fn a_followed_process_is_seen_at_once_and_at_its_exit() {
    let mut subject = Subject::start();
    let (target, mut looks) = (subject.target(), Vec::new());
    let look = |_, is_last| {
        looks.push((is_last, target.is_alive()));
        kill(Pid::from_raw(target.pid()), Signal::SIGTERM).unwrap();
        Ok(Some(Duration::from_secs(60)))
    };
    target.follow(look).unwrap();
    assert_eq!(looks, [(false, true), (true, true)]);
    eventually("it has exited", || subject.child.try_wait().unwrap().is_some());
}

#[test]
fn the_main_thread_may_have_exited() {
    let mut subject = Subject::start();
    let earlier = subject.target();
    subject.ask("main-exits");
    eventually("it is a zombie", || subject.proc("stat").contains(") Z "));
    subject.optimize(&subject.target());
    earlier.undo().unwrap();
    assert_eq!(subject.ask("marked"), 0);
}

#[test]
fn a_process_has_not_exited_while_its_main_thread_does() {
    for _ in 0..100 {
        let mut subject = Subject::start();
        subject.tell("main-exits");
        let deadline = std::time::Instant::now() + PATIENCE;
        while !subject.proc("stat").contains(") Z ") {
            assert_eq!(subject.target().name(), "process-subject");
            assert!(std::time::Instant::now() < deadline);
        }
    }
}

#[test]
fn code_does_not_change_under_a_vfork_child() {
    let mut subject = Subject::start();
    let target = subject.target();
    let id = target.load(&sites_image(&target, subject.address("sites"))).unwrap();
    subject.ask("vfork");
    target.activate(&[id]).unwrap();
    assert_eq!(subject.answer(), 0, "the child saw a redirect");
    assert_eq!(subject.ask("marked"), SITES);
}

#[test]
fn a_stopped_process_is_declined_but_can_be_undone_and_stays_stopped() {
    let mut subject = Subject::start();
    let (target, pid) = (subject.target(), Pid::from_raw(subject.pid()));
    subject.optimize(&target);
    kill(pid, Signal::SIGSTOP).unwrap();
    eventually("it stops", || subject.proc("stat").contains(") T "));
    assert!(target.check().unwrap_err().0.contains("stopped"));
    target.undo().unwrap();
    eventually("it is still stopped", || subject.proc("stat").contains(") T "));
    kill(pid, Signal::SIGCONT).unwrap();
    assert_eq!(subject.ask("marked"), 0);
}

#[test]
fn an_exec_during_a_pause_neither_hangs_nor_is_patched() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..10 {
        let mut subject = Subject::start();
        subject.ask("idle 100");
        let target = subject.target();
        let id = target.load(&marking_image(&target, subject.address("sites"), 10)).unwrap();
        subject.ask(&format!("exec-soon {}", random.u32(20_000..40_000)));
        // On a starved machine, one attempt may give up on a thread while the exec is under way.
        let mut has_timed_out = false;
        let error = loop {
            match target.activate(&[id]).and_then(|_| target.pause(|_| Ok(()))) {
                Ok(_) => {}
                Err(Error::Timeout(_)) if !has_timed_out => has_timed_out = true,
                Err(error) => break error,
            }
        };
        std::assert_matches!(error, Error::Exited, "{error}");
        subject.answer();
        assert_eq!(subject.ask("marked"), 0);
    }
}
