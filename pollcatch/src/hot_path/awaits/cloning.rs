//! Makes a mark when a waker is cloned.

use super::current::{Current, begin_poll, current, with_memory};
use super::{unpolled, untagged};
use crate::clock::{self, Ticks};
use crate::hot_path::limits::reached;
use crate::hot_path::records::{self, Counts, Mark, MarkRef, MarkState, Record, RecordFlag, Spares, TaskKey};
use crate::hot_path::sites::Site;
use crate::labels;
use pollcatch_format::Limit;
use pollcatch_tokio_abi::names::Cloner;
use std::sync::atomic::Ordering::Relaxed;

/// The most clones of one poll that get a tag. That covers a `join_all` of 30 with a timeout on each. A tag costs a clone
/// and a drop in every poll, so the rest of a `select_all` of thousands are only counted.
const MAX_TAGS_IN_POLL: u16 = 64;

/// Names a mark of a task.
#[derive(Clone, Copy)]
pub(crate) struct Tag {
    pub(crate) index: u8,
    /// The epoch of the task's record.
    pub(crate) epoch: u8,
}

/// Notes that a waker has been cloned. `origin` is an address in the frame of the vtable's function, or 0 for no await.
///
/// `has_arc_count` is [`RecordFlag::HasArcCount`], for a child. Returns the tag that the clone must get, if any.
#[inline(always)]
pub(crate) fn cloned(key: TaskKey, origin: usize, has_arc_count: bool) -> Option<Tag> {
    match current().filter(|_| origin != 0) {
        Some(current) if current.key == key => note_await(&current, key, current.record, origin),
        Some(current) if key.is_child() => note_childs_await(&current, key, origin, has_arc_count),
        _ => {
            // It is a copy of a stored waker, and no await.
            if let Some((_, record)) = records::find(key) {
                record.update_counts(|counts| counts.untagged = counts.untagged.saturating_add(1));
            }
            None
        }
    }
}

/// We do not see a child's polls. So its record is made at its first clone, and freed with its last waker.
#[inline(never)]
fn note_childs_await(current: &Current, key: TaskKey, origin: usize, has_arc_count: bool) -> Option<Tag> {
    // This count keeps the record from being freed by a wake on another thread. It becomes the new waker's.
    let hold = |(_, record): (u32, &'static Record)| {
        record.update_counts(|counts| counts.tagged = counts.tagged.saturating_add(1)).map(|_| record)
    };
    let record = records::find(key).and_then(hold).or_else(|| hold(records::create(key, &current.slot.spares)?))?;
    let start = current.record.polled_at.get();
    if record.polled_at.get() != start || record.woken_at.get() != Ticks::ZERO {
        record.runtime.store(current.record.runtime.load(Relaxed), Relaxed);
        record.set(RecordFlag::HasArcCount, has_arc_count);
        begin_poll(record, start);
    }
    let tag = note_await(current, key, record, origin);
    if tag.is_none() {
        record.update_counts(|counts| counts.tagged = counts.tagged.saturating_sub(1));
    }
    tag
}

#[inline(always)]
fn note_await(current: &Current, key: TaskKey, record: &'static Record, origin: usize) -> Option<Tag> {
    let site = current.site(origin, current.slot.label.get().map_or(0, labels::number));
    if key.is_child() {
        site.set_child();
    } else if site.is_parent() {
        unpolled::end(current.record, site, current.woken_by, &current.slot.profile);
    }
    let cloner = site.cloner();
    if cloner == Some(Cloner::Yield) && note_yield(record, site) {
        return None;
    }
    with_memory(|memory| memory.clones.set((memory.clones.get().0.wrapping_add(1), site)));
    let clones = record.clones_in_poll.load(Relaxed);
    let sequence = record.sequence.load(Relaxed).wrapping_add(1);
    record.clones_in_poll.store(clones.saturating_add(1), Relaxed);
    record.sequence.store(sequence, Relaxed);

    let stays_in_tokio = matches!(cloner, Some(Cloner::Keeper | Cloner::Semaphore)) || is_for_join_handle(key);
    if stays_in_tokio
        && clones < MAX_TAGS_IN_POLL
        && let Some(mark) = empty_mark(record, &current.slot.spares)
    {
        mark.cell.since.set(clock::now());
        mark.cell.set(Mark { state: MarkState::Tagged, site, ends: 0, sequence });
        remember(mark, true);
        return Some(Tag { index: mark.index, epoch: record.epoch.load(Relaxed) });
    }
    note_untagged(record, site, sequence, &current.slot.spares);
    None
}

/// Tokio clones the waker once. It may then drop an older one, whose destructor is the program's own code.
#[inline(always)]
fn is_for_join_handle(key: TaskKey) -> bool {
    with_memory(|memory| memory.joining.get() == key.address() && memory.joining.replace(0) != 0)
}

/// Returns false if too many yields are pending to count one more.
#[inline(never)]
fn note_yield(record: &Record, site: Site) -> bool {
    if record.counts().yields == u8::MAX {
        return false;
    }
    record.woken_by.store(site.0, Relaxed);
    record.update_counts(|counts| counts.yields = counts.yields.saturating_add(1));
    with_memory(|memory| memory.may_replace.set(false));
    true
}

/// A task has one untagged mark for each site, however many wakers it has cloned there.
#[inline(never)]
fn note_untagged(record: &'static Record, site: Site, sequence: u32, spares: &Spares) {
    let add = |counts: &mut Counts| counts.untagged = counts.untagged.saturating_add(1);
    let Some((before, after)) = record.update_counts(add) else { return };
    if before.untagged == 0 {
        untagged::forget_all(record);
    }
    let (mark, still_waited) = match untagged_mark_at(record, site) {
        Some(mark) => (mark, untagged::is_certain(record, mark.cell.get(), before)),
        None => {
            let Some(mark) = empty_mark(record, spares) else { return };
            record.untagged_marks.store(record.untagged_marks.load(Relaxed).saturating_add(1), Relaxed);
            (mark, false)
        }
    };
    if !still_waited {
        mark.cell.since.set(clock::now());
    }
    mark.cell.set(Mark { state: MarkState::Counted, site, ends: after.ends, sequence });
    remember(mark, still_waited);
    untagged::check_balance(record, after);
}

#[inline(always)]
fn remember(mark: MarkRef, may_replace: bool) {
    with_memory(
        #[inline(always)]
        |memory| {
            memory.last.set(Some(mark));
            memory.may_replace.set(may_replace);
        },
    );
}

fn untagged_mark_at(record: &'static Record, site: Site) -> Option<MarkRef> {
    if record.untagged_marks.load(Relaxed) == 0 {
        return None;
    }
    let is_it = |mark: Mark| mark.site == site && mark.state.is_untagged();
    let last = with_memory(|memory| memory.last.get());
    if let Some(last) = last.filter(|last| last.is_of(record) && is_it(last.cell.get())) {
        return Some(last);
    }
    let (index, cell) = record.cells().enumerate().find(|(_, cell)| is_it(cell.get()))?;
    Some(MarkRef { record, cell, index: index as u8 })
}

#[inline(always)]
fn empty_mark(record: &'static Record, spares: &Spares) -> Option<MarkRef> {
    let cleared = with_memory(|memory| memory.cleared.take());
    let cleared = cleared.filter(|mark| mark.is_of(record) && mark.cell.get().state == MarkState::Empty);
    let mark = cleared.or_else(|| records::empty_mark(record, spares));
    if mark.is_none() {
        reached(Limit::Branches);
    }
    mark
}
