//! Awaits of a `JoinHandle`, and the time for which a blocking job waits for a thread.
//!
//! A job has no record. Its entry leads to the await of its handle, until the job starts.

use super::events::{Event, POOL_EVENTS, Wait};
use super::keys::{Entries, TaskKey};
use super::records::{BRANCHES, ID_BITS, Record, State};
use super::wakers::{current, is_long, is_watching};
use crate::clock::{self, Ticks};
use std::cell::Cell;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

static LINKS: Entries = Entries::new();
/// In the entry of a job that has a thread.
const STARTED: u32 = u32::MAX;

thread_local!(static LAST_JOB_END: Cell<Ticks> = const { Cell::new(Ticks::ZERO) });

/// Runs `join`, which polls a `JoinHandle`. `job` is given if that is a blocking job's, with whether it has started.
#[inline(always)]
pub(crate) fn joining(job: Option<(Option<TaskKey>, bool)>, join: impl FnOnce()) {
    let before = current().map(|current| (current, current.record.turn()));
    join();
    let Some((current, before)) = before else { return };
    let (record, turn) = (current.record, current.record.turn());
    let is_new =
        |&branch: &usize| turn != before && record.mark(branch).is_waiting() && record.mark(branch).turn() == turn;
    let Some(branch) = (0..BRANCHES).find(is_new) else { return };
    let mark = record.mark(branch);
    mark.site().set_joins(job.is_some());
    let Some(entry) = job.filter(|&(_, has_started)| !has_started).and_then(|(job, _)| LINKS.get(job?, true)) else {
        return;
    };
    // An idle await is timed from the start of its poll, which may have been long.
    if record.since[branch].get() == record.polled_at.get() {
        record.since[branch].set(clock::now());
    }
    let (queued, link) = (mark.with(State::Queued), (branch as u32) << ID_BITS | current.id);
    if record.replace_mark(branch, mark, queued)
        && entry.fetch_update(AcqRel, Relaxed, |old| (old != STARTED).then_some(link)).is_err()
    {
        record.replace_mark(branch, queued, mark);
    }
}

/// Runs a job on a thread of the pool.
pub(crate) fn run_job(job: Option<TaskKey>, run: impl FnOnce()) {
    let entry = job.filter(|_| is_watching()).and_then(|job| LINKS.get(job, true));
    let link = entry.map_or(0, |entry| entry.swap(STARTED, AcqRel));
    let (record, branch) = (Record::get(link % (1 << ID_BITS)), (link >> ID_BITS) as usize);
    if let Some((record, mark)) =
        record.map(|record| (record, record.mark(branch))).filter(|(_, mark)| mark.state() == State::Queued)
    {
        record.replace_mark(branch, mark, mark.with(State::Waiting));
        let period = record.since[branch].get()..clock::now();
        // A thread that was idle, or had to be started, is slow only for lack of a CPU.
        if LAST_JOB_END.get() > period.start && is_long(period.end - period.start) {
            POOL_EVENTS.push(Event::Wait(Wait { period, site: mark.site(), is_for_pool: true, ..Wait::default() }));
        }
    }
    run();
    entry.inspect(|entry| entry.compare_exchange(STARTED, 0, Relaxed, Relaxed).map_or((), drop));
    LAST_JOB_END.set(clock::now());
}
