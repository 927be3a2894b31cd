//! Awaits of a `JoinHandle`, and the time for which a blocking job waits for a thread.
//!
//! A job has no record. Until it starts, its entry in an index leads to the mark that awaits its handle.

use super::current::{current, with_memory};
use crate::clock::{self, Ticks};
use crate::hot_path::events::{EndedWait, Event, SHARED_EVENTS};
use crate::hot_path::records::{self, ID_BITS, Index, MarkState, TaskKey};
use crate::hot_path::settings::SETTINGS;
use std::cell::Cell;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

/// By job: the id of a record, with the index of one of its marks above that.
static LINKS: Index = Index::new();
/// In the entry of a job that has a thread.
const STARTED: u32 = u32::MAX;

thread_local!(static LAST_JOB_END: Cell<Ticks> = const { Cell::new(Ticks::ZERO) });

/// Runs `join`, in which Tokio polls a `JoinHandle` with the waker that has this data.
///
/// `job` is given if the handle is a blocking job's, with whether that job has started.
#[inline(always)]
pub(crate) fn joining(waker: u64, job: Option<(Option<TaskKey>, bool)>, join: impl FnOnce()) {
    /// Polling a handle twice after its end panics.
    struct Joined;

    impl Drop for Joined {
        fn drop(&mut self) {
            with_memory(|memory| memory.joining.set(0));
        }
    }

    with_memory(|memory| {
        memory.joining.set(waker);
        memory.last.set(None);
    });
    let joined = Joined;
    join();
    drop(joined);

    let Some((current, made)) = current().zip(with_memory(|memory| memory.last.get())) else { return };
    let mark = made.cell.get();
    mark.site.set_joins(job.is_some());
    let Some((Some(job), false)) = job else { return };
    let id = if made.is_of(current.record) {
        Some(current.id)
    } else {
        made.record.key().and_then(records::find).map(|(id, _)| id)
    };
    let Some((id, entry)) = id.zip(LINKS.entry(job)).filter(|_| mark.state == MarkState::Tagged) else { return };
    if made.cell.change_state(mark, MarkState::Queued) {
        let link = u32::from(made.index) << ID_BITS | id;
        if entry.fetch_update(AcqRel, Relaxed, |old| (old != STARTED).then_some(link)).is_err() {
            made.cell.change_state(records::Mark { state: MarkState::Queued, ..mark }, MarkState::Tagged);
        }
    }
}

/// Runs a job on a thread of the pool.
pub(crate) fn run_job(job: Option<TaskKey>, run: impl FnOnce()) {
    let entry = job.filter(|_| SETTINGS.is_watching_awaits()).and_then(|job| LINKS.entry(job));
    if let Some(entry) = entry {
        end_queueing(entry.swap(STARTED, AcqRel));
    }
    run();
    if let Some(entry) = entry {
        let _ = entry.compare_exchange(STARTED, 0, Relaxed, Relaxed);
    }
    LAST_JOB_END.set(clock::now());
}

fn end_queueing(link: u32) {
    let Some(record) = records::get(link % (1 << ID_BITS)) else { return };
    let Some(cell) = record.cell((link >> ID_BITS) as u8) else { return };
    let (mark, since) = (cell.get(), cell.since.get());
    if mark.state != MarkState::Queued {
        return;
    }
    cell.change_state(mark, MarkState::Tagged);
    let period = since..clock::now();
    // A thread that was idle, or had to be started, is slow only for lack of a CPU.
    if LAST_JOB_END.get() > period.start && SETTINGS.is_worth_counting(period.end - period.start) {
        let wait = EndedWait { period, site: mark.site, is_for_pool: true, is_certain: true, ..EndedWait::default() };
        SHARED_EVENTS.push(Event::Wait(wait));
    }
}
