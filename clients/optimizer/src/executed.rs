//! The instructions that a profile saw, each decoded once, with how often it ran.

use crate::addr_set::AddrSet;
use crate::code::{Code, Insn};
use crate::{Addr, BlockCount};
use std::collections::BTreeMap;

/// Counts are capped here, so that sums and products of them stay far from overflow.
pub const MAX_COUNT: u64 = 1 << 40;

/// Planning time, the pause and memory grow with the code. Beyond this many bytes of it, the rarest
/// is left out, as far as it makes up no more than this share of the executed instructions.
const AMPLE_BYTES: u64 = 1 << 20;
const RARE_SHARE: f64 = 0.002;

pub struct Executed {
    /// Sorted by address. Instructions may overlap.
    pub insns: Vec<Insn>,
    /// For each instruction.
    pub counts: Vec<u64>,
    starts: AddrSet,
}

impl Executed {
    pub fn decode(code: &Code, mut blocks: Vec<BlockCount>) -> Self {
        blocks.retain(|block| block.size > 0);
        blocks.sort_unstable_by_key(|block| block.start);
        let (mut insns, mut starts) = (Vec::new(), AddrSet::default());
        for block in &blocks {
            code.decode_while(block.start, |insn| {
                insns.extend(starts.insert(insn.at()).then_some(*insn));
                goes_on(block, insn).is_some()
            });
        }
        // Only overlapping instructions are out of order.
        if !insns.is_sorted_by_key(Insn::at) {
            insns.sort_by_cached_key(Insn::at);
        }

        let mut executed = Self { counts: vec![0; insns.len()], insns, starts };
        let mut first = 0;
        for block in &blocks {
            let Some(start) = executed.find(first, block.start) else { continue };
            first = start;
            let mut next = Some(start);
            while let Some(index) = next {
                let count = &mut executed.counts[index];
                *count = count.saturating_add(block.count).min(MAX_COUNT);
                next =
                    goes_on(block, &executed.insns[index]).and_then(|at| executed.find(index, at));
            }
        }
        executed
    }

    /// Forgets the rarest instructions of a large program, and says how often they ran in all.
    pub fn drop_rare(&mut self) -> u64 {
        let sizes = self.insns.iter().map(|insn| insn.bytes().len() as u64);
        let (least, dropped) = least_count(self.counts.iter().copied().zip(sizes));
        if dropped > 0 {
            let mut counts = self.counts.iter();
            self.insns.retain(|_| counts.next().is_some_and(|&count| count >= least));
            self.counts.retain(|&count| count >= least);
            self.starts = self.insns.iter().map(Insn::at).collect();
        }
        dropped
    }

    pub fn contains(&self, at: Addr) -> bool {
        self.starts.contains(at)
    }

    /// The index of the instruction at `at`, which lies a little after the one with index `from`.
    pub fn find(&self, from: usize, at: Addr) -> Option<usize> {
        self.contains(at).then(|| (from..self.insns.len()).find(|&i| self.insns[i].at() == at))?
    }
}

/// Where `block` goes on after `insn`.
fn goes_on(block: &BlockCount, insn: &Insn) -> Option<Addr> {
    let at = insn.next();
    (at - block.start < block.size.into() && insn.successors().any(|next| next == at)).then_some(at)
}

/// Of instructions given by count and size, the least count to keep and the sum of those below it.
/// Equal counts stay or go together, so that no path is cut in the middle.
fn least_count(insns: impl Iterator<Item = (u64, u64)>) -> (u64, u64) {
    let mut by_count: BTreeMap<u64, (u64, u64)> = BTreeMap::new();
    let (mut bytes, mut total) = (0, 0.0);
    for (count, size) in insns {
        let (runs, sizes) = by_count.entry(count).or_default();
        (*runs, *sizes) = (runs.saturating_add(count), *sizes + size);
        (bytes, total) = (bytes + size, total + count as f64);
    }
    let mut dropped = 0u64;
    for (count, (runs, sizes)) in by_count {
        bytes -= sizes;
        if bytes < AMPLE_BYTES || dropped.saturating_add(runs) as f64 > RARE_SHARE * total {
            return (count, dropped);
        }
        dropped = dropped.saturating_add(runs);
    }
    (0, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_rare_code_of_a_large_program_is_dropped() {
        let least = |insns: &[(u64, u64)]| least_count(insns.iter().copied());
        let (half, ample) = (AMPLE_BYTES / 2, AMPLE_BYTES);
        assert_eq!(least(&[]), (0, 0));
        assert_eq!(least(&[(1, half), (10_000, half)]), (1, 0), "small");
        assert_eq!(least(&[(1, ample), (2, half), (10_000, half)]), (2, 1), "down to the size");
        assert_eq!(least(&[(1, 1), (1, 1), (50, 1), (10_000, ample)]), (50, 2), "up to the share");
        assert_eq!(least(&[(7, ample), (7, ample), (7, ample)]), (7, 0), "all alike");
    }
}
