//! What to record, and where.

use crate::options::Options;
use crate::{Clock, CpuEngine, LogLevel, Rotation, StackWalk};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The settings of a recording, for [`Profiler::start`](crate::Profiler::start), which checks them.
///
/// With nothing selected, it samples the CPU every 10 ms. An option that the loaded version of the library lacks is
/// an error that names the version needed.
///
/// ```
/// use std::time::Duration;
///
/// let config = asprof::Config::in_memory().cpu(Duration::from_millis(5)).stack_depth(256);
/// asprof::Profiler::load()?.start(&config)?.stop()?;
/// # Ok::<(), asprof::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) path: Option<PathBuf>,
    pub(crate) options: Options,
    pub(crate) rotation: Option<Rotation>,
    pub(crate) on_file: Option<OnFile>,
}

/// The callback of [`Config::on_file`].
#[derive(Clone)]
pub(crate) struct OnFile(pub(crate) Arc<AssertUnwindSafe<Box<Callback>>>);

type Callback = dyn Fn(&Path) + Send + Sync;

impl std::fmt::Debug for OnFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl Config {
    /// Records to a JFR file at any path. An existing file is replaced, unless the recording [rotates](Self::rotate).
    ///
    /// If another process is recording there, its file is left alone, and this one gets `STEM.UTC-TIME.jfr` beside it.
    pub fn new(path: impl AsRef<Path>) -> Config {
        Config { path: Some(path.as_ref().into()), ..Config::in_memory() }
    }

    /// Records to no file, for [`collapsed`](crate::Profiler::collapsed) and
    /// [`flame_graph`](crate::Profiler::flame_graph). It can sample one kind of event, and holds no custom events.
    pub fn in_memory() -> Config {
        Config { path: None, options: Options::default(), rotation: None, on_file: None }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Config {
        change(&mut self.options);
        self
    }

    /// Records to this file instead.
    pub fn file(self, path: impl AsRef<Path>) -> Config {
        Config { path: Some(path.as_ref().into()), ..self }
    }

    /// Samples nothing unless something is selected, so that the file holds only custom events and no thread is ever
    /// interrupted.
    pub fn events_only(self) -> Config {
        self.with(|options| options.events_only = true)
    }

    /// Samples a thread each time it has used this much CPU: 100 µs to 24 h.
    pub fn cpu(self, interval: Duration) -> Config {
        self.with(|options| options.cpu = Some(interval))
    }

    /// Chooses what drives [`cpu`](Self::cpu).
    pub fn cpu_engine(self, engine: CpuEngine) -> Config {
        self.with(|options| options.cpu_engine = engine)
    }

    /// Samples every `period` occurrences of a perf event, instead of by CPU time.
    ///
    /// The name is `page-faults`, `context-switches`, a hardware event such as `cycles` or `cache-misses`, or a raw
    /// one such as `r01c2`. A period so short that the thread could do nothing but take samples is an error.
    pub fn perf_event(self, name: &str, period: u64) -> Config {
        self.with(|options| options.perf_event = Some((name.into(), Some(period))))
    }

    /// Counts perf events in user space only, which unprivileged processes may do.
    pub fn perf_user_only(self, on: bool) -> Config {
        self.with(|options| options.user_only = on)
    }

    /// Counts perf events on one CPU only.
    pub fn perf_target_cpu(self, cpu: u32) -> Config {
        self.with(|options| options.target_cpu = Some(cpu))
    }

    /// Adds a frame that names the CPU to each perf sample. Needs 4.1.
    pub fn perf_record_cpu(self, on: bool) -> Config {
        self.with(|options| options.record_cpu = on)
    }

    /// Samples every thread, running or not, at this interval: 100 µs to 24 h.
    pub fn wall(self, interval: Duration) -> Config {
        self.with(|options| options.wall = Some(interval))
    }

    /// Whether a sleeping thread is left alone and its wall samples are written as one batch. On by default.
    pub fn wall_batching(self, on: bool) -> Config {
        self.with(|options| options.no_batch = !on)
    }

    /// Takes wall samples of these threads only, by kernel thread id. Up to 4.5.
    pub fn wall_threads(self, thread_ids: impl IntoIterator<Item = u32>) -> Config {
        self.with(|options| options.filter = Some(thread_ids.into_iter().take(Options::MAX_FILTER + 1).collect()))
    }

    /// Takes wall samples only of threads with this name, which may start or end with `*`. Calls add up. Needs 4.6.
    pub fn wall_threads_named(self, pattern: &str) -> Config {
        self.with(|options| options.thread_names.push(("ithread", pattern.into())))
    }

    /// Takes no wall samples of threads with this name, which may start or end with `*`. Calls add up. Needs 4.6.
    pub fn wall_threads_except(self, pattern: &str) -> Config {
        self.with(|options| options.thread_names.push(("xthread", pattern.into())))
    }

    /// Samples `malloc` once in this many bytes. 0 records every call.
    pub fn native_memory(self, bytes: u64) -> Config {
        self.with(|options| options.native_memory = Some(bytes))
    }

    /// Whether [`native_memory`](Self::native_memory) records every `free` too. On by default.
    pub fn native_frees(self, on: bool) -> Config {
        self.with(|options| options.no_free = !on)
    }

    /// Samples waits for pthread mutexes and read-write locks, once in this much waiting. Needs 4.3.
    ///
    /// Rust's own locks use futexes directly, so they do not show.
    pub fn native_locks(self, interval: Duration) -> Config {
        self.with(|options| options.native_locks = Some(interval))
    }

    /// Records the machine's busiest processes at this interval, in whole seconds. Needs 4.2.
    pub fn process_stats(self, interval: Duration) -> Config {
        self.with(|options| options.process_stats = Some(interval))
    }

    /// Chooses how stacks are walked.
    pub fn stack_walk(self, walk: StackWalk) -> Config {
        self.with(|options| options.stack_walk = Some(walk))
    }

    /// The most frames kept of a stack: 1 to 16,384, and 2,048 by default.
    pub fn stack_depth(self, frames: u32) -> Config {
        self.with(|options| options.stack_depth = Some(frames))
    }

    /// Adds the address of the sampled instruction to each stack.
    pub fn instruction_address(self, on: bool) -> Config {
        self.with(|options| options.pc_address = on)
    }

    /// Adds the thread's scheduling policy to each stack.
    pub fn scheduling_policy(self, on: bool) -> Config {
        self.with(|options| options.sched = on)
    }

    /// Keeps threads apart in an [in-memory](Self::in_memory) profile. A file always does.
    pub fn by_thread(self, on: bool) -> Config {
        self.with(|options| options.threads = on)
    }

    /// The most memory for stored stacks, in bytes: at least 10 MiB. Needs 4.4.
    pub fn memory_limit(self, bytes: u64) -> Config {
        self.with(|options| options.memory_limit = Some(bytes))
    }

    /// Chooses the clock.
    pub fn clock(self, clock: Clock) -> Config {
        self.with(|options| options.clock = clock)
    }

    /// Has the library finish a chunk at this size: at least 256 KiB, and 100 MiB by default. 0 means never.
    pub fn chunk_size(self, bytes: u64) -> Config {
        self.with(|options| options.chunk_size = Some(bytes))
    }

    /// Has the library finish a chunk at this age: at least 5 whole seconds, and 1 h by default. 0 means never.
    pub fn chunk_time(self, age: Duration) -> Config {
        self.with(|options| options.chunk_time = Some(age))
    }

    /// Whether the file describes the OS and the CPU. On by default.
    pub fn system_info(self, on: bool) -> Config {
        self.with(|options| options.omit(Options::SYSTEM_INFO, !on))
    }

    /// Whether the file lists the loaded libraries. On by default.
    pub fn library_list(self, on: bool) -> Config {
        self.with(|options| options.omit(Options::LIBRARY_LIST, !on))
    }

    /// Whether the file gets the CPU load every second. On by default.
    pub fn cpu_load(self, on: bool) -> Config {
        self.with(|options| options.omit(Options::CPU_LOAD, !on))
    }

    /// The signal for CPU and perf samples. By default SIGPROF, or the next that the program does not handle.
    pub fn cpu_signal(self, signal: i32) -> Config {
        self.with(|options| options.cpu_signal = Some(signal))
    }

    /// The signal for wall samples. By default SIGVTALRM, or the next that the program does not handle.
    pub fn wall_signal(self, signal: i32) -> Config {
        self.with(|options| options.wall_signal = Some(signal))
    }

    /// Chooses which of the library's messages go to stderr. None ever goes to stdout.
    pub fn log_level(self, level: LogLevel) -> Config {
        self.with(|options| options.log_level = level)
    }

    /// Rotates the file, on a thread of its own.
    pub fn rotate(mut self, rotation: Rotation) -> Config {
        self.rotation = Some(rotation);
        self
    }

    /// The rotation, if there is one.
    pub fn rotation(&self) -> Option<Rotation> {
        self.rotation
    }

    /// Calls back with each finished file: at each rotation, at the stop, and for an old file that the start moved
    /// aside. The disk budget leaves the file alone until the call returns, and the next rotation waits for that.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("app.jfr");
    /// let config = asprof::Config::new(path).on_file(|file| println!("finished {}", file.display()));
    /// asprof::Profiler::load()?.start(&config)?.stop()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn on_file(mut self, callback: impl Fn(&Path) + Send + Sync + 'static) -> Config {
        self.on_file = Some(OnFile(Arc::new(AssertUnwindSafe(Box::new(callback)))));
        self
    }
}
