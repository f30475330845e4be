//! The forms that may stand for each kind of original instruction.
//!
//! A rule looks at the emitted instructions from `index` on. If they are not its form, it gives
//! `Ok(false)`. If they are, it checks each way on with [`Simulation::go`] and gives `Ok(true)`.
//! A new form is one rule and one name in [`rules`].

use crate::emitted::Index;
use crate::operand::{Address, Operand};
use crate::original::{Kind, Source};
use crate::simulation::{Flags, Role, Simulation, State, Way};
use crate::{Cause, guards, patches};
use dynopt_optimizer::Addr;
use iced_x86::{Code, Instruction, Mnemonic, Register};

/// A PLT stub reaches its jump within this many instructions.
const STUB_LENGTH: usize = 3;

pub type Rule = fn(&mut Simulation, &Site) -> Result<bool, Cause>;

/// An emitted instruction, what is known before it, and the original that it claims to stand for.
pub struct Site<'a> {
    pub index: Index,
    pub insn: &'a Instruction,
    pub kind: Kind,
    pub state: State,
    pub source: Source,
}

fn rules(kind: Kind) -> &'static [Rule] {
    match kind {
        Kind::Plain => &[verbatim, far_load, constant],
        Kind::Branch(_) => &[branch],
        Kind::Call(_) => &[direct_call, inlined_call],
        Kind::IndirectCall => &[verbatim, direct_call, inlined_call, guards::guard],
        Kind::IndirectJump => &[verbatim, guards::guard, guards::restore_flags],
        Kind::Return => &[verbatim, inlined_return],
        // These are left out, and the edges that lead to them walk past.
        Kind::Nop | Kind::Jump(_) | Kind::Special => &[],
    }
}

impl Simulation<'_, '_> {
    pub fn apply_rule(&mut self, index: Index, state: State) -> Result<(), Cause> {
        let emitted = self.emitted;
        let (insn, kind, origin) =
            (&emitted.insns[index], emitted.kind(index), emitted.origin(index));
        match kind {
            Kind::Jump(to) => {
                return self.go(origin, origin, emitted.target(to)?, Way::Idle, state);
            }
            Kind::Nop => return self.go(origin, origin, emitted.after(index)?, Way::Idle, state),
            _ => {}
        }
        let site = Site { index, insn, kind, state, source: self.original.movable(origin)? };
        patches::check_untouched(emitted.image, &site.source)?;
        for rule in rules(site.source.kind) {
            if rule(self, &site)? {
                return Ok(());
            }
        }
        Err(Cause::Differs { emitted: insn.to_string(), original: site.source.insn.to_string() })
    }
}

/// The same instruction, with a RIP-relative operand aimed at the same address.
fn verbatim(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let Site { index, insn, source, .. } = site;
    if !source.is_copied_by(insn, sim.emitted.bytes(*index)) {
        return Ok(false);
    }
    match source.kind {
        Kind::Plain => {
            let state = State { sum: guards::sum(insn), ..State::default() };
            sim.go(source.at(), source.next(), sim.emitted.after(*index)?, Way::Done, state)?;
        }
        Kind::IndirectCall => real_call(sim, site)?,
        _ if site.state.flags == Flags::Owed => return Err(Cause::FlagsLost),
        _ => {}
    }
    Ok(true)
}

/// The 64-bit register that `insn` sets to a value that its bytes fix, and that value.
fn loaded_constant(insn: &Instruction) -> Option<(Register, u64)> {
    let value = match (insn.code(), Operand::pair(insn)) {
        (Code::Mov_r32_imm32 | Code::Mov_r64_imm64, (_, Operand::Immediate(value))) => value,
        (Code::Lea_r64_m, (_, address)) => address.slot()?.0,
        _ => return None,
    };
    Some((insn.op0_register().full_register(), value))
}

/// A constant, in place of a `lea` of that address.
fn constant(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let source = &site.source;
    let expected = loaded_constant(&source.insn);
    if expected.is_none() || loaded_constant(site.insn) != expected {
        return Ok(false);
    }
    sim.fall(source.at(), source.next(), site.index).and(Ok(true))
}

/// A load whose address is first put in its destination, which it then overwrites whole.
fn far_load(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    use Mnemonic::{Mov, Movsx, Movsxd, Movzx};
    let (source, emitted) = (&site.source, sim.emitted);
    let (Operand::Register(destination), from) = Operand::pair(&source.insn) else {
        return Ok(false);
    };
    let (Some(slot), Some(load)) = (from.slot(), emitted.part(site.index, 1)) else {
        return Ok(false);
    };
    let register = destination.full_register();
    let through_register = Operand::Memory(Address::based(register, 0));
    let matches = matches!(source.insn.mnemonic(), Mov | Movsx | Movsxd | Movzx)
        && (destination.is_gpr32() || destination.is_gpr64())
        // A signal handler or an unwinder may use these between the two instructions.
        && !matches!(register, Register::RSP | Register::RBP)
        && loaded_constant(site.insn) == Some((register, slot.0))
        && load.code() == source.insn.code()
        && Operand::pair(load) == (Operand::Register(destination), through_register);
    if !matches {
        return Ok(false);
    }
    sim.accept_parts(site.index, site.index + 1);
    sim.fall(source.at(), source.next(), site.index + 1).and(Ok(true))
}

/// The same condition, or the opposite one with the two ways swapped.
fn branch(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let source = &site.source;
    let (Kind::Branch(to), Kind::Branch(taken)) = (site.kind, source.kind) else {
        return Ok(false);
    };
    let mut opposite = source.insn;
    opposite.negate_condition_code();
    let (jumps_to, falls_to) = match site.insn.condition_code() {
        condition if condition == source.insn.condition_code() => (taken, source.next()),
        condition if condition == opposite.condition_code() => (source.next(), taken),
        _ => return Ok(false),
    };
    sim.go(source.at(), jumps_to, sim.emitted.target(to)?, Way::Done, State::default())?;
    sim.fall(source.at(), falls_to, site.index).and(Ok(true))
}

/// Where the original call goes, as its bytes, a read-only slot or a guard tell.
fn known_callee(sim: &mut Simulation, site: &Site) -> Option<Addr> {
    match site.source.kind {
        Kind::Call(callee) => Some(callee),
        _ => site.state.callee.or_else(|| sim.original.bound_target(&site.source)),
    }
}

fn direct_call(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let (Kind::Call(to), Some(callee)) = (site.kind, known_callee(sim, site)) else {
        return Ok(false);
    };
    sim.go(site.source.at(), callee, sim.emitted.target(to)?, Way::Called, State::default())?;
    real_call(sim, site).and(Ok(true))
}

/// A call that pushes an address in the copy, and comes back to it.
fn real_call(sim: &mut Simulation, site: &Site) -> Result<(), Cause> {
    let source = &site.source;
    let mut sensitive = sim.original.is_caller_sensitive(source);
    let mut stub = known_callee(sim, site);
    for _ in 0..STUB_LENGTH {
        let Some(insn) = stub.and_then(|at| sim.original.decode(at)) else { break };
        sensitive |= sim.original.is_caller_sensitive(&insn);
        stub = (insn.kind == Kind::Nop).then(|| insn.next());
    }
    if sensitive {
        return Err(Cause::MustStay("its callee looks at who calls it"));
    }
    sim.set_role(Role::Call(source.next()));
    sim.fall(source.at(), source.next(), site.index)
}

/// A push of the original return address, after which the callee follows.
fn inlined_call(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let source = &site.source;
    let pushes_return_address = matches!(site.insn.code(), Code::Pushq_imm32 | Code::Push_rm64)
        && sim.emitted.value(Operand::of(site.insn, 0)) == Some(source.next().0);
    let Some(callee) = known_callee(sim, site).filter(|_| pushes_return_address) else {
        return Ok(false);
    };
    sim.set_role(Role::Enter(source.next()));
    sim.fall(source.at(), callee, site.index).and(Ok(true))
}

/// Drops the return address. [`crate::frames`] proves that it names the instruction that follows.
fn inlined_return(sim: &mut Simulation, site: &Site) -> Result<bool, Cause> {
    let drop =
        (Operand::Register(Register::RSP), Operand::Memory(Address::based(Register::RSP, 8)));
    if site.source.insn.code() != Code::Retnq
        || site.insn.code() != Code::Lea_r64_m
        || Operand::pair(site.insn) != drop
    {
        return Ok(false);
    }
    sim.emitted.after(site.index)?;
    let claimed = sim.emitted.origin(site.index + 1);
    sim.set_role(Role::Leave);
    sim.fall(claimed, claimed, site.index).and(Ok(true))
}
