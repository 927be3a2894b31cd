//! Where every task waits, and the totals of the waits that have ended.
//!
//! `reader` reads every record from outside, so no worker waits for a snapshot. `naming` gives the result its lines, and
//! `scheduler` says which snapshots are worth writing. `suspicion` makes them come sooner when a hang may have
//! begun, and `program_end` picks the one that stands for the end. `totals` and `profile` add the waits and the requests that
//! have ended, and `jobs` adds the blocking pool.

mod jobs;
mod naming;
mod profile;
mod program_end;
mod reader;
mod scheduler;
mod suspicion;
mod totals;

pub(crate) use naming::named;
pub(crate) use profile::{ProfileReader, named_awaits};
pub(crate) use program_end::EndOfMain;
pub(crate) use reader::{RawSnapshot, woken};
pub(crate) use scheduler::{Review, SnapshotScheduler, Urgency};
pub(crate) use totals::WaitTotals;
