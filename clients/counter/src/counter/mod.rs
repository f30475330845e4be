//! Grows the counting copy, round by round, along what the last round ran.

mod pairs;

use crate::area::{Area, Error, Store};
use crate::callees::Callees;
use crate::descent::{bounds, stays};
use crate::entrances::{Entrances, is_copyable};
use crate::zone::Zone;
use dynopt_optimizer::code::{Code, Flow, Insn};
use dynopt_optimizer::image::Redirect;
use dynopt_optimizer::{Addr, CopyAddr, redirect};
use iced_x86::Mnemonic;
use pairs::Pair;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// What the program did between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// Blocks run in the copy.
    pub blocks: u64,
    /// How often it left the copy only because that had not grown far enough.
    pub leaks: u64,
}

/// Original code that runs as often as a block or a pair, since it follows an exit.
pub(crate) struct Tail {
    pub start: Addr,
    pub size: u32,
    pub zone: usize,
    pub after: After,
}

#[derive(Clone, Copy)]
pub(crate) enum After {
    Block(usize),
    Entry(usize),
}

/// A conditional branch that has run, of which one side ends at a gate that leads nowhere yet.
struct Fork {
    zone: usize,
    block: usize,
    taken: bool,
    to: Addr,
}

pub struct Counter<'a> {
    pub(crate) code: &'a Code<'a>,
    store: &'a dyn Store,
    pub(crate) zones: Vec<Zone>,
    callees: Callees<'a>,
    pub(crate) entrances: Entrances<'a>,
    /// The calls and indirect jumps that have run, by their end.
    sites: FxHashMap<Addr, Addr>,
    pub(crate) pairs: Vec<Pair>,
    known_entries: FxHashSet<(usize, usize)>,
    /// The pairs whose route may still change.
    unsettled: Vec<usize>,
    /// Callees with an open verdict that have run once with nothing against them.
    trusted: FxHashSet<Addr>,
    forks: Vec<Fork>,
    pub(crate) tails: Vec<Tail>,
    /// What to copy next, and the zone whose gate should then lead there.
    wanted: Vec<(usize, Addr)>,
    /// For each zone, how many of its gates have been linked if they could be.
    gates_seen: Vec<usize>,
    redirects: Vec<Redirect>,
    /// Whether one of them is the only way into code that is known to run.
    is_blind: bool,
}

fn words(stack: &[u8]) -> impl Iterator<Item = Addr> {
    stack.as_chunks().0.iter().map(|word| Addr(u64::from_le_bytes(*word)))
}

impl<'a> Counter<'a> {
    /// Each area serves the modules with those indices, and has its gates closed.
    pub fn open(
        code: &'a Code<'a>,
        store: &'a dyn Store,
        areas: Vec<(Vec<usize>, Area)>,
    ) -> Result<Self, Error> {
        let zones = areas.into_iter().map(|(modules, area)| Zone::open(code, store, modules, area));
        let zones = zones.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            code,
            store,
            gates_seen: vec![0; zones.len()],
            zones,
            callees: Callees::new(code),
            entrances: Entrances::new(code),
            sites: FxHashMap::default(),
            pairs: Vec::new(),
            known_entries: FxHashSet::default(),
            unsettled: Vec::new(),
            trusted: FxHashSet::default(),
            forks: Vec::new(),
            tails: Vec::new(),
            wanted: Vec::new(),
            redirects: Vec::new(),
            is_blind: false,
        })
    }

    /// Whether an area had no room for code that ran.
    pub fn is_full(&self) -> bool {
        self.zones.iter().any(|zone| zone.full)
    }

    /// Makes a way into the copy near `pc`, where a thread was about to run.
    pub fn seed_pc(&mut self, pc: Addr) {
        if self.entrances.on_line(&mut self.callees, pc).entrance.is_none()
            && let Some(entry) = self.entrances.entry_above(pc)
        {
            self.entrances.on_line(&mut self.callees, entry);
        }
    }

    /// Makes a way into the copy at each of the innermost `calls` whose return addresses lie in `stack`.
    pub fn seed_stack(&mut self, stack: &[u8], calls: usize) {
        let found = words(stack).filter(|&word| self.entrances.at_call(&mut self.callees, word));
        found.take(calls).for_each(drop);
    }

    /// Whether the thread with that stack has made any call from the copy.
    pub fn has_visited(&self, stack: &[u8]) -> bool {
        words(stack).any(|word| self.holds(word))
    }

    /// Whether `pc` is in the copy, or its copy ran between the last two readings.
    pub fn has_counted(&self, pc: Addr) -> bool {
        let ran = |zone: &Zone| {
            zone.blocks.iter().any(|block| {
                pc - block.start < block.size.into() && zone.counts.recent(block.counter) > 0
            })
        };
        self.holds(pc) || self.zone_of(pc).is_some_and(|zone| ran(&self.zones[zone]))
    }

    /// Whether `at` lies in the counting copy.
    pub fn holds(&self, at: Addr) -> bool {
        self.zones.iter().any(|zone| zone.area.code.contains(&CopyAddr(at.0)))
    }

    /// Opens the gates, or closes them. Redirects stay, but then lead straight back.
    pub fn switch(&mut self, on: bool) -> Result<(), Error> {
        for zone in &mut self.zones {
            zone.gates.switch(self.store, &zone.area, on)?;
        }
        Ok(())
    }

    /// Reads the counters. What they gained since the last time goes into the profile if `measure`.
    pub fn read(&mut self, measure: bool) -> Result<(), Error> {
        for zone in &mut self.zones {
            // In this order, the block of every entry that was hit is seen to have run.
            zone.hits.read(self.store, measure)?;
            zone.counts.read(self.store, measure)?;
        }
        Ok(())
    }

    /// Copies what the seeds and the last reading ask for. It is used from the next [`Self::switch`].
    pub fn grow(&mut self) -> Result<Round, Error> {
        let mut round = Round::default();
        for zone in 0..self.zones.len() {
            round.blocks += self.zones[zone].counts.recent_sum();
            round.leaks += self.follow_blocks(zone);
            self.find_pairs(zone)?;
        }
        round.leaks += self.follow_forks();
        self.copy_wanted()?;
        round.leaks += self.route_pairs()?;
        // Nothing tells how much is missed until those redirects are in.
        round.leaks += if self.is_blind { round.blocks } else { 0 };
        Ok(round)
    }

    /// Whether a way in has been chosen that is not in place yet.
    pub fn awaits_entrance(&self) -> bool {
        !self.entrances.pending.is_empty() || !self.redirects.is_empty()
    }

    pub fn pending_redirects(&self) -> usize {
        self.redirects.len()
    }

    /// The redirects that are due, but for those into a library that has been replaced.
    pub fn take_redirects(&mut self) -> Vec<Redirect> {
        let (program, replaced) = (self.code.program, self.replaced_modules());
        let mut redirects = std::mem::take(&mut self.redirects);
        self.is_blind = false;
        redirects.retain(|r| {
            program.module_index(r.at).is_some_and(|module| !replaced.contains(&module))
        });
        redirects
    }

    pub(crate) fn replaced_modules(&self) -> Vec<usize> {
        let modules = self.code.program.modules.iter().enumerate();
        let replaced = modules
            .filter(|(_, module)| module.unloadable && !self.code.is_current(&module.extent));
        replaced.map(|(index, _)| index).collect()
    }

    fn zone_of(&self, at: Addr) -> Option<usize> {
        let module = self.code.program.module_index(at)?;
        self.zones.iter().position(|zone| zone.modules.contains(&module))
    }

    fn is_dead_end(&self, zone: usize, to: Addr) -> bool {
        let gates = &self.zones[zone].gates;
        gates.find(to).is_some_and(|gate| !gates.is_linked(gate))
    }

    /// Asks for whatever the blocks that have run for the first time lead to.
    fn follow_blocks(&mut self, zone: usize) -> u64 {
        let Zone { cold, blocks, counts, .. } = &mut self.zones[zone];
        let warm: Vec<usize> =
            cold.extract_if(.., |block| counts.has_run(blocks[*block].counter)).collect();
        let mut leaks = 0;
        for index in warm {
            let block = self.zones[zone].blocks[index];
            let module = self.code.program.module_at(block.last);
            let Some((module, last)) = module.zip(self.code.decode(block.last)) else { continue };
            let flow = if stays(module, &last) { Flow::Stay } else { last.flow() };
            if matches!(flow, Flow::Call(_) | Flow::IndirectCall | Flow::IndirectJump) {
                self.sites.insert(last.next(), last.at());
            }
            let onward = match flow {
                Flow::Call(callee) => [Some(callee), Some(last.next())],
                Flow::Next | Flow::IndirectCall => [Some(last.next()), None],
                Flow::Jump(to) => [Some(to), None],
                Flow::Branch(to) => {
                    for (taken, to) in [(true, to), (false, last.next())] {
                        if self.is_dead_end(zone, to) {
                            self.forks.push(Fork { zone, block: index, taken, to });
                        }
                    }
                    continue;
                }
                Flow::Stay if last.decoded.mnemonic() == Mnemonic::Syscall => {
                    self.resume(&last, zone, After::Block(block.counter));
                    continue;
                }
                Flow::Stay | Flow::IndirectJump | Flow::Return => continue,
            };
            for to in onward.into_iter().flatten() {
                if self.is_dead_end(zone, to) {
                    leaks += self.zones[zone].counts.recent(block.counter);
                    self.wanted.push((zone, to));
                }
            }
        }
        leaks
    }

    fn follow_forks(&mut self) -> u64 {
        let mut leaks = 0;
        self.forks.retain(|fork| {
            let zone = &self.zones[fork.zone];
            let (block, recent) = (&zone.blocks[fork.block], |counter| zone.counts.recent(counter));
            let taken = block.taken(recent);
            let count =
                if fork.taken { taken } else { recent(block.counter).saturating_sub(taken) };
            leaks += count;
            self.wanted.extend((count > 0).then_some((fork.zone, fork.to)));
            count == 0
        });
        leaks
    }

    /// Makes a way back into the copy behind `exit`, unless its function ends there.
    fn resume(&mut self, exit: &Insn, zone: usize, after: After) {
        let module = self.code.program.module_at(exit.at());
        if module.and_then(|m| m.function_at(exit.at())).is_some_and(|f| f.contains(&exit.next())) {
            self.enter_from(exit.next(), zone, after);
        }
    }

    fn enter_from(&mut self, start: Addr, zone: usize, after: After) {
        let pending = self.entrances.pending.len();
        let size = self.entrances.on_line(&mut self.callees, start).size;
        self.is_blind |= self.entrances.pending.len() > pending;
        self.tails.extend((size > 0).then_some(Tail { start, size, zone, after }));
    }

    fn copy_wanted(&mut self) -> Result<(), Error> {
        let program = self.code.program;
        let entrances = std::mem::take(&mut self.entrances.pending);
        let mut wanted = std::mem::take(&mut self.wanted);
        let mut starts = Vec::new();
        for insn in &entrances {
            let Some(zone) = self.zone_of(insn.at()) else { continue };
            let callee = if let Flow::Call(callee) = insn.flow() { Some(callee) } else { None };
            let onward = insn.successors().chain(callee).filter(|&to| is_copyable(program, to));
            wanted.extend(onward.map(|to| (zone, to)));
            self.sites.insert(insn.next(), insn.at());
            // The rest of the function would else be copied apart from its start, and much of it twice.
            starts.extend(
                program
                    .module_at(insn.at())
                    .and_then(|m| m.function_at(insn.at()))
                    .map(|f| f.start),
            );
        }
        let mut roots = vec![BTreeMap::<Addr, Vec<Addr>>::new(); self.zones.len()];
        for at in starts.into_iter().chain(wanted.iter().map(|want| want.1)) {
            if let Some((zone, module)) = self.zone_of(at).zip(program.module_at(at))
                && self.zones[zone].copy_of(at).is_none()
            {
                let group = roots[zone].entry(bounds(module, at).0.start).or_default();
                group.extend((!group.contains(&at)).then_some(at));
            }
        }
        for (index, roots) in roots.into_iter().enumerate() {
            let roots: Vec<_> = roots.into_values().collect();
            let is_new = |insn: &&Insn| {
                self.zone_of(insn.at()) == Some(index)
                    && self.zones[index].entrance(insn.at()).is_none()
            };
            let new: Vec<Insn> = entrances.iter().filter(is_new).copied().collect();
            self.zones[index].extend(self.code, self.store, &mut self.callees, &roots, &new)?;
        }

        for zone in 0..self.zones.len() {
            let gates = &self.zones[zone].gates;
            let new = std::mem::replace(&mut self.gates_seen[zone], gates.placed())..gates.placed();
            let asked =
                wanted.iter().filter(|want| want.0 == zone).filter_map(|want| gates.find(want.1));
            for gate in new.chain(asked).collect::<Vec<_>>() {
                let target = self.zones[zone].gates.targets()[gate];
                if let Some(copy) =
                    self.zone_of(target).and_then(|home| self.zones[home].copy_of(target))
                {
                    self.zones[zone].gates.link(gate, copy);
                }
            }
        }
        for insn in entrances {
            let to = self.zone_of(insn.at()).and_then(|zone| self.zones[zone].entrance(insn.at()));
            self.redirects.extend(to.map(|to| redirect::over(&insn, to)));
        }
        Ok(())
    }
}
