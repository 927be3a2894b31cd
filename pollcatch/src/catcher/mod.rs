//! The `Catcher`, and its threads.
//!
//! ```text
//! workers --slots, queue--> watchdog ----> dispatcher ----> sinks: counters, metrics, the test guard
//!                           tracker        names frames        +-> writer: emits, flushes, rotates
//!                           capture                            +-> live: the callback, `tracing`
//! ```
//!
//! Every link is bounded and none waits for the next, so a slow disk or callback costs records, which are counted, and
//! never a worker's time.

mod builder;
mod census;
mod cgroup;
mod dispatcher;
mod holders;
mod last_census;
mod ledger;
mod live_waits;
mod long_poll;
mod looker;
mod namer;
mod outbox;
mod parked;
mod running;
mod shared;
mod sink;
mod tracker;
mod victims;
mod watchdog;
mod workers;

pub use builder::CatcherBuilder;
pub use long_poll::LongPoll;
#[cfg(feature = "tokio")]
pub(crate) use parked::tasks_of;
pub use parked::{Tasks, WaitFinding, tasks};
pub use running::{Catcher, counters};
pub use shared::Counters;
#[cfg(feature = "tokio")]
pub(crate) use sink::Sink;
