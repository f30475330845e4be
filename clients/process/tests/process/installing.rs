//! Loading, activating and undoing.

use crate::subject::*;
use dynopt_optimizer::image::Mapping;
use dynopt_optimizer::{Addr, Image, Memory};
use dynopt_process::{Error, State, Target};
use std::os::unix::fs::FileExt;
use std::process::Command;

#[test]
fn another_controller_undoes_byte_for_byte_and_reuses_the_image() {
    let mut subject = Subject::start();
    let original = subject.code();
    let id = subject.optimize(&subject.target());
    assert!(subject.code() != original);
    assert!(!subject.proc("maps").contains("rwx"));
    let mut added = Vec::new();
    for cycle in 0..5 {
        let target = subject.target();
        assert_eq!(target.undo().unwrap().written as i64, SITES);
        assert!(subject.code() == original);
        assert_eq!((subject.ask("marked"), target.state().unwrap()), (0, State::Native));
        assert!(!target.images().unwrap()[0].active);
        target.activate(&[id]).unwrap();
        target.set_report(&[cycle; 5000]).unwrap();
        target.set_state(State::Dynimized).unwrap();
        assert_eq!(subject.ask("marked"), SITES);
        assert_eq!(subject.target().report().unwrap(), [cycle; 5000]);
        added.push(target.added_bytes().unwrap());
    }
    assert_eq!(added[1], added[4]);
    assert!((1..8 << 20).contains(&added[4]), "{added:?}");
}

#[test]
fn a_probe_on_one_function_leaves_the_stubs_of_the_others_as_they_are() {
    let mut subject = Subject::start();
    let (target, original) = (subject.target(), subject.code());
    let [dlmopen, dlsym] = ["dlmopen", "dlsym"].map(|it| subject.address(&format!("symbol {it}")));
    let id = subject.optimize(&target);
    let raw = |at: Addr| {
        let mut bytes = [0; 64];
        target.read_raw(at, &mut bytes).map(|()| bytes).unwrap()
    };
    let stub = || {
        let (patched, mut plain) = (raw(dlsym), [0; 64]);
        assert!(target.read(dlsym, &mut plain));
        let jump = (0..64).find(|&at| patched[at] != plain[at]).expect("dlsym has a redirect");
        let distance = i32::from_le_bytes(*patched[jump + 1..].first_chunk().unwrap());
        Addr((dlsym.0 + jump as u64 + 5).wrapping_add_signed(distance.into()))
    };
    let (first, first_code, entry) = (stub(), raw(stub()), raw(dlmopen)[0]);
    let memory = std::fs::File::options().write(true).open(format!("/proc/{}/mem", subject.pid()));
    let memory = memory.unwrap();
    for (byte, is_first) in [(0xcc, false), (entry, true)] {
        memory.write_all_at(&[byte], dlmopen.0).unwrap();
        target.replace(&[id]).unwrap();
        assert_eq!((stub() == first, raw(first)), (is_first, first_code));
        assert_eq!(subject.address("symbol dlsym"), dlsym);
    }
    target.undo().unwrap();
    assert!(subject.code() == original);
}

#[test]
fn undoing_an_untouched_process_adds_nothing() {
    let subject = Subject::start();
    let maps = subject.proc("maps");
    assert_eq!(subject.target().undo().unwrap().threads, 0);
    assert_eq!((subject.proc("maps"), subject.target().added_bytes().unwrap()), (maps, 0));
}

#[test]
fn reads_hide_redirects_even_in_part() {
    let mut subject = Subject::start();
    let (target, sites) = (subject.target(), subject.address("sites"));
    let mut original = [0; 600];
    assert!(target.read(sites, &mut original));
    subject.optimize(&target);
    for (start, end) in [(0, 600), (2, 4), (3, 258), (257, 513), (5, 5)] {
        let mut bytes = vec![0; end - start];
        assert!(target.read(sites + start as u64, &mut bytes));
        assert_eq!(bytes, original[start..end]);
    }
    assert!(!target.read(Addr(u64::MAX - 1), &mut original));
}

#[test]
fn an_image_reads_back_as_it_was_loaded_and_is_drained_while_retired() {
    let mut subject = Subject::start();
    let target = subject.target();
    let image = relay_image(&target, subject.address("relay"));
    let id = target.load(&image).unwrap();
    let marks = marking_image(&target, subject.address("sites"), 10);
    let other = target.load(&marks).unwrap();
    let is_drained = || {
        let mut opcode = [0];
        target.read_added(image.drains[0].at, &mut opcode).unwrap();
        opcode == [0xe9]
    };
    target.activate(&[id]).unwrap();
    assert!(!is_drained());
    target.replace(&[other]).unwrap();
    assert!(is_drained());
    assert_eq!(subject.ask("marked"), 10);
    assert_eq!((target.image(id).unwrap(), target.image(other).unwrap()), (image.clone(), marks));
    target.replace(&[id]).unwrap();
    assert!(!is_drained());
    assert_eq!(subject.ask("marked"), 0);
}

#[test]
fn undo_gets_a_thread_out_of_an_endless_loop() {
    let mut subject = Subject::start();
    let (target, spin) = (subject.target(), subject.address("spin"));
    let placement = place(&target, spin);
    let mut code = vec![0; 9];
    assert!(target.read(spin, &mut code));
    let mapping = |step| Mapping { at: placement.code + step, origin: spin + step, exact: true };
    let redirects = vec![redirect(&target, spin, placement.code)];
    let map = [0, 5, 7].map(mapping).into();
    let image = Image { placement, code, map, redirects, ..Image::default() };
    subject.ask("spinner");
    target.activate(&[target.load(&image).unwrap()]).unwrap();
    let spinner = target.threads().unwrap()[1];
    let pc = || target.sample(&[spinner]).unwrap().first().map(|thread| thread.registers.rip);
    let runs_at = |start: u64| pc().is_some_and(|pc| (start..start + 9).contains(&pc));
    eventually("it runs the copy", || runs_at(placement.code.0));
    target.undo().unwrap();
    eventually("it runs the original", || runs_at(spin.0));
    eventually("it is seen to run", || target.running_threads().unwrap() == [spinner]);
}

#[test]
fn bad_images_change_nothing() {
    let mut subject = Subject::start();
    let (target, original) = (subject.target(), subject.code());
    let good = marking_image(&target, subject.address("sites"), 3);
    let huge = Image { code: vec![0; 33 << 20], ..good.clone() };
    std::assert_matches!(target.load(&huge), Err(Error::Full(_)));
    let mut torn = good.clone();
    torn.redirects[0].at = torn.redirects[0].at + 4094;
    std::assert_matches!(target.load(&torn), Err(Error::Invalid(_)));
    let mut stale = good.clone();
    stale.redirects[2].replaced[1] ^= 1;
    let stale = target.load(&stale).unwrap();
    std::assert_matches!(target.activate(&[stale]), Err(Error::CodeChanged(_)));
    std::assert_matches!(target.load(&good), Err(Error::Invalid(_)), "its place is taken");
    assert!(subject.code() == original);
}

#[test]
fn a_library_that_was_replaced_is_left_alone() {
    let [first, second] = [1, 2]
        .map(|v| format!("open {}", plugin(&format!("v{v}.so"), &[&format!("-DVERSION={v}")])));
    let mut subject = Subject::start();
    let (target, function) = (subject.target(), subject.address(&first));
    target.modules().unwrap();
    let id = target.load(&marking_image(&target, function, 1)).unwrap();
    target.activate(&[id]).unwrap();
    assert_eq!(subject.ask("call"), MARK + 1);
    subject.ask("close");
    assert_eq!(subject.address(&second), function, "the loader reuses the address");
    assert_eq!(target.undo().unwrap().written, 0);
    assert_eq!(target.activate(&[id]).unwrap().skipped, 1);
    assert_eq!(subject.ask("call"), 2);
}

#[test]
fn huge_pages_are_used_though_the_process_disabled_them() {
    let mut subject = Subject::start();
    subject.ask("no-huge");
    let target = subject.target();
    let id = subject.optimize(&target);
    assert_eq!(subject.ask("huge-disabled"), 1);
    let smaps = subject.proc("smaps");
    let in_smaps = smaps.lines().any(|l| l.starts_with("AnonHugePages") && !l.ends_with(" 0 kB"));
    assert_eq!(target.huge_pages(id).unwrap(), in_smaps);

    let mut plain = Subject::start();
    let id = plain.optimize(&plain.target());
    assert_eq!(plain.target().huge_pages(id).unwrap(), in_smaps);
}

#[test]
fn a_forked_child_has_a_ledger_of_its_own() {
    let mut subject = Subject::start();
    let parent = subject.target();
    let id = subject.optimize(&parent);
    parent.set_state(State::Dynimized).unwrap();
    let _lock = parent.lock().unwrap();
    let child = Target::open(subject.ask("fork") as i32).unwrap();
    assert_eq!((child.state().unwrap(), child.is_locked()), (State::Dynimized, false));
    child.undo().unwrap();
    assert_eq!((subject.ask("marked"), parent.state().unwrap()), (0, State::Dynimized));
    child.activate(&[id]).unwrap();
    assert_eq!(subject.ask("marked"), SITES);
}

#[test]
fn undo_removes_a_counting_copy() {
    let mut subject = Subject::start();
    let (target, sites, original) = (subject.target(), subject.address("sites"), subject.code());
    let area = target.reserve_counting(sites..sites + 5).unwrap();
    let (code, data) = (area.code.start, area.data.start);
    target.write_added(data, &[1; 16]).unwrap();
    for (copy, value, marked) in [(code, 0, 0), (code + 64, MARK, 1)] {
        target.write_added(copy, &marking(copy, sites, value)).unwrap();
        assert_eq!(target.redirect(&[redirect(&target, sites, copy)]).unwrap().written, 1);
        assert_eq!(subject.ask("marked"), marked);
    }
    subject.target().undo().unwrap();
    assert!(subject.code() == original);
    let before = target.added_bytes().unwrap();
    target.release(area.data.clone()).unwrap();
    assert_eq!(target.added_bytes().unwrap(), before - 4096);
    assert_eq!(subject.target().counting_areas().unwrap()[0], area);
    std::assert_matches!(target.write_added(area.unwind.end, &[0]), Err(Error::Invalid(_)));
}

#[test]
fn another_user_in_other_namespaces_with_locked_memory_is_optimized() {
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--pid", "--kill-child"]);
    if !is_root() {
        unshare.arg("--map-root-user");
    }
    if !Command::new("unshare").args(unshare.get_args()).arg("true").status().unwrap().success() {
        return eprintln!("skipped: this machine allows no namespaces");
    }
    let mut subject = Subject::run(unshare.arg(program("subject", &[])));
    let inner = subject.proc(&format!("task/{}/children", subject.pid()));
    let target = Target::open(inner.trim().parse().unwrap()).unwrap();
    subject.ask(if is_root() { "lock-memory" } else { "marked" });
    subject.optimize(&target);
    assert!(target.added_bytes().unwrap() < 8 << 20);
    subject.ask("become 65534");
    subject.optimize(&Target::open(target.pid()).unwrap());
}

#[test]
fn a_damaged_ledger_gives_errors_and_no_panic() {
    let mut subject = Subject::start();
    let target = subject.target();
    let id = target.load(&relay_image(&target, subject.address("relay"))).unwrap();
    target.activate(&[id]).unwrap();
    target.set_report(b"report").unwrap();
    let path = format!("/proc/{}/mem", subject.pid());
    let memory = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let read = |at| {
        let mut word = [0; 8];
        memory.read_exact_at(&mut word, at).map(|()| word).unwrap_or_default()
    };
    let maps = subject.proc("maps");
    let mut starts =
        maps.lines().map(|l| u64::from_str_radix(&l[..l.find('-').unwrap()], 16).unwrap());
    let ledger = starts.find(|&at| read(at) == *b"\x7fdynopt\0").unwrap();
    let tables = target.image(id).unwrap().placement.unwind.0 + 64;
    let slots = [16, 4096, 4096 + (1 << 18), 2 << 20, 6 << 20].map(|offset| ledger + offset);

    let (mut random, mut refusals) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..400 {
        let at = random.choice([&slots[..], &[tables]].concat()).unwrap() + random.u64(..64);
        let intact = read(at);
        let noise = if random.bool() { [0xff; 8] } else { random.u64(..).to_le_bytes() };
        memory.write_all_at(&noise[..random.usize(1..9)], at).unwrap();
        let target = subject.target();
        let reads = [
            target.state().is_ok(),
            target.report().is_ok(),
            target.image(id).is_ok(),
            target.huge_pages(id).is_ok(),
            target.added_bytes().is_ok(),
        ];
        refusals += usize::from(reads.contains(&false));
        memory.write_all_at(&intact, at).unwrap();
    }
    assert!(refusals > 20, "{refusals}");
    memory.write_all_at(&[9], ledger + 16).unwrap();
    std::assert_matches!(subject.target().undo(), Err(Error::LedgerVersion(9)));
}
