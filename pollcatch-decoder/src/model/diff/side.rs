//! One of the two sets of recordings.

use crate::read::reading::Reading;
use pollcatch_analysis::findings::Observed;
use pollcatch_analysis::waits::{Queue, Trouble, WaitEvidence};

/// A side whose length or traffic is smaller than the other's by this factor cannot show that a cause is absent.
const COMPARABLE_RATIO: f64 = 3.0;

pub struct Side {
    pub reading: Reading,
    pub observed: Observed,
}

impl Side {
    pub(super) fn seconds(&self) -> f64 {
        let coverage = &self.reading.coverage;
        let length = |period: Option<(i64, i64)>| period.map_or(1, |(start, end)| end.abs_diff(start).max(1)) as f64;
        // The share of the period that a filter keeps.
        (coverage.recorded_ns as f64 / 1e9 * length(self.reading.period) / length(coverage.period)).max(1e-3)
    }

    /// Whether it is long enough to show what the other does.
    pub(super) fn is_long_beside(&self, other: &Side) -> bool {
        self.seconds() >= other.seconds() / COMPARABLE_RATIO
    }

    pub(super) fn polls_per_second(&self) -> Option<f64> {
        let coverage = &self.reading.coverage;
        (coverage.polls_seen.tasks > 0 || coverage.workers_watched == 0)
            .then(|| coverage.polls_seen.total() as f64 * 1e9 / coverage.recorded_ns.max(1) as f64)
    }

    /// Why the absence of a cause from this side proves nothing, if it does not.
    pub(super) fn alibi(&self, old: &Side) -> Option<&'static str> {
        let is_stuck = |side: &Side| {
            !side.observed.polls.stuck.is_empty()
                || side.observed.waits.iter().any(|found| found.trouble == Trouble::Stuck)
        };
        let rates = self.polls_per_second().zip(old.polls_per_second());
        // A fix can shorten a run, so it is idle only if it has fewer polls both in all and for its time.
        let has_few = (self.reading.coverage.polls_seen.total() as f64)
            < old.reading.coverage.polls_seen.total() as f64 / COMPARABLE_RATIO;
        if is_stuck(self) && !is_stuck(old) {
            Some("the new recording ends in a hang, which fixes nothing")
        } else if has_few && rates.is_some_and(|(new, old)| new < old / COMPARABLE_RATIO) {
            Some("the new recording has far less traffic")
        } else {
            None
        }
    }

    /// The waits with this id, whether or not they are long enough to be a finding.
    pub(super) fn wait(&self, id: &str) -> Option<WaitEvidence> {
        let queues = self.reading.waits.queues().filter(|queue| queue.lengths.count > 0).map(Queue::evidence);
        self.observed.waits.iter().cloned().chain(queues).find(|found| found.id() == id)
    }

    /// The polls of tasks and of wrapped futures, which measure the load if they are counted at all.
    pub(super) fn load(&self) -> Option<f64> {
        let polls = self.reading.coverage.polls_seen;
        Some((polls.total() - polls.roots.min(polls.total())) as f64).filter(|&polls| polls >= 100.0)
    }
}
