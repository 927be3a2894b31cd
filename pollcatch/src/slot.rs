//! What polling threads share with the watchdog: a slot each, and one queue of the long polls that have ended.

use crate::lock;
use crate::os::{SharedRef, SharedStr, Thread, Usage};
use crossbeam_queue::ArrayQueue;
use pollcatch_report::payload::PollCounts;
use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

/// How a poll came to be seen, in the order of `PollCounts`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(all(feature = "tokio", tokio_unstable)), allow(dead_code))]
pub(crate) enum Kind {
    Task,
    Hooks,
    Wrapped,
    Root,
}

/// Which task is polled. An id of 0 is none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Task {
    pub(crate) id: u64,
    pub(crate) spawned_at: Option<&'static Location<'static>>,
}

/// Written only when a `Catcher` starts or stops, and apart from anything written more often.
#[repr(align(128))]
pub(crate) struct Settings {
    pub(crate) catching: AtomicBool,
    /// In ticks, and `u64::MAX` without a `Catcher`.
    pub(crate) threshold: AtomicU64,
}

pub(crate) static SETTINGS: Settings =
    Settings { catching: AtomicBool::new(false), threshold: AtomicU64::new(u64::MAX) };
/// Whether `instrument` has put hooks on a runtime.
pub(crate) static TASK_HOOKS: AtomicBool = AtomicBool::new(false);

/// Tells whether a worker's thread still runs its share of the runtime's tasks.
pub(crate) type IsWorker = Box<dyn Fn() -> bool + Send>;

pub(crate) struct Owner {
    pub(crate) thread: Thread,
    pub(crate) is_worker: Option<IsWorker>,
}

/// One thread's current poll. Only that thread writes it, and it has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Slot {
    /// In ticks, and 0 between polls.
    pub(crate) start: AtomicU64,
    polls: [AtomicU64; 4],
    task_id: AtomicU64,
    spawned_at: SharedRef<Location<'static>>,
    /// Of the innermost wrapped future being polled.
    pub(crate) label: SharedStr,
    /// The test that the thread belongs to, or 0.
    pub(crate) scope: AtomicU64,
    /// The start of the poll that `allowed` is about.
    allowed_in: AtomicU64,
    allowed: AtomicU64,
    /// When the current `allow_blocking` began, or 0.
    pub(crate) allowing_since: AtomicU64,
    pub(crate) index: usize,
    /// Locked by the thread only when it takes the slot and when it exits.
    pub(crate) owner: Mutex<Option<Owner>>,
}

/// Slots are reused and never freed, so there are as many as threads have ever polled at once.
struct Slots {
    all: Vec<&'static Slot>,
    free: Vec<&'static Slot>,
}

static SLOTS: Mutex<Slots> = Mutex::new(Slots { all: Vec::new(), free: Vec::new() });

impl Slot {
    pub(crate) fn take(owner: Owner) -> &'static Slot {
        let mut slots = lock(&SLOTS);
        let slot = slots.free.pop().unwrap_or_else(|| {
            let slot: &'static Slot = Box::leak(Box::new(Slot { index: slots.all.len(), ..Slot::default() }));
            slots.all.push(slot);
            slot
        });
        drop(slots);
        *lock(&slot.owner) = Some(owner);
        slot
    }

    /// The caller must not write the slot again.
    pub(crate) fn give_back(&'static self) {
        self.start.store(0, Release);
        self.label.set("");
        self.allowing_since.store(0, Relaxed);
        let owner = lock(&self.owner).take();
        drop(owner);
        lock(&SLOTS).free.push(self);
    }

    #[inline(always)]
    pub(crate) fn begin(&self, kind: Kind, task: Task, start: u64) {
        let count = &self.polls[kind as usize];
        count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
        self.task_id.store(task.id, Relaxed);
        self.spawned_at.set(task.spawned_at);
        self.start.store(start, Release);
    }

    pub(crate) fn task(&self) -> Task {
        Task { id: self.task_id.load(Relaxed), spawned_at: self.spawned_at.get() }
    }

    /// The ticks spent in calls of `allow_blocking` that have ended, in the poll with this start.
    pub(crate) fn allowed(&self, start: u64) -> u64 {
        if self.allowed_in.load(Relaxed) == start { self.allowed.load(Relaxed) } else { 0 }
    }

    pub(crate) fn add_allowed(&self, start: u64, ticks: u64) {
        self.allowed.store(self.allowed(start).saturating_add(ticks), Relaxed);
        self.allowed_in.store(start, Relaxed);
    }
}

/// Adds to `known` the slots made since it was last filled.
pub(crate) fn refresh(known: &mut Vec<&'static Slot>) {
    known.extend_from_slice(&lock(&SLOTS).all[known.len()..]);
}

/// The polls begun under any `Catcher` so far.
pub(crate) fn poll_counts() -> PollCounts {
    let of_slot = |slot: &&Slot| PollCounts::from(slot.polls.each_ref().map(|count| count.load(Relaxed)));
    lock(&SLOTS).all.iter().map(of_slot).fold(PollCounts::default(), |sum, counts| sum.zip(counts, u64::wrapping_add))
}

/// A long poll, as its own thread or the watchdog saw it. Times are in ticks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub(crate) slot: usize,
    pub(crate) thread: Thread,
    pub(crate) scope: u64,
    pub(crate) task: Task,
    pub(crate) label: &'static str,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) allowed: u64,
}

/// The long polls that have ended, each with its thread's usage at the end. A `Catcher` creates it.
pub(crate) static ENDED: OnceLock<ArrayQueue<(Sighting, Usage)>> = OnceLock::new();
/// Long polls that found a queue full.
pub(crate) static DROPPED: AtomicU64 = AtomicU64::new(0);
