//! The words for tasks that are stuck, that queue, that wait for the blocking pool, or that leak.

use super::wording::{Wording, spread};
use crate::text::{Nanos, counted, time_of_day};
use crate::waits::{AwaitKind, Growth, Involved, Relation, Trouble, WaitEvidence};
use pollcatch_format::Joins;

fn headline(found: &WaitEvidence) -> String {
    let (what, place, count, longest) = (found.at.what, &found.at.place, found.count, Nanos(found.max_ns));
    match found.trouble {
        _ if found.is_over_limit => format!("a task waited {longest} for {what} at {place}"),
        Trouble::Stuck if found.only_cancelled => {
            format!("for {longest}, all {count} waits for {what} at {place} have been cancelled, and none was woken")
        }
        Trouble::Stuck if count == 1 => format!("1 task has waited {longest} for {what} at {place}, and still does"),
        Trouble::Stuck => format!("{count} tasks have waited up to {longest} for {what} at {place}, and still do"),
        Trouble::Queue => format!("{} for {what} at {place}", counted(count, "wait")),
        Trouble::Pool if found.knows_jobs => {
            format!("{} waited for a thread of the blocking pool, which was full of {place}", counted(count, "job"))
        }
        Trouble::Pool => format!("{} waited for a thread of the blocking pool", counted(count, "job")),
        Trouble::Leak if found.at.joins == Joins::Unwakeable => {
            format!("{} of {place} have no waker left, so they can never end", counted(count, "task"))
        }
        Trouble::Leak => format!("{} are parked at {place}, and their number keeps growing", counted(count, "task")),
    }
}

fn holder(found: &WaitEvidence) -> &'static str {
    if found.at.kind == AwaitKind::Room { "the reader" } else { "the holder" }
}

fn of_involved(Involved { relation, place }: &Involved, found: &WaitEvidence) -> String {
    match *relation {
        Relation::LikelyHolder => format!("likely held by a task that now waits at {place}"),
        Relation::SameTask => format!("it went to the same task, for the await in {place}"),
        Relation::TookBefore => format!("they seem to hold one already, which they took at {place}"),
        Relation::Behind { tasks } => format!("behind them: {} at {place}", counted(tasks, "task")),
        Relation::HeldOver => format!("meanwhile {} awaited at {place}", holder(found)),
        Relation::Releaser if found.at.kind == AwaitKind::Room => format!("read by {place}"),
        Relation::Releaser => format!("released by {place}"),
        Relation::LastReleaser { ago_ns } => format!("last released by {place}, {} earlier", Nanos(ago_ns)),
        Relation::AlsoStuck { what } => format!("also stuck: {place}, for {what}"),
        Relation::PoolThreads => format!("its threads were in {place}"),
        Relation::JobAwaited => format!("jobs that had a thread were awaited at {place}"),
        Relation::JobQueued { longest_ns } => format!("{place} waited up to {}", Nanos(longest_ns)),
    }
}

fn advice(found: &WaitEvidence) -> &'static str {
    let has = |relation: Relation| found.involved.iter().any(|other| other.relation == relation);
    match (found.trouble, found.at.kind) {
        (Trouble::Leak, _) if found.at.joins == Joins::Unwakeable => {
            "Return from these tasks in place of awaiting `pending()`. A future that returns `Pending` must first store its waker."
        }
        (Trouble::Leak, _) => {
            "End these tasks when their work is over: abort their `JoinHandle`s, keep them in a `JoinSet`, or return when their peer has gone."
        }
        (Trouble::Pool, _) => {
            "Let fewer of those jobs run at once, with a `Semaphore` around `spawn_blocking`, or make them shorter."
        }
        (Trouble::Stuck, _) if found.usual_ns.is_some() => {
            "Give this await a timeout, and find out why its answer does not come."
        }
        (Trouble::Stuck, _) if has(Relation::TookBefore) => {
            "Tasks that hold one wait for a second, so the pool never refills. Pass the first one down to this line."
        }
        (Trouble::Stuck, AwaitKind::Lock) if has(Relation::SameTask) => {
            "The task itself has the lock, in a guard or in a future that it no longer polls. Drop that before it waits again, or spawn that future."
        }
        (Trouble::Stuck, AwaitKind::Lock) if has(Relation::LikelyHolder) => {
            "Drop the guard before that await. If that await needs one of these tasks, it is a deadlock."
        }
        (Trouble::Stuck, AwaitKind::Lock) => {
            "Find the guard that is not dropped: one that this task holds itself, or one held over an await that does not end."
        }
        (Trouble::Stuck, AwaitKind::Room) => {
            "Nothing reads the channel. If its reader waits for this task, read and send in one `select!`; if it is slow, use `try_send` or a timeout."
        }
        (Trouble::Stuck, _) if found.at.is_untold => "Build with lines, to learn which it is and at which await.",
        (Trouble::Stuck, _) => "Every permit is held. Give those that hold one a timeout, or raise the limit.",
        (Trouble::Queue, AwaitKind::Lock) if has(Relation::HeldOver) => {
            "Drop the guard before that await, or split the lock so that these tasks do not share it."
        }
        (Trouble::Queue, AwaitKind::Lock) => {
            "Hold the lock for less time, or split it so that these tasks do not share it."
        }
        (Trouble::Queue, AwaitKind::Room) => {
            "Nothing, if the producer is meant to wait for its reader. Otherwise make the reader faster."
        }
        (Trouble::Queue, _) => "Raise the limit, or hold each permit for less time.",
    }
}

fn of_growth(Growth { from, to, within_ns, end_unix_ns }: Growth) -> String {
    let (start, end) = (time_of_day(end_unix_ns.saturating_sub_unsigned(within_ns)), time_of_day(end_unix_ns));
    let per_second = to.saturating_sub(from) as f64 * 1e9 / within_ns.max(1) as f64;
    let rate = if per_second >= 10.0 {
        format!("{per_second:.0} a second")
    } else {
        format!("{:.0} an hour", per_second * 3600.0)
    };
    format!("grew from {from} at {start} to {to} at {end} UTC, by {rate}")
}

pub fn of_waits(found: &WaitEvidence) -> Wording {
    let headline = headline(found);
    let (mut details, mut cost) = (Vec::new(), vec![format!("{headline}.")]);
    if found.lengths.count > 0 {
        details.push(format!("waited {} in all; {}", Nanos(found.lengths.total), spread(&found.lengths)));
        cost.push(format!("They took {} in all, and up to {}.", Nanos(found.total_ns), Nanos(found.max_ns)));
    }
    if let Some(usual_ns) = found.usual_ns {
        details.push(format!("the waits that have ended there took up to {}", Nanos(usual_ns)));
        cost.push(format!("The waits that have ended there took up to {}.", Nanos(usual_ns)));
    }
    if let Some(growth) = found.growth {
        details.push(format!("their number {}; they wait for {}", of_growth(growth), found.at.what));
        cost.push(format!("Their number {}.", of_growth(growth)));
        if found.at.woken > 0 {
            details.push(format!(
                "{} of them had been woken, so the list of parked tasks leaves those out",
                found.at.woken
            ));
        }
    }
    if found.trouble != Trouble::Pool {
        details.extend(found.at.call_chain());
    }
    details.extend(found.involved.iter().map(|other| of_involved(other, found)));

    // The advice may speak of the holder's await.
    let place_of = |relation: Relation| Some(&found.involved.iter().find(|other| other.relation == relation)?.place);
    if let Some(place) = place_of(Relation::HeldOver) {
        cost.push(format!("Meanwhile {} awaited at {place}.", holder(found)));
    } else if let Some(place) = place_of(Relation::TookBefore) {
        cost.push(format!("They seem to hold one already, which they took at {place}."));
    } else if let Some(place) = place_of(Relation::LikelyHolder) {
        cost.push(format!("It is likely held by a task that now waits at {place}."));
    }
    Wording { headline, details, cost, advice: Some(advice(found)), ..Wording::default() }
}
