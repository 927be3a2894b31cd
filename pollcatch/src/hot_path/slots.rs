//! All slots. They are reused and never freed, so there are as many as threads have ever polled or run jobs at once.

use super::profile::{ProfileTable, SHARED_PROFILE};
use super::settings::SETTINGS;
use super::slot::{Runtime, Slot, SlotOwner};
use crate::os::Thread;
use crate::sync::lock;
use pollcatch_format::PollCounts;
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The most threads that are remembered after their exit, until the recording next asks.
pub(crate) const MAX_DEPARTED: usize = 4096;
/// A slot is reused only while more than this are free, so that the watchdog has time to see a thread's last moments.
const SPARE_SLOTS: usize = 8;

/// A thread that has polled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Poller {
    pub(crate) thread: Thread,
    pub(crate) runtime: Runtime,
    pub(crate) has_untimed_root: bool,
}

struct Slots {
    all: Vec<&'static Slot>,
    /// The longest free first.
    free: VecDeque<&'static Slot>,
    /// The CPU time between samples. Zero is none.
    interval: Duration,
    departed: Vec<Poller>,
}

static SLOTS: Mutex<Slots> =
    Mutex::new(Slots { all: Vec::new(), free: VecDeque::new(), interval: Duration::ZERO, departed: Vec::new() });
/// Whether a thread could get no timer.
pub(crate) static TIMER_REFUSED: AtomicBool = AtomicBool::new(false);

thread_local!(pub(super) static OWN_SLOT: Cell<Option<&'static Slot>> = const { Cell::new(None) });

/// The calling thread's slot, if it has one.
#[inline]
pub(crate) fn own() -> Option<&'static Slot> {
    OWN_SLOT.try_with(Cell::get).ok()?
}

/// Every thread's table.
pub(crate) fn profiles() -> Vec<&'static ProfileTable> {
    all().into_iter().map(|slot| &slot.profile).chain([&SHARED_PROFILE]).collect()
}

/// The table that the calling thread adds to.
#[inline]
pub(crate) fn own_profile() -> &'static ProfileTable {
    own().map_or(&SHARED_PROFILE, |slot| &slot.profile)
}

impl Slot {
    /// Gives the calling thread a slot.
    pub(super) fn take() -> &'static Slot {
        let (thread, mut slots) = (Thread::current(), lock(&SLOTS));
        let reused = if slots.free.len() > SPARE_SLOTS { slots.free.pop_front() } else { None };
        let slot = reused.unwrap_or_else(|| {
            let slot: &'static Slot = Box::leak(Box::new(Slot::new(slots.all.len())));
            slots.all.push(slot);
            slot
        });
        *lock(&slot.owner) = SlotOwner { thread, is_alive: true, ..SlotOwner::default() };
        slot.thread_id.store(thread.id, Relaxed);
        slot
    }

    /// Starts sampling the calling thread, whose slot this is. `tag` runs in the signal handler.
    pub(super) fn attach(&'static self, tag: fn() -> [u64; 4]) {
        if SETTINGS.is_watching_awaits() {
            self.events.prepare();
            self.walker.prepare();
        }
        let timer = self.buffer.attach(tag);
        TIMER_REFUSED.fetch_or(timer.is_none(), Relaxed);
        let slots = lock(&SLOTS);
        if let Some(timer) = &timer {
            timer.set(slots.interval);
        }
        let mut owner = lock(&self.owner);
        (owner.has_polled, owner.timer) = (true, timer);
    }

    /// The caller must not write the slot again.
    pub(super) fn give_back(&'static self) {
        let poller = self.poller();
        self.clear();
        let mut owner = lock(&self.owner);
        (owner.is_alive, owner.timer) = (false, None);
        drop(owner);
        self.buffer.detach();
        let mut slots = lock(&SLOTS);
        slots.free.push_back(self);
        if SETTINGS.is_catching() && slots.departed.len() < MAX_DEPARTED {
            slots.departed.extend(poller);
        }
    }

    fn poller(&self) -> Option<Poller> {
        let owner = lock(&self.owner);
        (owner.is_alive && owner.has_polled).then(|| Poller {
            thread: owner.thread,
            runtime: self.runtime(),
            has_untimed_root: self.has_untimed_root(),
        })
    }
}

/// Adds to `known` the slots made since it was last filled.
pub(crate) fn refresh(known: &mut Vec<&'static Slot>) {
    known.extend_from_slice(&lock(&SLOTS).all[known.len()..]);
}

pub(crate) fn all() -> Vec<&'static Slot> {
    lock(&SLOTS).all.clone()
}

/// Sets the CPU time between each thread's samples. Zero stops them.
pub(crate) fn sample_every(interval: Duration) {
    let mut slots = lock(&SLOTS);
    slots.interval = interval;
    for slot in &slots.all {
        if let Some(timer) = &lock(&slot.owner).timer {
            timer.set(interval);
        }
    }
}

/// The threads that poll, and those that have exited since the last call that had `forget`.
pub(crate) fn pollers(forget: bool) -> Vec<Poller> {
    let mut slots = lock(&SLOTS);
    let mut pollers = if forget { std::mem::take(&mut slots.departed) } else { slots.departed.clone() };
    pollers.extend(slots.all.iter().filter_map(|slot| slot.poller()));
    pollers
}

/// The polls begun under any `Catcher` so far.
pub(crate) fn poll_counts() -> PollCounts {
    lock(&SLOTS).all.iter().fold(PollCounts::default(), |sum, slot| sum.zip(slot.counts(), u64::wrapping_add))
}
