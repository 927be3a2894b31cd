//! Finds every kind of trouble among the waits.

use super::evidence::{MAX_INVOLVED, Relation, Trouble, WaitEvidence, notable};
use super::listing::{Listing, ParkedAt};
use super::stuck;
use super::totals::{Queue, Waits};
use crate::{Occurrences, sum};
use pollcatch_format::{Joins, STUCK_NS};
use pollcatch_tokio_abi::names::AwaitKind;
use std::cmp::Reverse;

/// Clients take up to this long to connect to a service that has just started.
const RAMP_UP_NS: u64 = 60_000_000_000;
/// One task that parks for good may be meant to, as to keep a guard alive.
const MIN_UNWAKEABLE: u64 = 2;

impl Waits {
    /// Worst first. `period_ns` is the time recorded, and `threshold_ns` the length of a long poll.
    pub fn evidence(&self, threshold_ns: u64, period_ns: u64) -> Vec<WaitEvidence> {
        let listing = self.listing();
        let mut all = stuck::find(self, &listing);
        let is_queue = |queue: &&Queue| queue.at.kind.is_contended() && queue.is_long(threshold_ns, period_ns);
        let is_unexplained =
            |queue: &&Queue| !all.iter().any(|known| known.only_cancelled && known.at.place == queue.at.place);
        let queues: Vec<WaitEvidence> =
            self.queues().filter(is_queue).filter(is_unexplained).map(Queue::evidence).collect();
        all.extend(queues);
        all.extend(self.pool(&listing, threshold_ns, period_ns));
        // Tasks that pile up in a queue are that queue's doing.
        let is_queued = |row: &ParkedAt| {
            row.joins == Joins::QueuedJob || all.iter().any(|known| known.is_alarm && known.explains(&row.place))
        };
        let leaks: Vec<WaitEvidence> = self.leaks(&listing).into_iter().filter(|leak| !is_queued(&leak.at)).collect();
        all.extend(leaks);
        all.sort_by_key(|found| {
            (found.trouble != Trouble::Stuck, !found.is_alarm, Reverse((found.total_ns, found.count)))
        });
        all
    }

    /// One finding for all the lines whose jobs waited, which leads with the jobs that had the threads.
    fn pool(&self, listing: &Listing, threshold_ns: u64, period_ns: u64) -> Option<WaitEvidence> {
        let mut queues: Vec<&Queue> = self.queues().filter(|queue| queue.at.kind == AwaitKind::Blocking).collect();
        queues.sort_by_key(|queue| Reverse(queue.lengths.total.max(queue.longest_ns)));
        let mut all = Queue { at: queues.first()?.at.clone(), ..Queue::default() };
        all.at.seen = Occurrences::default();
        for queue in &queues {
            all.at.seen.absorb(&queue.at.seen);
            all.lengths.absorb(&queue.lengths);
            all.longest_ns = all.longest_ns.max(queue.longest_ns);
        }
        if !all.is_long(threshold_ns, period_ns) && all.longest_ns < STUCK_NS {
            return None;
        }
        let mut evidence = all.evidence();
        for row in listing.rows.iter().filter(|row| row.joins == Joins::QueuedJob) {
            evidence.count = sum([evidence.count, row.count]);
            evidence.total_ns = sum([evidence.total_ns, row.overdue_ns]);
        }
        let (seen, awaited) = (notable(&self.jobs), notable(&self.job_awaits));
        if let Some(filler) = seen.iter().chain(&awaited).find(|place| place.is_own).or(seen.first()) {
            (evidence.at.place, evidence.knows_jobs) = (filler.clone(), true);
        }
        evidence.involve(Relation::PoolThreads, seen);
        evidence.involve(Relation::JobAwaited, awaited);
        for queue in queues.iter().take(MAX_INVOLVED) {
            evidence.involve(Relation::JobQueued { longest_ns: queue.longest_ns }, [queue.at.place.clone()]);
        }
        Some(evidence)
    }

    fn leaks(&self, listing: &Listing) -> Vec<WaitEvidence> {
        let mut leaks: Vec<WaitEvidence> = Vec::new();
        for process in self.processes.values() {
            for (place, history) in &process.histories {
                let Some(growth) = history.growth(process.latest.unix_ns) else { continue };
                let rows = listing.rows.iter().filter(|row| row.place == *place);
                let Some(row) = rows.max_by_key(|row| row.count.saturating_add(row.woken)) else { continue };
                let is_ramp_up = row.kind == AwaitKind::Io && growth.within_ns < RAMP_UP_NS;
                if !is_ramp_up && leaks.iter().all(|known| known.at.place != *place) {
                    let mut blank = WaitEvidence::new(Trouble::Leak, row);
                    blank.at.seen = Occurrences::default();
                    blank.at.seen.add(process.latest.run, growth.end_unix_ns, growth.within_ns);
                    leaks.push(WaitEvidence {
                        count: growth.to,
                        max_ns: row.longest_ns,
                        growth: Some(growth),
                        ..blank
                    });
                }
            }
        }
        for row in listing.rows.iter().filter(|row| row.joins == Joins::Unwakeable && row.count >= MIN_UNWAKEABLE) {
            if leaks.iter().all(|known| known.at.place != row.place) {
                leaks.push(WaitEvidence {
                    count: row.count,
                    max_ns: row.longest_ns,
                    ..WaitEvidence::new(Trouble::Leak, row)
                });
            }
        }
        leaks.sort_by(|a, b| a.at.place.cmp(&b.at.place));
        leaks
    }
}
