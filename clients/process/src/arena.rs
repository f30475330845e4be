//! Address space near the code that is optimized.
//!
//! An arena is taken once and never given back, and every byte of it is within reach of a 32-bit
//! displacement from every byte of the modules that it serves. Untouched, it costs no memory.

use crate::error::{Error, Result};
use crate::inject::Call;
use crate::ledger::Book;
use crate::maps::Map;
use crate::{HUGE_PAGE, MIB, PAGE, Span, Target, USER_END, covers, overlap};
use dynopt_optimizer::image::Redirect;
use dynopt_optimizer::{Addr, CopyAddr, Module, Placement, Zone};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A little under 2 GiB, for displacements that point just outside a module.
const REACH: u64 = 2047 * MIB;
/// A wider zone would leave its arena too few places to go.
const WIDEST_ZONE: u64 = 1536 * MIB;
const LEAST_STACK_ROOM: u64 = 127 * MIB;

/// The parts of an arena, as offsets.
pub(crate) const CODE: Span = 0..32 * MIB - 32 * PAGE;
pub(crate) const CALLER_STUBS: Span = CODE.end..32 * MIB;
pub(crate) const COUNTING_CODE: Span = CALLER_STUBS.end..64 * MIB;
pub(crate) const COUNTERS: Span = COUNTING_CODE.end..96 * MIB;
pub(crate) const COUNTING_TABLES: Span = COUNTERS.end..128 * MIB;
pub(crate) const TABLES: Span = COUNTING_TABLES.end..192 * MIB;
const SIZE: u64 = TABLES.end;

/// Its first address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Arena(pub u64);

impl Arena {
    pub const MAX_COUNT: usize = 32;

    pub fn part(self, part: Span) -> Span {
        self.0 + part.start..self.0 + part.end
    }

    pub fn whole(self) -> Span {
        self.part(0..SIZE)
    }

    fn reaches(self, near: &Span) -> bool {
        covers(&window(near), &self.whole())
    }
}

/// The addresses that reach all of `near`.
fn window(near: &Span) -> Span {
    near.end.saturating_sub(REACH).max(HUGE_PAGE)..near.start.saturating_add(REACH).min(USER_END)
}

impl Book {
    pub fn leads_to_stub(&self, redirect: &Redirect) -> bool {
        self.arenas.iter().any(|arena| arena.part(CALLER_STUBS).contains(&redirect.to.0))
    }

    /// Where the next image in `arena` goes.
    pub fn next_free(&self, arena: Arena) -> Placement {
        let last = self.images.iter().rfind(|image| image.lies_in(arena));
        let code = last.map_or(arena.part(CODE).start, |image| image.code.end);
        let tables = last.map_or(arena.part(TABLES).start, |image| image.details.end);
        Placement {
            code: CopyAddr(code.next_multiple_of(64)),
            unwind: CopyAddr(tables.next_multiple_of(8)),
        }
    }
}

/// The free address space of a process.
struct Gaps {
    /// Sorted, and clear of where the main stack may grow.
    free: Vec<Span>,
    /// The gap that `brk` grows into holds this address.
    heap_end: u64,
}

impl Gaps {
    fn new(maps: &[Map], heap_start: u64, stack_limit: u64) -> Self {
        let (mut free, mut end, mut heap_end) = (Vec::new(), 0, heap_start);
        for map in maps.iter().filter(|map| map.span.start < USER_END) {
            let start = match map.path.as_str() {
                "[stack]" => map.span.start.min(map.span.end.saturating_sub(stack_limit)),
                _ => map.span.start,
            };
            if map.path == "[heap]" {
                heap_end = map.span.end;
            }
            free.push(end..start);
            end = map.span.end;
        }
        Self { free, heap_end }
    }

    /// The closest place that reaches `near`. Above the heap is the last resort, and then as far
    /// up as can be: `malloc` turns to `mmap` if `brk` ever gets there.
    fn find(&self, near: &Span) -> Option<Arena> {
        let places = self.free.iter().filter_map(|gap| {
            let room = overlap(gap, &window(near))?;
            let lowest = room.start.next_multiple_of(HUGE_PAGE);
            let highest = room.end.checked_sub(SIZE)? / HUGE_PAGE * HUGE_PAGE;
            let above_heap = gap.contains(&self.heap_end) && room.end > self.heap_end;
            let at = if above_heap || highest < near.start { highest } else { lowest };
            (lowest <= highest).then_some((above_heap, at.abs_diff(near.start), at))
        });
        places.min().map(|(.., at)| Arena(at))
    }
}

/// Groups `modules`, by index, so that each group as a whole `has_place`.
fn group(modules: &[Module], has_place: impl Fn(Span) -> bool) -> Vec<Vec<usize>> {
    let mut zones: Vec<Vec<usize>> = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        let end = module.extent.end;
        let joins = |zone: &&mut Vec<usize>| {
            let start = modules[zone[0]].extent.start;
            end - start <= WIDEST_ZONE && has_place(start.0..end.0)
        };
        match zones.last_mut().filter(joins) {
            Some(zone) => zone.push(index),
            None if has_place(module.extent.start.0..end.0) => zones.push(vec![index]),
            None => {}
        }
    }
    zones
}

/// The zones of a process that has mapped nothing but `modules`, out of the groups that `select` keeps.
pub fn zones_offline(
    modules: &[Module],
    select: impl FnOnce(Vec<Vec<usize>>) -> Vec<Vec<usize>>,
) -> Vec<Zone> {
    let map = |span, path: &str| Map { span, path: path.into(), ..Map::default() };
    let mut maps: Vec<_> =
        modules.iter().map(|it| map(it.extent.start.0..it.extent.end.0, "")).collect();
    maps.push(map(USER_END - 1..USER_END, "[stack]"));
    let heap_start = modules.iter().find(|it| it.is_main).map_or(0, |it| it.extent.end.0);
    let gaps = |maps: &[Map]| Gaps::new(maps, heap_start, LEAST_STACK_ROOM + MIB);
    let groups = select(group(modules, |near| gaps(&maps).find(&near).is_some()));
    let zone = |group: Vec<usize>| {
        let near = modules[group[0]].extent.start.0..modules[*group.last()?].extent.end.0;
        let arena = gaps(&maps).find(&near)?;
        maps.insert(maps.partition_point(|it| it.span.start < arena.0), map(arena.whole(), ""));
        Some(Zone { modules: group, placement: Book::default().next_free(arena) })
    };
    groups.into_iter().filter_map(zone).collect()
}

impl Target {
    /// Groups `modules`, by index, so that one arena can reach each group. A module with no free
    /// address space in reach is in no group.
    pub fn zones(&self, modules: &[Module]) -> Result<Vec<Vec<usize>>> {
        let (gaps, arenas) = (self.gaps()?, self.book()?.arenas);
        let has_place = |near: Span| {
            arenas.iter().any(|arena| arena.reaches(&near)) || gaps.find(&near).is_some()
        };
        Ok(group(modules, has_place))
    }

    /// Where the next image for the modules in `near` goes. This also wraps the unwinder's lookups,
    /// which changes GOT slots, so it comes before the optimizer reads any.
    pub fn reserve(&self, near: Range<Addr>) -> Result<Placement> {
        let arena = self.arena(near)?;
        Ok(self.book()?.next_free(arena))
    }

    pub(crate) fn arena(&self, near: Range<Addr>) -> Result<Arena> {
        let near = near.start.0..near.end.0;
        self.wrap_lookups()?;
        // Two zones may be optimized side by side, so they never share an arena.
        let promised = self.cache().promised.clone();
        let is_taken = |arena: Arena| {
            promised.iter().any(|(at, other)| *at == arena.0 && overlap(other, &near).is_none())
        };
        let arena = self.arena_near(&near, |arena| !is_taken(arena))?;
        let promised = &mut self.cache().promised;
        promised.retain(|(at, _)| *at != arena.0);
        promised.push((arena.0, near));
        Ok(arena)
    }

    /// The first that reaches `near` and `suits`, or else a new one.
    pub(crate) fn arena_near(&self, near: &Span, suits: impl Fn(Arena) -> bool) -> Result<Arena> {
        let mut book = self.book()?;
        match book.arenas.iter().find(|&&arena| arena.reaches(near) && suits(arena)) {
            Some(&arena) => Ok(arena),
            None if book.arenas.len() == Arena::MAX_COUNT => Err(Error::Full("arenas")),
            None => {
                let arena = self.map_arena(near)?;
                book.arenas.push(arena);
                self.set_book(&book).map(|()| arena)
            }
        }
    }

    fn map_arena(&self, near: &Span) -> Result<Arena> {
        let parts = [
            (CODE.start..COUNTING_CODE.end, PROT_READ | PROT_EXEC),
            (COUNTERS, PROT_READ | PROT_WRITE),
            (COUNTING_TABLES.start..TABLES.end, PROT_READ),
        ];
        // The process may map something into the gap first.
        for _ in 0..16 {
            let Some(Arena(at)) = self.gaps()?.find(near) else { break };
            let mapped = self.borrow(|thread| match thread.map(at, SIZE, &parts) {
                Err(Error::System { cause, .. }) if cause.raw_os_error() == Some(libc::EEXIST) => {
                    Ok(None)
                }
                outcome => {
                    let arena = Arena(outcome?);
                    thread.optional(Call::advise(&arena.part(CODE), libc::MADV_HUGEPAGE))?;
                    Ok(Some(arena))
                }
            })?;
            if let Some(arena) = mapped.filter(|arena| arena.reaches(near)) {
                return Ok(arena);
            }
        }
        Err(Error::NoGap(Addr(near.start)))
    }

    fn gaps(&self) -> Result<Gaps> {
        const START_BRK_AFTER_NAME: usize = 44;
        let stat = self.read_file("stat")?;
        let heap_start = stat
            .rsplit_once(") ")
            .and_then(|(_, fields)| fields.split(' ').nth(START_BRK_AFTER_NAME)?.parse().ok());
        let limits = self.read_file("limits")?;
        let stack_limit = limits.lines().find_map(|line| {
            line.strip_prefix("Max stack size")?.split_whitespace().next()?.parse::<u64>().ok()
        });
        // Like the kernel, leave room for a program that raises its limit a little.
        let stack_limit = stack_limit.unwrap_or(u64::MAX).clamp(LEAST_STACK_ROOM, 1 << 40) + MIB;
        Ok(Gaps::new(&self.maps()?, heap_start.unwrap_or(0), stack_limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const GIB: u64 = 1024 * MIB;

    fn gaps(maps: &[(Span, &str)]) -> Gaps {
        let map = |(span, path): &(Span, &str)| Map {
            span: span.clone(),
            path: path.to_string(),
            ..Map::default()
        };
        Gaps::new(&maps.iter().map(map).collect::<Vec<_>>(), 1, 128 * MIB)
    }

    #[test]
    fn the_heap_keeps_its_room() {
        let stack = (USER_END - MIB..USER_END, "[stack]");
        let pie = 100 * GIB..100 * GIB + 20 * MIB;
        let maps = [(pie.clone(), ""), (pie.end..pie.end + MIB, "[heap]"), stack.clone()];
        assert_eq!(gaps(&maps).find(&pie), Some(Arena(pie.start - SIZE)));
        let fixed = 4 * MIB..24 * MIB;
        let maps = [(fixed.clone(), ""), (30 * MIB..31 * MIB, "[heap]"), stack];
        assert_eq!(gaps(&maps).find(&fixed), Some(Arena(2050 * MIB - SIZE)));
    }

    #[test]
    fn a_reservation_below_the_libraries_sends_the_arena_above_them() {
        let libraries = 9000 * GIB..9000 * GIB + 40 * MIB;
        let find = |stack_end: u64| {
            let stack = (stack_end - MIB..stack_end, "[stack]");
            gaps(&[(GIB..libraries.start, ""), (libraries.clone(), ""), stack]).find(&libraries)
        };
        assert_eq!(find(libraries.end + GIB), Some(Arena(libraries.end)));
        assert_eq!(find(libraries.end + SIZE + 100 * MIB), None);
    }

    proptest! {
        #[test]
        fn an_arena_is_free_aligned_and_in_reach(
            sizes in prop::collection::vec((0..100_000u64, 1..200_000u64), 1..12),
            pick: prop::sample::Index,
        ) {
            let mut end = 0;
            let maps: Vec<_> = sizes.iter().map(|(gap, size)| {
                let start = end + gap * 4096;
                end = start + size * 4096;
                (start..end, "")
            }).collect();
            let near = &pick.get(&maps).0;
            if let Some(arena) = gaps(&maps).find(near) {
                let whole = arena.whole();
                prop_assert_eq!(arena.0 % HUGE_PAGE, 0);
                prop_assert!(whole.end.max(near.end) - whole.start.min(near.start) < 2 * GIB);
                prop_assert!(maps.iter().all(|(map, _)| overlap(map, &whole).is_none()));
            }
        }
    }
}
