//! The evidence for four kinds of trouble: tasks that are stuck, a queue, a full blocking pool, and a leak.

use super::growth::Growth;
use super::listing::{Listing, ParkedAt};
use super::place::Place;
use super::totals::{Queue, Waits};
use crate::tally::{Lengths, Tally, sum};
use crate::text::stable_id;
use pollcatch_format::{Joins, STUCK_NS, Snapshot};
use pollcatch_tokio_abi::names::AwaitKind;
use std::cmp::Reverse;

/// Waits are a queue once those that are as long as a long poll add up to this many thresholds, and to this share of the time.
const QUEUE_THRESHOLDS: u64 = 10;
const MIN_SHARE_OF_TIME: f64 = 0.01;
/// Fewer than this are no queue, unless one is as long as a stuck task's.
const QUEUE_WAITS: u64 = 5;
/// The most other places that are named in each relation.
const MAX_INVOLVED: usize = 5;
/// A place with less than this share of the heaviest's weight is there by chance.
const MIN_SHARE: f64 = 0.125;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Trouble {
    Stuck,
    Queue,
    Pool,
    Leak,
}

impl Trouble {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["stuck", "queue", "pool", "leak"][self as usize]
    }
}

/// What another place has to do with the waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    /// A task that probably holds what they wait for is parked there.
    LikelyHolder,
    /// The waiting task itself was given the lock, for an await there.
    SameTask,
    /// The holder awaited there while they waited.
    HeldOver,
    Releaser,
    LastReleaser {
        ago_ns: u64,
    },
    AlsoStuck {
        what: &'static str,
    },
    /// The blocking pool's threads were there.
    PoolThreads,
    /// Jobs that had a thread were awaited there.
    JobAwaited,
    /// Jobs that had no thread were awaited there.
    JobQueued {
        longest_ns: u64,
    },
}

impl Relation {
    pub fn is_holder(self) -> bool {
        use Relation::*;
        matches!(self, LikelyHolder | SameTask | HeldOver | PoolThreads | JobAwaited)
    }

    /// Its role in JSON.
    pub fn role(self) -> &'static str {
        match self {
            Relation::Releaser | Relation::LastReleaser { .. } => "releaser",
            Relation::AlsoStuck { .. } | Relation::JobQueued { .. } => "waiter",
            _ => "holder",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Involved {
    pub relation: Relation,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub struct WaitEvidence {
    pub trouble: Trouble,
    /// The line, its callers and the kind of wait. For the pool, the line is that of the jobs which filled it, if known.
    pub at: ParkedAt,
    /// Of tasks for stuck and leak, and otherwise of waits.
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// Of the waits that have ended.
    pub lengths: Lengths,
    pub involved: Vec<Involved>,
    pub growth: Option<Growth>,
    /// Whether the pool's jobs are known.
    pub knows_jobs: bool,
    /// False for a producer that is simply ahead of its reader.
    pub is_alarm: bool,
    /// Whether it counts only because its longest wait is over a limit that the user set.
    pub is_over_limit: bool,
}

impl WaitEvidence {
    fn new(trouble: Trouble, at: &ParkedAt) -> WaitEvidence {
        WaitEvidence {
            trouble,
            at: at.clone(),
            count: 0,
            total_ns: 0,
            max_ns: 0,
            lengths: Lengths::default(),
            involved: Vec::new(),
            growth: None,
            knows_jobs: false,
            is_alarm: true,
            is_over_limit: false,
        }
    }

    /// The same in another run, and in another build in which only line numbers moved.
    pub fn id(&self) -> String {
        // A process has few pools, and which job is seen most in one can change.
        let function = if self.trouble == Trouble::Pool { "" } else { &self.at.place.function };
        stable_id([self.trouble.key(), function, self.at.kind.key()].iter().flat_map(|part| part.bytes().chain([0])))
    }

    pub fn has_holder(&self) -> bool {
        self.involved.iter().any(|other| other.relation.is_holder())
    }

    fn involve(&mut self, relation: Relation, places: impl IntoIterator<Item = Place>) {
        for place in places {
            let other = Involved { relation, place };
            if !self.involved.contains(&other) {
                self.involved.push(other);
            }
        }
    }

    /// A lock that was free is taken with no await, which we cannot see. But a task that waits further on in the same
    /// function has been past this line.
    fn add_task_further_on(&mut self, listing: &Listing) {
        let here = self.at.place.clone();
        if self.at.kind == AwaitKind::Room || self.has_holder() || here.line.is_none() {
            return;
        }
        let is_later =
            |place: &&Place| (&place.function, &place.file) == (&here.function, &here.file) && place.line > here.line;
        let later_line = |row: &ParkedAt| [&row.place].into_iter().chain(&row.callers).find(is_later)?.line;
        let further_on =
            listing.parked_rows().filter(|row| row.is_certain).filter_map(|row| Some((later_line(row)?, row)));
        if let Some((_, nearest)) = further_on.min_by_key(|&(line, _)| line) {
            self.involve(Relation::LikelyHolder, [nearest.place.clone()]);
        }
    }
}

fn notable(tally: &Tally<Place>) -> Vec<Place> {
    let ranked = tally.ranked();
    let is_notable = |&&(_, weight): &&(Place, u64)| weight as f64 >= ranked[0].1 as f64 * MIN_SHARE;
    ranked.iter().take(MAX_INVOLVED).filter(is_notable).map(|(place, _)| place.clone()).collect()
}

impl Queue {
    fn is_long(&self, threshold_ns: u64, period_ns: u64) -> bool {
        let least =
            threshold_ns.saturating_mul(QUEUE_THRESHOLDS).max((period_ns as f64 * MIN_SHARE_OF_TIME) as u64).max(1);
        (self.lengths.count >= QUEUE_WAITS && self.lengths.total_from(threshold_ns) >= least)
            || self.lengths.max >= STUCK_NS
    }

    /// Its evidence, whether or not that is enough for a finding.
    pub fn evidence(&self) -> WaitEvidence {
        let trouble = if self.at.kind == AwaitKind::Blocking { Trouble::Pool } else { Trouble::Queue };
        let mut evidence = WaitEvidence {
            count: self.lengths.count,
            total_ns: self.lengths.total,
            max_ns: self.longest_ns,
            lengths: self.lengths.clone(),
            is_alarm: self.at.kind != AwaitKind::Room,
            ..WaitEvidence::new(trouble, &self.at)
        };
        evidence.involve(Relation::Releaser, notable(&self.releasers));
        evidence.involve(Relation::HeldOver, notable(&self.held_over));
        evidence
    }
}

impl Waits {
    /// Worst first. `period_ns` is the time recorded, and `threshold_ns` the length of a long poll.
    pub fn evidence(&self, threshold_ns: u64, period_ns: u64) -> Vec<WaitEvidence> {
        let listing = self.listing();
        let mut all = self.stuck(&listing);
        let is_queue = |queue: &&Queue| queue.at.kind.is_contended() && queue.is_long(threshold_ns, period_ns);
        all.extend(self.queues.values().filter(is_queue).map(Queue::evidence));
        all.extend(self.pool(&listing, threshold_ns, period_ns));
        // Tasks that pile up in a queue are that queue's doing.
        let is_queued = |row: &ParkedAt| {
            row.joins == Joins::QueuedJob || all.iter().any(|known| known.is_alarm && known.at.place == row.place)
        };
        let leaks: Vec<WaitEvidence> = self.leaks(&listing).into_iter().filter(|leak| !is_queued(&leak.at)).collect();
        all.extend(leaks);
        all.sort_by_key(|found| {
            (found.trouble != Trouble::Stuck, !found.is_alarm, Reverse((found.total_ns, found.count)))
        });
        all
    }

    fn stuck(&self, listing: &Listing) -> Vec<WaitEvidence> {
        let mut rows: Vec<ParkedAt> = Vec::new();
        for row in listing.rows.iter().filter(|row| row.is_stuck()) {
            match rows.iter_mut().find(|known| (&known.place, known.kind) == (&row.place, row.kind)) {
                Some(known) => known.absorb(row),
                None => rows.push(row.clone()),
            }
        }
        let mut all = Vec::new();
        for row in &rows {
            let (count, total_ns, max_ns) = (row.overdue.max(1), row.overdue_ns, row.longest_ns);
            let mut evidence = WaitEvidence { count, total_ns, max_ns, ..WaitEvidence::new(Trouble::Stuck, row) };
            for process in self.processes.values() {
                self.add_last_taker(&mut evidence, &process.latest);
            }
            evidence.add_task_further_on(listing);
            // Nothing says which lock a task waits for, so these may wait for another.
            for other in rows.iter().filter(|other| other.place != row.place).take(MAX_INVOLVED) {
                evidence.involve(Relation::AlsoStuck { what: other.what }, [other.place.clone()]);
            }
            all.push(evidence);
        }
        all
    }

    /// Adds who last got what the tasks wait for, at the same line, and who released it.
    fn add_last_taker(&self, evidence: &mut WaitEvidence, snapshot: &Snapshot) {
        let place = |stack| Place::of(stack, &self.own).0;
        let here = snapshot.taken.iter().filter(|taken| place(&taken.stack) == evidence.at.place);
        let Some(last) = here.min_by_key(|taken| taken.ago_ns) else { return };
        if !last.releaser.is_empty() {
            evidence.involve(Relation::LastReleaser { ago_ns: last.ago_ns }, [place(&last.releaser)]);
        }
        // Had the taker released it since these began to wait, that would have woken one of them.
        if last.taker.is_empty() || last.ago_ns > evidence.max_ns || evidence.at.kind == AwaitKind::Room {
            return;
        }
        let (taken_at, holder) = (ParkedAt::new(&last.stack, Joins::Nothing, &self.own), place(&last.taker));
        if holder == evidence.at.place && holder.line.is_none() {
            // Without lines, all the awaits of a function look alike.
        } else if holder == evidence.at.place && evidence.at.kind == AwaitKind::Lock {
            evidence.involve(Relation::SameTask, [taken_at.callers.first().unwrap_or(&holder).clone()]);
        } else {
            evidence.involve(Relation::LikelyHolder, [holder]);
        }
    }

    /// One finding for all the lines whose jobs waited, which leads with the jobs that had the threads.
    fn pool(&self, listing: &Listing, threshold_ns: u64, period_ns: u64) -> Option<WaitEvidence> {
        let mut queues: Vec<&Queue> =
            self.queues.values().filter(|queue| queue.at.kind == AwaitKind::Blocking).collect();
        queues.sort_by_key(|queue| Reverse(queue.lengths.total.max(queue.longest_ns)));
        let mut all = Queue { at: queues.first()?.at.clone(), ..Queue::default() };
        for queue in &queues {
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
                if leaks.iter().all(|known| known.at.place != *place) {
                    let blank = WaitEvidence::new(Trouble::Leak, row);
                    leaks.push(WaitEvidence {
                        count: growth.to,
                        max_ns: row.longest_ns,
                        growth: Some(growth),
                        ..blank
                    });
                }
            }
        }
        leaks.sort_by(|a, b| a.at.place.cmp(&b.at.place));
        leaks
    }
}
