//! Counts from processes that were forked from the one that holds the counting copy.
//!
//! A short-lived worker ends before a copy could grow in it. So the copy grows in its parent, each
//! worker inherits it, and what a worker counted is added to what the parent seems to have counted.
//! No memory is shared: a worker may have fewer rights than its parent.

use crate::area::{Area, MAX_COUNTERS, Store, read_bytes};
use crate::lookup::{ENTRIES, ENTRY_SIZE, KEY_SIZE};
use dynopt_optimizer::{Addr, CopyAddr};
use std::cell::RefCell;
use std::io;

const TABLE_SIZE: usize = ENTRIES * ENTRY_SIZE;
/// Room for the counters that the copy has gained since they were last read.
const GROWTH: usize = 256 << 10;

/// One area's counts in one process, at one moment.
pub struct Reading {
    area: Area,
    table: Vec<u8>,
    hits: Vec<u8>,
    counters: Vec<u8>,
}

/// An entry of the table that a worker has and its parent lacks.
pub struct Claim {
    at: CopyAddr,
    key: [u8; KEY_SIZE],
}

fn keys(table: &[u8]) -> impl Iterator<Item = [u8; KEY_SIZE]> {
    table
        .as_chunks::<ENTRY_SIZE>()
        .0
        .iter()
        .map(|entry| *entry.first_chunk().expect("it starts with its key"))
}

impl Reading {
    /// The same counts, in a worker.
    pub fn again(&self, worker: &dyn Store) -> io::Result<Self> {
        Self::take(worker, self.area.clone(), self.counters.len())
    }

    fn take(store: &dyn Store, area: Area, size: usize) -> io::Result<Self> {
        Ok(Self {
            table: read_bytes(store, area.table(), TABLE_SIZE)?,
            hits: read_bytes(store, area.hits(), TABLE_SIZE)?,
            counters: read_bytes(store, area.counter(0), size)?,
            area,
        })
    }

    /// The entries that are new in `later`, and whose targets the parent may take for code.
    pub fn claims(&self, later: &Self, is_code: impl Fn(Addr) -> bool) -> Vec<Claim> {
        let is_whole = |key: &[u8; KEY_SIZE]| {
            let [target @ .., a, b, c, d] = *key;
            [a, b, c, d] != [0; 4] && is_code(Addr(u64::from_le_bytes(target)))
        };
        let entries = keys(&self.table).zip(keys(&later.table)).enumerate();
        let new = entries.filter(|(_, (old, new))| *old == [0; KEY_SIZE] && is_whole(new));
        new.map(|(entry, (_, key))| Claim {
            at: self.area.table() + (entry * ENTRY_SIZE) as u64,
            key,
        })
        .collect()
    }
}

impl Claim {
    /// The parent must be stopped, or one of its threads could claim the same entry.
    pub fn stake(&self, parent: &dyn Store) -> io::Result<()> {
        let is_free = read_bytes(parent, self.at, KEY_SIZE)? == [0; KEY_SIZE];
        if is_free { parent.write(self.at, &self.key) } else { Ok(()) }
    }
}

/// What the workers have added to the counts that lie from `start` on.
struct Extra {
    start: CopyAddr,
    /// One for every four bytes.
    counts: Vec<u32>,
    /// How many bytes the profiler reads.
    wanted: usize,
}

/// The parent's areas, as they would be had it done its workers' work as well.
pub struct Brood<S> {
    parent: S,
    extras: RefCell<Vec<Extra>>,
}

fn count(bytes: &[u8; 4]) -> u32 {
    u32::from_le_bytes(*bytes)
}

impl<S: Store> Brood<S> {
    pub fn new(parent: S) -> Self {
        Self { parent, extras: RefCell::default() }
    }

    /// What a worker that is forked from now on starts with.
    pub fn baseline(&self, area: Area) -> io::Result<Reading> {
        let extras = self.extras.borrow();
        let wanted =
            extras.iter().find(|extra| extra.start == area.counter(0)).map_or(0, |it| it.wanted);
        Reading::take(&self.parent, area, (wanted + GROWTH).min(4 * MAX_COUNTERS))
    }

    /// Hits count only for the entries that mean the same in the parent.
    pub fn add(&self, baseline: &Reading, worker: &Reading) -> io::Result<()> {
        let area = &baseline.area;
        let table = read_bytes(&self.parent, area.table(), TABLE_SIZE)?;
        let is_alike = |(ours, theirs): ([u8; KEY_SIZE], _)| ours == theirs && ours[..8] != [0; 8];
        let alike: Vec<bool> = keys(&table).zip(keys(&worker.table)).map(is_alike).collect();
        self.add_gains(area.hits(), &baseline.hits, &worker.hits, |at| alike[4 * at / ENTRY_SIZE]);
        self.add_gains(area.counter(0), &baseline.counters, &worker.counters, |_| true);
        Ok(())
    }

    fn add_gains(
        &self,
        start: CopyAddr,
        before: &[u8],
        after: &[u8],
        counts: impl Fn(usize) -> bool,
    ) {
        let mut extras = self.extras.borrow_mut();
        let index = extras.iter().position(|extra| extra.start == start).unwrap_or_else(|| {
            extras.push(Extra { start, counts: Vec::new(), wanted: 0 });
            extras.len() - 1
        });
        let sums = &mut extras[index].counts;
        sums.resize(sums.len().max(after.len() / 4), 0);
        let pairs = before.as_chunks().0.iter().zip(after.as_chunks().0).enumerate();
        for (at, (before, after)) in pairs.filter(|(at, (a, b))| a != b && counts(*at)) {
            let gain = (count(after).wrapping_sub(count(before)) as i32).max(0);
            sums[at] = sums[at].wrapping_add(gain as u32);
        }
    }
}

impl<S: Store> Store for Brood<S> {
    /// A tally is always read from its start.
    fn read(&self, at: CopyAddr, into: &mut [u8]) -> io::Result<()> {
        self.parent.read(at, into)?;
        if let Some(extra) = self.extras.borrow_mut().iter_mut().find(|extra| extra.start == at) {
            extra.wanted = into.len();
            for (bytes, more) in into.as_chunks_mut().0.iter_mut().zip(&extra.counts) {
                *bytes = count(bytes).wrapping_add(*more).to_le_bytes();
            }
        }
        Ok(())
    }

    fn write(&self, at: CopyAddr, bytes: &[u8]) -> io::Result<()> {
        self.parent.write(at, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::area::DATA_SIZE;

    #[derive(Clone)]
    struct Memory(RefCell<Vec<u8>>);

    impl Store for Memory {
        fn read(&self, at: CopyAddr, into: &mut [u8]) -> io::Result<()> {
            into.copy_from_slice(&self.0.borrow()[at.0 as usize..][..into.len()]);
            Ok(())
        }

        fn write(&self, at: CopyAddr, bytes: &[u8]) -> io::Result<()> {
            self.0.borrow_mut()[at.0 as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }
    }

    #[test]
    fn workers_add_up_and_only_agreed_entries_count() {
        let area = Area { code: Default::default(), unwind: Default::default(), data: CopyAddr(0) };
        let parent = Memory(vec![0; DATA_SIZE as usize].into());
        parent.write(area.counter(0), &[5]).unwrap();
        let brood = Brood::new(parent.clone());
        let baseline = brood.baseline(area.clone()).unwrap();
        // The first target is no code, and the third finds its entry taken by the second.
        for (target, hits) in [(0x66, 1), (0x10, 2), (0x20, 4), (0x10, 8)] {
            let worker = parent.clone();
            worker.write(area.counter(0), &[5 + 10]).unwrap();
            worker.write(area.table(), &[target, 0, 0, 0, 0, 0, 0, 0, 1]).unwrap();
            worker.write(area.hits(), &[hits]).unwrap();
            let reading = baseline.again(&worker).unwrap();
            for claim in baseline.claims(&reading, |at| at != Addr(0x66)) {
                claim.stake(&brood).unwrap();
            }
            brood.add(&baseline, &reading).unwrap();
        }
        let first = |at| read_bytes(&brood, at, 4).unwrap()[0];
        assert_eq!([area.counter(0), area.table(), area.hits()].map(first), [45, 0x10, 10]);
    }
}
