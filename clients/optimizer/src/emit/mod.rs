//! Turns ordered nodes into an [`Image`]: code, unwind table, map, patches and symbols.

mod assembler;
mod lower;
mod unwind;

pub use assembler::{
    Assembled, Assembler, Label, MAX_CODE_SIZE, Origin, Place, RED_ZONE, SPILLED, reaches,
    rip_operand,
};
pub use lower::{memory_operand, works_from_afar};

use crate::image::{Drain, Redirect, Symbol};
use crate::redirect::{self, Site};
use crate::trace::{Edge, End, NodeId, Traces};
use crate::{Image, Placement};
use lower::Lowering;
use std::collections::BTreeSet;

/// `None` if the code would pass [`MAX_CODE_SIZE`].
pub(crate) fn emit(
    traces: &Traces,
    order: &[NodeId],
    sites: &BTreeSet<Site>,
    placement: Placement,
) -> Option<Image> {
    let cfg = traces.cfg;
    let mut asm = Assembler::new(placement);
    let labels = traces.nodes.iter().map(|_| asm.label()).collect();
    let mut lowering = Lowering { traces, asm, labels };
    let (mut entrances, mut ends) = (Vec::new(), Vec::new());
    for (position, &node) in order.iter().enumerate() {
        lowering.asm.bind(lowering.labels[node]);
        let body = traces.nodes[node].body.clone();
        for (index, insn) in cfg.insns.iter().enumerate().take(body.end + 1).skip(body.start) {
            if sites.contains(&(node, index)) {
                entrances.push((insn, lowering.asm.here()));
            }
            if index < body.end {
                lowering.plain(insn);
            }
        }
        ends.push(lowering.asm.here());
        lowering.end(node, order.get(position + 1).copied());
    }
    let Lowering { asm, labels, .. } = lowering;
    let assembled = asm.finish()?;
    let address = |label| assembled.address(assembled.index(label));

    let mut redirects: Vec<Redirect> =
        (entrances.into_iter()).map(|(insn, label)| redirect::over(insn, address(label))).collect();
    redirects.sort_unstable_by_key(|redirect| redirect.at);

    // A thread that returns into a retired copy leaves it at the next call or turn of a loop.
    let mut position_of = vec![0; traces.nodes.len()];
    order.iter().enumerate().for_each(|(position, &node)| position_of[node] = position);
    let mut drains = Vec::new();
    for (position, &node) in order.iter().enumerate() {
        let (end, last) = (traces.nodes[node].end, assembled.index(ends[position]));
        if matches!(end, End::Call { .. } | End::Enter(_)) {
            drains.extend(drain(&assembled, last));
        }
        for head in end.edges().filter_map(Edge::node).filter(|&to| position_of[to] <= position) {
            drains.extend(
                (assembled.index(labels[head])..=last)
                    .take(64)
                    .find_map(|index| drain(&assembled, index)),
            );
        }
    }
    drains.sort_unstable_by_key(|drain| drain.at);
    drains.dedup();

    let function_of =
        |&node: &NodeId| cfg.functions[cfg.blocks[traces.nodes[node].block].function].start;
    let mut symbols: Vec<Symbol> = Vec::new();
    let mut end = assembled.address(usize::MAX);
    for nodes in order.chunk_by(|a, b| function_of(a) == function_of(b)).rev() {
        let start = address(labels[nodes[0]]);
        symbols.extend((start < end).then(|| Symbol {
            start,
            size: (end - start) as u32,
            function: function_of(&nodes[0]),
        }));
        end = start;
    }
    symbols.reverse();
    Some(Image { redirects, drains, symbols, ..assembled.image })
}

/// A drain on the instruction with that index, if it can take one.
fn drain(assembled: &Assembled, index: usize) -> Option<Drain> {
    let image = &assembled.image;
    let mapping = image.map.get(index)?;
    let size = (assembled.address(index + 1) - mapping.at) as usize;
    let bytes = &image.code[(mapping.at - image.placement.code) as usize..];
    (mapping.exact
        && redirect::fits(mapping.at.0, size)
        && reaches(image.placement, mapping.origin))
    .then(|| Drain { at: mapping.at, to: mapping.origin, replaced: redirect::replaced(bytes) })
}
