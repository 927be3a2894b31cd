//! When to look at an open poll, and what it was doing.
//!
//! It is pure: it reads no clock and no file, and sends no signal. The watchdog observes, and carries out its actions.
//! It never decides where a poll starts or ends, which only the polling thread knows.

mod account;
mod busy;
mod messages;
mod open_poll;
mod rules;
mod short_sleeps;
#[cfg(test)]
mod tests;

pub(crate) use account::{CpuReading, Division, SampleEntry};
pub(crate) use messages::{Actions, Caught, Observation, Sample, SampleRequest, ThreadSeen, Timed, View};
pub(crate) use short_sleeps::Scheduled;

use crate::clock::Ticks;
use busy::{Busy, BusyStretch};
use open_poll::OpenPoll;
use rules::Rules;

/// The first in line for looks moves on by this many slots in each round. It is prime, so in a storm all get a turn.
const TURN_STEP: usize = 37;

/// What is remembered of the thread in one slot.
#[derive(Debug, Default)]
struct Followed {
    view: View,
    /// Whether it has polled since the view before.
    is_active: bool,
    /// The polls that have been seen, and are not known to be over. A round can bring samples of several.
    polls: Vec<OpenPoll>,
    /// The start of the last long poll that ended. Its slot shows it for a moment longer.
    last_timed: Ticks,
    stretch: BusyStretch,
}

impl Followed {
    /// `None` if it is over.
    fn poll(&mut self, start: CpuReading, rules: &Rules) -> Option<&mut OpenPoll> {
        if start.at > self.last_timed && !self.polls.iter().any(|poll| poll.start == start.at) {
            self.polls.push(OpenPoll::new(start, rules));
        }
        self.polls.iter_mut().find(|poll| poll.start == start.at)
    }
}

#[derive(Default)]
pub(super) struct Tracker {
    pub(super) rules: Rules,
    /// By slot.
    threads: Vec<Followed>,
    busy: Busy,
    turn: usize,
}

impl Tracker {
    /// `sample_gap` is the CPU time between a running thread's samples.
    pub(super) fn set_times(&mut self, threshold: Ticks, millisecond: Ticks, sample_gap: Ticks) {
        (self.rules.threshold, self.rules.millisecond, self.rules.sample_gap) = (threshold, millisecond, sample_gap);
    }

    /// Whether a sample of a poll that has turned out short is worth unwinding. It is if the worker is busy.
    pub(super) fn wants_short(&mut self, view: &View) -> bool {
        view.restless.end - view.restless.start >= self.rules.period() && self.rules.spend_busy_stack(view.at)
    }

    pub(super) fn step(&mut self, now: Ticks, observation: Observation) -> Actions {
        let Observation { views, timed, samples, pause, is_settling, is_last } = observation;
        let mut actions = Actions::default();
        if let Some(pause) = pause {
            self.rules.pause = pause;
        }
        let slots = timed.iter().map(|timed| timed.slot).chain(samples.iter().map(|sample| sample.slot));
        let slots = slots.map(|slot| slot + 1).chain([views.len(), self.threads.len()]);
        self.threads.resize_with(slots.max().unwrap_or(0), Followed::default);

        for sample in samples {
            if let Some(poll) = self.threads[sample.slot].poll(sample.poll, &self.rules) {
                poll.see(sample, &self.rules);
            }
        }
        for timed in timed {
            let thread = &mut self.threads[timed.slot];
            let seen = thread.polls.extract_if(.., |poll| poll.start == timed.start.at).next();
            actions.caught.push(seen.unwrap_or_else(|| OpenPoll::new(timed.start, &self.rules)).end(
                timed,
                now,
                &self.rules,
            ));
            thread.last_timed = timed.start.at;
            thread.stretch.long_polls.push(timed.start.at..timed.end.at);
        }
        let count = views.len();
        for (slot, view) in views.into_iter().enumerate() {
            self.take_view(slot, view, is_settling, &mut actions);
        }
        self.turn = (self.turn + TURN_STEP) % count.max(1);
        for slot in (self.turn..count).chain(0..self.turn) {
            self.plan(slot, now, is_last, &mut actions);
        }
        match self.busy.due() {
            Some(due) if now >= due || is_settling => actions.caught.extend(self.busy.take(now)),
            due => {
                if let Some(due) = due {
                    actions.wake_by(due);
                }
            }
        }
        actions
    }

    /// The open polls that are long and have a stack, as far as they have got. Each comes again when its length doubles.
    pub(super) fn drafts(&mut self, now: Ticks) -> Vec<Caught> {
        let mut drafts = Vec::new();
        for thread in &mut self.threads {
            let open = thread.view.poll.map(|start| start.at);
            for poll in thread.polls.iter_mut().filter(|poll| Some(poll.start) == open && poll.next_report.is_none()) {
                let (seen_at, age) = (thread.view.at, thread.view.at - poll.start);
                let is_due =
                    age >= self.rules.threshold && now >= poll.next_draft && !poll.account.entries.0.is_empty();
                if is_due && self.rules.spend_draft(now) {
                    poll.next_draft = now + age;
                    drafts.push(poll.caught(thread.view.thread, seen_at));
                }
            }
        }
        drafts
    }

    /// Gives up the polls that the view shows to be over. They were not timed as long, so they were short.
    fn take_view(&mut self, slot: usize, view: View, is_settling: bool, actions: &mut Actions) {
        let (thread, open) = (&mut self.threads[slot], view.poll.map(|start| start.at));
        for poll in thread.polls.extract_if(.., |poll| Some(poll.start) != open && poll.start < view.at) {
            match poll.next_report {
                // It was stuck, and its end found the queue full or never came.
                Some(_) => {
                    actions.caught.push(Caught { finished: true, ..poll.caught(thread.view.thread, thread.view.at) })
                }
                None => thread.stretch.add_short(poll.account.entries, &self.rules),
            }
        }
        thread.is_active = view.polls != thread.view.polls || open.is_some();
        self.busy.follow(&mut thread.stretch, &view, is_settling || !thread.is_active, &self.rules);
        thread.view = view;
    }

    /// Asks for a sample if one is due, reports a poll that is stuck, and says when more will be due.
    fn plan(&mut self, slot: usize, now: Ticks, is_last: bool, actions: &mut Actions) {
        let (thread, rules) = (&mut self.threads[slot], &mut self.rules);
        let View { thread: owner, poll, ref restless, .. } = thread.view;
        let is_busy = restless.end - restless.start >= rules.busy_after();
        let Some(poll) = poll.and_then(|start| thread.poll(start, rules)) else {
            return thread.is_active.then(|| now + rules.period()).into_iter().for_each(|wake| actions.wake_by(wake));
        };
        let age = now - poll.start;
        // After a second, and then each time that its length doubles.
        if now >= poll.next_report.unwrap_or(poll.start + rules.stuck_after()) || (is_last && age >= rules.threshold) {
            poll.next_report = Some(now + age);
            actions.caught.push(poll.caught(owner, now));
        }
        let request = SampleRequest { slot, unmoved_at: poll.account.blocked_at() };
        if now >= poll.next_look {
            let is_allowed = rules.spend_look(now, poll.requests == 0);
            actions.requests.extend(is_allowed.then_some(request));
            (poll.was_passed_over, poll.next_look) =
                (poll.was_passed_over || !is_allowed, now + rules.between_looks(age));
        } else if is_busy && poll.requests == 0 && !rules.is_young(age) && rules.spend_busy_stack(now) {
            // No timer samples short polls that block.
            actions.requests.push(request);
        }
        let regular = now + rules.period();
        actions.wake_by(if rules.is_young(age) { regular - age } else { poll.next_look.min(regular) });
    }
}
