//! Seeded tests on made-up programs. Nothing here runs the copy: `tests/attach` does.

use crate::{Area, Counter, Error, Store, frames, switch_off};
use dynopt_optimizer::code::Code;
use dynopt_optimizer::emit::{Assembler, Origin};
use dynopt_optimizer::image::Redirect;
use dynopt_optimizer::{Addr, CopyAddr, Memory, Module, Placement, Program};
use fastrand::Rng;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::io;

const PAGE: usize = 4096;
const TEXT: Addr = Addr(0x40_0000);
const FUNCTION_SIZE: usize = 128;

fn area() -> Area {
    let at = |mebibytes: u64| CopyAddr(0x1000_0000 + (mebibytes << 20));
    Area { code: at(0)..at(32), data: at(32), unwind: at(64)..at(96) }
}

/// Sparse memory that fails, in mid-write, once it has taken `budget` writes.
#[derive(Clone, Default)]
struct Pages {
    pages: RefCell<FxHashMap<u64, Vec<u8>>>,
    budget: Cell<Option<usize>>,
    writes: RefCell<Vec<(CopyAddr, Vec<u8>)>>,
}

impl Pages {
    fn put(&self, at: CopyAddr, bytes: &[u8]) {
        let mut pages = self.pages.borrow_mut();
        for (at, &byte) in (at.0..).zip(bytes) {
            pages.entry(at / PAGE as u64).or_insert_with(|| vec![0; PAGE])[at as usize % PAGE] =
                byte;
        }
    }

    fn word(&self, at: CopyAddr) -> i32 {
        let mut bytes = [0; 4];
        self.read(at, &mut bytes).unwrap();
        i32::from_le_bytes(bytes)
    }

    fn code_written(&self) -> usize {
        self.writes
            .take()
            .iter()
            .filter(|(at, _)| area().code.contains(at))
            .map(|(_, bytes)| bytes.len())
            .sum()
    }
}

impl Store for Pages {
    fn read(&self, mut at: CopyAddr, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            let offset = at.0 as usize % PAGE;
            let part = into.split_off_mut(..into.len().min(PAGE - offset)).unwrap();
            match self.pages.borrow().get(&(at.0 / PAGE as u64)) {
                Some(page) => part.copy_from_slice(&page[offset..][..part.len()]),
                None => part.fill(0),
            }
            at = at + part.len() as u64;
        }
        Ok(())
    }

    fn write(&self, at: CopyAddr, bytes: &[u8]) -> io::Result<()> {
        let Area { code, unwind, .. } = area();
        assert!(
            code.start <= at && at + bytes.len() as u64 <= unwind.end,
            "a write outside the area"
        );
        if self.budget.get() == Some(0) {
            self.put(at, &bytes[..bytes.len() / 2]);
            return Err(io::Error::other("killed"));
        }
        self.budget.set(self.budget.get().map(|budget| budget - 1));
        self.writes.borrow_mut().push((at, bytes.to_vec()));
        self.put(at, bytes);
        Ok(())
    }
}

struct Text(Vec<u8>);

impl Memory for Text {
    fn read(&self, at: Addr, into: &mut [u8]) -> bool {
        let bytes = self.0.get((at - TEXT) as usize..).and_then(|rest| rest.get(..into.len()));
        bytes.map(|bytes| into.copy_from_slice(bytes)).is_some()
    }
}

impl Text {
    /// Functions that begin with a long instruction and go on with random bytes.
    fn random(seed: u64) -> Self {
        let mut bytes = vec![0; PAGE];
        Rng::with_seed(seed).fill(&mut bytes);
        bytes
            .chunks_mut(FUNCTION_SIZE)
            .for_each(|function| function[..5].copy_from_slice(&[0xb8, 1, 2, 3, 4]));
        Self(bytes)
    }

    /// Opens the copy in `store`, and seeds it with each function in a round of its own.
    fn profile(&self, store: &Pages, functions: usize) -> Result<Vec<Redirect>, Error> {
        let extent = TEXT..TEXT + PAGE as u64;
        let start = |index: usize| TEXT + (index * FUNCTION_SIZE) as u64;
        let ranges = (0..PAGE / FUNCTION_SIZE).map(|index| start(index)..start(index + 1));
        let modules = [Module {
            code: vec![extent.clone()],
            extent,
            functions: ranges.collect(),
            ..Module::default()
        }];
        let code = Code::new(Program { modules: &modules, memory: self, generates_code: false });
        switch_off(store, &area())?;
        let mut counter = Counter::open(&code, store, vec![(vec![0], area())])?;
        for index in 0..functions {
            counter.seed_pc(start(index));
            counter.grow()?;
            counter.switch(true)?;
            counter.read(true)?;
        }
        counter.profile(&[]);
        Ok(counter.take_redirects())
    }
}

#[test]
fn random_bytes_are_copied_once_and_then_reused() {
    for seed in 0..40 {
        let (text, store) = (Text::random(seed), Pages::default());
        let redirects = text.profile(&store, 16).unwrap();
        assert!(redirects.len() > 8 && store.code_written() > 0);
        let again = text.profile(&store, 16).unwrap();
        assert!(again.iter().all(|redirect| redirects.contains(redirect)), "seed {seed}");
        assert_eq!(store.code_written(), 0, "seed {seed}");
    }
}

#[test]
fn code_that_has_changed_gets_a_new_copy() {
    let (mut text, store) = (Text::random(1), Pages::default());
    let before = text.profile(&store, 2).unwrap();
    text.0[FUNCTION_SIZE + 1] ^= 1;
    let after = text.profile(&store, 2).unwrap();
    assert_eq!(after[0], before[0]);
    assert_eq!(after[1].at, before[1].at);
    assert!(after[1].to > before[1].to);
}

#[test]
fn a_kill_at_any_write_changes_nothing_for_the_next_profiler() {
    let (text, whole) = (Text::random(2), Pages::default());
    let expected = text.profile(&whole, 3).unwrap();
    for budget in 0..whole.writes.borrow().len() {
        let store = Pages { budget: Some(budget).into(), ..Pages::default() };
        assert!(text.profile(&store, 3).is_err());
        store.budget.set(None);
        assert_eq!(text.profile(&store, 3).unwrap(), expected, "killed at write {budget}");
    }
}

#[test]
fn switching_off_needs_no_index() {
    let (mut text, store) = (Text::random(3), Pages::default());
    // A loop, whose turn passes a gate.
    text.0[5..7].copy_from_slice(&[0xeb, 0xf9]);
    text.profile(&store, 1).unwrap();
    store.put(area().index(), &[0xff; 64]);
    assert!(switch_off(&store, &area()).unwrap());
    assert!(!switch_off(&store, &area()).unwrap());
    std::assert_matches!(text.profile(&store, 1), Err(Error::Version));
}

#[test]
fn a_damaged_index_never_causes_a_panic_or_a_stray_write() {
    let (text, whole, mut rng) = (Text::random(4), Pages::default(), Rng::with_seed(4));
    text.profile(&whole, 6).unwrap();
    let in_index = |(at, bytes): &(CopyAddr, Vec<u8>)| {
        (area().index()..area().unwind.start)
            .contains(at)
            .then_some(*at - area().index() + bytes.len() as u64)
    };
    let size = whole.writes.take().iter().filter_map(in_index).max().unwrap();
    let mut refused = 0;
    for _ in 0..400 {
        let store = whole.clone();
        for _ in 0..rng.usize(1..4) {
            store.put(area().index() + rng.u64(..size), &[rng.u8(..)]);
        }
        refused += usize::from(text.profile(&store, 8).is_err());
    }
    assert!(refused > 0);
}

/// The search that unwinders make: the last entry that starts at or below `pc`.
fn search(store: &Pages, pc: CopyAddr) -> i32 {
    let base = area().unwind.start;
    let entry = |index: i32| base + 12 + 8 * index as u64;
    let (mut low, mut high) = (0, store.word(base + 8));
    while high - low > 1 {
        let middle = (low + high) / 2;
        *(if store.word(entry(middle)) <= (pc - base) as i32 { &mut low } else { &mut high }) =
            middle;
    }
    store.word(entry(low) + 4)
}

#[test]
fn old_code_unwinds_while_the_table_grows_byte_by_byte() {
    let (area, mut rng) = (area(), Rng::with_seed(5));
    let (store, watched) = (Pages::default(), Pages::default());
    let mut placement =
        Placement { code: area.code.start, unwind: area.unwind.start + frames::TABLE_SIZE };
    let (mut used, mut known) = (0, Vec::new());
    for _ in 0..6 {
        let mut asm = Assembler::new(placement);
        (0..rng.usize(1..4000)).for_each(|_| asm.pad(Origin::exact(Addr(rng.u64(..1 << 30))), 3));
        let image = asm.finish().unwrap().image;
        frames::append(&store, &area, used, &image).unwrap();
        for (at, bytes) in store.writes.take() {
            let mut order: Vec<usize> = (0..bytes.len()).collect();
            rng.shuffle(&mut order);
            for offset in order {
                watched.put(at + offset as u64, &bytes[offset..=offset]);
                assert!(known.iter().all(|&(pc, frame)| search(&watched, pc) == frame));
            }
        }
        for mapping in [image.map[0], image.map[image.map.len() - 1]] {
            let frame = search(&store, mapping.at);
            assert!(
                ((area.unwind.start + frame as u64) - placement.unwind) < image.unwind.len() as u64
            );
            known.push((mapping.at, frame));
        }
        used += frames::entries(&image);
        placement.code = placement.code + image.code.len() as u64;
        placement.unwind = placement.unwind + image.unwind.len().next_multiple_of(8) as u64;
    }
    assert!(used > 256);
}
