//! Searches the original for an instruction that would read the flags that a guard leaves.

use crate::operand::{Operand, near_target};
use crate::original::{Kind, Original};
use dynopt_optimizer::Addr;
use iced_x86::{FlowControl, Instruction, Mnemonic, Register, RflagsBits as Bits};

const COMPARE_WRITES: u32 = Bits::OF | Bits::SF | Bits::ZF | Bits::AF | Bits::CF | Bits::PF;
/// How many instructions are looked at, nearest first. Compiled code sets the flags within a few.
const HORIZON: usize = 64;

/// The flags that `insn` writes even if its count is zero.
fn always_written(insn: &Instruction) -> u32 {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    let count = match insn.mnemonic() {
        Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shr => Operand::of(insn, 1),
        Shld | Shrd => Operand::of(insn, 2),
        _ => Operand::Other,
    };
    let repeated =
        insn.is_string_instruction() && (insn.has_repe_prefix() || insn.has_repne_prefix());
    if repeated || count == Operand::Register(Register::CL) { 0 } else { insn.rflags_modified() }
}

/// An instruction that can read a flag from before `start`. A return goes on at `returns_to`.
pub fn reader(original: &mut Original, start: Addr, returns_to: Option<Addr>) -> Option<Addr> {
    let mut queue = vec![(start, COMPARE_WRITES, returns_to)];
    for position in 0..HORIZON {
        let &(at, stale, returns_to) = queue.get(position)?;
        let Some(source) = original.decode(at) else { continue };
        let insn = &source.insn;
        if insn.mnemonic() == Mnemonic::Syscall {
            continue;
        }
        if insn.rflags_read() & stale != 0 {
            return Some(at);
        }
        let stale = stale & !always_written(insn);
        let mut visit = |to: Option<Addr>, returns_to| {
            let item = to.map(|to| (to, stale, returns_to));
            queue.extend(item.filter(|item| stale != 0 && !queue.contains(item)));
        };
        match source.kind {
            Kind::Plain => visit(Some(source.next()), returns_to),
            Kind::Call(callee) => visit(Some(callee), Some(source.next())),
            Kind::IndirectCall => visit(original.bound_target(&source), Some(source.next())),
            Kind::Return => visit(returns_to, None),
            _ if insn.flow_control() == FlowControl::ConditionalBranch => {
                visit(Some(source.next()), returns_to);
                visit(near_target(insn).map(Addr), returns_to);
            }
            _ => visit(original.silent_successor(&source), returns_to),
        }
    }
    None
}
