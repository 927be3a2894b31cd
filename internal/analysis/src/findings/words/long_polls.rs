//! The words for the long polls of one cause.

use super::advice::advice;
use super::wording::{Setting, Wording, spread};
use crate::causes::{Cause, Delays, Places};
use crate::frames;
use crate::tally::{Tally, scale, sum};
use crate::text::{Nanos, counted, explain_driver, percent, short_path};
use pollcatch_format::{Activity, Holder, Poll, Span};
use std::hash::Hash;
use std::sync::Arc;

/// The most that are named in any list, and the percentage that each must have.
const MAX_NAMED: usize = 3;
const MIN_PERCENT: f64 = 10.0;
/// A cause with this percentage in one activity is said to have only that.
const SOLE_ACTIVITY_PERCENT: f64 = 95.0;
/// A bystander is named in a wait or two by chance, and a holder in most. So a holder has this share of the likeliest's weight.
const MIN_HOLDER_SHARE: f64 = 0.125;

/// A place at which a thread may have held a lock.
#[derive(Clone, Debug)]
pub struct HolderPlace {
    pub function: Option<String>,
    pub line: Option<(Arc<str>, u32)>,
    pub thread_name: Arc<str>,
    pub is_certain: bool,
    pub is_waiting_writer: bool,
}

impl HolderPlace {
    pub fn of(holder: &Holder, places: &mut Places) -> HolderPlace {
        let frame = places.frame(&holder.stack);
        HolderPlace {
            function: frame.as_deref().map(pollcatch_stacks::symbols::name),
            line: frame.and_then(|frame| Some((frame.file.clone()?, frame.line))).filter(|&(_, line)| line > 0),
            thread_name: Arc::clone(&holder.thread_name),
            is_certain: holder.certain,
            is_waiting_writer: holder.is_waiting_writer,
        }
    }

    /// `rank` is 0 for the likeliest.
    pub fn describe(&self, rank: usize) -> String {
        let how = Holder::introduction(self.is_certain, self.is_waiting_writer, rank);
        let place = self.line.as_ref().map(|(file, line)| format!("  {}:{line}", short_path(file)));
        let function = self.function.as_deref().unwrap_or("unnamed code");
        format!("{how} {function}{}, on thread {}", place.unwrap_or_default(), self.thread_name)
    }
}

/// The likeliest first.
pub fn holders(cause: &Cause) -> Vec<HolderPlace> {
    let ranked = cause.holders.ranked();
    let likely =
        ranked.iter().take(MAX_NAMED).filter(|&&(_, weight)| weight as f64 >= ranked[0].1 as f64 * MIN_HOLDER_SHARE);
    let place = |((function, line, thread_name, is_certain), _)| HolderPlace {
        function,
        line,
        thread_name,
        is_certain,
        is_waiting_writer: false,
    };
    likely.cloned().map(place).collect()
}

pub fn of_spans(spans: &[Span]) -> String {
    spans.iter().map(ToString::to_string).collect::<Vec<_>>().join(", in ")
}

/// Its function and its line.
pub fn heading(cause: &Cause) -> String {
    match cause.place().location() {
        Some(location) => format!("{}  {location}", cause.key.title()),
        None => cause.key.title(),
    }
}

/// The items that each took much of the time, with their shares.
fn shares<K: Ord + Hash + Clone>(tally: &Tally<K>, name: impl Fn(&K) -> String) -> Vec<String> {
    let ranked = tally.ranked();
    let whole = sum(ranked.iter().map(|&(_, nanos)| nanos));
    let large = ranked.iter().filter(|&&(_, nanos)| percent(nanos, whole) >= MIN_PERCENT);
    large.map(|(key, nanos)| format!("{:.0}% {}", percent(*nanos, whole), name(key))).collect()
}

/// What it did: blocked, on the CPU, or some of each.
pub fn state(cause: &Cause) -> String {
    match cause.activities.ranked().first() {
        Some((activity, nanos)) if percent(*nanos, cause.lengths.total) >= SOLE_ACTIVITY_PERCENT => {
            activity.to_string()
        }
        _ => shares(&cause.activities, ToString::to_string).join(", "),
    }
}

/// Its time, its polls, its state and their lengths. With the time of all long polls, its share of that too.
pub fn figures(cause: &Cause, long_poll_ns: Option<u64>) -> String {
    let lengths = cause.lengths.percentiles().unwrap_or_default();
    let [time, p50, p99, max, longest_poll] =
        [lengths.total, lengths.p50, lengths.p99, lengths.max, cause.longest_poll_ns]
            .map(|nanos| Nanos(nanos).to_string());
    let share = long_poll_ns.map(|whole| format!(" ({:.0}%)", percent(lengths.total, whole))).unwrap_or_default();
    let sum = format!("{time}{share} in {}, {}", counted(cause.lengths.count, "poll"), state(cause));
    if cause.unfinished > 0 {
        format!("at least {sum}; longest poll at least {longest_poll}")
    } else if longest_poll == max {
        format!("{sum}; {}", spread(&cause.lengths))
    } else {
        // A poll also holds time that is not this cause's: another's, an excuse, or a lack of CPU.
        format!("{sum}; its share of a poll: p50 {p50}, p99 {p99}, most {max}; longest poll {longest_poll}")
    }
}

fn add_waits(lines: &mut Vec<String>, cause: &Cause) {
    // In a storm only some of its polls have samples.
    let (all, sampled) = (cause.waits.ranked(), cause.sampled_ns);
    let large: Vec<_> =
        all.iter().filter(|&&(_, nanos)| percent(nanos, sampled) >= MIN_PERCENT).take(MAX_NAMED).collect();
    match (&large[..], all.first()) {
        ([(wait, _)], _) => lines.push(format!("waited {wait}")),
        // Many paths or peers, none of which took much by itself.
        ([], Some((wait, _))) if cause.activities.heaviest() == Some(Activity::Blocked) => {
            lines.push(format!("waited {wait}, among others"));
        }
        _ => {
            for (wait, nanos) in large {
                lines.push(format!("waited {} {wait}", Nanos(scale(cause.lengths.total, *nanos, sampled))));
            }
        }
    }
    for (rank, holder) in holders(cause).iter().enumerate() {
        lines.push(holder.describe(rank));
    }
    if let Some(waiter) = &cause.keeps_waiting {
        lines.push(format!("holds a lock meanwhile, for which {waiter} waits"));
    }
}

fn add_whereabouts(lines: &mut Vec<String>, cause: &Cause, own: &[String]) {
    let places = shares(&cause.lines, |(file, line)| format!("at {}:{line}", short_path(file)));
    let calls = shares(&cause.calls, |called| format!("in {}", called.as_deref().unwrap_or("its own code")));
    if let Some(shares) = [places, calls].into_iter().find(|shares| shares.len() > 1) {
        lines.push(shares.join(", "));
    }
    // A helper that computes is seldom slow by itself: what must move is the call that runs it so often.
    if let Some(caller) = cause.stack.as_ref().and_then(|(stack, _)| frames::async_caller(stack, own))
        && cause.activities.heaviest() == Some(Activity::OnCpu)
        && Some(caller) != cause.frame()
    {
        lines.push(format!("the call to move is in {}", frames::with_place(caller)));
    }
    if !cause.spans.is_empty() {
        lines.push(format!("during {}", of_spans(&cause.spans)));
    }
    for (heading, sites) in [("labelled", cause.labels.ranked()), ("spawned at", cause.spawned_at.ranked())] {
        let mut listed: Vec<String> =
            sites.iter().take(MAX_NAMED).map(|(name, count)| format!("{} ({count})", short_path(name))).collect();
        if sites.len() > MAX_NAMED {
            listed.push(format!("and {} more", sites.len() - MAX_NAMED));
        }
        if !listed.is_empty() {
            lines.push(format!("{heading} {}", listed.join(", ")));
        }
    }
}

fn add_harm(lines: &mut Vec<String>, cause: &Cause) {
    let Delays { tasks, total_ns, max_ns } = cause.delays();
    if tasks > 0 {
        lines.push(format!(
            "delayed {}, by up to {} and by {} in all",
            counted(tasks, "task"),
            Nanos(max_ns),
            Nanos(total_ns)
        ));
    }
    let mut victims: Vec<_> =
        cause.victims.iter().filter(|(_, delays)| percent(delays.total_ns, total_ns) >= MIN_PERCENT).collect();
    victims.sort_by_key(|(_, delays)| std::cmp::Reverse(delays.total_ns));
    for ((place, label), delays) in victims.into_iter().take(MAX_NAMED) {
        let label = label.as_ref().map(|label| format!(", in {label}")).unwrap_or_default();
        lines.push(format!("  {} woken at {place}{label}", delays.tasks));
    }
    lines.extend(explain_driver(cause.driver_unpolled_ns));
    match cause.all_held_ns.map(|nanos| nanos.min(cause.lengths.total)) {
        Some(0) if cause.driver_unpolled_ns == 0 && tasks == 0 => {
            lines.push("other workers were free meanwhile".into())
        }
        Some(0) | None => {}
        Some(nanos) => lines.push(format!("every worker of its runtime was held for {}", Nanos(nanos))),
    }
}

/// How a poll's whole length divides. The parts add up to it.
pub fn of_parts(poll: &Poll) -> Option<String> {
    let (cpu_ns, blocked_ns) = (poll.cpu_ns?, poll.blocked_ns?);
    let parts =
        [(cpu_ns, "on the CPU".into()), (blocked_ns, "blocked".into()), (poll.starved_ns, poll.shortage.to_string())];
    let shown = parts.iter().filter(|(nanos, _)| percent(*nanos, poll.duration_ns) > 0.0);
    let shown: Vec<String> = shown.map(|(nanos, what)| format!("{} {what}", Nanos(*nanos))).collect();
    (!shown.is_empty()).then(|| shown.join(", "))
}

pub fn of_cause(cause: &Cause, setting: &Setting<'_>) -> Wording {
    let mut details = Vec::new();
    if cause.unfinished > 0 {
        details
            .push(format!("{} unfinished: still running when the recording ended", counted(cause.unfinished, "poll")));
    }
    add_waits(&mut details, cause);
    add_whereabouts(&mut details, cause, setting.own);
    add_harm(&mut details, cause);
    details.extend(setting.coverage.seen_in(&cause.seen.runs));
    if cause.samples > 0 {
        let estimated = if cause.watched > 0 { "; lengths are estimates, from watching the workers" } else { "" };
        details.push(format!("rests on {}{estimated}", counted(cause.samples, "sample")));
    }

    let at_least = if cause.unfinished > 0 { "at least " } else { "" };
    let delayed = match cause.delays().tasks {
        0 => String::new(),
        tasks => format!(", and delayed {}", counted(tasks, "task")),
    };
    let (time, polls) = (Nanos(cause.lengths.total), counted(cause.lengths.count, "poll"));
    Wording {
        headline: heading(cause),
        figures: Some(figures(cause, Some(setting.long_poll_ns))),
        details,
        stack: cause.stack.iter().flat_map(|(stack, index)| frames::folded_lines(stack, *index, setting.own)).collect(),
        cost: vec![format!("It held a worker for {at_least}{time} in {polls}{delayed}.")],
        advice: cause.key.has_stack.then(|| advice(cause)),
    }
}
