//! Indirect branches: shared routines count each pair of site and target in a hash table.
//!
//! A thread claims an entry by writing its site atomically, then its target; neither changes
//! again. The profiler then gives the entry a [`Route`]. Until a call's route says otherwise it
//! pushes the *original* return address, so a callee that nobody has examined cannot tell.
//! No register, flag or byte of the red zone changes.

use crate::area::{Area, Store, read_bytes};
use dynopt_optimizer::code::Insn;
use dynopt_optimizer::emit::{Assembler, Origin, Place, RED_ZONE, memory_operand, rip_operand};
use dynopt_optimizer::{Addr, CopyAddr};
use iced_x86::Register::{self, AL, EAX, ECX, EDI, ESI, RAX, RCX, RDX, RSI, RSP};
use iced_x86::{Code as Op, ConditionCode, IcedError, Instruction, MemoryOperand, OpKind};
use std::io;

const HASH_BITS: u32 = 15;
const PROBES: usize = 32;
pub const ENTRIES: usize = (1 << HASH_BITS) + PROBES;
/// The target, the site, three bytes of gate and one of flags. Hits lie as far apart.
pub const ENTRY_SIZE: usize = 16;
const SITE: usize = 8;
const GATE: usize = 12;
/// The target and the site.
pub const KEY_SIZE: usize = GATE;
const FLAGS: usize = 15;
const GATED: u8 = 1;
const RETURNS_TO_COPY: u8 = 2;

/// What becomes of a branch that matches an entry. The default is just what the original does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub gate: Option<usize>,
    pub returns_to_copy: bool,
}

/// The table's bytes at one moment.
pub struct Table(Vec<u8>);

impl Table {
    pub fn read(store: &dyn Store, area: &Area) -> io::Result<Self> {
        read_bytes(store, area.table(), ENTRIES * ENTRY_SIZE).map(Self)
    }

    /// The entries that have a route.
    pub fn routed(&self) -> impl Iterator<Item = usize> {
        (0..ENTRIES).filter(|entry| self.0[entry * ENTRY_SIZE + FLAGS] != 0)
    }
}

/// The end of the branch instruction and the target of an entry that has been hit, and so is whole.
pub fn read_entry(store: &dyn Store, area: &Area, entry: usize) -> io::Result<(Addr, Addr)> {
    let mut bytes = [0; GATE];
    store.read(area.table() + (entry * ENTRY_SIZE) as u64, &mut bytes)?;
    let [target @ .., a, b, c, d] = bytes;
    let site = area.data + i64::from(i32::from_le_bytes([a, b, c, d])) as u64;
    Ok((Addr(site.0), Addr(u64::from_le_bytes(target))))
}

/// An entry's gate is always that of its target, so only the flags ever change under a thread.
pub fn write_route(store: &dyn Store, area: &Area, entry: usize, route: Route) -> io::Result<()> {
    let at = area.table() + (entry * ENTRY_SIZE) as u64;
    let mut flags = if route.returns_to_copy { RETURNS_TO_COPY } else { 0 };
    if let Some(gate) = route.gate {
        store.write(at + GATE as u64, &gate.to_le_bytes()[..FLAGS - GATE])?;
        flags |= GATED;
    }
    store.write(at + FLAGS as u64, &[flags])
}

pub fn based(base: Register, offset: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ_size(base, offset, u32::from(offset != 0))
}

/// Pushes the target of the indirect branch `insn`, with rsp `below` bytes under the original's.
pub fn push_target(insn: &Insn, below: u16) -> Option<Instruction> {
    let decoded = &insn.decoded;
    if decoded.op0_kind() == OpKind::Register {
        let register = Some(decoded.op0_register()).filter(|&register| register != RSP)?;
        return Instruction::with1(Op::Push_r64, register).ok();
    }
    let offset = if decoded.memory_base() == RSP { below.into() } else { 0 };
    Instruction::with1(Op::Push_rm64, memory_operand(insn, offset)?).ok()
}

/// Where an area's two routines lie.
#[derive(Clone, Copy, Default)]
pub struct Routines {
    pub call: CopyAddr,
    pub jump: CopyAddr,
}

impl Routines {
    /// The call `insn`, whose target has just been pushed where its return address will go.
    pub fn emit_call(self, asm: &mut Assembler, area: &Area, insn: &Insn) {
        let below = |stack| Origin { stack, ..Origin::inside(insn.at()) };
        asm.move_stack(below(8), 8 - i64::from(RED_ZONE));
        Self::enter(asm, area, insn, RED_ZONE, self.call);
        asm.add(below(0).calling(insn.next()), Instruction::with1(Op::Call_rm64, based(RSP, -8)));
    }

    pub fn emit_jump(self, asm: &mut Assembler, area: &Area, insn: &Insn) {
        let below = |stack| Origin { stack, ..Origin::inside(insn.at()) };
        if insn.decoded.op0_kind() == OpKind::Memory && insn.slot().is_none() {
            Self::probe(asm, insn);
        }
        asm.move_stack(below(0), -i64::from(RED_ZONE));
        asm.instruction(below(RED_ZONE), push_target(insn, RED_ZONE).expect("descent checked it"));
        Self::enter(asm, area, insn, RED_ZONE + 8, self.jump);
        // The routine never returns here, but an unwinder does.
        asm.pad(below(0), 1);
    }

    /// Lets a bad operand fault while all state is the original's. A `cmov` loads even if it
    /// moves nothing.
    fn probe(asm: &mut Assembler, insn: &Insn) {
        let operand = memory_operand(insn, 0).expect("descent checked it");
        let (origin, set, done) = (Origin::exact(insn.at()), asm.label(), asm.label());
        asm.branch(origin, ConditionCode::o, Place::Label(set));
        asm.add(origin, Instruction::with2(Op::Cmovo_r64_rm64, RAX, operand));
        asm.branch(origin, ConditionCode::no, Place::Label(done));
        asm.bind(set);
        asm.add(origin, Instruction::with2(Op::Cmovno_r64_rm64, RAX, operand));
        asm.bind(done);
    }

    fn enter(asm: &mut Assembler, area: &Area, insn: &Insn, stack: u16, routine: CopyAddr) {
        let below = |stack| Origin { stack, ..Origin::inside(insn.at()) };
        let site = insn.next().0.wrapping_sub(area.data.0) as i32;
        asm.add(below(stack), Instruction::with1(Op::Pushq_imm32, site));
        asm.call(below(stack + 8), Place::Original(Addr(routine.0)));
    }
}

/// Writes one routine. Above its return address lies the site, and further up the target.
pub struct Routine<'a> {
    asm: &'a mut Assembler,
    origin: Origin,
}

impl<'a> Routine<'a> {
    pub fn emit(asm: &'a mut Assembler, area: &Area, for_calls: bool) {
        let (pops, target) =
            if for_calls { (RED_ZONE + 8, RED_ZONE + 8) } else { (RED_ZONE + 16, 16) };
        let origin = Origin { pops: Some(pops), ..Origin::inside(Addr(0)) };
        let mut routine = Self { asm, origin };
        routine.save();
        let (saved, unrouted) = (routine.origin, routine.asm.label());
        routine.add(Instruction::with2(Op::Mov_r64_rm64, RSI, routine.argument(target)));
        routine.find(area, Place::Label(unrouted));
        routine.route(area);
        if for_calls {
            routine.test(RETURNS_TO_COPY);
            routine.branch(ConditionCode::e, Place::Label(unrouted));
            routine.add(Instruction::with2(Op::Mov_rm64_r64, routine.argument(target), RSI));
            routine.leave();
        }
        routine.asm.bind(unrouted);
        routine.origin = saved;
        if for_calls {
            routine.add(Instruction::with2(Op::Lea_r64_m, RCX, rip_operand(area.data.0)));
            routine.add(Instruction::with2(Op::Add_r64_rm64, RCX, routine.argument(8)));
            routine.add(Instruction::with2(Op::Mov_rm64_r64, routine.argument(target), RCX));
        }
        routine.add(Instruction::with2(Op::Mov_rm64_r64, routine.argument(0), RSI));
        // A call's original return address stays on the stack.
        routine.origin.pops = Some(if for_calls { pops - 8 } else { pops });
        routine.leave();
    }

    fn add(&mut self, instruction: Result<Instruction, IcedError>) {
        self.asm.add(self.origin, instruction);
    }

    fn branch(&mut self, condition: ConditionCode, to: Place) {
        self.asm.branch(self.origin, condition, to);
    }

    fn argument(&self, above_return_address: u16) -> MemoryOperand {
        based(RSP, (self.origin.stack + above_return_address).into())
    }

    fn test(&mut self, flag: u8) {
        self.add(Instruction::with2(Op::Test_EAX_imm32, EAX, u32::from(flag) << 24));
    }

    /// Pushes the registers and keeps the flags in edi, which is much quicker than `popf`.
    fn save(&mut self) {
        self.origin = self.asm.spill(self.origin);
        self.add(Ok(Instruction::with(Op::Lahf)));
        self.add(Instruction::with1(Op::Seto_rm8, AL));
        self.add(Instruction::with2(Op::Mov_r32_rm32, EDI, EAX));
    }

    fn leave(&mut self) {
        self.add(Instruction::with2(Op::Mov_r32_rm32, EAX, EDI));
        // This overflows just if `seto` gave one.
        self.add(Instruction::with2(Op::Add_AL_imm8, AL, 0x7f));
        self.add(Ok(Instruction::with(Op::Sahf)));
        self.origin = self.asm.unspill(self.origin);
        self.add(Instruction::with1(Op::Retnq_imm16, u32::from(self.origin.pops.unwrap_or(0))));
    }

    /// Points rdx at the entry for the site and the target in rsi, or goes to `missing`.
    fn find(&mut self, area: &Area, missing: Place) {
        let [probe, next, other, found] = [(); 4].map(|()| self.asm.label());
        let (site, target) = (based(RDX, SITE as i64), based(RDX, 0));
        // A null target would match an entry that is claimed but not yet filled in.
        self.add(Instruction::with2(Op::Test_rm64_r64, RSI, RSI));
        self.branch(ConditionCode::e, missing);
        self.add(Instruction::with2(Op::Mov_r32_rm32, ECX, self.argument(8)));
        self.add(Instruction::with3(Op::Imul_r32_rm32_imm8, EAX, ECX, 61));
        self.add(Instruction::with2(Op::Add_r32_rm32, EAX, ESI));
        self.add(Instruction::with3(Op::Imul_r32_rm32_imm32, EAX, EAX, 0x9e37_79b1_u32));
        self.add(Instruction::with2(Op::Shr_rm32_imm8, EAX, 32 - HASH_BITS));
        self.add(Instruction::with2(Op::Shl_rm32_imm8, EAX, ENTRY_SIZE.ilog2()));
        self.add(Instruction::with2(Op::Lea_r64_m, RDX, rip_operand(area.table().0)));
        self.add(Instruction::with2(Op::Add_r64_rm64, RDX, RAX));
        self.add(Instruction::with2(Op::Mov_r32_imm32, EAX, PROBES as u32));

        self.asm.bind(probe);
        self.add(Instruction::with2(Op::Cmp_rm32_r32, site, ECX));
        self.branch(ConditionCode::ne, Place::Label(other));
        self.add(Instruction::with2(Op::Cmp_rm64_r64, target, RSI));
        self.branch(ConditionCode::e, Place::Label(found));
        self.asm.bind(next);
        self.add(Instruction::with2(Op::Add_rm64_imm8, RDX, ENTRY_SIZE as i32));
        self.add(Instruction::with1(Op::Dec_rm32, EAX));
        self.branch(ConditionCode::ne, Place::Label(probe));
        self.asm.jump(self.origin, missing);

        self.asm.bind(other);
        self.add(Instruction::with2(Op::Cmp_rm32_imm8, site, 0));
        self.branch(ConditionCode::ne, Place::Label(next));
        self.add(Instruction::with2(Op::Xor_r32_rm32, EAX, EAX));
        self.add(Instruction::with2(Op::Cmpxchg_rm32_r32, site, ECX).map(|mut claim| {
            claim.set_has_lock_prefix(true);
            claim
        }));
        self.branch(ConditionCode::ne, missing);
        self.add(Instruction::with2(Op::Mov_rm64_r64, target, RSI));
        self.asm.bind(found);
    }

    /// Counts a hit on the entry at rdx, and leaves its route in eax and the destination in rsi.
    fn route(&mut self, area: &Area) {
        let ungated = self.asm.label();
        self.add(Instruction::with1(Op::Inc_rm32, based(RDX, (area.hits() - area.table()) as i64)));
        self.add(Instruction::with2(Op::Mov_r32_rm32, EAX, based(RDX, GATE as i64)));
        self.test(GATED);
        self.branch(ConditionCode::e, Place::Label(ungated));
        self.add(Instruction::with2(Op::Mov_r32_rm32, ECX, EAX));
        self.add(Instruction::with2(Op::And_rm32_imm32, ECX, 0xff_ffff));
        self.add(Instruction::with2(Op::Lea_r64_m, RDX, rip_operand(area.slot(0).0)));
        let slot = MemoryOperand::with_base_index_scale(RDX, RCX, 8);
        self.add(Instruction::with2(Op::Mov_r64_rm64, RSI, slot));
        self.asm.bind(ungated);
    }
}
