//! The stored form. The order and types of these fields *are* the format: a change needs a new
//! [`VERSION`], and a reader for the old one.

use crate::text::Text;
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, io::Read, ops::Range};

pub const VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"DYNOPROF";
pub const HEADER_SIZE: usize = 20;

const MAX_BODY_SIZE: usize = 64 << 20;
const MAX_PARTS: usize = 4096;
/// Blocks may overlap, so a small file could otherwise describe endless work.
const MAX_BLOCK_BYTES: u64 = 64 << 20;
/// No link-time address is higher, so no sum of them overflows.
pub const MAX_ADDRESS: u64 = 1 << 40;

/// What tells one build of a module from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Key {
    BuildId(Vec<u8>),
    Code { size: u64, crc32: u32 },
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuildId(id) => {
                f.write_str("build id ").and(id.iter().try_for_each(|byte| write!(f, "{byte:02x}")))
            }
            Self::Code { size, crc32 } => write!(f, "code hash {crc32:08x}/{size}"),
        }
    }
}

/// A link-time address in one of the parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    pub part: usize,
    pub at: u64,
}

/// What ran in one module, in link-time addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub path: String,
    pub key: Key,
    /// Counts by start and size.
    pub blocks: BTreeMap<(u64, u32), u64>,
    /// Counts by branch and target.
    pub edges: BTreeMap<(u64, Location), u64>,
    /// The start and end of each function whose bytes are kept.
    pub functions: BTreeSet<(u64, u64)>,
    pub(crate) text: Text,
    /// Read-only pointers that the code branches through, such as bound GOT slots.
    pub(crate) slots: BTreeMap<u64, Location>,
    pub(crate) setting: Setting,
}

/// How the module was loaded. Only a replay uses this: a live process speaks for itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    /// Modules of one zone lay within reach of each other.
    pub zone: u16,
    pub extent: Range<u64>,
    pub code: Vec<Range<u64>>,
    pub constants: Vec<Range<u64>>,
    pub pinned: Vec<Range<u64>>,
    pub caller_sensitive_slots: Vec<u64>,
    pub unloadable: bool,
    pub left_alone: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Body {
    /// Whether the executable runs at its link-time addresses.
    pub fixed: bool,
    pub generates_code: bool,
    pub parts: Vec<Part>,
}

impl Part {
    /// The file name, without its directory.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Where the instructions of the blocks start, if every block is whole instructions.
    pub(crate) fn instruction_starts(&self) -> Result<FxHashSet<u64>> {
        let mut starts = FxHashSet::default();
        for &(start, size) in self.blocks.keys() {
            let block = self.text.block(start, size);
            let block = block
                .with_context(|| format!("the block at {start:#x} is not whole instructions"))?;
            starts.extend(block.iter().map(|instruction| instruction.ip()));
        }
        Ok(starts)
    }

    fn check(&self) -> Result<FxHashSet<u64>> {
        let Setting { extent, code, constants, pinned, caller_sensitive_slots, .. } = &self.setting;
        let inside =
            |start: u64, end: u64| extent.start <= start && start <= end && end <= extent.end;
        ensure!(extent.start < extent.end && extent.end <= MAX_ADDRESS, "its extent is impossible");
        let fits = [code, constants, pinned]
            .into_iter()
            .flatten()
            .all(|range| inside(range.start, range.end))
            && self.functions.iter().all(|&(start, end)| inside(start, end))
            && self
                .blocks
                .keys()
                .all(|&(start, size)| inside(start, start.saturating_add(size.into())))
            && self.slots.keys().chain(caller_sensitive_slots).all(|slot| extent.contains(slot));
        ensure!(fits, "an address lies outside it");
        self.instruction_starts()
    }
}

impl Body {
    /// The executable comes first, keys differ, addresses lie in their modules, blocks are whole
    /// instructions, and edges join instructions of blocks.
    pub fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_PARTS).contains(&self.parts.len()),
            "it must have 1 to {MAX_PARTS} modules"
        );
        let sizes =
            self.parts.iter().flat_map(|part| part.blocks.keys()).map(|&(_, size)| u64::from(size));
        ensure!(
            sizes.sum::<u64>() <= MAX_BLOCK_BYTES,
            "its blocks pass the limit of {} MiB",
            MAX_BLOCK_BYTES >> 20
        );
        let checked = self
            .parts
            .iter()
            .map(|part| part.check().with_context(|| format!("in {:?}", part.name())));
        let starts = checked.collect::<Result<Vec<_>>>()?;
        let ran =
            |part: usize, at: u64| starts.get(part).is_some_and(|starts| starts.contains(&at));
        for (index, part) in self.parts.iter().enumerate() {
            let name = part.name();
            ensure!(
                self.parts[..index].iter().all(|other| other.key != part.key),
                "{name:?} is there twice"
            );
            let joined =
                part.edges.keys().all(|&(from, to)| ran(index, from) && ran(to.part, to.at));
            ensure!(joined, "an edge in {name:?} does not join two instructions that ran");
            let known = |to: &Location| {
                self.parts.get(to.part).is_some_and(|it| it.setting.extent.contains(&to.at))
            };
            ensure!(part.slots.values().all(known), "a pointer in {name:?} leads nowhere");
        }
        Ok(())
    }
}

pub fn encode(body: &Body) -> Result<Vec<u8>> {
    body.check()?;
    let body = postcard::to_stdvec(body)?;
    ensure!(body.len() <= MAX_BODY_SIZE, "it would pass the limit of {} MiB", MAX_BODY_SIZE >> 20);
    Ok(seal(&body))
}

/// Puts the header before `body`.
pub fn seal(body: &[u8]) -> Vec<u8> {
    let words = [VERSION, body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes);
    [MAGIC, words.as_flattened(), body].concat()
}

fn read_up_to(file: &mut impl Read, size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(size as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Whether `file` is empty or starts like a profile.
pub fn may_replace(mut file: impl Read) -> Result<bool> {
    Ok(MAGIC.starts_with(&read_up_to(&mut file, MAGIC.len())?))
}

pub fn read(mut file: impl Read) -> Result<Body> {
    let header = read_up_to(&mut file, HEADER_SIZE)?;
    ensure!(!header.is_empty(), "the file is empty");
    ensure!(may_replace(&header[..])?, "not a dynopt profile");
    let &[_, _, version, size, checksum] = header.as_chunks::<4>().0 else {
        bail!("truncated inside its header")
    };
    let [version, size, checksum] = [version, size, checksum].map(u32::from_le_bytes);
    ensure!(
        version == VERSION,
        "it has format version {version}, and this dynopt reads version {VERSION}"
    );
    let size = size as usize;
    ensure!(
        size <= MAX_BODY_SIZE,
        "its {size} bytes pass the limit of {} MiB",
        MAX_BODY_SIZE >> 20
    );

    let bytes = read_up_to(&mut file, size + 1)?;
    ensure!(
        bytes.len() >= size,
        "truncated: {} of {} bytes",
        HEADER_SIZE + bytes.len(),
        HEADER_SIZE + size
    );
    ensure!(
        bytes.len() == size,
        "damaged: data follows its end (`dynopt profile merge` joins profiles)"
    );
    ensure!(crc32fast::hash(&bytes) == checksum, "damaged: the checksum is wrong");
    let (body, rest): (Body, _) = postcard::take_from_bytes(&bytes).context("damaged")?;
    ensure!(rest.is_empty(), "damaged: it is shorter than its header says");
    body.check().context("damaged")?;
    Ok(body)
}
