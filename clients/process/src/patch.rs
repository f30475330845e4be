//! Compares and writes five-byte jumps, with one read and one write for each page.

use crate::error::{Error, Result};
use crate::{PAGE, Target, USER_END};
use dynopt_optimizer::image::{Drain, JUMP_SIZE, Redirect, jump_bytes};

pub(crate) type Bytes = [u8; JUMP_SIZE];

/// Bytes to replace. They lie within one page, so that a kill cannot tear the write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Edit {
    pub at: u64,
    pub old: Bytes,
    pub new: Bytes,
}

impl Edit {
    fn jump(at: u64, to: u64, old: Bytes) -> Option<Self> {
        let fits = at < USER_END && at % PAGE + JUMP_SIZE as u64 <= PAGE;
        Some(Self { at, old, new: jump_bytes(at, to).filter(|_| fits)? })
    }

    pub fn redirect(redirect: &Redirect) -> Option<Self> {
        Self::jump(redirect.at.0, redirect.to.0, redirect.replaced)
    }

    pub fn drain(drain: &Drain) -> Option<Self> {
        Self::jump(drain.at.0, drain.to.0, drain.replaced)
    }

    pub fn reversed(self) -> Self {
        Self { at: self.at, old: self.new, new: self.old }
    }
}

/// Edits in order of address. Those at one address keep the order that they were given in.
pub(crate) struct Batch(Vec<Edit>);

impl FromIterator<Edit> for Batch {
    fn from_iter<I: IntoIterator<Item = Edit>>(edits: I) -> Self {
        let mut edits: Vec<Edit> = edits.into_iter().collect();
        edits.sort_by_key(|edit| edit.at);
        Self(edits)
    }
}

impl Batch {
    fn pages(&self) -> impl Iterator<Item = &[Edit]> {
        self.0.chunk_by(|a, b| a.at / PAGE == b.at / PAGE)
    }

    /// Makes the pages private now, by writing back a byte of each, so that a pause need not copy
    /// them. Only pages that `stay` mapped can be written while the process runs.
    pub fn unshare(&self, target: &Target, stay: impl Fn(u64) -> bool) -> Result<()> {
        let mut pages = self.pages().map(|edits| edits[0].at).filter(|&at| stay(at));
        pages.try_for_each(|at| target.write(at, &target.bytes(at, 1)?))
    }

    /// Makes each edit that is `allowed` and whose old bytes are there, and counts them. The
    /// process must be stopped.
    pub fn apply(&self, target: &Target, allowed: impl Fn(&Edit) -> bool) -> Result<usize> {
        let mut made = 0;
        for edits in self.pages() {
            let start = edits[0].at;
            let size = (edits[edits.len() - 1].at - start) as usize + JUMP_SIZE;
            let mut bytes = match target.bytes(start, size) {
                // Its library has been unloaded.
                Err(Error::Memory(_)) => continue,
                bytes => bytes?,
            };
            let before = made;
            for edit in edits {
                let place = &mut bytes[(edit.at - start) as usize..][..JUMP_SIZE];
                if *place == edit.old && allowed(edit) {
                    place.copy_from_slice(&edit.new);
                    made += 1;
                }
            }
            if made > before {
                target.write(start, &bytes)?;
            }
        }
        Ok(made)
    }
}
