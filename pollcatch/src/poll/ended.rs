//! The queue of the long polls that have ended, from their threads to the watchdog.

use super::slot::{CpuMark, Facts};
use crate::clock::Ticks;
use crate::os::Thread;
use crossbeam_queue::ArrayQueue;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A long poll, as its own thread saw it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub(crate) slot: usize,
    pub(crate) thread: Thread,
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    pub(crate) facts: Facts,
    /// The thread's CPU time at the start and at the end.
    pub(crate) cpu: [CpuMark; 2],
    /// Whether the thread went to sleep in it.
    pub(crate) slept: bool,
}

/// A `Catcher` creates it.
pub(crate) static ENDED: OnceLock<ArrayQueue<Ended>> = OnceLock::new();
static DROPPED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Counts a long poll that found a queue full.
pub(crate) fn count_dropped(length: Ticks) {
    DROPPED[0].fetch_add(1, Relaxed);
    DROPPED[1].fetch_add(length.0, Relaxed);
}

/// How many have, and their time.
pub(crate) fn dropped() -> (u64, Ticks) {
    (DROPPED[0].load(Relaxed), Ticks(DROPPED[1].load(Relaxed)))
}
