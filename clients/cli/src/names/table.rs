//! The function symbols of one ELF file. The file is untrusted: it is read, never mapped, so that
//! truncating it cannot fault, and every size in it is bounded before it is used.

use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadRef};

const MAX_SECTIONS: u32 = 4096;
const MAX_SECTION_SIZE: u64 = 128 << 20;
const MAX_NOTES_SIZE: u64 = 4096;
const MAX_NAME_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// A link-time address.
    pub start: u64,
    pub size: u64,
    name: u32,
    global: bool,
}

#[derive(Default)]
pub struct Table {
    /// Sorted by start.
    symbols: Vec<Symbol>,
    strings: Vec<u8>,
}

pub struct Elf<'a, R: ReadRef<'a>> {
    data: R,
    header: &'a FileHeader64<LE>,
    sections: &'a [elf::SectionHeader64<LE>],
}

impl<'a, R: ReadRef<'a>> Elf<'a, R> {
    pub fn parse(data: R) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(data).ok()?;
        let few = header.shnum(LE, data).ok()? <= MAX_SECTIONS
            && header.phnum(LE, data).ok()? <= MAX_SECTIONS;
        Some(Self { data, header, sections: few.then(|| header.section_headers(LE, data).ok())?? })
    }

    /// Empty if it has none.
    pub fn build_id(&self) -> &'a [u8] {
        let small = self.sections.iter().filter(|section| section.sh_size(LE) <= MAX_NOTES_SIZE);
        let mut notes = small
            .filter_map(|it| it.notes(LE, self.data).ok()?)
            .flat_map(|it| it.map_while(Result::ok));
        let id = notes.find(|note| {
            note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
        });
        id.map_or(&[], |note| note.desc())
    }

    /// The bytes that are loaded at a link-time address.
    pub fn loaded(&self, at: u64, size: u64) -> Option<&'a [u8]> {
        let mut segments = self.header.program_headers(LE, self.data).ok()?.iter();
        segments.find_map(|segment| {
            let offset = at.checked_sub(segment.p_vaddr(LE))?;
            let holds = segment.p_type(LE) == elf::PT_LOAD && offset < segment.p_filesz(LE);
            self.data
                .read_bytes_at(segment.p_offset(LE).checked_add(offset).filter(|_| holds)?, size)
                .ok()
        })
    }

    /// From the full symbol table, or from the dynamic one if the file is stripped.
    pub fn table(&self) -> Option<Table> {
        self.table_of(elf::SHT_SYMTAB).or_else(|| self.table_of(elf::SHT_DYNSYM))
    }

    fn table_of(&self, kind: elf::SectionType) -> Option<Table> {
        let section = self.sections.iter().find(|section| section.sh_type(LE) == kind)?;
        let strings = self.sections.get(section.sh_link(LE) as usize)?;
        if section.sh_size(LE).max(strings.sh_size(LE)) > MAX_SECTION_SIZE {
            return None;
        }
        let all: &[elf::Sym64<LE>] = section.data_as_array(LE, self.data).ok()?;
        let functions = all
            .iter()
            .filter(|symbol| symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(LE));
        let symbol = |symbol: &elf::Sym64<LE>| Symbol {
            start: symbol.st_value(LE),
            size: symbol.st_size(LE),
            name: symbol.st_name(LE),
            global: !symbol.is_local(),
        };
        let mut symbols: Vec<Symbol> = functions.map(symbol).collect();
        symbols.sort_by_key(|symbol| symbol.start);
        Some(Table { symbols, strings: strings.data(LE, self.data).ok()?.into() })
            .filter(|it| !it.symbols.is_empty())
    }
}

impl Table {
    /// Without its version. None unless it is printable, so that no name forges a line of output.
    fn name(&self, symbol: &Symbol) -> Option<&str> {
        let rest = self.strings.get(symbol.name as usize..)?;
        let size = rest.iter().take(MAX_NAME_SIZE).position(|byte| b"\0@".contains(byte))?;
        str::from_utf8(&rest[..size])
            .ok()
            .filter(|name| !name.is_empty() && !name.contains(char::is_control))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Symbol, &str)> {
        self.symbols.iter().filter_map(|symbol| Some((*symbol, self.name(symbol)?)))
    }

    /// The function that holds `at`, by the most public of its aliases.
    pub fn find(&self, at: u64) -> Option<(Symbol, &str)> {
        const MAX_ALIASES: usize = 64;
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.start <= at)];
        let start = before.last()?.start;
        let aliases =
            before.iter().rev().take(MAX_ALIASES).take_while(|symbol| symbol.start == start);
        let holding = aliases.filter(|symbol| at - start < symbol.size.max(1));
        let underscores = |name: &str| name.len() - name.trim_start_matches('_').len();
        let named = holding.filter_map(|symbol| Some((*symbol, self.name(symbol)?)));
        named.min_by_key(|&(symbol, name)| (!symbol.global, underscores(name), name.len(), name))
    }
}
