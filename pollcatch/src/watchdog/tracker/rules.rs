//! The times by which the tracker acts, and the samples that it may spend. Every tuned number of its timing is here.

use crate::bucket::Bucket;
use crate::clock::Ticks;
use std::ops::Range;

/// Looks cost about 30 µs, so this many a second keeps a storm to a few percent of a core.
const REQUESTS_A_SECOND: u64 = 2000;
const REQUESTS_AT_ONCE: u64 = 128;
/// A busy runtime is sampled for as long as it stays so. These give its shares in a second, and then cost next to nothing.
const BUSY_STACKS_A_SECOND: u64 = 25;
const BUSY_STACKS_AT_ONCE: u64 = 200;
/// A draft is for a process that dies within moments. In a storm the records themselves show the causes.
const DRAFTS_A_SECOND: u64 = 10;
const DRAFTS_AT_ONCE: u64 = 20;
/// A round comes within this share of the threshold, which leaves the rest for the watchdog to be late in.
const PERIOD_PERCENT: u64 = 80;
/// Above this period, waking costs too little to be worth any risk, so rounds come twice in a threshold.
const CHEAP_PERIOD_MS: u64 = 8;
/// With a long threshold, rounds still come this often, so that the threads' mailboxes do not fill.
const LONGEST_PERIOD_MS: u64 = 100;
/// A poll that a round finds younger than this part of the threshold is most likely short, and gets no round of its own.
const YOUNG_A_THRESHOLD: u64 = 50;
/// A poll is looked at this often in a threshold, but no more often than this a millisecond, or less often than this.
const REQUESTS_A_THRESHOLD: u64 = 4;
const MOST_REQUESTS_A_MS: u64 = 4;
const LONGEST_FIRST_GAP_MS: u64 = 25;
/// Later samples come further apart, which keeps the error in each stack's time to this share of the poll.
const GAP_SHARE: f64 = 0.02;
/// A poll of this age is a hang, in which nothing is likely to change, and is looked at only this often.
const HANG_MS: u64 = 10_000;
const HANG_GAP_MS: u64 = 50;
/// A poll that has not ended is reported from this age.
const STUCK_MS: u64 = 1000;
/// A worker is busy once it has had no rest for this many thresholds, and for this long. Shorter bursts are ordinary.
const BUSY_THRESHOLDS: u64 = 3;
const BUSY_MS: u64 = 30;
/// A storm is taken to go on for this long after a sample was last refused.
const STORM_MS: u64 = 1000;

#[derive(Default)]
pub(crate) struct Rules {
    pub(crate) threshold: Ticks,
    pub(super) millisecond: Ticks,
    /// The CPU time between a running thread's samples.
    pub(crate) sample_gap: Ticks,
    /// The last time for which the whole process stood still.
    pub(super) pause: Range<Ticks>,
    requests: Bucket,
    busy_stacks: Bucket,
    drafts: Bucket,
    /// When a sample was last refused.
    refused: Option<Ticks>,
}

impl Rules {
    pub(super) fn millis(&self, count: u64) -> Ticks {
        self.millisecond * count
    }

    /// The longest sleep while any thread is at work. No poll can begin after one round and be long before the next.
    pub(crate) fn period(&self) -> Ticks {
        let relaxed = (self.threshold / 2).max(self.millis(CHEAP_PERIOD_MS));
        (self.threshold * PERIOD_PERCENT / 100).min(relaxed).min(self.millis(LONGEST_PERIOD_MS))
    }

    /// The age from which a poll is looked at.
    pub(super) fn first_look(&self) -> Ticks {
        self.threshold / 2
    }

    pub(super) fn is_young(&self, age: Ticks) -> bool {
        age < self.threshold / YOUNG_A_THRESHOLD
    }

    /// The time until the next look at a poll of this age.
    pub(super) fn between_looks(&self, age: Ticks) -> Ticks {
        let closest = (self.threshold / REQUESTS_A_THRESHOLD).min(self.millis(LONGEST_FIRST_GAP_MS));
        if age > self.millis(HANG_MS) {
            return self.millis(HANG_GAP_MS);
        }
        (age.times(GAP_SHARE)).min(self.threshold).max(closest).max(self.longest_short_sleep())
    }

    /// Looks can land in sleeps that are longer than this.
    pub(super) fn longest_short_sleep(&self) -> Ticks {
        self.millisecond / MOST_REQUESTS_A_MS
    }

    pub(super) fn stuck_after(&self) -> Ticks {
        self.threshold.max(self.millis(STUCK_MS))
    }

    pub(super) fn busy_after(&self) -> Ticks {
        (self.threshold * BUSY_THRESHOLDS).max(self.millis(BUSY_MS))
    }

    /// Whether there have lately been more long polls than samples.
    pub(super) fn is_storm(&self, now: Ticks) -> bool {
        self.refused.is_some_and(|refused| now - refused < self.millis(STORM_MS))
    }

    /// Whether a sample may be taken. Half the burst is kept for polls that have had none.
    pub(super) fn spend_look(&mut self, now: Ticks, is_first: bool) -> bool {
        let burst = if is_first { REQUESTS_AT_ONCE } else { REQUESTS_AT_ONCE / 2 };
        let is_allowed = self.requests.take(now, self.millis(1000) / REQUESTS_A_SECOND, burst);
        self.refused = if is_allowed { self.refused } else { Some(now) };
        is_allowed
    }

    pub(super) fn spend_draft(&mut self, now: Ticks) -> bool {
        self.drafts.take(now, self.millis(1000) / DRAFTS_A_SECOND, DRAFTS_AT_ONCE)
    }

    /// Whether a stack may be taken of a short poll on a busy worker.
    pub(super) fn spend_busy_stack(&mut self, now: Ticks) -> bool {
        self.busy_stacks.take(now, self.millis(1000) / BUSY_STACKS_A_SECOND, BUSY_STACKS_AT_ONCE)
    }
}
