//! Ends a mark when a waker is woken or dropped. It can run on any thread.

use super::cloning::Tag;
use super::counting::{WakerCall, WakerEnd};
use super::current::{count_wake, current, with_memory};
use super::untagged;
use crate::clock::{self, Ticks};
use crate::hot_path::records::{self, Counts, Mark, MarkRef, MarkState, RecordFlag, TaskKey};
use crate::hot_path::sites::Site;
use pollcatch_tokio_abi::names::Cloner;
use std::sync::atomic::Ordering::Relaxed;

/// Notes a wake or a drop, before it is passed on.
///
/// `is_parked` says of a task, by its header, whether it is neither running nor already woken.
#[inline(always)]
pub(crate) fn ended(
    key: TaskKey,
    tag: Option<Tag>,
    end: WakerEnd,
    origin: usize,
    is_parked: impl FnOnce() -> Option<bool>,
) {
    let Some((id, record)) = records::find(key) else { return };
    let current = current();
    let is_own = current.is_some_and(|current| current.is_polling(key, record));

    let is_first_wake = end != WakerEnd::Drop
        && is_parked().unwrap_or_else(|| !record.has(RecordFlag::Running) && record.woken_at.get() == Ticks::ZERO);
    if is_first_wake {
        record.woken_at.set(clock::now());
        count_wake();
    }
    let call = WakerCall { key, id, record, end, current, is_own, is_first_wake, origin };
    match tag {
        // The tag was made under an earlier `Catcher`, so its mark has gone.
        Some(tag) if tag.epoch != record.epoch.load(Relaxed) => {}
        Some(tag) => call.end_tagged(tag),
        // A future that wakes its own task, to be polled again, ends no wait.
        None if end == WakerEnd::WakeByRef && is_own => call.note_woken_by(Site::NONE),
        None => call.end_untagged(),
    }
}

/// Called once a child's wake has been passed on.
#[inline(always)]
pub(crate) fn child_woken() {
    with_memory(|memory| memory.waking_child.set(Site::NONE));
}

impl WakerCall {
    /// A task that a child's wake reaches was woken by that child's await, and not by its parent's.
    #[inline(always)]
    fn note_woken_by(&self, mut site: Site) {
        if self.end == WakerEnd::Drop {
            return;
        }
        with_memory(|memory| {
            if memory.waking_child.get() != Site::NONE {
                site = memory.waking_child.get();
            } else if self.key.is_child() {
                memory.waking_child.set(site);
            }
        });
        if self.is_first_wake {
            let last = self.record.woken_by.load(Relaxed);
            if last != site.0 {
                self.record.earlier_woken_by.store(last, Relaxed);
                self.record.woken_by.store(site.0, Relaxed);
            }
        }
    }

    /// The mark that this poll has just made, if the waker that is being dropped may be the one that it replaces.
    #[inline(always)]
    fn replacement(&self) -> Option<MarkRef> {
        if !self.is_own {
            return None;
        }
        let (last, may_replace) = with_memory(|memory| (memory.last.get(), memory.may_replace.take()));
        last.filter(|last| may_replace && self.end == WakerEnd::Drop && last.is_of(self.record))
    }

    #[inline(always)]
    fn end_tagged(&self, tag: Tag) {
        let Some(cell) = self.record.cell(tag.index) else { return };
        let mark = cell.get();
        let heir = self.replacement().filter(|new| new.index != tag.index && is_same_wait(mark, new.cell.get()));
        if let Some(heir) = heir {
            heir.cell.since.set(cell.since.get());
        } else if mark.state.is_tagged_wait() {
            self.count_tagged_wait(cell);
        }
        self.note_woken_by(mark.site);
        if self.end == WakerEnd::WakeByRef {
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
    fn end_untagged(&self) {
        let (record, counts) = (self.record, self.record.counts());
        let replacement = self.replacement().filter(|new| new.cell.get().state.is_untagged());
        let is_yield = |counts: &Counts| self.end == WakerEnd::Wake && counts.yields > 0;
        if replacement.is_none() && !is_yield(&counts) {
            let site = self.count_untagged_wait(counts);
            self.note_woken_by(site);
        }
        let changed = self.update_counts(|counts| {
            if is_yield(counts) {
                counts.yields -= 1;
                return;
            }
            counts.ends = counts.next_end();
            match self.end {
                WakerEnd::WakeByRef => counts.was_woken_by_ref = true,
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
}

/// Whether a new mark goes on with an old one's wait. A semaphore's future can be polled from several lines.
#[inline(always)]
fn is_same_wait(old: Mark, new: Mark) -> bool {
    let are_semaphores = || [old, new].iter().all(|mark| mark.site.cloner() == Some(Cloner::Semaphore));
    let is_same_await = || old.site == new.site || are_semaphores() || old.site.is_same_await(new.site);
    old.state.is_tagged_wait() && new.state.is_tagged_wait() && is_same_await()
}
