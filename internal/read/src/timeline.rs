//! Each thread's polls, and the samples that wait for a poll yet to be read.

use foldhash::{HashMap, HashSet};
use pollcatch_format::{Poll, PollSample, PollV4};
use pollcatch_stacks::Stack;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

/// A poll can straddle chunks, so samples after a thread's last poll are kept: this many a thread, and in all.
pub(crate) const MAX_WAITING_PER_THREAD: usize = 4096;
pub(crate) const MAX_WAITING: usize = 1 << 16;

/// A poll, and its record if its texts and stacks are yet to be looked up.
#[derive(Clone, Debug, Default)]
pub(crate) struct TimelineEntry {
    pub(crate) poll: Poll,
    pub(crate) record: Option<Box<PollV4>>,
}

/// One thread of one process. Its polls do not overlap.
#[derive(Clone, Debug, Default)]
pub(crate) struct ThreadTimeline {
    /// By start. Boxed, since a tree's nodes are half empty.
    pub(crate) polls: BTreeMap<i64, Box<TimelineEntry>>,
    /// A `Catcher` may record a poll several times. This maps its start in the payload to its key in `polls`.
    starts: HashMap<u64, i64>,
    /// The starts of polls that were stuck, have ended and were taken. Their earlier records may still come.
    taken: HashSet<u64>,
    pub(crate) waiting: Vec<PollSample>,
}

impl ThreadTimeline {
    #[inline]
    pub(crate) fn poll_at(&mut self, unix_ns: i64) -> Option<&mut Poll> {
        self.polls
            .range_mut(..=unix_ns)
            .next_back()
            .map(|(_, entry)| &mut entry.poll)
            .filter(|poll| unix_ns <= poll.end_unix_ns())
    }

    /// The stretch around this moment that lies between two polls.
    pub(crate) fn gap_at(&self, unix_ns: i64) -> Range<i64> {
        let after = self
            .polls
            .range(..=unix_ns)
            .next_back()
            .map_or(i64::MIN, |(_, entry)| entry.poll.end_unix_ns().saturating_add(1));
        after..self.polls.range(unix_ns..).next().map_or(i64::MAX, |(&start, _)| start)
    }

    /// Whether no poll has any part in this time.
    pub(crate) fn is_idle_in(&self, unix_ns: &RangeInclusive<i64>) -> bool {
        let gap = self.gap_at(*unix_ns.start());
        gap.contains(unix_ns.start()) && gap.contains(unix_ns.end())
    }

    /// Adds a poll, unless another source has told of it already.
    pub(crate) fn add(&mut self, poll: Poll) {
        if self.poll_at(poll.start_unix_ns.saturating_add_unsigned(poll.duration_ns / 2)).is_none() {
            self.polls.insert(poll.start_unix_ns, TimelineEntry { poll, record: None }.into());
        }
    }

    /// Adds a `Catcher`'s record. Of several for one poll the most advanced stands, in whatever order they come.
    pub(crate) fn add_record(&mut self, payload_start: u64, TimelineEntry { poll, record }: TimelineEntry) {
        if self.taken.contains(&payload_start) {
            return;
        }
        let start = *self.starts.entry(payload_start).or_insert(poll.start_unix_ns);
        let known = self.polls.entry(start).or_default();
        if (poll.finished, poll.duration_ns) >= (known.poll.finished, known.poll.duration_ns) {
            let samples = if poll.samples.is_empty() { std::mem::take(&mut known.poll.samples) } else { poll.samples };
            **known = TimelineEntry { poll: Poll { start_unix_ns: start, samples, ..poll }, record };
        }
    }

    /// The `Catcher`'s poll with this start in its payload.
    pub(crate) fn recorded(&self, payload_start: u64) -> Option<&TimelineEntry> {
        self.polls.get(self.starts.get(&payload_start)?).map(|entry| &**entry)
    }

    /// Removes the polls that are `settled`.
    pub(crate) fn take(&mut self, settled: impl Fn(&TimelineEntry) -> bool) -> impl Iterator<Item = TimelineEntry> {
        let (taken, kept): (BTreeMap<i64, Box<TimelineEntry>>, _) =
            std::mem::take(&mut self.polls).into_iter().partition(|(_, entry)| settled(entry));
        self.polls = kept;
        for (payload_start, start) in self.starts.extract_if(|_, start| taken.contains_key(start)) {
            let poll = &taken[&start].poll;
            self.taken.extend((poll.was_stuck || poll.duration_ns >= 1_000_000_000).then_some(payload_start));
        }
        taken.into_values().map(|entry| *entry)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.polls.is_empty() && self.waiting.is_empty() && self.taken.is_empty()
    }

    /// Gives waiting samples to the polls that have arrived, and drops the rest from before `settled_ns`.
    pub(crate) fn settle(&mut self, settled_ns: i64) {
        for sample in std::mem::take(&mut self.waiting) {
            match self.poll_at(sample.unix_ns) {
                Some(poll) => poll.samples.push(sample),
                None if sample.unix_ns > settled_ns => self.waiting.push(sample),
                None => {}
            }
        }
    }
}

/// Keeps the newest `keep` of the items.
pub(crate) fn keep_newest<T>(items: &mut Vec<T>, keep: usize, time: impl Fn(&T) -> i64) {
    if items.len() > keep {
        items.select_nth_unstable_by_key(keep, |item| std::cmp::Reverse(time(item)));
        items.truncate(keep);
    }
}

/// Makes async-profiler's equal stacks from different chunks one allocation.
#[derive(Debug, Default)]
pub(crate) struct StackSet {
    stacks: HashMap<asprof_jfr::Stack, Stack>,
    len_after_sweep: usize,
}

impl StackSet {
    pub(crate) fn share(&mut self, stack: &asprof_jfr::Stack) -> Stack {
        self.stacks.entry(stack.clone()).or_insert_with(|| stack.into()).clone()
    }

    /// Frees the stacks that nothing else holds, each time their number has doubled.
    pub(crate) fn sweep(&mut self) {
        if self.stacks.len() > 2 * self.len_after_sweep + 64 {
            self.stacks.retain(|_, stack| stack.is_shared());
            self.len_after_sweep = self.stacks.len();
        }
    }
}
