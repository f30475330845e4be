//! Tests an indirect call or jump for its hot targets, and goes to their copies directly.
//!
//! Pointers and tables keep their original values, so an unguarded branch lands in the original
//! code. A guard needs no register and no stack, but it changes the flags, and the target that it
//! misses may be one that nobody has seen. So it is placed only where
//! - the branch is a call or a tail call, which by the ABI passes nothing in the flags, and no code
//!   in sight sets flags for it or reads them after it; or
//! - the flags come from the addition that computed a jump table's target, which a miss repeats.

use crate::Addr;
use crate::cfg::{BlockId, Cfg};
use crate::code::Insn;
use crate::emit::memory_operand;
use crate::flags::{self, Liveness};
use crate::trace::{Edge, End, Node, NodeId, Target, Traces};
use iced_x86::{Code, Mnemonic, OpKind, Register};

const MAX_GUARDS: usize = 12;
/// A target is guarded if it takes this share of the branches that get as far as its guard.
/// The share is low, since a miss fetches the original code and jumps back from there.
const MIN_SHARE: f64 = 0.08;

pub fn run(traces: &mut Traces) -> usize {
    traces.available_nodes().into_iter().map(|node| guard(traces, node)).sum()
}

fn guard(traces: &mut Traces, mut node: NodeId) -> usize {
    let (cfg, site) = (traces.cfg, traces.site(node));
    let Node { block, end, .. } = traces.nodes[node];
    let insns = cfg.insns_of(block);
    let (return_to, restore_flags) = match end {
        End::IndirectCall { .. } => (Some(site.next()), false),
        End::IndirectJump { .. } if adds_up_its_target(insns) => (None, true),
        End::IndirectJump { .. } if is_tail_call(cfg, site) => (None, false),
        _ => return 0,
    };
    let reads_flags =
        |&(target, _): &(Addr, u64)| flags::liveness(cfg.code, target, return_to) == Liveness::Read;
    let comparable =
        site.decoded.op0_kind() == OpKind::Register || memory_operand(site, 4).is_some();
    if !comparable || prepares_flags(insns) || cfg.targets(site).iter().any(reads_flags) {
        return 0;
    }

    let total: u64 = cfg.targets(site).iter().map(|&(_, count)| count).sum();
    let scale = traces.nodes[node].count as f64 / total as f64;
    let mut guards = 0;
    for &(expected, seen) in cfg.targets(site) {
        let left = traces.nodes[node].count;
        let hits = ((seen as f64 * scale).round() as u64).min(left);
        if guards == MAX_GUARDS || (hits as f64) < MIN_SHARE * left as f64 {
            break;
        }
        let to @ Target::Node(_) = traces.resolve(block, expected) else { continue };
        let part = Node { origin: site.at(), body: 0..0, guarded: true, ..traces.nodes[node] };
        let mut hit = Edge { to, count: hits };
        let misses = left - hits;
        let miss_end = match end {
            End::IndirectCall { next } => {
                let end = End::Call { callee: hit, next: Edge { count: hits, ..next } };
                hit.to = Target::Node(traces.add(Node { end, count: hits, ..part.clone() }));
                End::IndirectCall { next: Edge { count: misses, ..next } }
            }
            _ => End::IndirectJump { restore_flags },
        };
        guards += 1;
        // A target that nobody has seen may look at its caller, so the original makes that call.
        if misses == 0 && !restore_flags {
            let miss = Edge { to: Target::Original(site.at()), count: 0 };
            traces.nodes[node].end = End::Guard { expected, hit, miss };
            break;
        }
        let rest = traces.add(Node { end: miss_end, count: misses, ..part });
        let miss = Edge { to: Target::Node(rest), count: misses };
        traces.nodes[node].end = End::Guard { expected, hit, miss };
        node = rest;
    }
    guards
}

/// Whether the indirect jump that ends `block` is of a kind that can be guarded.
pub fn suits_jump(cfg: &Cfg, block: BlockId) -> bool {
    adds_up_its_target(cfg.insns_of(block)) || is_tail_call(cfg, cfg.last(block))
}

/// Whether the block ends in `add a, b; jmp a`.
fn adds_up_its_target(insns: &[Insn]) -> bool {
    let [.., add, jump] = insns else { return false };
    let (add, jump) = (&add.decoded, &jump.decoded);
    matches!(add.code(), Code::Add_rm64_r64 | Code::Add_r64_rm64)
        && [add.op0_kind(), add.op1_kind(), jump.op0_kind()] == [OpKind::Register; 3]
        && add.op0_register() == jump.op0_register()
        && add.op0_register() != add.op1_register()
}

/// Whether the jump goes through no table and was seen to lead only to the starts of functions.
fn is_tail_call(cfg: &Cfg, site: &Insn) -> bool {
    let program = cfg.code.program;
    let starts_function = |at| {
        program
            .module_at(at)
            .and_then(|module| module.function_at(at))
            .is_some_and(|f| f.start == at)
    };
    site.decoded.memory_index() == Register::None
        && cfg.targets(site).iter().all(|&(to, _)| starts_function(to))
}

/// Whether the block sets flags with an instruction that does nothing else, and leaves them unread.
fn prepares_flags(insns: &[Insn]) -> bool {
    use Mnemonic::{Bt, Clc, Cmc, Cmp, Comisd, Comiss, Popfq, Sahf, Stc, Test, Ucomisd, Ucomiss};
    let uses_flags = |insn: &&Insn| {
        (insn.decoded.rflags_read() | insn.decoded.rflags_modified()) & flags::STATUS != 0
    };
    insns.iter().rfind(uses_flags).is_some_and(|insn| {
        matches!(
            insn.decoded.mnemonic(),
            Bt | Clc | Cmc | Cmp | Comisd | Comiss | Popfq | Sahf | Stc | Test | Ucomisd | Ucomiss
        )
    })
}
