//! What the counts of a task's untagged wakers prove of its untagged marks.
//!
//! - With no such waker left, every one of those awaits has ended.
//! - If none has been woken or dropped since a mark was made, that await still waits.
//! - If those marks have all the wakers that are left, every other has ended.
//! - If there are as many wakers as marks at the end of two polls in a row, none has ended. That is how a heartbeat that
//!   waits again at the same line leaves its neighbours certain. One poll is not enough, since some futures keep a new
//!   clone at each poll.
//!
//! Any other mark is uncertain.

use crate::hot_path::records::{Counts, Mark, MarkState, Record, RecordFlag};
use std::sync::atomic::Ordering::Relaxed;

/// Whether an untagged await is known to be waiting, when the counts are these.
#[inline(always)]
pub(super) fn is_certain(record: &Record, mark: Mark, counts: Counts) -> bool {
    let is_still_balanced = record.has(RecordFlag::Balanced) && record.checked_ends.load(Relaxed) == counts.ends;
    counts.untagged > 0 && (mark.ends == counts.ends || (mark.state == MarkState::Confirmed && is_still_balanced))
}

/// How many of the wakers are known to belong to a mark.
pub(super) fn accounted(record: &'static Record, counts: Counts) -> u32 {
    let is_unshaken = |mark: Mark| mark.state.is_untagged() && mark.ends == counts.ends;
    record.cells().filter(|cell| is_unshaken(cell.get())).count() as u32
}

/// Clears the untagged marks that have ended, and returns how many are left.
fn forget(record: &'static Record, has_ended: impl Fn(Mark) -> bool) -> u8 {
    let mut left = 0;
    for cell in record.cells().filter(|cell| cell.get().state.is_untagged()) {
        if has_ended(cell.get()) {
            cell.clear();
        } else {
            left += 1;
        }
    }
    record.untagged_marks.store(left, Relaxed);
    left
}

#[inline(always)]
pub(super) fn forget_all(record: &'static Record) {
    if record.untagged_marks.load(Relaxed) != 0 {
        forget(record, |_| true);
    }
}

/// Called whenever the task itself has cloned or dropped an untagged waker. The last call of a poll is the one that counts.
#[inline(always)]
pub(super) fn check_balance(record: &'static Record, counts: Counts) {
    let mut marks = record.untagged_marks.load(Relaxed);
    if counts.untagged < u32::from(marks) && counts.untagged <= accounted(record, counts) {
        marks = forget(record, |mark| mark.ends != counts.ends);
    }
    record.set(RecordFlag::Balanced, counts.untagged == u32::from(marks));
    record.checked_ends.store(counts.ends, Relaxed);
}

/// Called as a poll begins. It carries what the last poll's balance showed into the marks.
#[inline(never)]
pub(super) fn settle(record: &'static Record) {
    let mut counts = record.counts();
    if counts.was_woken_by_ref
        && let Some((before, _)) = record.update_counts(|counts| counts.was_woken_by_ref = false)
    {
        counts = before;
    }
    if counts.untagged == 0 {
        return forget_all(record);
    }
    let is_balanced = record.has(RecordFlag::Balanced) && !counts.was_woken_by_ref;
    let checked_ends = record.checked_ends.load(Relaxed);
    for cell in record.cells() {
        let mut mark = cell.get();
        if !mark.state.is_untagged() {
            continue;
        }
        if !is_balanced {
            mark.state = MarkState::Unbalanced;
        } else if mark.state == MarkState::Counted && mark.ends != checked_ends {
            mark.state = MarkState::Confirmed;
        }
        // The count of ends wraps, and must not come round to an old mark's.
        if mark.ends != counts.ends {
            mark.ends = counts.past_end();
        }
        cell.set(mark);
    }
    if checked_ends != counts.ends {
        record.checked_ends.store(counts.past_end(), Relaxed);
    }
}
