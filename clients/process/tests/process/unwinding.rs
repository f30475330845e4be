//! Exceptions pass through a copy, however the unwinder is linked and whenever it is loaded.

use crate::subject::*;
use dynopt_optimizer::Image;
use std::path::Path;
use std::process::Command;

fn install(subject: &mut Subject) -> Image {
    let target = subject.target();
    target.check().unwrap();
    let image = relay_image(&target, subject.address("relay"));
    target.activate(&[target.load(&image).unwrap()]).unwrap();
    image
}

fn throws_through_the_copy(throw: &str, command: &mut Command) {
    for is_bound_already in [false, true] {
        let mut subject = Subject::run(command);
        if is_bound_already {
            subject.ask(throw);
        }
        let image = install(&mut subject);
        assert_eq!(subject.address(throw).0, image.placement.code.0 + 9);
        subject.target().undo().unwrap();
        assert_eq!(subject.address(throw), image.drains[0].to);
    }
}

#[test]
fn shared_unwinder() {
    throws_through_the_copy("throw 1", &mut Command::new(program("subject", &[])));
    throws_through_the_copy(
        "throw 1",
        Command::new(program("subject", &[])).env("LD_BIND_NOW", "1"),
    );
}

#[test]
fn static_unwinder() {
    let flags = ["-static-libgcc", "-static-libstdc++", "-Wl,-z,now"];
    throws_through_the_copy("throw 0", &mut Command::new(program("static-unwinder", &flags)));
}

#[test]
fn fixed_address_executable() {
    throws_through_the_copy("throw 1", &mut Command::new(program("no-pie", &["-no-pie"])));
}

/// Debian's libgcc uses `_dl_find_object`.
#[test]
fn unwinder_that_finds_objects() {
    let libgcc = "/usr/lib/x86_64-linux-gnu/libgcc_s.so.1";
    throws_through_the_copy(
        "throw 1",
        Command::new(program("subject", &[])).env("LD_PRELOAD", libgcc),
    );
}

/// conda-forge builds libgcc for an old glibc, so it uses `dl_iterate_phdr`.
#[test]
fn unwinder_that_iterates() {
    let libgcc = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../build/env/lib/libgcc_s.so.1");
    if !libgcc.exists() {
        return eprintln!("skipped: `make setup` has not installed {}", libgcc.display());
    }
    throws_through_the_copy(
        "throw 1",
        Command::new(program("subject", &[])).env("LD_PRELOAD", libgcc),
    );
}

#[test]
fn unwinder_loaded_later_or_in_another_namespace() {
    // Debian's, since one that iterates is declined in another namespace.
    let unwinder = "-Wl,-u,_Unwind_RaiseException,/usr/lib/gcc/x86_64-linux-gnu/12/libgcc_eh.a";
    let flags = ["-DVERSION=1", "-DTHROWS", unwinder, "-static-libgcc", "-static-libstdc++"];
    let plugin = plugin("throws.so", &flags);
    let mut subject = Subject::start();
    install(&mut subject);
    assert_ne!(subject.ask(&format!("open {plugin}")), 0);
    assert_eq!(subject.ask("call-through-relay"), 42);

    let mut subject = Subject::start();
    assert_ne!(subject.ask(&format!("open-apart {plugin}")), 0);
    install(&mut subject);
    assert_eq!(subject.ask("call-through-relay"), 42);
}
