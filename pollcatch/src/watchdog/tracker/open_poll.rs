//! One poll that has been seen, from then until it ends.

use super::account::{Account, CpuReading, SampleEntry};
use super::messages::{Caught, Sample, ThreadSeen, Timed};
use super::rules::Rules;
use crate::capture::Trace;
use crate::clock::Ticks;
use crate::hot_path::Facts;
use crate::os::Thread;
use crate::workers::Others;
use pollcatch_format::{Source, Span};

/// A poll that ran for less than this share has mostly waited.
const MIN_RUNNING_SHARE: f64 = 0.25;

#[derive(Debug, Default)]
pub(super) struct OpenPoll {
    pub(super) start: Ticks,
    pub(super) account: Account,
    facts: Facts,
    /// When `facts` were read, if the thread was inside `allow_blocking` then.
    allowing_at: Option<Ticks>,
    handed_off_at: Option<Ticks>,
    /// The time in which the I/O driver went unpolled, up to the last sample. Then that sample, and whether it still did.
    driver_unpolled: Ticks,
    last_look: (Ticks, bool),
    spans: Vec<Span>,
    samples: u32,
    pub(super) requests: u32,
    pub(super) next_look: Ticks,
    /// Whether a sample was due, and could not be afforded.
    pub(super) was_passed_over: bool,
    /// When it will next be reported as stuck, once it has been.
    pub(super) next_report: Option<Ticks>,
    pub(super) next_draft: Ticks,
}

impl OpenPoll {
    pub(super) fn new(start: CpuReading, rules: &Rules) -> OpenPoll {
        let next_look = start.at + rules.first_look();
        OpenPoll { start: start.at, account: Account::new(start), next_look, ..OpenPoll::default() }
    }

    pub(super) fn see(&mut self, sample: Sample, rules: &Rules) {
        let Sample { now, allowed, .. } = sample;
        if let Some(facts) = sample.facts {
            (self.facts, self.allowing_at) = (facts, allowed.then_some(now.at));
            self.see_others(sample.others);
            // A worker that is woken and finds nothing to do takes the driver, so it has been so since the last sample.
            let (earlier, _) = std::mem::replace(&mut self.last_look, (now.at, sample.others.is_driver_unpolled));
            self.driver_unpolled += if self.last_look.1 { now.at - earlier.max(self.start) } else { Ticks::ZERO };
            self.requests += 1;
        }
        if let Some(counts) = sample.scheduled {
            self.account.short_sleeps.note(now.at, counts, rules.longest_short_sleep());
        }
        if sample.spans.len() >= self.spans.len() {
            self.spans = sample.spans;
        }
        let entry =
            |trace: Trace, wait| SampleEntry { trace, wait, allowed, at: now.at, count: 1, weight: Ticks::ZERO };
        match sample.seen {
            ThreadSeen::Sampled { trace, gap } => {
                self.samples += 1;
                self.account.sampled(now, gap, entry(trace, None), rules);
            }
            ThreadSeen::Running => self.account.running(now, rules),
            ThreadSeen::Blocked(place) => {
                self.account.blocked(now, place.map(|(trace, wait)| entry(trace, Some(wait))), rules)
            }
        }
        // The thread that takes the worker over can be slow to start. A wait that was under way by then began inside
        // `block_in_place`.
        if let (Some(took_over), Some(wait)) = (self.handed_off_at, self.account.current_wait())
            && wait.contains(&took_over)
        {
            self.handed_off_at = Some(wait.start);
        }
    }

    fn see_others(&mut self, others: Others) {
        self.handed_off_at = self.handed_off_at.or(others.took_over);
    }

    pub(super) fn end(mut self, timed: Timed, now: Ticks, rules: &Rules) -> Caught {
        (self.facts, self.allowing_at) = (timed.facts, None);
        self.was_passed_over |= rules.is_storm(now);
        self.see_others(timed.others);
        self.account.end(timed.end, timed.slept, rules);
        Caught { finished: true, ..self.caught(timed.thread, timed.end.at) }
    }

    /// As it is at `end`, unfinished.
    pub(super) fn caught(&self, thread: Thread, end: Ticks) -> Caught {
        let length = end - self.start;
        let (division, mut entries) = (self.account.division(length), self.account.weighed(length));
        // A chance sample of its few running moments says nothing of where it waited.
        let has_waited = division.is_none_or(|division| division.cpu < length.times(MIN_RUNNING_SHARE));
        let has_wait = entries.iter().any(|entry| entry.wait.is_some() && !entry.trace.steps.is_empty());
        let unsampled = self.was_passed_over && !has_wait && self.samples <= u32::from(has_waited);
        entries.retain(|_| !unsampled);
        let since = |moment: Option<Ticks>| moment.map_or(Ticks::ZERO, |moment| end - moment);
        Caught {
            source: Source::Catcher,
            thread,
            start: self.start,
            end,
            longest: None,
            finished: false,
            was_stuck: self.next_report.is_some(),
            unsampled,
            facts: self.facts,
            excused: (self.facts.allowed + since(self.allowing_at)).max(since(self.handed_off_at)).min(length),
            driver_unpolled: self.driver_unpolled + since(self.last_look.1.then_some(self.last_look.0)),
            division,
            entries,
            spans: self.spans.clone(),
        }
    }
}
