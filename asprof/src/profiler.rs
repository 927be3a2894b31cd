//! The handle to the loaded library.

use crate::ffi::Library;
use crate::session::Session;
use crate::{Config, Error, ErrorKind, EventKey, Metrics, Recording, SampleMark, Status, Version, command, execute};
use std::sync::OnceLock;

/// Proof that async-profiler is loaded and initialised. Every method may be called from any thread.
#[derive(Clone, Copy, Debug)]
pub struct Profiler {
    pub(crate) library: Library,
    version: Version,
}

impl Profiler {
    /// Finds and initialises the library, once. A failure lists each place tried, and can be retried.
    ///
    /// The places, in order: a copy already in the process; the file that `ASPROF_LIB` names, unless the process is
    /// set-uid; the copy that the `bundled` feature embeds; the system's search path.
    ///
    /// Loading is permanent. The library swallows SIGTRAP, chains SIGSEGV, takes SIGIO unless the program handles
    /// it, and hooks `pthread_create` and `dlopen`, after which `dlopen` ignores the executable's RUNPATH.
    pub fn load() -> Result<Profiler, Error> {
        static LOADED: OnceLock<Profiler> = OnceLock::new();
        asprof_sys::closed().map_or(Ok(()), Err)?;
        if let Some(profiler) = LOADED.get() {
            return Ok(*profiler);
        }
        let library = Library::load()?;
        let text = Session::open(Profiler { library, version: Version::new(0, 0, 0) })?.run("version")?;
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
    pub fn start(&self, config: &Config) -> Result<Recording, Error> {
        Recording::start(*self, config)
    }

    /// Checks one of upstream's command strings, such as `start,wall=5ms,file=app.jfr`, runs it, and returns its
    /// output.
    ///
    /// What could crash, hang or mislead is refused by name, and left to
    /// [`execute_unchecked`](Self::execute_unchecked). Unlike upstream, stacks are walked by unwind tables unless
    /// `cstack` says otherwise, logs go to stderr, and `%t` in a file's name is in UTC.
    pub fn execute(&self, command: &str) -> Result<String, Error> {
        execute::execute(*self, command::parse(command, self.version)?)
    }

    /// Whether a recording is running.
    pub fn status(&self) -> Result<Status, Error> {
        Session::open(*self)?.status()
    }

    /// The library's counters about itself. Needs 4.3.
    pub fn metrics(&self) -> Result<Metrics, Error> {
        self.execute("metrics").map(|text| Metrics::parse(&text))
    }

    /// The samples of the running or last recording, as lines of `outer;inner COUNT`.
    ///
    /// An [in-memory](Config::in_memory) recording keeps them all. One with a file keeps only those since its last
    /// flush, and none once stopped.
    pub fn collapsed(&self) -> Result<String, Error> {
        self.execute("dump,collapsed")
    }

    /// The same samples as [`collapsed`](Self::collapsed), as a self-contained HTML flame graph.
    pub fn flame_graph(&self, title: &str) -> Result<String, Error> {
        Session::open(*self)?.run_apart(&format!("dump,flamegraph,{}", command::title_item(title)))
    }

    /// Registers a custom event's name, of 1 to 1,024 bytes. Needs 4.1.
    ///
    /// The same name always gives the same key, and keys outlast recordings. Names are never freed.
    pub fn register_event(&self, name: &str) -> Result<EventKey, Error> {
        EventKey::register(self.library, name, "")
    }

    /// A value that changes when this thread is sampled, from the thread's first call on. `None` before 4.0, and in
    /// a forked child.
    ///
    /// It moves only while a JFR file is recorded. From 4.5, a flush can also move the flushing thread's.
    #[inline]
    pub fn sample_mark(&self) -> Option<SampleMark> {
        Library::current()?.sample_mark()
    }
}
