//! Finds why a Tokio task is slow or stuck: the line that it ran, the line that it awaited, or what it queued behind.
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
//! Turn on the feature `bundled`, add `debug = "limited"` to `[profile.release]`, run, and then
//! `pollcatch-decoder report pollcatch.jfr`. It needs no privileges, no frame pointers and no compiler flag.
//!
//! | to | use |
//! |---|---|
//! | record every long poll, and hear of it live | [`Catcher`] |
//! | see where every task waits | [`tasks()`] |
//! | cover or label a future, on any executor | [`FutureExt::catch_polls`] |
//! | fail a test that blocks | `#[pollcatch::test]` |
//! | excuse a known call | [`allow_blocking`] |
//! | see where one future's time went | [`FutureExt::measure`], [`FutureExt::profile`] |
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `tokio`, on by default | `instrument`, `spawn` and the two attributes |
//! | `bundled` | async-profiler itself, inside the program |
//! | `tower` | a layer that labels each request |
//! | `tracing` | a log line for each long poll |
//! | `spans` | `SpanLayer`, which gives each long poll its request's spans |
//! | `metrics` | counters and a histogram, through the `metrics` facade |
//! | `upload` | `CatcherBuilder::upload`, to an `object_store` |
//! | `perf` | a probe that counts instructions |
//!
//! On targets other than Linux the crate compiles, and the hooks do nothing.

#![deny(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod awaits;
mod bucket;
#[allow(unsafe_code)]
mod capture;
mod catcher;
#[allow(unsafe_code)]
mod clock;
#[cfg(feature = "tokio")]
mod deadline;
#[cfg(feature = "tokio")]
mod entry;
mod environment;
mod labels;
pub mod measure;
#[allow(unsafe_code)]
mod os;
mod poll;
#[cfg(has_tables)]
mod preload;
#[cfg(feature = "spans")]
mod span_layer;
mod spans;
#[allow(unsafe_code)]
mod tasks;
#[cfg(feature = "tokio")]
mod test_guard;
#[cfg(feature = "tower")]
pub mod tower;
mod warn;
mod wrap;

pub use asprof::{self, Error, ErrorKind};
pub use catcher::{Catcher, CatcherBuilder, Counters, LongPoll, Tasks, WaitFinding, counters, tasks};
pub use labels::intern_label;
#[cfg(feature = "upload")]
pub use object_store;
pub use poll::{after_poll_hook, allow_blocking, before_poll_hook};
#[cfg(feature = "tokio")]
pub use pollcatch_macros::{main, test};
#[doc(inline)]
pub use pollcatch_report::Activity;
#[doc(hidden)]
#[cfg(has_tables)]
pub use preload::on_load as __preloaded;
#[cfg(feature = "spans")]
pub use span_layer::SpanLayer;
#[cfg(feature = "tokio")]
pub use tasks::{instrument, spawn};
pub use wrap::{CatchPolls, FutureExt};

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
#[cfg(feature = "tokio")]
pub mod __private {
    pub use crate::entry::run_main;
    pub use crate::test_guard::run_test;
    pub use tokio;
}

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
