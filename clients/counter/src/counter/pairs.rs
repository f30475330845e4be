//! Follows the branches that go through a zone's table, and decides their routes.

use super::{After, Counter};
use crate::area::Error;
use crate::callees::Verdict;
use crate::entrances::is_copyable;
use crate::lookup::{self, Route};
use dynopt_optimizer::Addr;
use dynopt_optimizer::code::{Flow, Insn};

/// An entry of a zone's table: one target of one branch.
pub(crate) struct Pair {
    pub zone: usize,
    pub entry: usize,
    pub site: Insn,
    pub target: Addr,
    route: Route,
    /// Whether it has been hit since it got its first route.
    tried: bool,
    routed: bool,
}

impl Counter<'_> {
    /// Whether a gate may lead from `site` to `target`. Only an unloadable library's own code, which
    /// is gone with it, may lead to its copy.
    fn may_gate(&self, site: &Insn, target: Addr) -> bool {
        let program = self.code.program;
        let is_inside = program.module_index(site.at()) == program.module_index(target);
        is_copyable(program, target)
            && self.zone_of(target).is_some()
            && (is_inside || program.module_at(target).is_some_and(|module| !module.unloadable))
    }

    /// Asks for the targets of the entries that have been hit for the first time.
    pub(super) fn find_pairs(&mut self, zone: usize) -> Result<(), Error> {
        for entry in 0..lookup::ENTRIES {
            if self.zones[zone].hits.recent(entry) == 0
                || self.known_entries.contains(&(zone, entry))
            {
                continue;
            }
            let (end, target) = lookup::read_entry(self.store, &self.zones[zone].area, entry)?;
            let Some(site) = self.sites.get(&end).and_then(|&at| self.code.decode(at)) else {
                continue;
            };
            self.known_entries.insert((zone, entry));
            if site.flow() == Flow::IndirectJump {
                self.callees.note_jump(site.at(), target);
            }
            if self.may_gate(&site, target) {
                self.zones[zone].gates.reserve(target);
                self.wanted.push((zone, target));
            } else {
                self.enter_from(target, zone, After::Entry(entry));
            }
            self.unsettled.push(self.pairs.len());
            self.pairs.push(Pair {
                zone,
                entry,
                site,
                target,
                route: Route::default(),
                tried: false,
                routed: false,
            });
        }
        Ok(())
    }

    /// Gives the hits on the entries whose route has changed.
    pub(super) fn route_pairs(&mut self) -> Result<u64, Error> {
        let mut leaks = 0;
        for index in std::mem::take(&mut self.unsettled) {
            let Pair { zone, entry, site, target, .. } = self.pairs[index];
            let hits = self.zones[zone].hits.recent(entry);
            let gate = self.zones[zone].gates.find(target).filter(|_| self.may_gate(&site, target));
            let is_call = site.flow() != Flow::IndirectJump;
            let verdict = is_call.then(|| self.callees.verdict_at(&site, target));
            let pair = &mut self.pairs[index];
            pair.tried |= std::mem::replace(&mut pair.routed, true) && hits > 0;
            if pair.tried && verdict == Some(Verdict::Open) {
                self.trusted.insert(target);
            }
            let returns_to_copy = match verdict {
                Some(Verdict::Indifferent) => true,
                Some(Verdict::Open) => self.trusted.contains(&target),
                Some(Verdict::Sensitive) | None => false,
            };
            let route = Route { gate, returns_to_copy };
            if std::mem::replace(&mut pair.route, route) != route {
                leaks += hits;
                lookup::write_route(self.store, &self.zones[zone].area, entry, route)?;
            }
            match verdict {
                Some(Verdict::Open) => self.unsettled.push(index),
                // Only a module's own helpers are known to take data from behind the call.
                Some(Verdict::Sensitive) if self.leaves_module(&site, target) => {
                    self.resume(&site, zone, After::Entry(entry));
                }
                _ => {}
            }
        }
        Ok(leaks)
    }

    /// Whether a call goes to another module, directly or through a PLT stub.
    fn leaves_module(&self, site: &Insn, target: Addr) -> bool {
        let program = self.code.program;
        let first = self.code.decode(target);
        let stub = first.and_then(|first| {
            if first.does_nothing() { self.code.decode(first.next()) } else { Some(first) }
        });
        let slot =
            stub.filter(|stub| stub.flow() == Flow::IndirectJump).and_then(|stub| stub.slot());
        let callee = program
            .module_index(slot.and_then(|slot| program.read_pointer(slot)).unwrap_or(target));
        callee.is_some() && callee != program.module_index(site.at())
    }
}
