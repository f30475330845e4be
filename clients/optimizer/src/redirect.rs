//! Chooses the original instructions that become jumps into the copy.
//!
//! A redirect replaces the start of exactly one executed instruction, so no branch, return address
//! or saved context can point into the middle of it. Exits lead to instructions that have no node
//! and, from guards, to indirect branches. Neither is redirected, so no exit leads back to itself.

use crate::cfg::{BlockId, Cfg};
use crate::code::{Code, Flow, Insn, MAX_INSTRUCTION, PAGE_SIZE};
use crate::image::{JUMP_SIZE, Redirect};
use crate::passes::guard;
use crate::stack::Heights;
use crate::{Addr, CopyAddr};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// A way in is a taken jump to another page. It has to buy at least this many instructions in the copy.
const MIN_RUN: usize = 16;
/// More if they end in a jump that no guard suits: an interpreter would come in for every handler.
const MIN_RUN_TO_DISPATCH: usize = 64;
const MAX_PROLOGUE: usize = 32;

/// An instruction, by its block and its index in [`Cfg::insns`].
pub(crate) type Site = (BlockId, usize);

/// Whether a jump written at `at` over an instruction of `size` bytes fits, and in one page.
pub fn fits(at: u64, size: usize) -> bool {
    size >= JUMP_SIZE && at % PAGE_SIZE + JUMP_SIZE as u64 <= PAGE_SIZE
}

/// The bytes that a jump replaces, of an instruction that it [`fits`].
pub(crate) fn replaced(instruction: &[u8]) -> [u8; JUMP_SIZE] {
    *instruction.first_chunk().expect("only long instructions are patched")
}

/// A jump to `to` in place of `insn`, which it [`fits`].
pub fn over(insn: &Insn, to: CopyAddr) -> Redirect {
    Redirect { at: insn.at(), to, replaced: replaced(insn.bytes()) }
}

/// A place for a jump that every call of `entry` passes before it branches or looks at its return
/// address, and how far rsp lies below that address there.
pub fn in_prologue(code: &Code, entry: Addr) -> Option<(Insn, u16)> {
    let extent = &code.program.module_at(entry)?.extent;
    let (mut insn, mut heights) = (code.decode(entry)?, Heights::ENTRY);
    for _ in 0..MAX_PROLOGUE {
        if insn.flow() != Flow::Next || insn.rip_target().is_some_and(|at| !extent.contains(&at)) {
            break;
        }
        if fits(insn.at().0, insn.bytes().len()) {
            return Some((insn, heights.rsp?.try_into().ok()?));
        }
        if heights.exposes_return_address(&insn) {
            break;
        }
        (insn, heights) = (code.decode(insn.next())?, heights.after(&insn));
    }
    None
}

/// The first usable instruction on every path from each place where the original code may be running:
/// function entries, loop heads, targets of indirect jumps, and what follows code that stays.
pub(crate) fn choose(cfg: &Cfg, copied: &[bool]) -> BTreeSet<Site> {
    let mut work: Vec<BlockId> = cfg.functions.iter().map(|function| function.entry).collect();
    for (block, info) in cfg.blocks.iter().enumerate() {
        let leaves = !copied[block] || cfg.last(block).flow() == Flow::IndirectJump;
        work.extend(
            cfg.successors(block).filter(|&next| leaves || cfg.blocks[next].start <= info.start),
        );
    }
    let covered = covered_starts(cfg);
    let mut visited = vec![false; cfg.blocks.len()];
    let mut taken = FxHashSet::default();
    let mut sites = BTreeSet::new();
    while let Some(block) = work.pop() {
        if !copied[block] || std::mem::replace(&mut visited[block], true) {
            continue;
        }
        // Code may jump over a `lock` prefix, from places that no survey finds.
        let usable = |insn: &Insn| {
            fits(insn.at().0, insn.bytes().len())
                && !matches!(insn.flow(), Flow::IndirectCall | Flow::IndirectJump)
                && !insn.decoded.has_lock_prefix()
                && !follows_lock_prefix(cfg, insn)
                && !covered.contains(&insn.at())
                && cfg.survey.may_overwrite(insn)
        };
        match cfg.blocks[block].insns.clone().find(|&index| usable(&cfg.insns[index])) {
            Some(index) if pays(cfg, copied, (block, index)) => {
                sites.extend(taken.insert(cfg.insns[index].at()).then_some((block, index)));
            }
            _ => work.extend(cfg.successors(block)),
        }
    }
    sites
}

/// Whether `insn` may be the rest of a locked instruction, which runs once the program has threads.
fn follows_lock_prefix(cfg: &Cfg, insn: &Insn) -> bool {
    let before = cfg.code.decode(Addr(insn.at().0.wrapping_sub(1)));
    before.is_some_and(|before| before.bytes()[0] == 0xf0)
}

/// The block starts that lie inside another executed instruction, and what follows them there.
fn covered_starts(cfg: &Cfg) -> FxHashSet<Addr> {
    let mut spans: Vec<(Addr, Addr)> =
        cfg.insns.iter().map(|insn| (insn.at(), insn.next())).collect();
    spans.sort_unstable();
    spans.dedup();
    let inside = |index: usize| {
        spans[index.saturating_sub(MAX_INSTRUCTION)..index]
            .iter()
            .any(|other| other.1 > spans[index].0)
    };
    (0..spans.len()).filter(|&index| inside(index)).map(|index| spans[index].0).collect()
}

/// Whether the likeliest path from `site` stays in the copy for a while, loops or calls into it.
fn pays(cfg: &Cfg, copied: &[bool], (mut block, index): Site) -> bool {
    let mut run = cfg.blocks[block].insns.end - index;
    while run < MIN_RUN_TO_DISPATCH {
        let next = match cfg.last(block).flow() {
            Flow::Call(_) | Flow::IndirectCall => return true,
            Flow::IndirectJump if !guard::suits_jump(cfg, block) => return false,
            Flow::IndirectJump | Flow::Return => None,
            _ => cfg.successors(block).max_by_key(|&next| cfg.blocks[next].count),
        };
        let Some(next) = next.filter(|&next| copied[next]) else { return run >= MIN_RUN };
        block = next;
        run += cfg.blocks[block].insns.len();
    }
    true
}
