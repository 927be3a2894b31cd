//! The `Catcher`, and its three threads.
//!
//! ```text
//! workers --slots, queue--> watchdog --channel--> writer --channel--> reporter
//!                           signals               emits, flushes,     runs the user's
//!                                                 reads back          callbacks
//! ```
//!
//! Every link is bounded and none waits for the next, so a slow disk or callback costs records, which are counted, and
//! never a worker's time.

mod long_poll;
mod observer;
mod reporter;
mod watchdog;
mod writer;

pub use long_poll::LongPoll;
pub(crate) use reporter::shielded;

use crate::clock::Rate;
use crate::slot::{self, DROPPED, ENDED, SETTINGS};
use crate::warn::warn;
use crate::{Error, ErrorKind, lock, os};
use asprof::__private::{Driver, error, is_forked_child};
use asprof::{Config, Profiler, Rotation};
use reporter::{Callbacks, Reporter};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Once, OnceLock, mpsc};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

pub(crate) const DEFAULT_THRESHOLD: Duration = Duration::from_millis(10);
const QUEUE_LEN: usize = 4096;

/// Gets every long poll on the writer's thread, with no rate limit, and with its thread's scope.
pub(crate) type Tap = fn(u64, &LongPoll);

/// Records every poll over a threshold, with its stack, even one that never ends.
///
/// ```no_run
/// use std::time::Duration;
///
/// let catcher = pollcatch::Catcher::builder("service.jfr")
///     .threshold(Duration::from_millis(5))
///     .on_long_poll(|poll| eprintln!("{poll}"))
///     .start()?;
/// // Run a runtime given to `pollcatch::instrument`, or futures wrapped with `catch_polls`.
/// catcher.stop()?;
/// # Ok::<(), pollcatch::Error>(())
/// ```
///
/// A poll under half the threshold is never interrupted and writes nothing. What is caught reaches the file within
/// about a second, and then survives `kill -9`. Dropping the `Catcher` stops it, and so does process exit.
#[derive(Debug)]
#[must_use = "dropping a Catcher stops it"]
pub struct Catcher {
    shared: Arc<Shared>,
    threads: Option<Threads>,
}

#[derive(Debug)]
struct Threads {
    watchdog: JoinHandle<()>,
    writer: JoinHandle<Result<(), Error>>,
    reporter: Option<JoinHandle<()>>,
}

/// Counts since a [`Catcher`] started, for metrics. Those of long polls lag by up to a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Outermost polls seen. If it stays at 0, no hooks are installed.
    pub polls: u64,
    /// Polls that ended over the threshold, and were not excused.
    pub long_polls: u64,
    /// The time in those polls.
    pub long_poll_time: Duration,
    /// Those of them for which no stack was had.
    pub without_stack: u64,
    /// Polls that ended over the threshold, and were excused.
    pub excused: u64,
    /// Polls that are stuck now: over the threshold and over a second. This one goes down as well as up.
    pub stuck: u64,
    /// Records of long polls that did not reach the file.
    pub lost: u64,
    /// Live reports skipped, because of the rate limit or a slow callback.
    pub reports_skipped: u64,
    /// Flushes and rotations that failed.
    pub write_errors: u64,
}

#[derive(Debug, Default)]
struct Shared {
    threshold_ns: AtomicU64,
    stopping: AtomicBool,
    stopped: AtomicBool,
    watchdog: OnceLock<Thread>,
    /// Each is answered once every poll that ended before it has been reported.
    syncs: Mutex<Vec<mpsc::Sender<()>>>,
    /// How often the file has rotated.
    rotations: AtomicU64,
    stuck: AtomicU64,
    /// The writer's share of the counters.
    counters: Mutex<Counters>,
    /// For the test guard, which has the tap. It keeps the watchdog's intervals from growing, so that the time in each
    /// function is known to a fraction of the threshold however long the poll is.
    looks_closely: bool,
    polls_before: u64,
    dropped_before: u64,
}

static RUNNING: Mutex<Option<Arc<Shared>>> = Mutex::new(None);

/// The counters of the running [`Catcher`], such as that of `#[pollcatch::main]`.
pub fn counters() -> Option<Counters> {
    let running = (!is_forked_child()).then(|| lock(&RUNNING).clone())?;
    running.map(|shared| shared.counters())
}

impl Shared {
    fn counters(&self) -> Counters {
        let written = *lock(&self.counters);
        Counters {
            polls: slot::poll_counts().total().wrapping_sub(self.polls_before),
            stuck: self.stuck.load(Relaxed),
            lost: written.lost + (DROPPED.load(Relaxed) - self.dropped_before),
            ..written
        }
    }

    fn set_threshold(&self, threshold: Duration) {
        self.threshold_ns.store(threshold.as_nanos() as u64, Relaxed);
        SETTINGS.threshold.store(Rate::calibrated().ticks(threshold), Relaxed);
        self.wake_watchdog();
    }

    fn wake_watchdog(&self) {
        self.watchdog.get().inspect(|watchdog| watchdog.unpark());
    }

    fn begin_stop(&self) {
        SETTINGS.catching.store(false, Relaxed);
        self.stopping.store(true, Release);
        self.wake_watchdog();
    }
}

fn wait_until(limit: Duration, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < limit {
        thread::sleep(Duration::from_micros(500));
    }
}

/// Runs before the library's own exit handler, which would finish the file without the last polls.
extern "C" fn stop_at_exit() {
    if !is_forked_child()
        && let Some(shared) = RUNNING.try_lock().ok().and_then(|running| running.clone())
    {
        shared.begin_stop();
        wait_until(Duration::from_secs(5), || shared.stopped.load(Acquire));
    }
}

impl Catcher {
    /// Settings for a `Catcher` whose live file is at `path`.
    ///
    /// Rotation, and a start that finds an old file there, move it to `STEM.UTC-TIME.jfr` beside it.
    pub fn builder(path: impl AsRef<Path>) -> CatcherBuilder {
        CatcherBuilder {
            path: path.as_ref().into(),
            threshold: DEFAULT_THRESHOLD,
            sampling: None,
            rotation: None,
            reports_per_second: 10,
            callbacks: Callbacks::default(),
            tap: None,
        }
    }

    /// The counts so far. In a forked child they are all 0.
    pub fn counters(&self) -> Counters {
        if is_forked_child() { Counters::default() } else { self.shared.counters() }
    }

    /// Waits until every long poll that has ended is in the file and the counters. It blocks, for a few milliseconds.
    pub fn flush(&self) -> Result<(), Error> {
        refuse_in_child()?;
        let (done, wait) = mpsc::channel();
        let errors_before = self.counters().write_errors;
        lock(&self.shared.syncs).push(done);
        self.shared.wake_watchdog();
        if wait.recv_timeout(Duration::from_secs(60)).is_ok() && self.counters().write_errors == errors_before {
            return Ok(());
        }
        Err(error(ErrorKind::Io, "the long polls could not be written; the disk may be full: free some space".into()))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn set_threshold(&self, threshold: Duration) {
        self.shared.set_threshold(threshold);
    }

    /// Finishes the file, and waits up to 2 s for the last live reports. It fails if any write has failed.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        // In a forked child these threads do not exist, so their handles must not even be dropped.
        let threads = std::mem::ManuallyDrop::new(threads);
        refuse_in_child()?;
        let Threads { watchdog, writer, reporter } = std::mem::ManuallyDrop::into_inner(threads);
        self.shared.begin_stop();
        let _ = watchdog.join();
        let written = writer.join();
        SETTINGS.threshold.store(u64::MAX, Relaxed);
        *lock(&RUNNING) = None;
        if let Some(reporter) = reporter {
            wait_until(Duration::from_secs(2), || reporter.is_finished());
            if reporter.is_finished() {
                let _ = reporter.join();
            }
        }
        written.unwrap_or_else(|_| {
            Err(error(ErrorKind::Library, "pollcatch's writer panicked; the file may lack polls".into()))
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

/// The settings of a [`Catcher`].
#[must_use]
pub struct CatcherBuilder {
    path: PathBuf,
    threshold: Duration,
    sampling: Option<Config>,
    rotation: Option<Rotation>,
    reports_per_second: u32,
    callbacks: Callbacks,
    pub(crate) tap: Option<Tap>,
}

impl fmt::Debug for CatcherBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatcherBuilder")
            .field("path", &self.path)
            .field("threshold", &self.threshold)
            .finish_non_exhaustive()
    }
}

pub(crate) fn check_threshold(threshold: Duration) -> Result<Duration, Error> {
    if (Duration::from_micros(100)..=Duration::from_secs(86_400)).contains(&threshold) {
        return Ok(threshold);
    }
    Err(error(ErrorKind::InvalidInput, format!("the threshold must be from 100 µs to 24 h, not {threshold:?}")))
}

fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>, Error> {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    spawned.map_err(|cause| error(ErrorKind::Io, format!("cannot start the thread {name}: {cause}")))
}

impl CatcherBuilder {
    /// The length from which a poll is recorded: 100 µs to 24 h, and 10 ms by default.
    ///
    /// The watchdog wakes twice in this time, so it costs more at a short one.
    pub fn threshold(mut self, threshold: Duration) -> CatcherBuilder {
        self.threshold = threshold;
        self
    }

    /// Calls back with each long poll and its stack, within 2 s, on a thread of the `Catcher`'s.
    ///
    /// A stuck poll is reported after 1 s, then each time its length doubles, and when it ends. Excused polls are not
    /// reported. A callback that is slow or panics delays or loses only reports, unless panics abort.
    pub fn on_long_poll(mut self, callback: impl FnMut(&LongPoll) + Send + 'static) -> CatcherBuilder {
        self.callbacks.on_long_poll = Some(Box::new(callback));
        self
    }

    /// Calls back when writing starts to fail, as on a full disk, on the same thread as
    /// [`on_long_poll`](Self::on_long_poll). There is a warning too. The `Catcher` tries a new file every second.
    pub fn on_error(mut self, callback: impl FnMut(&Error) + Send + 'static) -> CatcherBuilder {
        self.callbacks.on_error = Some(Box::new(callback));
        self
    }

    /// The most live reports a second, 10 by default, in bursts of up to three times as many. Stuck polls come first,
    /// then the longest. The file gets every poll regardless.
    pub fn reports_per_second(mut self, limit: u32) -> CatcherBuilder {
        self.reports_per_second = limit;
        self
    }

    /// When the file rotates, and the disk budget. By default daily or at 32 MiB, within 256 MiB.
    pub fn rotation(mut self, rotation: Rotation) -> CatcherBuilder {
        self.rotation = Some(rotation);
        self
    }

    /// Records periodic samples, or anything else that a `Config` selects, in the same file.
    ///
    /// Its path and its chunk limits are not used, so `Config::in_memory()` is a fine start.
    pub fn sampling(mut self, config: Config) -> CatcherBuilder {
        self.sampling = Some(config);
        self
    }

    /// Loads async-profiler, starts recording, and checks that a stack can be had on demand.
    ///
    /// It blocks while the program's symbols are read, so call it before the runtime starts. A process has one
    /// recording at a time.
    pub fn start(self) -> Result<Catcher, Error> {
        let threshold = check_threshold(self.threshold)?;
        let profiler = Profiler::load()?;
        let mut running = lock(&RUNNING);
        if running.is_some() {
            return Err(error(
                ErrorKind::AlreadyRunning,
                "a Catcher is already running, and a process has one at a time".into(),
            ));
        }
        let shared = Arc::new(Shared {
            looks_closely: self.tap.is_some(),
            polls_before: slot::poll_counts().total(),
            dropped_before: DROPPED.load(Relaxed),
            ..Shared::default()
        });
        let keys = writer::Keys::register(profiler)?;
        let (reporter, reporter_thread) = Reporter::start(self.callbacks, self.reports_per_second, self.tap)?;
        let driver = Driver::start_on_demand(profiler, &self.path, self.sampling.as_ref(), self.rotation)?;
        let sampler = driver.wall_signal().and_then(os::Sampler::new);

        // From here on, a failure drops the writer or its channel, and either stops the recording.
        let (records, to_write) = mpsc::sync_channel(QUEUE_LEN);
        let writer = writer::Writer::new(Arc::clone(&shared), driver, keys, reporter);
        let writer = spawn("pollcatch-write", move || writer.run(&to_write))?;
        let queue = ENDED.get_or_init(|| crossbeam_queue::ArrayQueue::new(QUEUE_LEN));
        while queue.pop().is_some() {}
        shared.set_threshold(threshold);
        let watchdog = match watchdog::start(profiler, sampler, Arc::clone(&shared), queue, records) {
            Ok(watchdog) => watchdog,
            Err(error) => {
                SETTINGS.threshold.store(u64::MAX, Relaxed);
                let _ = writer.join();
                return Err(error);
            }
        };

        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| os::at_exit(stop_at_exit));
        *running = Some(Arc::clone(&shared));
        SETTINGS.catching.store(true, Relaxed);
        Ok(Catcher { shared, threads: Some(Threads { watchdog, writer, reporter: reporter_thread }) })
    }
}
