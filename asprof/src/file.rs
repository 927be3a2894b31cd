//! A recording's file: opening it, and checking what the library wrote, since it ignores failed writes.

use crate::ffi::os;
use crate::{Error, ErrorKind};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) const MAGIC: &[u8; 4] = b"FLR\0";
const HEADER_LEN: u64 = 68;
/// The library ends every chunk with its table of log levels, so that a cut shows.
const LAST_BYTES: &[u8; 5] = b"ERROR";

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

/// Finished chunks of a recording, to read back.
#[derive(Debug)]
pub struct Finished {
    file: Arc<File>,
    range: Range<u64>,
}

impl Read for Finished {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(usize::try_from(self.range.end - self.range.start).unwrap_or(usize::MAX));
        let read = os::read_at(&self.file, &mut buffer[..len], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}

#[derive(Debug)]
pub(crate) struct JfrFile {
    pub(crate) file: Arc<File>,
    pub(crate) path: PathBuf,
    /// Everything before this offset is whole chunks.
    checked: u64,
    /// False for a file that never had a name, such as a memfd.
    linked: bool,
}

impl JfrFile {
    pub(crate) fn open(path: &Path) -> Result<JfrFile, Error> {
        let file = open_regular(path)?;
        Ok(JfrFile { linked: os::is_linked(&file), file: Arc::new(file), path: path.into(), checked: 0 })
    }

    /// Opens a file to add chunks to. It must be empty or hold whole ones.
    pub(crate) fn open_to_append(path: &Path) -> Result<JfrFile, Error> {
        let mut jfr = JfrFile::open(path)?;
        if jfr.len() > 0 && jfr.check(true).is_err() {
            return Err(Error::refused("resume", format_args!("{path:?} is not a whole recording; use `start`")));
        }
        Ok(jfr)
    }

    pub(crate) fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.linked && !os::is_linked(&self.file)
    }

    /// Changes when the file is written.
    pub(crate) fn stamp(&self) -> (u64, Option<std::time::SystemTime>) {
        (self.len(), self.file.metadata().and_then(|metadata| metadata.modified()).ok())
    }

    /// The size of the chunks that have not been checked yet.
    pub(crate) fn unchecked_len(&self) -> u64 {
        self.len().saturating_sub(self.checked)
    }

    fn reader(&self, range: Range<u64>) -> Finished {
        Finished { file: Arc::clone(&self.file), range }
    }

    fn bytes_at<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.reader(offset..u64::MAX).read_exact(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Checks that a start wrote its header and metadata.
    pub(crate) fn check_started(&self) -> Result<(), Error> {
        let metadata = self.checked + HEADER_LEN;
        let metadata_len = record_len(&mut BufReader::new(self.reader(metadata..u64::MAX)));
        match metadata_len {
            Some((len, _)) if self.bytes_at(self.checked) == Some(*MAGIC) && metadata + len < self.len() => Ok(()),
            _ => Err(self.damaged()),
        }
    }

    /// Drops what a failed start wrote.
    pub(crate) fn discard_unchecked(&self) {
        let _ = self.file.set_len(self.checked);
    }

    /// Checks the chunks finished since the last call. There must be one, and after a stop nothing else.
    pub(crate) fn check(&mut self, stopped: bool) -> Result<Finished, Error> {
        if self.is_deleted() {
            return Err(Error::new(ErrorKind::Io, format!("{:?} was deleted while it was being recorded", self.path)));
        }
        let start = self.checked;
        while let Some(len) = self.whole_chunk_len(self.checked) {
            self.checked += len;
        }
        if self.checked == start || (stopped && self.checked != self.len()) {
            return Err(self.damaged());
        }
        Ok(self.reader(start..self.checked))
    }

    /// A chunk is whole if its records lead exactly to its constant pool, and the pool ends as it should.
    fn whole_chunk_len(&self, start: u64) -> Option<u64> {
        let field =
            |offset: u64| self.bytes_at(start + offset).map(u64::from_be_bytes).filter(|&value| value < 1 << 48);
        let (len, pool) = (field(8)?, field(16)?);
        if self.bytes_at(start)? != *MAGIC || pool < HEADER_LEN || pool >= len {
            return None;
        }
        let mut records = BufReader::with_capacity(1 << 16, self.reader(start + HEADER_LEN..start + pool));
        let mut offset = HEADER_LEN;
        while offset < pool {
            let (record, prefix) = record_len(&mut records)?;
            let body = record.checked_sub(prefix).filter(|&body| body > 0)?;
            io::copy(&mut records.by_ref().take(body), &mut io::sink()).ok()?;
            offset += record;
        }
        (offset == pool && self.bytes_at(start + len - LAST_BYTES.len() as u64)? == *LAST_BYTES).then_some(len)
    }

    fn damaged(&self) -> Error {
        let message = format!(
            "a write to {:?} failed, so only its first {} bytes are whole; the disk may be full: free some space",
            self.path, self.checked
        );
        Error::new(ErrorKind::Io, message)
    }
}

/// A record's length, and how many bytes said so.
fn record_len(input: &mut impl BufRead) -> Option<(u64, u64)> {
    let mut len = 0;
    for (index, byte) in (0..5).zip(input.bytes()) {
        let byte = byte.ok()?;
        len |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((len, index + 1));
        }
    }
    None
}

/// An old file, set aside during a start so that a failure does not lose it.
pub(crate) struct Backup {
    original: PathBuf,
    aside: PathBuf,
}

impl Backup {
    /// `None` if there is nothing to lose or it cannot be moved, and for a link, which must keep its target.
    pub(crate) fn take(path: &Path) -> Option<Backup> {
        fs::symlink_metadata(path).ok().filter(|old| old.is_file() && old.len() > 0)?;
        // A file that cannot be written must not be replaced either.
        open_regular(path).ok()?;
        let aside = path.with_file_name(format!(".asprof-{}.old", std::process::id()));
        fs::rename(path, &aside).ok()?;
        Some(Backup { original: path.into(), aside })
    }

    pub(crate) fn settle(self, started: bool) {
        let _ = if started {
            // The new file is no more readable than the one it replaces.
            let _ = fs::metadata(&self.aside).and_then(|old| fs::set_permissions(&self.original, old.permissions()));
            fs::remove_file(self.aside)
        } else {
            fs::rename(self.aside, self.original)
        };
    }
}
