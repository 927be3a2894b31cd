//! Reads a task's awaits from another thread.

use super::untagged;
use crate::clock::Ticks;
use crate::hot_path::records::{MarkState, Record};
use crate::hot_path::sites::Site;
use pollcatch_tokio_abi::names::Cloner;
use std::sync::atomic::Ordering::Relaxed;

/// An await that has not ended, or that may not have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct OpenWait {
    pub(crate) site: Site,
    pub(crate) since: Ticks,
    /// Whether it is for a blocking job that has no thread yet.
    pub(crate) is_queued: bool,
    pub(crate) is_certain: bool,
    /// How many clones the task has made since this await's.
    pub(crate) age: u32,
}

/// Fills `waits` with the task's awaits, one for each site, in the order in which they last cloned the waker.
pub(crate) fn open_waits(record: &'static Record, waits: &mut Vec<OpenWait>) {
    waits.clear();
    let (counts, sequence) = (record.counts(), record.sequence.load(Relaxed));
    // A child that has been woken may have been polled since, with no clone to show it.
    let is_woken_child = record.key().is_some_and(|key| key.is_child()) && record.woken_at.get() != Ticks::ZERO;
    let has_stray_wakers = counts.untagged > untagged::accounted(record, counts);
    for cell in record.cells() {
        let mark = cell.get();
        let age = sequence.wrapping_sub(mark.sequence);
        // Tokio replaces a tagged waker in each poll that reaches it. So one from an earlier poll is not being awaited.
        let is_certain = if mark.state.is_tagged_wait() && age < record.clones_in_poll.load(Relaxed).into() {
            !is_woken_child
        } else if mark.state.is_untagged() && untagged::is_certain(record, mark, counts) {
            true
        } else if mark.state.is_untagged() && has_stray_wakers {
            false
        } else {
            continue;
        };
        let wait = OpenWait {
            site: mark.site,
            since: cell.since.get(),
            is_queued: mark.state == MarkState::Queued,
            is_certain,
            age,
        };
        match waits.iter_mut().find(|known| (known.site, known.is_queued) == (wait.site, wait.is_queued)) {
            Some(known) if known.is_certain == wait.is_certain => {
                known.since = known.since.min(wait.since);
                known.age = known.age.min(wait.age);
            }
            Some(known) if wait.is_certain => *known = wait,
            Some(_) => {}
            None => waits.push(wait),
        }
    }
    waits.sort_unstable_by_key(|wait| std::cmp::Reverse(wait.age));
    if counts.yields > 0 {
        waits.push(OpenWait::woken(record));
    }
}

/// Fills `waits` with those for a lock, a permit or room that began before this time, and that this poll or the last has
/// reached. Such a future takes its waker along when it ends, so this holds even while the task runs.
pub(crate) fn lock_waits(record: &'static Record, before: Ticks, waits: &mut Vec<OpenWait>) {
    waits.clear();
    let clones =
        u32::from(record.clones_in_poll.load(Relaxed)) + u32::from(record.clones_in_earlier_poll.load(Relaxed));
    for cell in record.cells() {
        let (mark, since) = (cell.get(), cell.since.get());
        let age = record.age(mark);
        let is_lock = mark.state == MarkState::Tagged && mark.site.cloner() == Some(Cloner::Semaphore);
        if is_lock && since < before && age <= clones && waits.iter().all(|known| known.site != mark.site) {
            waits.push(OpenWait { site: mark.site, since, is_queued: false, is_certain: true, age });
        }
    }
}

impl OpenWait {
    /// The await that the task has been woken from, or has yielded at.
    pub(crate) fn woken(record: &Record) -> OpenWait {
        let site = Site(record.woken_by.load(Relaxed));
        OpenWait { site, since: record.polled_at.get(), is_queued: false, is_certain: true, age: 0 }
    }
}
