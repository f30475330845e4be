//! Finds the blocks of one function by following both sides of its branches.
//!
//! Descent may stray into bytes that are not code. That is harmless: their copy never runs.

use crate::lookup::push_target;
use dynopt_optimizer::code::{Code, Flow, Insn};
use dynopt_optimizer::emit::RED_ZONE;
use dynopt_optimizer::{Addr, Module};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// What lies beyond this many instructions is copied later, if it runs.
const MAX_INSTRUCTIONS: usize = 40_000;
/// The same for code that the unwind table does not delimit.
const MAX_WITHOUT_BOUNDS: usize = 1_000;

/// The function around `at`, or else the gap between two functions, and how much to take of it.
pub fn bounds(module: &Module, at: Addr) -> (Range<Addr>, usize) {
    if let Some(function) = module.function_at(at) {
        return (function.clone(), MAX_INSTRUCTIONS);
    }
    let after = module.functions.partition_point(|function| function.start <= at);
    let start = module.functions[..after].last().map_or(module.extent.start, |before| before.end);
    let end = module.functions.get(after).map_or(module.extent.end, |next| next.start);
    (start..end, MAX_WITHOUT_BOUNDS)
}

/// Whether `insn` has to run at its own address, wherever its copy would lie.
pub fn stays(module: &Module, insn: &Insn) -> bool {
    let pinned = |range: &Range<Addr>| range.start < insn.next() && insn.at() < range.end;
    let foreign = insn
        .rip_target()
        .is_some_and(|at| !(module.extent.start..=module.extent.end).contains(&at));
    foreign
        || module.pinned.iter().any(pinned)
        || match insn.flow() {
            Flow::Stay => true,
            Flow::IndirectCall | Flow::IndirectJump => push_target(insn, RED_ZONE).is_none(),
            _ => false,
        }
}

pub struct Block {
    /// Into [`Function::insns`]. Only the last may transfer control or stay.
    pub insns: Range<usize>,
    /// Whether the last instruction stays.
    pub stays: bool,
    /// Whether just one edge leads here, and that directly.
    pub single_entry: bool,
}

pub struct Function {
    pub insns: Vec<Insn>,
    /// Sorted by address.
    pub blocks: Vec<Block>,
    by_start: FxHashMap<Addr, usize>,
}

impl Function {
    /// Descends from `roots`, which share their [`bounds`], up to what is `copied` already.
    pub fn new(code: &Code, roots: &[Addr], copied: impl Fn(Addr) -> bool) -> Option<Self> {
        let module = code.program.module_at(*roots.first()?)?;
        let (range, limit) = bounds(module, roots[0]);
        let mut found: FxHashMap<Addr, (Insn, bool)> = FxHashMap::default();
        // The ways into each block. One that may come through a gate counts double.
        let mut entries: FxHashMap<Addr, u32> = roots.iter().map(|&root| (root, 2)).collect();
        let mut work = roots.to_vec();
        while let Some(mut at) = work.pop() {
            let first = at;
            loop {
                if found.contains_key(&at) {
                    // Two lines that overlap run into each other.
                    if at != first {
                        *entries.entry(at).or_default() += 2;
                    }
                    break;
                }
                let full = found.len() >= limit && !roots.contains(&at);
                if full || !range.contains(&at) || copied(at) {
                    break;
                }
                let Some(insn) = code.decode(at) else { break };
                let stays = stays(module, &insn);
                found.insert(at, (insn, stays));
                if stays {
                    break;
                }
                if insn.flow() != Flow::Next {
                    for next in insn.successors() {
                        *entries.entry(next).or_default() += if next <= at { 2 } else { 1 };
                        work.push(next);
                    }
                    break;
                }
                at = insn.next();
            }
        }
        Some(Self::split(&found, entries)).filter(|function| !function.blocks.is_empty())
    }

    fn split(found: &FxHashMap<Addr, (Insn, bool)>, mut entries: FxHashMap<Addr, u32>) -> Self {
        let mut starts: Vec<Addr> =
            entries.keys().copied().filter(|at| found.contains_key(at)).collect();
        starts.sort_unstable();
        let (mut insns, mut blocks) = (Vec::with_capacity(found.len()), Vec::new());
        for start in &starts {
            let (first, mut last) = (insns.len(), &found[start]);
            insns.push(last.0);
            while let (insn, false) = last
                && insn.flow() == Flow::Next
            {
                if let Some(count) = entries.get_mut(&insn.next()) {
                    *count += 1;
                    break;
                }
                let Some(next) = found.get(&insn.next()) else { break };
                last = next;
                insns.push(last.0);
            }
            blocks.push(Block { insns: first..insns.len(), stays: last.1, single_entry: false });
        }
        for (block, start) in blocks.iter_mut().zip(&starts) {
            block.single_entry = entries[start] == 1;
        }
        let by_start =
            starts.into_iter().enumerate().map(|(block, start)| (start, block)).collect();
        Self { insns, blocks, by_start }
    }

    pub fn block_at(&self, start: Addr) -> Option<usize> {
        self.by_start.get(&start).copied()
    }

    pub fn insns_of(&self, block: usize) -> &[Insn] {
        &self.insns[self.blocks[block].insns.clone()]
    }
}
