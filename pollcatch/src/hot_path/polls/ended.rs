//! The queue of the long polls that have ended, from their threads to the watchdog.

use crate::clock::{Rate, Ticks};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::slot::{CpuMark, Facts, Slot};
use crate::hot_path::slots;
use crate::os::{self, Thread, window};
use crossbeam_queue::ArrayQueue;
use pollcatch_format::EndedPoll;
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

/// A storm of long polls fills this many in the time that the watchdog can be late.
const QUEUE_LEN: usize = 8192;

/// Where the journal's ring is in the live file, or 0.
static RING_OFFSET: AtomicU64 = AtomicU64::new(0);
/// How many polls have gone into the ring.
static RING_COUNT: AtomicU64 = AtomicU64::new(0);

pub(crate) fn set_ring(offset: Option<u64>) {
    RING_OFFSET.store(offset.unwrap_or(0), Relaxed);
}

/// Puts a long poll in the file at once, in case the process dies before our threads have dealt with it.
pub(super) fn journal(slot: &Slot, start: Ticks, end: Ticks) {
    let (ring @ 1.., rate) = (RING_OFFSET.load(Relaxed), Rate::get()) else { return };
    let facts = slot.facts(start, end);
    let entry = EndedPoll {
        thread_id: slot.thread_id.load(Relaxed),
        start: start.0,
        end_unix_ns: os::unix_ns(),
        duration_ns: rate.nanos(end - start),
        excused_ns: rate.nanos(facts.allowed),
        task_id: facts.task.id,
    };
    let place = RING_COUNT.fetch_add(1, Relaxed) % EndedPoll::IN_RING as u64;
    window::write(ring + place * EndedPoll::LEN as u64, &entry.encode());
}

/// The same for another thread's poll, which began then and has completed its task.
///
/// Tokio wakes a `JoinHandle` before that poll returns, so whoever awaits it can end the process first.
#[cold]
pub(crate) fn journal_completed(start: Ticks) {
    let end = crate::clock::now();
    if end - start < SETTINGS.threshold.get() || !SETTINGS.is_catching() || SETTINGS.is_forked_child() {
        return;
    }
    for slot in slots::all().into_iter().filter(|slot| slot.start.get() == start) {
        journal(slot, start, end);
    }
}

pub(crate) static ENDED: OnceLock<ArrayQueue<Ended>> = OnceLock::new();

/// Makes the queue, or empties it of what an earlier `Catcher` left.
pub(crate) fn prepare_queue() {
    let queue = ENDED.get_or_init(|| ArrayQueue::new(QUEUE_LEN));
    while queue.pop().is_some() {}
}

static DROPPED_POLLS: AtomicU64 = AtomicU64::new(0);
static DROPPED_TICKS: AtomicU64 = AtomicU64::new(0);

/// Counts a long poll that found a queue full.
pub(crate) fn count_dropped(length: Ticks) {
    DROPPED_POLLS.fetch_add(1, Relaxed);
    DROPPED_TICKS.fetch_add(length.0, Relaxed);
}

/// How many long polls have found a queue full, and their time.
pub(crate) fn dropped() -> (u64, Ticks) {
    (DROPPED_POLLS.load(Relaxed), Ticks(DROPPED_TICKS.load(Relaxed)))
}
