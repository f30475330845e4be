//! The controller is killed at random moments.

use crate::subject::*;
use dynopt_optimizer::Addr;
use dynopt_process::{Error, Target};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

const SITES_USED: i64 = 500;

/// The victim: this test binary, run again.
#[test]
#[ignore = "started by the other tests"]
fn controller() {
    let Ok(order) = env::var("DYNOPT_TEST_ORDER") else { return };
    let [pid, sites, only_borrows] = order.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let target = Target::open(pid.parse().unwrap()).unwrap();
    let _lock = target.lock().unwrap();
    let step = || println!("\n0");
    loop {
        step();
        target.check().unwrap();
        if only_borrows == "true" {
            continue;
        }
        step();
        target.set_report(b"working").unwrap();
        let id = target.images().unwrap().first().map(|image| image.id).unwrap_or_else(|| {
            let image = marking_image(&target, Addr(sites.parse().unwrap()), SITES_USED);
            step();
            target.load(&image).unwrap()
        });
        step();
        target.activate(&[id]).unwrap();
        step();
        target.undo().unwrap();
    }
}

fn start_controller(subject: &mut Subject, only_borrows: bool) -> Subject {
    let order = format!("{} {} {only_borrows}", subject.pid(), subject.ask("sites"));
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "surviving::controller", "--ignored", "--nocapture"]);
    Subject::run(command.env("DYNOPT_TEST_ORDER", order))
}

#[test]
fn the_lock_lasts_as_long_as_its_holder() {
    let mut subject = Subject::start();
    let target = subject.target();
    let controller = start_controller(&mut subject, true);
    assert!(target.is_locked());
    std::assert_matches!(target.lock(), Err(Error::Busy(_)));
    std::assert_matches!(target.lock_within(Duration::from_millis(20)), Err(Error::Busy(_)));
    drop(controller);
    assert!(!target.is_locked());
    target.lock().unwrap();
}

#[test]
fn the_target_survives_and_can_be_undone() {
    let rounds = env::var("DYNOPT_TEST_KILL_ROUNDS").map_or(25, |n| n.parse().unwrap());
    let (mut random, mut caught_redirected) = (fastrand::Rng::with_seed(7), 0);
    for round in 0..rounds {
        let mut subject = Subject::start();
        for command in ["no-huge", "idle 4", "chore 0", "chore 1", "chore 2", "main-grinds"] {
            subject.ask(command);
        }
        let (target, original) = (subject.target(), subject.code());
        for _ in 0..8 {
            let mut controller = start_controller(&mut subject, round % 5 == 4);
            // Counting its steps spreads the kills alike on a fast machine and on a slow one.
            for _ in 0..random.u32(..5) {
                controller.answer();
            }
            let longest = 100 << random.u32(..8);
            thread::sleep(Duration::from_micros(random.u64(..longest)));
            assert_eq!(controller.child.try_wait().unwrap(), None, "the controller failed");
            drop(controller);
            eventually("huge pages are disabled again", || subject.ask("huge-disabled") == 1);
            caught_redirected += usize::from(subject.ask("marked") > 0);
            if random.bool() {
                target.undo().unwrap();
                assert_eq!(subject.ask("marked"), 0);
            }
        }
        subject.optimize(&target);
        target.undo().unwrap();
        // A stub that a thread may still need stays in the vDSO's padding.
        let changed =
            subject.code().iter().zip(&original).filter(|(a, b)| a != b && **b != 0).count();
        assert_eq!(changed, 0);
        eventually("every signal has arrived", || subject.ask("lost-signals") == 0);
    }
    assert!(caught_redirected > 0, "no kill left anything to undo");
}
