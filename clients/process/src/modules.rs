//! Describes the loaded objects to the optimizer.

use crate::error::{Error, Result};
use crate::loader::{Layout, Object};
use crate::maps::Map;
use crate::symbols::{Definition, Kind};
use crate::unwinder::ITERATE_NAME;
use crate::{Span, Target, USER_END, covers, overlap};
use dynopt_optimizer::{Addr, Module};
use object::elf;
use std::ops::Range;
use std::sync::Arc;

const LONGEST_INSTRUCTION: u64 = 15;
/// What the DynamoRIO client leaves behind.
const DETACH_STUB: &str = "/memfd:dynopt-stub";

#[derive(Clone, Debug)]
pub struct Modules {
    /// Sorted by address.
    pub modules: Vec<Module>,
    /// Whether there is executable memory that belongs neither to a module nor to dynopt.
    pub generates_code: bool,
}

fn addresses(span: Span) -> Range<Addr> {
    Addr(span.start)..Addr(span.end)
}

/// The parts of `whole` whose mappings pass `test`.
fn parts(maps: &[Map], whole: &Span, test: impl Fn(&Map) -> bool) -> Vec<Range<Addr>> {
    let mut parts: Vec<Range<Addr>> = Vec::new();
    for part in maps.iter().filter(|map| test(map)).filter_map(|map| overlap(&map.span, whole)) {
        match parts.last_mut() {
            Some(last) if last.end.0 == part.start => last.end.0 = part.end,
            _ => parts.push(addresses(part)),
        }
    }
    parts
}

fn why_left_alone(object: &Object) -> Option<&'static str> {
    let elf = &object.elf;
    let is_guest = |definition: &Definition| matches!(definition.kind, Kind::Guest(_));
    Some(if elf.is_vdso {
        "it is the kernel's vDSO"
    } else if object.is_loader {
        "it is the dynamic loader"
    } else if object.link.is_none() {
        "the dynamic loader did not load it"
    } else if object.symbols.is_none() {
        "its dynamic tables cannot be read"
    } else if elf.tag(elf::DT_TEXTREL).is_some() || elf.has_flag(elf::DT_FLAGS, elf::DF_TEXTREL.0) {
        "it has text relocations"
    } else if object.defined(Kind::SelfCheck).next().is_some() || object.name() == "fips.so" {
        "it is a FIPS module, which checks its own code"
    } else if object.symbols.iter().flat_map(|symbols| &symbols.definitions).any(is_guest) {
        "it is a JIT runtime, which inspects its own stacks and code"
    } else {
        return None;
    })
}

/// What is known of an object without reading its tables.
pub(crate) fn outline(layout: &Layout, object: &Object) -> Module {
    let elf = &object.elf;
    let is_code = |map: &Map| map.executable && map.is_constant();
    let code = elf.segments.iter().filter(|segment| segment.executable);
    Module {
        path: object.path.clone(),
        build_id: elf.build_id.clone(),
        is_main: object.is_main,
        bias: elf.bias,
        extent: addresses(elf.extent.clone()),
        code: code.flat_map(|segment| parts(&layout.maps, &segment.span, is_code)).collect(),
        constants: overlap(&elf.relro, &elf.extent)
            .map_or_else(Vec::new, |relro| parts(&layout.maps, &relro, Map::is_constant)),
        unloadable: object.unloadable || object.link.is_none(),
        left_alone: why_left_alone(object).map(String::from),
        ..Module::default()
    }
}

impl Target {
    /// The executable and its libraries. A library that is replaced after this call gets no
    /// redirects until the next.
    pub fn modules(&self) -> Result<Modules> {
        let layout = Arc::new(self.layout()?);
        self.cache().layout = Some(layout.clone());
        let modules = layout.objects.iter().map(|object| self.module(&layout, object)).collect();
        let added = self.added_spans()?;
        let generates_code = layout.maps.iter().any(|map| {
            map.executable
                && map.span.start < USER_END
                && !map.path.starts_with(DETACH_STUB)
                && layout.object_at(map.span.end - 1).or(layout.object_at(map.span.start)).is_none()
                && !added.iter().any(|added| covers(added, &map.span))
        });
        if self.is_alive() { Ok(Modules { modules, generates_code }) } else { Err(Error::Exited) }
    }

    fn module(&self, layout: &Layout, object: &Object) -> Module {
        let (elf, reader) = (&object.elf, self.reader(object));
        let functions = elf.functions(&reader).unwrap_or_default();
        // The store that arms a critical section must stay next to it: a thread that was preempted
        // between the two would run the section unprotected.
        let critical = elf.critical_sections(&reader).into_iter();
        let critical = critical.map(|at| at.start.saturating_sub(LONGEST_INSTRUCTION)..at.end);
        let trampolines = functions.iter().filter(|(_, signal)| *signal).map(|(at, _)| at.clone());
        let mut pinned: Vec<_> = critical.chain(trampolines).map(addresses).collect();
        pinned.extend(
            self.caller_sites(layout, object).iter().map(|it| it.insn.at()..it.insn.next()),
        );
        pinned.sort_by_key(|range| range.start);
        let sensitive = object
            .slots()
            .filter(|slot| slot.kind == Kind::CallerSensitive || slot.name == ITERATE_NAME);
        let mut caller_sensitive_slots: Vec<_> = sensitive.map(|slot| Addr(slot.at)).collect();
        caller_sensitive_slots.sort();
        let functions = functions.into_iter().map(|(at, _)| addresses(at)).collect();
        Module { functions, pinned, caller_sensitive_slots, ..outline(layout, object) }
    }
}
