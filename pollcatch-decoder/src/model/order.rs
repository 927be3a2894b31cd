//! Puts long polls, waits, a busy runtime and a lack of CPU in one list, by the harm that each did to tasks.

use super::report::Report;
use super::waits::PlaceJson;
use pollcatch_analysis::causes::{Cause, Summary};
use pollcatch_analysis::sum;
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::{Finding, FindingKind, Role};
use serde::Serialize;
use std::cmp::Reverse;

/// A busy runtime has a line to change only if one of the program's took one part in this of its time.
const BUSY_PARTS: u64 = 4;

/// A finding, by its place in one of the report's lists.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "index")]
pub enum Item {
    Cause(usize),
    Wait(usize),
    Busy,
    LackOfCpu,
}

/// Harm is compared only within one of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// It has not ended, so its harm has no bound.
    StuckPoll,
    /// Tasks that are stuck behind a holder that is known, and then any others.
    HeldUp,
    StuckTask,
    Timed,
    /// It costs memory, or throughput that no one line explains.
    Untimed,
    /// Nothing of the program's is known to explain it.
    LackOfCpu,
    NoStack,
    Harmless,
}

fn of_cause(cause: &Cause) -> (Tier, u64) {
    let tier = match () {
        () if !cause.key.has_stack => Tier::NoStack,
        () if cause.unfinished > 0 => Tier::StuckPoll,
        () => Tier::Timed,
    };
    (tier, cause.harm_ns())
}

fn of_wait(found: &Finding, summary: &Summary, recorded_ns: u64) -> (Tier, u64) {
    match found.finding {
        _ if !found.is_alarm => (Tier::Harmless, found.total_ns),
        // In a deadlock, the lock is where the cycle is best broken.
        FindingKind::Stuck if found.others.iter().any(|other| other.role == Role::Holder) => {
            (Tier::HeldUp, found.total_ns)
        }
        FindingKind::Stuck => (Tier::StuckTask, found.total_ns),
        FindingKind::Queue | FindingKind::Pool => (Tier::Timed, found.total_ns),
        // Leaked tasks that are still woken take the workers for the whole time, and make the polls that wake them long.
        FindingKind::Leak if found.at.active.saturating_mul(2) > found.count => {
            let their_delays = summary
                .causes
                .iter()
                .flat_map(|cause| &cause.victims)
                .filter(|((place, _), _)| *place == found.at.place);
            let busy = summary.busy.iter().map(|place| place.lengths.total);
            (Tier::Timed, sum(their_delays.map(|(_, delays)| delays.total_ns).chain(busy).chain([recorded_ns])))
        }
        FindingKind::Leak => (Tier::Untimed, found.count),
    }
}

/// The program's own place that took most of the busy time, if that is much of it.
fn busy_place(summary: &Summary) -> Option<usize> {
    let total = sum(summary.busy.iter().map(|place| place.lengths.total));
    summary.busy.iter().position(|place| place.key.is_own() && place.lengths.total >= total / BUSY_PARTS)
}

/// The report's findings, the worst first.
pub fn order(report: &Report, summary: &Summary, waits: &[Finding], recorded_ns: u64) -> Vec<Item> {
    let causes = summary.causes.iter().enumerate().map(|(index, cause)| (of_cause(cause), Item::Cause(index)));
    let waits =
        waits.iter().enumerate().map(|(index, found)| (of_wait(found, summary, recorded_ns), Item::Wait(index)));
    let busy = busy_place(summary).map_or((Tier::Untimed, 0), |index| (Tier::Timed, summary.busy[index].lengths.total));
    let busy = report.busy.iter().map(|_| (busy, Item::Busy));
    let lack = report.lack_of_cpu.iter().map(|lack| ((Tier::LackOfCpu, lack.total_ns), Item::LackOfCpu));
    let mut all: Vec<((Tier, u64), Item)> = causes.chain(waits).chain(busy).chain(lack).collect();
    all.sort_by_key(|&((tier, harm), _)| (tier, Reverse(harm)));
    all.into_iter().map(|(_, item)| item).collect()
}

/// What to change first, and the lines that say so: where, what it cost, and the fix.
pub fn lead(report: &Report, summary: &Summary) -> (Option<PlaceJson>, Vec<String>) {
    let (place, location, cost, fix) = match report.findings.first() {
        Some(&Item::Cause(index)) if summary.causes[index].key.has_stack => {
            let cause = &report.causes[index];
            let delayed =
                (cause.victims.tasks > 0).then(|| format!(", and delayed {}", counted(cause.victims.tasks, "task")));
            let at_least = if cause.unfinished > 0 { "at least " } else { "" };
            let cost =
                format!("It held a worker for {at_least}{} in {}", Nanos(cause.total_ns), counted(cause.count, "poll"));
            (cause.to_place(), cause.heading(), vec![cost + &delayed.unwrap_or_default()], cause.advice)
        }
        Some(&Item::Wait(index)) if report.waits[index].alarm => {
            let wait = &report.waits[index];
            let (total, most) = (Nanos(wait.total_ns), Nanos(wait.max_ns));
            let time = wait.p50_ns.map(|_| format!("They took {total} in all, and up to {most}"));
            // The advice may speak of the holder's await.
            let after = |start: &str| wait.details.iter().find_map(|detail| detail.strip_prefix(start));
            let holder = after("meanwhile").map(|rest| format!("Meanwhile{rest}"));
            let holder = holder.or_else(|| after("likely held").map(|rest| format!("It is likely held{rest}")));
            let cost = [Some(wait.headline.clone()), time, holder].into_iter().flatten().collect();
            (wait.place.clone(), wait.place.to_string(), cost, wait.advice)
        }
        Some(Item::Busy) => {
            let Some((busy, index)) = report.busy.as_ref().zip(busy_place(summary)) else { return (None, Vec::new()) };
            let place = &busy.places[index];
            (
                place.to_place(),
                place.heading(),
                vec![format!("Its short polls kept a worker from resting for {}", Nanos(place.total_ns))],
                busy.advice,
            )
        }
        _ => return (None, Vec::new()),
    };
    let cost = cost.into_iter().map(|sentence| format!("{sentence}."));
    (Some(place), [format!("Change first: {location}")].into_iter().chain(cost).chain([fix.into()]).collect())
}
