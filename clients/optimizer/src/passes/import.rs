//! Copies functions of far-away libraries, such as `memcpy` and `malloc`, next to their callers.
//!
//! A direct call then reaches them, and they can be inlined. A block that cannot run from here
//! is an exit, which costs no more than the far call would have.

use crate::trace::Traces;

/// The share of a function's calls that may leave the copy through such a block.
const MAX_EXIT_SHARE: f64 = 0.5;

pub fn run(traces: &mut Traces) -> usize {
    let cfg = traces.cfg;
    let mut imported = 0;
    for function in &cfg.functions {
        let entry = &cfg.blocks[function.entry];
        if traces.available[function.entry] || cfg.code.program.modules[entry.module].unloadable {
            continue;
        }
        let (portable, stuck): (Vec<usize>, Vec<usize>) =
            function.blocks.iter().partition(|&&block| traces.can_copy(block));
        let exits: u64 = stuck.iter().map(|&block| cfg.blocks[block].count).sum();
        if exits as f64 <= MAX_EXIT_SHARE * entry.count as f64 {
            portable.into_iter().for_each(|block| traces.available[block] = true);
            imported += 1;
        }
    }
    traces.link();
    imported
}
