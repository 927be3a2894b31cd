//! One thread: what each round shows of it, and when to look again.

mod hooked;
mod stall;
mod state;

pub(super) use state::{Context, Lane};

use super::account::Reading;
use super::messages::{Caught, Look, Observation, Progress, Seen, Sighting, View, Worker};
use super::run::Run;
use crate::clock::Ticks;
use crate::slot::Kind;
use state::{Hooked, Track};

impl Lane {
    /// Whether its samples can matter. Most are of short polls on a worker that has since parked.
    pub(super) fn wants_samples(&self) -> bool {
        self.hooked.is_some() || self.stall.is_some()
    }

    pub(super) fn sight(&mut self, sighting: Sighting, context: &mut Context<'_>) {
        let at = sighting.at;
        if matches!(sighting.seen, Seen::Sampled { .. }) {
            self.sampled = at;
        }
        if sighting.poll_start != Ticks::ZERO {
            if sighting.poll_start <= self.timed.start {
                return;
            }
            self.separate(sighting.poll_start, at, context);
            self.hook(sighting.poll_start, context);
            let Some(mut hooked) = self.hooked.take() else { return };
            if let Some(facts) = sighting.facts {
                (hooked.facts, hooked.allowing_at) = (facts, sighting.allowed.then_some(at));
            }
            // A root future that runs a `LocalSet` polls many tasks in one poll of its own.
            if hooked.facts.kind == Kind::Root && hooked.track.run.is_other_task(&sighting) {
                let (run, between) = (&hooked.track.run, hooked.track.run.last.midway_to(at));
                let caught = self.caught(run, run.start, between);
                self.split(&mut hooked.track, Some(caught), between, context);
            }
            hooked.track.run.add(sighting, &context.rules.conditions);
            self.hooked = Some(hooked);
        } else if let Some(stall) = self.stall.as_ref().filter(|stall| at >= stall.earliest) {
            // A stall's start is a guess, and a late round brings samples from before it.
            let run = &stall.track.run;
            let between = if at <= run.start { at } else { run.last.midway_to(at) };
            let is_ended = run.is_ended_by(&sighting, &context.rules.conditions);
            if stall.is_handed_off && (is_ended || run.has_returned(&sighting)) {
                return self.end_stall(None, between, context);
            }
            if is_ended {
                self.separate(between, between, context);
            }
            let Some(stall) = &mut self.stall else { return };
            stall.track.run.add(sighting, &context.rules.conditions);
        }
    }

    /// Called before the round's sightings. A worker that was parked has begun a stall, which those belong to.
    pub(super) fn prepare(&mut self, view: &View, context: &mut Context<'_>) {
        if view.thread.id != self.thread.id {
            self.end_stall(None, context.now, context);
            self.rest(context);
            *self = Lane {
                thread: view.thread,
                viewed: self.viewed.max(context.now - context.rules.period()),
                ..Lane::default()
            };
        }
        let is_paused = context.rules.conditions.pause.end > self.viewed;
        if is_paused && view.polls == self.polls && view.poll_start == Ticks::ZERO && self.hooked.is_none() {
            self.set_pause_apart(context);
        }
        let has_moved = |worker: &Worker| self.worker.is_none_or(|old| old.progress != worker.progress);
        if let Some(worker) = view.worker.filter(|worker| self.stall.is_none() && has_moved(worker)) {
            match self.worker.filter(|old| is_paused && old.runtime == worker.runtime) {
                // It may have been at work when the process stopped, and its time at work will say.
                Some(old) => _ = self.begin_stall(old.progress, true, context),
                None if worker.progress.is_awake() => {
                    self.rest(context);
                    self.begin_stall(worker.progress, true, context);
                }
                None => {}
            }
        }
    }

    /// Takes in the view, once the sightings before it have been.
    pub(super) fn view(&mut self, view: &View, context: &mut Context<'_>) {
        let now = context.now;
        let earlier_cpu = self.readings[1].cpu;
        if let Some(cpu) = view.cpu {
            self.readings = [Reading { at: now, cpu }, self.readings[0]];
        }
        let same_seat = |old: &Worker, new: &Worker| (old.runtime, old.index) == (new.runtime, new.index);
        let kept = self.worker.zip(view.worker).filter(|(old, new)| same_seat(old, new));
        let has_published = kept.is_some_and(|(old, new)| old.progress != new.progress);
        if let Some((_, worker)) = kept.filter(|_| has_published && view.cpu == Some(earlier_cpu)) {
            context.actions.unseat.push((worker.runtime, self.thread.id));
        }
        if view.polls != self.polls || view.poll_start != Ticks::ZERO || has_published {
            self.active = now;
        }
        self.follow_hooks(view, context);

        let progress = view.worker.map(|worker| worker.progress);
        let is_new_worker = self.worker.is_none() && view.worker.is_some();
        match &mut self.stall {
            Some(stall) if stall.is_handed_off && view.worker.is_none() => stall.last_seen = now,
            Some(stall)
                if (kept.is_some() || is_new_worker && !stall.is_handed_off) && Some(stall.progress) == progress =>
            {
                stall.last_seen = now
            }
            Some(stall) => {
                let has_parked = kept.is_none_or(|(_, new)| new.progress.parks != stall.progress.parks);
                self.end_stall(kept.map(|(_, new)| new.progress), now, context);
                if has_parked {
                    self.rest(context);
                }
                progress
                    .filter(|progress| progress.is_awake())
                    .inspect(|&progress| _ = self.begin_stall(progress, has_parked, context));
            }
            None => {}
        }
        if view.is_displaced && view.worker.is_none() && self.hooked.is_none() {
            self.begin_stall(Progress::default(), true, context).is_handed_off = true;
        }
        self.runtime = view.worker.map_or(self.runtime, |worker| (worker.runtime, worker.count));
        self.worker = view.worker;
    }

    /// Asks for the looks that are due, reports what is stuck, and says when more will be due.
    pub(super) fn plan(&mut self, slot: usize, view: &View, observation: &Observation, context: &mut Context<'_>) {
        let (now, threshold) = (context.now, context.rules.threshold());
        let is_polling = view.polls != std::mem::replace(&mut self.polls, view.polls);
        let mut is_quiet = false;
        self.drop_untimed(observation.is_last, context);
        if let Some(mut hooked) = self.hooked.take() {
            let caught = |lane: &Lane, hooked: &Hooked| match hooked.track.outline.runs {
                0 => lane.caught_by_hooks(hooked, now),
                _ => lane.caught(&hooked.track.run, hooked.track.run.start, now),
            };
            if is_stuck(&mut hooked.track.run, observation, context) {
                context.actions.caught.push(Caught { finished: false, ..caught(self, &hooked) });
            }
            let age = now - hooked.start;
            look(slot, &mut hooked.track, context.rules.between_looks(age), context);
            self.hooked = Some(hooked);
        } else if let Some(mut stall) = self.stall.take() {
            let age = now - stall.track.run.start;
            if stall.last_seen == stall.first_seen && !stall.is_handed_off || is_polling {
                // Hooks will time its polls. Without them, a poll is caught only if two rounds find it going on.
                let wait = if stall.follows_park { threshold / 4 } else { threshold / 2 };
                context
                    .wake_by(now + if is_polling { context.rules.period() } else { wait.min(context.rules.period()) });
            } else {
                if !stall.track.run.is_empty() && is_stuck(&mut stall.track.run, observation, context) {
                    let caught = self.caught_in_stall(&stall, stall.track.run.start, now);
                    context.actions.caught.push(Caught { finished: false, ..caught });
                }
                // A thread that has left `block_on` looks stalled for ever.
                let is_worker = self.worker.is_some_and(|worker| worker.is_multi_thread);
                is_quiet = !is_worker && stall.track.run.longest_call > context.rules.stuck_after();
                let interval =
                    if is_quiet { context.rules.millisecond * 500 } else { context.rules.between_looks(age) };
                look(slot, &mut stall.track, interval, context);
                let (since, millis) = stall.probed.map_or((stall.first_seen, 50), |probed| (probed, 1000));
                if !is_worker && now - since > context.rules.millisecond * millis {
                    stall.probed = Some(now);
                    context.actions.probe.extend(self.worker.map(|worker| worker.runtime));
                }
            }
            self.stall = Some(stall);
        }
        self.resolve(observation.is_settling, context);
        if self.stall.is_some() {
            context.busy.harvest(
                now,
                self.runtime,
                self.thread,
                &mut self.restless,
                observation.is_settling,
                context.rules,
            );
        }
        let is_active =
            now - self.active < context.rules.period() * 2 || !self.doubts.is_empty() || !self.set_aside.is_empty();
        if is_active || (self.stall.is_some() && !is_quiet) {
            context.wake_by(now + context.rules.period());
        }
        self.viewed = now;
    }
}

/// Whether the run is due to be reported as stuck: after a second, and then each time that its length doubles.
fn is_stuck(run: &mut Run, observation: &Observation, context: &mut Context<'_>) -> bool {
    let (age, due) = (context.now - run.start, run.next_report.unwrap_or(run.start + context.rules.stuck_after()));
    let is_due = context.now >= due || (observation.is_last && age >= context.rules.threshold() && !run.is_empty());
    if is_due {
        run.next_report = Some(context.now + age);
    }
    is_due
}

fn look(slot: usize, track: &mut Track, interval: Ticks, context: &mut Context<'_>) {
    if context.now >= track.next_look {
        if context.rules.spend(track.run.looks == 0) {
            context.actions.looks.push(Look { slot, unmoved_at: track.run.account.blocked_at() });
        } else {
            track.was_passed_over = true;
        }
        track.next_look = context.now + interval;
    }
    context.wake_by(track.next_look);
}
