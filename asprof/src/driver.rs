//! Drives one recording by hand. `Recording` adds the guard and the thread that rotates.

use crate::file::Finished;
use crate::options::Options;
use crate::session::{OldFile, Session};
use crate::{Config, Error, Profiler, Rotation};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A started recording. Dropping it does not stop it.
#[derive(Debug)]
pub struct Driver {
    profiler: Profiler,
    id: u64,
    rotation: Option<(Rotation, PathBuf)>,
    wall_signal: Option<i32>,
    opened: Instant,
    /// When a write or a rotation last failed. The file is replaced a second later.
    failed: Option<Instant>,
    over_budget: bool,
}

impl Driver {
    pub(crate) fn start(profiler: Profiler, config: &Config) -> Result<Driver, Error> {
        // Absolute, so that rotation does not follow the working directory.
        let absolute = |path: &PathBuf| std::path::absolute(path).map_err(|error| Error::io("open", path, error));
        let path = config.path.as_ref().map(absolute).transpose()?;
        let rotation = match (config.rotation, &path) {
            (None, _) => None,
            (Some(rotation), Some(path)) => rotation.validate(path).map(|()| Some((rotation, path.clone())))?,
            (Some(_), None) => return Err(Error::invalid("an in-memory recording has no file to rotate")),
        };
        let old = if rotation.is_some() { OldFile::Archive } else { OldFile::Replace };
        let mut options = config.options.clone();
        let id = Session::open(profiler)?.start(&mut options, path.as_deref(), old)?;
        let wall_signal = options.wall_signal;
        let mut driver =
            Driver { profiler, id, rotation, wall_signal, opened: Instant::now(), failed: None, over_budget: false };
        driver.prune();
        Ok(driver)
    }

    /// Starts a rotating recording in which [`wall_signal`](Self::wall_signal) samples the thread that gets it.
    ///
    /// `base` gives the sampling that runs beside that, and the rotation unless `rotation` does. Only the caller
    /// finishes chunks.
    pub fn start_on_demand(
        profiler: Profiler,
        path: &Path,
        base: Option<&Config>,
        rotation: Option<Rotation>,
    ) -> Result<Driver, Error> {
        let mut config = base.cloned().unwrap_or_else(|| Config::in_memory().cpu_load(false));
        config.path = Some(path.into());
        config.rotation = Some(rotation.or(config.rotation).unwrap_or_default());
        let options: &mut Options = &mut config.options;
        if options.wall.is_none() {
            // An empty filter keeps the periodic sampler from signalling anyone, but it still installs its handler.
            options.thread_names.clear();
            (options.wall, options.filter) = (Some(Duration::from_millis(250)), Some(Vec::new()));
        }
        Driver::start(profiler, &config.chunk_size(0).chunk_time(Duration::ZERO))
    }

    /// The signal for wall samples, if they are taken.
    pub fn wall_signal(&self) -> Option<i32> {
        self.wall_signal
    }

    fn session(&self) -> Result<Session, Error> {
        Session::open(self.profiler)?.claim(self.id)
    }

    /// Finishes the chunk.
    pub fn flush(&mut self) -> Result<Option<Finished>, Error> {
        self.session()?.flush().inspect_err(|_| _ = self.failed.get_or_insert_with(Instant::now))
    }

    /// The bytes written since the last flush.
    pub fn unflushed_len(&self) -> u64 {
        Session::open(self.profiler).ok().and_then(|session| Some(session.our_file()??.unchecked_len())).unwrap_or(0)
    }

    /// Whether the file is old or large enough to rotate, or has failed.
    pub fn is_rotation_due(&self) -> Result<bool, Error> {
        let session = self.session()?;
        Ok(match (&self.rotation, self.failed) {
            (None, _) => false,
            (Some(_), Some(failed)) => failed.elapsed() >= Duration::from_secs(1),
            (Some((rotation, _)), None) => session
                .our_file()
                .flatten()
                .is_some_and(|jfr| jfr.is_deleted() || rotation.is_due(self.opened.elapsed(), jfr.len())),
        })
    }

    /// Moves to a new file, and keeps to the budget.
    pub fn rotate(&mut self) -> Result<Option<Finished>, Error> {
        let (_, live) = self.rotation.as_ref().ok_or_else(|| Error::invalid("the recording does not rotate"))?;
        let mut session = self.session()?;
        let starts = session.files_started();
        let finished = session.rotate(live);
        self.failed = (session.files_started() == starts).then(Instant::now);
        self.opened = Instant::now();
        drop(session);
        self.prune();
        finished
    }

    /// A failure here loses nothing that was recorded, so it only warns, once.
    fn prune(&mut self) {
        let failure = self.rotation.as_ref().and_then(|(rotation, live)| rotation.prune(live).err());
        if !std::mem::replace(&mut self.over_budget, failure.is_some()) {
            failure.inspect(|error| crate::warn(format_args!("{error}")));
        }
    }

    /// Stops the recording.
    pub fn stop(self) -> Result<Option<Finished>, Error> {
        self.session()?.stop("stop").map(|(_, finished)| finished)
    }
}
