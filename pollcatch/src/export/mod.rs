//! Names what was caught, and hands it to the recording, the logs, the metrics and the uploads.
//!
//! ```text
//! watchdog ----> dispatcher ----> sinks: counters, metrics, the test guard
//!                names frames        +-> writer: emits, flushes, rotates ----> files: the callback, uploads
//!                takes snapshots     +-> live: the callbacks, `tracing`
//! ```
//!
//! Every link is bounded, and none waits for the next. So a slow disk or callback costs records, which are counted.

mod cgroup;
mod dispatcher;
mod live_waits;
mod long_poll;
pub(crate) mod sink;
mod wait_finding;

pub(crate) use cgroup::Quota;
pub(crate) use dispatcher::{Dispatcher, Inlet};
pub use long_poll::LongPoll;
pub use wait_finding::WaitFinding;
