//! A recording's file: claiming a name for it among other processes, and noticing what goes wrong with it.

use crate::ffi::os;
use crate::{Error, ErrorKind};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

pub(crate) const MAGIC: &[u8; 4] = b"FLR\0";
/// The shape of a rotated file's time, with `0` for any digit.
pub(crate) const TIME_PATTERN: &[u8] = b"00000000T000000.000000Z";

pub(crate) fn open_regular(path: &Path) -> Result<File, Error> {
    let not_regular = || Error::new(ErrorKind::Io, format!("cannot write to {path:?}: it is not a regular file"));
    // Before opening as well, because opening a device can act on it.
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(not_regular());
    }
    let file = os::open_for_output(path).map_err(|error| Error::io("open", path, error))?;
    if file.metadata().is_ok_and(|metadata| metadata.is_file()) { Ok(file) } else { Err(not_regular()) }
}

pub(crate) fn starts_as_recording(file: &File) -> bool {
    let mut magic = [0; 4];
    os::read_at(file, &mut magic, 0).is_ok() && magic == *MAGIC
}

pub(crate) fn stem(live: &Path) -> &OsStr {
    live.file_stem().unwrap_or_default()
}

pub(crate) fn is_rotated_name(name: &OsStr, stem: &OsStr) -> bool {
    let time = name.as_encoded_bytes().strip_prefix(stem.as_encoded_bytes());
    time.and_then(|time| time.strip_prefix(b".")?.strip_suffix(b".jfr")).is_some_and(|time| {
        time.iter().map(|&byte| if byte.is_ascii_digit() { b'0' } else { byte }).eq(TIME_PATTERN.iter().copied())
    })
}

/// The time in the shape of [`TIME_PATTERN`].
pub(crate) fn utc_digits(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string().replace(['-', ':'], "")
}

/// Creates an empty file with a rotated name, so that no other process takes that name.
fn reserve_rotated_name(live: &Path) -> Result<PathBuf, Error> {
    let mut time = SystemTime::now();
    loop {
        let mut name = stem(live).to_os_string();
        name.push(format!(".{}.jfr", utc_digits(time)));
        let rotated = live.with_file_name(name);
        match os::new_file_options().create_new(true).open(&rotated) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            made => return made.map(|_| rotated).map_err(|error| Error::io("rotate", live, error)),
        }
        time = time.max(SystemTime::UNIX_EPOCH) + Duration::from_micros(1);
    }
}

/// A file that holds its lock, which tells other processes that it is in use.
#[derive(Debug)]
pub(crate) struct Locked(pub(crate) os::Kept);

impl std::ops::Deref for Locked {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // A forked child shares the lock with its parent.
        if !crate::is_forked_child() && self.0.is_ours() {
            os::unlock(&self.0);
        }
    }
}

/// A file that is no longer being recorded. No disk budget deletes it until this is dropped.
#[derive(Debug)]
pub struct FinishedFile {
    path: PathBuf,
    _lock: Locked,
}

impl FinishedFile {
    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// What a start does with a file that is already at its path, and that no process is recording.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OldFile {
    Replace,
    Archive,
    /// Add to it, keeping the stored stacks: the `resume` action.
    Append,
}

/// Where the old file went.
pub(crate) enum Moved {
    Nowhere,
    Archived(Option<FinishedFile>),
    /// Set aside, so that a start that fails does not lose it.
    Aside {
        original: PathBuf,
        aside: PathBuf,
    },
}

impl Moved {
    /// Called once the start has succeeded or failed.
    pub(crate) fn settle(self, started: bool) -> Option<FinishedFile> {
        match self {
            Moved::Archived(file) => return file,
            Moved::Aside { original, aside } if started => {
                // The new file is no more readable than the one it replaces.
                let _ = fs::metadata(&aside).and_then(|old| fs::set_permissions(original, old.permissions()));
                let _ = fs::remove_file(aside);
            }
            Moved::Aside { original, aside } => _ = fs::rename(aside, original),
            Moved::Nowhere => {}
        }
        None
    }
}

/// What another program, such as logrotate, did to a live file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mishap {
    Deleted,
    Moved,
    Emptied,
    /// The program itself closed our descriptor.
    Closed,
}

#[derive(Debug)]
pub(crate) struct JfrFile {
    pub(crate) file: Locked,
    pub(crate) path: PathBuf,
    /// Its length when it was last known to be whole, and the library's count of failed writes then.
    checked: u64,
    failed_writes: u64,
    /// False for a file that never had a name, such as a memfd.
    linked: bool,
}

impl JfrFile {
    /// `None` if another process is recording there.
    fn open(path: &Path) -> Result<Option<JfrFile>, Error> {
        let file = os::Kept::new(open_regular(path)?);
        // Between the two calls, another process may have moved the file aside.
        if !os::try_lock(&file) || !os::is_same_file(fs::metadata(path), &file) {
            return Ok(None);
        }
        let (linked, failed_writes) = (os::is_linked(&file), os::failed_writes());
        Ok(Some(JfrFile { linked, file: Locked(file), path: path.into(), checked: 0, failed_writes }))
    }

    /// Opens the file at `path` to record to it, or another beside it if that one is live.
    pub(crate) fn claim(path: &Path, old: OldFile) -> Result<(JfrFile, Moved), Error> {
        let in_use =
            || Error::new(ErrorKind::Io, format!("another process is recording to {path:?}; choose another file"));
        let mut found = JfrFile::open(path)?;
        let moved = match (found.as_mut().filter(|jfr| jfr.len() > 0), old) {
            (None, _) => Moved::Nowhere,
            (Some(jfr), OldFile::Append) if jfr.has_whole_chunks() => {
                jfr.checked = jfr.len();
                Moved::Nowhere
            }
            (Some(_), OldFile::Append) => {
                return Err(Error::refused("resume", format_args!("{path:?} is not a whole recording; use `start`")));
            }
            (Some(jfr), OldFile::Archive) => {
                jfr.archive()?;
                let next = JfrFile::open(path)?.inspect(|next| next.inherit_mode(&jfr.path));
                Moved::Archived(std::mem::replace(&mut found, next).and_then(JfrFile::finish))
            }
            (Some(_), OldFile::Replace) => {
                let aside = path.with_file_name(format!(".asprof-{}.old", std::process::id()));
                // A link must keep its target, so it is written in place, as is a file that cannot be moved.
                if path.is_symlink() || fs::rename(path, &aside).is_err() {
                    Moved::Nowhere
                } else {
                    found = JfrFile::open(path)?;
                    Moved::Aside { original: path.into(), aside }
                }
            }
        };
        if found.is_none() && old != OldFile::Append {
            static SAID: AtomicBool = AtomicBool::new(false);
            let beside = reserve_rotated_name(path)?;
            if !SAID.swap(true, Ordering::Relaxed) {
                crate::warn(format_args!(
                    "another process is recording to {path:?}, so this one records to {beside:?}"
                ));
            }
            found = JfrFile::open(&beside)?;
        }
        Ok((found.ok_or_else(in_use)?, moved))
    }

    /// Forgets the writes that failed since it was opened, which were to another file.
    pub(crate) fn restarted(self) -> JfrFile {
        JfrFile { failed_writes: os::failed_writes(), ..self }
    }

    /// Keeps the mode that the user gave an earlier file.
    pub(crate) fn inherit_mode(&self, earlier: &Path) {
        let _ = fs::metadata(earlier).and_then(|earlier| self.file.set_permissions(earlier.permissions()));
    }

    fn archive(&mut self) -> Result<(), Error> {
        let rotated = reserve_rotated_name(&self.path)?;
        fs::rename(&self.path, &rotated).map_err(|error| {
            let _ = fs::remove_file(&rotated);
            Error::io("rotate", &self.path, error)
        })?;
        self.path = rotated;
        Ok(())
    }

    /// Frees the name `live` for the next file.
    pub(crate) fn step_aside(&mut self, live: &Path) -> Result<(), Error> {
        match self.mishap() {
            Some(Mishap::Moved) => {
                crate::warn(format_args!(
                    "{:?} was moved away while it was being recorded, so a new file is started",
                    self.path
                ));
                self.path = fs::read_link(os::plain_name(&self.file)).unwrap_or_default();
                Ok(())
            }
            // The start of the next file finds it unlocked, and archives it.
            Some(Mishap::Deleted | Mishap::Closed) => Ok(()),
            // Nothing in it can be read, and no budget would delete it.
            Some(Mishap::Emptied) => fs::remove_file(&self.path).map_err(|error| Error::io("replace", live, error)),
            None if self.len() == 0 => fs::remove_file(&self.path).map_err(|error| Error::io("replace", live, error)),
            None if self.path == live => self.archive(),
            None => Ok(()),
        }
    }

    /// `None` if it is no recording, or has no name any more.
    pub(crate) fn finish(self) -> Option<FinishedFile> {
        (self.file.0.is_ours() && starts_as_recording(&self.file) && os::is_linked(&self.file))
            .then_some(FinishedFile { path: self.path, _lock: self.file })
    }

    pub(crate) fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    pub(crate) fn mishap(&self) -> Option<Mishap> {
        if !self.file.0.is_ours() {
            Some(Mishap::Closed)
        // The library goes on writing at its old offset, so an emptied file grows again, with a hole at its start.
        } else if self.failed_writes == os::failed_writes() && !starts_as_recording(&self.file) {
            Some(Mishap::Emptied)
        } else if self.linked && !os::is_linked(&self.file) {
            Some(Mishap::Deleted)
        } else {
            // A name such as /dev/fd/N may be closed once the recording has started.
            let is_descriptor = self.path.starts_with("/proc") || self.path.starts_with("/dev/fd");
            (!is_descriptor && !os::is_same_file(fs::metadata(&self.path), &self.file)).then_some(Mishap::Moved)
        }
    }

    /// Changes when the file is written.
    pub(crate) fn stamp(&self) -> (u64, Option<SystemTime>) {
        (self.len(), self.file.metadata().and_then(|metadata| metadata.modified()).ok())
    }

    /// The size of the chunks that have not been checked yet.
    pub(crate) fn unchecked_len(&self) -> u64 {
        self.len().saturating_sub(self.checked)
    }

    /// Drops what a failed start wrote.
    pub(crate) fn discard_unchecked(&self) {
        let _ = self.file.0.is_ours().then(|| self.file.set_len(self.checked));
    }

    /// Whether the sizes in the chunks' headers lead exactly to the file's end.
    fn has_whole_chunks(&self) -> bool {
        let (mut offset, mut header) = (0u64, [0; 16]);
        while os::read_at(&self.file, &mut header, offset).is_ok_and(|read| read == 16) && header.starts_with(MAGIC) {
            offset = offset.saturating_add((u128::from_be_bytes(header) as u64).max(16));
        }
        offset == self.len()
    }

    /// Fails if a write has failed since the file was started.
    pub(crate) fn check_writes(&self) -> Result<(), Error> {
        if self.failed_writes == os::failed_writes() {
            return Ok(());
        }
        let message = format!(
            "a write to {:?} failed, so only its first {} bytes are whole; the disk may be full, or the process may \
             have a limit on the size of files: free some space",
            self.path, self.checked
        );
        Err(Error::new(ErrorKind::Io, message))
    }

    /// Called when a chunk has been finished.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        let lost = |how: &str| {
            Err(Error::new(ErrorKind::Io, format!("{:?} was {how} while it was being recorded", self.path)))
        };
        match self.mishap() {
            Some(Mishap::Deleted) => lost("deleted"),
            Some(Mishap::Closed) => lost("closed by the program"),
            Some(Mishap::Emptied) => lost("truncated, as logrotate's `copytruncate` does,"),
            _ => self.check_writes().map(|()| self.checked = self.len()),
        }
    }
}
