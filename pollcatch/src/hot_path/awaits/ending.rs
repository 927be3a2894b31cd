//! Ends a mark when a waker is woken or dropped, and counts the wait. It can run on any thread.

use super::cloning::Tag;
use super::current::{Current, MarkRef, count_wake, current, with_memory};
use super::untagged;
use crate::clock::{self, Ticks};
use crate::hot_path::events::{EndedWait, Event, SHARED_EVENTS};
use crate::hot_path::records::{self, Counts, Key, Mark, MarkCell, MarkState, Record, RecordFlag};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::sites::Site;
use pollcatch_tokio_abi::names::Cloner;
use std::sync::atomic::Ordering::Relaxed;

/// What is being done to a waker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Wake,
    WakeByRef,
    Drop,
}

/// One call of a waker's `wake`, `wake_by_ref` or `drop`.
struct WakerCall {
    key: Key,
    id: u32,
    record: &'static Record,
    end: End,
    /// The task that this thread is polling, and whether the waker is that task's or one of its children's.
    current: Option<Current>,
    is_own: bool,
    /// An address in the frame of the vtable's function.
    origin: usize,
}

/// Notes a wake or a drop, before it is passed on.
///
/// `is_parked` says of a task, by its header, whether it is neither running nor already woken.
#[inline(always)]
pub(crate) fn ended(key: Key, tag: Option<Tag>, end: End, origin: usize, is_parked: impl FnOnce() -> Option<bool>) {
    let Some((id, record)) = records::find(key) else { return };
    let current = current();
    let is_own = current.is_some_and(|current| current.is_polling(key, record));
    let call = WakerCall { key, id, record, end, current, is_own, origin };

    let is_first_wake = end != End::Drop
        && is_parked().unwrap_or_else(|| !record.has(RecordFlag::Running) && record.woken_at.get() == Ticks::ZERO);
    if is_first_wake {
        record.woken_at.set(clock::now());
        count_wake();
    }
    match tag {
        Some(tag) if tag.epoch != record.epoch.load(Relaxed) => {}
        Some(tag) => call.end_tagged(tag, is_first_wake),
        // A future that wakes its own task, to be polled again, ends no wait.
        None if end == End::WakeByRef && is_own => call.note_woken_by(Site::NONE, is_first_wake),
        None => call.end_untagged(is_first_wake),
    }
}

impl WakerCall {
    #[inline(always)]
    fn note_woken_by(&self, site: Site, is_first_wake: bool) {
        if is_first_wake {
            self.record.woken_by.store(site.0, Relaxed);
        }
    }

    /// The mark that this poll has just made, if the waker that is being dropped may be the one that it replaces.
    #[inline(always)]
    fn replacement(&self) -> Option<MarkRef> {
        if !self.is_own {
            return None;
        }
        let (last, may_replace) = with_memory(|memory| (memory.last.get(), memory.may_replace.take()));
        last.filter(|last| may_replace && self.end == End::Drop && last.is_of(self.record))
    }

    #[inline(always)]
    fn end_tagged(&self, tag: Tag, is_first_wake: bool) {
        let Some(cell) = self.record.cell(tag.index) else { return };
        let mark = cell.get();
        self.note_woken_by(mark.site, is_first_wake);
        let heir = self.replacement().filter(|new| new.index != tag.index && is_same_wait(mark, new.cell.get()));
        if let Some(heir) = heir {
            heir.cell.since.set(cell.since.get());
        } else if mark.state.is_tagged_wait() && !mark.site.is_idle() {
            self.count_wait(cell, true);
        }
        if self.end == End::WakeByRef {
            return cell.set(Mark { state: MarkState::Woken, ..mark });
        }
        cell.clear();
        if self.is_own {
            with_memory(|memory| memory.cleared.set(Some(MarkRef { record: self.record, cell, index: tag.index })));
        }
        if self.key.is_child() {
            self.update_counts(|counts| counts.tagged = counts.tagged.saturating_sub(1));
        }
    }

    #[inline(never)]
    fn end_untagged(&self, is_first_wake: bool) {
        let (record, counts) = (self.record, self.record.counts());
        let replacement = self.replacement().filter(|new| new.cell.get().state.is_untagged());
        let is_yield = |counts: &Counts| self.end == End::Wake && counts.yields > 0;
        if replacement.is_none() && !is_yield(&counts) {
            self.count_untagged_waits(counts, is_first_wake);
        }
        let changed = self.update_counts(|counts| {
            if is_yield(counts) {
                counts.yields -= 1;
                return;
            }
            counts.ends = counts.next_end();
            match self.end {
                End::WakeByRef => counts.was_woken_by_ref = true,
                // A scheduler that shuts down drops the wakers of yields.
                _ if counts.untagged == 0 => counts.yields = counts.yields.saturating_sub(1),
                _ => counts.untagged -= 1,
            }
        });
        let Some((before, after)) = changed.filter(|_| self.is_own) else { return };
        if let Some(new) = replacement.filter(|new| new.cell.get().ends == before.ends) {
            // Its site had two wakers a moment ago, so it still has one, whichever waker this is.
            new.cell.set(Mark { ends: after.ends, ..new.cell.get() });
        }
        untagged::check_balance(record, after);
    }

    /// Counts the wait that has ended or, if it could be any of several, each of those as uncertain.
    fn count_untagged_waits(&self, counts: Counts, is_first_wake: bool) {
        let marks = self.record.untagged_marks.load(Relaxed);
        let is_certain = marks == 1 && (counts.untagged == 1 || self.end != End::Drop);
        let mut site = Site::NONE;
        for cell in self.record.cells().filter(|cell| cell.get().state.is_untagged()).take(marks.into()) {
            let mark = cell.get();
            if mark.ends == counts.ends && counts.untagged > 0 {
                site = if is_certain { mark.site } else { Site::NONE };
                if !mark.site.is_idle() {
                    self.count_wait(cell, is_certain);
                }
            }
        }
        self.note_woken_by(site, is_first_wake);
    }

    /// Returns the counts before and after the change. `None` if the record has gone, as a child's does with its last waker.
    #[inline(always)]
    fn update_counts(&self, change: impl Fn(&mut Counts)) -> Option<(Counts, Counts)> {
        let (before, after) = self.record.update_counts(|counts| {
            let had_wakers = counts.wakers() > 0;
            change(counts);
            counts.is_dead = self.key.is_child() && had_wakers && counts.wakers() == 0;
        })?;
        if after.is_dead {
            with_memory(|memory| {
                memory.last.set(None);
                memory.cleared.set(None);
            });
            records::end_child(self.key, self.id);
            return None;
        }
        Some((before, after))
    }

    #[inline(never)]
    fn count_wait(&self, cell: &MarkCell, is_certain: bool) {
        let end = match (self.end, self.current) {
            (End::Wake | End::WakeByRef, _) => clock::now(),
            (End::Drop, Some(current)) if self.is_own || self.key.is_child() => current.record.polled_at.get(),
            // Outside the task's own poll, it is the runtime that is shutting down.
            (End::Drop, _) => return,
        };
        let period = cell.since.get()..end;
        if !SETTINGS.is_worth_counting(period.end - period.start) {
            return;
        }
        let mut wait = EndedWait { period, site: cell.get().site, is_certain, ..EndedWait::default() };
        if self.end != End::Drop && is_certain {
            wait.taker = Some(self.key);
            if let Some(releaser) = self.current {
                wait.releaser = releaser.site(self.origin);
                // If the wait began before this poll, the releaser held on through the await that it has just come from.
                if wait.period.start < releaser.record.polled_at.get() {
                    wait.held_over = releaser.woken_by;
                }
            }
        }
        self.current.map_or(&SHARED_EVENTS, |current| &current.slot.events).push(Event::Wait(wait));
    }
}

/// Whether a new mark goes on with an old one's wait. A semaphore's future can be polled from several lines.
#[inline(always)]
fn is_same_wait(old: Mark, new: Mark) -> bool {
    let are_semaphores = || [old, new].iter().all(|mark| mark.site.cloner() == Some(Cloner::Semaphore));
    old.state.is_tagged_wait() && new.state.is_tagged_wait() && (old.site == new.site || are_semaphores())
}
