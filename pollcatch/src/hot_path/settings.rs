//! What every poll reads, and how the watchdog is woken.

use crate::clock::{SharedTicks, Ticks};
use crate::os;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;

/// Only the `Catcher` and its watchdog write it, but for a thread that wakes the watchdog or ends a long poll.
#[repr(align(128))]
pub(crate) struct Settings {
    catching: AtomicBool,
    /// Whether the watchdog relies on the next poll to wake it.
    asleep: AtomicBool,
    /// Counts the calls of `wake`. The watchdog sleeps on it.
    wakes: AtomicU32,
    /// `Ticks::NEVER` without a `Catcher`.
    pub(crate) threshold: SharedTicks,
    /// When the last long poll ended, and whether the watchdog sees one that may turn out long.
    pub(crate) last_long_end: SharedTicks,
    has_old_poll: AtomicBool,
    /// The shortest wait or delay that is counted, or zero while awaits are not watched.
    shortest_wait: SharedTicks,
    /// Counts the times that watching awaits has begun.
    epoch: AtomicU8,
    is_forked_child: AtomicBool,
}

pub(crate) static SETTINGS: Settings = Settings {
    catching: AtomicBool::new(false),
    asleep: AtomicBool::new(false),
    wakes: AtomicU32::new(0),
    threshold: SharedTicks::new(Ticks::NEVER),
    last_long_end: SharedTicks::new(Ticks::ZERO),
    has_old_poll: AtomicBool::new(false),
    shortest_wait: SharedTicks::new(Ticks::ZERO),
    epoch: AtomicU8::new(0),
    is_forked_child: AtomicBool::new(false),
};

impl Settings {
    #[inline(always)]
    pub(crate) fn is_catching(&self) -> bool {
        self.catching.load(Relaxed)
    }

    /// Whether this process was forked from one that had a `Catcher`. Our threads and their locks belong to the parent.
    #[inline(always)]
    pub(crate) fn is_forked_child(&self) -> bool {
        self.is_forked_child.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn is_watching_awaits(&self) -> bool {
        self.shortest_wait.get() != Ticks::ZERO
    }

    /// Whether a wait or a delay of this length is counted.
    #[inline(always)]
    pub(crate) fn is_worth_counting(&self, length: Ticks) -> bool {
        self.is_watching_awaits() && length >= self.shortest_wait.get()
    }

    pub(crate) fn watch_awaits(&self, shortest_wait: Ticks) {
        self.epoch.fetch_add(1, Relaxed);
        self.shortest_wait.set(shortest_wait);
    }

    pub(crate) fn stop_watching_awaits(&self) {
        self.shortest_wait.set(Ticks::ZERO);
    }

    /// Tells this `Catcher`'s records from those of the last few. It has three bits.
    #[inline(always)]
    pub(crate) fn epoch(&self) -> u8 {
        self.epoch.load(Relaxed) % 8
    }

    /// A task that was woken after this was delayed by no long poll.
    pub(crate) fn long_until(&self) -> Ticks {
        if self.has_old_poll.load(Relaxed) { Ticks::NEVER } else { self.last_long_end.get() }
    }

    pub(crate) fn set_old_poll(&self, has_old_poll: bool) {
        if self.has_old_poll.load(Relaxed) != has_old_poll {
            self.has_old_poll.store(has_old_poll, Relaxed);
        }
    }

    /// Also wakes the watchdog, for its first round or its last.
    pub(crate) fn set_catching(&self, catching: bool) {
        extern "C" fn in_child() {
            if SETTINGS.is_catching() {
                SETTINGS.is_forked_child.store(true, Relaxed);
            }
        }
        static WATCH_FORKS: std::sync::Once = std::sync::Once::new();
        WATCH_FORKS.call_once(|| os::after_fork(in_child));
        self.catching.store(catching, SeqCst);
        self.wake();
    }

    /// Returns whether it was so already. A poll that begins just as this is set may not see it, so the watchdog looks
    /// once more before it sleeps.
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
        self.wakes.fetch_add(1, SeqCst);
        os::futex_wake(&self.wakes);
    }

    pub(crate) fn wakes(&self) -> u32 {
        self.wakes.load(Acquire)
    }

    /// Sleeps for at most `limit`, and not at all if there has been a wake since `wakes` was read.
    pub(crate) fn sleep(&self, wakes: u32, limit: Option<Duration>) {
        os::futex_wait(&self.wakes, wakes, limit);
    }
}
