//! The settings of a `Catcher`, and its start.

use super::cgroup::Quota;
use super::dispatcher::Dispatcher;
use super::long_poll::LongPoll;
use super::parked::WaitFinding;
use super::running::{Catcher, RUNNING, Threads, stop_at_exit};
use super::shared::{SHORTEST_WAIT, Shared};
use super::sink::files::{Files, OnFile};
use super::sink::live::{Callback, Live, OnError, WaitCallback};
use super::sink::recording::Writer;
use super::sink::{Counting, Sink};
use super::watchdog::Watchdog;
use crate::capture::{Mailbox, Reader};
use crate::environment::switch;
use crate::poll::{self, ENDED, SETTINGS, slots};
use crate::{Error, ErrorKind, clock, lock, os};
use asprof::{Clock, Config, Profiler, Rotation};
use pollcatch_report::format::{Gap, ProcessV1};
use pollcatch_report::text::{DEFAULT_THRESHOLD, check_threshold};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, SystemTime};

/// Stacks and tables count against `ulimit -d` even where they are untouched, and the library crashes if one is refused.
const LEAST_SPARE_MEMORY: u64 = 128 << 20;
const QUEUE_LEN: usize = 8192;

/// The settings of a [`Catcher`].
#[must_use]
pub struct CatcherBuilder {
    path: PathBuf,
    threshold: Duration,
    sampling: Option<Config>,
    rotation: Option<Rotation>,
    reports_per_second: u32,
    direct_signal: Option<bool>,
    lines: Option<bool>,
    targets: Option<bool>,
    on_long_poll: Option<Box<dyn Sink>>,
    on_wait: Option<Box<dyn Sink>>,
    on_error: Option<OnError>,
    on_file: Option<OnFile>,
    #[cfg(feature = "upload")]
    upload: Option<(Arc<dyn object_store::ObjectStore>, String)>,
    /// More sinks, which get every poll.
    pub(crate) sinks: Vec<Box<dyn Sink>>,
    /// Without it, awaits are watched but not recorded.
    pub(crate) takes_snapshots: bool,
}

impl fmt::Debug for CatcherBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatcherBuilder")
            .field("path", &self.path)
            .field("threshold", &self.threshold)
            .finish_non_exhaustive()
    }
}

impl Catcher {
    /// Settings for a `Catcher` whose live file is at `path`.
    ///
    /// Rotation, and a start that finds an old file there, move it to `STEM.UTC-TIME.jfr` beside it. If another process
    /// is recording there, this one uses such a name from the start.
    pub fn builder(path: impl AsRef<Path>) -> CatcherBuilder {
        CatcherBuilder {
            path: path.as_ref().into(),
            threshold: DEFAULT_THRESHOLD,
            sampling: None,
            rotation: None,
            reports_per_second: 10,
            direct_signal: None,
            lines: None,
            targets: None,
            on_long_poll: None,
            on_wait: None,
            on_error: None,
            on_file: None,
            #[cfg(feature = "upload")]
            upload: None,
            sinks: Vec::new(),
            takes_snapshots: true,
        }
    }
}

impl CatcherBuilder {
    /// The length from which a poll is recorded: 100 µs to 24 h, and 10 ms by default.
    ///
    /// While the service is at work, the watchdog wakes about once in this time, so it costs more at a short one.
    pub fn threshold(mut self, threshold: Duration) -> CatcherBuilder {
        self.threshold = threshold;
        self
    }

    /// Calls back with each long poll and its stack, on a thread of the `Catcher`'s. That is within 100 ms of its end,
    /// once its frames have been met before.
    ///
    /// A stuck poll is reported after 1 s, then each time its length doubles, and when it ends. Excused polls are not
    /// reported. A callback that is slow or panics delays or loses only reports, unless panics abort.
    pub fn on_long_poll(mut self, callback: impl FnMut(&LongPoll) + Send + 'static) -> CatcherBuilder {
        self.on_long_poll = Some(Box::new(Callback(callback)));
        self
    }

    /// Calls back when tasks are found stuck, queueing, waiting for the blocking pool or leaking, on the same thread as
    /// [`on_long_poll`](Self::on_long_poll). Each finding is told of once, and again only after it has gone away.
    pub fn on_wait(mut self, callback: impl FnMut(&WaitFinding) + Send + 'static) -> CatcherBuilder {
        self.on_wait = Some(Box::new(WaitCallback(callback)));
        self
    }

    /// Calls back when writing starts to fail, as on a full disk, on the same thread as
    /// [`on_long_poll`](Self::on_long_poll). There is a warning too. The `Catcher` tries a new file every second.
    pub fn on_error(mut self, callback: impl FnMut(&Error) + Send + 'static) -> CatcherBuilder {
        self.on_error = Some(Box::new(callback));
        self
    }

    /// Calls back with each finished file, on a thread of its own: at each rotation, at the stop, and for an old file
    /// that the start moved aside. The disk budget leaves the file alone until the call returns.
    ///
    /// Up to 16 files wait for a slow callback. More are counted in [`Counters::files_dropped`](crate::Counters).
    pub fn on_file(mut self, callback: impl FnMut(&Path) + Send + 'static) -> CatcherBuilder {
        self.on_file = Some(Box::new(callback));
        self
    }

    /// Uploads each finished file to `PREFIX/HOST/PROCESS-RUN/NAME` in a store that you have built. Needs the feature
    /// `upload`.
    ///
    /// If the store is slow or down, files wait on the disk and are tried again, by the next process too. One that the disk budget deletes first
    /// is counted in [`Counters::files_dropped`](crate::Counters).
    #[cfg(feature = "upload")]
    pub fn upload(mut self, store: Arc<dyn object_store::ObjectStore>, prefix: &str) -> CatcherBuilder {
        self.upload = Some((store, prefix.into()));
        self
    }

    /// The most live reports a second, 10 by default, in bursts of up to three times as many. Stuck polls have as many
    /// again to themselves. The file, the counters and the metrics get every poll regardless.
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
    /// Its path, its chunk limits and its callback are not used, so `Config::in_memory()` is a fine start. Wall samples
    /// are taken by signals that can make a timed wait fail with `EINTR`.
    pub fn sampling(mut self, config: Config) -> CatcherBuilder {
        self.sampling = Some(config);
        self
    }

    /// Whether to take a stack with a direct signal where the harmless way is closed. Off by default, unless
    /// `POLLCATCH_SIGNAL=on`.
    ///
    /// Such a signal can make a sleep or a timed wait in a long poll fail with `EINTR`, and can cut a write short.
    pub fn direct_signal(mut self, on: bool) -> CatcherBuilder {
        self.direct_signal = Some(on);
        self
    }

    /// Whether to look up lines and inlined functions as the program runs. On by default, unless `POLLCATCH_LINES=off`.
    ///
    /// Off saves the memory that that takes. `pollcatch-decoder --debug` can still add them afterwards.
    pub fn lines(mut self, on: bool) -> CatcherBuilder {
        self.lines = Some(on);
        self
    }

    /// Whether to record the path or the peer that a poll waited on. On by default, unless `POLLCATCH_TARGETS=off`.
    pub fn wait_targets(mut self, on: bool) -> CatcherBuilder {
        self.targets = Some(on);
        self
    }

    fn config(&mut self) -> Config {
        let config = self.sampling.take().unwrap_or_else(|| Config::in_memory().cpu_load(false)).events_only();
        let rotation = self.rotation.or(config.rotation()).unwrap_or_default();
        // Only the writer finishes chunks.
        let config = config.file(&self.path).rotate(rotation).chunk_size(0).chunk_time(Duration::ZERO);
        if clock::is_monotonic() { config.clock(Clock::Monotonic) } else { config }
    }

    /// Loads async-profiler and starts recording. The file can be read as soon as this returns.
    ///
    /// It blocks while the library reads the program's symbols, so call it before the runtime starts.
    ///
    /// # Errors
    ///
    /// If the library cannot be loaded, the file cannot be written, a setting is out of range, or the process already
    /// has a recording.
    pub fn start(mut self) -> Result<Catcher, Error> {
        let threshold =
            check_threshold(self.threshold).map_err(|problem| Error::new(ErrorKind::InvalidInput, problem))?;
        if let Some(spare) = os::spare_memory().filter(|&spare| spare < LEAST_SPARE_MEMORY) {
            let (spare, least) = (spare >> 20, LEAST_SPARE_MEMORY >> 20);
            let message = format!(
                "the process's limit on memory leaves {spare} MiB, and recording is safe only with {least}; raise \
                 `ulimit -d` or `ulimit -v`"
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        clock::warn_of_unknown_choice();
        let profiler = Profiler::load()?;
        let mut running = lock(&RUNNING);
        if running.is_some() {
            return Err(Error::new(
                ErrorKind::AlreadyRunning,
                "a Catcher is already running, and a process has one at a time",
            ));
        }
        let shared = Arc::new(Shared {
            run: RandomState::new().hash_one((std::process::id(), SystemTime::now())),
            threshold_ns: (threshold.as_nanos() as u64).into(),
            direct_signal: self.direct_signal.unwrap_or_else(|| switch("POLLCATCH_SIGNAL", false)),
            polls_before: slots::poll_counts().total(),
            dropped_before: poll::dropped(),
            no_tables: crate::tasks::stand_in().err(),
            no_awaits: crate::tasks::watch_wakers().err(),
            has_lines: self.lines.unwrap_or_else(|| switch("POLLCATCH_LINES", true)),
            started: clock::now(),
            ..Shared::default()
        });
        let (mut reader, quota) = (Reader::new(0), Quota::find());
        shared.note_gap(Gap::Blocked, !reader.can_see_blocked());
        let program = reader.program().unwrap_or_default();
        let process = ProcessV1 {
            run: shared.run,
            process_id: std::process::id(),
            cores: os::cores(),
            quota_millicores: quota.as_ref().map_or(0, |quota| quota.millicores),
            host: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into(),
            program: program.name().into(),
            build_id: (*program.build_id).into(),
        };

        // From here on, a failure drops the writer or its channel, and either stops the recording.
        let mut writer = Writer::start(Arc::clone(&shared), profiler, self.config(), process.clone())?;
        let (path, mut others) = (writer.path(), Vec::new());
        let mut sinks = self.start_sinks(&shared, &process, &mut writer, &mut others)?;
        let (recording, writer) = writer.spawn()?;
        sinks.push(Box::new(recording));
        let (output, messages) = mpsc::channel();
        let (takes_snapshots, its) = (self.takes_snapshots, Arc::clone(&shared));
        let dispatcher =
            shared.spawn("pollcatch-names", move || Dispatcher::run(its, &messages, sinks, quota, takes_snapshots))?;

        let queue = ENDED.get_or_init(|| crossbeam_queue::ArrayQueue::new(QUEUE_LEN));
        while queue.pop().is_some() {}
        Mailbox::prepare();
        shared.set_threshold(threshold);
        let (targets, its) = (self.targets.unwrap_or_else(|| switch("POLLCATCH_TARGETS", true)), Arc::clone(&shared));
        let watchdog = shared.spawn("pollcatch-watch", move || Watchdog::run(its, output, targets))?;
        crate::awaits::set_watching(shared.no_awaits.is_none().then(|| clock::Rate::get().ticks(SHORTEST_WAIT)));
        SETTINGS.set_catching(true);

        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| os::at_exit(stop_at_exit));
        *running = Some(Arc::clone(&shared));
        Ok(Catcher { shared, path, threads: Some(Threads { ours: [watchdog, dispatcher], writer, others }) })
    }

    /// Every sink but the recording. The threads that this starts go to `threads`.
    fn start_sinks(
        &mut self,
        shared: &Arc<Shared>,
        #[cfg_attr(not(feature = "upload"), allow(unused_variables))] process: &ProcessV1,
        writer: &mut Writer,
        threads: &mut Vec<std::thread::JoinHandle<()>>,
    ) -> Result<Vec<Box<dyn Sink>>, Error> {
        let mut sinks = std::mem::take(&mut self.sinks);
        sinks.push(Box::new(Counting::new(Arc::clone(shared))));
        #[cfg(feature = "metrics")]
        sinks.push(Box::new(super::sink::Metrics::default()));

        let mut listeners: Vec<Box<dyn Sink>> = Vec::new();
        #[cfg(feature = "tracing")]
        listeners.push(Box::new(super::sink::live::Log));
        listeners.extend(self.on_long_poll.take().into_iter().chain(self.on_wait.take()));
        if !listeners.is_empty() || self.on_error.is_some() {
            let (live, thread) = Live::start(shared, listeners, self.on_error.take(), self.reports_per_second)?;
            writer.errors = Some(live.channel.clone());
            threads.push(thread);
            sinks.push(Box::new(live));
        }

        let mut on_file: Vec<OnFile> = Vec::new();
        #[cfg(feature = "upload")]
        if let Some(destination) = self.upload.take() {
            let live = std::path::absolute(&self.path).unwrap_or_default();
            let (queue, thread) = super::sink::upload::start(shared, destination, process, &live)?;
            on_file.push(queue);
            threads.push(thread);
        }
        on_file.extend(self.on_file.take());
        if !on_file.is_empty() {
            let (files, thread) = Files::start(shared, on_file)?;
            writer.files = Some(files);
            threads.push(thread);
        }
        Ok(sinks)
    }
}
