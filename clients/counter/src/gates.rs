//! Gates, which decide whether a call, a jump or a turn of a loop stays in the copy.
//!
//! Every such transfer is `call` or `jmp [slot]`. A slot points at one of the two halves of its
//! target's gate: the closed half jumps to the original code, the open half through a destination
//! to the copy. The halves differ in one address bit, so slots can be rewritten while threads read
//! them. With all gates closed, threads leave the copy by themselves.

use crate::area::{Area, MAX_GATES, Store, read_bytes};
use dynopt_optimizer::emit::{Assembler, Origin, Place, rip_operand};
use dynopt_optimizer::{Addr, CopyAddr};
use iced_x86::{Code as Opcode, Instruction};
use rustc_hash::FxHashMap;
use std::io;

pub const GATE_SIZE: u64 = 16;
const OPEN: u8 = 8;

#[derive(Default)]
pub struct Gates {
    by_target: FxHashMap<Addr, usize>,
    targets: Vec<Addr>,
    /// The slots of the gates that are in the area, as they are while counting.
    slots: Vec<[u8; 8]>,
    destinations: Vec<[u8; 8]>,
    unwritten: bool,
}

impl Gates {
    pub fn find(&self, target: Addr) -> Option<usize> {
        self.by_target.get(&target).copied()
    }

    /// The gate for `target`. A new one is pending until it is placed.
    pub fn reserve(&mut self, target: Addr) -> usize {
        *self.by_target.entry(target).or_insert_with(|| {
            self.targets.push(target);
            self.targets.len() - 1
        })
    }

    pub fn targets(&self) -> &[Addr] {
        &self.targets
    }

    pub fn placed(&self) -> usize {
        self.slots.len()
    }

    pub fn pending(&self) -> &[Addr] {
        &self.targets[self.placed()..]
    }

    pub fn drop_pending(&mut self) {
        for target in self.targets.split_off(self.slots.len()) {
            self.by_target.remove(&target);
        }
    }

    pub fn emit_pending(&self, asm: &mut Assembler, area: &Area) {
        for (index, &target) in self.pending().iter().enumerate() {
            let origin = Origin::exact(target);
            asm.jump(origin, Place::Original(target));
            asm.pad(origin, if asm.reaches(target) { 3 } else { 2 });
            let destination = rip_operand(area.destination(self.placed() + index).0);
            let jump = Instruction::with1(Opcode::Jmp_rm64, destination);
            asm.instruction(origin, jump.expect("a jump takes a memory operand"));
            asm.pad(origin, 2);
        }
    }

    /// The pending gates now lie at `start`, closed.
    pub fn place(&mut self, start: CopyAddr) {
        let count = self.pending().len() as u64;
        self.slots.extend((0..count).map(|index| (start + GATE_SIZE * index).0.to_le_bytes()));
        self.destinations.resize(self.slots.len(), [0; 8]);
    }

    /// Takes over the destinations of an earlier run, which a late thread may still be about to read.
    pub fn read_destinations(&mut self, store: &dyn Store, area: &Area) -> io::Result<()> {
        store.read(area.destination(0), self.destinations.as_flattened_mut())
    }

    pub fn is_linked(&self, gate: usize) -> bool {
        self.slots.get(gate).is_some_and(|slot| slot[0] & OPEN != 0)
    }

    /// Makes the gate lead to `copy` from the next time that counting is switched on.
    pub fn link(&mut self, gate: usize, copy: CopyAddr) {
        if gate < self.placed() && !self.is_linked(gate) {
            self.slots[gate][0] |= OPEN;
            self.destinations[gate] = copy.0.to_le_bytes();
            self.unwritten = true;
        }
    }

    /// Opens the linked gates, or closes all.
    pub fn switch(&mut self, store: &dyn Store, area: &Area, on: bool) -> io::Result<()> {
        if !on {
            return store.write(area.slot(0), &closed(self.slots.as_flattened()));
        }
        if std::mem::take(&mut self.unwritten) {
            store.write(area.destination(0), self.destinations.as_flattened())?;
        }
        store.write(area.slot(0), self.slots.as_flattened())
    }

    /// Writes the slots of the gates from `first` on, which nothing uses yet.
    pub fn write_new(&self, store: &dyn Store, area: &Area, first: usize) -> io::Result<()> {
        store.write(area.slot(first), &closed(self.slots[first..].as_flattened()))
    }
}

fn closed(slots: &[u8]) -> Vec<u8> {
    let mut slots = slots.to_vec();
    slots.as_chunks_mut::<8>().0.iter_mut().for_each(|slot| slot[0] &= !OPEN);
    slots
}

/// Closes every gate of `area`, whatever state a profiler left it in, and says whether any was open.
pub fn switch_off(store: &dyn Store, area: &Area) -> io::Result<bool> {
    const BATCH: usize = 4096;
    let mut any_open = false;
    for first in (0..MAX_GATES).step_by(BATCH) {
        let slots = read_bytes(store, area.slot(first), 8 * BATCH)?;
        let used = slots.as_chunks::<8>().0.iter().take_while(|slot| **slot != [0; 8]).count();
        let (slots, wanted) = (&slots[..8 * used], closed(&slots[..8 * used]));
        if slots != wanted {
            any_open = true;
            store.write(area.slot(first), &wanted)?;
        }
        if used < BATCH {
            break;
        }
    }
    Ok(any_open)
}
