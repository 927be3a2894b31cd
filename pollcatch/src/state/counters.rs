//! The counts that the program can ask for.

use crate::clock::Ticks;
use crate::hot_path::{polls, slots};
use crate::sync::lock;
use crate::workers::Workers;
use pollcatch_format::PollCounts;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Counts since a [`Catcher`](crate::Catcher) started, for metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The polls that were timed. If this stays at 0, nothing is covered.
    pub polls: u64,
    /// Polls that ended over the threshold, and were not excused.
    pub long_polls: u64,
    /// The time in those polls.
    pub long_poll_time: Duration,
    /// Those of them for which no stack was had.
    pub without_stack: u64,
    /// Those of them that were long only for lack of a CPU.
    pub starved: u64,
    /// Polls that ended over the threshold, and were excused.
    pub excused: u64,
    /// Polls that are stuck now: over the threshold and over a second, and not excused. It goes down as well as up.
    pub stuck: u64,
    /// Tasks that are stuck now, having waited over a second for a lock, a permit or room in a channel.
    pub stuck_tasks: u64,
    /// The findings that [`on_wait`](crate::CatcherBuilder::on_wait) would have been told of.
    pub wait_findings: u64,
    /// Records of long polls that did not reach the file.
    pub lost: u64,
    /// Live reports skipped, because of the rate limit or a slow callback.
    pub reports_skipped: u64,
    /// Flushes and rotations that failed.
    pub write_errors: u64,
    /// The workers of the runtimes that have polled a task, and still have a thread.
    pub workers_watched: u64,
    /// The names of the program and the libraries whose Tokio tasks are not timed. A warning has said why.
    pub uncovered: &'static [&'static str],
    /// Finished files that reached the object store.
    pub files_uploaded: u64,
    /// Finished files that wait to be uploaded now.
    pub files_waiting: u64,
    /// Finished files that never reached the callback or the store, as when the disk budget deleted them first.
    pub files_dropped: u64,
}

/// One `Catcher`'s counters. Each clone leads to the same ones.
#[derive(Clone, Debug)]
pub(crate) struct SharedCounters {
    counted: Arc<Mutex<Counters>>,
    /// The process's totals when the `Catcher` started.
    pub(crate) polls_before: PollCounts,
    pub(crate) dropped_before: (u64, Ticks),
}

impl SharedCounters {
    pub(crate) fn new() -> SharedCounters {
        SharedCounters { counted: Arc::default(), polls_before: slots::poll_counts(), dropped_before: polls::dropped() }
    }

    pub(crate) fn get(&self) -> Counters {
        let counted = *lock(&self.counted);
        Counters {
            polls: slots::poll_counts().total().wrapping_sub(self.polls_before.total()),
            lost: counted.lost + (polls::dropped().0 - self.dropped_before.0),
            workers_watched: Workers::default().count(&slots::all()),
            ..counted
        }
    }

    /// The counts that our threads keep, to change them.
    pub(crate) fn lock(&self) -> std::sync::MutexGuard<'_, Counters> {
        lock(&self.counted)
    }
}
