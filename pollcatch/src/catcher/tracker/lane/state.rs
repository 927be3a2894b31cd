//! What a lane remembers, and how it makes a long poll of a run.

use crate::catcher::tracker::account::{Entry, Reading};
use crate::catcher::tracker::busy::{Busy, Restless};
use crate::catcher::tracker::doubts::{Doubts, Outline};
use crate::catcher::tracker::messages::{Actions, Caught, Progress, Worker};
use crate::catcher::tracker::rules::Rules;
use crate::catcher::tracker::run::Run;
use crate::clock::Ticks;
use crate::os::Thread;
use crate::slot::{Facts, Task};
use pollcatch_report::Source;
use std::ops::Range;

/// What is being followed: a hooked poll or a stall.
#[derive(Debug, Default)]
pub(super) struct Track {
    pub(super) run: Run,
    pub(super) next_look: Ticks,
    /// Whether a look was due, and could not be afforded.
    pub(super) was_passed_over: bool,
    /// Of its runs before this one.
    pub(super) outline: Outline,
}

#[derive(Debug, Default)]
pub(super) struct Hooked {
    pub(super) track: Track,
    pub(super) start: Ticks,
    pub(super) facts: Facts,
    /// When `facts` were read, if the thread was inside `allow_blocking` then.
    pub(super) allowing_at: Option<Ticks>,
    /// The worker's progress when the poll was first seen, and the last time that it was still so.
    pub(super) progress: Option<Progress>,
    pub(super) worker_until: Ticks,
    pub(super) is_handed_off: bool,
}

#[derive(Debug, Default)]
pub(super) struct Stall {
    pub(super) track: Track,
    pub(super) progress: Progress,
    /// It began after `earliest`, and was going on from `first_seen` to `last_seen`.
    pub(super) earliest: Ticks,
    pub(super) first_seen: Ticks,
    pub(super) last_seen: Ticks,
    pub(super) follows_park: bool,
    /// Whether the thread has given its worker away, in `block_in_place`.
    pub(super) is_handed_off: bool,
    /// When its runtime was last probed, to learn whether that has shut down.
    pub(super) probed: Option<Ticks>,
}

/// What a step gives every lane.
pub(in super::super) struct Context<'a> {
    pub(in super::super) now: Ticks,
    pub(in super::super) rules: &'a mut Rules,
    pub(in super::super) busy: &'a mut Busy,
    pub(in super::super) actions: &'a mut Actions,
}

impl Context<'_> {
    pub(super) fn wake_by(&mut self, time: Ticks) {
        self.actions.wake = Some(self.actions.wake.map_or(time, |wake| wake.min(time)));
    }
}

#[derive(Debug, Default)]
pub(in super::super) struct Lane {
    pub(super) thread: Thread,
    pub(super) worker: Option<Worker>,
    pub(super) runtime: (u32, u32),
    pub(super) polls: u64,
    /// When it was last viewed, and when it last did anything.
    pub(super) viewed: Ticks,
    pub(super) active: Ticks,
    /// The last two readings of its CPU clock, the newest first.
    pub(super) readings: [Reading; 2],
    /// When its timer last sampled it.
    pub(super) sampled: Ticks,
    pub(super) sleeps: Option<u64>,
    pub(super) hooked: Option<Hooked>,
    /// The polls that another has taken the place of, and when. Views, samples and ends are read at different moments,
    /// so more can come of such a poll until the next round is over.
    pub(super) set_aside: Vec<(Ticks, Hooked)>,
    /// The last poll that was timed, which the slot shows for a moment longer.
    pub(super) timed: Range<Ticks>,
    pub(super) stall: Option<Stall>,
    pub(super) doubts: Doubts,
    pub(super) restless: Restless,
}

impl Lane {
    pub(super) fn baseline(&self, before: Ticks) -> Reading {
        self.readings.into_iter().find(|reading| reading.at <= before).unwrap_or(self.readings[1])
    }

    pub(super) fn caught(&self, run: &Run, start: Ticks, end: Ticks) -> Caught {
        Caught {
            source: Source::Watched,
            thread: self.thread,
            runtime: self.runtime,
            start,
            end,
            least: Some(run.seen_for().min(end - start)),
            finished: true,
            was_stuck: run.next_report.is_some(),
            facts: Facts { task: Task { id: run.task, spawned_at: None }, ..Facts::default() },
            division: run.account.division(end - start),
            entries: run.account.weighed(end - start),
            spans: run.spans.clone(),
            ..Caught::default()
        }
    }

    pub(super) fn report(&mut self, caught: Caught, context: &mut Context<'_>) {
        self.restless.accounted += caught.end - caught.start.max(self.restless.since);
        context.actions.caught.push(caught);
    }

    /// Counts the time of short polls, in case the worker turns out to be busy.
    pub(super) fn count_as_short(&mut self, entries: &[Entry], each_sample: Ticks) {
        for entry in entries.iter().filter(|entry| !entry.trace.steps.is_empty()) {
            let weight = if entry.wait.is_some() { entry.weight } else { each_sample * entry.count.into() };
            self.restless.add(Entry { weight, ..entry.clone() });
        }
    }
}
