//! What a `Catcher`'s threads share.

use super::ledger::Ledger;
use super::workers::Workers;
use crate::awaits::Census;
use crate::clock::{Rate, Ticks};
use crate::poll::{self, SETTINGS, slots};
use crate::{capture, lock};
use pollcatch_report::format::Gap;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, mpsc};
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

/// A wait or a delay that is shorter than this is not counted.
pub(super) const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// Answered, with whether the file is whole, once every poll that ended before it has reached every sink.
pub(super) type SyncRequest = mpsc::Sender<bool>;

#[derive(Debug, Default)]
pub(super) struct Shared {
    /// Random, and the same for all of this `Catcher`'s events.
    pub(super) run: u64,
    pub(super) threshold_ns: AtomicU64,
    /// Whether stacks may be taken with a signal, where the harmless way is closed.
    pub(super) direct_signal: bool,
    pub(super) stopping: AtomicBool,
    pub(super) stopped: AtomicBool,
    pub(super) is_uploading: AtomicBool,
    pub(super) syncs: Mutex<Vec<SyncRequest>>,
    /// The polls on their way from the watchdog to the sinks.
    pub(super) in_flight: AtomicU64,
    pub(super) counters: Mutex<Counters>,
    pub(super) gaps: Mutex<BTreeSet<Gap>>,
    /// Why the task tables are not stood in, if they are not.
    pub(super) no_tables: Option<&'static str>,
    /// Why awaits are not watched, if they are not.
    pub(super) no_awaits: Option<String>,
    pub(super) has_lines: bool,
    pub(super) started: Ticks,
    pub(super) ledger: Mutex<Ledger>,
    /// Where the tasks were as the root future returned, before its runtime shut down.
    pub(super) parting: Mutex<Option<Census>>,
    /// The copies of Tokio in the process that we did not reach.
    pub(super) unreached: Mutex<Vec<String>>,
    /// The `Catcher`'s own threads.
    pub(super) own_threads: Mutex<Vec<u32>>,
    pub(super) polls_before: u64,
    pub(super) dropped_before: (u64, Ticks),
}

impl Shared {
    pub(super) fn counters(&self) -> Counters {
        let counted = *lock(&self.counters);
        Counters {
            polls: slots::poll_counts().total().wrapping_sub(self.polls_before),
            lost: counted.lost + (poll::dropped().0 - self.dropped_before.0),
            workers_watched: Workers::default().count(&slots::all()),
            ..counted
        }
    }

    pub(super) fn threshold(&self) -> Duration {
        Duration::from_nanos(self.threshold_ns.load(Relaxed))
    }

    /// The CPU time between a running thread's samples. The kernel rounds each gap up to a tick.
    pub(super) fn sample_gap(&self) -> Duration {
        let (threshold, tick) = (self.threshold(), capture::sampling::tick());
        match (threshold / 2).min(Duration::from_millis(5)).max((threshold / 8).min(Duration::from_millis(100))) {
            gap if gap + tick > threshold => gap.min(threshold.saturating_sub(tick).max(tick / 8)),
            gap => gap,
        }
    }

    pub(super) fn set_threshold(&self, threshold: Duration) {
        self.threshold_ns.store(threshold.as_nanos() as u64, Relaxed);
        SETTINGS.threshold.set(Rate::calibrated().ticks(threshold));
        let has_timers = capture::sampling::has_harmless_timers() && capture::sampling::is_intact();
        slots::sample_every(if has_timers { self.sample_gap() } else { Duration::ZERO });
        self.note_gap(Gap::Running, !has_timers);
        self.note_gap(Gap::Tick, has_timers && threshold < capture::sampling::tick());
        SETTINGS.wake();
    }

    pub(super) fn note_gap(&self, gap: Gap, is_there: bool) {
        if is_there {
            lock(&self.gaps).insert(gap);
        }
    }

    /// The gaps that a direct signal does not fill.
    pub(super) fn open_gaps(&self) -> Vec<Gap> {
        lock(&self.gaps).iter().copied().filter(|&gap| !self.direct_signal || gap == Gap::Handler).collect()
    }

    /// Starts a thread of the `Catcher`'s.
    pub(super) fn spawn<T: Send + 'static>(
        self: &std::sync::Arc<Shared>,
        name: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<std::thread::JoinHandle<T>, crate::Error> {
        let shared = std::sync::Arc::clone(self);
        asprof::spawn_without_signals(name, move || {
            lock(&shared.own_threads).push(crate::os::Thread::current().id);
            drop(shared);
            poll::ignore_this_thread();
            work()
        })
    }
}
