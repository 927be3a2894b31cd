//! The guard of a running recording.

use crate::config::OnFile;
use crate::{Config, Error, ErrorKind, FinishedFile, Recorder};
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
    on_file: Option<OnFile>,
    rotator: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    recorder: Recorder,
    /// The first failure of the rotating thread that no caller has seen.
    failure: Option<Error>,
}

fn lock(shared: &Mutex<Shared>) -> Result<MutexGuard<'_, Shared>, Error> {
    // In a forked child, the lock's holder may not exist.
    asprof_sys::closed().map_or(Ok(()), Err)?;
    Ok(shared.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Recording {
    pub(crate) fn new(recorder: Recorder, config: &Config) -> Result<Recording, Error> {
        let (shared, on_file) = (Arc::new(Mutex::new(Shared { recorder, failure: None })), config.on_file.clone());
        let mut recording = Recording { shared: Arc::clone(&shared), on_file: on_file.clone(), rotator: None };
        if config.rotation.is_some() {
            let rotate = move || keep_rotating(&shared, on_file.as_ref());
            recording.rotator = Some(crate::spawn_without_signals("asprof-rotate", rotate)?);
        }
        Ok(recording)
    }

    /// Finishes the current chunk, so that everything so far survives `kill -9`. It does not sync the disk.
    ///
    /// A flush adds about 10 KB to the file, and drops the events of the millisecond that it takes.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let path = dir.path().join("app.jfr");
    /// let recording = asprof::Profiler::load()?.start(&asprof::Config::new(path))?;
    /// recording.flush()?;
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a write or a rotation has failed since the last flush, or the recording has no file.
    pub fn flush(&self) -> Result<(), Error> {
        let mut shared = lock(&self.shared)?;
        let flushed = shared.recorder.flush();
        shared.failure.take().map_or(flushed, Err)
    }

    /// Stops recording.
    ///
    /// # Errors
    ///
    /// If a file was not written whole, or something else had stopped the recording.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Error> {
        // Never dropped unjoined: in a forked child, the handle is of a thread that does not exist.
        let rotator = std::mem::ManuallyDrop::new(self.rotator.take());
        let mut shared = lock(&self.shared)?;
        let (stopped, failure, files) =
            (shared.recorder.stop(), shared.failure.take(), shared.recorder.take_finished());
        drop(shared);
        // The callback may itself stop the recording.
        let rotator = std::mem::ManuallyDrop::into_inner(rotator);
        if let Some(rotator) = rotator.filter(|rotator| rotator.thread().id() != thread::current().id()) {
            rotator.thread().unpark();
            let _ = rotator.join();
        }
        hand_over(files, self.on_file.as_ref());
        failure.map_or(stopped, Err)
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

/// A callback that panics has said so itself, and must not end the rotation.
fn hand_over(files: Vec<FinishedFile>, on_file: Option<&OnFile>) {
    for (file, OnFile(callback)) in files.iter().zip(on_file.into_iter().cycle()) {
        std::mem::forget(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (callback.0)(file.path()))));
    }
}

fn keep_rotating(shared: &Mutex<Shared>, on_file: Option<&OnFile>) {
    loop {
        thread::park_timeout(Duration::from_millis(100));
        let Ok(mut shared) = lock(shared) else { return };
        let Ok(due) = shared.recorder.is_rotation_due() else { return };
        if due
            && let Err(error) = shared.recorder.rotate()
            && error.kind() != ErrorKind::Closed
            && shared.failure.is_none()
        {
            crate::warn(format_args!("{error}"));
            shared.failure = Some(error);
        }
        let files = shared.recorder.take_finished();
        drop(shared);
        hand_over(files, on_file);
    }
}
