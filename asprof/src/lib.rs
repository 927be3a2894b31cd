//! Safe bindings to [async-profiler](https://github.com/async-profiler/async-profiler): record a native process,
//! run the profiler's commands, and put your own events in a profile.
//!
//! ```
//! use std::time::Duration;
//! # let dir = tempfile::tempdir().unwrap();
//! # std::env::set_current_dir(&dir).unwrap();
//!
//! let profiler = asprof::Profiler::load()?;
//! let config = asprof::Config::new("profile.jfr").cpu(Duration::from_millis(10));
//! let recording = profiler.start(&config)?;
//! profiler.register_event("my.Event")?.emit(b"hello")?;
//! recording.stop()?;
//! # Ok::<(), asprof::Error>(())
//! ```
//!
//! # Features
//!
//! `bundled` embeds async-profiler, which its authors license under Apache-2.0. Without it, set
//! `ASPROF_LIB` to the path of `libasyncProfiler.so`, or install that file where the system's loader finds it.
//!
//! # Limits
//!
//! The defaults give whole stacks without frame pointers, and need no privileges. Wall samples work by signals, so a
//! sampled thread's sleeps and timed waits can fail with `EINTR`. The crate compiles on every target; away from
//! Linux, [`Profiler::load`] returns an error.

#![deny(unsafe_code)]

mod choices;
mod command;
mod config;
mod error;
mod event;
mod execute;
#[allow(unsafe_code)]
mod ffi;
mod file;
mod options;
mod payload;
mod profiler;
mod recorder;
mod recording;
mod rotation;
mod session;
mod signals;
mod status;
mod version;

pub use choices::{Clock, CpuEngine, LogLevel, StackWalk};
pub use config::Config;
pub use error::{Error, ErrorKind};
pub use event::{Event, EventKey, Span};
pub use ffi::{MAX_EVENT_LEN, SampleMark};
pub use file::FinishedFile;
pub use payload::Payload;
pub use profiler::Profiler;
pub use recorder::Recorder;
pub use recording::Recording;
pub use rotation::Rotation;
pub use status::{Metrics, Status};
pub use version::Version;

/// Whether a recording is running. It takes about a nanosecond, so ask before building a costly payload.
///
/// If another tool loaded the library, its recordings cannot be seen, so the answer is always yes.
///
/// ```
/// assert!(!asprof::is_recording());
/// let recording = asprof::Profiler::load()?.start(&asprof::Config::in_memory())?;
/// assert!(asprof::is_recording());
/// # Ok::<(), asprof::Error>(())
/// ```
#[inline]
pub fn is_recording() -> bool {
    asprof_sys::is_recording()
}

/// Whether the library is in the process and may be called. This never loads it.
#[inline]
pub fn is_loaded() -> bool {
    asprof_sys::current().is_some()
}

/// Whether this process was forked from one that had the library. If so, every call is refused.
#[inline]
pub fn is_forked_child() -> bool {
    asprof_sys::closed() == Some(asprof_sys::Closed::Forked)
}

/// Starts a thread that takes none of the program's signals, such as one to drive a [`Recorder`].
///
/// # Errors
///
/// If the system has no thread to give.
pub fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>, Error> {
    /// The standard library's default. A `RUST_MIN_STACK` is chosen for the program's threads, and may be too small for ours.
    const STACK_SIZE: usize = 2 << 20;
    let builder = std::thread::Builder::new().name(name.replace('\0', "")).stack_size(STACK_SIZE);
    let spawned = ffi::os::without_signals(|| builder.spawn(work));
    spawned
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start the thread {name}: {cause}")).caused_by(cause))
}

/// For failures with no caller to return them to. Unlike `eprintln!`, it cannot panic.
fn warn(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "asprof: {message}");
}
