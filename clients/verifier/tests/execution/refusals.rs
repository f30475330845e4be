//! Images that match the original instruction for instruction and are still wrong.

use crate::examples::{calling, dispatching, switching, through_plt};
use crate::harness::{Case, instructions, without};
use crate::link::Bases;
use dynopt_optimizer::image::{Drain, Redirect, jump_bytes};
use dynopt_optimizer::{Addr, Image, Memory};
use dynopt_verifier::Cause;

/// A right image, which a test then spoils, or whose program it changes.
struct Subject {
    case: Case,
    image: Image,
}

macro_rules! assert_refused {
    ($subject:expr, $cause:pat) => {
        let objection = $subject.case.verify(&$subject.image).unwrap_err();
        std::assert_matches!(objection.cause, $cause, "{objection}");
    };
}

fn replace(bytes: &mut [u8], old: &[u8], new: &[u8]) -> bool {
    let at = bytes.windows(old.len()).position(|window| window == old);
    at.map(|at| bytes[at..at + old.len()].copy_from_slice(new)).is_some()
}

impl Subject {
    fn new(source: &str, disabled: &[&str]) -> Self {
        let case = Case::new(source, Bases::NEAR);
        let image = case.optimize(&without(disabled)).images.remove(0);
        Self { case, image }
    }

    /// Changes an instruction in both the original and the copy, as if the optimizer had overlooked it.
    fn change_both(&mut self, old: &[u8], new: &[u8]) {
        assert!(replace(&mut self.case.linked.segments[1].bytes, old, new));
        assert!(replace(&mut self.image.code, old, new));
        while replace(&mut self.image.code, old, new) {}
    }

    fn find(&self, text: &str) -> usize {
        let copy = instructions(&self.image);
        copy.iter().position(|insn| insn.to_string().starts_with(text)).expect(text)
    }

    fn overwrite(&mut self, index: usize, bytes: &[u8]) {
        let offset = (self.image.map[index].at - self.image.placement.code) as usize;
        self.image.code[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn add_redirect(&mut self, at: Addr) {
        let to = self.image.map.iter().find(|mapping| mapping.origin == at).unwrap().at;
        let mut replaced = [0; 5];
        assert!(self.case.linked.read(at, &mut replaced));
        self.image.redirects.push(Redirect { at, to, replaced });
        self.image.redirects.sort_by_key(|redirect| redirect.at);
    }
}

/// `mov [rsp - 8], rcx`
const STORE: [u8; 5] = [0x48, 0x89, 0x4c, 0x24, 0xf8];

#[test]
fn an_inlined_callee_that_disturbs_its_return() {
    for new in [
        [0x48, 0x89, 0x4c, 0x24, 0x00], // mov [rsp], rcx
        [0x48, 0x89, 0x4c, 0x24, 0xf9], // mov [rsp - 7], rcx
        [0x48, 0x8d, 0x4c, 0x24, 0x00], // lea rcx, [rsp]
        [0x48, 0x8d, 0x64, 0x24, 0xf8], // lea rsp, [rsp - 8]
        [0x48, 0x8b, 0x64, 0x24, 0xf8], // mov rsp, [rsp - 8]
    ] {
        let mut subject = Subject::new(&calling("mov [rsp - 8], rcx; ret"), &[]);
        subject.change_both(&STORE, &new);
        assert_refused!(subject, Cause::Return(_));
    }
}

#[test]
fn an_inner_callee_that_overwrites_the_outer_return_address() {
    let source =
        calling("push rax; call inner; pop rbx; ret; function inner; mov [rsp - 8], rcx; ret");
    for (offset, harmless) in [(8, true), (16, false)] {
        let mut subject = Subject::new(&source, &[]);
        subject.change_both(&STORE, &[0x48, 0x89, 0x4c, 0x24, offset]);
        assert_eq!(subject.case.verify(&subject.image).is_ok(), harmless);
    }
}

#[test]
fn a_redirect_into_an_inlined_body() {
    let mut subject = Subject::new(&calling("mov [rsp - 8], rcx; ret"), &[]);
    subject.add_redirect(subject.case.linked.symbol("callee"));
    assert_refused!(subject, Cause::Return(_));
}

#[test]
fn a_guard_whose_target_reads_the_flags() {
    for source in [switching("add rsi, 77", ""), dispatching("call rax", "add rsi, 77", "")] {
        let mut subject = Subject::new(&source, &[]);
        subject.change_both(&[0x48, 0x83, 0xc6, 77], &[0x48, 0x83, 0xd6, 77]); // adc rsi, 77
        assert_refused!(subject, Cause::FlagsRead(_));
    }
}

#[test]
fn a_jump_table_whose_flags_are_not_restored() {
    let mut subject = Subject::new(&switching("", ""), &[]);
    let undo = subject.find("sub rax,rbx");
    subject.image.map[undo + 2].exact = false;
    subject.overwrite(undo, &[0x0f, 0x1f, 0x00, 0x0f, 0x1f, 0x00]);
    assert_refused!(subject, Cause::FlagsLost);
}

#[test]
fn a_map_that_calls_the_middle_of_a_guard_exact() {
    for offset in [0, 1] {
        let mut subject = Subject::new(&switching("", ""), &[]);
        let undo = subject.find("sub rax,rbx");
        subject.image.map[undo + offset].exact = true;
        assert_refused!(subject, Cause::Inexact | Cause::Differs { .. });
    }
}

#[test]
fn a_drain_in_the_middle_of_a_guard() {
    let mut subject = Subject::new(&dispatching("call [rbx]", "", ""), &[]);
    let index = subject.find("cmp dword ptr [rbx+4]");
    let (mapping, base) = (subject.image.map[index], subject.image.placement.code);
    let replaced = *subject.image.code[(mapping.at - base) as usize..].first_chunk().unwrap();
    subject.image.drains = vec![Drain { at: mapping.at, to: mapping.origin, replaced }];
    assert_refused!(subject, Cause::Drain(_));
}

#[test]
fn a_jump_that_makes_no_progress() {
    for through_redirect in [false, true] {
        let mut subject = Subject::new("start; ret", &[]);
        let Redirect { at, to, .. } = subject.image.redirects[0];
        let jump = jump_bytes(to.0 + 1, if through_redirect { at.0 } else { to.0 }).unwrap();
        // A prefix makes it as long as the instruction that it replaces.
        subject.overwrite(0, &[&[0x2e], &jump[..]].concat());
        assert_refused!(subject, Cause::NoProgress);
    }
}

#[test]
fn a_loop_that_the_original_has_too_is_accepted() {
    let mut case = Case::new(
        "start; test r15, r15; test rsp, rsp; je spin; ret; spin: nop; jmp spin",
        Bases::NEAR,
    );
    let start = case.linked.symbol("spin");
    case.profile.blocks.push(dynopt_optimizer::BlockCount { start, size: 3, count: 1000 });
    assert!(
        case.optimize(&without(&[])).images[0].map.iter().any(|mapping| mapping.origin == start)
    );
}

#[test]
fn a_slot_that_can_change() {
    let call = "start; call [rip + slot]; ret; function callee; add rax, 1; ret
        constants; slot: .quad callee";
    for source in [call, &through_plt("constants", "add rax, 1")] {
        let mut subject = Subject::new(source, &[]);
        subject.case.linked.modules[0].constants.clear();
        assert_refused!(subject, Cause::Differs { .. } | Cause::WrongTarget { .. });
    }
}

#[test]
fn code_that_may_be_unloaded() {
    for section in ["constants", "variables"] {
        let mut subject = Subject::new(&through_plt(section, "add rax, 1"), &[]);
        subject.case.linked.modules[1].unloadable = true;
        assert_refused!(subject, Cause::Unloadable(_));
    }
}

#[test]
fn code_that_must_stay() {
    let subject = || Subject::new(&through_plt("constants", "bswap eax"), &["inline"]);
    let mut pinned = subject();
    pinned.case.linked.modules[1].pinned = pinned.case.linked.modules[1].code.clone();
    assert_refused!(pinned, Cause::MustStay(_));

    let mut left_alone = subject();
    left_alone.case.linked.modules[1].left_alone = Some("it checks itself".to_owned());
    assert_refused!(left_alone, Cause::MustStay(_));

    let mut sensitive = subject();
    sensitive.case.linked.modules[0].caller_sensitive_slots =
        vec![sensitive.case.linked.symbol("slot")];
    assert_refused!(sensitive, Cause::MustStay(_));

    let mut system_call = Subject::new("start; bswap eax; ret", &[]);
    system_call.change_both(&[0x0f, 0xc8], &[0x0f, 0x05]);
    assert_refused!(system_call, Cause::MustStay(_));
}

#[test]
fn a_redirect_that_disturbs_other_code() {
    for body in [
        "here: add rax, rbx; add rax, rbx",
        "here: lock xadd [rip + counter], rax",
        "jmp here; lock; here: xadd [rip + counter], rax",
        "here: add rax, 1000; mov bl, [rip + here + 4]",
    ] {
        let mut subject =
            Subject::new(&format!("start; {body}; ret; variables; counter: .quad 0"), &[]);
        subject.add_redirect(subject.case.linked.symbol("here"));
        assert_refused!(subject, Cause::Redirect(_));
    }
}

#[test]
fn an_objection_names_the_place_the_function_and_the_cause() {
    let mut subject = Subject::new(&calling("nop; add rsi, 77; ret"), &[]);
    let index = subject.find("add rsi");
    subject.overwrite(index, &[0x48, 0x83, 0xc6, 78]);
    let (at, callee) = (subject.image.map[index].at, subject.case.linked.symbol("callee"));
    assert_eq!(
        subject.case.verify(&subject.image).unwrap_err().to_string(),
        format!(
            "at {at}, the copy of {} in exe+{:#x}: `add rsi,4Eh` does not stand for `add rsi,4Dh`",
            callee + 1,
            callee.0 - Bases::NEAR.0
        )
    );
}
