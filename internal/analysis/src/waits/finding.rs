//! The four findings: tasks that are stuck, a queue, a full blocking pool, and a leak.

use super::listing::{Listing, ParkedAt};
use super::place::Place;
use super::totals::{Queue, Waits};
use crate::text::{Nanos, counted, stable_id};
use crate::{Lengths, Tally, sum};
use pollcatch_format::{Joins, STUCK_NS, Snapshot};
use pollcatch_tokio_abi::names::AwaitKind;
use std::cmp::Reverse;

/// Waits are a finding once those that are as long as a long poll add up to this many, and to one part in this of the time.
const QUEUE_THRESHOLDS: u64 = 10;
const QUEUE_TIME_PARTS: u64 = 100;
/// Fewer than this are no queue, unless one is as long as a stuck task's.
const QUEUE_WAITS: u64 = 5;
/// The most other places that are named in each role.
const MAX_OTHERS: usize = 5;
/// A place with less than one part in this of the heaviest's weight is there by chance.
const NOTABLE_PARTS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FindingKind {
    Stuck,
    Queue,
    Pool,
    Leak,
}

impl FindingKind {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["stuck", "queue", "pool", "leak"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Holder,
    Releaser,
    Waiter,
}

impl Role {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["holder", "releaser", "waiter"][self as usize]
    }
}

/// Another place that has a part in a finding.
#[derive(Clone, Debug)]
pub struct Other {
    pub role: Role,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub finding: FindingKind,
    /// The line, its callers and the kind of wait.
    pub at: ParkedAt,
    /// Of tasks for stuck and leak, and otherwise of waits.
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// Of the waits that have ended.
    pub lengths: Lengths,
    pub others: Vec<Other>,
    /// False for a producer that is simply ahead of its reader.
    pub is_alarm: bool,
    pub headline: String,
    pub details: Vec<String>,
    pub advice: &'static str,
}

impl Finding {
    fn new(finding: FindingKind, at: &ParkedAt, headline: String, advice: &'static str) -> Finding {
        let (at, details, others, lengths) = (at.clone(), at.call_chain(), Vec::new(), Lengths::default());
        Finding {
            finding,
            at,
            count: 0,
            total_ns: 0,
            max_ns: 0,
            lengths,
            others,
            is_alarm: true,
            headline,
            details,
            advice,
        }
    }

    /// The same in another run, and in another build in which only line numbers moved.
    pub fn id(&self) -> String {
        // A process has few pools, and which job is seen most in one can change.
        let function = if self.finding == FindingKind::Pool { "" } else { &self.at.place.function };
        stable_id([self.finding.key(), function, self.at.kind.key()].iter().flat_map(|part| part.bytes().chain([0])))
    }

    fn add_other(&mut self, role: Role, place: &Place, detail: String) {
        if !self.details.contains(&detail) {
            self.others.push(Other { role, place: place.clone() });
            self.details.push(detail);
        }
    }

    fn add_holder(&mut self, place: &Place) {
        self.add_other(Role::Holder, place, format!("likely held by a task that now waits at {place}"));
        if self.at.kind == AwaitKind::Lock {
            self.advice = "Drop the guard before that await. If that await needs one of these tasks, it is a deadlock.";
        }
    }

    /// A lock that was free is taken with no await, which we cannot see. But a task that waits further on in the same
    /// function has been past this line.
    fn add_task_further_on(&mut self, listing: &Listing) {
        let here = self.at.place.clone();
        let later_line = |row: &ParkedAt| {
            let is_later = |place: &&Place| {
                (&place.function, &place.file) == (&here.function, &here.file) && place.line > here.line
            };
            [&row.place].into_iter().chain(&row.callers).find(is_later)?.line
        };
        let nearest = listing
            .parked_rows()
            .filter(|row| row.is_certain)
            .filter_map(|row| Some((later_line(row)?, row)))
            .min_by_key(|&(line, _)| line);
        let is_wanted = self.at.kind != AwaitKind::Room && self.others.iter().all(|other| other.role != Role::Holder);
        nearest
            .into_iter()
            .filter(|_| is_wanted && here.line.is_some())
            .for_each(|(_, row)| self.add_holder(&row.place));
    }
}

fn notable(tally: &Tally<Place>) -> Vec<Place> {
    let ranked = tally.ranked();
    let is_notable = |&&(_, weight): &&(Place, u64)| weight >= ranked[0].1 / NOTABLE_PARTS;
    ranked.iter().take(MAX_OTHERS).filter(is_notable).map(|(place, _)| place.clone()).collect()
}

fn spread(lengths: &Lengths) -> String {
    let found = lengths.percentiles().unwrap_or_default();
    let [total, p50, p99, max] = [found.total, found.p50, found.p99, found.max].map(Nanos);
    format!("waited {total} in all; p50 {p50}, p99 {p99}, longest {max}")
}

impl Queue {
    fn is_long(&self, threshold_ns: u64, period_ns: u64) -> bool {
        let least = threshold_ns.saturating_mul(QUEUE_THRESHOLDS).max(period_ns / QUEUE_TIME_PARTS).max(1);
        (self.lengths.count >= QUEUE_WAITS && self.lengths.total_from(threshold_ns) >= least)
            || self.lengths.max >= STUCK_NS
    }

    /// As a finding, whether or not it is long enough to be one.
    pub fn finding(&self) -> Finding {
        let (at, held_over) = (&self.at, notable(&self.held_over));
        let advice = match (at.kind, held_over.is_empty()) {
            (AwaitKind::Lock, false) => {
                "Drop the guard before that await, or split the lock so that these tasks do not share it."
            }
            (AwaitKind::Lock, true) => "Hold the lock for less time, or split it so that these tasks do not share it.",
            (AwaitKind::Room, _) => {
                "Nothing, if the producer is meant to wait for its reader. Otherwise make the reader faster."
            }
            (AwaitKind::Blocking, _) => {
                "Let fewer of those jobs run at once, with a `Semaphore` around `spawn_blocking`, or make them shorter."
            }
            _ => "Raise the limit, or hold each permit for less time.",
        };
        let headline = format!("{} for {} at {}", counted(self.lengths.count, "wait"), at.what, at.place);
        let (count, total_ns, lengths) = (self.lengths.count, self.lengths.total, self.lengths.clone());
        let kind = if at.kind == AwaitKind::Blocking { FindingKind::Pool } else { FindingKind::Queue };
        let mut finding =
            Finding { count, total_ns, max_ns: self.longest_ns, lengths, ..Finding::new(kind, at, headline, advice) };
        finding.is_alarm = at.kind != AwaitKind::Room;
        finding.details.splice(..0, (count > 0).then(|| spread(&self.lengths)));
        let verb = if at.kind == AwaitKind::Room { "read by" } else { "released by" };
        notable(&self.releasers)
            .iter()
            .for_each(|place| finding.add_other(Role::Releaser, place, format!("{verb} {place}")));
        let holder = if at.kind == AwaitKind::Room { "the reader" } else { "the holder" };
        held_over
            .iter()
            .for_each(|place| finding.add_other(Role::Holder, place, format!("meanwhile {holder} awaited at {place}")));
        finding
    }
}

impl Waits {
    /// Worst first. `period_ns` is the time recorded, and `threshold_ns` the length of a long poll.
    pub fn findings(&self, threshold_ns: u64, period_ns: u64) -> Vec<Finding> {
        let listing = self.listing();
        let mut findings = self.stuck(&listing);
        let is_queue = |queue: &&Queue| queue.at.kind.is_contended() && queue.is_long(threshold_ns, period_ns);
        findings.extend(self.queues.values().filter(is_queue).map(Queue::finding));
        findings.extend(self.pool(&listing, threshold_ns, period_ns));
        // Tasks that pile up in a queue are that queue's doing.
        let is_queued = |row: &ParkedAt| {
            row.joins == Joins::QueuedJob || findings.iter().any(|known| known.is_alarm && known.at.place == row.place)
        };
        let leaks: Vec<Finding> = self.leaks(&listing).into_iter().filter(|leak| !is_queued(&leak.at)).collect();
        findings.extend(leaks);
        findings.sort_by_key(|found| {
            (found.finding != FindingKind::Stuck, !found.is_alarm, Reverse((found.total_ns, found.count)))
        });
        findings
    }

    fn stuck(&self, listing: &Listing) -> Vec<Finding> {
        let mut rows: Vec<ParkedAt> = Vec::new();
        for row in listing.rows.iter().filter(|row| row.is_stuck()) {
            match rows.iter_mut().find(|known| (&known.place, known.kind) == (&row.place, row.kind)) {
                Some(known) => known.absorb(row),
                None => rows.push(row.clone()),
            }
        }
        let finding = |row: &ParkedAt| {
            let (count, longest) = (row.overdue.max(1), Nanos(row.longest_ns));
            let headline = match count {
                1 => format!("1 task has waited {longest} for {} at {}, and still does", row.what, row.place),
                _ => {
                    format!("{count} tasks have waited up to {longest} for {} at {}, and still do", row.what, row.place)
                }
            };
            let advice = match row.kind {
                AwaitKind::Lock => {
                    "Find the guard that is not dropped: one that this task holds itself, or one held over an await that does not end."
                }
                AwaitKind::Room => {
                    "Nothing reads the channel. If its reader waits for this task, read and send in one `select!`; if it is slow, use `try_send` or a timeout."
                }
                _ if row.what == AwaitKind::UNTOLD => "Build with lines, to learn which it is and at which await.",
                _ => "Every permit is held. Give those that hold one a timeout, or raise the limit.",
            };
            let mut finding = Finding::new(FindingKind::Stuck, row, headline, advice);
            (finding.count, finding.total_ns, finding.max_ns) = (count, row.overdue_ns, row.longest_ns);
            self.processes.values().for_each(|process| self.add_last_taker(&mut finding, &process.latest));
            finding.add_task_further_on(listing);
            // Nothing says which lock a task waits for, so these may wait for another.
            for other in rows.iter().filter(|other| other.place != row.place).take(MAX_OTHERS) {
                finding.add_other(
                    Role::Waiter,
                    &other.place,
                    format!("also stuck: {}, for {}", other.place, other.what),
                );
            }
            finding
        };
        rows.iter().map(finding).collect()
    }

    /// Adds who last got what the tasks wait for, at the same line, and who released it.
    fn add_last_taker(&self, finding: &mut Finding, snapshot: &Snapshot) {
        let place = |stack| Place::of(stack, &self.own).0;
        let here = snapshot.taken.iter().filter(|taken| place(&taken.stack) == finding.at.place);
        let Some(last) = here.min_by_key(|taken| taken.ago_ns) else { return };
        if !last.releaser.is_empty() {
            let releaser = place(&last.releaser);
            finding.add_other(
                Role::Releaser,
                &releaser,
                format!("last released by {releaser}, {} earlier", Nanos(last.ago_ns)),
            );
        }
        // Had the taker released it since these began to wait, that would have woken one of them.
        if last.taker.is_empty() || last.ago_ns > finding.max_ns || finding.at.kind == AwaitKind::Room {
            return;
        }
        let (taken_at, holder) = (ParkedAt::new(&last.stack, Joins::Nothing, &self.own), place(&last.taker));
        if holder == finding.at.place && holder.line.is_none() {
            // Without lines, all the awaits of a function look alike.
        } else if holder == finding.at.place && finding.at.kind == AwaitKind::Lock {
            let caller = taken_at.callers.first().unwrap_or(&holder);
            finding.add_other(Role::Holder, caller, format!("it went to the same task, for the await in {caller}"));
            finding.advice = "The task itself has the lock, in a guard or in a future that it no longer polls. Drop that before it waits again, or spawn that future.";
        } else {
            finding.add_holder(&holder);
        }
    }

    /// One finding for all the lines whose jobs waited, which leads with the jobs that had the threads.
    fn pool(&self, listing: &Listing, threshold_ns: u64, period_ns: u64) -> Option<Finding> {
        let mut queues: Vec<&Queue> =
            self.queues.values().filter(|queue| queue.at.kind == AwaitKind::Blocking).collect();
        queues.sort_by_key(|queue| Reverse(queue.lengths.total.max(queue.longest_ns)));
        let mut all = Queue { at: queues.first()?.at.clone(), ..Queue::default() };
        queues.iter().for_each(|queue| all.lengths.absorb(&queue.lengths));
        all.longest_ns = queues.iter().map(|queue| queue.longest_ns).max()?;
        (all.is_long(threshold_ns, period_ns) || all.longest_ns >= STUCK_NS).then_some(())?;
        let waiting = || listing.rows.iter().filter(|row| row.joins == Joins::QueuedJob);
        let mut finding = all.finding();
        finding.details.truncate(usize::from(finding.count > 0));
        finding.count = sum(waiting().map(|row| row.count).chain([finding.count]));
        finding.total_ns = sum(waiting().map(|row| row.overdue_ns).chain([finding.total_ns]));
        let (seen, awaited) = (notable(&self.jobs), notable(&self.job_awaits));
        seen.iter().for_each(|place| finding.add_other(Role::Holder, place, format!("its threads were in {place}")));
        awaited.iter().for_each(|place| {
            finding.add_other(Role::Holder, place, format!("jobs that had a thread were awaited at {place}"))
        });
        for Queue { at, longest_ns, .. } in queues.iter().take(MAX_OTHERS) {
            finding.add_other(Role::Waiter, &at.place, format!("{} waited up to {}", at.place, Nanos(*longest_ns)));
        }
        let filler = seen.iter().chain(&awaited).find(|place| place.is_own).or(seen.first());
        let full_of = filler.map_or(String::new(), |place| format!(", which was full of {place}"));
        finding.headline =
            format!("{} waited for a thread of the blocking pool{full_of}", counted(finding.count, "job"));
        finding.at.place = filler.unwrap_or(&all.at.place).clone();
        Some(finding)
    }

    fn leaks(&self, listing: &Listing) -> Vec<Finding> {
        let mut leaks: Vec<Finding> = Vec::new();
        for process in self.processes.values() {
            let grown = process
                .histories
                .iter()
                .filter_map(|(place, history)| Some((place, history.growth(process.latest.unix_ns)?)));
            for (place, growth) in grown {
                let row = listing
                    .rows
                    .iter()
                    .filter(|row| row.place == *place)
                    .max_by_key(|row| row.count.saturating_add(row.woken));
                let Some(row) = row.filter(|_| !leaks.iter().any(|known| known.at.place == *place)) else { continue };
                let headline =
                    format!("{} are parked at {place}, and their number keeps growing", counted(growth.to, "task"));
                let advice = "End these tasks when their work is over: abort their `JoinHandle`s, keep them in a `JoinSet`, or return when their peer has gone.";
                let mut finding = Finding::new(FindingKind::Leak, row, headline, advice);
                (finding.count, finding.max_ns) = (growth.to, row.longest_ns);
                finding.details.insert(
                    0,
                    format!(
                        "there were {} {} earlier; they wait for {}",
                        growth.from,
                        Nanos(growth.within_ns),
                        row.what
                    ),
                );
                leaks.push(finding);
            }
        }
        leaks.sort_by(|a, b| a.at.place.cmp(&b.at.place));
        leaks
    }
}
