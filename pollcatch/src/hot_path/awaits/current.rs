//! The task that this thread is polling, and what is noted as its poll begins.

use super::{unpolled, untagged};
use crate::clock::Ticks;
use crate::hot_path::events::Delay;
use crate::hot_path::records::{self, MarkRef, Record, TaskKey};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::sites::Site;
use crate::hot_path::slot::Slot;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy)]
pub(super) struct Current {
    pub(super) key: TaskKey,
    pub(super) id: u32,
    pub(super) record: &'static Record,
    pub(super) slot: &'static Slot,
    /// The await that it was woken from.
    pub(super) woken_by: Site,
    /// When that was. Zero if it did not wait for this poll, as after a yield or an abort.
    pub(super) woken_at: Ticks,
    /// Where on the stack its poll began.
    pub(super) base: usize,
    /// The same for all tasks of one type.
    pub(super) family: u64,
}

impl Current {
    /// Whether this record is that of the task, or of a child that has been polled in this poll of the task.
    #[inline(always)]
    pub(super) fn is_polling(&self, key: TaskKey, record: &Record) -> bool {
        key == self.key || (key.is_child() && record.polled_at.get() == self.record.polled_at.get())
    }

    /// The stack from the function that has `origin` in its frame, out to the task's poll.
    #[inline(always)]
    pub(super) fn site(&self, origin: usize, label: u16) -> Site {
        Site::of(origin..self.base, self.family, label, &self.slot.walker)
    }
}

/// What a poll remembers from one call of a waker to the next.
pub(super) struct PollMemory {
    /// The last mark that was made.
    pub(super) last: Cell<Option<MarkRef>>,
    /// Whether that mark's clone may be replacing an older one, which would then be dropped next.
    pub(super) may_replace: Cell<bool>,
    /// The last mark that was cleared, which spares a search for an empty one.
    pub(super) cleared: Cell<Option<MarkRef>>,
    /// The data of the waker that Tokio is polling a `JoinHandle` with, or 0.
    pub(super) joining: Cell<u64>,
    /// How many clones the thread has made at awaits, and the site of the last.
    pub(super) clones: Cell<(u32, Site)>,
    /// The site of the child whose wake is being passed on to its parent.
    pub(super) waking_child: Cell<Site>,
}

thread_local! {
    static CURRENT: Cell<Option<Current>> = const { Cell::new(None) };
    static MEMORY: PollMemory = const {
        PollMemory { last: Cell::new(None), may_replace: Cell::new(false), cleared: Cell::new(None), joining: Cell::new(0), clones: Cell::new((0, Site::NONE)), waking_child: Cell::new(Site::NONE) }
    };
    static WAKES: Cell<u64> = const { Cell::new(0) };
    static IS_SHUTTING_DOWN: Cell<bool> = const { Cell::new(false) };
}

// These use `try_with`, since `with` is not marked inline. No value has a destructor, so it never fails.

#[inline(always)]
pub(super) fn current() -> Option<Current> {
    CURRENT.try_with(Cell::get).ok()?
}

#[inline(always)]
pub(super) fn with_memory<T: Default>(work: impl FnOnce(&PollMemory) -> T) -> T {
    MEMORY.try_with(work).unwrap_or_default()
}

#[inline(always)]
fn set_current(current: Option<Current>) {
    let _ = CURRENT.try_with(
        #[inline(always)]
        |cell| cell.set(current),
    );
    with_memory(
        #[inline(always)]
        |memory| {
            memory.last.set(None);
            memory.cleared.set(None);
        },
    );
}

#[inline(always)]
pub(super) fn count_wake() {
    let _ = WAKES.try_with(|wakes| wakes.set(wakes.get().wrapping_add(1)));
}

/// How many parked tasks this thread has woken since the last call.
#[cfg_attr(not(feature = "tokio"), allow(dead_code))]
pub(crate) fn take_wakes() -> u64 {
    WAKES.take()
}

/// Runs the code that drops a task as its runtime shuts down. The guards that it lets go of end no hang.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) fn shut_down(drop_task: impl FnOnce()) {
    // Tokio catches a panic in the task's drop, so nothing unwinds through here.
    let outer = IS_SHUTTING_DOWN.replace(true);
    drop_task();
    IS_SHUTTING_DOWN.set(outer);
}

#[inline(always)]
pub(super) fn is_shutting_down() -> bool {
    IS_SHUTTING_DOWN.try_with(Cell::get).unwrap_or(false)
}

/// Makes a task the current one, until this is dropped.
pub(crate) struct Polling {
    outer: Option<Current>,
    /// `None` if the task's awaits are not watched.
    pub(crate) record: Option<&'static Record>,
}

impl Polling {
    /// Called in the function that then polls the task, with the thread's slot if the poll is timed.
    #[inline(always)]
    pub(crate) fn enter(key: Option<TaskKey>, runtime: u64, family: u64, slot: Option<&'static Slot>) -> Polling {
        let base = crate::os::stack_position();
        let outer = current();
        // No closure makes this, since a copy from memory that was just written stalls the CPU.
        let mut current = None;
        if let (Some(key), Some(slot), true) = (key, slot, SETTINGS.is_watching_awaits())
            && let Some((id, record)) = records::find(key).or_else(|| records::create(key, &slot.spares))
        {
            record.runtime.store(runtime as u32, Relaxed);
            let (woken_at, woken_by) = (record.woken_at.get(), count_delay(record, slot));
            if woken_by.is_child() {
                unpolled::begin(record, woken_by, woken_at, &slot.spares);
            }
            begin_poll(record, slot.start.get());
            current = Some(Current { key, id, record, slot, woken_by, woken_at, base, family });
        }
        set_current(current);
        Polling { outer, record: current.map(|current| current.record) }
    }
}

impl Drop for Polling {
    #[inline(always)]
    fn drop(&mut self) {
        set_current(self.outer);
    }
}

/// Counts the time from the task's wake to this poll, if a long poll may be to blame. Returns the await that was woken.
#[inline(always)]
fn count_delay(record: &Record, slot: &Slot) -> Site {
    let period = record.woken_at.get()..slot.start.get();
    if period.start == Ticks::ZERO {
        return Site::NONE;
    }
    let site = Site(record.woken_by.load(Relaxed));
    if SETTINGS.is_worth_counting(period.end - period.start) && period.start < SETTINGS.long_until() {
        slot.events.push_delay(Delay { period, site, runtime: record.runtime.load(Relaxed), tasks: 1 });
    }
    site
}

#[inline(always)]
pub(super) fn begin_poll(record: &'static Record, start: Ticks) {
    record.polled_at.set(start);
    record.woken_at.set(Ticks::ZERO);
    record.clones_in_earlier_poll.store(record.clones_in_poll.load(Relaxed).try_into().unwrap_or(u8::MAX), Relaxed);
    record.clones_in_poll.store(0, Relaxed);
    if record.untagged_marks.load(Relaxed) != 0 {
        untagged::settle(record);
    }
}
