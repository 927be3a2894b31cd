//! The process's one recording, and the commands that change it, under the command lock.

use crate::ffi::{self, Library, os};
use crate::file::{FinishedFile, JfrFile, OldFile};
use crate::options::Options;
use crate::{Clock, Error, ErrorKind, LogLevel, Status, Version, signals};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

const LIBRARY_THREAD: &str = "async-profiler";

struct State {
    active: Option<Active>,
    starts: u64,
    /// Whether the last start had a file, and whether it kept threads apart. Its stacks stay stored in that shape.
    last_shape: Option<(bool, bool)>,
    log_level: LogLevel,
}

/// A recording that this crate started.
struct Active {
    id: u64,
    options: Options,
    file: Option<JfrFile>,
    /// A rotation stopped the library and could not start it again. The next rotation tries again.
    down: bool,
}

static STATE: Mutex<State> = Mutex::new(State { active: None, starts: 0, last_shape: None, log_level: LogLevel::Warn });

pub(crate) struct Session {
    library: Library,
    version: Version,
    state: MutexGuard<'static, State>,
    commands: asprof_sys::CommandLock,
}

pub(crate) fn not_running() -> Error {
    Error::new(ErrorKind::NotRunning, "the recording is not running: it was never started, or something stopped it")
}

impl Session {
    pub(crate) fn open(library: Library, version: Version) -> Result<Session, Error> {
        let commands = asprof_sys::CommandLock::take()?;
        Ok(Session { library, version, state: STATE.lock().unwrap_or_else(PoisonError::into_inner), commands })
    }

    /// Runs a checked command. Each one resets the library's log, so each says where that goes.
    pub(crate) fn run(&self, command: &str) -> Result<String, Error> {
        let level = match self.state.log_level {
            LogLevel::Off => "none".into(),
            level => format!("{level:?}"),
        };
        let execute = || self.library.execute(&self.commands, &format!("log=stderr,loglevel={level},{command}"));
        // The library's threads inherit this mask, and only the wall-clock sampler needs a signal.
        let may_sample_walls = command.contains("wall") || command.starts_with("stop");
        os::without_signals(|| if may_sample_walls { os::with_sigio(execute) } else { execute() })
    }

    /// Runs a command on a thread of its own. A flame graph recurses once a frame, more than the caller's stack may
    /// hold, and the threads that a start creates inherit this one's name.
    pub(crate) fn run_apart(&self, command: &str) -> Result<String, Error> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Io, format!("cannot run a thread for the profiler: {cause}"))
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().name(LIBRARY_THREAD.into()).stack_size(16 << 20);
            let spawned = os::without_signals(|| builder.spawn_scoped(scope, || self.run(command)))
                .map_err(|error| failed(&error).caused_by(error))?;
            spawned.join().unwrap_or_else(|_| Err(failed(&"it panicked")))
        })
    }

    /// Runs a command that may start or stop a recording without our knowledge.
    pub(crate) fn run_foreign(&mut self, command: &str) -> Result<String, Error> {
        let was_running = self.is_running();
        if command.contains("begin=") || command.contains("end=") {
            os::lend_sigtrap();
        }
        let output = self.run(command);
        if !was_running && self.is_running() {
            self.state.active = None;
            self.commands.set_recording(true);
        }
        output
    }

    pub(crate) fn set_log_level(&mut self, level: LogLevel) {
        self.state.log_level = level;
    }

    pub(crate) fn status(&self) -> Result<Status, Error> {
        Status::parse(&self.run("status")?)
    }

    /// Asks the library, and forgets a recording of ours that someone else has stopped.
    pub(crate) fn is_running(&mut self) -> bool {
        let running = matches!(self.status(), Ok(Status::Running { .. }));
        if !running {
            self.state.active.take_if(|active| !active.down);
            self.commands.set_recording(false);
        }
        running
    }

    /// Fails unless the recording with this id is still the process's.
    pub(crate) fn claim(mut self, id: u64) -> Result<Session, Error> {
        let running = self.is_running();
        match &self.state.active {
            Some(active) if active.id == id && active.down != running => Ok(self),
            _ => Err(not_running()),
        }
    }

    /// `None` unless the recording is ours, and `Some(None)` if that one is in memory.
    pub(crate) fn our_file(&self) -> Option<Option<&JfrFile>> {
        self.state.active.as_ref().map(|active| active.file.as_ref())
    }

    /// Checks the options, fixes their signals, and writes them.
    pub(crate) fn render(&self, options: &mut Options, to_file: bool) -> Result<String, Error> {
        let items = options.render(self.version, &os::kernel_release(), to_file)?;
        let signal = signals::pin(self.library, options)?;
        Ok([Some(items), signal].into_iter().flatten().collect::<Vec<_>>().join(","))
    }

    /// Returns the new recording's id and the old file that it archived, having fixed the signals in `options`.
    pub(crate) fn start(
        &mut self,
        options: &mut Options,
        path: Option<&Path>,
        old: OldFile,
    ) -> Result<(u64, Option<FinishedFile>), Error> {
        let items = self.render(options, path.is_some())?;
        if self.is_running() || self.state.active.is_some() {
            let message = "a recording is already running, and a process has one at a time; stop that one first";
            return Err(Error::new(ErrorKind::AlreadyRunning, message));
        }
        let shape = (path.is_some(), options.threads);
        if old == OldFile::Append && self.state.last_shape.is_some_and(|last| last != shape) {
            return Err(Error::refused("resume", "the last recording differed in `jfr` or `threads`; use `start`"));
        }
        self.set_log_level(options.log_level);

        os::set_events_only(false);
        let (file, moved) = path.map(|path| JfrFile::claim(path, old)).transpose()?.unzip();
        self.state.last_shape = Some(shape);
        let command = format!("{},{items}", if old == OldFile::Append { "resume" } else { "start" });
        let launched = self.launch(&command, file.as_ref(), Self::run_apart);
        let started = launched.map(|()| await_sampler(options)).and_then(|()| self.confirm(file.as_ref()));
        let moved = moved.and_then(|moved| moved.settle(started.is_ok()));
        started?;

        if options.clock == Clock::Monotonic {
            ffi::restart_counters();
        }
        os::set_events_only(options.is_idle());
        self.state.starts += 1;
        let id = self.state.starts;
        self.state.active = Some(Active { id, options: options.clone(), file, down: false });
        Ok((id, moved))
    }

    fn launch(
        &self,
        command: &str,
        file: Option<&JfrFile>,
        run: fn(&Self, &str) -> Result<String, Error>,
    ) -> Result<(), Error> {
        let Some(jfr) = file else { return run(self, command).map(drop) };
        let untouched = jfr.stamp();
        let started = run(self, &format!("{command},file={}", os::plain_name(&jfr.file)));
        if started.is_err() && jfr.stamp() != untouched {
            jfr.discard_unchecked();
        }
        started.map(drop)
    }

    /// After a launch: stops again if its first write failed.
    fn confirm(&self, file: Option<&JfrFile>) -> Result<(), Error> {
        self.commands.set_recording(true);
        let Some(jfr) = file else { return Ok(()) };
        jfr.check_writes().inspect_err(|_| {
            let _ = self.halt("stop");
            jfr.discard_unchecked();
        })
    }

    fn halt(&self, command: &str) -> Result<String, Error> {
        let output = self.run(command);
        self.commands.set_recording(false);
        output
    }

    /// Finishes the chunk.
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        match &self.state.active {
            Some(Active { down: true, .. }) => return Err(down()),
            Some(Active { file: None, .. }) => return Err(Error::invalid("the recording has no JFR file to flush")),
            _ => self.run("dump,jfr")?,
        };
        self.state.active.as_mut().and_then(|active| active.file.as_mut()).map_or(Ok(()), JfrFile::check)
    }

    /// Runs a `stop` command. Returns its output, and the file if it is ours.
    pub(crate) fn stop(&mut self, command: &str) -> Result<(String, Option<FinishedFile>), Error> {
        let active = self.state.active.take();
        os::set_events_only(false);
        if active.as_ref().is_some_and(|active| active.down) {
            return Err(down());
        }
        let output = self.halt(command)?;
        let mut file = active.and_then(|active| active.file);
        file.as_mut().map_or(Ok(()), JfrFile::check)?;
        Ok((output, file.and_then(JfrFile::finish)))
    }

    /// Moves our recording to a new file at `live`. The files that this finishes go to `finished`, even on a failure.
    pub(crate) fn rotate(&mut self, live: &Path, finished: &mut Vec<FinishedFile>) -> Result<(), Error> {
        let active = self.state.active.as_ref().ok_or_else(not_running)?;
        let (was_down, mut options) = (active.down, active.options.clone());
        // What can fail is done first, while the old file still records.
        let command = format!("start,{}", self.render(&mut options, true)?);
        let mut old = self.state.active.as_mut().and_then(|active| active.file.as_mut());
        old.as_mut().map_or(Ok(()), |old| old.step_aside(live))?;
        let (new, moved) = JfrFile::claim(live, OldFile::Archive)?;
        if let Some(old) = &old {
            new.inherit_mode(&old.path);
        }
        finished.extend(moved.settle(true));
        if !was_down {
            self.halt("stop")?;
        }
        let old = self.state.active.as_mut().and_then(|active| active.file.take()).filter(|_| !was_down);
        let was_whole = old.map_or(Ok(()), |mut old| {
            let checked = old.check();
            finished.extend(old.finish());
            checked
        });
        // The caller lends its name to the library's threads. A new thread each time would leave the library's
        // megabyte of buffers in one malloc arena after another.
        let new = new.restarted();
        let launched = os::with_thread_name(LIBRARY_THREAD, || self.launch(&command, Some(&new), Self::run));
        let started = launched.map(|()| await_sampler(&options)).and_then(|()| self.confirm(Some(&new)));

        let active = self.state.active.as_mut().ok_or_else(not_running)?;
        (active.down, active.file) = (started.is_err(), Some(new));
        started?;
        self.state.starts += 1;
        was_whole
    }

    /// Counts the starts and rotations that succeeded.
    pub(crate) fn files_started(&self) -> u64 {
        self.state.starts
    }
}

/// A stop sends the wall-clock sampler one signal, and if that comes before the sampler's sleep, waits out the whole
/// interval. The sampler is awake mostly just after a start, so with a long interval, wait for it to fall asleep.
fn await_sampler(options: &Options) {
    let mut asleep = 0;
    for _ in 0..10_000 {
        if asleep == 3 || options.wall.is_none_or(|interval| interval <= Duration::from_secs(1)) {
            return;
        }
        thread::sleep(Duration::from_micros(300));
        asleep = if os::is_any_thread_awake(LIBRARY_THREAD) { 0 } else { asleep + 1 };
    }
}

fn down() -> Error {
    Error::new(
        ErrorKind::Io,
        "nothing is being recorded, because a new file could not be started; the disk may be full",
    )
}
