//! Times polls.
//!
//! The hook in Tokio's task vtables, wrapped futures and the public hooks all come to `Local::enter` and `Local::leave`.
//! Nothing else decides where a poll starts or ends.

mod ended;
mod hooks;
mod local;
mod meter;
mod task;
mod wrapped;

pub(crate) use ended::{ENDED, Ended, count_dropped, dropped, journal_completed, prepare_queue, set_ring};
pub use hooks::{after_poll_hook, before_poll_hook};
#[cfg(all(tokio_unstable, feature = "tokio"))]
pub(crate) use hooks::{before_hook, drop_unpaired};
pub(crate) use local::ignore_this_thread;
pub(crate) use task::{run_job, run_task};
pub(crate) use wrapped::Wrapped;
pub use wrapped::allow_blocking;
