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

#[cfg(feature = "tokio")]
mod attributes;
mod bucket;
#[allow(unsafe_code)]
mod capture;
mod catcher;
#[allow(unsafe_code)]
mod clock;
mod environment;
mod export;
mod hash;
mod hot_path;
mod labels;
pub mod measure;
mod namer;
#[allow(unsafe_code)]
mod os;
#[allow(unsafe_code)]
mod patch;
#[cfg(supported)]
#[allow(unsafe_code)]
mod preload;
mod snapshots;
#[cfg(feature = "spans")]
mod span_layer;
mod state;
mod sync;
#[cfg(feature = "tokio")]
mod tokio_hooks;
#[cfg(feature = "tower")]
pub mod tower;
mod warn;
mod watchdog;
mod workers;
mod wrap;

pub use asprof::{self, Error, ErrorKind};
pub use catcher::{Catcher, CatcherBuilder, Tasks, counters, tasks};
pub use export::{LongPoll, WaitFinding};
pub use hot_path::polls::{after_poll_hook, allow_blocking, before_poll_hook};
pub use labels::intern_label;
#[cfg(feature = "upload")]
pub use object_store;
#[doc(inline)]
pub use pollcatch_format::Activity;
#[cfg(feature = "tokio")]
pub use pollcatch_macros::{main, test};
#[doc(hidden)]
#[cfg(supported)]
pub use preload::{on_library as __library_loaded, on_load as __preloaded};
#[cfg(feature = "spans")]
pub use span_layer::SpanLayer;
pub use state::Counters;
#[cfg(feature = "tokio")]
pub use tokio_hooks::{instrument, spawn};
pub use wrap::{CatchPolls, FutureExt};

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
#[cfg(feature = "tokio")]
pub mod __private {
    pub use crate::attributes::{run_main, run_test};
    pub use tokio;
}
