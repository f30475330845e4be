//! Reading and replacing files in directories that other users may be able to write.
//!
//! A path is resolved once, one component at a time, to an open directory. Everything after that
//! names a single entry of that directory and follows no link, so nothing can be swapped in between.

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{FileStat, Mode, fstat};
use nix::unistd::{AccessFlags, UnlinkatFlags, faccessat, geteuid, unlinkat};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

const MAX_LINKS: usize = 40;

/// Who may read a new file.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    /// Whoever the umask allows.
    Default,
    /// Only this user, who owns it.
    Only(u32),
}

/// One name in one open directory.
pub struct Place {
    directory: OwnedFd,
    name: OsString,
}

/// A handle that does not open the file itself, and so cannot block on a FIFO or wake a device.
fn handle(directory: impl AsFd, name: &OsStr, flags: OFlag) -> io::Result<OwnedFd> {
    Ok(openat(directory, name, flags | OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)
}

fn is(stat: &FileStat, kind: u32) -> bool {
    stat.st_mode & nix::libc::S_IFMT == kind
}

/// Opens an `O_PATH` handle for reading, if it is that of a regular file.
pub fn reopen_regular(handle: &OwnedFd) -> Result<File> {
    ensure!(is(&fstat(handle)?, nix::libc::S_IFREG), "not a regular file");
    Ok(File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?)
}

pub fn open_regular(path: &Path) -> Result<File> {
    reopen_regular(&handle(AT_FDCWD, path.as_os_str(), OFlag::empty())?)
}

/// Whether only root or this user can have put `link` in `directory`.
fn trusted(link: &FileStat, directory: &FileStat) -> bool {
    let ours = |stat: &FileStat| stat.st_uid == 0 || stat.st_uid == geteuid().as_raw();
    let mode = Mode::from_bits_truncate(directory.st_mode);
    let shared = mode.contains(Mode::S_IWOTH)
        || (mode.contains(Mode::S_IWGRP) && directory.st_gid != nix::unistd::getegid().as_raw());
    ours(link) && ours(directory) && (!shared || mode.contains(Mode::S_ISVTX))
}

impl Place {
    pub fn new(directory: OwnedFd, name: impl Into<OsString>) -> Self {
        Self { directory, name: name.into() }
    }

    /// Follows only the links that no other user controls.
    pub fn resolve(path: &Path) -> Result<Self> {
        let components = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "that names a directory");
        let mut directory =
            handle(AT_FDCWD, if path.has_root() { "/" } else { "." }.as_ref(), OFlag::O_DIRECTORY)?;
        let mut pending = components(path);
        let mut links = 0;
        while let Some(name) = pending.pop() {
            let entry = match handle(&directory, &name, OFlag::O_NOFOLLOW) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && pending.is_empty() => {
                    return Ok(Self { directory, name });
                }
                entry => entry.with_context(|| name.display().to_string())?,
            };
            let stat = fstat(&entry)?;
            if is(&stat, nix::libc::S_IFLNK) {
                ensure!(
                    trusted(&stat, &fstat(&directory)?),
                    "{} is a link that another user controls",
                    name.display()
                );
                links += 1;
                ensure!(links <= MAX_LINKS, "too many links");
                pending.extend(components(readlinkat(&entry, "")?.as_ref()));
            } else if pending.is_empty() {
                return Ok(Self { directory, name });
            } else {
                directory = entry;
            }
        }
        bail!("the file name is empty")
    }

    /// What is there now. Anything but a regular file is an error.
    pub fn existing(&self) -> Result<Option<File>> {
        match handle(&self.directory, &self.name, OFlag::O_NOFOLLOW) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            entry => reopen_regular(&entry?).map(Some),
        }
    }

    /// The directory that is there now. With `make`, a missing one is made, for this user only.
    pub fn directory(&self, make: bool) -> Result<Option<File>> {
        let name = self.name.as_os_str();
        match make.then(|| nix::sys::stat::mkdirat(&self.directory, name, Mode::S_IRWXU)) {
            None | Some(Ok(()) | Err(nix::Error::EEXIST)) => {}
            Some(Err(error)) => return Err(io::Error::from(error).into()),
        }
        match handle(&self.directory, name, OFlag::O_NOFOLLOW | OFlag::O_DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            entry => Ok(Some(entry?.into())),
        }
    }

    pub fn check_writable(&self) -> Result<()> {
        Ok(faccessat(&self.directory, ".", AccessFlags::W_OK, AtFlags::AT_EACCESS)
            .map_err(io::Error::from)?)
    }

    /// A new, empty file beside this place.
    pub fn draft(&self, access: Access) -> Result<Draft> {
        let name = format!(".dynopt-{:016x}.tmp", fastrand::u64(..));
        let mode =
            Mode::from_bits_truncate(if let Access::Default = access { 0o666 } else { 0o600 });
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let directory = self.directory.try_clone()?;
        let file = openat(&directory, name.as_str(), flags, mode).map_err(io::Error::from)?;
        Ok(Draft { file: file.into(), place: Self::new(directory, name), kept: false })
    }

    /// Readers see the old file or the whole new one.
    pub fn replace(&self, bytes: &[u8], access: Access) -> Result<()> {
        let mut draft = self.draft(access)?;
        draft.file.write_all(bytes)?;
        match access {
            Access::Default => draft.file.sync_all()?,
            Access::Only(user) => std::os::unix::fs::fchown(&draft.file, Some(user), None)?,
        }
        draft.move_to(self)
    }

    pub fn remove(&self) -> Result<()> {
        Ok(unlinkat(&self.directory, self.name.as_os_str(), UnlinkatFlags::NoRemoveDir)?)
    }
}

/// A file that is being written, and goes away if this is dropped.
pub struct Draft {
    pub file: File,
    place: Place,
    kept: bool,
}

impl Draft {
    pub fn move_to(mut self, to: &Place) -> Result<()> {
        let from = &self.place;
        renameat(&from.directory, from.name.as_os_str(), &to.directory, to.name.as_os_str())
            .map_err(io::Error::from)?;
        self.kept = true;
        Ok(())
    }

    /// Leaves it under its own name, which it gives.
    pub fn keep(mut self) -> OsString {
        self.kept = true;
        self.place.name.clone()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.kept {
            _ = self.place.remove();
        }
    }
}
