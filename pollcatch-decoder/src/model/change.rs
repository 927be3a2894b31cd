//! Compares two sets of recordings, cause by cause. It calls a change only when a rerun would not have given it.

use super::cause::CauseJson;
use crate::polls::Reading;
use pollcatch_analysis::Lengths;
use pollcatch_analysis::causes::{Cause, Summary};
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::{Finding, FindingKind, Queue};
use serde::Serialize;
use std::sync::Arc;

/// A machine's own drift is less than this ratio.
const LEAST_RATIO: f64 = 1.5;
/// The standard errors that a difference must exceed.
const LEAST_ERRORS: f64 = 3.5;
/// A cause whose typical poll is within this of the threshold crosses it or not by chance.
const CLEAR_OF_THRESHOLD: f64 = 1.3;
/// A few polls of a cause that the other side lacks prove nothing, unless they exceed the threshold by this many in all.
const BLATANT_THRESHOLDS: f64 = 10.0;
/// A side with under one part in this of the other's length or traffic cannot show that a cause is absent.
const COMPARABLE_PARTS: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    New,
    Worse,
    /// It no longer blocks, but tasks now wait as long at an await.
    Moved,
    Gone,
    Better,
    Same,
}

/// One of the two sets.
pub struct Side {
    pub reading: Reading,
    pub summary: Summary,
}

impl Side {
    fn seconds(&self) -> f64 {
        let coverage = &self.reading.coverage;
        let length = |period: Option<(i64, i64)>| period.map_or(1, |(start, end)| end.abs_diff(start).max(1)) as f64;
        // The share of the period that a filter keeps.
        (coverage.recorded_ns as f64 / 1e9 * length(self.reading.period) / length(coverage.period)).max(1e-3)
    }

    /// Whether it is long enough to show what the other does.
    fn is_long_beside(&self, other: &Side) -> bool {
        self.seconds() >= other.seconds() / COMPARABLE_PARTS
    }

    fn polls_per_second(&self) -> Option<f64> {
        let coverage = &self.reading.coverage;
        (coverage.polls_seen.tasks > 0 || coverage.workers_watched == 0)
            .then(|| coverage.polls_seen.total() as f64 * 1e9 / coverage.recorded_ns.max(1) as f64)
    }

    /// Why the absence of a cause from this side proves nothing, if it does not.
    fn alibi(&self, old: &Side) -> Option<&'static str> {
        let is_stuck = |side: &Side| {
            !side.summary.stuck.is_empty()
                || side.reading.findings.iter().any(|found| found.finding == FindingKind::Stuck)
        };
        let rates = self.polls_per_second().zip(old.polls_per_second());
        // A fix can shorten a run, so it is idle only if it has fewer polls both in all and for its time.
        let has_few = (self.reading.coverage.polls_seen.total() as f64)
            < old.reading.coverage.polls_seen.total() as f64 / COMPARABLE_PARTS;
        match () {
            () if is_stuck(self) && !is_stuck(old) => Some("the new recording ends in a hang, which fixes nothing"),
            () if has_few && rates.is_some_and(|(new, old)| new < old / COMPARABLE_PARTS) => {
                Some("the new recording has far less traffic")
            }
            () => None,
        }
    }

    /// The waits with this id, whether or not they are long enough to be a finding.
    fn wait(&self, id: &str) -> Option<Finding> {
        let queues = self.reading.waits.queues.values().filter(|queue| queue.lengths.count > 0).map(Queue::finding);
        self.reading.findings.iter().cloned().chain(queues).find(|found| found.id() == id)
    }

    /// The polls of tasks and of wrapped futures, which measure the load if they are counted at all.
    fn load(&self) -> Option<f64> {
        let polls = self.reading.coverage.polls_seen;
        Some((polls.total() - polls.roots.min(polls.total())) as f64).filter(|&polls| polls >= 100.0)
    }
}

#[derive(Debug, Serialize)]
pub struct Figures {
    pub count: u64,
    pub per_minute: f64,
    pub p50_ns: u64,
    max_ns: u64,
    pub total_ns: u64,
    /// The same in words.
    text: String,
}

impl Figures {
    fn new(lengths: &Lengths, side: &Side, noun: &str) -> Figures {
        let (count, all) = (lengths.count, lengths.percentiles().unwrap_or_default());
        let per_minute = count as f64 * 60.0 / side.seconds();
        let text = format!("{per_minute:.1} {noun}s a minute, typically of {}", Nanos(all.p50));
        Figures { count, per_minute, p50_ns: all.p50, max_ns: all.max, total_ns: all.total, text }
    }

    fn of_wait(found: &Finding, side: &Side) -> Figures {
        let figures = Figures::new(&found.lengths, side, "wait");
        let text = match found.finding {
            FindingKind::Stuck => format!("{} stuck, for up to {}", counted(found.count, "task"), Nanos(found.max_ns)),
            FindingKind::Leak => format!("{}, and growing", counted(found.count, "task")),
            FindingKind::Queue | FindingKind::Pool => return figures,
        };
        Figures { count: found.count, max_ns: found.max_ns, total_ns: found.total_ns, text, ..figures }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Debug, Serialize)]
pub struct Compared {
    pub id: String,
    pub function: Option<String>,
    pub change: Change,
    /// Whether only one side has it, and yet that may be chance. It is then `Same`.
    pub undecided: bool,
    /// Why it is undecided, or where it has moved to.
    pub note: Option<String>,
    pub title: String,
    file: Option<Arc<str>>,
    line: Option<u32>,
    pub place: Option<String>,
    pub old: Option<Figures>,
    pub new: Option<Figures>,
}

impl Compared {
    pub fn word(&self) -> &'static str {
        if self.undecided {
            "unsure"
        } else {
            ["new", "worse", "moved", "gone", "better", "same"][self.change as usize]
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub verdict: String,
    /// What makes the two hard to compare.
    pub alerts: Vec<String>,
    /// The length and the traffic of each side, in words.
    pub header: Vec<String>,
    old_polls_per_second: Option<f64>,
    new_polls_per_second: Option<f64>,
    old_recorded_ns: u64,
    new_recorded_ns: u64,
    pub causes: Vec<Compared>,
    pub waits: Vec<Compared>,
    /// Whether the old recording is too short to show that a cause is new.
    #[serde(skip)]
    pub is_old_too_short: bool,
}

/// Which way an amount has moved, if it has. Each side is an estimate and its variance.
fn moved((old, old_variance): (f64, f64), (new, new_variance): (f64, f64)) -> Option<Change> {
    let is_clear = (new - old).abs() > LEAST_ERRORS * (old_variance + new_variance).sqrt()
        && old.max(new) >= old.min(new) * LEAST_RATIO;
    is_clear.then_some(if new > old { Change::Worse } else { Change::Better })
}

fn median(lengths: &Lengths) -> f64 {
    lengths.percentiles().unwrap_or_default().p50 as f64
}

fn compare(old: (&Lengths, &Side), new: (&Lengths, &Side), threshold: f64) -> Change {
    // Polls come at random, so the variance of their sum is the sum of their squares.
    let cost = |lengths: &Lengths, exposure: f64| (lengths.total as f64 / exposure, lengths.squares / exposure.powi(2));
    let by_time = moved(cost(old.0, old.1.seconds()), cost(new.0, new.1.seconds()));
    // More load gives more long polls, so where the load is known the change must hold for that too.
    let by_load = old
        .1
        .load()
        .zip(new.1.load())
        .map_or(by_time, |(before, after)| moved(cost(old.0, before), cost(new.0, after)));
    let by_rate =
        by_time.filter(|_| by_time == by_load && median(old.0).max(median(new.0)) >= threshold * CLEAR_OF_THRESHOLD);

    let typical = |lengths: &Lengths| {
        let (count, mean) = (lengths.count as f64, lengths.total as f64 / lengths.count as f64);
        // With few polls their spread is not known, so it is taken to be at least a tenth.
        (median(lengths), (lengths.squares / count - mean * mean).max((mean / 10.0).powi(2)) / count)
    };
    let by_length = moved(typical(old.0), typical(new.0)).filter(|_| old.0.count.min(new.0.count) >= 3);
    by_rate.or(by_length).unwrap_or(Change::Same)
}

/// Whether a cause that only one side has would have shown on the other.
fn would_have_shown(cause: &Cause, its: &Side, other: &Side, threshold: f64) -> bool {
    let chance = (its.seconds() / (its.seconds() + other.seconds())).powf(cause.lengths.count as f64);
    let is_clear = median(&cause.lengths) >= threshold * CLEAR_OF_THRESHOLD;
    if !cause.key.is_own() {
        let total = pollcatch_analysis::sum(its.summary.causes.iter().map(|cause| cause.lengths.total));
        return is_clear && chance < 0.001 && cause.lengths.total >= total / 50;
    }
    // A hiccup of the machine's makes no function of the program's wait for several thresholds.
    let excess = cause.lengths.total as f64 - threshold * cause.lengths.count as f64;
    let is_blatant =
        excess >= threshold * BLATANT_THRESHOLDS && (cause.lengths.count >= 3 || cause.waits.heaviest().is_some());
    (is_clear && chance < 0.01) || (is_blatant && other.is_long_beside(its))
}

/// An improvement stands only if the new side could have shown the fault. Returns the change, and why it is undecided.
fn vouched(change: Change, is_on_both: bool, old: &Side, new: &Side) -> (Change, Option<String>) {
    match (change, new.alibi(old)) {
        (Change::Gone | Change::Better, Some(alibi)) => (Change::Same, Some(alibi.into())),
        (Change::Same, _) if !is_on_both => (change, Some("too little to tell".into())),
        _ => (change, None),
    }
}

/// The await at which tasks now lose about the time that they lost in this cause, if there is one.
fn successor<'a>(cause: &Cause, old: &Side, new: &'a Side) -> Option<&'a Finding> {
    let function = &cause.key.culprit.as_ref()?.function;
    new.reading.findings.iter().filter(|found| found.is_alarm && found.finding != FindingKind::Leak).find(|found| {
        let is_there = found
            .others
            .iter()
            .map(|other| &other.place)
            .chain([&found.at.place])
            .chain(&found.at.callers)
            .any(|place| place.function == *function);
        let before = old.wait(&found.id()).map_or(0, |before| before.total_ns) as f64 / old.seconds();
        is_there && found.total_ns as f64 / new.seconds() - before >= cause.lengths.total as f64 / old.seconds() / 2.0
    })
}

fn compare_waits(old: &Side, new: &Side, threshold: f64) -> Vec<Compared> {
    let mut seen = std::collections::BTreeSet::new();
    let all = new
        .reading
        .findings
        .iter()
        .chain(&old.reading.findings)
        .filter(|found| found.is_alarm && seen.insert(found.id()));
    let compared = |found: &Finding| {
        let (id, place) = (found.id(), &found.at.place);
        let [before, after] = [old, new].map(|side| side.wait(&id));
        let is_finding = |side: &Side| side.reading.findings.iter().any(|found| found.id() == id);
        let change = match (&before, &after) {
            (Some(before), Some(after)) if before.lengths.count.min(after.lengths.count) > 0 => {
                match compare((&before.lengths, old), (&after.lengths, new), threshold) {
                    Change::Worse if !is_finding(old) => Change::New,
                    Change::Better if !is_finding(new) => Change::Gone,
                    change => change,
                }
            }
            (None, _) if old.reading.no_awaits().is_none() => Change::New,
            (_, None) if new.reading.unseen_awaits().is_none() => Change::Gone,
            _ => Change::Same,
        };
        let (change, note) = vouched(change, before.is_some() && after.is_some(), old, new);
        Compared {
            id,
            function: Some(place.function.clone()),
            change,
            undecided: note.is_some(),
            note,
            title: format!("{}, for {}: {}", found.finding.key(), found.at.what, place.function),
            file: place.file.clone(),
            line: place.line,
            place: place.location(),
            old: before.map(|found| Figures::of_wait(&found, old)),
            new: after.map(|found| Figures::of_wait(&found, new)),
        }
    };
    all.map(compared).collect()
}

impl Diff {
    pub fn new(old: &Side, new: &Side, own: &[String]) -> Diff {
        let thresholds = [old, new].map(|side| side.reading.coverage.threshold_ns.unwrap_or(0));
        let threshold = thresholds[0].max(thresholds[1]) as f64;
        // An `async` block's id depends on what it was seen to call, so its line is tried too.
        let find = |side: &'_ Side, cause: &Cause| {
            let place =
                |cause: &Cause| cause.key.culprit.as_ref().map(|culprit| culprit.function.clone()).zip(cause.line());
            let (all, id) = (&side.summary.causes, cause.key.id());
            let is_at_line =
                |other: &Cause| cause.key.is_own() && place(other).is_some() && place(other) == place(cause);
            all.iter().position(|other| other.key.id() == id).or_else(|| all.iter().position(is_at_line))
        };
        let only_old = old.summary.causes.iter().filter(|cause| find(new, cause).is_none());
        let compared = |cause: &Cause| {
            let json = CauseJson::new(cause, own, &Default::default(), 0);
            let [before, after] =
                [old, new].map(|side| find(side, cause).map(|index| (&side.summary.causes[index], side)));
            let change = match (before, after) {
                (Some(before), Some(after)) => compare((&before.0.lengths, old), (&after.0.lengths, new), threshold),
                (None, _) if would_have_shown(cause, new, old, threshold) => Change::New,
                (_, None) if would_have_shown(cause, old, new, threshold) => Change::Gone,
                _ => Change::Same,
            };
            let successor = before
                .filter(|_| after.is_none() || change == Change::Better)
                .and_then(|(cause, _)| successor(cause, old, new));
            let (change, note) = match successor {
                Some(found) => (
                    Change::Moved,
                    Some(format!("that is no fix: tasks now wait as long for {} at {}", found.at.what, found.at.place)),
                ),
                None => vouched(change, before.is_some() && after.is_some(), old, new),
            };
            let figures = |(cause, side): (&Cause, &Side)| Figures::new(&cause.lengths, side, "poll");
            let CauseJson { id, function, title, file, line, place, .. } = json;
            Compared {
                id,
                function,
                change,
                undecided: change == Change::Same && note.is_some(),
                note,
                title,
                file,
                line,
                place,
                old: before.map(figures),
                new: after.map(figures),
            }
        };
        let mut causes: Vec<Compared> = new.summary.causes.iter().chain(only_old).map(compared).collect();
        let mut waits = compare_waits(old, new, threshold);
        [&mut causes, &mut waits].into_iter().for_each(|all| all.sort_by_key(|cause| (cause.change, cause.undecided)));

        let mut alerts = Vec::new();
        let mut header = Vec::new();
        for (name, side) in [("old", old), ("new", new)] {
            let (coverage, traffic) = (
                &side.reading.coverage,
                side.polls_per_second().map(|rate| format!(", with {rate:.0} polls a second")),
            );
            let unwatched = side.reading.unseen_awaits().map(|unwatched| format!(" {unwatched}"));
            header.push(format!(
                "The {name} recording lasts {}{}.{}",
                Nanos(coverage.recorded_ns),
                traffic.unwrap_or_default(),
                unwatched.unwrap_or_default()
            ));
            let unseen = coverage.summary().pop().filter(|_| !coverage.saw_polls());
            alerts.extend(
                coverage
                    .blind_spots()
                    .into_iter()
                    .chain(unseen)
                    .chain(coverage.losses())
                    .map(|line| format!("In the {name} recording: {line}")),
            );
        }
        if thresholds[0] != thresholds[1] {
            let [before, after] = thresholds.map(Nanos);
            alerts
                .push(format!("The thresholds differ, {before} and {after}, so shorter polls show on one side only."));
        }
        let count = |same: &[Compared]| format!("{} {}", same.len(), same[0].word());
        let counts = [("Causes", &causes), ("Waits", &waits)].into_iter().filter(|(_, all)| !all.is_empty()).map(
            |(name, all)| {
                format!(
                    "{name}: {}.",
                    all.chunk_by(|a, b| a.word() == b.word()).map(count).collect::<Vec<_>>().join(", ")
                )
            },
        );
        let counts: Vec<String> = counts.collect();
        let is_old_too_short =
            !old.is_long_beside(new) && causes.iter().any(|cause| cause.undecided && cause.old.is_none());
        Diff {
            verdict: if counts.is_empty() { "Neither recording has a cause.".into() } else { counts.join(" ") },
            alerts,
            header,
            old_polls_per_second: old.polls_per_second(),
            new_polls_per_second: new.polls_per_second(),
            waits,
            old_recorded_ns: old.reading.coverage.recorded_ns,
            new_recorded_ns: new.reading.coverage.recorded_ns,
            causes,
            is_old_too_short,
        }
    }
}
