//! Each pass fires on a small program, and declines where it must. All are verified and run.

use crate::harness::{Case, instructions, steps_in, without};
use crate::link::Bases;
use crate::machine::Mode;
use dynopt_optimizer::{Addr, BlockCount, Optimized, Settings};

/// Optimizes `case`, and checks that the copy really runs.
fn optimized(case: &Case, settings: &Settings) -> Optimized {
    let optimized = case.optimize(settings);
    assert!(steps_in(&optimized.images, &case.compare(&optimized.images, Mode::Trace)) > 0);
    optimized
}

fn fired_in(case: &Case, pass: &str) -> usize {
    optimized(case, &Settings::default()).summary.passes[pass]
}

/// Asserts how often `pass` fires, wherever the modules lie.
#[track_caller]
fn fires(pass: &str, times: usize, source: &str) {
    for bases in Bases::ALL {
        assert_eq!(fired_in(&Case::new(source, bases), pass), times, "{source}");
    }
}

/// `main` calls `callee`, whose body is given.
pub fn calling(body: &str) -> String {
    format!("start; call callee; back: add rax, rbx; ret\nfunction callee; {body}")
}

/// `main` calls a library through a stub, whose slot lies in `section`.
pub fn through_plt(section: &str, body: &str) -> String {
    calling(&format!(
        "endbr64; bnd jmp [rip + slot]
        {section}; slot: .quad imported
        variables lib; counter: .quad 7
        function imported, lib; {body}; ret"
    ))
}

/// `main` branches to `hot`, or if r15 is odd to `rare`, through rax or `[rbx]`.
pub fn dispatching(branch: &str, hot: &str, rare: &str) -> String {
    format!(
        "start; lea rbx, [rip + table]; mov eax, r15d; and eax, 1; lea rbx, [rbx + 8 * rax]
        mov rax, [rbx]; {branch}; add rax, rbx; ret
        function hot; {hot}; add rcx, 1; ret
        function rare; {rare}; add rcx, 2; ret
        variables; table: .quad hot, rare"
    )
}

/// A jump table with the same two ways.
pub fn switching(hot: &str, rare: &str) -> String {
    format!(
        "start; lea rbx, [rip + table]; mov eax, r15d; and eax, 1; mov [rsp - 128], rdx
        movsxd rax, dword ptr [rbx + 4 * rax]; add rax, rbx; jmp rax
        hot: {hot}; add rcx, [rsp - 128]; ret
        rare: {rare}; sub rcx, [rsp - 128]; ret
        constants; table: .long hot - table, rare - table"
    )
}

#[test]
fn bind_needs_a_constant_slot() {
    fires("bind", 1, &through_plt("constants", "add rax, 1"));
    fires("bind", 0, &through_plt("variables", "add rax, 1"));
}

#[test]
fn nothing_is_taken_from_an_unloadable_library() {
    for (section, bases) in
        [("constants", Bases::NEAR), ("variables", Bases::NEAR), ("constants", Bases::FAR)]
    {
        let mut case = Case::new(&through_plt(section, "add rax, 1"), bases);
        case.linked.modules[1].unloadable = true;
        assert_eq!(["bind", "guard", "import"].map(|pass| fired_in(&case, pass)), [0; 3]);
    }
}

#[test]
fn import_needs_code_that_works_from_afar() {
    let imported =
        |body| fired_in(&Case::new(&through_plt("constants", body), Bases::FAR), "import");
    assert_eq!(imported("movzx eax, byte ptr [rip + counter]; lea rcx, [rip + counter]"), 1);
    assert_eq!(imported("add [rip + counter], rax"), 0);
    assert_eq!(imported("mov ax, [rip + counter]"), 0);
}

#[test]
fn import_takes_a_function_that_mostly_works_from_afar() {
    let imported = |stuck_in_eight: u32| {
        let body = format!("cmp r8d, {stuck_in_eight}; jae 1f; add [rip + counter], rax; 1: nop");
        let source = through_plt("constants", &body)
            .replace("call callee;", "mov r8d, 7; 9: call callee; dec r8d; jns 9b; xor r8d, r8d;");
        fired_in(&Case::new(&source, Bases::FAR), "import")
    };
    assert_eq!([imported(3), imported(5)], [1, 0]);
}

#[test]
fn a_short_handler_of_an_interpreter_gets_no_redirect() {
    let redirects = |length: usize| {
        let source = format!(
            "start; lea rbx, [rip + table]; xor eax, eax; jmp [rbx + 8 * rax]
            handler: .rept {length}; add rcx, 1000; .endr; jmp [rbx + 8 * rax + 8]
            last: .rept 20; add rdx, 1000; .endr; ret
            constants; table: .quad handler, last"
        );
        let case = Case::new(&source, Bases::FAR);
        let (handler, last) = (case.linked.symbol("handler"), case.linked.symbol("last"));
        let Optimized { images, .. } = optimized(&case, &Settings::default());
        [handler, last].map(|at| images[0].redirects.iter().any(|redirect| redirect.at == at))
    };
    assert_eq!([redirects(30), redirects(70)], [[false, true], [true, true]]);
}

#[test]
fn a_tail_callee_that_uses_its_return_address_is_found_from_each_caller() {
    for calls in ["call tail; call first; call second", "call second; call first; call tail"] {
        let source = format!(
            "start; {calls}; .rept 20; add rbx, 1000; .endr; ret
            function first; add rax, 1; jmp tail; function second; add rax, 2; jmp first
            function tail; add rax, [rsp]; ret"
        );
        let case = Case::new(&source, Bases::FAR);
        let copy = instructions(&optimized(&case, &without(&["inline"])).images[0]);
        assert!(copy.iter().all(|insn| !insn.is_call_near()));
    }
}

#[test]
fn thread_passes_only_blocks_that_do_nothing() {
    let hop = |work| format!("start; jmp 2f; 1: add rax, 1; ret; 2: {work}; jmp 1b");
    fires("thread", 1, &hop("nop"));
    fires("thread", 0, &hop("xchg eax, r8d"));
}

#[test]
fn guard_covers_calls_and_tail_calls() {
    for branch in
        ["call rax", "call [rbx]", "jmp rax", "jmp [rbx]", "mov [rsp - 8], rax; call [rsp - 8]"]
    {
        fires("guard", 1, &dispatching(branch, "", ""));
    }
}

#[test]
fn guard_compares_both_halves_of_a_pointer() {
    // The two modules' addresses differ only in their upper halves.
    let source = "function near_twin; add rcx, 1; ret; function far_twin, lib; add rcx, 2; ret
        start; lea rbx, [rip + table]; mov eax, r15d; and eax, 1; call [rbx + 8 * rax]; add rax, rbx; ret
        variables; table: .quad near_twin, far_twin";
    let case = Case::new(source, Bases::FAR);
    assert_eq!(case.linked.symbol("near_twin").0 as u32, case.linked.symbol("far_twin").0 as u32);
    assert_eq!(fired_in(&case, "guard"), 1);
}

#[test]
fn guard_declines_where_flags_are_passed() {
    fires("guard", 0, &dispatching("call rax", "adc rdx, 0", ""));
    fires("guard", 0, &dispatching("cmp rsi, rdi; call rax", "", "adc rdx, 0"));
    fires("guard", 0, &dispatching("add rsi, rdi; call rax; adc rdx, 0", "ret", "ret"));
    fires("guard", 0, &switching("mov ecx, 0; shl rdx, cl; setp dl", ""));
    fires("guard", 0, &switching("inc rdx; adc rdx, 0", ""));
}

#[test]
fn guard_restores_the_flags_of_a_jump_table() {
    fires("guard", 1, &switching("", "setc dl; setp dh; sets sil; setz dil"));
}

#[test]
fn inline_follows_frames_nests_and_tail_calls() {
    fires("inline", 1, &calling("mov [rsp - 8], rcx; add rax, [rsp - 8]; ret"));
    fires("inline", 1, &calling("push rbp; mov rbp, rsp; and rsp, -64; push rax; leave; ret"));
    fires("inline", 1, &calling("push rax; test r15b, 1; jne 1f; pop rbx; ret; 1: pop rcx; ret"));
    fires("inline", 1, &calling("add rax, 1; jmp tail; function tail; add rax, 2; ret"));
    fires(
        "inline",
        2,
        &calling("push rax; call inner; pop rbx; ret; function inner; add rax, 2; ret"),
    );
}

#[test]
fn inline_declines_an_unknown_stack_height() {
    fires("inline", 0, &calling("lea rcx, [rsp - 32]; sub rsp, 64; lea rsp, [rcx + 32]; ret"));
    fires("inline", 0, "start; push rax; call callee; ret; function callee; add rax, 1; ret 8");
}

#[test]
fn a_callee_may_change_its_return_address() {
    for change in [
        "mov [rsp], rcx",
        "pop rdx; push rcx",
        "add rsp, 8; push rcx",
        "mov rdx, rsp; mov [rdx], rcx",
        "push rbp; mov rbp, rsp; mov [rbp + 8], rcx; pop rbp",
        "test r15b, 1; je 1f; mov [rsp], rcx; 1:",
    ] {
        let body = format!("lea rcx, [rip + elsewhere]; {change}; ret; elsewhere: sub rax, 9; ret");
        fires("inline", 0, &calling(&body));
        // With a second caller the profile sees the call return, too.
        fires("inline", 0, &calling(&body.replace("rax, 9; ret", "rax, 9; jmp back")));
    }
}

#[test]
fn a_redirect_avoids_both_halves_of_a_locked_instruction() {
    let source = "function main; test r15b, 1; je 1f; lock; 1: xadd [rip + counter], rax
        .rept 20; add rbx, 1000; .endr; ret
        variables; counter: .quad 0";
    assert_eq!(
        optimized(&Case::new(source, Bases::FAR), &Settings::default()).summary.redirects,
        1
    );
}

#[test]
fn system_calls_and_pinned_code_stay() {
    let source = "start; mov eax, 24; syscall; nop; mov r11, rcx
        pinned: bswap rdx; after: .rept 20; add rbx, 1000; .endr; ret";
    let mut case = Case::new(source, Bases::FAR);
    case.linked.modules[0].pinned = vec![case.linked.symbol("pinned")..case.linked.symbol("after")];
    let copy = instructions(&optimized(&case, &without(&[])).images[0]);
    let has = |text| copy.iter().any(|insn| insn.to_string().starts_with(text));
    assert!(has("add rbx") && !has("syscall") && !has("bswap"));
}

#[test]
fn a_system_call_stub_stays_whole() {
    let case =
        Case::new(&calling("bswap edx; mov eax, 24; syscall; nop; mov r11, rcx; ret"), Bases::FAR);
    let copy = instructions(&optimized(&case, &Settings::default()).images[0]);
    assert!(copy.iter().all(|insn| !insn.to_string().starts_with("bswap")));
}

#[test]
fn guard_finds_a_near_reader_of_the_flags_behind_a_long_path() {
    let long = ".rept 200; lea rsi, [rsi + 1]; .endr";
    fires("guard", 0, &switching(&format!("inc rsi; je 1f; adc rdx, 0; ret; 1: {long}"), ""));
    fires("guard", 0, &switching(&format!("inc rsi; je 1f; {long}; ret; 1: adc rdx, 0"), ""));
}

#[test]
fn an_inlined_body_can_leave_for_shared_code() {
    let body = "push rax; test r15b, 1; jne cold; again: pop rbx; ret
        function cold; add rax, 1; jmp again; end:";
    let mut case = Case::new(&calling(body), Bases::FAR);
    let (start, end) = (case.linked.symbol("cold"), case.linked.symbol("end"));
    case.profile.blocks.push(BlockCount { start, size: (end - start) as u32, count: 1 });
    let Optimized { images, summary, .. } = optimized(&case, &Settings::default());
    let again = case.linked.symbol("again");
    let copies = images[0].map.iter().filter(|mapping| mapping.origin == again);
    assert!(summary.passes["inline"] == 1 && copies.count() >= 2);
}

#[test]
fn the_rarest_code_is_left_out_of_a_large_program_only() {
    let is_copied = |instructions: u32| {
        let source = format!(
            "start; ret; function rare; .rept 20; add rbx, 1000; .endr; ret
            function bulk; .rept {instructions}; movabs rax, 1 << 40; .endr; ret; end:"
        );
        let mut case = Case::new(&source, Bases::FAR);
        let [rare, bulk, end] = ["rare", "bulk", "end"].map(|name| case.linked.symbol(name));
        let ran = |start: Addr, end, count| BlockCount { start, size: (end - start) as u32, count };
        case.profile.blocks.extend([ran(rare, bulk, 1), ran(bulk, end, 100)]);
        let Optimized { images, summary, .. } = optimized(&case, &Settings::default());
        let is_copied = images[0].map.iter().any(|mapping| mapping.origin == rare);
        assert_ne!(summary.left_alone.iter().any(|it| it.what.contains("rarest")), is_copied);
        is_copied
    };
    assert_eq!([is_copied(1000), is_copied(110_000)], [true, false]);
}

#[test]
fn a_redirect_avoids_what_an_unseen_case_of_any_indirect_jump_reads() {
    for way_in in ["call leaf", "call stub"] {
        let source = format!(
            "function main; {way_in}; ret; function stub; jmp leaf
            function leaf; read: mov r14d, 1; .rept 70; add rbx, 1000; .endr
            lea rax, [rip + table]; mov ecx, r15d; and ecx, 1; mov rax, [rax + 8 * rcx]; jmp rax
            seen: ret; unseen: mov edx, [rip + read]; ret
            constants; table: .quad seen, unseen"
        );
        let case = Case::new(&source, Bases::FAR);
        let Optimized { images, .. } = optimized(&case, &Settings::default());
        assert!(images[0].redirects.iter().all(|it| it.at != case.linked.symbol("read")));
    }
}
