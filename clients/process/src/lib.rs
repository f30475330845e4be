//! Reads, stops, patches and restores a live process.
//!
//! Two invariants hold throughout. The controller may be killed at any instant, so every prefix of
//! its actions leaves a correct program. And the target is untrusted: whatever is read from it is
//! bounded and checked, and leads to no write but into the target itself.
//!
//! Whoever changes a target holds [`Target::lock`]; reading needs no lock.

mod arena;
mod callers;
mod check;
mod counting;
mod debugger;
mod elf;
mod error;
mod images;
mod inject;
mod ledger;
mod loader;
mod maps;
mod modules;
mod pages;
mod patch;
mod pause;
mod redirect;
mod seccomp;
mod symbols;
mod target;
mod trace;
mod unwinder;
mod workers;

pub use arena::zones_offline;
pub use counting::CountingArea;
pub use debugger::Surroundings;
pub use error::{Declined, Error, Result};
pub use images::{ImageId, StoredImage};
pub use ledger::State;
pub use modules::Modules;
pub use pause::{Pause, Stopped, Thread};
pub use target::{Lock, Target};
pub use workers::{PidFd, Pool};

const PAGE: u64 = 4096;
const MIB: u64 = 1 << 20;
const HUGE_PAGE: u64 = 2 * MIB;
/// Programs get no address above this unless they ask for one.
const USER_END: u64 = (1 << 47) - PAGE;

type Span = std::ops::Range<u64>;

fn covers(outer: &Span, inner: &Span) -> bool {
    outer.start <= inner.start && inner.start <= inner.end && inner.end <= outer.end
}

fn overlap(a: &Span, b: &Span) -> Option<Span> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

fn span(start: u64, size: u64) -> Span {
    start..start.saturating_add(size)
}

/// The little-endian 64-bit words in `bytes`.
fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

fn word_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A name that the target chose, made safe for a terminal or a log.
fn printable(name: &[u8]) -> String {
    String::from_utf8_lossy(name).replace(char::is_control, "?")
}
