//! Decides whether what the tracker caught was a poll at all, which only the names in its stacks can tell.

use super::tracker::Caught;
use crate::clock::Ticks;
use crate::slot::Kind;
use crate::{hooks, workers};
use pollcatch_report::{Activity, Poll, PollSample, Source, WaitKind, symbols};
use std::sync::atomic::Ordering::Relaxed;

/// Without lines, a root future can be inlined into the scheduler. That is believed after this many thresholds there.
const INLINED_THRESHOLDS: u64 = 6;

/// Among samples that are in no poll, fewer than this in a future may each be of another short poll.
const LEAST_SAMPLES: u32 = 3;

/// Whether to report it. Takes out the stacks that were in no poll. With `is_last`, no more will be heard of it.
pub(super) fn vet(caught: &Caught, poll: &mut Poll, is_last: bool) -> bool {
    let outside = weight(poll, is_outside);
    if poll.source == Source::Catcher {
        let is_abandoned = caught.facts.kind == Kind::Task && caught.was_stuck && outside > poll.duration_ns / 10 * 9;
        is_abandoned.then(hooks::warn_of_lost_hook);
        return !is_abandoned;
    }
    let is_in_place = poll.samples.iter().any(|sample| symbols::excuses(&sample.stack)[1]);
    if caught.excused == Ticks::ZERO && (is_in_place || outside > poll.duration_ns / 2) {
        // Another thread may be running its worker now.
        let runtimes =
            workers::all().into_iter().filter(|runtime| runtime.number == poll.runtime && runtime.is_multi_thread);
        runtimes.for_each(|runtime| runtime.needs_probe.store(true, Relaxed));
    }
    let has_names = poll.samples.iter().any(is_named);
    let has_waited = poll.samples.iter().any(|sample| sample.wait.is_some() && !is_outside(sample));
    // Many short polls can leave a few samples in a row that look like one.
    let is_enough = polled_ns(poll) >= poll.threshold_ns.max(if has_waited { 0 } else { poll.duration_ns / 10 });
    // A task's poll has Tokio's frames in any build, so time without them is certainly not part of it.
    let has_left = outside > 0 && caught.excused == Ticks::ZERO && (poll.task_id.is_some() || caught.is_unproven);
    let is_over = has_left && poll.samples.last().is_some_and(is_outside);
    if has_left {
        shorten(poll);
    }
    poll.samples.retain(|sample| !is_outside(sample));
    poll.finished |= is_over && is_last;
    let waits_for_lock = |sample: &PollSample| sample.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock);
    match caught.source {
        Source::Busy => !poll.samples.is_empty(),
        _ if is_over && !poll.finished => false,
        _ if caught.is_unproven && has_names => is_enough,
        // A stripped program that hangs must not look healthy, and one that blocks after `block_on` must not look ill.
        _ if caught.is_unproven => !poll.finished && poll.workers > 0 && poll.samples.iter().any(waits_for_lock),
        _ if has_left => {
            let sightings: u32 = poll.samples.iter().map(|sample| sample.count).sum();
            sightings >= 2 && poll.duration_ns.saturating_sub(poll.starved_ns) >= poll.threshold_ns
        }
        _ => true,
    }
}

/// Takes out the time before its thread entered `block_on`, and after it left.
fn shorten(poll: &mut Poll) {
    let before = poll.samples.iter().take_while(|sample| is_outside(sample)).map(|sample| sample.weight_ns);
    let before = if poll.was_stuck { 0 } else { pollcatch_report::sum(before) };
    poll.start_unix_ns = poll.start_unix_ns.saturating_add_unsigned(before);
    for sample in poll.samples.iter().filter(|sample| is_outside(sample)) {
        let part = if sample.wait.is_some() { &mut poll.blocked_ns } else { &mut poll.cpu_ns };
        *part = part.map(|nanos| nanos.saturating_sub(sample.weight_ns));
        poll.duration_ns = poll.duration_ns.saturating_sub(sample.weight_ns);
    }
    poll.least_ns = poll.least_ns.map(|least| least.min(poll.duration_ns));
    if matches!(poll.activity, Activity::Blocked | Activity::OnCpu) {
        poll.activity = if poll.blocked_ns > poll.cpu_ns { Activity::Blocked } else { Activity::OnCpu };
    }
}

/// The part of its length that was spent in some future.
fn polled_ns(poll: &Poll) -> u64 {
    // A sample inside a task's future would have shown the task's id.
    let is_beside_task =
        |sample: &PollSample| poll.task_id.is_none() && symbols::inside_poll(&sample.stack).len() < sample.stack.len();
    let has_lines = poll.samples.iter().any(|sample| sample.stack.iter().any(|frame| frame.file.is_some()));
    let may_be_inlined = !has_lines
        && poll.duration_ns / INLINED_THRESHOLDS >= poll.threshold_ns
        && !poll.samples.iter().any(is_beside_task);
    let is_between = |sample: &PollSample| {
        sample.wait.is_none()
            && (is_beside_task(sample) || (!may_be_inlined && symbols::is_between_polls(&sample.stack)))
    };
    let is_polling = |sample: &PollSample| !is_outside(sample) && !is_between(sample);
    let evidence = |sample: &PollSample| if sample.wait.is_some() { LEAST_SAMPLES } else { sample.count };
    let seen: u32 = poll.samples.iter().filter(|sample| is_polling(sample)).map(evidence).sum();
    let is_stray = seen < LEAST_SAMPLES && !poll.samples.iter().all(is_polling);
    let polling = if is_stray { 0 } else { weight(poll, is_polling) };
    pollcatch_report::scale(poll.duration_ns, polling, weight(poll, |_| true))
}

fn weight(poll: &Poll, test: impl Fn(&PollSample) -> bool) -> u64 {
    pollcatch_report::sum(poll.samples.iter().filter(|sample| test(sample)).map(|sample| sample.weight_ns.max(1)))
}

fn is_named(sample: &PollSample) -> bool {
    !sample.stack.is_empty() && !sample.stack.is_cut() && !symbols::is_stripped(&sample.stack)
}

fn is_outside(sample: &PollSample) -> bool {
    is_named(sample) && !symbols::is_polling(&sample.stack)
}
