//! What runs on the program's own threads: in a poll, and in each call of a waker. Nothing here knows of Tokio.
//!
//! `polls` times polls, and `awaits` notes where tasks wait. Neither imports the other. Both write to the memory that the
//! rest of this folder defines, and that pollcatch's threads read: a `Slot` for each thread, and a record for each task.

#![cfg_attr(not(supported), allow(dead_code, unused_imports))]

pub(crate) mod awaits;
mod events;
mod limits;
pub(crate) mod polls;
pub(crate) mod profile;
pub(crate) mod records;
pub(crate) mod requests;
mod settings;
pub(crate) mod sites;
mod slot;
pub(crate) mod slots;
pub(crate) mod spans;

pub(crate) use events::{Delay, EndedWait, Event, SHARED_EVENTS};
pub(crate) use limits::{reached, take_limits};
pub(crate) use settings::SETTINGS;
pub(crate) use slot::{CpuMark, Facts, Job, PollKind, Runtime, Slot, Task};
