//! Sums the stretches in which a worker had no rest, though no poll was long.

use super::account::{Entries, Entry};
use super::messages::Caught;
use super::rules::Rules;
use crate::clock::Ticks;
use crate::os::Thread;
use pollcatch_report::Source;
use std::collections::BTreeMap;

/// One worker's time since it last parked.
#[derive(Debug, Default)]
pub(super) struct Restless {
    pub(super) since: Ticks,
    /// What has been passed on, or was in long polls.
    pub(super) accounted: Ticks,
    /// The time in its short polls, by their samples.
    pub(super) sampled: Ticks,
    pub(super) entries: Entries,
}

impl Restless {
    pub(super) fn add(&mut self, entry: Entry) {
        self.sampled += entry.weight;
        self.entries.add(entry, None);
    }
}

#[derive(Debug, Default)]
struct Sum {
    thread: Thread,
    total: Ticks,
    longest: Ticks,
    entries: Entries,
}

/// A service that is always loaded would write these for ever, so they are given up at doubling intervals.
#[derive(Debug, Default)]
pub(super) struct Busy {
    /// By runtime and its count of workers.
    sums: BTreeMap<(u32, u32), Sum>,
    interval: Ticks,
    due: Ticks,
}

impl Busy {
    /// Takes what is new of a worker's stretch, once that is long enough. `is_over` if the worker has parked.
    pub(super) fn harvest(
        &mut self,
        now: Ticks,
        runtime: (u32, u32),
        thread: Thread,
        stretch: &mut Restless,
        is_over: bool,
        rules: &Rules,
    ) {
        let whole = now - stretch.since;
        // If the samples come to much less, the worker lacked a CPU, or is in a poll that has yet to be judged.
        let length = Some(whole - stretch.accounted).filter(|&rest| stretch.sampled >= rest / 2);
        let length = length.unwrap_or(stretch.sampled);
        if length < rules.busy_after() * if is_over { 1 } else { 8 } {
            return;
        }
        if self.sums.is_empty() {
            let is_fresh = now - self.due > self.interval;
            self.interval =
                if is_fresh { rules.millisecond * 400 } else { (self.interval * 2).min(rules.millisecond * 3_600_000) };
            self.due = now + self.interval;
        }
        let sum = self.sums.entry(runtime).or_default();
        (sum.thread, sum.total, sum.longest) = (thread, sum.total + length, sum.longest.max(whole));
        std::mem::take(&mut stretch.entries.0).into_iter().for_each(|entry| _ = sum.entries.add(entry, None));
        (stretch.accounted, stretch.sampled) = (stretch.accounted + length, Ticks::ZERO);
    }

    pub(super) fn due(&self) -> Option<Ticks> {
        (!self.sums.is_empty()).then_some(self.due)
    }

    pub(super) fn take(&mut self, now: Ticks) -> impl Iterator<Item = Caught> {
        std::mem::take(&mut self.sums).into_iter().map(move |(runtime, sum)| Caught {
            source: Source::Busy,
            thread: sum.thread,
            runtime,
            start: now - sum.total,
            end: now,
            least: Some(sum.longest),
            finished: true,
            entries: sum.entries.0,
            ..Caught::default()
        })
    }
}
