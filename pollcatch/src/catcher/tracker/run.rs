//! Tells polls apart without hooks, by what their thread was seen to do.
//!
//! A *run* is a series of sightings that could all be of one poll.

use super::account::{Account, Conditions, Entry, Reading};
use super::messages::{Seen, Sighting};
use crate::capture::Trace;
use crate::clock::Ticks;
use pollcatch_report::{Span, WaitKind};

#[derive(Clone, Debug, Default)]
pub(super) struct Run {
    pub(super) account: Account,
    /// Where it is taken to begin.
    pub(super) start: Ticks,
    /// Its first and last sighting.
    pub(super) first: Ticks,
    pub(super) last: Ticks,
    /// The task that its samples were in, or 0.
    pub(super) task: u64,
    pub(super) samples: u32,
    /// How many sightings had a stack, and how many were looks.
    pub(super) stacks: u32,
    pub(super) looks: u32,
    trace: Trace,
    waiting_since: Option<Ticks>,
    /// Of the last sighting that had a stack.
    interruption: Option<u64>,
    /// The longest that it was seen to stay in one system call, which no poll's end can be part of.
    pub(super) longest_call: Ticks,
    pub(super) spans: Vec<Span>,
    /// When it will next be reported as stuck, once it has been.
    pub(super) next_report: Option<Ticks>,
}

impl Run {
    pub(super) fn new(start: Ticks, baseline: Reading) -> Run {
        Run { account: Account::new(start, baseline), start, first: Ticks::NEVER, last: start, ..Run::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first == Ticks::NEVER
    }

    /// The time from its first sighting to its last.
    pub(super) fn seen_for(&self) -> Ticks {
        self.last - self.first
    }

    /// Whether this was seen in another task. A sample in none is of a root future, or of the scheduler.
    pub(super) fn is_other_task(&self, sighting: &Sighting) -> bool {
        self.samples > 0 && matches!(sighting.seen, Seen::Sampled { .. }) && self.task != sighting.task
    }

    /// Whether the thread has only left its wait for a signal's handler, or for a stop of the process.
    fn is_resumed(&self, sighting: &Sighting, conditions: &Conditions) -> bool {
        let is_signalled = sighting.interruption.is_some() && sighting.interruption != self.interruption;
        let is_same_place = matches!(&sighting.seen, Seen::Blocked(Some((trace, _))) if *trace == self.trace);
        is_same_place && (is_signalled || conditions.pause.end > self.last)
    }

    /// Whether this must be, or very likely is, another poll.
    ///
    /// Within one poll, stacks part ways inside some function. Between tasks they part at a call through a pointer, so
    /// that the first frames to differ are of different functions.
    pub(super) fn is_ended_by(&self, sighting: &Sighting, conditions: &Conditions) -> bool {
        let has_moved = !self.account.is_unmoved(sighting.cpu) && !self.is_resumed(sighting, conditions);
        let Some(trace) = sighting.seen.trace().filter(|_| has_moved) else { return false };
        if self.is_other_task(sighting) || (self.task != 0 && self.task == sighting.task) {
            return self.task != sighting.task;
        }
        // One call on a disk sleeps and wakes many times.
        let is_disk = matches!(&sighting.seen, Seen::Blocked(Some((_, wait))) if [WaitKind::File, WaitKind::PageFault].contains(&wait.kind));
        let was_long_wait =
            !is_disk && self.waiting_since.is_some_and(|since| self.last - since >= conditions.threshold / 4);
        match self.trace.divergence(trace) {
            Some((_, ours, theirs)) => !ours.is_in_same_function(theirs),
            // The same long wait again is most often the next request's.
            None => was_long_wait && trace.whole && *trace == self.trace,
        }
    }

    /// Whether the stack has unwound by half, as when a thread goes back to its pool.
    pub(super) fn has_returned(&self, sighting: &Sighting) -> bool {
        let shared = sighting.seen.trace().and_then(|trace| self.trace.divergence(trace));
        shared.is_some_and(|(depth, ..)| depth < self.trace.steps.len() / 2)
    }

    pub(super) fn add(&mut self, sighting: Sighting, conditions: &Conditions) {
        let Sighting { at, cpu, allowed, .. } = sighting;
        let (now, is_unmoved) = (Reading { at, cpu }, self.account.is_unmoved(cpu));
        let is_resumed = self.account.blocked_at().is_some() && self.is_resumed(&sighting, conditions);
        (self.first, self.last) = (self.first.min(at), self.last.max(at));
        if let Some(counts) = sighting.scheduled {
            self.account.naps.note(at, counts, conditions.longest_nap);
        }
        if sighting.spans.len() >= self.spans.len() {
            self.spans = sighting.spans;
        }
        if let Some(trace) = sighting.seen.trace().filter(|trace| !trace.steps.is_empty()) {
            (self.trace, self.stacks, self.interruption) = (trace.clone(), self.stacks + 1, sighting.interruption);
        }
        let entry = |trace: Trace, wait| Entry { trace, wait, allowed, at, count: 1, weight: Ticks::ZERO };
        let since = self.waiting_since.take().filter(|_| is_unmoved || is_resumed);
        match sighting.seen {
            Seen::Sampled { trace, gap } => {
                (self.samples, self.task) = (self.samples + 1, self.task.max(sighting.task));
                if gap >= conditions.threshold * 3 / 2 {
                    self.longest_call = self.longest_call.max(gap.min(at - self.start));
                }
                return self.account.sampled(now, gap, entry(trace, None), conditions);
            }
            Seen::Running => self.account.running(now, None, conditions),
            Seen::Blocked(place) => {
                self.waiting_since = since.or(Some(at));
                self.longest_call = self.longest_call.max(at - since.unwrap_or(at));
                // A call that has been restarted may no longer say what it waits on.
                let place = place.filter(|_| !is_resumed);
                self.account.blocked(now, place.map(|(trace, wait)| entry(trace, Some(wait))), conditions);
            }
        }
        self.looks += 1;
    }
}
