//! Where every task waits, and the totals of the waits that have ended.
//!
//! `reader` reads every record from outside, so no worker waits for a snapshot. `naming` gives the result its lines, and
//! `scheduler` says which snapshots are worth writing. `ending` picks the one that stands for the program's end.
//! `profile` adds the waits and the requests that have ended.

mod ending;
mod naming;
mod profile;
mod reader;
mod scheduler;
mod totals;

pub(crate) use ending::EndOfMain;
pub(crate) use naming::named;
pub(crate) use profile::{ProfileReader, named_awaits};
pub(crate) use reader::{RawSnapshot, woken};
pub(crate) use scheduler::{SnapshotScheduler, Urgency};
pub(crate) use totals::WaitTotals;
