//! The queue of the long polls that have ended, from their threads to the watchdog.

use super::slot::{CpuMark, Facts, Slot};
use crate::clock::{Rate, Ticks};
use crate::os::{self, Thread, window};
use crossbeam_queue::ArrayQueue;
use pollcatch_report::format::EndedPoll;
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

/// Where the journal's ring is in the live file, or 0, and how many polls have gone into it.
static RING: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub(crate) fn set_ring(offset: Option<u64>) {
    RING[0].store(offset.unwrap_or(0), Relaxed);
}

/// Puts a long poll in the file at once, in case the process dies before our threads have dealt with it.
pub(super) fn journal(slot: &Slot, start: Ticks, end: Ticks) {
    let (ring @ 1.., rate) = (RING[0].load(Relaxed), Rate::get()) else { return };
    let facts = slot.facts(start, end);
    let entry = EndedPoll {
        thread_id: slot.thread_id.load(Relaxed),
        start: start.0,
        end_unix_ns: os::unix_ns(),
        duration_ns: rate.nanos(end - start),
        excused_ns: rate.nanos(facts.allowed),
        task_id: facts.task.id,
    };
    let place = RING[1].fetch_add(1, Relaxed) % EndedPoll::IN_RING as u64;
    window::write(ring + place * EndedPoll::LEN as u64, &entry.encode());
}

/// The same for another thread's poll, which began then and has completed its task.
///
/// Tokio wakes a `JoinHandle` before that poll returns, so whoever awaits it can end the process first.
#[cfg(has_tables)]
#[cold]
pub(crate) fn journal_completed(start: Ticks) {
    let end = crate::clock::now();
    if end - start >= super::SETTINGS.threshold.get() && super::SETTINGS.is_catching() && super::local::is_ready() {
        let polling = super::slots::all().into_iter().filter(|slot| slot.start.get() == start);
        polling.for_each(|slot| journal(slot, start, end));
    }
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
