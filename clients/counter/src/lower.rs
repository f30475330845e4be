//! The counting copy of one function.
//!
//! Each block has a counter and is entered only at its start, so a count proves that it ran.
//! Direct jumps lead only forward within a unit; everything else passes a gate.

use crate::area::Area;
use crate::callees::{Callees, Verdict};
use crate::descent::Function;
use crate::entrances::is_copyable;
use crate::gates::Gates;
use crate::index::{Block, Taken, Unit};
use crate::lookup::{Routines, based, push_target};
use dynopt_optimizer::Addr;
use dynopt_optimizer::code::{Code, Flow, Insn};
use dynopt_optimizer::emit::{Assembler, Label, Origin, Place, RED_ZONE, SPILLED, rip_operand};
use dynopt_optimizer::flags::{self, Liveness};
use iced_x86::{Code as Op, Instruction, MemoryOperand, RflagsBits};

pub struct Lowering<'a, 'c> {
    pub code: &'c Code<'c>,
    pub area: &'a Area,
    pub routines: Routines,
    pub gates: &'a mut Gates,
    pub callees: &'a mut Callees<'c>,
    pub asm: Assembler,
    /// How many the area has.
    pub counters: u32,
}

/// A unit whose offsets in the copy are not yet known.
pub struct Draft {
    pub unit: Unit,
    pub labels: Vec<Label>,
}

/// Whether the flags before `insn` cannot matter, even to a processor that keeps "undefined" ones.
fn kills_flags(insn: &Insn) -> bool {
    flags::overwritten(insn) == flags::STATUS
        && insn.decoded.rflags_read() == 0
        && insn.decoded.rflags_undefined() & !RflagsBits::AF == 0
}

impl Lowering<'_, '_> {
    /// A block that has been copied before never becomes exclusive, so none is copied a third time.
    pub fn function(&mut self, function: &Function, copied_before: impl Fn(Addr) -> bool) -> Draft {
        let (start, first_counter) = (function.insns[0].at(), self.counters);
        let labels: Vec<Label> = function.blocks.iter().map(|_| self.asm.label()).collect();
        // Block `n` has the unit's counter `n`; those of edges follow.
        self.counters += labels.len() as u32;
        let mut exclusive = vec![false; labels.len()];
        let (mut blocks, mut stubs) = (Vec::new(), Vec::new());
        for (index, block) in function.blocks.iter().enumerate() {
            let insns = function.insns_of(index);
            let last = insns.last().expect("no block is empty");
            let flow = if block.stays { Flow::Stay } else { last.flow() };
            self.asm.bind(labels[index]);
            self.body(insns, flow == Flow::Next, first_counter + index as u32);

            let ahead = |to: Addr| function.block_at(to).filter(|_| to > last.at());
            let mut taken = None;
            if let Flow::Branch(to) = flow {
                let label = ahead(to).map(|block| labels[block]).unwrap_or_else(|| {
                    let stub = self.asm.label();
                    stubs.push((stub, to));
                    stub
                });
                let condition = last.decoded.condition_code();
                self.asm.branch(Origin::exact(last.at()), condition, Place::Label(label));
                let mut claim = |to: Addr| {
                    let block = ahead(to).filter(|&block| {
                        function.blocks[block].single_entry && !copied_before(to)
                    })?;
                    exclusive[block] = true;
                    Some(block as u32)
                };
                taken =
                    claim(to).map(Taken::Counted).or_else(|| claim(last.next()).map(Taken::AllBut));
                if taken.is_none() {
                    taken = Some(Taken::AllBut(self.counters - first_counter));
                    self.count_before(last.next(), self.counters);
                    self.counters += 1;
                }
            }
            match self.end(last, flow).map(|to| (to, ahead(to))) {
                Some((_, Some(next))) if next == index + 1 => {}
                Some((to, Some(next))) => {
                    self.asm.jump(Origin::exact(to), Place::Label(labels[next]))
                }
                Some((to, None)) => self.leave(start, to),
                None => {}
            }
            blocks.push(Block {
                start: (insns[0].at() - start) as i32,
                size: (last.next() - insns[0].at()) as u32,
                last: last.bytes().len() as u8,
                copy: 0,
                counter: index as u32,
                taken,
                // Only earlier blocks can claim it.
                exclusive: exclusive[index],
            });
        }
        for (stub, to) in stubs {
            self.asm.bind(stub);
            self.leave(start, to);
        }
        Draft {
            unit: Unit {
                start,
                copy: 0,
                counter: first_counter,
                fingerprint: 0,
                is_entrance: false,
                blocks,
            },
            labels,
        }
    }

    /// Where a redirect over `insn` leads: that instruction, and then gates. It has no counter, since
    /// it also runs between bursts, and processors would fight over the cache line.
    pub fn entrance(&mut self, insn: &Insn) -> Draft {
        let (start, label, origin) = (insn.at(), self.asm.here(), Origin::exact(insn.at()));
        let taken = self.asm.label();
        match insn.flow() {
            Flow::Next => self.asm.copy(origin, insn),
            Flow::Branch(_) => {
                self.asm.branch(origin, insn.decoded.condition_code(), Place::Label(taken))
            }
            _ => {}
        }
        if let Some(next) = self.end(insn, insn.flow()) {
            self.leave(start, next);
        }
        if let Flow::Branch(to) = insn.flow() {
            self.asm.bind(taken);
            self.leave(start, to);
        }
        let last = insn.bytes().len() as u8;
        let blocks = vec![Block {
            start: 0,
            size: last.into(),
            last,
            copy: 0,
            counter: 0,
            taken: None,
            exclusive: false,
        }];
        Draft {
            unit: Unit { start, copy: 0, counter: 0, fingerprint: 0, is_entrance: true, blocks },
            labels: vec![label],
        }
    }

    /// The block's counter and its instructions, but for the last unless the block `falls` on.
    fn body(&mut self, insns: &[Insn], falls: bool, counter: u32) {
        let plain = &insns[..insns.len() - usize::from(!falls)];
        let spot = plain.iter().position(kills_flags);
        if spot.is_none() {
            self.count_before(insns[0].at(), counter);
        }
        for (index, insn) in plain.iter().enumerate() {
            if spot == Some(index) {
                self.increment(insn.at(), counter);
            }
            self.asm.copy(Origin::exact(insn.at()), insn);
        }
    }

    fn counter(&self, counter: u32) -> MemoryOperand {
        rip_operand(self.area.counter(counter).0)
    }

    fn increment(&mut self, at: Addr, counter: u32) {
        let increment = Instruction::with1(Op::Inc_rm32, self.counter(counter));
        self.asm.add(Origin::exact(at), increment);
    }

    fn count_before(&mut self, at: Addr, counter: u32) {
        if flags::liveness(self.code, at, None) == Liveness::Dead {
            return self.increment(at, counter);
        }
        let (counter, register) = (self.counter(counter), SPILLED[0]);
        let low = register.full_register32();
        let over = Origin { stack: RED_ZONE, ..Origin::inside(at) };
        let spilled = Origin { stack: RED_ZONE + 8, spills: 1, ..over };
        let asm = &mut self.asm;
        asm.move_stack(Origin::exact(at), -i64::from(RED_ZONE));
        asm.add(over, Instruction::with1(Op::Push_r64, register));
        asm.add(spilled, Instruction::with2(Op::Mov_r32_rm32, low, counter));
        asm.add(spilled, Instruction::with2(Op::Lea_r32_m, low, based(register, 1)));
        asm.add(spilled, Instruction::with2(Op::Mov_rm32_r32, counter, low));
        asm.add(spilled, Instruction::with1(Op::Pop_r64, register));
        asm.move_stack(over, RED_ZONE.into());
    }

    /// Emits what is left of a block's last instruction, and gives the address where it goes on.
    fn end(&mut self, last: &Insn, flow: Flow) -> Option<Addr> {
        let origin = Origin::exact(last.at());
        match flow {
            Flow::Next | Flow::Branch(_) => return Some(last.next()),
            Flow::Jump(to) => return Some(to),
            Flow::Call(callee) => {
                self.call(last, callee);
                return Some(last.next());
            }
            Flow::IndirectCall => {
                self.asm.instruction(origin, push_target(last, 0).expect("descent checked it"));
                self.routines.emit_call(&mut self.asm, self.area, last);
                return Some(last.next());
            }
            Flow::IndirectJump => self.routines.emit_jump(&mut self.asm, self.area, last),
            Flow::Return => self.asm.copy(origin, last),
            Flow::Stay => self.asm.jump(origin, Place::Original(last.at())),
        }
        None
    }

    /// The slot of the gate to `to`. A direct branch to another module gets none: that could be unloaded.
    fn slot(&mut self, from: Addr, to: Addr) -> Option<MemoryOperand> {
        let program = self.code.program;
        (program.module_index(from) == program.module_index(to) && is_copyable(program, to))
            .then(|| rip_operand(self.area.slot(self.gates.reserve(to)).0))
    }

    fn leave(&mut self, from: Addr, to: Addr) {
        match self.slot(from, to) {
            Some(slot) => self.asm.add(Origin::exact(to), Instruction::with1(Op::Jmp_rm64, slot)),
            None => self.asm.jump(Origin::exact(to), Place::Original(to)),
        }
    }

    fn call(&mut self, call: &Insn, callee: Addr) {
        let origin = Origin::exact(call.at());
        if self.callees.verdict(callee) == Verdict::Indifferent
            && let Some(slot) = self.slot(call.at(), callee)
        {
            return self
                .asm
                .add(origin.calling(call.next()), Instruction::with1(Op::Call_rm64, slot));
        }
        // The table decides, as it does for an indirect call.
        self.asm.with_literal(origin, Op::Push_rm64, None, callee.0);
        self.routines.emit_call(&mut self.asm, self.area, call);
    }
}
