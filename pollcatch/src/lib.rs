//! Finds what blocks a Tokio runtime: which polls ran long, for how long, and in which function.
//!
//! ```no_run
//! # #[cfg(not(feature = "tokio"))] fn main() {}
//! # #[cfg(feature = "tokio")]
//! #[pollcatch::main] // in place of #[tokio::main]
//! async fn main() {
//!     std::thread::sleep(std::time::Duration::from_millis(50));
//! }
//! ```
//!
//! Build with `--cfg tokio_unstable` and the feature `bundled`, run, and then `pollcatch-decoder report pollcatch.jfr`.
//! It needs no privileges and no frame pointers.
//!
//! | to | use |
//! |---|---|
//! | record every long poll, and hear of it live | [`Catcher`] |
//! | cover a runtime that you build | `instrument` |
//! | cover or label a future, on any executor | [`FutureExt::catch_polls`] |
//! | fail a test that blocks | `#[pollcatch::test]` |
//! | excuse a known call | [`allow_blocking`] |
//! | see where one future's time went | [`FutureExt::measure`], [`FutureExt::profile`] |
//!
//! A stack is taken by a signal, so a sleep or a timed wait inside a poll that has already run for half the threshold
//! can fail with `EINTR`. On targets other than Linux the crate compiles, and the hooks do nothing.

#![deny(unsafe_code)]

mod catcher;
#[allow(unsafe_code)]
mod clock;
#[cfg(feature = "tokio")]
mod entry;
#[cfg(feature = "tokio")]
mod guard;
mod hooks;
pub mod measure;
#[allow(unsafe_code)]
mod os;
mod slot;
#[cfg(feature = "tokio")]
mod tokio_hooks;
#[cfg(feature = "tower")]
pub mod tower;
mod warn;
mod wrap;

pub use asprof::{self, Error, ErrorKind};
pub use catcher::{Catcher, CatcherBuilder, Counters, LongPoll, counters};
pub use hooks::{after_poll_hook, allow_blocking, before_poll_hook};
#[cfg(feature = "tokio")]
pub use pollcatch_macros::{main, test};
#[doc(inline)]
pub use pollcatch_report::Activity;
#[cfg(feature = "tokio")]
pub use tokio_hooks::{instrument, spawn};
pub use wrap::{CatchPolls, FutureExt, intern_label};

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
#[cfg(feature = "tokio")]
pub mod __private {
    pub use crate::entry::run_main;
    pub use crate::guard::run_test;
    pub use tokio;
}

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
