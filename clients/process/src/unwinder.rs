//! Lets every unwinder in the process, shared or static, find the tables of added code.
//!
//! Unwinders ask libc's `_dl_find_object` or `dl_iterate_phdr`, so both are wrapped. Only data
//! changes: libc's dynamic symbols, for bindings to come, and the slots that are bound already.
//! The wrappers stay for good, and objects are only ever added, since a stack may point into a
//! retired copy.

use crate::check::check_libraries;
use crate::error::{Error, Result};
use crate::inject::Call;
use crate::ledger::WRAPPERS;
use crate::loader::{Layout, Object};
use crate::symbols::Kind;
use crate::{PAGE, Span, Target, overlap, span, word_bytes};
use object::elf::{DT_NEEDED, PF_R, PF_X, PT_GNU_EH_FRAME, PT_LOAD, ProgramFlags, ProgramType};

/// Offsets in the page of code.
const FIND_OBJECT: u64 = 0;
const ITERATE: u64 = 128;
const UNWIND: u64 = 512;
const SIZE: u64 = 768;
/// Offsets of the data that follows it.
const REAL_FIND_OBJECT: u64 = PAGE;
const REAL_ITERATE: u64 = PAGE + 8;
const LINK_MAP: u64 = PAGE + 16;
const OBJECTS: u64 = PAGE + OBJECT_SIZE;
/// An object is a byte that says that it is complete, three addresses, and its program headers.
pub(crate) const OBJECT_SIZE: u64 = 256;
/// Where an object has those addresses.
pub(crate) const START: u64 = 8;
pub(crate) const END: u64 = 16;
pub(crate) const TABLE: u64 = 24;
/// The last place stays empty, to end the list.
const MAX_OBJECTS: u64 = (WRAPPERS.end - WRAPPERS.start - OBJECTS) / OBJECT_SIZE - 1;

std::arch::global_asm!(
    include_str!("wrappers.s"),
    FIND_OBJECT = const FIND_OBJECT,
    ITERATE = const ITERATE,
    UNWIND = const UNWIND,
    SIZE = const SIZE,
    REAL_FIND_OBJECT = const REAL_FIND_OBJECT,
    REAL_ITERATE = const REAL_ITERATE,
    LINK_MAP = const LINK_MAP,
    OBJECTS = const OBJECTS,
    OBJECT_SIZE = const OBJECT_SIZE,
    START = const START,
    END = const END,
    TABLE = const TABLE,
    HEADERS = const 32,
    HEADER_COUNT = const 3,
);

// SAFETY: `wrappers.s` defines this as exactly `SIZE` constant bytes.
unsafe extern "C" {
    #[link_name = "dynopt_wrappers"]
    safe static CODE: [u8; SIZE as usize];
}

pub(crate) const ITERATE_NAME: &str = "dl_iterate_phdr";
/// Each lookup, its wrapper, and where that finds the real function.
const LOOKUPS: [(&str, u64, u64); 2] =
    [("_dl_find_object", FIND_OBJECT, REAL_FIND_OBJECT), (ITERATE_NAME, ITERATE, REAL_ITERATE)];

/// The C library, provided that nothing else defines the lookups but its copies in other namespaces.
pub(crate) fn definer(layout: &Layout) -> Result<&Object> {
    // A wrapper would hide from `dl_iterate_phdr` which namespace is asking.
    let iterates = |object: &&Object| object.slots().any(|slot| slot.name == ITERATE_NAME);
    if let Some(object) = layout.linked().filter(|object| object.is_apart).find(iterates) {
        let name = object.name();
        return Err(Error::declined(format!("{name} has an unwinder in a dlmopen namespace")));
    }
    let defines = |object: &&Object| !object.is_apart && object.defined(Kind::Lookup).count() > 0;
    let mut definers = layout.linked().filter(defines);
    match (definers.next(), definers.next()) {
        (Some(libc), None) if !libc.unloadable => Ok(libc),
        (Some(one), Some(other)) => Err(Error::declined(format!(
            "both {} and {} define how unwinders find their tables",
            one.name(),
            other.name()
        ))),
        _ if layout.objects.iter().any(|object| object.elf.tag(DT_NEEDED).is_some()) => {
            Err(Error::declined("it has not loaded a C library yet, or none that dynopt knows"))
        }
        _ => Err(Error::declined("it is statically linked, so its unwinder cannot be extended")),
    }
}

/// A word to change, if it still has its old value.
struct Binding {
    at: u64,
    old: u64,
    new: u64,
}

impl Target {
    /// Does whatever is still missing, so it also mends what a killed controller left, and a slot
    /// that the loader was binding during an earlier call.
    pub(crate) fn wrap_lookups(&self) -> Result<()> {
        let layout = self.layout()?;
        check_libraries(&layout)?;
        let libc = definer(&layout)?;
        let base = self.ensure_ledger()? + WRAPPERS.start;
        // The wrappers' own object is the last thing that is written, before any binding.
        if self.bytes(base + OBJECTS, 1)? == [0] {
            self.write_wrappers(base, &layout)?;
        }
        let mut bindings = Vec::new();
        for (name, wrapper, real) in LOOKUPS {
            let ([real], new) = (self.words(base + real)?, base + wrapper);
            let Some(real) = real.checked_sub(libc.elf.bias).filter(|_| real != 0) else {
                continue;
            };
            let is_libc = |object: &&Object| {
                object.elf.header == libc.elf.header && !(object.is_apart && name == ITERATE_NAME)
            };
            for copy in layout.linked().filter(is_libc) {
                let (symbols, bias) = (copy.defined(Kind::Lookup), copy.elf.bias);
                let symbols = symbols.filter(|symbol| symbol.name == name).map(|s| s.value_at);
                bindings.extend(symbols.map(|at| Binding {
                    at,
                    old: real,
                    new: new.wrapping_sub(bias),
                }));
                let slots = layout.linked().flat_map(Object::slots).filter(|s| s.name == name);
                bindings.extend(slots.map(|s| Binding {
                    at: s.at,
                    old: real.wrapping_add(bias),
                    new,
                }));
            }
        }
        let is_due = |binding: &&Binding| self.words(binding.at).is_ok_and(|[v]| v == binding.old);
        if bindings.iter().any(|binding| is_due(&binding)) {
            // The kernel need not write a word in one piece, and a library may be on its way out.
            self.pause(|_| {
                let mut due = bindings.iter().filter(is_due);
                due.try_for_each(|binding| self.write(binding.at, &binding.new.to_le_bytes()))
            })?;
        }
        Ok(())
    }

    fn write_wrappers(&self, base: u64, layout: &Layout) -> Result<()> {
        let libc = definer(layout)?;
        self.write(base, &CODE)?;
        for (name, _, real) in LOOKUPS {
            if let Some(symbol) = libc.defined(Kind::Lookup).find(|symbol| symbol.name == name) {
                self.write(base + real, &symbol.address.to_le_bytes())?;
            }
        }
        let main = layout.linked().find(|object| object.is_main).and_then(|object| object.link);
        self.write(base + LINK_MAP, &main.unwrap_or(0).to_le_bytes())?;
        let executable = Call::protect(&span(base, PAGE), libc::PROT_READ | libc::PROT_EXEC);
        self.borrow(|thread| thread.call(executable))?;
        self.add_object(&span(base, UNWIND), &(base + UNWIND..base + SIZE))
    }

    /// Where the list of objects starts.
    pub(crate) fn objects_at(&self) -> Result<u64> {
        Ok(self.ensure_ledger()? + WRAPPERS.start + OBJECTS)
    }

    /// Tells unwinders that `table` describes `code`, unless they know. The table lies above it.
    pub(crate) fn add_object(&self, code: &Span, table: &Span) -> Result<()> {
        let objects = self.objects_at()?;
        for at in (0..MAX_OBJECTS).map(|index| objects + index * OBJECT_SIZE) {
            let [complete, start, end, known_table] = self.words(at)?;
            if complete == 0 {
                let header = |kind: ProgramType, flags: ProgramFlags, part: &Span| {
                    let (offset, size) = (part.start - code.start, part.end - part.start);
                    [
                        u64::from(kind.0) | u64::from(flags.0) << 32,
                        offset,
                        offset,
                        offset,
                        size,
                        size,
                        8,
                    ]
                };
                let object = [
                    &[0, code.start, code.end, table.start][..],
                    &header(PT_LOAD, PF_R | PF_X, code),
                    &header(PT_LOAD, PF_R, table),
                    &header(PT_GNU_EH_FRAME, PF_R, table),
                ];
                self.write(at, &word_bytes(&object.concat()))?;
                return self.write(at, &[1]);
            }
            if (start..end, known_table) == (code.clone(), table.start) {
                return Ok(());
            }
            if overlap(&(start..end), code).is_some() {
                // Unwinders cache what they were told.
                return Err(Error::Invalid("the code already has another unwind table"));
            }
        }
        Err(Error::Full("unwind tables"))
    }
}
