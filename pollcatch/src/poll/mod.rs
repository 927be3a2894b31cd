//! The hot path: what a thread does as it enters and leaves a poll, and what it shares with the watchdog.
//!
//! Tokio's task tables, wrapped futures and the hooks all come to [`Local::enter`] and [`Local::leave`]. Nothing else
//! decides where a poll starts or ends. After a thread's first poll, a short one writes only the thread's own memory.

mod ended;
mod hooks;
mod local;
mod meter;
mod settings;
mod slot;
pub(crate) mod slots;
#[cfg_attr(not(has_tables), allow(dead_code))]
mod task;
mod wrapped;

#[cfg(has_tables)]
pub(crate) use ended::journal_completed;
pub(crate) use ended::{ENDED, Ended, count_dropped, dropped, set_ring};
pub use hooks::{after_poll_hook, before_poll_hook};
#[cfg(all(tokio_unstable, feature = "tokio"))]
pub(crate) use hooks::{before_hook, drop_unpaired};
pub(crate) use local::{ignore_this_thread, own_slot};
pub(crate) use settings::SETTINGS;
#[cfg(any(has_tables, all(tokio_unstable, feature = "tokio")))]
pub(crate) use slot::Task;
pub(crate) use slot::{CpuMark, Facts, Job, Kind, Runtime, Slot};
#[cfg(has_tables)]
pub(crate) use task::{run_job, run_task};
pub(crate) use wrapped::Wrapped;
pub use wrapped::allow_blocking;
