//! Each thread's polls, and the samples that wait for a poll yet to be read.

use crate::{Poll, PollSample};
use asprof_jfr::Stack;
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// A poll can straddle chunks, so samples after a thread's last poll are kept: this many a thread, and in all.
pub(crate) const MAX_WAITING_PER_THREAD: usize = 4096;
pub(crate) const MAX_WAITING: usize = 1 << 16;

/// One thread of one process. Its polls do not overlap.
#[derive(Debug, Default)]
pub(crate) struct Timeline {
    /// By start.
    pub(crate) polls: BTreeMap<i64, Poll>,
    /// A `Catcher` may record a poll several times. This maps its start in the payload to its key in `polls`.
    pub(crate) starts: HashMap<u64, i64>,
    pub(crate) waiting: Vec<PollSample>,
}

impl Timeline {
    #[inline]
    pub(crate) fn poll_at(&mut self, unix_ns: i64) -> Option<&mut Poll> {
        self.polls.range_mut(..=unix_ns).next_back().map(|(_, poll)| poll).filter(|poll| unix_ns <= poll.end_unix_ns())
    }

    /// The stretch around this moment that lies between two polls.
    pub(crate) fn gap_at(&self, unix_ns: i64) -> Range<i64> {
        let after =
            self.polls.range(..=unix_ns).next_back().map_or(i64::MIN, |(_, poll)| poll.end_unix_ns().saturating_add(1));
        after..self.polls.range(unix_ns..).next().map_or(i64::MAX, |(&start, _)| start)
    }

    /// Adds a poll, unless another source has told of it already.
    pub(crate) fn add(&mut self, poll: Poll) {
        if self.poll_at(poll.start_unix_ns.saturating_add_unsigned(poll.duration_ns / 2)).is_none() {
            self.polls.insert(poll.start_unix_ns, poll);
        }
    }

    /// Adds a `Catcher`'s record. Of several for one poll the most advanced stands, in whatever order they come.
    pub(crate) fn add_record(&mut self, payload_start: u64, poll: Poll) {
        let start = *self.starts.entry(payload_start).or_insert(poll.start_unix_ns);
        let known = self.polls.entry(start).or_default();
        if (poll.finished, poll.duration_ns) >= (known.finished, known.duration_ns) {
            *known = Poll { start_unix_ns: start, samples: std::mem::take(&mut known.samples), ..poll };
        }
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

/// Makes equal stacks from different chunks one allocation.
#[derive(Debug, Default)]
pub(crate) struct StackSet {
    stacks: HashSet<Stack>,
    len_after_sweep: usize,
}

impl StackSet {
    pub(crate) fn share(&mut self, stack: Stack) -> Stack {
        if let Some(known) = self.stacks.get(&stack) {
            return Arc::clone(known);
        }
        self.stacks.insert(Arc::clone(&stack));
        stack
    }

    /// Frees the stacks that nothing else holds, each time their number has doubled.
    pub(crate) fn sweep(&mut self) {
        if self.stacks.len() > 2 * self.len_after_sweep + 64 {
            self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
            self.len_after_sweep = self.stacks.len();
        }
    }
}
