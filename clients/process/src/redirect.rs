//! Opens and closes the ways into added code.
//!
//! A redirect is logged before it is written and forgotten only after it is removed, and an image
//! counts as active from before its first redirect until after its last drain. So an undo by any
//! later controller finds everything, wherever the last one died.

use crate::error::{Error, Result};
use crate::images::{ImageId, Record};
use crate::ledger::State;
use crate::loader::Layout;
use crate::patch::{Batch, Edit};
use crate::pause::{Pause, Stopped};
use crate::{Span, Target, span};
use dynopt_optimizer::image::{JUMP_SIZE, Mapping, Redirect};
use dynopt_optimizer::{Addr, Memory};
use std::time::Duration;

/// How often a thread that stopped in the middle of an emitted sequence is stopped again.
const EVACUATIONS: usize = 50;

impl Memory for Target {
    fn read(&self, at: Addr, into: &mut [u8]) -> bool {
        if self.cache().is_untouched {
            return self.read_raw(at, into).is_ok();
        }
        let (Ok(()), Ok(log)) = (self.read_raw(at, into), self.log()) else { return false };
        let wanted = span(at.0, into.len() as u64);
        let first = log.partition_point(|entry| entry.at.0 + JUMP_SIZE as u64 <= wanted.start);
        let near = log[first..].iter().take_while(|entry| entry.at.0 < wanted.end);
        for edit in near.filter_map(Edit::redirect) {
            let offset = edit.at.wrapping_sub(wanted.start) as usize;
            let is_there = match into.get(offset..).and_then(|rest| rest.first_chunk()) {
                Some(bytes) => *bytes == edit.new,
                None => self.bytes(edit.at, JUMP_SIZE).is_ok_and(|bytes| bytes == edit.new),
            };
            for (index, byte) in edit.old.into_iter().enumerate().filter(|_| is_there) {
                if let Some(place) = into.get_mut(offset.wrapping_add(index)) {
                    *place = byte;
                }
            }
        }
        true
    }
}

/// The images that threads are to leave.
#[derive(Default)]
struct Retired {
    code: Vec<Span>,
    /// Sorted.
    map: Vec<Mapping>,
}

impl Retired {
    /// Moves threads back to the original code, and gives those that cannot be moved just now.
    fn evacuate(&self, stopped: &mut Stopped) -> Result<Vec<i32>> {
        stopped.move_threads(|pc| {
            let index = self.map.binary_search_by_key(&pc, |mapping| mapping.at.0).ok()?;
            self.map[index].exact.then_some(self.map[index].origin)
        })?;
        let all = stopped.threads().iter().map(|thread| (thread.tid, thread.registers.rip));
        let all = all.chain(stopped.blocked().iter().copied());
        let inside = all.filter(|(_, pc)| self.code.iter().any(|code| code.contains(pc)));
        Ok(inside.map(|(tid, _)| tid).collect())
    }
}

impl Target {
    /// Sends the program into these images, new or retired. Whatever else is active stays so.
    pub fn activate(&self, images: &[ImageId]) -> Result<Pause> {
        self.switch(false, images, Vec::new())
    }

    /// Like [`Self::undo`] and then [`Self::activate`], in one pause. The state stays as it is.
    pub fn replace(&self, images: &[ImageId]) -> Result<Pause> {
        self.switch(true, images, Vec::new())
    }

    /// Logs and writes redirects into a counting area. Each may take the place of an earlier one.
    pub fn redirect(&self, redirects: &[Redirect]) -> Result<Pause> {
        redirects
            .iter()
            .try_for_each(|redirect| self.counting(span(redirect.to.0, 1)).map(drop))?;
        self.switch(false, &[], redirects.to_vec())
    }

    /// Restores the original code, gets threads out of the images, and sets the state to native.
    /// With nothing to undo, it does not stop the process.
    pub fn undo(&self) -> Result<Pause> {
        let pause = self.switch(true, &[], Vec::new())?;
        self.set_state(State::Native).map(|()| pause)
    }

    fn switch(&self, retire: bool, images: &[ImageId], mut new: Vec<Redirect>) -> Result<Pause> {
        let records: Vec<Record> =
            images.iter().map(|&id| self.record(id)).collect::<Result<_>>()?;
        let mut drains = Vec::new();
        for record in &records {
            let details = self.details(record)?;
            drains.extend(details.drains.iter().filter_map(Edit::drain).map(Edit::reversed));
            new.extend(details.redirects);
        }
        new.sort_by_key(|redirect| redirect.at);
        new.dedup();
        // An undo must work even if the loader's list has become unreadable.
        let layout = if new.is_empty() { None } else { Some(self.known_layout()?) };
        let stubs = layout.as_ref().map_or(Ok(Vec::new()), |it| self.make_way(it, &new))?;

        let (mut book, log) = (self.book()?, self.log()?);
        let is_leaving =
            |index, record: &Record| retire && record.active && !images.contains(&ImageId(index));
        let mut retired = Retired::default();
        for (_, record) in book.images.iter().enumerate().filter(|(i, r)| is_leaving(*i, r)) {
            let details = self.details(record)?;
            drains.extend(details.drains.iter().filter_map(Edit::drain));
            retired.code.push(record.code.clone());
            retired.map.extend(details.map());
        }
        retired.map.sort_by_key(|mapping| mapping.at);
        let (old_stubs, old): (Vec<_>, Vec<_>) = log.iter().partition(|it| book.leads_to_stub(it));
        let (replaced, kept): (Vec<_>, Vec<_>) = old.into_iter().partition(|old: &Redirect| {
            retire || new.binary_search_by_key(&old.at, |redirect| redirect.at).is_ok()
        });
        if new.is_empty() && (!retire || (log.is_empty() && retired.code.is_empty())) {
            return Ok(Pause::default());
        }

        let removal = |redirect| Edit::redirect(redirect).map(Edit::reversed);
        let removals: Batch = replaced.iter().filter_map(removal).collect();
        let stale = old_stubs.iter().filter(|old| !stubs.contains(old)).filter_map(removal);
        let stub_edits: Batch = stale.chain(stubs.iter().filter_map(Edit::redirect)).collect();
        let additions: Batch = new.iter().filter_map(Edit::redirect).collect();
        if let Some(layout) = &layout {
            records.iter().try_for_each(|record| self.prepare(record))?;
            images.iter().for_each(|id| book.images[id.0].active = true);
            self.set_book(&book)?;
            self.set_log([&log[..], &new, &stubs].concat())?;
            additions.unshare(self, |at| layout.object_at(at).is_some_and(|o| !o.unloadable))?;
        }
        let drains: Batch = drains.into_iter().collect();
        let ((removed, added, inside), mut pause) = self.pause(|stopped| {
            // In this order, a drain and a redirect never form a loop, and no way into a copy is
            // open without the stubs.
            let removed = removals.apply(self, |_| true)?;
            drains.apply(self, |_| true)?;
            let inside = retired.evacuate(stopped)?;
            stub_edits.apply(self, |_| true)?;
            let gone = layout.as_ref().map_or(Vec::new(), |layout| self.unloaded(layout));
            let added = additions.apply(self, |edit| !gone.iter().any(|g| g.contains(&edit.at)))?;
            Ok((removed, added, inside))
        })?;
        pause.written = if new.is_empty() { removed } else { added };
        pause.skipped = new.len() - added;

        self.set_log([kept, new, stubs].concat())?;
        if retire {
            self.evacuate_rest(&retired, inside)?;
            for (index, record) in book.images.iter_mut().enumerate() {
                record.active &= !is_leaving(index, record);
            }
            self.set_book(&book)?;
        }
        // Writing to a huge page that a forked child shares splits it.
        records.iter().try_for_each(|record| self.make_huge(&record.code))?;
        Ok(pause)
    }

    /// Does what must come before any of `redirects`, and gives those that lead to [`crate::callers`]' stubs.
    fn make_way(&self, layout: &Layout, redirects: &[Redirect]) -> Result<Vec<Redirect>> {
        self.check_sites(layout, redirects)?;
        self.wrap_lookups()?;
        let mut stubs = self.caller_redirects(layout)?;
        // An image that was planned while a probe hid a site may have taken it.
        stubs.retain(|stub| redirects.iter().all(|other| other.at != stub.at));
        Ok(stubs)
    }

    /// Refuses all of `redirects`, which are sorted, if one is unsound or its code has changed.
    fn check_sites(&self, layout: &Layout, redirects: &[Redirect]) -> Result<()> {
        if redirects.iter().any(|redirect| Edit::redirect(redirect).is_none())
            || redirects.windows(2).any(|pair| pair[1].at - pair[0].at < JUMP_SIZE as u64)
        {
            return Err(Error::Invalid("redirects overlap, are out of reach or cross a page"));
        }
        for redirect in redirects {
            let object = layout.object_at(redirect.at.0).filter(|o| o.elf.is_code(redirect.at.0));
            let mut bytes = [0; JUMP_SIZE];
            let is_intact = self.read(redirect.at, &mut bytes) && bytes == redirect.replaced;
            if !object.is_some_and(|object| is_intact || object.unloadable) {
                let error = Error::CodeChanged(redirect.at);
                return Err(if self.is_alive() { error } else { Error::Exited });
            }
        }
        Ok(())
    }

    /// The extents of the libraries that are no longer where `layout` has them. Another library
    /// there may well have the same five bytes at a redirect.
    fn unloaded(&self, layout: &Layout) -> Vec<Span> {
        let libraries = layout.objects.iter().filter(|object| object.unloadable).map(|o| &o.elf);
        let gone = libraries.filter(|elf| {
            !self.bytes(elf.extent.start, elf.header.len()).is_ok_and(|now| now == elf.header)
        });
        gone.map(|elf| elf.extent.clone()).collect()
    }

    /// A thread that stays is still correct, and leaves at its next drain or exit.
    fn evacuate_rest(&self, retired: &Retired, mut inside: Vec<i32>) -> Result<()> {
        for _ in 0..EVACUATIONS {
            if inside.is_empty() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
            inside = self.pause_some(&inside, |stopped| retired.evacuate(stopped))?;
        }
        Ok(())
    }
}
