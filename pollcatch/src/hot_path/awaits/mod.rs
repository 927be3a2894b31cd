//! Notes where each task waits, from the calls of its waker.
//!
//! A future that returns `Pending` must first clone its task's waker. So the stack at that clone runs through the `.await`
//! that is about to wait, and [`cloned`] makes a mark of it. The wait ends when that clone is woken or dropped.
//!
//! All of a task's wakers are equal, so a wake alone does not say which await has ended. There are two ways to know:
//!
//! - A clone that stays inside Tokio gets a [`Tag`], which names its mark. `will_wake` is then false, and Tokio only
//!   replaces the clone at each poll.
//! - Any other code gets the very waker that it would have had without us, because real code depends on `will_wake`.
//!   Those clones are counted, and `untagged` says what the counts prove.

mod cloning;
mod counting;
mod current;
mod ending;
mod jobs;
mod reading;
mod stopwatch;
mod unpolled;
mod untagged;

pub(crate) use cloning::{Tag, cloned};
pub(crate) use counting::WakerEnd;
pub(crate) use current::Polling;
#[cfg(target_os = "linux")]
pub(crate) use current::shut_down;
#[cfg(feature = "tokio")]
pub(crate) use current::take_wakes;
pub(crate) use ending::{child_woken, ended};
pub(crate) use jobs::{joining, run_job};
pub(crate) use reading::{OpenWait, lock_waits, open_waits};
pub(crate) use stopwatch::{AwaitTime, Stopwatch, is_in_task};
