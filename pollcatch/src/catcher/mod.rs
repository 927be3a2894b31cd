//! The public handle on all of pollcatch's threads: its settings, its start and its stop.

mod builder;
#[cfg(any(feature = "tokio", supported))]
pub(crate) mod from_environment;
mod running;
mod start;
mod tasks;

pub use builder::CatcherBuilder;
pub use running::{Catcher, counters};
#[cfg(supported)]
pub(crate) use start::{start_in_background, warm_up};
#[cfg(feature = "tokio")]
pub(crate) use tasks::tasks_of;
pub use tasks::{Tasks, tasks};
