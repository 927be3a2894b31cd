//! Starts a `Catcher`'s threads, and gives each what it needs.

use super::builder::CatcherBuilder;
use super::running::{Catcher, Handle, RUNNING, Threads, stop_at_exit};
use crate::capture::{SampleBuffer, ThreadReader};
use crate::clock::{self, Rate};
use crate::environment::switch;
use crate::export::sink::files::{Files, OnFile};
use crate::export::sink::live::Live;
use crate::export::sink::recording::RecordingWriter;
use crate::export::sink::{Counting, Sink};
use crate::export::{Dispatcher, Inlet, Quota};
use crate::hot_path::{SETTINGS, SHARED_EVENTS, polls};
use crate::snapshots::{ProfileReader, SnapshotScheduler, WaitTotals};
use crate::state::{Run, SHORTEST_WAIT, SharedCounters, threads};
use crate::sync::lock;
use crate::watchdog::{Outlet, Watchdog};
use crate::{measure, os, patch};
use asprof::{Clock, Config, Error, ErrorKind, Profiler};
use pollcatch_analysis::text::check_threshold;
use pollcatch_format::{Gap, ProcessV1};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Once, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

/// Stacks and tables count against `ulimit -d` even where they are untouched, and the library crashes if one is refused.
const LEAST_SPARE_MEMORY: u64 = 128 << 20;

fn check_memory() -> Result<(), Error> {
    let Some(spare) = os::spare_memory().filter(|&spare| spare < LEAST_SPARE_MEMORY) else { return Ok(()) };
    let (spare, least) = (spare >> 20, LEAST_SPARE_MEMORY >> 20);
    let message = format!(
        "the process's limit on memory leaves {spare} MiB, and recording is safe only with {least}; raise `ulimit -d` or \
         `ulimit -v`"
    );
    Err(Error::new(ErrorKind::Io, message))
}

/// The links from the watchdog to the dispatcher.
fn links() -> (Outlet, Inlet) {
    let (sender, receiver) = mpsc::channel();
    let in_flight = Arc::new(AtomicU64::new(0));
    let outlet = Outlet { messages: sender, in_flight: Arc::clone(&in_flight), wait_totals: Arc::default() };
    (outlet, Inlet { messages: receiver, in_flight })
}

/// From here on, polls are timed and awaits are noted. They wait in queues until the watchdog runs.
fn begin_timing(run: &Run) {
    polls::prepare_queue();
    SampleBuffer::prepare();
    run.set_threshold(run.threshold());
    if run.no_awaits.is_none() {
        os::prepare_reserve();
        SHARED_EVENTS.prepare();
        SETTINGS.watch_awaits(Rate::get().ticks(SHORTEST_WAIT));
    }
    SETTINGS.set_catching(true);
}

fn spawn_watchdog(handle: &Handle, outlet: Outlet) -> Result<JoinHandle<()>, Error> {
    let (run, control) = (Arc::clone(&handle.run), Arc::clone(&handle.control));
    threads::spawn("pollcatch-watch", move || Watchdog::run(run, control, outlet))
}

fn publish(handle: &Handle, running: &mut Option<Handle>) {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| os::at_exit(stop_at_exit));
    *running = Some(handle.clone());
}

/// The threads behind the watchdog.
struct Exporting {
    path: PathBuf,
    dispatcher: JoinHandle<()>,
    writer: JoinHandle<Result<(), Error>>,
    others: Vec<JoinHandle<()>>,
}

impl CatcherBuilder {
    /// Loads async-profiler and starts recording. The file can be read as soon as this returns.
    ///
    /// It blocks while the library reads the program's symbols, so call it before the runtime starts.
    ///
    /// # Errors
    ///
    /// If the library cannot be loaded, the file cannot be written, a setting is out of range, or the process already
    /// has a recording.
    pub fn start(mut self) -> Result<Catcher, Error> {
        self.check()?;
        let profiler = Profiler::load()?;
        let mut running = lock(&RUNNING);
        if running.is_some() {
            let message = "a Catcher is already running, and a process has one at a time";
            return Err(Error::new(ErrorKind::AlreadyRunning, message));
        }
        let handle = self.new_handle();
        let (outlet, inlet) = links();
        // If a later step fails, the outlet is dropped, and that ends these threads.
        let Exporting { path, dispatcher, writer, others } =
            self.start_export(&handle, profiler, inlet, Arc::clone(&outlet.wait_totals), ProfileReader::new())?;
        begin_timing(&handle.run);
        let watchdog = spawn_watchdog(&handle, outlet).inspect_err(|_| handle.end_timing())?;
        publish(&handle, &mut running);
        Ok(Catcher { handle, path, threads: Some(Threads { watchdog, dispatcher, writer, others }) })
    }

    /// Checks the settings, and fills in from the environment those that the program has not chosen.
    fn check(&mut self) -> Result<(), Error> {
        check_threshold(self.threshold).map_err(|problem| Error::new(ErrorKind::InvalidInput, problem))?;
        check_memory()?;
        clock::warn_of_unknown_choice();
        self.direct_signal.get_or_insert_with(|| switch("POLLCATCH_SIGNAL", false));
        self.lines.get_or_insert_with(|| switch("POLLCATCH_LINES", true));
        self.targets.get_or_insert_with(|| switch("POLLCATCH_TARGETS", true));
        Ok(())
    }

    /// Patches Tokio's vtables, unless that has been done.
    fn new_handle(&self) -> Handle {
        let (no_vtables, wakers) = (patch::hook_tasks().err(), patch::hook_wakers());
        let run = Run {
            id: RandomState::new().hash_one((std::process::id(), SystemTime::now())),
            started: clock::now(),
            no_vtables,
            sees_children: wakers == Ok(true),
            // Under `run`, the program has no `measure` of ours.
            sees_measured: wakers.is_ok() && (patch::is_preloaded() || patch::hook_own_child(&measure::sample_waker())),
            no_awaits: wakers.err(),
            has_lines: self.lines == Some(true),
            has_targets: self.targets == Some(true),
            direct_signal: self.direct_signal == Some(true),
            threshold_ns: AtomicU64::new(self.threshold.as_nanos() as u64),
            gaps: Default::default(),
        };
        Handle::new(run)
    }

    fn config(&mut self) -> Config {
        let config = self.sampling.take().unwrap_or_else(|| Config::in_memory().cpu_load(false)).events_only();
        let rotation = self.rotation.or(config.rotation()).unwrap_or_default();
        // Only the writer finishes chunks.
        let config = config.file(&self.path).rotate(rotation).chunk_size(0).chunk_time(Duration::ZERO);
        if clock::is_monotonic() { config.clock(Clock::Monotonic) } else { config }
    }

    fn start_export(
        &mut self,
        handle: &Handle,
        profiler: Profiler,
        inlet: Inlet,
        wait_totals: Arc<Mutex<WaitTotals>>,
        profile: ProfileReader,
    ) -> Result<Exporting, Error> {
        let Handle { run, counters, .. } = handle;
        let (mut reader, quota) = (ThreadReader::new(0), Quota::find());
        if !reader.can_see_blocked() {
            run.gaps.add(Gap::Blocked);
        }
        let program = reader.program().unwrap_or_default();
        let process = ProcessV1 {
            run: run.id,
            process_id: std::process::id(),
            cores: os::cores(),
            quota_millicores: quota.as_ref().map_or(0, |quota| quota.millicores),
            host: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into(),
            program: program.name().into(),
            build_id: (*program.build_id).into(),
        };

        // From here on, a failure drops the writer or its channel, and either stops the recording.
        let is_writing = handle.is_writing.clone();
        let mut writer = RecordingWriter::start(
            Arc::clone(run),
            counters.clone(),
            is_writing,
            profiler,
            self.config(),
            process.clone(),
        )?;
        let (path, mut others) = (writer.path(), Vec::new());
        let mut sinks = self.start_live_sinks(counters, &mut writer, &mut others)?;
        self.start_file_sinks(handle, &process, &mut writer, &mut others)?;
        let is_draft_too_large = Arc::clone(&writer.is_draft_too_large);
        let (recording, writer) = writer.spawn()?;
        sinks.push(Box::new(recording));

        let mut snapshots = None;
        if self.takes_snapshots && run.no_awaits.is_none() {
            let (run, end_of_main) = (Arc::clone(run), handle.end_of_main.clone());
            snapshots = Some(SnapshotScheduler::new(run, wait_totals, end_of_main, profile, is_draft_too_large));
        }
        let (run, counters) = (Arc::clone(run), counters.clone());
        let dispatch = move || Dispatcher::new(run, counters, sinks, quota, snapshots).run(&inlet);
        Ok(Exporting { path, dispatcher: threads::spawn("pollcatch-names", dispatch)?, writer, others })
    }

    /// Every sink but the recording. A thread that this starts goes to `threads`.
    fn start_live_sinks(
        &mut self,
        counters: &SharedCounters,
        writer: &mut RecordingWriter,
        threads: &mut Vec<JoinHandle<()>>,
    ) -> Result<Vec<Box<dyn Sink>>, Error> {
        let mut sinks = std::mem::take(&mut self.sinks);
        sinks.push(Box::new(Counting::new(counters.clone())));
        #[cfg(feature = "metrics")]
        sinks.push(Box::new(crate::export::sink::Metrics::default()));

        let mut listeners: Vec<Box<dyn Sink>> = Vec::new();
        #[cfg(feature = "tracing")]
        listeners.push(Box::new(crate::export::sink::live::Log));
        listeners.extend(self.on_long_poll.take());
        listeners.extend(self.on_wait.take());
        if !listeners.is_empty() || self.on_error.is_some() {
            let (live, thread) = Live::start(counters, listeners, self.on_error.take(), self.reports_per_second)?;
            writer.errors = Some(live.channel.clone());
            threads.push(thread);
            sinks.push(Box::new(live));
        }
        Ok(sinks)
    }

    /// Whatever takes the finished files. The threads that this starts go to `threads`.
    fn start_file_sinks(
        &mut self,
        handle: &Handle,
        #[cfg_attr(not(feature = "upload"), allow(unused_variables))] process: &ProcessV1,
        writer: &mut RecordingWriter,
        threads: &mut Vec<JoinHandle<()>>,
    ) -> Result<(), Error> {
        let mut on_file: Vec<OnFile> = Vec::new();
        #[cfg(feature = "upload")]
        if let Some(destination) = self.upload.take() {
            let live = std::path::absolute(&self.path).unwrap_or_default();
            let is_uploading = handle.is_uploading.clone();
            let (queue, thread) =
                crate::export::sink::upload::start(&handle.counters, is_uploading, destination, process, &live)?;
            on_file.push(queue);
            threads.push(thread);
        }
        on_file.extend(self.on_file.take());
        if !on_file.is_empty() {
            let (files, thread) = Files::start(&handle.counters, on_file)?;
            writer.files = Some(files);
            threads.push(thread);
        }
        Ok(())
    }
}

/// Does the slow part of [`start_in_background`] that needs no thread and no signal, and so can be done before `main`.
#[cfg(supported)]
pub(crate) fn warm_up(builder: &mut CatcherBuilder) -> Result<(), Error> {
    builder.check()?;
    clock::now();
    // A failure here costs only the awaits, and the recording says why.
    let _ = patch::hook_wakers();
    polls::prepare_queue();
    Rate::calibrated();
    Ok(())
}

/// Begins to time polls at once, and loads async-profiler on another thread. That thread then calls `done`.
///
/// The process's exit stops the `Catcher`.
#[cfg(supported)]
pub(crate) fn start_in_background(
    mut builder: CatcherBuilder,
    done: impl FnOnce(Result<(), Error>) + Send + 'static,
) -> Result<(), Error> {
    let (handle, profile) = (builder.new_handle(), ProfileReader::new());
    begin_timing(&handle.run);
    let its = handle.clone();
    let start = move || {
        let (outlet, inlet) = links();
        let wait_totals = Arc::clone(&outlet.wait_totals);
        let started = spawn_watchdog(&its, outlet)
            .and_then(|_| Profiler::load())
            .and_then(|profiler| builder.start_export(&its, profiler, inlet, wait_totals, profile));
        match &started {
            Ok(_) => publish(&its, &mut lock(&RUNNING)),
            Err(_) => its.end_timing(),
        }
        done(started.map(drop));
    };
    threads::spawn("pollcatch-start", start).map(drop).inspect_err(|_| handle.end_timing())
}
