//! The counts. Instrumentation bumps them without locks, so they are weights and no more.
//!
//! A block's record is found by its address and a checksum of its bytes. Code that is unloaded or
//! rewritten, or that differs between forked children, therefore never shares a record.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

const BLOCKS: usize = 1 << 20;
const TARGET_TABLES: usize = 8;
const ADDRESS_BITS: u32 = 47;

/// The code of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub start: u64,
    pub size: u16,
    /// The offset of the last instruction.
    pub last: u16,
    pub checksum: u32,
    /// Where the last instruction goes, if it is a conditional branch; else zero.
    pub target: u64,
}

#[repr(C)]
pub struct Block {
    start: AtomicU64,
    /// The size, the offset of the last instruction and the checksum.
    code: AtomicU64,
    target: AtomicU64,
    /// Runs that did not end in a taken conditional branch, and runs that did.
    pub counts: [AtomicU64; 2],
}

/// Counts one target of one indirect branch. Two that hash alike share a slot, under the later key.
#[repr(C)]
pub struct TargetSlot {
    /// The target plus its block's [`Counters::target_table`] tag.
    pub key: AtomicU64,
    pub count: AtomicU64,
}

#[repr(C)]
pub struct Counters {
    used: AtomicU32,
    /// An open hash table of block numbers plus one, never more than half full.
    index: [AtomicU32; 2 * BLOCKS],
    blocks: [Block; BLOCKS],
    /// Each is indexed by 16 bits of a hash, the most that can be cut out without touching the flags.
    targets: [[TargetSlot; 1 << 16]; TARGET_TABLES],
}

impl Block {
    pub fn shape(&self) -> Shape {
        let (start, code, target) =
            (self.start.load(Relaxed), self.code.load(Relaxed), self.target.load(Relaxed));
        Shape {
            start,
            size: code as u16,
            last: (code >> 16) as u16,
            checksum: (code >> 32) as u32,
            target,
        }
    }
}

impl Counters {
    pub fn blocks(&self) -> &[Block] {
        &self.blocks[..BLOCKS.min(self.used.load(SeqCst) as usize)]
    }

    /// The number and record of a block, added if it is new. Once the table is full, new blocks go uncounted.
    pub fn record(&self, shape: Shape) -> Option<(usize, &Block)> {
        let home = (shape.start.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
        for probe in 0..self.index.len() {
            let slot = &self.index[(home + probe) % self.index.len()];
            if slot.load(SeqCst) == 0 {
                let _ = slot.compare_exchange(0, self.add(shape)? + 1, SeqCst, SeqCst);
            }
            let number = (slot.load(SeqCst) as usize).checked_sub(1)?;
            let block = self.blocks.get(number)?;
            if block.shape() == shape {
                return Some((number, block));
            }
        }
        None
    }

    fn add(&self, shape: Shape) -> Option<u32> {
        let number = self
            .used
            .try_update(SeqCst, SeqCst, |used| (used < BLOCKS as u32).then(|| used + 1))
            .ok()?;
        let block = &self.blocks[number as usize];
        block.start.store(shape.start, Relaxed);
        block.code.store(
            u64::from(shape.size) | u64::from(shape.last) << 16 | u64::from(shape.checksum) << 32,
            Relaxed,
        );
        block.target.store(shape.target, Relaxed);
        Some(number)
    }

    /// The table that counts the indirect branch of block `number`, and the tag of its keys.
    pub fn target_table(&self, number: usize) -> (&[TargetSlot; 1 << 16], u64) {
        (&self.targets[number % TARGET_TABLES], ((number / TARGET_TABLES) as u64) << ADDRESS_BITS)
    }

    /// The block number, target and count of every slot, used or not, always in the same order.
    pub fn targets(&self) -> impl Iterator<Item = (usize, u64, u64)> {
        self.targets.iter().enumerate().flat_map(|(table, slots)| {
            slots.iter().map(move |slot| {
                let key = slot.key.load(Relaxed);
                let number = (key >> ADDRESS_BITS) as usize * TARGET_TABLES + table;
                (number, key & ((1 << ADDRESS_BITS) - 1), slot.count.load(Relaxed))
            })
        })
    }
}

/// FNV-1a.
pub fn checksum(code: &[u8]) -> u32 {
    code.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
