//! Finds the long polls in a worker's stalls.
//!
//! A worker publishes its progress when it parks, unparks, and every 61 ticks. A *stall* is a time in which it is awake
//! and publishes nothing. It may hold one poll or many.

use super::state::{Context, Lane, Stall, Track};
use crate::catcher::tracker::account::{Division, Reading};
use crate::catcher::tracker::busy::Restless;
use crate::catcher::tracker::doubts::Outline;
use crate::catcher::tracker::messages::{Caught, Progress, Seen, Sighting, View};
use crate::catcher::tracker::rules::Rules;
use crate::catcher::tracker::run::Run;
use crate::clock::Ticks;

impl Lane {
    pub(super) fn caught_in_stall(&self, stall: &Stall, start: Ticks, end: Ticks) -> Caught {
        let is_worker = self.worker.is_some_and(|worker| worker.is_multi_thread) && !stall.is_handed_off;
        Caught {
            excused: if stall.is_handed_off { end - start } else { Ticks::ZERO },
            is_unproven: !is_worker && stall.track.run.task == 0 || stall.is_handed_off,
            unsampled: stall.track.was_passed_over && stall.track.run.stacks == 0,
            ..self.caught(&stall.track.run, start, end)
        }
    }

    pub(super) fn begin_stall(&mut self, progress: Progress, follows_park: bool, context: &Context<'_>) -> &mut Stall {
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

    /// Ends the stall. `after` is what its worker has published since, and `latest` the last time that it can have ended.
    pub(super) fn end_stall(&mut self, after: Option<Progress>, latest: Ticks, context: &mut Context<'_>) {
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
            start = if stall.track.outline.runs == 0 && run.next_report.is_none() {
                began.max(self.timed.end)
            } else {
                start
            };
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

    /// Takes this time out of the stall, because another poll is known to be there.
    pub(super) fn separate(&mut self, from: Ticks, to: Ticks, context: &mut Context<'_>) {
        let Some(mut stall) = self.stall.take_if(|stall| to > stall.track.run.start.min(stall.track.run.first)) else {
            return;
        };
        let run = &stall.track.run;
        let caught = (!run.is_empty()).then(|| self.caught_in_stall(&stall, run.start, from.max(run.start)));
        self.split(&mut stall.track, caught, to, context);
        let outline = Outline { length: to - stall.first_seen, ..stall.track.outline };
        self.doubts.note_ongoing(context.now, outline, context.rules);
        self.stall = Some(stall);
    }

    /// Ends the track's run, which `caught` gives as a poll, and begins the next at `next`.
    pub(super) fn split(&mut self, track: &mut Track, caught: Option<Caught>, next: Ticks, context: &mut Context<'_>) {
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

    /// Decides whether a run without hooks was one long poll, or leaves that to [`Doubts`].
    pub(super) fn judge(&mut self, caught: Caught, run: &Run, context: &mut Context<'_>) {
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
        } else if caught.own_time() >= threshold && run.stacks >= if run.looks == 0 { 3 } else { 2 } {
            self.doubts.hold(caught, run, context.rules);
        } else {
            self.count_as_short(&run.account.entries.0, context.rules.conditions.sample_gap);
        }
    }

    pub(super) fn resolve(&mut self, is_final: bool, context: &mut Context<'_>) {
        let ongoing = self.stall.as_ref().map(|stall| (stall.track.run.task, stall.earliest));
        for (caught, is_long) in self.doubts.resolve(context.now, is_final, ongoing, context.rules) {
            if is_long {
                self.report(caught, context)
            } else {
                self.count_as_short(&caught.entries, context.rules.conditions.sample_gap)
            }
        }
    }

    /// Ends the worker's stretch without a rest, and judges the runs that waited on it.
    pub(super) fn rest(&mut self, context: &mut Context<'_>) {
        self.resolve(true, context);
        self.doubts.rest();
        context.busy.harvest(context.now, self.runtime, self.thread, &mut self.restless, true, context.rules);
        self.restless = Restless {
            since: self.viewed.midway_to(context.now).max(context.now - context.rules.period()),
            ..Restless::default()
        };
    }

    /// Without hooks it is not known which poll a pause fell in, so it is reported alone.
    pub(super) fn set_pause_apart(&mut self, context: &mut Context<'_>) {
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
    pub(in super::super) fn is_before_publication(&self, view: &View, sighting: &Sighting, rules: &Rules) -> bool {
        let Some((stall, worker)) = self.stall.as_ref().zip(view.worker) else { return true };
        let run = &stall.track.run;
        let is_long_call = matches!(sighting.seen, Seen::Sampled { gap, .. } if gap >= rules.threshold());
        let continues =
            (stall.last_seen > stall.first_seen || !run.is_empty()) && !run.is_ended_by(sighting, &rules.conditions);
        stall.progress == worker.progress || !worker.progress.is_awake() || continues || is_long_call
    }
}
