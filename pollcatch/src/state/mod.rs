//! The few things that more than one of a `Catcher`'s threads use. Each thread is given only those that it needs.

mod control;
mod counters;
mod run;
pub(crate) mod threads;

pub(crate) use control::{Control, Flag, SyncRequest};
pub use counters::Counters;
pub(crate) use counters::SharedCounters;
pub(crate) use run::{HAS_OFFICIAL_HOOKS, Run, SHORTEST_WAIT};
