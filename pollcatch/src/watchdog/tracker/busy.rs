//! Sums the stretches in which a worker had no rest, though no poll was long.

use super::account::{SampleEntries, SampleEntry};
use super::messages::{Caught, View};
use super::rules::Rules;
use crate::clock::Ticks;
use crate::hot_path::{Facts, Runtime};
use crate::os::Thread;
use pollcatch_format::Source;
use std::collections::BTreeMap;
use std::ops::Range;

/// A stretch that goes on is taken in pieces of this many times the shortest that counts.
const PIECE: u64 = 8;
/// A service that is always loaded would write sums for ever, so they are given up at doubling intervals between these.
const FIRST_INTERVAL_MS: u64 = 400;
const LAST_INTERVAL_MS: u64 = 3_600_000;

/// One worker's time since it last rested.
#[derive(Debug, Default)]
pub(super) struct BusyStretch {
    period: Range<Ticks>,
    /// What has been passed on, or was in long polls.
    accounted: Ticks,
    /// The long polls that `period` does not yet reach.
    pub(super) long_polls: Vec<Range<Ticks>>,
    /// The time in its short polls, by their samples.
    sampled: Ticks,
    entries: SampleEntries,
}

impl BusyStretch {
    pub(super) fn add_short(&mut self, entries: SampleEntries, rules: &Rules) {
        for entry in entries.0 {
            // A timer's sample stands for the CPU time between two, and one of the watchdog's for the time between two rounds.
            let weight = if entry.wait.is_some() { rules.period() } else { rules.sample_gap * entry.count.into() };
            self.sampled += weight;
            if !entry.trace.steps.is_empty() {
                self.entries.add(SampleEntry { weight, ..entry }, None);
            }
        }
    }
}

#[derive(Debug, Default)]
struct Sum {
    thread: Thread,
    runtime: Runtime,
    total: Ticks,
    longest: Ticks,
    entries: SampleEntries,
}

#[derive(Debug, Default)]
pub(super) struct Busy {
    /// By runtime.
    sums: BTreeMap<u64, Sum>,
    interval: Ticks,
    due: Ticks,
}

impl Busy {
    /// Brings a stretch up to date with its thread's view. `is_over` takes what there is of it, though it may go on.
    pub(super) fn follow(&mut self, stretch: &mut BusyStretch, view: &View, is_over: bool, rules: &Rules) {
        if view.restless.start != stretch.period.start {
            self.harvest(stretch, view, rules.busy_after(), rules);
            *stretch = BusyStretch { long_polls: std::mem::take(&mut stretch.long_polls), ..BusyStretch::default() };
        }
        stretch.period = view.restless.clone();
        for poll in stretch.long_polls.extract_if(.., |poll| poll.end <= view.restless.end) {
            stretch.accounted += poll.end - poll.start.max(view.restless.start);
        }
        self.harvest(stretch, view, rules.busy_after() * if is_over { 1 } else { PIECE }, rules);
    }

    /// Takes what is new of a stretch, if that is at least `least`.
    fn harvest(&mut self, stretch: &mut BusyStretch, view: &View, least: Ticks, rules: &Rules) {
        let whole = stretch.period.end - stretch.period.start;
        let length = whole - stretch.accounted;
        // With no sample, the worker lacked a CPU.
        if length < least || stretch.sampled == Ticks::ZERO {
            return;
        }
        if self.sums.is_empty() {
            let (first, last) = (rules.millis(FIRST_INTERVAL_MS), rules.millis(LAST_INTERVAL_MS));
            self.interval = if view.at - self.due > self.interval { first } else { (self.interval * 2).min(last) };
            self.due = view.at + self.interval;
        }
        let sum = self.sums.entry(view.runtime.number).or_default();
        (sum.thread, sum.runtime) = (view.thread, view.runtime);
        (sum.total, sum.longest) = (sum.total + length, sum.longest.max(whole));
        for entry in std::mem::take(&mut stretch.entries.0) {
            let _ = sum.entries.add(entry, None);
        }
        (stretch.accounted, stretch.sampled) = (whole, Ticks::ZERO);
    }

    pub(super) fn due(&self) -> Option<Ticks> {
        (!self.sums.is_empty()).then_some(self.due)
    }

    pub(super) fn take(&mut self, now: Ticks) -> impl Iterator<Item = Caught> {
        let sums = std::mem::take(&mut self.sums).into_values().filter(|sum| !sum.entries.0.is_empty());
        sums.map(move |sum| Caught {
            source: Source::Busy,
            thread: sum.thread,
            facts: Facts { runtime: sum.runtime, ..Facts::default() },
            start: now - sum.total,
            end: now,
            longest: Some(sum.longest),
            finished: true,
            entries: sum.entries.0,
            ..Caught::default()
        })
    }
}
