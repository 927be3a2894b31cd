//! Keeps a stall that was many short polls from being blamed as one long one.
//!
//! A few samples in one task prove little, so such a run waits here until the stalls around it have been seen.

use super::messages::Caught;
use super::rules::Rules;
use crate::clock::Ticks;

/// A task that only yields is polled this often between two of a multi-thread worker's publications.
const POLLS_A_STALL: u64 = 31;
/// This many samples in a row do not fall in one task by chance.
const CONVINCING_SAMPLES: u32 = 12;

/// A stall that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outline {
    pub(super) length: Ticks,
    /// Whether the worker neither parked just before it nor just after.
    pub(super) is_between_stalls: bool,
    pub(super) runs: u32,
    pub(super) most_samples: u32,
    /// Whether a long system call explains its length, so that it says nothing of short polls.
    pub(super) has_long_call: bool,
    /// The task of its last run.
    pub(super) task: u64,
}

#[derive(Debug, Default)]
pub(super) struct Doubts {
    /// Each with its task and its count of samples.
    held: Vec<(Caught, u64, u32)>,
    /// The length of a recent stall in which the task changed at nearly every sample, and until when that counts.
    chatter: (Ticks, Ticks),
    /// The task that ended the last stall, if that was long.
    previous: Option<u64>,
    /// A task that has filled two stalls in a row, and so is polled again and again. Then the length of such a stall.
    repeating: Option<(u64, Ticks)>,
}

impl Doubts {
    pub(super) fn hold(&mut self, caught: Caught, task: u64, samples: u32) {
        self.held.push((caught, task, samples));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn note(&mut self, now: Ticks, stall: Outline, is_multi_thread: bool, rules: &Rules) {
        let is_long = stall.length >= rules.threshold() / 2 && stall.runs > 0 && !stall.has_long_call;
        if is_long && stall.runs > 1 && stall.most_samples <= 2 {
            let recent = if now < self.chatter.1 { self.chatter.0 } else { Ticks::ZERO };
            self.chatter = (stall.length.max(recent * 7 / 8), now + rules.millisecond * 250);
        }
        let is_repeat = is_multi_thread && is_long && stall.is_between_stalls && self.previous == Some(stall.task);
        if is_repeat && stall.length < rules.threshold() * POLLS_A_STALL {
            self.repeating = Some((stall.task, stall.length));
        }
        self.previous = is_long.then_some(stall.task);
    }

    /// The worker has parked, so what comes next has no bearing on what came before.
    pub(super) fn rest(&mut self) {
        (self.previous, self.repeating) = (None, None);
    }

    /// Gives up the runs that can be judged, each with whether it was a long poll. `ongoing` is the task that the worker
    /// is in now, and since when.
    pub(super) fn resolve(
        &mut self,
        now: Ticks,
        is_final: bool,
        ongoing: Option<(u64, Ticks)>,
        rules: &Rules,
    ) -> Vec<(Caught, bool)> {
        let mut judged = Vec::new();
        for (caught, task, samples) in std::mem::take(&mut self.held) {
            let length = caught.own_time();
            let is_chatter = now < self.chatter.1 && length < self.chatter.0 * 3 / 2 && samples < CONVINCING_SAMPLES;
            let is_repeat = self.repeating.is_some_and(|(repeated, usual)| repeated == task && length < usual * 3);
            let may_repeat = ongoing.is_some_and(|(next, since)| {
                next == task && since <= caught.end + rules.period() && now - since < rules.threshold() * POLLS_A_STALL
            });
            if is_chatter || is_repeat || is_final || (now - caught.end >= rules.millisecond * 60 && !may_repeat) {
                judged.push((caught, !is_chatter && !is_repeat));
            } else {
                self.held.push((caught, task, samples));
            }
        }
        judged
    }
}
