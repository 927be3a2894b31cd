//! When a recording moves to a new file, and which old files are kept.

use crate::Error;
use crate::ffi::os;
use crate::file::{self, TIME_PATTERN, is_rotated_name, stem};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Rotation by time or size, under a disk budget.
///
/// The configured path is always the live file. Rotation, and a start that finds an old file there, move it to
/// `STEM.UTC-TIME.jfr` beside it, such as `profile.20261225T060102.123456Z.jfr`. The budget deletes only recordings
/// of that pattern, oldest first. Events are dropped during the few milliseconds that a rotation takes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotation {
    every: Duration,
    file_size: Option<u64>,
    budget: u64,
}

impl Default for Rotation {
    fn default() -> Rotation {
        Rotation::new()
    }
}

const LEAST_FILE_SIZE: u64 = 32 << 10;

impl Rotation {
    /// Rotates daily or at an eighth of the budget, which is 256 MiB.
    pub const fn new() -> Rotation {
        Rotation { every: Duration::from_secs(86_400), file_size: None, budget: 256 << 20 }
    }

    /// Rotates when the live file is this old: at least 100 ms.
    pub const fn every(mut self, age: Duration) -> Rotation {
        self.every = age;
        self
    }

    /// Rotates when the live file has this many bytes: at least 32 KiB, and at most half the budget.
    pub const fn file_size(mut self, bytes: u64) -> Rotation {
        self.file_size = Some(bytes);
        self
    }

    /// The most bytes in the live file and the rotated ones together: at least 64 KiB.
    ///
    /// The live file's size is looked at up to ten times a second, so it can overshoot by what is written in between.
    pub const fn budget(mut self, bytes: u64) -> Rotation {
        self.budget = bytes;
        self
    }

    fn size_limit(&self) -> u64 {
        self.file_size.unwrap_or((self.budget / 8).max(LEAST_FILE_SIZE))
    }

    pub(crate) fn validate(&self, live: &Path) -> Result<(), Error> {
        let problem = if self.every < Duration::from_millis(100) {
            "the rotation interval must be at least 100 ms"
        } else if self.budget < 2 * LEAST_FILE_SIZE {
            "the disk budget must be at least 64 KiB"
        } else if !(LEAST_FILE_SIZE..=self.budget / 2).contains(&self.size_limit()) {
            "the size at which files rotate must be from 32 KiB to half the disk budget"
        } else if stem(live).len() + TIME_PATTERN.len() + "..jfr".len() > 255 {
            "the file's name leaves no room for a rotated file's time; keep it under 227 bytes"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    pub(crate) fn is_due(&self, age: Duration, len: u64) -> bool {
        age >= self.every || len >= self.size_limit()
    }

    /// Deletes the oldest rotated files until the live one has room to reach its limit.
    pub(crate) fn prune(&self, live: &Path) -> Result<(), Error> {
        let folder = live.parent().unwrap_or(live);
        let entries = fs::read_dir(folder).map_err(|error| Error::io("list", folder, error))?;
        let mut rotated: Vec<(PathBuf, u64)> = entries
            .flatten()
            .filter(|entry| is_rotated_name(&entry.file_name(), stem(live)))
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(fs::Metadata::is_file)?.len())))
            .collect();
        rotated.sort_unstable();
        // The file at the path itself is another process's if ours has a rotated name.
        let mut total = self.size_limit().max(fs::metadata(live).map_or(0, |live| live.len()));
        let mut result = Ok(());
        for (path, len) in rotated.iter().rev() {
            total = total.saturating_add(*len);
            // A start moves aside whatever is at its path, even a file that it was given by mistake. A file that is
            // locked is another process's live one, or is still with a callback.
            if total > self.budget
                && fs::File::open(path).is_ok_and(|old| file::starts_as_recording(&old) && os::try_lock(&old))
                && let Err(error) = fs::remove_file(path)
                && error.kind() != std::io::ErrorKind::NotFound
            {
                result = Err(Error::io("keep to the disk budget by deleting", path, error));
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_deletes_only_our_oldest_files() {
        let dir = tempfile::tempdir().unwrap();
        let ours =
            ["app.20260101T000000.000000Z.jfr", "app.20260102T000000.000000Z.jfr", "app.20260103T000000.000000Z.jfr"];
        let others =
            ["app.jfr", "app.notes.jfr", "app2.20250101T000000.000000Z.jfr", "app.20250101T000000.000000Z.jfr.gz"];
        for name in ours.iter().chain(&others) {
            fs::write(dir.path().join(name), file::MAGIC.repeat(10 << 10)).unwrap();
        }
        let mistaken = dir.path().join("app.20240101T000000.000000Z.jfr");
        fs::write(&mistaken, "not a recording").unwrap();
        Rotation::new().budget(128 << 10).prune(&dir.path().join("app.jfr")).unwrap();
        assert_eq!(ours.map(|name| dir.path().join(name).exists()), [false, true, true]);
        assert!(mistaken.exists() && others.iter().all(|name| dir.path().join(name).exists()));
    }
}
