//! A recording that its owner flushes and rotates.

use crate::ffi::Library;
use crate::file::{FinishedFile, OldFile};
use crate::session::Session;
use crate::{Config, Error, ErrorKind, Rotation, Version};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A running recording with no thread of its own, from [`Profiler::start_recorder`](crate::Profiler::start_recorder).
///
/// The library drops the events that are emitted during a flush or a rotation. A program that emits from one thread,
/// and flushes and rotates from that thread too, loses none. It also knows when a new file begins, and can repeat its
/// own headers there. Other programs want a [`Recording`](crate::Recording).
///
/// Dropping it stops it. [`Config::on_file`] is not called: use [`take_finished`](Self::take_finished).
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let path = dir.path().join("app.jfr");
/// let config = asprof::Config::new(path).events_only().rotate(asprof::Rotation::new());
/// let mut recorder = asprof::Profiler::load()?.start_recorder(&config)?;
/// recorder.flush()?;
/// if recorder.is_rotation_due()? {
///     recorder.rotate()?;
/// }
/// recorder.stop()?;
/// assert_eq!(recorder.take_finished().len(), 1);
/// # Ok::<(), asprof::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a Recorder stops it"]
pub struct Recorder {
    library: Library,
    version: Version,
    id: u64,
    rotation: Option<(Rotation, PathBuf)>,
    path: Option<PathBuf>,
    opened: Instant,
    /// When a write or a rotation last failed. The file is replaced a second later.
    failed: Option<Instant>,
    over_budget: bool,
    finished: Vec<FinishedFile>,
}

/// So that files which nobody takes do not stay locked for ever.
const MAX_FINISHED: usize = 4;

impl Recorder {
    pub(crate) fn start(library: Library, version: Version, config: &Config) -> Result<Recorder, Error> {
        // Absolute, so that rotation does not follow the working directory.
        let absolute = |path: &PathBuf| std::path::absolute(path).map_err(|error| Error::io("open", path, error));
        let path = config.path.as_ref().map(absolute).transpose()?;
        let rotation = match (config.rotation, &path) {
            (None, _) => None,
            (Some(rotation), Some(path)) => rotation.validate(path).map(|()| Some((rotation, path.clone())))?,
            (Some(_), None) => return Err(Error::invalid("an in-memory recording has no file to rotate")),
        };
        let old = if rotation.is_some() { OldFile::Archive } else { OldFile::Replace };
        let mut session = Session::open(library, version)?;
        let (id, moved) = session.start(&mut config.options.clone(), path.as_deref(), old)?;
        let (opened, finished) = (Instant::now(), Vec::from_iter(moved));
        let mut recorder =
            Recorder { library, version, id, rotation, path, opened, failed: None, over_budget: false, finished };
        recorder.begin_file(session);
        Ok(recorder)
    }

    fn session(&self) -> Result<Session, Error> {
        Session::open(self.library, self.version)?.claim(self.id)
    }

    /// The live file. It is not the configured one if another process was recording there.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Finishes the chunk, as [`Recording::flush`](crate::Recording::flush) does.
    ///
    /// # Errors
    ///
    /// If a write to the live file has failed, or the recording is no longer running.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.session()?.flush().inspect_err(|_| _ = self.failed.get_or_insert_with(Instant::now))
    }

    /// The bytes written since the last flush.
    pub fn unflushed_len(&self) -> u64 {
        let session = Session::open(self.library, self.version).ok();
        session.and_then(|session| Some(session.our_file()??.unchecked_len())).unwrap_or(0)
    }

    /// Whether the file is old or large enough to rotate, has failed, or was moved, emptied or deleted.
    ///
    /// # Errors
    ///
    /// If the recording is no longer running.
    pub fn is_rotation_due(&self) -> Result<bool, Error> {
        let session = self.session()?;
        Ok(match (&self.rotation, self.failed) {
            (None, _) => false,
            (Some(_), Some(failed)) => failed.elapsed() >= Duration::from_secs(1),
            (Some((rotation, _)), None) => session
                .our_file()
                .flatten()
                .is_some_and(|jfr| jfr.mishap().is_some() || rotation.is_due(self.opened.elapsed(), jfr.len())),
        })
    }

    /// Moves to a new file, and keeps to the budget.
    ///
    /// # Errors
    ///
    /// If the old file was not written whole, or the new one could not be started. The next call tries again.
    pub fn rotate(&mut self) -> Result<(), Error> {
        let (_, live) = self.rotation.as_ref().ok_or_else(|| Error::invalid("the recording does not rotate"))?;
        let mut session = self.session()?;
        let starts = session.files_started();
        let rotated = session.rotate(live, &mut self.finished);
        self.finished.drain(..self.finished.len().saturating_sub(MAX_FINISHED));
        self.failed = (session.files_started() == starts).then(Instant::now);
        self.opened = Instant::now();
        self.begin_file(session);
        rotated
    }

    /// A failure to keep to the budget loses nothing that was recorded, so it only warns, once.
    fn begin_file(&mut self, session: Session) {
        self.path = session.our_file().flatten().map(|jfr| jfr.path.clone());
        drop(session);
        let failure = self.rotation.as_ref().and_then(|(rotation, live)| rotation.prune(live).err());
        if !std::mem::replace(&mut self.over_budget, failure.is_some())
            && let Some(error) = &failure
        {
            crate::warn(format_args!("{error}"));
        }
    }

    /// The files finished since the last call, up to four. The budget spares each until it is dropped.
    pub fn take_finished(&mut self) -> Vec<FinishedFile> {
        std::mem::take(&mut self.finished)
    }

    /// Stops recording.
    ///
    /// # Errors
    ///
    /// If the file was not written whole, or the recording was not running.
    pub fn stop(&mut self) -> Result<(), Error> {
        self.session()?.stop("stop").map(|(_, file)| self.finished.extend(file))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Err(error) = self.stop()
            && !matches!(error.kind(), ErrorKind::Closed | ErrorKind::NotRunning)
        {
            crate::warn(format_args!("{error}"));
        }
    }
}
