//! Keeps a stall that was many short polls from being blamed as one long one.
//!
//! A few samples in one task prove little, so such a run waits here until the stalls around it have been seen.

use super::messages::Caught;
use super::rules::Rules;
use super::run::Run;
use crate::clock::Ticks;
use std::collections::VecDeque;

/// A task that only yields is polled this often between two of a multi-thread worker's publications.
const POLLS_A_STALL: u64 = 31;
/// This many samples in a row do not fall in one task by chance.
const CONVINCING_SAMPLES: u32 = 12;
const RECENT_RUNS: usize = 16;

/// A stall, as far as its runs have ended.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outline {
    pub(super) length: Ticks,
    /// Whether the worker neither parked just before it nor just after.
    pub(super) is_between_stalls: bool,
    pub(super) runs: u32,
    pub(super) most_samples: u32,
    /// How many of its runs computed, and their samples.
    pub(super) sampled: (u32, u32),
    /// Whether a long system call explains its length, so that it says nothing of short polls.
    pub(super) has_long_call: bool,
    /// The task of its last run.
    pub(super) task: u64,
}

/// A run that waits to be judged.
#[derive(Debug)]
struct Held {
    caught: Caught,
    task: u64,
    samples: u32,
    /// Whether its samples could well be of many polls.
    is_weak: bool,
}

#[derive(Debug, Default)]
pub(super) struct Doubts {
    held: Vec<Held>,
    /// The length of a recent stall in which the task changed at nearly every sample, and until when that counts.
    chatter: (Ticks, Ticks),
    /// The task that ended the last stall, if that was long.
    previous: Option<u64>,
    /// A task that has filled two stalls in a row, and so is polled again and again. Then the length of such a stall.
    repeating: Option<(u64, Ticks)>,
    /// The tasks of the last runs since the worker parked.
    recent: VecDeque<u64>,
}

impl Doubts {
    pub(super) fn hold(&mut self, caught: Caught, run: &Run, rules: &Rules) {
        let (whole, task, samples) = (caught.end - caught.start, run.task, run.samples);
        // Without a CPU of its own, a worker's stalls are long whatever they hold.
        let is_starved = whole > caught.own_time() * 3 / 2;
        // A late watchdog takes no look, and loses samples that may have been in any task.
        let cpu = caught.division.map_or(whole, |division| division.cpu);
        let is_sparse = run.looks == 0 || cpu > rules.conditions.sample_gap * (u64::from(samples) + 2);
        self.held.push(Held { caught, task, samples, is_weak: is_starved || is_sparse || samples == 2 });
    }

    /// Notes the task of a run that computed.
    pub(super) fn note_run(&mut self, task: u64) {
        self.recent.truncate(RECENT_RUNS - 1);
        self.recent.push_front(task);
    }

    /// Whether the task is polled so often that this many samples in a row could fall in it by chance.
    fn is_chance(&self, task: u64, samples: u32) -> bool {
        let others = self.recent.iter().filter(|&&recent| recent == task).count().saturating_sub(1);
        let share = others as f64 / (self.recent.len().max(2) - 1) as f64;
        samples < CONVINCING_SAMPLES && share.powi(samples.max(2) as i32 - 1) > 1e-4
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn note(&mut self, now: Ticks, stall: Outline, is_multi_thread: bool, rules: &Rules) {
        let is_long = stall.length >= rules.threshold() / 2 && stall.runs > 0 && !stall.has_long_call;
        if is_long && stall.runs > 1 && stall.most_samples <= 2 {
            self.note_chatter(now, stall.length, rules);
        }
        let is_repeat = is_multi_thread && is_long && stall.is_between_stalls && self.previous == Some(stall.task);
        if is_repeat && stall.length < rules.threshold() * POLLS_A_STALL {
            self.repeating = Some((stall.task, stall.length));
        }
        self.previous = is_long.then_some(stall.task);
    }

    /// Notes a stall that goes on. One whose worker publishes nothing yet may never end.
    pub(super) fn note_ongoing(&mut self, now: Ticks, stall: Outline, rules: &Rules) {
        let (runs, samples) = stall.sampled;
        if runs >= 4 && samples <= runs / 2 * 5 {
            self.note_chatter(now, stall.length, rules);
        }
    }

    fn note_chatter(&mut self, now: Ticks, length: Ticks, rules: &Rules) {
        let recent = if now < self.chatter.1 { self.chatter.0 } else { Ticks::ZERO };
        self.chatter =
            (length.max(recent * 7 / 8), now + (rules.millisecond * 250).max(length * 3).min(rules.millisecond * 2000));
    }

    /// The worker has parked, so what comes next has no bearing on what came before.
    pub(super) fn rest(&mut self) {
        (self.previous, self.repeating) = (None, None);
        self.recent.clear();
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
        for held in std::mem::take(&mut self.held) {
            let Held { ref caught, task, samples, is_weak } = held;
            let length = caught.own_time();
            let is_chatter = now < self.chatter.1 && length < self.chatter.0 * 3 / 2 && samples < CONVINCING_SAMPLES;
            let is_repeat = self.repeating.is_some_and(|(repeated, usual)| repeated == task && length < usual * 3);
            let may_repeat = ongoing.is_some_and(|(next, since)| {
                next == task && since <= caught.end + rules.period() && now - since < rules.threshold() * POLLS_A_STALL
            });
            let is_short = is_chatter || is_repeat || (is_weak && self.is_chance(task, samples));
            // Without a CPU of its own, a worker gives evidence slowly.
            let whole = caught.end - caught.start;
            let patience = (rules.millisecond * 60).scaled(whole, length).min(rules.millisecond * 2000);
            if is_short || is_final || (now - caught.end >= patience && !may_repeat) {
                judged.push((held.caught, !is_short));
            } else {
                self.held.push(held);
            }
        }
        judged
    }
}
