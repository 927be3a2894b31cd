//! The words for a busy runtime and for a lack of CPU.

use super::long_polls::heading;
use super::wording::{Setting, Wording};
use crate::findings::finding::{BusyRuntime, LackOfCpu};
use crate::frames::{self, LineKind};
use crate::text::{Nanos, counted, percent};
use pollcatch_format::Shortage;

/// The places of the busy time that are shown, and the percentage of that time which each must have.
const MAX_PLACES: usize = 5;
const MIN_PERCENT: f64 = 2.0;
/// A place with this percentage is shown with the call that it was in.
const MIN_PERCENT_FOR_CALL: f64 = 25.0;

pub(super) fn of_busy(busy: &BusyRuntime<'_>, setting: &Setting<'_>) -> Wording {
    let mut details = Vec::new();
    for place in busy.places.iter().take(MAX_PLACES) {
        let share = percent(place.lengths.total, busy.total_ns());
        if share >= MIN_PERCENT {
            details.push(format!("{share:>3.0}% {}, by {}", heading(place), counted(place.samples, "sample")));
        }
        if let Some((stack, index)) = place.stack.as_ref().filter(|_| share >= MIN_PERCENT_FOR_CALL) {
            let calls =
                frames::folded_lines(stack, *index, setting.own).into_iter().filter(|line| line.kind == LineKind::Call);
            details.extend(calls.map(|call| format!("     {call}")));
        }
    }
    let mut cost = Vec::new();
    if let Some(cause) = busy.culprit() {
        cost.push(format!("Its short polls kept a worker from resting for {}.", Nanos(cause.lengths.total)));
    }
    let mut advice = None;
    if let Some(total) = busy.hot_loop {
        let rate = total.rate(setting.period_ns);
        details.push(format!("a task goes round the loop at {} {rate:.0} times a second", total.at.place));
        cost.push(format!("A task goes round the loop at {} {rate:.0} times a second.", total.at.place));
        advice = Some("If that loop retries, make it wait between tries. If it does work, do more in each round.");
    } else if busy.culprit().is_some_and(|cause| !cause.is_in_futures()) {
        advice = Some(
            "Limit how many such tasks run at once, move the work to `spawn_blocking`, or find the loop that never waits.",
        );
    }
    let headline = format!(
        "The runtime was busy: workers ran short polls without a rest for {} in all, and for up to {} at a stretch.",
        Nanos(busy.total_ns()),
        Nanos(busy.longest_ns)
    );
    Wording { headline, details, cost, advice, ..Wording::default() }
}

pub(super) fn of_lack_of_cpu(lack: &LackOfCpu<'_>) -> Wording {
    let (starvation, kinds) = (lack.starvation, lack.starvation.kinds.ranked());
    let alone = match starvation.polls {
        0 => String::new(),
        polls => format!(" It alone made {} long.", counted(polls, "poll")),
    };
    let (total, max) = (Nanos(starvation.total_ns), Nanos(starvation.max_ns));
    let headline = format!(
        "Lack of CPU took {total} over all threads, and up to {max} in one poll.{alone} No function is at fault for this."
    );
    let mut details: Vec<String> = kinds.iter().map(|(kind, nanos)| format!("{} {kind}", Nanos(*nanos))).collect();
    let mut numbers = Vec::new();
    if starvation.workers > 0 {
        numbers.push(counted(starvation.workers.into(), "worker"));
    }
    numbers.extend(lack.cores.map(|cores| counted(cores, "core")));
    numbers.extend(lack.quota_cores.map(|quota| format!("a quota of {quota} cores")));
    if !numbers.is_empty() {
        details.push(numbers.join(", "));
    }
    let advice = kinds.first().map(|(kind, _)| match kind {
        Shortage::Cores => "Run fewer workers and other threads, or give the process more cores.",
        Shortage::Throttled => "Raise the CPU limit, or run no more workers than it has cores.",
        Shortage::Paused => "Find what stops the process: a signal, a debugger, a freezer, or the machine's host.",
    });
    Wording { headline, details, advice, ..Wording::default() }
}
