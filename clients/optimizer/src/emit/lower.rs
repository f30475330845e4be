//! The instructions for one node.

use super::assembler::{Assembler, Label, Origin, Place};
use crate::Addr;
use crate::code::Insn;
use crate::trace::{Edge, End, NodeId, Target, Traces};
use iced_x86::{Code, ConditionCode, Instruction, MemoryOperand, OpKind, Register};

/// Whether `insn` has a form that needs no RIP-relative operand: its destination can hold the address.
pub fn works_from_afar(insn: &Insn) -> bool {
    use Code::*;
    let writes_whole_register = matches!(
        insn.decoded.code(),
        Lea_r64_m
            | Mov_r64_rm64
            | Mov_r32_rm32
            | Movzx_r32_rm8
            | Movzx_r32_rm16
            | Movsx_r32_rm8
            | Movsx_r32_rm16
            | Movsxd_r64_rm32
    );
    // An unwinder may need these two at any instruction.
    let destination = insn.decoded.op0_register().full_register();
    writes_whole_register
        && insn.slot().is_some()
        && !matches!(destination, Register::RSP | Register::RBP)
}

/// The memory operand of `insn`, `offset` bytes further on, if that can be encoded.
pub fn memory_operand(insn: &Insn, offset: i64) -> Option<MemoryOperand> {
    let decoded = &insn.decoded;
    let displacement = (decoded.memory_displacement64() as i64).wrapping_add(offset);
    let (base, index) = (decoded.memory_base(), decoded.memory_index());
    let fits = base == Register::RIP || i32::try_from(displacement).is_ok();
    let size = if base == Register::None || base == Register::RIP {
        8
    } else {
        u32::from(displacement != 0)
    };
    let segment = Some(decoded.segment_prefix())
        .filter(|segment| matches!(segment, Register::FS | Register::GS));
    let operand = MemoryOperand::new(
        base,
        index,
        decoded.memory_index_scale(),
        displacement,
        size,
        false,
        segment.unwrap_or_default(),
    );
    (fits && !base.is_gpr32() && !index.is_gpr32()).then_some(operand)
}

pub struct Lowering<'a> {
    pub traces: &'a Traces<'a>,
    pub asm: Assembler,
    /// For each node.
    pub labels: Vec<Label>,
}

impl Lowering<'_> {
    fn place(&self, edge: Edge) -> Place {
        match edge.to {
            Target::Node(node) => Place::Label(self.labels[node]),
            Target::Original(at) => Place::Original(at),
        }
    }

    /// An instruction that transfers no control.
    pub fn plain(&mut self, insn: &Insn) {
        let (origin, register) =
            (Origin::exact(insn.at()), insn.decoded.op0_register().full_register());
        match insn.rip_target() {
            _ if insn.does_nothing() => {}
            Some(far) if !self.asm.reaches(far) => {
                self.constant(origin, register, far.0);
                if insn.decoded.code() != Code::Lea_r64_m {
                    let load = Instruction::with2(
                        insn.decoded.code(),
                        insn.decoded.op0_register(),
                        MemoryOperand::with_base(register),
                    );
                    self.asm.add(Origin::inside(insn.at()), load);
                }
            }
            _ => self.asm.copy(origin, insn),
        }
    }

    fn constant(&mut self, origin: Origin, register: Register, value: u64) {
        let instruction = match u32::try_from(value) {
            Ok(value) => Instruction::with2(Code::Mov_r32_imm32, register.full_register32(), value),
            Err(_) => Instruction::with2(Code::Mov_r64_imm64, register, value),
        };
        self.asm.add(origin, instruction);
    }

    /// The end of `node`, which `following` comes right after.
    pub fn end(&mut self, node: NodeId, following: Option<NodeId>) {
        let (info, site) = (&self.traces.nodes[node], self.traces.site(node));
        let origin = Origin { exact: !info.guarded, ..Origin::exact(site.at()) };
        let onward = match info.end {
            End::Goto(next) => Some(next),
            End::Branch { taken, fall } => {
                Some(self.two_way(origin, site.decoded.condition_code(), taken, fall, following))
            }
            End::Guard { expected, hit, miss } => {
                self.compare(origin, site, expected);
                Some(self.two_way(
                    Origin::inside(site.at()),
                    ConditionCode::e,
                    hit,
                    miss,
                    following,
                ))
            }
            // Whatever flags a guard left, the call was found not to need them.
            End::Call { callee, next } => {
                self.asm.call(Origin::exact(site.at()).calling(site.next()), self.place(callee));
                Some(next)
            }
            End::IndirectCall { next } => {
                self.asm.copy(Origin::exact(site.at()).calling(site.next()), site);
                Some(next)
            }
            End::Enter(body) => {
                match i32::try_from(site.next().0) {
                    Ok(returns_to) => {
                        self.asm.add(origin, Instruction::with1(Code::Pushq_imm32, returns_to))
                    }
                    Err(_) => self.asm.with_literal(origin, Code::Push_rm64, None, site.next().0),
                }
                Some(body)
            }
            End::Leave(next) => {
                self.asm.move_stack(origin, 8);
                Some(next)
            }
            End::IndirectJump { restore_flags: true } => {
                let [.., add, _] = self.traces.cfg.insns_of(info.block) else {
                    unreachable!("the guard saw the addition")
                };
                self.asm.add(
                    origin,
                    Instruction::with2(
                        Code::Sub_rm64_r64,
                        add.decoded.op0_register(),
                        add.decoded.op1_register(),
                    ),
                );
                self.asm.copy(Origin::inside(site.at()), add);
                self.asm.copy(Origin::exact(site.at()), site);
                None
            }
            End::IndirectJump { restore_flags: false } | End::Return => {
                self.asm.copy(origin, site);
                None
            }
        };
        if let Some(edge) = onward.filter(|edge| following.is_none() || edge.node() != following) {
            let exact = edge.node().is_none_or(|to| !self.traces.nodes[to].guarded);
            self.asm.jump(
                Origin { exact, ..Origin::exact(self.traces.origin(edge.to)) },
                self.place(edge),
            );
        }
    }

    /// Branches along one of two edges and gives the other: the one that falls through, or the colder.
    fn two_way(
        &mut self,
        origin: Origin,
        condition: ConditionCode,
        yes: Edge,
        no: Edge,
        following: Option<NodeId>,
    ) -> Edge {
        let falls = |edge: Edge| following.is_some() && edge.node() == following;
        if falls(no) || (!falls(yes) && yes.count >= no.count) {
            self.asm.branch(origin, condition, self.place(yes));
            no
        } else {
            // Opposite conditions are neighbours, numbered from one.
            let opposite = ConditionCode::try_from(((condition as usize - 1) ^ 1) + 1)
                .expect("each condition has an opposite");
            self.asm.branch(origin, opposite, self.place(no));
            yes
        }
    }

    /// Sets ZF if the indirect branch `site` is about to go to `expected`, with no register to spare.
    fn compare(&mut self, origin: Origin, site: &Insn, expected: Addr) {
        let small = i32::try_from(expected.0).ok();
        if site.decoded.op0_kind() == OpKind::Register {
            let register = site.decoded.op0_register();
            return match small {
                Some(small) => {
                    self.asm.add(origin, Instruction::with2(Code::Cmp_rm64_imm32, register, small))
                }
                None => {
                    self.asm.with_literal(origin, Code::Cmp_r64_rm64, Some(register), expected.0)
                }
            };
        }
        let operand = |offset| memory_operand(site, offset).expect("the guard checked the operand");
        if let Some(small) = small {
            return self
                .asm
                .add(origin, Instruction::with2(Code::Cmp_rm64_imm32, operand(0), small));
        }
        let (inside, decided) = (Origin::inside(site.at()), self.asm.label());
        self.asm
            .add(origin, Instruction::with2(Code::Cmp_rm32_imm32, operand(0), expected.0 as u32));
        self.asm.branch(inside, ConditionCode::ne, Place::Label(decided));
        self.asm.add(
            inside,
            Instruction::with2(Code::Cmp_rm32_imm32, operand(4), (expected.0 >> 32) as u32),
        );
        self.asm.bind(decided);
    }
}
