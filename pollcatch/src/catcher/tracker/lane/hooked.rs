//! Follows the polls that hooks time.

use super::state::{Context, Hooked, Lane, Track};
use crate::catcher::tracker::account::Reading;
use crate::catcher::tracker::doubts::Outline;
use crate::catcher::tracker::messages::{Caught, Timed, View, Worker};
use crate::catcher::tracker::run::Run;
use crate::clock::Ticks;
use pollcatch_report::Source;

impl Lane {
    pub(super) fn caught_by_hooks(&self, hooked: &Hooked, end: Ticks) -> Caught {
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

    /// Makes the poll with this start the one that is followed.
    pub(super) fn hook(&mut self, start: Ticks, context: &Context<'_>) -> &mut Hooked {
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
    pub(super) fn drop_untimed(&mut self, is_last: bool, context: &mut Context<'_>) {
        let over: Vec<_> = self.set_aside.extract_if(.., |(since, _)| *since < context.now || is_last).collect();
        for (_, short) in over {
            self.count_as_short(&short.track.run.account.entries.0, context.rules.conditions.sample_gap);
            // It was stuck, and its end was dropped or never came.
            if short.track.run.next_report.is_some() {
                context.actions.caught.push(self.caught_by_hooks(&short, short.track.run.last));
            }
        }
    }

    pub(in super::super) fn time(&mut self, timed: Timed, context: &mut Context<'_>) {
        self.separate(timed.start, timed.end, context);
        let slept =
            std::mem::replace(&mut self.sleeps, timed.sleeps).zip(timed.sleeps).map(|(before, now)| now > before);
        self.hook(timed.start, context);
        let Some(mut hooked) = self.hooked.take() else { return };
        hooked.track.was_passed_over |= context.rules.is_storm();
        // A sleep between polls counts too, so one is taken for this poll's only when nothing else can be known.
        let slept = slept.filter(|&slept| !slept || hooked.track.was_passed_over);
        hooked.track.run.account.running(Reading { at: timed.end, cpu: timed.cpu }, slept, &context.rules.conditions);
        (hooked.facts, hooked.allowing_at, self.timed) = (timed.facts, None, timed.start..timed.end);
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

    pub(super) fn follow_hooks(&mut self, view: &View, context: &mut Context<'_>) {
        let (now, was_worker) =
            (context.now, self.worker.is_some_and(|worker| worker.is_multi_thread && worker.is_sure));
        let hooked =
            self.hook(if view.poll_start <= self.timed.start { Ticks::ZERO } else { view.poll_start }, context);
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
}
