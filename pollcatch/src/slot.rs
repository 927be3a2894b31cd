//! What polling threads share with the watchdog: a slot each, and one queue of the long polls that have ended.

use crate::capture::{Mailbox, Timer};
use crate::clock::{SharedTicks, Ticks};
use crate::lock;
use crate::os::{SharedRef, Thread, Usage};
use crossbeam_queue::ArrayQueue;
use pollcatch_report::format::PollCounts;
use std::collections::VecDeque;
use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// How a poll came to be seen, in the order of `PollCounts`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    Task,
    #[default]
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

impl Task {
    /// The Tokio task that this thread is polling. It reads one thread-local.
    #[inline]
    pub(crate) fn current(spawned_at: Option<&'static Location<'static>>) -> Task {
        #[cfg(feature = "tokio")]
        let id = tokio::task::try_id().map_or(0, Task::number);
        #[cfg(not(feature = "tokio"))]
        let id = 0;
        Task { id, spawned_at }
    }

    /// `Id` has no accessor, but it hashes as its number.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn number(id: tokio::task::Id) -> u64 {
        struct Capture(u64);

        impl std::hash::Hasher for Capture {
            fn write(&mut self, _: &[u8]) {}

            fn write_u64(&mut self, number: u64) {
                self.0 = number;
            }

            fn finish(&self) -> u64 {
                self.0
            }
        }

        let mut capture = Capture(0);
        std::hash::Hash::hash(&id, &mut capture);
        capture.0
    }
}

/// What every poll reads. Only the `Catcher` and its watchdog write it, but for a thread that wakes the watchdog.
#[repr(align(128))]
pub(crate) struct Settings {
    catching: AtomicBool,
    asleep: AtomicBool,
    /// `Ticks::NEVER` without a `Catcher`.
    pub(crate) threshold: SharedTicks,
    /// Counts the watchdog's rounds, from 1.
    pub(crate) round: AtomicU64,
}

pub(crate) static SETTINGS: Settings = Settings {
    catching: AtomicBool::new(false),
    asleep: AtomicBool::new(false),
    threshold: SharedTicks::new(Ticks::NEVER),
    round: AtomicU64::new(1),
};
static WATCHDOG: Mutex<Option<std::thread::Thread>> = Mutex::new(None);
/// Whether `instrument` has put poll hooks on a runtime.
pub(crate) static TASK_HOOKS: AtomicBool = AtomicBool::new(false);

impl Settings {
    #[inline(always)]
    pub(crate) fn is_catching(&self) -> bool {
        self.catching.load(Relaxed)
    }

    /// `None` ends the catching, and wakes the watchdog for its last round.
    pub(crate) fn set_watchdog(&self, watchdog: Option<std::thread::Thread>) {
        // So that no poll takes its start from the end of one under an earlier `Catcher`.
        self.round.fetch_add(1, SeqCst);
        self.catching.store(watchdog.is_some(), SeqCst);
        std::mem::replace(&mut *lock(&WATCHDOG), watchdog).inspect(std::thread::Thread::unpark);
    }

    /// A poll that begins just as this is set may not see it, so the watchdog looks once more before it sleeps.
    pub(crate) fn set_asleep(&self, asleep: bool) -> bool {
        self.asleep.load(Relaxed) == asleep || self.asleep.swap(asleep, SeqCst) == asleep
    }

    #[inline(always)]
    pub(crate) fn wake_if_asleep(&self) {
        if self.asleep.load(Relaxed) {
            self.wake();
        }
    }

    #[cold]
    pub(crate) fn wake(&self) {
        self.asleep.store(false, SeqCst);
        // In a forked child, the lock's holder may not exist.
        if !asprof::is_forked_child() {
            lock(&WATCHDOG).as_ref().inspect(|watchdog| watchdog.unpark());
        }
    }
}

/// The thread that has a slot, or had it last.
#[derive(Default)]
pub(crate) struct Owner {
    pub(crate) thread: Thread,
    pub(crate) is_alive: bool,
    pub(crate) timer: Option<Timer>,
}

/// What a thread says of its poll.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Facts {
    pub(crate) kind: Kind,
    pub(crate) task: Task,
    pub(crate) label: &'static str,
    /// The time inside `allow_blocking`.
    pub(crate) allowed: Ticks,
}

/// One thread's current poll. Only that thread writes the first part, which has its cache lines to itself.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Slot {
    /// Zero between polls.
    pub(crate) start: SharedTicks,
    polls: [AtomicU64; 4],
    kind: AtomicU8,
    task_id: AtomicU64,
    spawned_at: SharedRef<Location<'static>>,
    /// Of the innermost wrapped future being polled.
    pub(crate) label: SharedRef<&'static str>,
    /// The start of the poll that `allowed` is about.
    allowed_in: SharedTicks,
    allowed: SharedTicks,
    /// When the current `allow_blocking` began, or zero.
    pub(crate) allowing_since: SharedTicks,
    /// The ids of the `tracing` spans that the thread is in, the outermost first, and how many those are.
    pub(crate) spans: [AtomicU64; 16],
    pub(crate) span_depth: AtomicUsize,
    /// What the thread's park hooks last made it a worker for. Whoever unmakes that sets it to 0.
    pub(crate) binding: AtomicU64,
    /// The number of the runtime that last took the thread for a worker.
    pub(crate) runtime: AtomicU32,
    pub(crate) index: usize,
    pub(crate) mailbox: Mailbox,
    /// Locked by the thread only when it takes the slot and when it exits.
    pub(crate) owner: Mutex<Owner>,
}

/// Slots are reused and never freed, so there are as many as threads have ever polled at once.
struct Slots {
    all: Vec<&'static Slot>,
    /// The longest free first, so that the watchdog has time to see a thread's last moments.
    free: VecDeque<&'static Slot>,
    /// The CPU time between samples. Zero is none.
    interval: Duration,
    /// The threads that have taken a slot since the recording last asked, up to a limit.
    arrived: Vec<Thread>,
}

pub(crate) const MAX_ARRIVALS: usize = 4096;
const SPARE_SLOTS: usize = 8;

static SLOTS: Mutex<Slots> =
    Mutex::new(Slots { all: Vec::new(), free: VecDeque::new(), interval: Duration::ZERO, arrived: Vec::new() });
/// Whether a thread could get no timer.
pub(crate) static TIMER_REFUSED: AtomicBool = AtomicBool::new(false);

impl Slot {
    /// Gives the calling thread a slot, and starts sampling it. `tag` runs in the signal handler.
    pub(crate) fn take(tag: fn() -> [u64; 3]) -> &'static Slot {
        let (thread, mut slots) = (Thread::current(), lock(&SLOTS));
        let slot = (slots.free.len() > SPARE_SLOTS).then(|| slots.free.pop_front()).flatten().unwrap_or_else(|| {
            let slot: &'static Slot = Box::leak(Box::new(Slot { index: slots.all.len(), ..Slot::default() }));
            slots.all.push(slot);
            slot
        });
        if slots.arrived.len() < MAX_ARRIVALS {
            slots.arrived.push(thread);
        }
        drop(slots);
        let timer = slot.mailbox.attach(tag);
        TIMER_REFUSED.fetch_or(timer.is_none(), Relaxed);
        let slots = lock(&SLOTS);
        timer.iter().for_each(|timer| timer.set(slots.interval));
        *lock(&slot.owner) = Owner { thread, is_alive: true, timer };
        slot
    }

    /// The caller must not write the slot again.
    pub(crate) fn give_back(&'static self) {
        self.start.set(Ticks::ZERO);
        self.label.set(None);
        self.allowing_since.set(Ticks::ZERO);
        self.span_depth.store(0, Relaxed);
        self.binding.store(0, Relaxed);
        let mut owner = lock(&self.owner);
        (owner.is_alive, owner.timer) = (false, None);
        drop(owner);
        self.mailbox.detach();
        lock(&SLOTS).free.push_back(self);
        SETTINGS.wake_if_asleep();
    }

    #[inline(always)]
    pub(crate) fn begin(&self, kind: Kind, task: Task, start: Ticks) {
        let count = &self.polls[kind as usize];
        count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
        self.kind.store(kind as u8, Relaxed);
        self.task_id.store(task.id, Relaxed);
        self.spawned_at.set(task.spawned_at);
        self.start.set(start);
    }

    /// Undoes `begin`.
    #[cfg(feature = "tokio")]
    pub(crate) fn disown(&self) {
        let count = &self.polls[self.kind() as usize];
        count.store(count.load(Relaxed).wrapping_sub(1), Relaxed);
        self.start.set(Ticks::ZERO);
    }

    pub(crate) fn kind(&self) -> Kind {
        [Kind::Task, Kind::Hooks, Kind::Wrapped, Kind::Root][usize::from(self.kind.load(Relaxed) & 3)]
    }

    pub(crate) fn task(&self) -> Task {
        Task { id: self.task_id.load(Relaxed), spawned_at: self.spawned_at.get() }
    }

    pub(crate) fn label(&self) -> &'static str {
        self.label.get().map_or("", |label| label)
    }

    /// Of the poll with this start, as of `now`.
    pub(crate) fn facts(&self, start: Ticks, now: Ticks) -> Facts {
        let since = self.allowing_since.get();
        let allowing = if since == Ticks::ZERO { since } else { now - since.max(start) };
        Facts { kind: self.kind(), task: self.task(), label: self.label(), allowed: self.allowed(start) + allowing }
    }

    fn allowed(&self, start: Ticks) -> Ticks {
        if self.allowed_in.get() == start { self.allowed.get() } else { Ticks::ZERO }
    }

    pub(crate) fn add_allowed(&self, start: Ticks, ticks: Ticks) {
        self.allowed.set(self.allowed(start) + ticks);
        self.allowed_in.set(start);
    }

    pub(crate) fn counts(&self) -> PollCounts {
        PollCounts::from(self.polls.each_ref().map(|count| count.load(Relaxed)))
    }
}

/// Adds to `known` the slots made since it was last filled.
pub(crate) fn refresh(known: &mut Vec<&'static Slot>) {
    known.extend_from_slice(&lock(&SLOTS).all[known.len()..]);
}

/// Sets the CPU time between each thread's samples. Zero stops them.
pub(crate) fn sample_every(interval: Duration) {
    let mut slots = lock(&SLOTS);
    slots.interval = interval;
    slots.all.iter().for_each(|slot| lock(&slot.owner).timer.iter().for_each(|timer| timer.set(interval)));
}

/// The threads that have a slot, and those that have had one since the last call.
pub(crate) fn threads_seen() -> Vec<Thread> {
    let mut slots = lock(&SLOTS);
    let mut threads = std::mem::take(&mut slots.arrived);
    threads.extend(
        slots.all.iter().map(|slot| lock(&slot.owner)).filter(|owner| owner.is_alive).map(|owner| owner.thread),
    );
    threads
}

/// The polls begun under any `Catcher` so far.
pub(crate) fn poll_counts() -> PollCounts {
    lock(&SLOTS).all.iter().fold(PollCounts::default(), |sum, slot| sum.zip(slot.counts(), u64::wrapping_add))
}

/// A long poll, as its own thread saw it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub(crate) slot: usize,
    pub(crate) thread: Thread,
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    pub(crate) facts: Facts,
    pub(crate) usage: Usage,
}

/// The long polls that have ended. A `Catcher` creates it.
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
