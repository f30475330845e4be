//! The few dynamic symbols that matter here: who defines them, and which slots are bound to them.

use crate::elf::{Elf, Source};
use crate::{printable, span};
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// Why a symbol matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A function that looks at its return address.
    CallerSensitive,
    /// How unwinders find tables. `dl_iterate_phdr` is caller-sensitive as well.
    Lookup,
    LinkMap,
    /// Exported by a runtime that walks its own stacks or inspects its own code.
    Runtime(&'static str),
    /// Exported by a runtime that minds only its own code and treats other modules as C does.
    /// In a library it is left alone; a program that is such a runtime is declined.
    Guest(&'static str),
    /// Exported by a module that hashes its own code.
    SelfCheck,
}

/// The functions whose answer depends on the module that calls them.
pub(crate) const ASK_THE_LOADER: &str = "dlopen dlmopen dlsym dlvsym";

/// Names are separated by spaces.
const KNOWN: &[(Kind, &str)] = &[
    (Kind::Lookup, "_dl_find_object dl_iterate_phdr"),
    (Kind::LinkMap, "_r_debug"),
    (Kind::CallerSensitive, ASK_THE_LOADER),
    (Kind::CallerSensitive, "__libc_dlopen_mode _dl_sym _dl_vsym"),
    (Kind::CallerSensitive, "setjmp _setjmp sigsetjmp __sigsetjmp vfork __vfork"),
    (Kind::CallerSensitive, "getcontext swapcontext _ITM_beginTransaction"),
    (Kind::CallerSensitive, "mcount _mcount __fentry__ _dl_mcount_wrapper"),
    (Kind::CallerSensitive, "_dl_mcount_wrapper_check __cyg_profile_func_enter"),
    (Kind::CallerSensitive, "__cyg_profile_func_exit __sanitizer_cov_trace_pc"),
    (Kind::Runtime("the Go runtime"), "_cgo_topofstack _cgo_panic crosscall2"),
    (Kind::Runtime("a Java virtual machine"), "JNI_CreateJavaVM graal_create_isolate"),
    (Kind::Runtime("the V8 JavaScript engine"), "_ZN2v87Isolate10GetCurrentEv"),
    (Kind::Runtime("the SpiderMonkey JavaScript engine"), "_Z13JS_NewContextjP9JSRuntime"),
    (Kind::Runtime("the JavaScriptCore engine"), "JSGlobalContextCreate"),
    (Kind::Runtime("the .NET runtime"), "coreclr_initialize DotNetRuntimeInfo"),
    (Kind::Runtime("the .NET runtime"), "DotNetRuntimeDebugHeader"),
    (Kind::Runtime("the Mono runtime"), "mono_jit_init"),
    (Kind::Runtime("the OCaml runtime"), "caml_start_program caml_call_gc"),
    (Kind::Runtime("the Haskell runtime"), "stg_returnToStackTop"),
    (Kind::Guest("LuaJIT"), "luaJIT_setmode"),
    (Kind::Runtime("the PyPy runtime"), "pypy_main_startup"),
    (Kind::Runtime("the Julia runtime"), "jl_gc_collect ijl_gc_collect"),
    (Kind::Runtime("the Erlang runtime"), "enif_alloc_env"),
    (Kind::Runtime("the Dart runtime"), "Dart_Initialize"),
    (Kind::Runtime("the SBCL runtime"), "call_into_lisp"),
    (Kind::Runtime("a sanitizer"), "__asan_init __tsan_init __msan_init __hwasan_init __lsan_init"),
    (Kind::SelfCheck, "FIPS_text_start FIPS_incore_fingerprint BORINGSSL_integrity_test"),
    (Kind::SelfCheck, "BORINGSSL_bcm_text_start wolfCrypt_GetCoreHash_fips"),
];

static BY_NAME: LazyLock<FxHashMap<&[u8], (&str, Kind)>> = LazyLock::new(|| {
    let names = KNOWN.iter().flat_map(|&(kind, names)| names.split(' ').map(move |n| (n, kind)));
    names.map(|(name, kind)| (name.as_bytes(), (name, kind))).collect()
});

/// Longer than any name in [`KNOWN`], and than any library's name.
const MAX_KNOWN: usize = 40;
const MAX_NAME: usize = 4096;
const MAX_NEEDED: usize = 1024;
const MAX_USES: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    pub address: u64,
    /// Where the loader reads the symbol's value.
    pub value_at: u64,
}

/// A pointer that the loader fills in, now or at its first use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub name: &'static str,
    pub kind: Kind,
    pub at: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Symbols {
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub definitions: Vec<Definition>,
    pub slots: Vec<Slot>,
}

fn string_at(strings: &[u8], offset: u64, limit: usize) -> Option<&[u8]> {
    let rest = strings.get(usize::try_from(offset).ok()?..)?;
    Some(&rest[..rest.iter().take(limit).position(|&byte| byte == 0)?])
}

impl Symbols {
    /// `None` if the object has a dynamic section whose tables cannot be read.
    pub fn parse(object: &Elf, source: &dyn Source) -> Option<Self> {
        let Some(table) = object.address(elf::DT_SYMTAB) else { return Some(Self::default()) };
        let strings = span(object.address(elf::DT_STRTAB)?, object.tag(elf::DT_STRSZ)?);
        let strings = object.read(source, strings)?;
        let relocations = relocations(object, source)?;
        let used = relocations.iter().map(|entry| u64::from(entry.r_sym(LE, false)) + 1).max();
        let count = hashed_symbols(object, source)?.max(used.unwrap_or(0));
        let entry_size = size_of::<Sym64<LE>>() as u64;
        let symbols: Vec<Sym64<LE>> = object.read_table(source, span(table, count * entry_size))?;

        let library = |offset| string_at(&strings, offset, MAX_NAME).map(printable);
        let mut this = Self {
            soname: object.tag(elf::DT_SONAME).and_then(library),
            needed: object.tags(elf::DT_NEEDED).take(MAX_NEEDED).filter_map(library).collect(),
            ..Self::default()
        };
        let mut known = FxHashMap::default();
        for (index, symbol) in (0u32..).zip(&symbols) {
            let name = string_at(&strings, symbol.st_name.get(LE).into(), MAX_KNOWN);
            let Some(&(name, kind)) = name.and_then(|name| BY_NAME.get(name)) else { continue };
            known.insert(index, (name, kind));
            if symbol.st_shndx.get(LE) != elf::SHN_UNDEF {
                let address = object.bias.wrapping_add(symbol.st_value.get(LE));
                let value_at = table + u64::from(index) * entry_size + 8;
                this.definitions.push(Definition { name, kind, address, value_at });
            }
        }
        for entry in relocations {
            let Some(&(name, kind)) = known.get(&entry.r_sym(LE, false)) else { continue };
            let at = object.bias.wrapping_add(entry.r_offset.get(LE));
            let pointers = [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT, elf::R_X86_64_64];
            if pointers.contains(&entry.r_type(LE, false)) && object.extent.contains(&at) {
                this.slots.push(Slot { name, kind, at });
            }
        }
        (this.definitions.len() + this.slots.len() <= MAX_USES).then_some(this)
    }

    pub fn defined(&self, kind: Kind) -> impl Iterator<Item = &Definition> {
        self.definitions.iter().filter(move |definition| definition.kind == kind)
    }
}

/// Those that may name a symbol: the relative ones, which are most, come first and are skipped.
fn relocations(object: &Elf, source: &dyn Source) -> Option<Vec<Rela64<LE>>> {
    let relative = object.tag(elf::DT_RELACOUNT).unwrap_or(0).checked_mul(24)?;
    let mut all = Vec::new();
    for (start, size, skip) in
        [(elf::DT_RELA, elf::DT_RELASZ, relative), (elf::DT_JMPREL, elf::DT_PLTRELSZ, 0)]
    {
        let (Some(start), Some(size)) = (object.address(start), object.tag(size)) else { continue };
        if skip < size {
            let table = span(start.checked_add(skip)?, size - skip);
            all.append(&mut object.read_table(source, table)?);
        }
    }
    Some(all)
}

/// The number of symbols up to the last that can be looked up. Only the hash tables tell.
fn hashed_symbols(object: &Elf, source: &dyn Source) -> Option<u64> {
    let Some(table) = object.address(elf::DT_GNU_HASH) else {
        return Some(object.read_u32s(source, object.address(elf::DT_HASH)?, 2)?[1].into());
    };
    let header = object.read_u32s(source, table, 3)?;
    let [bucket_count, first, bloom_words] = [0, 1, 2].map(|field| u64::from(header[field]));
    let buckets = table + 16 + 8 * bloom_words;
    let last = object.read_u32s(source, buckets, bucket_count)?.into_iter().max().unwrap_or(0);
    let Some(skipped) = u64::from(last).checked_sub(first).filter(|_| last != 0) else {
        return Some(first);
    };
    // The last chain ends at the first odd hash.
    let chain = buckets + 4 * (bucket_count + skipped);
    let room = (object.segment_at(chain)?.span.end - chain) / 4;
    let hashes = object.read_u32s(source, chain, room.min(1 << 14))?;
    Some(u64::from(last) + hashes.iter().position(|hash| hash & 1 == 1)? as u64 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;
    use proptest::prelude::*;

    struct Snapshot(u64, Vec<u8>);

    impl Source for Snapshot {
        fn bytes(&self, at: u64, size: usize) -> Option<Vec<u8>> {
            Some(self.1.get(at.checked_sub(self.0)? as usize..)?.get(..size)?.to_vec())
        }
    }

    /// The vDSO is a whole object in two pages, so random damage often hits a table.
    static VDSO: LazyLock<Snapshot> = LazyLock::new(|| {
        let this = Target::open(std::process::id() as i32).unwrap();
        let vdso = this.maps().unwrap().into_iter().find(|map| map.path == "[vdso]").unwrap().span;
        Snapshot(vdso.start, this.bytes(vdso.start, (vdso.end - vdso.start) as usize).unwrap())
    });

    #[test]
    fn an_intact_object_parses() {
        let object = Elf::parse(&*VDSO, VDSO.0).unwrap();
        assert_eq!(Symbols::parse(&object, &*VDSO).unwrap().soname.unwrap(), "linux-vdso.so.1");
        assert!(!object.functions(&*VDSO).unwrap().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 20_000,
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_object_yields_only_addresses_inside_it(
            damage in prop::collection::vec(
                (0..700usize, prop_oneof![any::<u32>(), 0..64u32, 0..8192u32, Just(u32::MAX)]),
                1..12,
            ),
        ) {
            let mut memory = Snapshot(VDSO.0, VDSO.1.clone());
            for (index, word) in damage {
                memory.1[4 * index..][..4].copy_from_slice(&word.to_le_bytes());
            }
            let Some(object) = Elf::parse(&memory, memory.0) else { return Ok(()) };
            let functions = object.functions(&memory).unwrap_or_default().into_iter();
            let code = functions.map(|(code, _)| code).chain(object.critical_sections(&memory));
            let slots = Symbols::parse(&object, &memory).unwrap_or_default().slots;
            for at in code.map(|code| code.start).chain(slots.iter().map(|slot| slot.at)) {
                prop_assert!(object.extent.contains(&at));
            }
        }
    }
}
