//! One thread: the poll that its hooks are in, and the stall that its worker is in.
//!
//! A worker publishes its progress when it parks, unparks, and every 61 ticks. A *stall* is a time in which it is awake
//! and publishes nothing. It may hold one poll or many.

use super::account::{Division, Entry, Reading};
use super::busy::{Busy, Restless};
use super::doubts::{Doubts, Outline};
use super::messages::{Actions, Caught, Look, Observation, Progress, Seen, Sighting, Timed, View, Worker};
use super::rules::Rules;
use super::run::Run;
use crate::clock::Ticks;
use crate::os::Thread;
use crate::slot::{Facts, Kind, Task};
use pollcatch_report::Source;

/// What is being followed: a hooked poll or a stall.
#[derive(Debug, Default)]
struct Track {
    run: Run,
    next_look: Ticks,
    /// Whether a look was due, and could not be afforded.
    was_passed_over: bool,
    /// Of its runs before this one.
    outline: Outline,
}

#[derive(Debug, Default)]
struct Hooked {
    track: Track,
    start: Ticks,
    facts: Facts,
    /// When `facts` were read, if the thread was inside `allow_blocking` then.
    allowing_at: Option<Ticks>,
    /// The worker's progress when the poll was first seen, and the last time that it was still so.
    progress: Option<Progress>,
    worker_until: Ticks,
    is_handed_off: bool,
}

#[derive(Debug, Default)]
struct Stall {
    track: Track,
    progress: Progress,
    /// It began after `earliest`, and was going on from `first_seen` to `last_seen`.
    earliest: Ticks,
    first_seen: Ticks,
    last_seen: Ticks,
    follows_park: bool,
    /// Whether the thread has given its worker away, in `block_in_place`.
    is_handed_off: bool,
    is_probed: bool,
}

/// What a step gives every lane.
pub(super) struct Context<'a> {
    pub(super) now: Ticks,
    pub(super) rules: &'a mut Rules,
    pub(super) busy: &'a mut Busy,
    pub(super) actions: &'a mut Actions,
}

impl Context<'_> {
    fn wake_by(&mut self, time: Ticks) {
        self.actions.wake = Some(self.actions.wake.map_or(time, |wake| wake.min(time)));
    }
}

#[derive(Debug, Default)]
pub(super) struct Lane {
    thread: Thread,
    worker: Option<Worker>,
    runtime: (u32, u32),
    polls: u64,
    /// When it was last viewed, and when it last did anything.
    viewed: Ticks,
    active: Ticks,
    /// The last two readings of its CPU clock, the newest first.
    readings: [Reading; 2],
    /// When its timer last sampled it.
    sampled: Ticks,
    sleeps: Option<u64>,
    hooked: Option<Hooked>,
    /// The polls that another has taken the place of, and when. Views, samples and ends are read at different moments,
    /// so more can come of such a poll until the next round is over.
    set_aside: Vec<(Ticks, Hooked)>,
    /// The start of the last poll that was timed, which the slot shows for a moment longer.
    timed: Ticks,
    stall: Option<Stall>,
    doubts: Doubts,
    restless: Restless,
}

impl Lane {
    /// Whether its samples can matter. Most are of short polls on a worker that has since parked.
    pub(super) fn wants_samples(&self) -> bool {
        self.hooked.is_some() || self.stall.is_some()
    }

    fn baseline(&self, before: Ticks) -> Reading {
        self.readings.into_iter().find(|reading| reading.at <= before).unwrap_or(self.readings[1])
    }

    fn caught(&self, run: &Run, start: Ticks, end: Ticks) -> Caught {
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

    fn caught_by_hooks(&self, hooked: &Hooked, end: Ticks) -> Caught {
        let handed_off = if hooked.is_handed_off { end - hooked.worker_until.max(hooked.start) } else { Ticks::ZERO };
        let (run, mut caught) = (&hooked.track.run, self.caught(&hooked.track.run, hooked.start, end));
        // A chance sample of its few running moments says nothing of where it waited.
        let has_waited = caught.division.is_none_or(|division| division.cpu < (end - hooked.start) / 4);
        let has_wait = caught.entries.iter().any(|entry| entry.wait.is_some() && !entry.trace.steps.is_empty());
        let unsampled =
            hooked.track.was_passed_over && (run.stacks == 0 || run.samples <= 1 && has_waited && !has_wait);
        caught.entries.retain(|_| !unsampled);
        let allowed = hooked.facts.allowed + hooked.allowing_at.map_or(Ticks::ZERO, |at| end - at);
        Caught {
            source: Source::Catcher,
            least: None,
            facts: hooked.facts,
            excused: allowed.max(handed_off).min(end - hooked.start),
            unsampled,
            ..caught
        }
    }

    fn caught_in_stall(&self, stall: &Stall, start: Ticks, end: Ticks) -> Caught {
        let is_worker = self.worker.is_some_and(|worker| worker.is_multi_thread) && !stall.is_handed_off;
        Caught {
            excused: if stall.is_handed_off { end - start } else { Ticks::ZERO },
            is_unproven: !is_worker && stall.track.run.task == 0 || stall.is_handed_off,
            unsampled: stall.track.was_passed_over && stall.track.run.stacks == 0,
            ..self.caught(&stall.track.run, start, end)
        }
    }

    fn report(&mut self, caught: Caught, context: &mut Context<'_>) {
        self.restless.accounted += caught.end - caught.start.max(self.restless.since);
        context.actions.caught.push(caught);
    }

    /// Counts the time of short polls, in case the worker turns out to be busy.
    fn count_as_short(&mut self, entries: &[Entry], each_sample: Ticks) {
        for entry in entries.iter().filter(|entry| !entry.trace.steps.is_empty()) {
            let weight = if entry.wait.is_some() { entry.weight } else { each_sample * entry.count.into() };
            self.restless.add(Entry { weight, ..entry.clone() });
        }
    }

    /// Decides whether a run without hooks was one long poll, or leaves that to [`Doubts`].
    fn judge(&mut self, caught: Caught, run: &Run, context: &mut Context<'_>) {
        let (length, threshold) = (caught.end - caught.start, context.rules.threshold());
        let division = caught.division.unwrap_or_default();
        let is_starved = division.starved > length / 2 && division.cpu + division.blocked < threshold;
        // Without a timer, or in a storm, a held worker is all that is known.
        let has_timer = self.sampled != Ticks::ZERO && context.now - self.sampled < context.rules.millisecond * 1000;
        let held = if has_timer { division.blocked } else { division.cpu.max(division.blocked) };
        let is_unseen = run.stacks == 0 && (held >= threshold || caught.unsampled);
        let is_sure = run.longest_call >= threshold / 4 || is_starved || is_unseen || caught.excused > Ticks::ZERO;
        if caught.was_stuck || (length >= threshold && is_sure) {
            self.report(caught, context);
        } else if caught.own_time() >= threshold && run.stacks >= 2 {
            self.doubts.hold(caught, run.task, run.samples);
        } else {
            self.count_as_short(&run.account.entries.0, context.rules.sample_gap);
        }
    }

    /// Ends the track's run, which `caught` gives as a poll, and begins the next at `next`.
    fn split(&mut self, track: &mut Track, caught: Option<Caught>, next: Ticks, context: &mut Context<'_>) {
        let run = std::mem::replace(&mut track.run, Run::new(next, self.baseline(next)));
        let outline = &mut track.outline;
        outline.has_long_call |= run.longest_call >= context.rules.threshold() / 4;
        (outline.runs, outline.most_samples, outline.task) =
            (outline.runs + 1, outline.most_samples.max(run.samples), run.task);
        if run.samples > 0 && run.longest_call == Ticks::ZERO {
            self.doubts.note_run(run.task);
            outline.sampled = (outline.sampled.0.saturating_add(1), outline.sampled.1.saturating_add(run.samples));
        }
        caught.into_iter().for_each(|caught| self.judge(caught, &run, context));
    }

    /// Takes this time out of the stall, because another poll is known to be there.
    fn separate(&mut self, from: Ticks, to: Ticks, context: &mut Context<'_>) {
        let Some(mut stall) = self.stall.take_if(|stall| to > stall.track.run.start) else { return };
        let run = &stall.track.run;
        let caught = (!run.is_empty()).then(|| self.caught_in_stall(&stall, run.start, from.max(run.start)));
        self.split(&mut stall.track, caught, to, context);
        let outline = Outline { length: to - stall.first_seen, ..stall.track.outline };
        self.doubts.note_ongoing(context.now, outline, context.rules);
        self.stall = Some(stall);
    }

    /// Makes the poll with this start the one that is followed.
    fn hook(&mut self, start: Ticks, context: &Context<'_>) -> &mut Hooked {
        self.set_aside.extend(self.hooked.take_if(|hooked| hooked.start != start).map(|other| (context.now, other)));
        let earlier = self.set_aside.extract_if(.., |(_, hooked)| hooked.start == start).next();
        let hooked = self.hooked.take().or(earlier.map(|(_, hooked)| hooked)).unwrap_or_else(|| {
            let (mut run, next_look) = (Run::new(start, self.baseline(start)), start + context.rules.threshold() / 2);
            run.account.is_start_exact = true;
            Hooked { track: Track { run, next_look, ..Track::default() }, start, ..Hooked::default() }
        });
        self.hooked.insert(hooked)
    }

    /// Gives up the polls whose ends would have been timed by now, had they been long.
    fn drop_untimed(&mut self, is_last: bool, context: &mut Context<'_>) {
        let over: Vec<_> = self.set_aside.extract_if(.., |(since, _)| *since < context.now || is_last).collect();
        for (_, short) in over {
            self.count_as_short(&short.track.run.account.entries.0, context.rules.sample_gap);
            // It was stuck, and its end was dropped or never came.
            if short.track.run.next_report.is_some() {
                context.actions.caught.push(self.caught_by_hooks(&short, short.track.run.last));
            }
        }
    }

    pub(super) fn sight(&mut self, sighting: Sighting, context: &mut Context<'_>) {
        let (at, threshold) = (sighting.at, context.rules.threshold());
        if matches!(sighting.seen, Seen::Sampled { .. }) {
            self.sampled = at;
        }
        if sighting.poll_start != Ticks::ZERO {
            if sighting.poll_start == self.timed {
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
            let (run, between) = (&stall.track.run, stall.track.run.last.midway_to(at));
            if stall.is_handed_off && (run.is_ended_by(&sighting, threshold) || run.has_returned(&sighting)) {
                return self.end_stall(None, between, context);
            }
            if run.is_ended_by(&sighting, threshold) {
                self.separate(between, between, context);
            }
            let Some(stall) = &mut self.stall else { return };
            stall.track.run.add(sighting, &context.rules.conditions);
        }
    }

    pub(super) fn time(&mut self, timed: Timed, context: &mut Context<'_>) {
        self.separate(timed.start, timed.end, context);
        let slept =
            std::mem::replace(&mut self.sleeps, timed.sleeps).zip(timed.sleeps).map(|(before, now)| now > before);
        self.hook(timed.start, context);
        let Some(mut hooked) = self.hooked.take() else { return };
        hooked.track.was_passed_over |= context.rules.is_storm();
        // A sleep between polls counts too, so one is taken for this poll's only when nothing else can be known.
        let slept = slept.filter(|&slept| !slept || hooked.track.was_passed_over);
        hooked.track.run.account.running(Reading { at: timed.end, cpu: timed.cpu }, slept, &context.rules.conditions);
        (hooked.facts, hooked.allowing_at, self.timed) = (timed.facts, None, timed.start);
        self.readings = [Reading { at: timed.end, cpu: timed.cpu }, self.readings[0]];
        if hooked.track.outline.runs == 0 {
            self.report(Caught { thread: timed.thread, ..self.caught_by_hooks(&hooked, timed.end) }, context);
        } else {
            let caught = self.caught(&hooked.track.run, hooked.track.run.start, timed.end);
            self.split(&mut hooked.track, Some(caught), timed.end, context);
            self.doubts.note(
                context.now,
                Outline { length: timed.end - timed.start, ..hooked.track.outline },
                false,
                context.rules,
            );
        }
    }

    /// Ends the stall. `after` is what its worker has published since, and `latest` the last time that it can have ended.
    fn end_stall(&mut self, after: Option<Progress>, latest: Ticks, context: &mut Context<'_>) {
        let Some(mut stall) = self.stall.take() else { return };
        let (run, rules) = (&stall.track.run, &*context.rules);
        let (seen_for, pause) = (stall.last_seen - stall.first_seen, &rules.conditions.pause);
        // The worker's time at work is the stall's length, unless it left `block_on` without publishing that.
        let growth = after.map(|after| after.busy - stall.progress.busy).filter(|&growth| growth >= seen_for * 9 / 10);
        // If this round is late, other polls may have followed, which only a pause or one long call rules out.
        let is_late = latest - stall.last_seen > rules.threshold().max(rules.period() * 3 / 2);
        let is_paused = pause.end > stall.last_seen && pause.end - pause.start > (latest - stall.last_seen) / 2;
        let is_vouched = is_paused || seen_for.max(run.longest_call) >= rules.threshold() * 3 / 4;
        let guess = if is_late { stall.last_seen } else { stall.last_seen.midway_to(latest) }.max(run.last.min(latest));
        let (mut start, mut end) = (run.start, if is_late && !is_vouched { stall.last_seen } else { guess });
        if let Some(growth) = growth.filter(|_| !is_late || is_vouched) {
            let length = growth.min(latest - stall.earliest);
            let began = (end - length).max(stall.earliest).min(stall.first_seen);
            end = (began + length).min(latest);
            start = if stall.track.outline.runs == 0 && run.next_report.is_none() { began } else { start };
        }
        if is_paused && let Some(now) = self.readings.first().filter(|now| now.at >= pause.end) {
            stall.track.run.account.running(Reading { at: end.max(pause.end), ..*now }, Some(false), &rules.conditions);
        }
        let mut caught = self.caught_in_stall(&stall, start, end.max(start));
        caught.is_unproven &= growth.is_none_or(|growth| growth < context.rules.threshold());
        let is_empty = stall.track.run.is_empty() && !is_paused && !stall.track.was_passed_over;
        let earlier = stall.track.outline;
        self.split(&mut stall.track, (!is_empty).then_some(caught), end, context);
        let is_between_stalls = !stall.follows_park && after.is_some_and(|after| after.parks == stall.progress.parks);
        let outline = if is_empty { earlier } else { stall.track.outline };
        let outline = Outline { length: growth.unwrap_or(seen_for).min(seen_for * 3), is_between_stalls, ..outline };
        self.doubts.note(context.now, outline, self.worker.is_some_and(|worker| worker.is_multi_thread), context.rules);
    }

    fn begin_stall(&mut self, progress: Progress, follows_park: bool, context: &Context<'_>) -> &mut Stall {
        let (now, earliest) = (context.now, self.viewed);
        let pause = &context.rules.conditions.pause;
        let start = match () {
            () if pause.end > earliest => earliest,
            // The watchdog was asleep, so the stall's own start has woken it.
            () if now - earliest > context.rules.period() * 3 => now,
            () => earliest.midway_to(now),
        };
        let track = Track { run: Run::new(start, self.baseline(start)), ..Track::default() };
        self.stall.insert(Stall {
            track,
            progress,
            earliest,
            first_seen: now,
            last_seen: now,
            follows_park,
            ..Stall::default()
        })
    }

    /// Ends the worker's stretch without a rest, and judges the runs that waited on it.
    fn rest(&mut self, context: &mut Context<'_>) {
        self.resolve(true, context);
        self.doubts.rest();
        context.busy.harvest(context.now, self.runtime, self.thread, &mut self.restless, true, context.rules);
        self.restless = Restless {
            since: self.viewed.midway_to(context.now).max(context.now - context.rules.period()),
            ..Restless::default()
        };
    }

    fn resolve(&mut self, is_final: bool, context: &mut Context<'_>) {
        let ongoing = self.stall.as_ref().map(|stall| (stall.track.run.task, stall.earliest));
        for (caught, is_long) in self.doubts.resolve(context.now, is_final, ongoing, context.rules) {
            if is_long {
                self.report(caught, context)
            } else {
                self.count_as_short(&caught.entries, context.rules.sample_gap)
            }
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
        if is_paused && view.polls == self.polls && view.poll_start == Ticks::ZERO {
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

    /// Without hooks it is not known which poll a pause fell in, so it is reported alone.
    fn set_pause_apart(&mut self, context: &mut Context<'_>) {
        let is_running = |stall: &&Stall| !stall.is_handed_off && stall.track.run.account.blocked_at().is_none();
        let Some(stall) = self.stall.as_ref().filter(is_running) else { return };
        let pause = context.rules.conditions.pause.clone();
        let length = pause.end - pause.start;
        let caught = Caught {
            division: Some(Division { starved: length, paused: length, ..Division::default() }),
            is_unproven: !self.worker.is_some_and(|worker| worker.is_multi_thread) && stall.track.run.task == 0,
            ..self.caught(&Run::default(), pause.start, pause.end)
        };
        self.separate(pause.start, pause.end, context);
        self.report(caught, context);
    }

    /// Whether a sample from this round came before the worker last published.
    pub(super) fn is_before_publication(&self, view: &View, sighting: &Sighting, rules: &Rules) -> bool {
        let Some((stall, worker)) = self.stall.as_ref().zip(view.worker) else { return true };
        let run = &stall.track.run;
        let is_long_call = matches!(sighting.seen, Seen::Sampled { gap, .. } if gap >= rules.threshold());
        let continues =
            (stall.last_seen > stall.first_seen || !run.is_empty()) && !run.is_ended_by(sighting, rules.threshold());
        stall.progress == worker.progress
            || !worker.progress.is_awake()
            || continues
            || is_long_call
            || sighting.poll_start != Ticks::ZERO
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

    fn follow_hooks(&mut self, view: &View, context: &mut Context<'_>) {
        let (now, was_worker) =
            (context.now, self.worker.is_some_and(|worker| worker.is_multi_thread && worker.is_sure));
        let hooked = self.hook(if view.poll_start == self.timed { Ticks::ZERO } else { view.poll_start }, context);
        match view.worker.filter(|worker| worker.is_multi_thread && worker.is_sure) {
            _ if view.is_poll_over => {}
            // A worker publishes nothing during a poll, so if it does, another thread is running it.
            Some(Worker { progress, .. })
                if progress.is_awake() && *hooked.progress.get_or_insert(progress) == progress =>
            {
                hooked.worker_until = now;
            }
            Some(_) => hooked.is_handed_off = true,
            None => hooked.is_handed_off |= was_worker && view.is_displaced,
        }
        self.hooked.take_if(|hooked| hooked.start == Ticks::ZERO);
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
                if !is_worker
                    && now - stall.first_seen > context.rules.millisecond * 50
                    && !std::mem::replace(&mut stall.is_probed, true)
                {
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
