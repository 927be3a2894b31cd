//! Safe bindings to [async-profiler](https://github.com/async-profiler/async-profiler): record a native process,
//! run the profiler's commands, and put your own events in a profile.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! let profiler = asprof::Profiler::load()?;
//! let config = asprof::Config::new("profile.jfr").cpu(Duration::from_millis(10));
//! let recording = profiler.start(&config)?;
//! profiler.register_event("my.Event")?.emit(b"hello")?;
//! recording.stop()?;
//! # Ok::<(), asprof::Error>(())
//! ```
//!
//! The feature `bundled` embeds async-profiler, which its authors license under Apache-2.0. Without it, set
//! `ASPROF_LIB` to the path of `libasyncProfiler.so`, or install that file where the system's loader finds it.
//!
//! The defaults give whole stacks without frame pointers, and need no privileges. Sampling works by signals, so a
//! sampled thread's sleeps and timed waits can fail with `EINTR`. The crate compiles on every target; away from
//! Linux, [`Profiler::load`] returns an error.

#![deny(unsafe_code)]

mod command;
mod config;
mod driver;
mod error;
mod event;
mod execute;
#[allow(unsafe_code)]
mod ffi;
mod file;
mod options;
mod profiler;
mod recording;
mod rotation;
mod session;
mod signals;
mod status;
mod version;

pub use config::{Clock, Config, CpuEngine, LogLevel, StackWalk};
pub use error::{Error, ErrorKind};
pub use event::{Event, EventKey, MAX_EVENT_LEN, Payload, Span};
pub use ffi::SampleMark;
pub use profiler::Profiler;
pub use recording::Recording;
pub use rotation::Rotation;
pub use status::{Metrics, Status};
pub use version::Version;

/// What `pollcatch` needs beyond the public API. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::driver::Driver;
    pub use crate::ffi::{Library, cached_sample_mark};
    pub use crate::file::Finished;
    pub use crate::session::is_between_chunks;

    /// An error with this class and message.
    pub fn error(kind: crate::ErrorKind, message: String) -> crate::Error {
        crate::Error::new(kind, message)
    }

    /// Whether this process was forked from one that had the library.
    pub fn is_forked_child() -> bool {
        asprof_sys::closed() == Some(asprof_sys::Closed::Forked)
    }
}

/// For failures with no caller to return them to. Unlike `eprintln!`, it cannot panic.
fn warn(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "asprof: {message}");
}
