//! The guard of a running recording.

use crate::driver::Driver;
use crate::session::not_running;
use crate::{Config, Error, ErrorKind, Profiler};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A running recording. Dropping it stops it, and writes any failure to stderr; [`stop`](Self::stop) returns that.
///
/// If the process exits first, the library finishes the file.
#[derive(Debug)]
#[must_use = "dropping a Recording stops it"]
pub struct Recording {
    shared: Arc<Mutex<Shared>>,
    rotator: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    driver: Option<Driver>,
    /// The first failure of the rotating thread that no caller has seen.
    failure: Option<Error>,
}

fn lock(shared: &Mutex<Shared>) -> Result<MutexGuard<'_, Shared>, Error> {
    // In a forked child, the lock's holder may not exist.
    asprof_sys::closed().map_or(Ok(()), Err)?;
    Ok(shared.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Recording {
    pub(crate) fn start(profiler: Profiler, config: &Config) -> Result<Recording, Error> {
        let shared = Arc::new(Mutex::new(Shared { driver: Some(Driver::start(profiler, config)?), failure: None }));
        let mut recording = Recording { shared: Arc::clone(&shared), rotator: None };
        if config.rotation.is_some() {
            let rotator = thread::Builder::new().name("asprof-rotate".into()).spawn(move || keep_rotating(&shared));
            let failed =
                |error| Error::new(ErrorKind::Io, format!("cannot start the thread that rotates files: {error}"));
            recording.rotator = Some(rotator.map_err(failed)?);
        }
        Ok(recording)
    }

    /// Finishes the current chunk, so that everything so far survives `kill -9`. It does not sync the disk.
    ///
    /// A flush adds about 10 KB to the file, and drops the events of the millisecond that it takes. It fails if a
    /// write or a rotation has failed since the last one.
    pub fn flush(&self) -> Result<(), Error> {
        let mut shared = lock(&self.shared)?;
        let flushed = shared.driver.as_mut().ok_or_else(not_running)?.flush();
        shared.failure.take().map_or(flushed.map(drop), Err)
    }

    /// Stops recording, and checks that the file was written whole.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Error> {
        // Never dropped unjoined: in a forked child, the handle is of a thread that does not exist.
        let rotator = std::mem::ManuallyDrop::new(self.rotator.take());
        let mut shared = lock(&self.shared)?;
        let stopped = shared.driver.take().map(Driver::stop).transpose();
        let failure = shared.failure.take();
        drop(shared);
        if let Some(rotator) = std::mem::ManuallyDrop::into_inner(rotator) {
            rotator.thread().unpark();
            let _ = rotator.join();
        }
        failure.map_or(stopped.map(drop), Err)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Err(error) = self.finish()
            && !matches!(error.kind(), ErrorKind::Closed | ErrorKind::NotRunning)
        {
            crate::warn(format_args!("{error}"));
        }
    }
}

fn keep_rotating(shared: &Mutex<Shared>) {
    loop {
        thread::park_timeout(Duration::from_millis(50));
        let Ok(mut shared) = lock(shared) else { return };
        let Some(driver) = &mut shared.driver else { return };
        let Ok(due) = driver.is_rotation_due() else { return };
        if due
            && let Err(error) = driver.rotate()
            && error.kind() != ErrorKind::Closed
            && shared.failure.is_none()
        {
            crate::warn(format_args!("{error}"));
            shared.failure = Some(error);
        }
    }
}
