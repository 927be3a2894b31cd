//! The process's one recording, and the commands that change it, under the command lock.

use crate::ffi::{self, os};
use crate::file::{Backup, Finished, JfrFile};
use crate::options::Options;
use crate::{Clock, Error, ErrorKind, LogLevel, Profiler, Status, rotation, signals};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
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
static BETWEEN_CHUNKS: AtomicBool = AtomicBool::new(false);

/// Whether a flush or a rotation is under way, during which the library drops samples.
pub fn is_between_chunks() -> bool {
    BETWEEN_CHUNKS.load(Ordering::Relaxed)
}

fn between_chunks<T>(switch: impl FnOnce() -> T) -> T {
    BETWEEN_CHUNKS.store(true, Ordering::SeqCst);
    let result = switch();
    BETWEEN_CHUNKS.store(false, Ordering::SeqCst);
    result
}

/// What a start does with a file that is already at its path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OldFile {
    Replace,
    Archive,
    /// Add to it, keeping the stored stacks: the `resume` action.
    Append,
}

pub(crate) struct Session {
    profiler: Profiler,
    state: MutexGuard<'static, State>,
    commands: asprof_sys::Guard,
}

pub(crate) fn not_running() -> Error {
    Error::new(ErrorKind::NotRunning, "the recording is not running: it was never started, or something stopped it")
}

impl Session {
    pub(crate) fn open(profiler: Profiler) -> Result<Session, Error> {
        let commands = asprof_sys::lock_commands()?;
        Ok(Session { profiler, state: STATE.lock().unwrap_or_else(PoisonError::into_inner), commands })
    }

    /// Runs a checked command. Each one resets the library's log, so each says where that goes.
    pub(crate) fn run(&self, command: &str) -> Result<String, Error> {
        let level = match self.state.log_level {
            LogLevel::Off => "none".into(),
            level => format!("{level:?}"),
        };
        os::with_sigio(|| {
            self.profiler.library.execute(&self.commands, &format!("log=stderr,loglevel={level},{command}"))
        })
    }

    /// Runs a command on a thread of its own. A flame graph recurses once a frame, more than the caller's stack may
    /// hold, and the threads that a start creates inherit this one's name.
    pub(crate) fn run_apart(&self, command: &str) -> Result<String, Error> {
        let failed =
            |cause: String| Error::new(ErrorKind::Io, format!("cannot run a thread for the profiler: {cause}"));
        thread::scope(|scope| {
            let builder = thread::Builder::new().name(LIBRARY_THREAD.into()).stack_size(16 << 20);
            let spawned =
                builder.spawn_scoped(scope, || self.run(command)).map_err(|error| failed(error.to_string()))?;
            spawned.join().unwrap_or_else(|_| Err(failed("it panicked".into())))
        })
    }

    /// Runs a command that may start or stop a recording without our knowledge.
    pub(crate) fn run_foreign(&mut self, command: &str) -> Result<String, Error> {
        let was_running = self.is_running();
        let output = self.run(command);
        if !was_running && self.is_running() {
            self.state.active = None;
            os::recording_started(&self.commands, None);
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
            os::recording_stopped(&self.commands);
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
        let items = options.render(self.profiler.version(), &os::kernel_release(), to_file)?;
        let signal = signals::pin(self.profiler.library, options)?;
        Ok([Some(items), signal].into_iter().flatten().collect::<Vec<_>>().join(","))
    }

    /// Returns the new recording's id, having fixed the signals in `options`.
    pub(crate) fn start(&mut self, options: &mut Options, path: Option<&Path>, old: OldFile) -> Result<u64, Error> {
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

        let backup = path.filter(|_| old == OldFile::Replace).and_then(Backup::take);
        let started = (|| {
            let file = match (path, old) {
                (None, _) => None,
                (Some(path), OldFile::Append) => Some(JfrFile::open_to_append(path)?),
                (Some(path), OldFile::Archive) => Some(rotation::archive(path).and_then(|_| JfrFile::open(path))?),
                (Some(path), OldFile::Replace) => Some(JfrFile::open(path)?),
            };
            self.state.last_shape = Some(shape);
            let command = format!("{},{items}", if old == OldFile::Append { "resume" } else { "start" });
            self.launch(&command, file.as_ref(), Self::run_apart)?;
            await_sampler(options);
            self.confirm(file.as_ref()).map(|()| file)
        })();
        if let Some(backup) = backup {
            backup.settle(started.is_ok());
        }
        let file = started?;

        if options.clock == Clock::Monotonic {
            ffi::restart_counters();
        }
        self.state.starts += 1;
        let id = self.state.starts;
        self.state.active = Some(Active { id, options: options.clone(), file, down: false });
        Ok(id)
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

    /// After a launch: guards the library's descriptor, and stops again if its first write failed.
    fn confirm(&self, file: Option<&JfrFile>) -> Result<(), Error> {
        let Some(jfr) = file else {
            os::recording_started(&self.commands, None);
            return Ok(());
        };
        let descriptor = os::other_descriptors(&jfr.file).into_iter().find(|&fd| os::close_on_exec(fd));
        os::recording_started(&self.commands, descriptor);
        jfr.check_started().inspect_err(|_| {
            let _ = self.halt("stop");
            jfr.discard_unchecked();
        })
    }

    fn halt(&self, command: &str) -> Result<String, Error> {
        let output = self.run(command);
        os::recording_stopped(&self.commands);
        output
    }

    /// Finishes the chunk. There is nothing to read back unless the file is ours.
    pub(crate) fn flush(&mut self) -> Result<Option<Finished>, Error> {
        match &self.state.active {
            Some(Active { down: true, .. }) => return Err(down()),
            Some(Active { file: None, .. }) => return Err(Error::invalid("the recording has no JFR file to flush")),
            _ => between_chunks(|| self.run("dump,jfr"))?,
        };
        self.state.active.as_mut().and_then(|active| active.file.as_mut()).map(|jfr| jfr.check(false)).transpose()
    }

    /// Runs a `stop` command. Returns its output, and the last chunks if the file is ours.
    pub(crate) fn stop(&mut self, command: &str) -> Result<(String, Option<Finished>), Error> {
        let active = self.state.active.take();
        if active.as_ref().is_some_and(|active| active.down) {
            return Err(down());
        }
        let output = self.halt(command)?;
        Ok((output, active.and_then(|active| active.file).map(|mut jfr| jfr.check(true)).transpose()?))
    }

    /// Moves our recording to a new file at `live`, and returns the old file's last chunks.
    pub(crate) fn rotate(&mut self, live: &Path) -> Result<Option<Finished>, Error> {
        let active = self.state.active.as_ref().ok_or_else(not_running)?;
        let (was_down, mut options) = (active.down, active.options.clone());
        // What can fail is done first, while the old file still records.
        let command = format!("start,{}", self.render(&mut options, true)?);
        let archived = rotation::archive(live)?;
        let new = JfrFile::open(live)?;
        let launched = between_chunks(|| {
            if !was_down {
                self.halt("stop")?;
            }
            // Only threads of ours rotate, so this one can lend its name. A new thread each time would leave the
            // library's megabyte of buffers in one malloc arena after another.
            os::with_thread_name(LIBRARY_THREAD, || self.launch(&command, Some(&new), Self::run))
        });
        let started = launched.map(|()| await_sampler(&options)).and_then(|()| self.confirm(Some(&new)));

        let active = self.state.active.as_mut().ok_or_else(not_running)?;
        active.down = started.is_err();
        let old = active.file.replace(new).filter(|_| !was_down);
        started?;
        self.state.starts += 1;
        old.map(|mut old| {
            old.path = archived.unwrap_or(old.path);
            old.check(true)
        })
        .transpose()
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
