//! The passes. Each keeps the invariant of [`crate::trace`], so any of them can be left out.

mod bind;
pub(crate) mod guard;
mod import;
mod inline;
mod thread;

use crate::trace::Traces;

/// Rewrites the traces and says how many times it fired.
pub(crate) type Pass = fn(&mut Traces) -> usize;

/// In the order in which they run.
pub(crate) const PASSES: &[(&str, Pass)] = &[
    ("bind", bind::run),
    ("import", import::run),
    ("guard", guard::run),
    ("thread", thread::run),
    ("inline", inline::run),
];

/// The names that users give to switch passes off.
pub fn names() -> impl Iterator<Item = &'static str> {
    PASSES.iter().map(|&(name, _)| name)
}
