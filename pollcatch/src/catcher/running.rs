//! A `Catcher` that has started: its counters, and its end.

use super::shared::{Counters, Shared};
use crate::clock::Ticks;
use crate::poll::{SETTINGS, slots};
use crate::warn::warn;
use crate::{Error, ErrorKind, lock};
use asprof::{Profiler, is_forked_child};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Records every poll over a threshold, with its stack, even one that never ends.
///
/// ```no_run
/// use std::time::Duration;
///
/// let catcher = pollcatch::Catcher::builder("service.jfr")
///     .threshold(Duration::from_millis(5))
///     .on_long_poll(|poll| eprintln!("{poll}"))
///     .start()?;
/// // Every Tokio task in the process is timed from here on, and so is each future wrapped with `catch_polls`.
/// catcher.stop()?;
/// # Ok::<(), pollcatch::Error>(())
/// ```
///
/// It cuts no system call short. A long poll that has ended survives even `kill -9`.
/// Dropping the `Catcher` stops it, and so does process exit.
#[derive(Debug)]
#[must_use = "dropping a Catcher stops it"]
pub struct Catcher {
    pub(super) shared: Arc<Shared>,
    pub(super) path: PathBuf,
    pub(super) threads: Option<Threads>,
}

#[derive(Debug)]
pub(super) struct Threads {
    /// The watchdog and the dispatcher.
    pub(super) ours: [JoinHandle<()>; 2],
    pub(super) writer: JoinHandle<Result<(), Error>>,
    /// Those that run the user's code or talk to a store, and so may never end.
    pub(super) others: Vec<JoinHandle<()>>,
}

/// A stop waits this long for each. Together they fit in the 10 s that Docker gives a process to end.
const LAST_UPLOAD: Duration = Duration::from_secs(5);
const LAST_CALLBACK: Duration = Duration::from_secs(2);

pub(super) static RUNNING: Mutex<Option<Arc<Shared>>> = Mutex::new(None);

/// The counters of the running [`Catcher`], such as that of `#[pollcatch::main]`.
pub fn counters() -> Option<Counters> {
    running().map(|shared| shared.counters())
}

pub(super) fn running() -> Option<Arc<Shared>> {
    (!is_forked_child()).then(|| lock(&RUNNING).clone())?
}

fn wait_until(limit: Duration, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < limit {
        thread::sleep(Duration::from_micros(500));
    }
}

pub(super) fn begin_stop(shared: &Shared) {
    shared.stopping.store(true, Release);
    SETTINGS.set_catching(false);
    slots::sample_every(Duration::ZERO);
}

/// Runs before the library's own exit handler, which would finish the file without the last polls.
pub(super) extern "C" fn stop_at_exit() {
    if !is_forked_child()
        && let Some(shared) = RUNNING.try_lock().ok().and_then(|running| running.clone())
    {
        begin_stop(&shared);
        wait_until(Duration::from_secs(10), || shared.stopped.load(Acquire));
        wait_until(LAST_UPLOAD, || !shared.is_uploading.load(Acquire));
    }
}

impl Catcher {
    /// The counts so far. In a forked child they are all 0.
    pub fn counters(&self) -> Counters {
        if is_forked_child() { Counters::default() } else { self.shared.counters() }
    }

    /// The file that it began with. That is the one that was asked for, unless another process was recording there.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until every long poll that has ended is in the file and the counters. It blocks: for a few milliseconds,
    /// or for as long as it takes to read the debug information of code that has not been met before.
    ///
    /// # Errors
    ///
    /// If the file could not be written, or in a forked child.
    pub fn flush(&self) -> Result<(), Error> {
        refuse_in_child()?;
        let (done, wait) = mpsc::channel();
        lock(&self.shared.syncs).push(done);
        SETTINGS.wake();
        if wait.recv_timeout(Duration::from_secs(60)) == Ok(true) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "the long polls could not be written; the disk may be full: free some space"))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn set_threshold(&self, threshold: Duration) {
        self.shared.set_threshold(threshold);
    }

    /// Notes where the tasks are, as the last word on them. It is called just before their runtime shuts down.
    #[cfg(feature = "tokio")]
    pub(crate) fn note_parting(&self) {
        if !is_forked_child() && self.shared.no_awaits.is_none() {
            let census = super::census::take(&self.shared, |_| true);
            // As `main` returns it drops its senders and guards, which wakes tasks that would have waited for ever.
            let is_true = crate::awaits::WAKES.get() <= census.parked();
            *lock(&self.shared.parting) = Some(if is_true { census } else { Default::default() });
        }
    }

    /// Finishes the file, and waits up to 5 s for the last uploads and 2 s for the last callbacks.
    ///
    /// # Errors
    ///
    /// If any write has failed, or in a forked child.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        // In a forked child these threads do not exist, so their handles must not even be dropped.
        let threads = std::mem::ManuallyDrop::new(threads);
        refuse_in_child()?;
        let Threads { ours, writer, others } = std::mem::ManuallyDrop::into_inner(threads);
        begin_stop(&self.shared);
        let are_whole = ours.map(|thread| thread.join().is_ok()) == [true; 2];
        let written = writer.join().ok().filter(|_| are_whole);
        SETTINGS.threshold.set(Ticks::NEVER);
        crate::awaits::set_watching(None);
        *lock(&RUNNING) = None;
        wait_until(LAST_UPLOAD, || !self.shared.is_uploading.load(Acquire));
        wait_until(LAST_CALLBACK, || others.iter().all(JoinHandle::is_finished));
        others.into_iter().filter(JoinHandle::is_finished).for_each(|thread| _ = thread.join());
        written.unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Library, "a thread of pollcatch's panicked; the file may lack polls"))
        })
    }
}

fn refuse_in_child() -> Result<(), Error> {
    if is_forked_child() { Profiler::load().map(drop) } else { Ok(()) }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        if let Err(error) = self.finish()
            && error.kind() != ErrorKind::Closed
        {
            warn(format_args!("{error}"));
        }
    }
}
