//! Every rule about when to look at a thread, what is one long poll, what is stuck and what is excused.
//!
//! It is pure: it reads no clock and no file, and sends no signal. The watchdog observes, and carries out its actions.

mod account;
mod busy;
mod doubts;
mod lane;
mod messages;
mod naps;
mod rules;
mod run;
#[cfg(test)]
mod tests;

pub(super) use account::{Division, Entry};
pub(super) use messages::{Actions, Caught, Look, Observation, Progress, Seen, Sighting, Timed, View, Worker};
pub(super) use naps::Scheduled;

use crate::clock::Ticks;
use busy::Busy;
use lane::{Context, Lane};
use rules::Rules;

pub(super) struct Tracker {
    rules: Rules,
    /// By slot.
    lanes: Vec<Lane>,
    busy: Busy,
    /// The slot that is first in line for looks, so that in a storm all get their turn.
    turn: usize,
}

impl Tracker {
    pub(super) fn new() -> Tracker {
        Tracker { rules: Rules::new(), lanes: Vec::new(), busy: Busy::default(), turn: 0 }
    }

    /// `sample_gap` is the CPU time between a running thread's samples.
    pub(super) fn set_times(&mut self, threshold: Ticks, millisecond: Ticks, sample_gap: Ticks) {
        (self.rules.conditions.threshold, self.rules.millisecond, self.rules.conditions.sample_gap) =
            (threshold, millisecond, sample_gap);
        self.rules.conditions.longest_nap = millisecond / 4;
    }

    pub(super) fn threshold(&self) -> Ticks {
        self.rules.threshold()
    }

    pub(super) fn sample_gap(&self) -> Ticks {
        self.rules.conditions.sample_gap
    }

    /// The longest sleep that misses nothing, for a thread that cannot wake the watchdog.
    pub(super) fn period(&self) -> Ticks {
        self.rules.period()
    }

    /// Whether the samples in a slot's mailbox are worth unwinding.
    pub(super) fn wants_samples(&self, slot: usize, view: &View) -> bool {
        let is_at_work = view.poll_start != Ticks::ZERO || view.worker.is_some_and(|worker| worker.progress.is_awake());
        is_at_work || self.lanes.get(slot).is_some_and(Lane::wants_samples)
    }

    pub(super) fn step(&mut self, now: Ticks, mut observation: Observation) -> Actions {
        let (mut actions, views) = (Actions::default(), std::mem::take(&mut observation.views));
        self.rules.earn(now);
        observation.pause.take().into_iter().for_each(|pause| self.rules.conditions.pause = pause);
        let slots = observation.timed.iter().map(|timed| timed.slot + 1).chain([views.len(), self.lanes.len()]);
        self.lanes.resize_with(slots.max().unwrap_or(0), Lane::default);
        let context = &mut Context { now, rules: &mut self.rules, busy: &mut self.busy, actions: &mut actions };
        self.lanes.iter_mut().zip(&views).for_each(|(lane, view)| lane.prepare(view, context));

        // Each slot's sightings and timed polls, in order of time, with the view where the worker published.
        let (mut sightings, mut timed) =
            (std::mem::take(&mut observation.sightings), std::mem::take(&mut observation.timed));
        sightings.sort_by_key(|sighting| (sighting.slot, sighting.at));
        timed.sort_by_key(|timed| (timed.slot, timed.end));
        let (mut sightings, mut timed) = (sightings.into_iter().peekable(), timed.into_iter().peekable());
        for (slot, lane) in self.lanes.iter_mut().enumerate() {
            let mut later = Vec::new();
            while let Some(sighting) = sightings.next_if(|sighting| sighting.slot == slot) {
                while let Some(timed) = timed.next_if(|timed| timed.slot == slot && timed.end < sighting.at) {
                    lane.time(timed, context);
                }
                let is_later =
                    |view: &View| !later.is_empty() || !lane.is_before_publication(view, &sighting, context.rules);
                if sighting.poll_start == Ticks::ZERO && views.get(slot).is_some_and(is_later) {
                    later.push(sighting);
                } else {
                    lane.sight(sighting, context);
                }
            }
            while let Some(timed) = timed.next_if(|timed| timed.slot == slot) {
                lane.time(timed, context);
            }
            views.get(slot).into_iter().for_each(|view| lane.view(view, context));
            later.into_iter().for_each(|sighting| lane.sight(sighting, context));
        }

        self.turn = (self.turn + 37) % views.len().max(1);
        for slot in (self.turn..views.len()).chain(0..self.turn.min(views.len())) {
            self.lanes[slot].plan(slot, &views[slot], &observation, context);
        }
        match self.busy.due() {
            Some(due) if now >= due || observation.is_settling => actions.caught.extend(self.busy.take(now)),
            due => actions.wake = actions.wake.into_iter().chain(due).min(),
        }
        actions
    }
}
