//! Where a trace goes. A file appears whole or not at all, and replaces nothing but another trace.

use anyhow::{Result, bail, ensure};
use dynopt_profile::files::{Access, Draft, Place};
use dynopt_trace::{Compression, End, Image, MAGIC, Writer};
use nix::fcntl::{FcntlArg, fcntl};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

const PIPE_SIZE: i32 = 1 << 20;

pub struct Output {
    pub writer: Writer<File>,
    /// The file that is being written, and where it goes in the end.
    draft: Option<(Draft, Place)>,
}

impl Output {
    /// Waits for a FIFO's reader, as a shell does.
    pub fn create(path: &Path) -> Result<Self> {
        let kind = fs::metadata(path).map(|found| found.file_type());
        if kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device()) {
            let pipe = File::options().write(true).open(path)?;
            let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE));
            return Ok(Self { writer: Writer::new(pipe, Compression::None)?, draft: None });
        }
        let place = Place::resolve(path)?;
        check_replaceable(&place)?;
        let draft = place.draft(Access::Only(nix::unistd::geteuid().as_raw()))?;
        let writer = Writer::new(draft.file.try_clone()?, Compression::Packed)?;
        Ok(Self { writer, draft: Some((draft, place)) })
    }

    pub fn finish(self, end: End, image: Option<&Image>) -> Result<()> {
        self.writer.finish(end, image)?;
        let Some((draft, place)) = self.draft else { return Ok(()) };
        // The traced program may have written there meanwhile.
        if let Err(error) = check_replaceable(&place) {
            bail!("{error}; the trace is beside it, in {}", draft.keep().display());
        }
        draft.move_to(&place)
    }
}

fn check_replaceable(place: &Place) -> Result<()> {
    let Some(file) = place.existing()? else { return Ok(()) };
    let mut start = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    ensure!(start.is_empty() || start == MAGIC, "that would overwrite a file that is not a trace");
    Ok(())
}
