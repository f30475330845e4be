//! An ELF file that describes one copy to a debugger: symbols and unwind table, at their real
//! addresses. The code itself is read from the process or its core.

use crate::names::Names;
use anyhow::{Context, Result};
use dynopt_optimizer::Image;
use object::write::elf::{FileHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

/// Keeps the debugger from taking a piece of the copy for the function itself, and calling it.
const SUFFIX: &str = ".dynopt";
/// Tells these files from all others. It lies in the padding of `e_ident`.
const MARK: &[u8] = b"dynopt";
const MARK_OFFSET: usize = 9;

pub fn is_ours(file: &[u8]) -> bool {
    file.starts_with(&elf::ELFMAG)
        && file.get(MARK_OFFSET..).is_some_and(|rest| rest.starts_with(MARK))
}

pub fn describe(image: &Image, names: &Names) -> Result<Vec<u8>> {
    let name = |function| {
        names.symbol(function).map_or_else(|| names.location(function), |(name, _)| name.into())
    };
    let symbols: Vec<_> =
        image.symbols.iter().map(|symbol| (name(symbol.function) + SUFFIX, symbol)).collect();
    write(image, &symbols)
}

fn write(image: &Image, symbols: &[(String, &dynopt_optimizer::image::Symbol)]) -> Result<Vec<u8>> {
    // The header's second word is the distance from itself to `.eh_frame`.
    let distance =
        image.unwind.get(4..).and_then(<[u8]>::first_chunk).map(|&word| u32::from_le_bytes(word));
    let start = 4 + distance.context("the unwind table has no header")? as usize;
    let frames = image.unwind.get(start..).context("the unwind table has no frames")?;

    let mut file = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut file);
    writer.reserve_file_header();
    let (text, text_name) = (writer.reserve_section_index(), writer.add_section_name(b".text"));
    let (_, frames_name) = (writer.reserve_section_index(), writer.add_section_name(b".eh_frame"));
    let frames_offset = writer.reserve(frames.len() as u64, 8);
    writer.reserve_null_symbol_index();
    let strings: Vec<_> =
        symbols.iter().map(|(name, _)| writer.add_string(name.as_bytes())).collect();
    symbols.iter().for_each(|_| _ = writer.reserve_symbol_index(Some(text)));
    writer.reserve_symtab_section_index();
    writer.reserve_symtab();
    writer.reserve_strtab_section_index();
    writer.reserve_strtab()?;
    writer.reserve_shstrtab_section_index();
    writer.reserve_shstrtab()?;
    writer.reserve_section_headers();

    writer.write_file_header(&FileHeader {
        os_abi: elf::ELFOSABI_GNU,
        abi_version: 0,
        e_type: elf::ET_DYN,
        e_machine: elf::EM_X86_64,
        e_entry: 0,
        e_flags: elf::FileFlags(0),
    })?;
    writer.write_align(8);
    writer.write(frames);
    writer.write_null_symbol();
    for ((_, symbol), name) in symbols.iter().zip(strings) {
        writer.write_symbol(&Sym {
            st_name: writer.string_offset(Some(name)),
            section: Some(text.0),
            st_info: elf::SymbolInfo::new(elf::STB_LOCAL, elf::STT_FUNC),
            st_other: elf::STV_DEFAULT.into(),
            st_shndx: elf::SHN_UNDEF,
            st_value: symbol.start.0,
            st_size: symbol.size.into(),
        });
    }
    writer.write_strtab();
    writer.write_shstrtab();

    let frames_section = SectionHeader {
        sh_name: writer.section_name_offset(Some(frames_name)),
        sh_type: elf::SHT_PROGBITS,
        sh_flags: elf::SHF_ALLOC,
        sh_addr: (image.placement.unwind + start as u64).0,
        sh_offset: frames_offset,
        sh_size: frames.len() as u64,
        sh_link: 0,
        sh_info: 0,
        sh_addralign: 1,
        sh_entsize: 0,
    };
    writer.write_null_section_header();
    writer.write_section_header(&SectionHeader {
        sh_name: writer.section_name_offset(Some(text_name)),
        sh_type: elf::SHT_NOBITS,
        sh_flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
        sh_addr: image.placement.code.0,
        sh_size: image.text_size as u64,
        ..frames_section
    });
    writer.write_section_header(&frames_section);
    writer.write_symtab_section_header(1 + symbols.len() as u32);
    writer.write_strtab_section_header();
    writer.write_shstrtab_section_header();
    file[MARK_OFFSET..][..MARK.len()].copy_from_slice(MARK);
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::table::Elf;
    use dynopt_optimizer::{Addr, CopyAddr, image::Symbol};
    use proptest::prelude::*;

    fn file() -> Vec<u8> {
        let image =
            Image { unwind: [&[1, 0, 0, 0, 4, 0, 0, 0][..], &[0; 8]].concat(), ..Image::default() };
        let symbols =
            [("__alias", 0x10), ("first", 0x10), ("second@V1", 0x20), ("forged\nline", 0x30)];
        let symbols = symbols
            .map(|(name, at)| (name, Symbol { start: CopyAddr(at), size: 8, function: Addr(0) }));
        write(
            &image,
            &Vec::from_iter(symbols.iter().map(|(name, symbol)| (name.to_string(), symbol))),
        )
        .unwrap()
    }

    #[test]
    fn symbols_read_back() {
        let file = file();
        let table = Elf::parse(&file[..]).unwrap().table().unwrap();
        let found =
            [0x0f, 0x10, 0x17, 0x18, 0x20, 0x30].map(|at| table.find(at).map(|(_, name)| name));
        assert_eq!(found, [None, Some("first"), Some("first"), None, Some("second"), None]);
        assert!(is_ours(&file) && !is_ours(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_damaged_file_gives_printable_names_or_none(damage: Vec<(prop::sample::Index, u8)>, at in 0..0x40u64) {
            let mut file = file();
            damage.iter().take(6).for_each(|(index, byte)| *index.get_mut(&mut file) = *byte);
            if let Some(elf) = Elf::parse(&file[..]) {
                _ = (elf.build_id(), elf.loaded(at, 64));
                let table = elf.table().unwrap_or_default();
                prop_assert!(table.iter().chain(table.find(at)).all(|(_, name)| !name.contains(char::is_control)));
            }
        }
    }
}
