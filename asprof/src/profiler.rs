//! The handle to the loaded library.

use crate::ffi::Library;
use crate::session::Session;
use crate::{
    Config, Error, ErrorKind, EventKey, Metrics, Recorder, Recording, SampleMark, Status, Version, command, execute,
};
use std::sync::OnceLock;

/// Proof that async-profiler is loaded and initialised. Every method may be called from any thread.
#[derive(Clone, Copy, Debug)]
pub struct Profiler {
    library: Library,
    version: Version,
}

impl Profiler {
    /// Finds and initialises the library, once. A failure lists each place tried, and can be retried.
    ///
    /// The places, in order: a copy already in the process; the file that `ASPROF_LIB` names, unless the process is
    /// set-uid; the copy that the `bundled` feature embeds; the system's search path.
    ///
    /// Loading is permanent. The library chains SIGSEGV, takes SIGIO unless the program handles it, and hooks
    /// `pthread_create` and `dlopen`.
    ///
    /// ```
    /// println!("async-profiler {}", asprof::Profiler::load()?.version());
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If no copy could be loaded, or in a forked child.
    pub fn load() -> Result<Profiler, Error> {
        static LOADED: OnceLock<Profiler> = OnceLock::new();
        asprof_sys::closed().map_or(Ok(()), Err)?;
        if let Some(profiler) = LOADED.get() {
            return Ok(*profiler);
        }
        let library = Library::load()?;
        let text = Session::open(library, Version::new(0, 0, 0))?.run("version")?;
        let version = Version::parse(&text).ok_or_else(|| {
            Error::new(ErrorKind::Library, format!("async-profiler gave an unknown version: {text:?}"))
        })?;
        Ok(*LOADED.get_or_init(|| Profiler { library, version }))
    }

    /// The library's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Starts recording. A process has one recording at a time.
    ///
    /// ```
    /// let recording = asprof::Profiler::load()?.start(&asprof::Config::in_memory())?;
    /// recording.stop()?;
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a recording is running, an option is out of range or not in this version, or the file cannot be written.
    pub fn start(&self, config: &Config) -> Result<Recording, Error> {
        Recording::new(self.start_recorder(config)?, config)
    }

    /// Starts a recording that the caller flushes and rotates. See [`Recorder`].
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start).
    pub fn start_recorder(&self, config: &Config) -> Result<Recorder, Error> {
        Recorder::start(self.library, self.version, config)
    }

    fn session(&self) -> Result<Session, Error> {
        Session::open(self.library, self.version)
    }

    /// Checks one of upstream's command strings, such as `start,wall=5ms,file=app.jfr`, runs it, and returns its
    /// output.
    ///
    /// What could crash, hang or mislead is refused by name, and left to
    /// [`execute_unchecked`](Self::execute_unchecked). Unlike upstream, stacks are walked by unwind tables unless
    /// `cstack` says otherwise, logs go to stderr, and `%t` in a file's name is in UTC.
    ///
    /// ```
    /// let profiler = asprof::Profiler::load()?;
    /// profiler.execute("start,event=cpu,interval=5ms")?;
    /// let stacks = profiler.execute("stop,collapsed")?;
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the command is malformed or refused, or the library fails it.
    pub fn execute(&self, command: &str) -> Result<String, Error> {
        let command = command::parse(command, self.version)?;
        execute::execute(self.session()?, command)
    }

    /// Passes a command to the library unchecked, and returns its output.
    ///
    /// Logs go to stderr unless the command says otherwise. A recording started here is not checked for failed
    /// writes, and its descriptor is inherited by child programs. `begin` and `end` take SIGTRAP for good.
    ///
    /// # Errors
    ///
    /// If the library fails the command.
    ///
    /// # Safety
    ///
    /// The command must not crash the loaded version of the library. Among those that do are `jfrsync`, `include`
    /// with no value, a `signal` that cannot be caught, and `begin` or `end` on code that is running.
    #[allow(unsafe_code)]
    pub unsafe fn execute_unchecked(&self, command: &str) -> Result<String, Error> {
        self.session()?.run_foreign(command)
    }

    /// Whether a recording is running.
    ///
    /// ```
    /// assert_eq!(asprof::Profiler::load()?.status()?, asprof::Status::Idle);
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the process is exiting, or is a forked child.
    pub fn status(&self) -> Result<Status, Error> {
        self.session()?.status()
    }

    /// The library's counters about itself. Needs 4.3.
    ///
    /// ```
    /// println!("{:?} samples", asprof::Profiler::load()?.metrics()?.samples());
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the library is older.
    pub fn metrics(&self) -> Result<Metrics, Error> {
        self.execute("metrics").map(|text| Metrics::parse(&text))
    }

    /// The samples of the running or last recording, as lines of `outer;inner COUNT`.
    ///
    /// An [in-memory](Config::in_memory) recording keeps them all. One with a file keeps only those since its last
    /// flush, and none once stopped.
    ///
    /// ```
    /// let profiler = asprof::Profiler::load()?;
    /// profiler.start(&asprof::Config::in_memory())?.stop()?;
    /// print!("{}", profiler.collapsed()?);
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If nothing has been recorded yet.
    pub fn collapsed(&self) -> Result<String, Error> {
        self.execute("dump,collapsed")
    }

    /// The same samples as [`collapsed`](Self::collapsed), as a self-contained HTML flame graph.
    ///
    /// ```
    /// let profiler = asprof::Profiler::load()?;
    /// profiler.start(&asprof::Config::in_memory())?.stop()?;
    /// assert!(profiler.flame_graph("Startup")?.contains("Startup"));
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If nothing has been recorded yet.
    pub fn flame_graph(&self, title: &str) -> Result<String, Error> {
        self.session()?.run_apart(&format!("dump,flamegraph,{}", command::title_item(title)))
    }

    /// Registers a custom event's name, of 1 to 1,024 bytes. Needs 4.1.
    ///
    /// The same name always gives the same key, and keys outlast recordings. Names are never freed.
    ///
    /// ```
    /// let key = asprof::Profiler::load()?.register_event("app.RetryV1")?;
    /// key.emit(b"attempt 2")?;
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the name is not valid, or the library is older.
    pub fn register_event(&self, name: &str) -> Result<EventKey, Error> {
        EventKey::register(self.library, name, "")
    }

    /// A value that changes when this thread is sampled, from the thread's first call on. `None` before 4.0, and in
    /// a forked child.
    ///
    /// It moves only while a JFR file is recorded. From 4.5, a flush can also move the flushing thread's.
    #[inline]
    pub fn sample_mark(&self) -> Option<SampleMark> {
        SampleMark::current()
    }
}
