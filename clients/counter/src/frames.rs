//! One `.eh_frame_hdr` for a whole area, which grows while unwinders search it.
//!
//! Code is appended in rising order, so its search table is too. Entries past the last real one
//! have a top byte that sorts them behind all code. Every step changes either that byte alone or
//! the rest of an entry that has it, and the count grows by changing one byte.

use crate::area::{Area, Store, read_bytes};
use dynopt_optimizer::Image;
use std::io;

const HEADER_SIZE: usize = 12;
const ENTRY_SIZE: usize = 8;
const STEP: usize = 256;
const BEHIND: u8 = 0x7f;
const TOP_BYTE: usize = 3;

pub const MAX_ENTRIES: usize = 255 * STEP;
/// Where the tables of the images begin.
pub const TABLE_SIZE: u64 = (HEADER_SIZE + ENTRY_SIZE * MAX_ENTRIES).next_multiple_of(8) as u64;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("an image has a whole header"))
}

pub fn entries(image: &Image) -> usize {
    word(&image.unwind, 8) as usize
}

/// Adds the entries of the image's own search table behind the first `used`.
pub fn append(store: &dyn Store, area: &Area, used: usize, image: &Image) -> io::Result<()> {
    let base = area.unwind.start;
    let rebased = |at| word(&image.unwind, at).wrapping_add((image.placement.unwind - base) as u32);
    if used == 0 {
        // The version goes in last: until then an unwinder takes the table to be missing.
        store.write(base + 1, &[&image.unwind[1..4], &rebased(4).to_le_bytes()].concat())?;
        store.write(base, &image.unwind[..1])?;
    }
    // An interrupted append may have left entries and a count that nothing committed.
    let needed = (used + entries(image)).div_ceil(STEP);
    let steps = needed.max(read_bytes(store, base + 9, 1)?[0].into());
    let start = base + (HEADER_SIZE + ENTRY_SIZE * used) as u64;
    let mut tail = read_bytes(store, start, ENTRY_SIZE * (steps * STEP - used))?;
    let hidden = |tail: &[u8]| {
        let mut tail = tail.to_vec();
        tail.as_chunks_mut::<ENTRY_SIZE>().0.iter_mut().for_each(|entry| entry[TOP_BYTE] = BEHIND);
        tail
    };
    tail = hidden(&tail);
    store.write(start, &tail)?;
    for (index, field) in tail.as_chunks_mut().0.iter_mut().take(2 * entries(image)).enumerate() {
        *field = rebased(HEADER_SIZE + 4 * index).to_le_bytes();
    }
    store.write(start, &hidden(&tail))?;
    store.write(start, &tail)?;
    store.write(base + 9, &[steps as u8])
}
