//! Each task's parked awaits, and the waits that have ended. Nothing here knows of Tokio.
//!
//! A future that returns `Pending` must first clone its task's waker. So the stack at that clone runs through the `.await`
//! that is about to wait. The clone gets a [`Tag`], by which its wake or its drop later says which await has ended.

#![cfg_attr(not(has_tables), allow(dead_code, unused_imports))]

mod events;
mod jobs;
mod keys;
mod limits;
#[allow(unsafe_code)]
mod records;
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod root;
pub(crate) mod sites;
mod snapshot;
mod wakers;

pub(crate) use events::{Delay, Event, Events, POOL_EVENTS, Wait};
pub(crate) use jobs::{joining, run_job};
pub(crate) use keys::TaskKey;
pub(crate) use limits::{reached, take_limits};
pub(crate) use records::Spares;
#[cfg(feature = "tokio")]
pub(crate) use root::Root;
pub(crate) use snapshot::{Census, Group, Status, TaskState, awaits_of, woken};
#[cfg(feature = "tokio")]
pub(crate) use wakers::WAKES;
pub(crate) use wakers::{Polling, Tag, cloned, dropped, is_watching, set_watching, woke};
