//! What the optimizer is told about the modules.

use crate::subject::*;
use dynopt_optimizer::{Module, Program};
use std::process::Command;

fn named<'a>(modules: &'a [Module], name: &str) -> &'a Module {
    modules.iter().find(|module| module.name().contains(name)).expect(name)
}

#[test]
fn modules_are_described() {
    let preload = plugin("preload.so", &["-DVERSION=1"]);
    let mut subject =
        Subject::run(Command::new(program("subject", &[])).env("LD_PRELOAD", preload));
    for (name, flag) in [
        ("late.so", "-DLATE"),
        ("kept.so", "-Wl,-z,nodelete"),
        ("checked.so", "-DEXPORT=FIPS_text_start"),
    ] {
        subject.ask(&format!("open {}", plugin(name, &["-DVERSION=1", flag])));
    }
    let target = subject.target();
    let modules = target.modules().unwrap().modules;
    let names = |test: fn(&Module) -> bool| {
        let mut names: Vec<_> = modules.iter().filter(|m| test(m)).map(Module::name).collect();
        names.sort();
        names
    };
    assert_eq!(names(|m| m.is_main), ["process-subject"]);
    assert_eq!(names(|m| m.unloadable), ["process-checked.so", "process-late.so"]);
    let left_alone = ["[vdso]", "ld-linux-x86-64.so.2", "process-checked.so"];
    assert_eq!(names(|m| m.left_alone.is_some()), left_alone);
    assert!(modules.is_sorted_by_key(|module| module.extent.start));
    assert!(named(&modules, "libc.so").functions.len() > 1000);

    let main = named(&modules, "subject");
    let (relay, critical) = (subject.address("relay"), subject.address("critical"));
    assert_eq!(main.build_id.len(), 20);
    assert_eq!(main.function_at(relay + 3), Some(&(relay..relay + 17)));
    assert!(main.code.iter().any(|code| code.contains(&relay)));
    std::assert_matches!(&main.pinned[..], [at] if at.start < critical && at.end == critical + 20);
    assert!(!main.constants.is_empty());
    // Those of dlopen, dlmopen, dlsym and dl_iterate_phdr.
    assert_eq!(main.caller_sensitive_slots.len(), 4);
    let program = Program { modules: &modules, memory: &target, generates_code: false };
    assert!(main.caller_sensitive_slots.iter().all(|&slot| program.read_pointer(slot).is_some()));
}

#[test]
fn a_deleted_file_is_described_from_memory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("lib.so");
    std::fs::copy(plugin("late.so", &["-DVERSION=1"]), &path).unwrap();
    let mut subject = Subject::start();
    subject.ask(&format!("open {}", path.display()));
    let describe = || format!("{:?}", subject.target().modules().unwrap().modules);
    let before = describe();
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "an upgrade").unwrap();
    assert_eq!(describe(), before);
}

#[test]
fn only_the_programs_own_code_counts_as_generated() {
    let mut subject = Subject::start();
    let target = subject.target();
    subject.optimize(&target);
    assert!(!target.modules().unwrap().generates_code);
    subject.ask("jit");
    assert!(target.modules().unwrap().generates_code);
    target.check().unwrap();
}

#[test]
fn every_zone_gets_an_arena_in_reach() {
    let subject = Subject::start();
    let target = subject.target();
    let modules = target.modules().unwrap().modules;
    let zones = target.zones(&modules).unwrap();
    let zone_of = |name| {
        zones.iter().position(|zone| zone.iter().any(|&i| modules[i].name() == name)).unwrap()
    };
    assert_ne!(zone_of("process-subject"), zone_of("libc.so.6"));
    for zone in &zones {
        let near = modules[zone[0]].extent.start..modules[zone[zone.len() - 1]].extent.end;
        let placement = target.reserve(near.clone()).unwrap();
        assert!(placement.code.0.abs_diff(near.end.0) < 1 << 31);
        assert!(placement.unwind.0.abs_diff(near.start.0) < 1 << 31);
        assert_eq!(subject.target().reserve(near).unwrap(), placement);
    }
}
