//! What every poll reads, and how the watchdog is woken.

use crate::clock::{SharedTicks, Ticks};
use crate::os;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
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
    pub(super) last_long_end: SharedTicks,
    has_old_poll: AtomicBool,
}

pub(crate) static SETTINGS: Settings = Settings {
    catching: AtomicBool::new(false),
    asleep: AtomicBool::new(false),
    wakes: AtomicU32::new(0),
    threshold: SharedTicks::new(Ticks::NEVER),
    last_long_end: SharedTicks::new(Ticks::ZERO),
    has_old_poll: AtomicBool::new(false),
};

impl Settings {
    #[inline(always)]
    pub(crate) fn is_catching(&self) -> bool {
        self.catching.load(Relaxed)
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
