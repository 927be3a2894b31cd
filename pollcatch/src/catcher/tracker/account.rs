//! Divides one poll's time: into computing, waiting and lacking a CPU, and among the stacks that took it.

use super::naps::Naps;
use crate::capture::Trace;
use crate::clock::Ticks;
use pollcatch_report::{Wait, WaitKind};
use std::ops::Range;

/// Past this, the lightest stack gives its time to another, so that a poll's record fits one event.
const MAX_ENTRIES: usize = 48;
const UNKNOWN_WAIT: Wait = Wait { kind: WaitKind::Other, target: None };

/// One stack, and the time in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    pub(crate) trace: Trace,
    /// `None` if the thread was running.
    pub(crate) wait: Option<Wait>,
    /// Whether the thread was inside `allow_blocking`.
    pub(crate) allowed: bool,
    /// When it was first seen, and how often.
    pub(crate) at: Ticks,
    pub(crate) count: u32,
    pub(crate) weight: Ticks,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Entries(pub(crate) Vec<Entry>);

impl Entries {
    /// Returns where it went. The entry at `pinned` keeps its place.
    pub(super) fn add(&mut self, entry: Entry, pinned: Option<usize>) -> usize {
        let all = &mut self.0;
        if let Some(index) = all
            .iter()
            .position(|old| (&old.trace, &old.wait, old.allowed) == (&entry.trace, &entry.wait, entry.allowed))
        {
            (all[index].count, all[index].weight) = (all[index].count + entry.count, all[index].weight + entry.weight);
            return index;
        }
        let is_alike = |&index: &usize| all[index].wait.is_some() == entry.wait.is_some() && Some(index) != pinned;
        let mut lightest: Vec<usize> = (0..all.len()).filter(|_| all.len() >= MAX_ENTRIES).filter(is_alike).collect();
        lightest.sort_by_key(|&index| all[index].weight);
        let [light, heavy, ..] = lightest[..] else {
            all.push(entry);
            return all.len() - 1;
        };
        // Either stack stands for both with a chance by its weight, which leaves every function's share unbiased.
        let (count, weight) = (all[light].count + all[heavy].count, all[light].weight + all[heavy].weight);
        let draw = entry.at.0.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) % weight.0.max(1);
        let (gone, kept) = if draw < all[light].weight.0 { (heavy, light) } else { (light, heavy) };
        (all[kept].count, all[kept].weight, all[gone]) = (count, weight, entry);
        gone
    }
}

/// A reading of a thread's CPU clock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reading {
    pub(super) at: Ticks,
    pub(super) cpu: Ticks,
}

/// How a poll's time divides.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Division {
    pub(crate) cpu: Ticks,
    pub(crate) blocked: Ticks,
    /// Ready to run, and not running.
    pub(crate) starved: Ticks,
    /// The part of `starved` in which the whole process stood still.
    pub(crate) paused: Ticks,
}

impl Division {
    fn total(&self) -> Ticks {
        self.cpu + self.blocked + self.starved
    }
}

/// What every account needs to know.
#[derive(Default)]
pub(super) struct Conditions {
    pub(super) threshold: Ticks,
    /// The CPU time between a running thread's samples.
    pub(super) sample_gap: Ticks,
    /// Looks land in sleeps that are longer than this.
    pub(super) longest_nap: Ticks,
    /// The last time for which the whole process stood still.
    pub(super) pause: Range<Ticks>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Account {
    start: Ticks,
    /// If not, the time before the first reading may lie before the poll.
    pub(super) is_start_exact: bool,
    /// The last reading before the start.
    baseline: Reading,
    /// The last reading since, and the entry of the wait that the thread was in then.
    last: Option<(Reading, Option<usize>)>,
    last_sample: Ticks,
    /// That sample's entry, and the most of the time after it that it can stand for.
    reach: Option<(usize, Ticks)>,
    observed: Division,
    /// The part of `starved` that lies between two running moments with work in between, and so may hide short sleeps.
    doubtful: Ticks,
    /// Time off the CPU before the first reading, of which nothing more is known.
    unexplained: Ticks,
    /// The part of `cpu` that may lie between the baseline and the start, until the first sample settles that.
    guessed: Ticks,
    waits: u32,
    pub(super) naps: Naps,
    pub(super) entries: Entries,
}

impl Account {
    pub(super) fn new(start: Ticks, baseline: Reading) -> Account {
        Account { start, baseline, last_sample: start, ..Account::default() }
    }

    /// Whether the thread was blocked at the last reading, and has not run since.
    pub(super) fn is_unmoved(&self, cpu: Ticks) -> bool {
        self.last.is_some_and(|(last, wait)| wait.is_some() && last.cpu == cpu)
    }

    /// The thread's CPU time at the last reading, if it was blocked then.
    pub(super) fn blocked_at(&self) -> Option<Ticks> {
        self.last.and_then(|(last, wait)| wait.map(|_| last.cpu))
    }

    /// A timer's sample, `gap` of CPU time after the last. The two share an ordinary gap. The rest of a longer one is
    /// this sample's, because a signal waits for a long system call to return.
    pub(super) fn sampled(&mut self, now: Reading, gap: Ticks, entry: Entry, conditions: &Conditions) {
        let mut weight = gap.min(now.at - std::mem::replace(&mut self.last_sample, now.at));
        if let Some((earlier, reach)) = self.reach {
            self.entries.0[earlier].weight += weight.min(reach) / 2;
            weight = weight - weight.min(reach) / 2;
        }
        let index =
            self.entries.add(Entry { weight: weight.max(Ticks(1)), ..entry }, self.last.and_then(|(_, wait)| wait));
        self.reach = Some((index, conditions.sample_gap));
        self.advance(now, None, None, conditions);
        // Had it computed for longer than a gap, there would have been a sample before this one.
        let excess = (self.observed.cpu - gap - conditions.sample_gap).min(std::mem::take(&mut self.guessed));
        (self.observed.cpu, self.unexplained) = (self.observed.cpu - excess, self.unexplained + excess);
    }

    /// A look that found it blocked: in a new wait, or without `entry` in the same one.
    pub(super) fn blocked(&mut self, now: Reading, entry: Option<Entry>, conditions: &Conditions) {
        let last = self.last.and_then(|(_, wait)| wait);
        self.waits += u32::from(entry.is_some());
        let wait = entry
            .map(|entry| self.entries.add(entry, last))
            .or(last.inspect(|&index| self.entries.0[index].count += 1));
        self.advance(now, wait, None, conditions);
    }

    /// A look that found it running, or its end. `slept` is whether it has slept since the start, if that is known.
    pub(super) fn running(&mut self, now: Reading, slept: Option<bool>, conditions: &Conditions) {
        self.advance(now, None, slept, conditions);
    }

    fn advance(&mut self, now: Reading, wait: Option<usize>, slept: Option<bool>, conditions: &Conditions) {
        if self.last.is_some_and(|(last, _)| now.at < last.at) {
            return;
        }
        let (from, earlier_wait, cpu) = match self.last.replace((now, wait)) {
            Some((last, earlier_wait)) => (last.at, earlier_wait, now.cpu - last.cpu),
            // The thread also ran between the baseline and the start, for anything up to all of that time.
            None if wait.is_some() => (self.start, None, now.cpu - self.baseline.cpu - (self.start - self.baseline.at)),
            None => {
                let cpu = (now.cpu - self.baseline.cpu).min(now.at - self.start);
                self.guessed = cpu.min(self.start - self.baseline.at);
                (self.start, None, cpu)
            }
        };
        let (span, waits) = (now.at - from, [earlier_wait, wait]);
        let (cpu, waiting) = (cpu.min(span), waits.iter().flatten().count() as u64);
        let overlap = conditions.pause.end.min(now.at) - conditions.pause.start.max(from);
        // Stopping a process wakes its threads, so one that has not run was truly waiting.
        let paused = if waiting == 2 && cpu == Ticks::ZERO { Ticks::ZERO } else { overlap.min(span - cpu) };
        let (rest, observed) = (span - cpu - paused, &mut self.observed);
        (observed.cpu, observed.paused, observed.starved) =
            (observed.cpu + cpu, observed.paused + paused, observed.starved + paused);
        if waiting > 0 {
            observed.blocked += rest;
            waits.into_iter().flatten().for_each(|index| self.entries.0[index].weight += rest / waiting);
        } else if from != self.start || (self.is_start_exact && (slept == Some(false) || rest <= conditions.threshold))
        {
            observed.starved += rest;
            self.doubtful += if cpu > Ticks::ZERO { rest } else { Ticks::ZERO };
        } else if slept == Some(true) {
            observed.blocked += rest;
        } else {
            self.unexplained += rest;
        }
    }

    /// Scaled to the poll's length. `None` if too little of it was seen.
    pub(super) fn division(&self, length: Ticks) -> Option<Division> {
        let mut seen = self.observed;
        if self.waits >= 3 && seen.blocked > self.doubtful / 2 {
            (seen.blocked, seen.starved) = (seen.blocked + self.doubtful, seen.starved - self.doubtful);
        }
        let napped = (self.naps.within(seen.total()) - seen.blocked).min(seen.starved - seen.paused);
        (seen.blocked, seen.starved) = (seen.blocked + napped, seen.starved - napped);
        let is_known = seen.total() > length / 5;
        // That time is like the other time off the CPU, unless it may well lie before the poll.
        if self.is_start_exact || seen.starved > seen.cpu {
            let blocked = self.unexplained.scaled(seen.blocked, seen.blocked + seen.starved);
            (seen.blocked, seen.starved) = (seen.blocked + blocked, seen.starved + (self.unexplained - blocked));
        }
        let scale = |part: Ticks| length.scaled(part, seen.total());
        let [cpu, blocked, starved, paused] = [seen.cpu, seen.blocked, seen.starved, seen.paused].map(scale);
        is_known.then_some(Division { cpu, blocked, starved, paused })
    }

    /// The entries, with weights that add up to the poll's own time. Time in no stack gets an entry without one.
    pub(super) fn weighed(&self, length: Ticks) -> Vec<Entry> {
        let mut entries = self.entries.0.clone();
        if let Some(((index, reach), (last, None))) = self.reach.zip(self.last) {
            entries[index].weight += reach.min(last.at - self.last_sample);
        }
        let Some(division) = self.division(length) else {
            // A chance sample of its few running moments says nothing of where the time went.
            entries.retain(|entry| entry.wait.is_some() || self.unexplained < length / 2);
            return entries;
        };
        // It slept where it ran, if no look has shown better.
        if self.naps.within(length) > length / 10 && entries.iter().all(|entry| entry.wait.is_none()) {
            let heaviest = entries.iter().max_by_key(|entry| entry.weight).cloned();
            entries.extend(heaviest.map(|entry| Entry { wait: Some(UNKNOWN_WAIT), count: 1, ..entry }));
        }
        for (is_blocked, time) in [(false, division.cpu), (true, division.blocked)] {
            let mut alike: Vec<&mut Entry> =
                entries.iter_mut().filter(|entry| entry.wait.is_some() == is_blocked).collect();
            let total = alike.iter().fold(Ticks::ZERO, |sum, entry| sum + entry.weight.max(Ticks(1)));
            alike.iter_mut().for_each(|entry| entry.weight = time.scaled(entry.weight.max(Ticks(1)), total));
            if alike.is_empty() && time > length / 2 && !entries.is_empty() {
                let wait = is_blocked.then_some(UNKNOWN_WAIT);
                entries.push(Entry { wait, at: self.start, weight: time, ..Entry::default() });
            }
        }
        entries
    }
}
