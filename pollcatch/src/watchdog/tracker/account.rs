//! Divides one poll's time: into computing, waiting and lacking a CPU, and among the stacks that took it.

use super::rules::Rules;
use super::short_sleeps::ShortSleeps;
use crate::capture::Trace;
use crate::clock::Ticks;
use pollcatch_format::{Wait, WaitKind};
use std::ops::Range;

/// Past this, the lightest stack gives its time to another, so that a poll's record fits one event.
const MAX_ENTRIES: usize = 48;
/// A poll that was seen in this many waits probably had more, between the samples.
const MANY_WAITS: u32 = 3;
/// An unfinished poll is divided only if this share of it has been seen.
const MIN_SHARE_SEEN: f64 = 0.2;
/// Short sleeps that took this share of a poll are shown, though no sample landed in one.
const MIN_SHORT_SLEEP_SHARE: f64 = 0.1;
const UNKNOWN_WAIT: Wait = Wait { kind: WaitKind::Other, target: None };

/// One stack, and the time in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SampleEntry {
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
pub(crate) struct SampleEntries(pub(crate) Vec<SampleEntry>);

impl SampleEntries {
    /// Returns where it went. The entry at `pinned` keeps its place.
    pub(super) fn add(&mut self, entry: SampleEntry, pinned: Option<usize>) -> usize {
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
pub(crate) struct CpuReading {
    pub(crate) at: Ticks,
    pub(crate) cpu: Ticks,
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

#[derive(Clone, Debug, Default)]
pub(super) struct Account {
    start: Ticks,
    /// The last reading, and the entry of the wait that the thread was in then.
    last: (CpuReading, Option<usize>),
    /// When that wait began, as far as the readings show.
    wait_began: Ticks,
    last_sample: Ticks,
    /// That sample's entry, and the most of the time after it that it can stand for.
    reach: Option<(usize, Ticks)>,
    observed: Division,
    /// The part of `starved` that lies between two running moments with work in between, and so may hide short sleeps.
    between_work: Ticks,
    /// The part of `starved` that came in stretches so long that a sample should have landed in them, and did not.
    unwatched: Ticks,
    waits: u32,
    pub(super) short_sleeps: ShortSleeps,
    pub(super) entries: SampleEntries,
}

impl Account {
    pub(super) fn new(start: CpuReading) -> Account {
        Account { start: start.at, last: (start, None), last_sample: start.at, ..Account::default() }
    }

    /// The thread's CPU time at the last reading, if it was blocked then.
    pub(super) fn blocked_at(&self) -> Option<Ticks> {
        self.last.1.map(|_| self.last.0.cpu)
    }

    /// The wait that the thread was in at the last reading, up to that reading.
    pub(super) fn current_wait(&self) -> Option<Range<Ticks>> {
        self.last.1.map(|_| self.wait_began..self.last.0.at)
    }

    /// A timer's sample, `gap` of CPU time after the last. The two share an ordinary gap. The rest of a longer one is
    /// this sample's, because a signal waits for a long system call to return.
    pub(super) fn sampled(&mut self, now: CpuReading, gap: Ticks, entry: SampleEntry, rules: &Rules) {
        let mut weight = gap.min(now.at - std::mem::replace(&mut self.last_sample, now.at));
        if let Some((earlier, reach)) = self.reach {
            self.entries.0[earlier].weight += weight.min(reach) / 2;
            weight = weight - weight.min(reach) / 2;
        }
        let index = self.entries.add(SampleEntry { weight: weight.max(Ticks(1)), ..entry }, self.last.1);
        self.reach = Some((index, rules.sample_gap));
        self.advance(now, None, rules);
    }

    /// A sample that found it blocked: in a new wait, or without `entry` in the same one.
    pub(super) fn blocked(&mut self, now: CpuReading, entry: Option<SampleEntry>, rules: &Rules) {
        if entry.is_some() {
            let (last, earlier_wait) = self.last;
            self.waits += 1;
            self.wait_began = if earlier_wait.is_some() { now.at } else { last.at + (now.cpu - last.cpu) };
        }
        let wait = match entry {
            Some(entry) => Some(self.entries.add(entry, self.last.1)),
            None => self.last.1.inspect(|&index| self.entries.0[index].count += 1),
        };
        self.advance(now, wait, rules);
    }

    /// A sample that found it on a CPU, or ready for one.
    pub(super) fn running(&mut self, now: CpuReading, rules: &Rules) {
        self.advance(now, None, rules);
    }

    /// `slept` is whether the thread went to sleep at all. If so, that explains the time in which nobody looked.
    pub(super) fn end(&mut self, now: CpuReading, slept: bool, rules: &Rules) {
        self.advance(now, None, rules);
        let was_seen = self.waits > 0 || self.short_sleeps.within(now.at - self.start) > Ticks::ZERO;
        // Unless it is known to have spent much of the poll waiting for a core. The sleep was then a page fault, say.
        let lacked_cores = self.short_sleeps.runnable - self.observed.cpu > (now.at - self.start) / 3;
        let slept = if slept && !was_seen && !lacked_cores { self.unwatched } else { Ticks::ZERO };
        (self.observed.blocked, self.observed.starved) = (self.observed.blocked + slept, self.observed.starved - slept);
    }

    /// Divides the time since the last reading. What was not CPU time was a wait if one was seen at either end.
    fn advance(&mut self, now: CpuReading, wait: Option<usize>, rules: &Rules) {
        if now.at < self.last.0.at {
            return;
        }
        let (last, earlier_wait) = std::mem::replace(&mut self.last, (now, wait));
        let (span, waits) = (now.at - last.at, [earlier_wait, wait]);
        let (cpu, waiting) = ((now.cpu - last.cpu).min(span), waits.iter().flatten().count() as u64);
        let overlap = rules.pause.end.min(now.at) - rules.pause.start.max(last.at);
        // Stopping a process wakes its threads, so one that has not run was truly waiting.
        let paused = if waiting == 2 && cpu == Ticks::ZERO { Ticks::ZERO } else { overlap.min(span - cpu) };
        let (rest, observed) = (span - cpu - paused, &mut self.observed);
        (observed.cpu, observed.paused, observed.starved) =
            (observed.cpu + cpu, observed.paused + paused, observed.starved + paused);
        if waiting > 0 {
            observed.blocked += rest;
            for index in waits.into_iter().flatten() {
                self.entries.0[index].weight += rest / waiting;
            }
        } else {
            observed.starved += rest;
            self.between_work += if cpu > Ticks::ZERO { rest } else { Ticks::ZERO };
            self.unwatched += if rest > rules.period() { rest } else { Ticks::ZERO };
        }
    }

    /// Scaled to the poll's length. `None` if too little of it was seen, which is never so once it has ended.
    pub(super) fn division(&self, length: Ticks) -> Option<Division> {
        let mut seen = self.observed;
        let hidden = if self.waits >= MANY_WAITS && seen.blocked > self.between_work / 2 {
            self.between_work
        } else {
            Ticks::ZERO
        };
        let napped = self.short_sleeps.within(seen.total()) - seen.blocked;
        let asleep = hidden.max(napped).min(seen.starved - seen.paused);
        (seen.blocked, seen.starved) = (seen.blocked + asleep, seen.starved - asleep);
        let scale = |part: Ticks| length.scaled(part, seen.total());
        let [cpu, blocked, starved, paused] = [seen.cpu, seen.blocked, seen.starved, seen.paused].map(scale);
        (seen.total() > length.times(MIN_SHARE_SEEN)).then_some(Division { cpu, blocked, starved, paused })
    }

    /// The entries, with weights that add up to the poll's own time. Time in no stack gets an entry without one.
    pub(super) fn weighed(&self, length: Ticks) -> Vec<SampleEntry> {
        let mut entries = self.entries.0.clone();
        if let (Some((index, reach)), (last, None)) = (self.reach, self.last) {
            entries[index].weight += reach.min(last.at - self.last_sample);
        }
        let Some(division) = self.division(length) else { return entries };
        // It slept where it ran, if no sample has shown better.
        if self.short_sleeps.within(length) > length.times(MIN_SHORT_SLEEP_SHARE)
            && entries.iter().all(|entry| entry.wait.is_none())
        {
            let heaviest = entries.iter().max_by_key(|entry| entry.weight).cloned();
            let wait = Wait { kind: self.short_sleeps.kind(), target: None };
            entries.extend(heaviest.map(|entry| SampleEntry { wait: Some(wait), count: 1, ..entry }));
        }
        for (is_blocked, time) in [(false, division.cpu), (true, division.blocked)] {
            let mut alike: Vec<&mut SampleEntry> =
                entries.iter_mut().filter(|entry| entry.wait.is_some() == is_blocked).collect();
            let total = alike.iter().fold(Ticks::ZERO, |sum, entry| sum + entry.weight.max(Ticks(1)));
            for entry in alike.iter_mut() {
                entry.weight = time.scaled(entry.weight.max(Ticks(1)), total);
            }
            if alike.is_empty() && time > length / 2 && !entries.is_empty() {
                let wait = is_blocked.then_some(UNKNOWN_WAIT);
                entries.push(SampleEntry { wait, at: self.start, weight: time, ..SampleEntry::default() });
            }
        }
        entries
    }
}
