//! One loaded ELF object, parsed from untrusted memory.
//!
//! Section headers are not loaded, so everything is found from the program headers. Each address is
//! checked to lie in a segment, and each table's size is bounded, before anything is read.

use crate::{MIB, PAGE, Span, USER_END, covers, span, words};
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::elf::{self, DynamicTag, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, NoteIterator};
use object::{LittleEndian as LE, pod};

/// No table of a real program is larger.
const MAX_TABLE: u64 = 256 * MIB;
const MAX_SEGMENTS: usize = 64;
/// Headers and, in practice, the build id lie within this many bytes.
pub(crate) const HEADER_SIZE: usize = PAGE as usize;

/// The bytes of an object, by run-time address.
pub(crate) trait Source {
    fn bytes(&self, at: u64, size: usize) -> Option<Vec<u8>>;
}

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// Without `.bss`.
    pub span: Span,
    pub offset: u64,
    pub writable: bool,
    pub executable: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Elf {
    /// The first bytes, which tell this object from another at the same address.
    pub header: Vec<u8>,
    pub bias: u64,
    pub extent: Span,
    pub segments: Vec<Segment>,
    pub relro: Span,
    pub dynamic: Span,
    pub is_vdso: bool,
    pub has_go_note: bool,
    pub build_id: Vec<u8>,
    unwind_header: Span,
    tags: Vec<(DynamicTag, u64)>,
}

impl Elf {
    /// Parses the object whose first byte is mapped at `base`.
    pub fn parse(memory: &dyn Source, base: u64) -> Option<Self> {
        let mut this = Self { header: memory.bytes(base, HEADER_SIZE)?, ..Self::default() };
        let file = FileHeader64::<LE>::parse(&*this.header).ok()?;
        let headers: Vec<ProgramHeader64<LE>> =
            file.program_headers(LE, &*this.header).ok()?.into();
        if file.e_machine(LE) != elf::EM_X86_64 || headers.len() > MAX_SEGMENTS {
            return None;
        }
        let first = headers.iter().find(|header| header.p_type.get(LE) == elf::PT_LOAD)?;
        this.bias = base.wrapping_sub(first.p_vaddr.get(LE).wrapping_sub(first.p_offset.get(LE)));
        this.extent = base..base;
        let mut notes = Vec::new();
        for header in &headers {
            let start = this.bias.wrapping_add(header.p_vaddr.get(LE));
            let whole = span(start, header.p_memsz.get(LE));
            match header.p_type.get(LE) {
                elf::PT_LOAD => {
                    let span = span(start, header.p_filesz.get(LE));
                    if !covers(&(this.extent.end..USER_END), &whole) || !covers(&whole, &span) {
                        return None;
                    }
                    this.extent.end = whole.end;
                    let flags = header.p_flags.get(LE);
                    let (writable, executable) =
                        (flags.contains(elf::PF_W), flags.contains(elf::PF_X));
                    let offset = header.p_offset.get(LE);
                    this.segments.push(Segment { span, offset, writable, executable });
                }
                elf::PT_DYNAMIC => this.dynamic = whole,
                elf::PT_GNU_RELRO => this.relro = whole,
                elf::PT_GNU_EH_FRAME => this.unwind_header = whole,
                elf::PT_NOTE => notes.push((whole, header.p_align.get(LE))),
                _ => {}
            }
        }
        for (at, align) in notes {
            this.read_notes(memory, at, align);
        }
        let dynamic = this.dynamic.start..this.dynamic.end.min(span(this.dynamic.start, MIB).end);
        let dynamic: Vec<u64> = words(&this.read(memory, dynamic).unwrap_or_default()).collect();
        let tags =
            dynamic.as_chunks().0.iter().map(|&[tag, value]| (DynamicTag(tag as i64), value));
        this.tags = tags.take_while(|&(tag, _)| tag != elf::DT_NULL).collect();
        Some(this)
    }

    fn read_notes(&mut self, memory: &dyn Source, at: Span, align: u64) -> Option<()> {
        let bytes = self.read(memory, at.start..at.end.min(span(at.start, 16 * PAGE).end))?;
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, &bytes).ok()?;
        loop {
            let note = notes.next().ok()??;
            match (note.name(), note.n_type(LE)) {
                (b"GNU", elf::NT_GNU_BUILD_ID) => self.build_id = note.desc().into(),
                (b"Go", _) => self.has_go_note = true,
                _ => {}
            }
        }
    }

    pub fn segment_at(&self, at: u64) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.span.contains(&at))
    }

    pub fn is_code(&self, at: u64) -> bool {
        self.segment_at(at).is_some_and(|segment| segment.executable)
    }

    pub fn read(&self, source: &dyn Source, at: Span) -> Option<Vec<u8>> {
        let fits = covers(&self.segment_at(at.start)?.span, &at) && at.end - at.start <= MAX_TABLE;
        fits.then(|| source.bytes(at.start, (at.end - at.start) as usize))?
    }

    pub fn read_u32s(&self, source: &dyn Source, at: u64, count: u64) -> Option<Vec<u32>> {
        let bytes = self.read(source, span(at, count.checked_mul(4)?))?;
        Some(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    pub fn read_table<T: pod::Pod>(&self, source: &dyn Source, at: Span) -> Option<Vec<T>> {
        Some(pod::slice_from_all_bytes(&self.read(source, at)?).ok()?.to_vec())
    }

    pub fn tags(&self, wanted: DynamicTag) -> impl Iterator<Item = u64> {
        self.tags.iter().filter(move |(tag, _)| *tag == wanted).map(|&(_, value)| value)
    }

    pub fn tag(&self, wanted: DynamicTag) -> Option<u64> {
        self.tags(wanted).next()
    }

    pub fn has_flag(&self, tag: DynamicTag, flag: u64) -> bool {
        self.tag(tag).is_some_and(|flags| flags & flag != 0)
    }

    /// The run-time address in a tag. Some loaders relocate these in place, and some do not.
    pub fn address(&self, tag: DynamicTag) -> Option<u64> {
        let value = self.tag(tag)?;
        Some(if self.extent.contains(&value) { value } else { value.wrapping_add(self.bias) })
    }

    /// The code that each unwind entry describes, sorted, and whether it is a signal trampoline.
    pub fn functions(&self, source: &dyn Source) -> Option<Vec<(Span, bool)>> {
        let header = self.read(source, self.unwind_header.clone())?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(self.unwind_header.start);
        let header = EhFrameHdr::new(&header, LittleEndian).parse(&bases, 8).ok()?;
        let start = header.eh_frame_ptr().direct().ok()?;
        // The section's size is recorded nowhere, but its last entry is in the search table.
        let (table, mut last) = (header.table()?, start);
        let mut rows = table.iter(&bases);
        while let Some((_, entry)) = rows.next().ok()? {
            last = last.max(entry.direct().ok()?);
        }
        let end = span(last, 4 + u64::from(*self.read_u32s(source, last, 1)?.first()?)).end;
        let bytes = self.read(source, start..end)?;
        let (section, bases) = (EhFrame::new(&bytes, LittleEndian), bases.set_eh_frame(start));
        let mut common = rustc_hash::FxHashMap::default();
        let mut functions = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(entry) = entry else { continue };
            let entry = entry.parse(|section, bases, offset| {
                common
                    .entry(offset.0)
                    .or_insert_with(|| section.cie_from_offset(bases, offset))
                    .clone()
            });
            let Ok(entry) = entry else { continue };
            let code = span(entry.initial_address(), entry.len());
            if self.is_code(code.start) && !code.is_empty() && covers(&self.extent, &code) {
                functions.push((code, entry.is_signal_trampoline()));
            }
        }
        functions.sort_by_key(|(code, _)| code.start);
        Some(functions)
    }

    /// The `rseq` critical sections, known by their descriptors in the object's data.
    pub fn critical_sections(&self, source: &dyn Source) -> Vec<Span> {
        let mut sections = Vec::new();
        for segment in self.segments.iter().filter(|segment| segment.writable) {
            let data = self.read(source, segment.span.start.next_multiple_of(32)..segment.span.end);
            for descriptor in data.unwrap_or_default().as_chunks::<8>().0.as_chunks::<4>().0 {
                let [version_and_flags, start, size, abort] = descriptor.map(u64::from_le_bytes);
                if version_and_flags & !(7 << 32) == 0
                    && (1..=16 * PAGE).contains(&size)
                    && self.is_code(start)
                    && self.is_code(abort)
                    && !span(start, size).contains(&abort)
                {
                    sections.push(span(start, size));
                }
            }
        }
        sections
    }
}
