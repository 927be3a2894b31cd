//! The words for where tasks and requests spent their time.

use super::wording::{Setting, Wording, spread};
use crate::findings::finding::{SlowAwait, Slowness};
use crate::tally::{Lengths, sum};
use crate::text::{Nanos, counted, percent};
use crate::waits::{AwaitKind, AwaitTotal, LabelTotal, ParkedAt, Place, RequestPart, SlowestRequest, Unpolled};

/// The most callers that are named in one sentence, and the most lines that are shown of one request.
const MAX_CALLERS: usize = 2;
const MAX_PARTS: usize = 4;
/// A part with less than this percentage of its whole is left out.
const MIN_PERCENT: f64 = 2.0;
/// Waits have become longer or shorter if the mean of the run's last third differs from the first's by this factor.
const MIN_TREND: f64 = 2.0;
/// Each of those thirds needs this many waits.
const MIN_TREND_WAITS: u64 = 10;

fn with_callers(place: &Place, callers: &[Place]) -> String {
    callers.iter().take(MAX_CALLERS).fold(place.to_string(), |text, caller| format!("{text}, from {caller}"))
}

pub(super) fn located(at: &ParkedAt) -> String {
    with_callers(&at.place, &at.callers)
}

fn counts(total: &AwaitTotal) -> String {
    let mut text = format!("{}: {}", counted(total.count(), "wait"), spread(&total.lengths));
    if total.cancelled > 0 {
        text += &format!("; {} cancelled", total.cancelled);
    }
    if total.unfinished > 0 {
        text += &format!("; {} not ended when last seen", total.unfinished);
    }
    text
}

fn trend(total: &AwaitTotal) -> Option<String> {
    let third = total.interludes.len() / 3;
    let [early, late] = [&total.interludes[..third], &total.interludes[total.interludes.len() - third..]].map(|part| {
        let count = sum(part.iter().map(|interlude| interlude.count));
        (count >= MIN_TREND_WAITS).then(|| sum(part.iter().map(|interlude| interlude.total_ns)) / count)
    });
    let (early, late) =
        early.zip(late).filter(|&(early, late)| early.max(late) as f64 >= early.min(late) as f64 * MIN_TREND)?;
    Some(format!("the mean wait went from {} early in the run to {} late in it", Nanos(early), Nanos(late)))
}

fn meanwhile(total: &AwaitTotal) -> Option<String> {
    let waker = total.meanwhile.heaviest().filter(|_| !total.is_resting())?;
    Some(match waker.awaited_at.split_first() {
        Some((place, callers)) => {
            format!("woken by {}, which meanwhile awaited at {}", waker.woke_at, with_callers(place, callers))
        }
        None => format!("woken by {}, which was running meanwhile, in the poll that led to that line", waker.woke_at),
    })
}

fn details(total: &AwaitTotal) -> Vec<String> {
    let mut lines = total.at.call_chain();
    lines.extend(meanwhile(total));
    lines.extend(trend(total));
    lines
}

/// One await of the profile. `rate` is given for a loop that tasks go round very often.
pub fn of_await(total: &AwaitTotal, rate: Option<f64>) -> Wording {
    let (at, run) = (&total.at, total.run_length());
    let context = if total.is_in_request {
        ", in requests"
    } else if total.is_resting() {
        ", at rest"
    } else {
        ""
    };
    let mut details = details(total);
    if let Some(rate) = rate {
        details.insert(0, format!("a task goes round this loop {rate:.0} times a second"));
    } else if run > 1 && !total.is_in_request && !total.is_resting() {
        let time = Nanos((total.lengths.total / total.lengths.count.max(1)).saturating_mul(run));
        details.insert(0, format!("a task spends about {time} here, in {run} waits in a row"));
        if matches!(at.kind, AwaitKind::Io | AwaitKind::Message) && !at.callers.is_empty() {
            details.push(
                "if these calls do not depend on each other, have the caller batch them or run them at once".into(),
            );
        }
    }
    let headline = format!("{} at {}, for {}{context}", Nanos(total.lengths.total), at.place, at.what);
    Wording { headline, figures: Some(counts(total)), details, ..Wording::default() }
}

fn of_part(part: &RequestPart) -> String {
    let waits = if part.count > 1 { format!(" in {} waits in a row", part.count) } else { String::new() };
    if part.at.stack.is_empty() {
        return format!("{} at other awaits", Nanos(part.total_ns));
    }
    format!("{}{waits} at {}", Nanos(part.total_ns), located(&part.at))
}

/// One request. `name` is how the headline begins.
pub fn of_slowest(slowest: &SlowestRequest, name: &str) -> Wording {
    let request = &slowest.request;
    let fields = request.spans.iter().flat_map(|span| &span.fields).map(|(name, value)| format!(", {name}={value}"));
    let fields: String = fields.collect();
    let [duration, running, queued, waiting] =
        [request.duration_ns(), request.running_ns, request.queued_ns, request.waiting_ns()].map(Nanos);
    let comma = if fields.is_empty() { "" } else { "," };
    let is_notable = |part: &&RequestPart| percent(part.total_ns, request.duration_ns()) >= MIN_PERCENT;
    Wording {
        headline: format!(
            "{name}{fields}{comma} took {duration}: {running} running, {queued} queued, {waiting} waiting"
        ),
        details: slowest.parts.iter().take(MAX_PARTS).filter(is_notable).map(of_part).collect(),
        ..Wording::default()
    }
}

pub fn of_label(total: &LabelTotal) -> String {
    let unfinished = if total.unfinished > 0 { format!(", {} unfinished", total.unfinished) } else { String::new() };
    format!("{}: {}{unfinished}; {}", total.label, counted(total.lengths.count, "request"), spread(&total.lengths))
}

fn advice_for_long_waits(slow: &SlowAwait<'_>) -> Option<&'static str> {
    if slow.may_be_a_victim {
        Some("Fix the long polls first. A timer or a socket wakes its task late while the workers are held.")
    } else if slow.total.at.kind == AwaitKind::Timer {
        Some("If the request need not sleep there, shorten the sleep or move it to a task of its own.")
    } else {
        None
    }
}

pub(super) fn of_slow_await(slow: &SlowAwait<'_>) -> Wording {
    let (total, at) = (slow.total, &slow.total.at);
    let share = percent(total.lengths.total, slow.all_waiting_ns);
    let spent = format!("Requests spent {share:.0}% of their waiting time at this await, for {}.", at.what);
    let (headline, cause, advice) = match slow.slowness {
        Slowness::LongWaits { count, threshold_ns } => (
            format!(
                "Requests lost {} in {} of {} or more at {}",
                Nanos(slow.lost_ns),
                counted(count, "wait"),
                Nanos(threshold_ns),
                at.place
            ),
            Some(spent),
            advice_for_long_waits(slow),
        ),
        Slowness::Loop { label, part } => (
            format!(
                "Requests labelled {} lost {} in a loop of short waits at {}",
                label.label,
                Nanos(slow.lost_ns),
                at.place
            ),
            Some(format!("The slowest {} spent {}.", label.label, of_part(part))),
            Some("Ask for all the items in one call, or make the calls at once with `join_all` or `buffered`."),
        ),
        Slowness::Slower { old_p99_ns } => {
            (format!("Waits at {} have become slower: p99 was {}", at.place, Nanos(old_p99_ns)), None, None)
        }
    };
    let mut cost: Vec<String> = cause.iter().cloned().chain([format!("{}.", counts(total))]).collect();
    cost.extend(meanwhile(total).map(|text| format!("They were {text}.")));
    let details = cause.into_iter().chain(details(total)).collect();
    Wording { headline, figures: Some(counts(total)), details, cost, advice, ..Wording::default() }
}

pub(super) fn of_redial(total: &AwaitTotal, setting: &Setting<'_>) -> Wording {
    let rate = total.rate(setting.period_ns);
    Wording {
        headline: format!("A loop opens {rate:.0} connections a second at {}", total.at.place),
        figures: Some(counts(total)),
        details: total.at.call_chain(),
        cost: vec![format!("A task goes round this loop with no pause, and it opens {rate:.0} connections a second.")],
        advice: Some("Wait before every new try, even after a connection that opened. Or keep one connection open."),
        ..Wording::default()
    }
}

fn times(lengths: &Lengths) -> String {
    format!("{} in all, in {}: {}", Nanos(lengths.total), counted(lengths.count, "delay"), spread(lengths))
}

pub(super) fn of_unpolled(Unpolled { child, task, lengths }: &Unpolled) -> Wording {
    Wording {
        headline: format!(
            "Futures were woken at {}, and not polled while their task awaited at {}",
            child.place, task.place
        ),
        figures: Some(times(lengths)),
        details: vec![format!("they were ready at {}", located(child)), format!("the task was at {}", located(task))],
        cost: vec![
            format!(
                "While the task awaited at {}, it did not poll futures that had been woken at {}.",
                located(task),
                child.place
            ),
            format!("They lost {}. Their timeouts ran meanwhile.", times(lengths)),
        ],
        advice: Some("Move this await into the buffered futures, or spawn those futures as tasks."),
        ..Wording::default()
    }
}
