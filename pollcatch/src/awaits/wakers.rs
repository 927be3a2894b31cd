//! The hot path: what is noted as a task is polled, and as its waker is cloned, woken and dropped.
//!
//! A record is written before a poll and during it, never after: by then another thread may be polling the task.

use super::events::{Delay, Event, Wait};
use super::keys::{ADDRESS_BITS, TaskKey};
use super::limits::reached;
use super::records::{BRANCHES, Mark, Record, State, Turn};
use super::sites::Site;
use crate::clock::{self, SharedTicks, Ticks};
use crate::labels;
use crate::poll::{self, SETTINGS, Slot};
use pollcatch_report::waits::Limit;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

/// The shortest wait or delay that is counted, or zero while awaits are not watched.
static SHORTEST: SharedTicks = SharedTicks::new(Ticks::ZERO);

#[inline(always)]
pub(crate) fn is_watching() -> bool {
    SHORTEST.get() != Ticks::ZERO
}

/// `None` ends the watching.
pub(crate) fn set_watching(shortest: Option<Ticks>) {
    SHORTEST.set(shortest.unwrap_or(Ticks::ZERO));
}

#[inline(always)]
pub(super) fn is_long(length: Ticks) -> bool {
    length >= SHORTEST.get()
}

/// In a record's `held_over`, where no site has this number: in its last poll, the task woke a waker of an earlier one.
///
/// Some futures wake the waker that they replace, as hyper's client does. No tagged waker equals the task's own, so such a
/// future would replace it in every poll, for ever. One poll with plain clones ends that.
const WOKE_ITSELF: u16 = u16::MAX;

/// The task that this thread is polling.
#[derive(Clone, Copy)]
pub(super) struct Current {
    task: TaskKey,
    pub(super) record: &'static Record,
    pub(super) id: u32,
    /// The await that it was woken from.
    woken_from: Site,
    /// Whether its waker's clones get no tag in this poll.
    is_plain: bool,
    /// Where on the stack its poll began, and what kind of task it is.
    base: usize,
    family: u64,
}

thread_local! {
    pub(super) static CURRENT: Cell<Option<Current>> = const { Cell::new(None) };
    /// The parked tasks that this thread has woken since its root future's poll began.
    pub(crate) static WAKES: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
pub(super) fn current() -> Option<Current> {
    CURRENT.try_with(Cell::get).ok()?
}

#[inline(always)]
fn set_current(current: Option<Current>) {
    let _ = CURRENT.try_with(
        #[inline(always)]
        |cell| cell.set(current),
    );
}

/// The data of a waker that was cloned at an await: the task's key, a branch of its record, and that branch's turn.
///
/// The task's address is in the tag itself, so nothing that befalls a record can misdirect a wake.
#[derive(Clone, Copy)]
pub(crate) struct Tag(pub(crate) u64);

impl Tag {
    /// The bits above a key's size.
    const BRANCH_SHIFT: u32 = 4;

    #[inline(always)]
    fn new(task: TaskKey, branch: usize, turn: Turn) -> Tag {
        Tag(u64::from(turn.0) << ADDRESS_BITS | task.0 | (branch as u64) << Tag::BRANCH_SHIFT)
    }

    #[inline(always)]
    fn branch(self) -> usize {
        (self.0 >> Tag::BRANCH_SHIFT) as usize % 8
    }

    #[inline(always)]
    fn turn(self) -> Turn {
        Turn((self.0 >> ADDRESS_BITS) as u16)
    }

    #[inline(always)]
    pub(crate) fn task(self) -> u64 {
        TaskKey(self.0).address()
    }

    /// The record, and the await's mark if it still waits and no later clone has taken its place.
    #[inline(always)]
    pub(super) fn find(self) -> Option<(&'static Record, Option<Mark>)> {
        let (_, record) = TaskKey(self.0).find()?;
        let mark = record.mark(self.branch());
        Some((record, (mark.is_waiting() && mark.turn() == self.turn()).then_some(mark)))
    }
}

/// Makes a task the current one, until this is dropped.
pub(crate) struct Polling {
    outer: Option<Current>,
    /// `None` if it has no record.
    pub(crate) task: Option<TaskKey>,
}

impl Polling {
    /// Called in the function that then polls the task, with the thread's slot if the poll is timed.
    #[inline(always)]
    pub(crate) fn enter(task: Option<TaskKey>, family: u64, slot: Option<&'static Slot>) -> Polling {
        let base = crate::os::stack_position();
        // No closure makes it, since a copy from memory that was just written stalls the CPU.
        let outer = current();
        let mut current = None;
        if let (Some(task), Some(slot), true) = (task, slot, is_watching())
            && let Some((id, record)) = task.record(&slot.spares)
        {
            let is_plain = record.held_over.load(Relaxed) == WOKE_ITSELF;
            is_plain.then(|| record.held_over.store(Site::NONE.0, Relaxed));
            current = Some(Current { task, record, id, is_plain, woken_from: begin(record, id, slot), base, family });
        }
        set_current(current);
        Polling { outer, task: current.map(|current| current.task) }
    }
}

impl Drop for Polling {
    #[inline(always)]
    fn drop(&mut self) {
        set_current(self.outer);
    }
}

/// Begins a poll's turn, and counts the waits and the delay that have ended. Returns the await that was woken.
#[inline(always)]
fn begin(record: &Record, id: u32, slot: &Slot) -> Site {
    let (start, last, woken_at) = (slot.start.get(), record.turn(), record.woken_at.get());
    record.turn.store(last.next_poll().0, Relaxed);
    record.polled_at.set(start);
    record.woken_at.set(Ticks::ZERO);
    let mut woken_from = Site::NONE;
    for branch in 0..BRANCHES {
        let mark = record.mark(branch);
        if mark.state() == State::Woken {
            record.set_mark(branch, Mark::EMPTY);
            woken_from = mark.site();
            if !woken_from.is_idle() {
                count_wait(
                    record,
                    id,
                    branch,
                    woken_from,
                    if woken_at == Ticks::ZERO { start } else { woken_at },
                    slot,
                );
            }
        }
    }
    if last.next_poll().poll() == 0 {
        forget_older_than(record, last);
    }
    if woken_at != Ticks::ZERO && is_long(start - woken_at) && woken_at < SETTINGS.long_until() {
        let (label, runtime) = (record.label.load(Relaxed), slot.runtime().number as u32);
        slot.events.push_delay(Delay { period: woken_at..start, site: woken_from, label, runtime, tasks: 1 });
    }
    woken_from
}

#[inline(never)]
fn count_wait(record: &Record, taker: u32, branch: usize, site: Site, end: Ticks, slot: &Slot) {
    let period = record.since[branch].get()..end;
    if is_long(period.end - period.start) {
        let [releaser, held_over] = [&record.releaser, &record.held_over].map(|site| Site(site.load(Relaxed)));
        slot.events.push(Event::Wait(Wait { period, site, is_for_pool: false, releaser, held_over, taker }));
    }
}

/// A poll's number has wrapped, so an await that was left long ago could pass for a new one.
#[cold]
fn forget_older_than(record: &Record, last: Turn) {
    let old = (0..BRANCHES).filter(|&branch| record.mark(branch).turn().poll() != last.poll());
    old.for_each(|branch| record.set_mark(branch, Mark::EMPTY));
}

/// Notes an await, if `task` is the one that this thread is polling. It must be inlined into the waker's `clone`.
#[inline(always)]
pub(crate) fn cloned(task: u64) -> Option<Tag> {
    let current = current().filter(|current| current.task.address() == task)?;
    Some(note_await(current)).filter(|_| !current.is_plain)
}

#[inline(always)]
fn note_await(Current { task, record, base, family, .. }: Current) -> Tag {
    let (site, turn) = (Site::here(base, family), record.turn().next_await());
    record.turn.store(turn.0, Relaxed);
    record.label.store(poll::own_slot().and_then(|slot| slot.label.get()).map_or(0, labels::number), Relaxed);
    // A future that is still pending clones the waker again in each poll, and that is the same wait.
    let mut vacant = BRANCHES;
    for branch in (0..BRANCHES).rev() {
        let mark = record.mark(branch);
        if mark == Mark::EMPTY {
            vacant = branch;
        } else if mark.site() == site && mark.is_waiting() && mark.turn().next_poll().poll() == turn.poll() {
            record.set_mark(branch, Mark::new(site, turn));
            return Tag::new(task, branch, turn);
        }
    }
    let branch = if vacant < BRANCHES { vacant } else { make_room(record, site, turn) };
    record
        .since
        .get(branch)
        .inspect(|since| since.set(if site.is_idle() { record.polled_at.get() } else { clock::now() }));
    record.set_mark(branch, Mark::new(site, turn));
    Tag::new(task, branch, turn)
}

/// A branch that an earlier poll left, or `BRANCHES` if this poll has used them all.
#[cold]
fn make_room(record: &Record, site: Site, turn: Turn) -> usize {
    let older = (0..BRANCHES).filter(|&branch| record.mark(branch).turn().poll() != turn.poll());
    older.max_by_key(|&branch| turn.poll().wrapping_sub(record.mark(branch).turn().poll())).unwrap_or_else(|| {
        if (0..BRANCHES).all(|branch| record.mark(branch).site() != site) {
            reached(Limit::Branches);
        }
        BRANCHES
    })
}

/// Notes a wake, before it is passed on. `is_parked` is whether the task is neither running nor already woken.
#[inline(always)]
pub(crate) fn woke(tag: Tag, is_parked: bool) {
    let Some((record, mark)) = tag.find().filter(|_| is_watching()) else { return };
    let now = if is_parked { clock::now() } else { Ticks::ZERO };
    if is_parked {
        record.woken_at.set(now);
        let _ = WAKES.try_with(|wakes| wakes.set(wakes.get().wrapping_add(1)));
    }
    if let Some(mark) = mark {
        if !mark.site().is_idle() {
            note_release(record, record.since[tag.branch()].get(), now);
        }
        // If this overwrites a mark of a poll that is under way, the wake brings another poll, which makes it anew.
        record.set_mark(tag.branch(), mark.with(State::Woken));
    }
    let is_own = || current().is_some_and(|current| current.task.address() == tag.task());
    if !is_parked && is_own() && tag.turn().poll() != record.turn().poll() {
        record.held_over.store(WOKE_ITSELF, Relaxed);
    }
}

#[inline(never)]
fn note_release(record: &Record, since: Ticks, now: Ticks) {
    let is_counted = is_long(if now == Ticks::ZERO { clock::now() } else { now } - since);
    let sites = current().filter(|_| is_counted).map(|releaser| {
        // If the wait began before this poll, the releaser held on through the await that it has just come from.
        let was_parked = since < releaser.record.polled_at.get();
        [Site::here(releaser.base, releaser.family), if was_parked { releaser.woken_from } else { Site::NONE }]
    });
    let [releaser, held_over] = sites.unwrap_or_default();
    record.releaser.store(releaser.0, Relaxed);
    record.held_over.store(held_over.0, Relaxed);
}

/// Notes that a waker is dropped unused. If its await was still waiting, that has been cancelled.
#[inline(always)]
pub(crate) fn dropped(tag: Tag) {
    let Some((record, Some(mark))) = tag.find() else { return };
    if record.replace_mark(tag.branch(), mark, Mark::EMPTY) && !mark.site().is_idle() {
        count_cancelled(tag, record, mark.site());
    }
}

#[cold]
fn count_cancelled(tag: Tag, record: &Record, site: Site) {
    // Anywhere else, it is the runtime that is shutting down.
    let slot = poll::own_slot().filter(|_| current().is_some_and(|current| current.task.address() == tag.task()));
    let period = record.since[tag.branch()].get()..record.polled_at.get();
    if let Some(slot) = slot.filter(|_| is_long(period.end - period.start)) {
        slot.events.push(Event::Wait(Wait { period, site, ..Wait::default() }));
    }
}
