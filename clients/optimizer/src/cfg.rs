//! The control-flow graph of the executed code, across all modules.
//!
//! Only instructions that the profile saw are in it. Two blocks may overlap, as where glibc jumps
//! over a `lock` prefix, so everything is keyed by instruction address, never by byte range.

use crate::addr_set::AddrSet;
use crate::code::{Code, Flow, Insn};
use crate::executed::{Executed, MAX_COUNT};
use crate::survey::{SeenTargets, Survey};
use crate::{Addr, Profile};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

/// A function this short that makes a system call stays whole: libc's cancellation handler tests
/// whether a thread is anywhere between the stub's first instruction and the call.
const MAX_SYSCALL_STUB: u64 = 64;

pub type BlockId = usize;

/// Why executed code is not copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    Module(usize),
    Generated,
    NoUnwindEntry,
    Pinned,
    OwnAddress,
    ReturnAddress,
    NeverReturned,
    Rare,
}

#[derive(Debug)]
pub struct Block {
    pub start: Addr,
    /// Into [`Cfg::insns`]. Only the last may transfer control.
    pub insns: Range<usize>,
    pub count: u64,
    /// How often the last instruction, if it is a conditional branch, was taken.
    pub taken: u64,
    pub module: usize,
    pub function: usize,
    /// Set on a block of one instruction that has to run where it is.
    pub skip: Option<Skip>,
}

#[derive(Debug)]
pub struct Function {
    pub entry: BlockId,
    pub blocks: Vec<BlockId>,
    /// The start of its range in the unwind table, or else of its entry.
    pub start: Addr,
    /// Instructions executed.
    pub weight: u64,
}

pub struct Cfg<'a> {
    pub code: &'a Code<'a>,
    pub survey: Survey<'a>,
    pub insns: Vec<Insn>,
    /// Sorted by address.
    pub blocks: Vec<Block>,
    pub functions: Vec<Function>,
    pub seen: SeenTargets,
    /// Instructions executed in all, and those of them that cannot be copied.
    pub executed: u64,
    pub skipped: BTreeMap<Skip, u64>,
    by_address: FxHashMap<Addr, BlockId>,
}

impl<'a> Cfg<'a> {
    /// Unless `whole`, the rarest code of a large program is left out.
    pub fn build(code: &'a Code<'a>, profile: &Profile, whole: bool) -> Self {
        let mut cfg = Self {
            code,
            survey: Survey::new(code),
            insns: Vec::new(),
            blocks: Vec::new(),
            functions: Vec::new(),
            seen: seen_targets(profile),
            executed: 0,
            skipped: BTreeMap::new(),
            by_address: FxHashMap::default(),
        };
        let mut executed = cfg.decode_executed(profile);
        if !whole && let rare @ 1.. = executed.drop_rare() {
            cfg.note_skipped(Skip::Rare, rare);
        }
        cfg.split_into_blocks(profile, &executed);
        cfg.group_into_functions();
        cfg
    }

    pub fn block_at(&self, at: Addr) -> Option<BlockId> {
        self.by_address.get(&at).copied()
    }

    pub fn insns_of(&self, block: BlockId) -> &[Insn] {
        &self.insns[self.blocks[block].insns.clone()]
    }

    pub fn last(&self, block: BlockId) -> &Insn {
        &self.insns[self.blocks[block].insns.end - 1]
    }

    pub fn weight(&self, block: BlockId) -> u64 {
        self.blocks[block].count * self.blocks[block].insns.len() as u64
    }

    /// The targets seen for an indirect branch, hottest first.
    pub fn targets(&self, insn: &Insn) -> &[(Addr, u64)] {
        self.seen.get(&insn.at()).map_or(&[], Vec::as_slice)
    }

    /// The executed blocks that can follow `block` in the same frame.
    pub fn successors(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        let last = self.last(block);
        let indirect = if last.flow() == Flow::IndirectJump { self.targets(last) } else { &[] };
        last.successors()
            .chain(indirect.iter().map(|&(target, _)| target))
            .filter_map(|at| self.block_at(at))
    }

    fn callees(&self, insn: &Insn) -> Vec<Addr> {
        match insn.flow() {
            Flow::Call(callee) => vec![callee],
            Flow::IndirectCall => self
                .targets(insn)
                .iter()
                .map(|&(target, _)| target)
                .chain(self.code.bound_target(insn))
                .collect(),
            _ => Vec::new(),
        }
    }

    fn note_skipped(&mut self, why: Skip, instructions: u64) {
        let total = self.skipped.entry(why).or_default();
        *total = total.saturating_add(instructions);
    }

    /// Every executed instruction of the modules that may be copied.
    fn decode_executed(&mut self, profile: &Profile) -> Executed {
        let program = self.code.program;
        let mut copyable = Vec::new();
        for block in profile.blocks.iter().filter(|block| block.count > 0) {
            let count = block.count.min(MAX_COUNT);
            let skip = match program.module_index(block.start) {
                None => Some(Skip::Generated),
                Some(index) if program.modules[index].left_alone.is_some() => {
                    Some(Skip::Module(index))
                }
                // A runtime's hand-written stubs walk the stack by address, as its generated code does.
                Some(index)
                    if program.generates_code
                        && program.modules[index].function_at(block.start).is_none() =>
                {
                    Some(Skip::NoUnwindEntry)
                }
                Some(_) => None,
            };
            let Some(skip) = skip else {
                copyable.push(*block);
                continue;
            };
            // Instructions average four bytes.
            let instructions = count.saturating_mul(block.size.div_ceil(4).into());
            self.note_skipped(skip, instructions);
            self.executed = self.executed.saturating_add(instructions);
        }
        let executed = Executed::decode(self.code, copyable);
        self.executed = executed.counts.iter().fold(self.executed, |sum, &n| sum.saturating_add(n));
        executed.insns.iter().for_each(|insn| self.survey.note_entered(insn.at()));
        executed
    }

    fn why_it_stays(&mut self, insn: &Insn, executed: &Executed) -> Option<Skip> {
        let pinned = &self.code.program.module_at(insn.at())?.pinned;
        if pinned.iter().any(|range| range.start < insn.next() && insn.at() < range.end) {
            return Some(Skip::Pinned);
        }
        match insn.flow() {
            Flow::Stay => Some(Skip::OwnAddress),
            Flow::Call(_) | Flow::IndirectCall => {
                let exposed = self.survey.is_caller_sensitive(insn)
                    || self
                        .callees(insn)
                        .into_iter()
                        .any(|callee| self.survey.uses_return_address(callee, &self.seen));
                // What follows a call that was never seen to return may be data for the callee.
                let never_returned = !executed.contains(insn.next());
                exposed
                    .then_some(Skip::ReturnAddress)
                    .or(never_returned.then_some(Skip::NeverReturned))
            }
            _ => None,
        }
    }

    /// Every address in a short function that made a system call.
    fn syscall_stubs(&self, executed: &Executed) -> AddrSet {
        (executed.insns.iter())
            .filter(|insn| insn.decoded.mnemonic() == iced_x86::Mnemonic::Syscall)
            .filter_map(|insn| self.code.program.module_at(insn.at())?.function_at(insn.at()))
            .filter(|function| function.end - function.start <= MAX_SYSCALL_STUB)
            .flat_map(|function| (function.start.0..function.end.0).map(Addr))
            .collect()
    }

    fn split_into_blocks(&mut self, profile: &Profile, executed: &Executed) {
        let mut leaders: AddrSet = profile.blocks.iter().map(|block| block.start).collect();
        let mut staying = FxHashMap::default();
        let in_stub = self.syscall_stubs(executed);
        for insn in &executed.insns {
            let at = insn.at();
            let stays = self.why_it_stays(insn, executed);
            let stays = stays.or(in_stub.contains(at).then_some(Skip::OwnAddress));
            if let Some(skip) = stays {
                staying.insert(at, skip);
                leaders.insert(at);
            }
            if stays.is_some() || insn.flow() != Flow::Next {
                leaders.extend(insn.successors().chain(self.callees(insn)));
                leaders.extend(self.targets(insn).iter().map(|&(target, _)| target));
            }
        }

        self.insns.reserve(executed.insns.len());
        let is_leader = |&index: &usize| leaders.contains(executed.insns[index].at());
        for mut index in (0..executed.insns.len()).filter(is_leader) {
            let (mut insn, count) = (executed.insns[index], executed.counts[index]);
            let (start, first) = (insn.at(), self.insns.len());
            let skip = staying.get(&start).copied();
            self.by_address.insert(start, self.blocks.len());
            self.insns.push(insn);
            while skip.is_none() && insn.flow() == Flow::Next && !leaders.contains(insn.next()) {
                let Some(next) = executed.find(index, insn.next()) else { break };
                (index, insn) = (next, executed.insns[next]);
                self.insns.push(insn);
            }
            if let Some(skip) = skip {
                self.note_skipped(skip, count);
            }
            let taken = self.targets(&insn).first().map_or(0, |&(_, taken)| taken.min(count));
            let module =
                self.code.program.module_index(start).expect("it was decoded from a module");
            let insns = first..self.insns.len();
            self.blocks.push(Block {
                start,
                insns,
                count,
                taken,
                module,
                function: usize::MAX,
                skip,
            });
        }
    }

    /// A function is what an entry reaches without passing another entry or leaving its unwind range.
    /// Blocks that no entry reaches, such as a loop that was running already, start their own.
    fn group_into_functions(&mut self) {
        let modules = self.code.program.modules;
        let range_start =
            |block: &Block| modules[block.module].function_at(block.start).map(|range| range.start);
        let ranges: Vec<Option<Addr>> = self.blocks.iter().map(range_start).collect();
        let all = 0..self.blocks.len();
        let called: FxHashSet<Addr> =
            all.clone().flat_map(|block| self.callees(self.last(block))).collect();
        let is_entry: Vec<bool> = (self.blocks.iter().zip(&ranges))
            .map(|(block, &range)| called.contains(&block.start) || range == Some(block.start))
            .collect();
        for entry in all.clone().filter(|&block| is_entry[block]).chain(all) {
            if self.blocks[entry].function != usize::MAX {
                continue;
            }
            let function = self.functions.len();
            self.blocks[entry].function = function;
            let mut blocks = vec![entry];
            let mut done = 0;
            while let Some(&block) = blocks.get(done) {
                done += 1;
                for next in self.successors(block).collect::<Vec<_>>() {
                    let same_range = ranges[next] == ranges[entry]
                        && self.blocks[next].module == self.blocks[entry].module;
                    if same_range && !is_entry[next] && self.blocks[next].function == usize::MAX {
                        self.blocks[next].function = function;
                        blocks.push(next);
                    }
                }
            }
            let weight =
                blocks.iter().fold(0u64, |sum, &block| sum.saturating_add(self.weight(block)));
            let start = self.blocks[entry].start;
            self.survey.visit(start, &self.seen);
            self.functions.push(Function {
                entry,
                blocks,
                start: ranges[entry].unwrap_or(start),
                weight,
            });
        }
    }
}

fn seen_targets(profile: &Profile) -> SeenTargets {
    let mut counts: FxHashMap<(Addr, Addr), u64> = FxHashMap::default();
    for edge in profile.edges.iter().filter(|edge| edge.count > 0) {
        let total = counts.entry((edge.from, edge.to)).or_default();
        *total = total.saturating_add(edge.count).min(MAX_COUNT);
    }
    let mut seen = SeenTargets::default();
    for ((from, to), count) in counts {
        seen.entry(from).or_default().push((to, count));
    }
    seen.values_mut()
        .for_each(|targets| targets.sort_unstable_by_key(|&(to, count)| (Reverse(count), to)));
    seen
}
