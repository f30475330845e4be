//! From the counters to a [`Profile`].

use crate::counter::{After, Counter};
use crate::entrances::is_copyable;
use dynopt_optimizer::code::Flow;
use dynopt_optimizer::{Addr, BlockCount, EdgeCount, Profile};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Instructions average this many bytes.
const INSTRUCTION_SIZE: u32 = 4;

impl Counter<'_> {
    /// What was measured. Code that ran only while nothing was measured has a count of one.
    ///
    /// Code that cannot be copied has no counters, so it is weighed by `samples`: addresses at which
    /// running threads were found, anywhere.
    pub fn profile(&self, samples: &[Addr]) -> Profile {
        let mut profile = Profile::default();
        for zone in &self.zones {
            for block in zone.blocks.iter().filter(|block| zone.counts.has_run(block.counter)) {
                let count = zone.counts.weight(block.counter);
                profile.blocks.push(BlockCount { start: block.start, size: block.size, count });
                let taken = block.taken(|counter| zone.counts.measured(counter)).min(count);
                if taken > 0
                    && let Some(Flow::Branch(to)) =
                        self.code.decode(block.last).map(|last| last.flow())
                {
                    profile.edges.push(EdgeCount { from: block.last, to, count: taken });
                }
            }
        }
        for pair in self.pairs.iter().filter(|pair| !matches!(pair.site.flow(), Flow::Call(_))) {
            let count = self.zones[pair.zone].hits.weight(pair.entry);
            profile.edges.push(EdgeCount { from: pair.site.at(), to: pair.target, count });
        }
        for tail in &self.tails {
            let count = match tail.after {
                After::Block(counter) => self.zones[tail.zone].counts.weight(counter),
                After::Entry(entry) => self.zones[tail.zone].hits.weight(entry),
            };
            profile.blocks.push(BlockCount { start: tail.start, size: tail.size, count });
        }
        self.add_entrances(&mut profile);
        let (program, replaced) = (self.code.program, self.replaced_modules());
        let is_current =
            |at| program.module_index(at).is_none_or(|module| !replaced.contains(&module));
        profile.blocks.retain(|block| is_current(block.start));
        profile.edges.retain(|edge| is_current(edge.from) && is_current(edge.to));
        self.add_uncounted(&mut profile, samples);
        profile
    }

    /// An instruction that ran only under its redirect has the count of the block behind it.
    fn add_entrances(&self, profile: &mut Profile) {
        let mut missing: BTreeSet<Addr> = self.entrances.chosen().collect();
        for block in &profile.blocks {
            missing
                .extract_if(block.start..block.start + block.size.into(), |_| true)
                .for_each(drop);
        }
        let counts: FxHashMap<Addr, u64> =
            profile.blocks.iter().map(|block| (block.start, block.count)).collect();
        for insn in missing.into_iter().filter_map(|at| self.code.decode(at)) {
            let size = insn.bytes().len() as u32;
            let count = counts.get(&insn.next());
            profile.blocks.extend(count.map(|&count| BlockCount { start: insn.at(), size, count }));
        }
    }

    fn add_uncounted(&self, profile: &mut Profile, samples: &[Addr]) {
        let program = self.code.program;
        let is_its_own = |pc| program.generates_code || program.module_at(pc).is_some();
        let is_uncounted =
            |&pc: &Addr| is_its_own(pc) && !is_copyable(program, pc) && !self.holds(pc);
        let uncounted: Vec<Addr> = samples.iter().copied().filter(is_uncounted).collect();
        let bytes: f64 =
            profile.blocks.iter().map(|block| block.count as f64 * f64::from(block.size)).sum();
        let counted = (samples.len() - uncounted.len()).max(1);
        let count = (bytes / f64::from(INSTRUCTION_SIZE) / counted as f64).max(1.0) as u64;
        profile.blocks.extend(uncounted.into_iter().map(|start| BlockCount {
            start,
            size: 1,
            count,
        }));
    }
}
