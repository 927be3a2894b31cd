//! A `Catcher` that has started: its counters, and its end.

use crate::clock::Ticks;
use crate::hot_path::SETTINGS;
use crate::snapshots::EndOfMain;
use crate::state::{Control, Counters, Flag, Run, SharedCounters};
use crate::sync::lock;
use crate::warn::warn;
use asprof::{Error, ErrorKind, Profiler, is_forked_child};
use std::path::{Path, PathBuf};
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
    pub(super) handle: Handle,
    pub(super) path: PathBuf,
    pub(super) threads: Option<Threads>,
}

/// What the program's side keeps of a running `Catcher`. None of our threads has all of it.
#[derive(Clone, Debug)]
pub(super) struct Handle {
    pub(super) run: Arc<Run>,
    pub(super) counters: SharedCounters,
    pub(super) control: Arc<Control>,
    pub(super) end_of_main: EndOfMain,
    pub(super) is_writing: Flag,
    pub(super) is_uploading: Flag,
}

impl Handle {
    pub(super) fn new(run: Run) -> Handle {
        Handle {
            run: Arc::new(run),
            counters: SharedCounters::new(),
            control: Arc::default(),
            end_of_main: EndOfMain::default(),
            is_writing: Flag::default(),
            is_uploading: Flag::default(),
        }
    }

    /// From here on, the hooks only pass calls on.
    pub(super) fn end_timing(&self) {
        self.control.stop();
        SETTINGS.threshold.set(Ticks::NEVER);
        SETTINGS.stop_watching_awaits();
    }
}

#[derive(Debug)]
pub(super) struct Threads {
    pub(super) watchdog: JoinHandle<()>,
    pub(super) dispatcher: JoinHandle<()>,
    pub(super) writer: JoinHandle<Result<(), Error>>,
    /// Those that run the user's code or talk to a store, and so may never end.
    pub(super) others: Vec<JoinHandle<()>>,
}

/// A stop waits this long for each. Together they fit in the 10 s that Docker gives a process to end.
const LAST_UPLOAD: Duration = Duration::from_secs(5);
const LAST_CALLBACK: Duration = Duration::from_secs(2);
/// An exit waits this long for the last polls to be named and written.
const LAST_WRITE: Duration = Duration::from_secs(10);
/// A flush waits this long, which covers reading the lines of a very large program.
const LONGEST_FLUSH: Duration = Duration::from_secs(60);

pub(super) static RUNNING: Mutex<Option<Handle>> = Mutex::new(None);

/// The counters of the running [`Catcher`], such as that of `#[pollcatch::main]`.
pub fn counters() -> Option<Counters> {
    running().map(|handle| handle.counters.get())
}

pub(super) fn running() -> Option<Handle> {
    if is_forked_child() { None } else { lock(&RUNNING).clone() }
}

/// Runs before the library's own exit handler, which would finish the file without the last polls.
pub(super) extern "C" fn stop_at_exit() {
    if !is_forked_child()
        && let Some(handle) = RUNNING.try_lock().ok().and_then(|running| running.clone())
    {
        handle.control.stop();
        handle.is_writing.wait_until_clear(LAST_WRITE);
        handle.is_uploading.wait_until_clear(LAST_UPLOAD);
    }
}

impl Catcher {
    /// The counts so far. In a forked child they are all 0.
    pub fn counters(&self) -> Counters {
        if is_forked_child() { Counters::default() } else { self.handle.counters.get() }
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
        self.handle.control.request_sync(done);
        if wait.recv_timeout(LONGEST_FLUSH) == Ok(true) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "the long polls could not be written; the disk may be full: free some space"))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn set_threshold(&self, threshold: Duration) {
        self.handle.run.set_threshold(threshold);
    }

    /// Notes where the tasks are, just before their runtime shuts down. `wakes` is how many the last poll of `main` woke.
    #[cfg(feature = "tokio")]
    pub(crate) fn note_end_of_main(&self, wakes: u64) {
        if !is_forked_child() && self.handle.run.no_awaits.is_none() {
            self.handle.end_of_main.note(crate::snapshots::RawSnapshot::take(self.handle.run.started, |_| true), wakes);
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
        let Threads { watchdog, dispatcher, writer, others } = std::mem::ManuallyDrop::into_inner(threads);
        self.handle.control.stop();
        let are_whole = [watchdog, dispatcher].map(|thread| thread.join().is_ok()) == [true; 2];
        let written = writer.join().ok().filter(|_| are_whole);
        self.handle.end_timing();
        *lock(&RUNNING) = None;
        self.handle.is_uploading.wait_until_clear(LAST_UPLOAD);
        let began = Instant::now();
        while !others.iter().all(JoinHandle::is_finished) && began.elapsed() < LAST_CALLBACK {
            thread::sleep(Duration::from_micros(500));
        }
        for thread in others.into_iter().filter(JoinHandle::is_finished) {
            let _ = thread.join();
        }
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
