//! Compares two sets of recordings, cause by cause. It calls a change only when a rerun would not have given it.

use super::cause::CauseJson;
use crate::polls::Reading;
use pollcatch_report::causes::{Cause, Summary};
use pollcatch_report::text::Nanos;
use serde::Serialize;
use std::sync::Arc;

/// A machine's own drift is less than this ratio.
const LEAST_RATIO: f64 = 1.5;
/// The standard errors that a difference must exceed.
const LEAST_ERRORS: f64 = 3.5;
/// A cause whose typical poll is within this of the threshold crosses it or not by chance.
const CLEAR_OF_THRESHOLD: f64 = 1.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    New,
    Worse,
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
        self.seconds() >= other.seconds() / 3.0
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
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.1} polls a minute, typically of {}", self.per_minute, Nanos(self.p50_ns))
    }
}

#[derive(Debug, Serialize)]
pub struct Compared {
    pub id: String,
    pub function: Option<String>,
    pub change: Change,
    /// Whether only one side has it, and yet that may be chance. It is then `Same`.
    pub undecided: bool,
    pub title: String,
    file: Option<Arc<str>>,
    line: Option<u32>,
    pub place: Option<String>,
    pub old: Option<Figures>,
    pub new: Option<Figures>,
}

impl Compared {
    pub fn word(&self) -> &'static str {
        if self.undecided { "unsure" } else { ["new", "worse", "gone", "better", "same"][self.change as usize] }
    }
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub verdict: String,
    /// What makes the two hard to compare.
    pub alerts: Vec<String>,
    old_recorded_ns: u64,
    new_recorded_ns: u64,
    pub causes: Vec<Compared>,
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

fn median(cause: &Cause) -> f64 {
    cause.lengths.percentiles().unwrap_or_default().p50 as f64
}

fn compare(old: (&Cause, &Side), new: (&Cause, &Side), threshold: f64) -> Change {
    // Polls come at random, so the variance of their sum is the sum of their squares.
    let cost = |cause: &Cause, exposure: f64| {
        (cause.lengths.total as f64 / exposure, cause.lengths.squares / exposure.powi(2))
    };
    let by_time = moved(cost(old.0, old.1.seconds()), cost(new.0, new.1.seconds()));
    // More load gives more long polls, so where the load is known the change must hold for that too.
    let by_load = old
        .1
        .load()
        .zip(new.1.load())
        .map_or(by_time, |(before, after)| moved(cost(old.0, before), cost(new.0, after)));
    let by_rate =
        by_time.filter(|_| by_time == by_load && median(old.0).max(median(new.0)) >= threshold * CLEAR_OF_THRESHOLD);

    let typical = |cause: &Cause| {
        let (count, mean) = (cause.lengths.count as f64, cause.lengths.total as f64 / cause.lengths.count as f64);
        // With few polls their spread is not known, so it is taken to be at least a tenth.
        (median(cause), (cause.lengths.squares / count - mean * mean).max((mean / 10.0).powi(2)) / count)
    };
    let by_length = moved(typical(old.0), typical(new.0)).filter(|_| old.0.lengths.count.min(new.0.lengths.count) >= 3);
    by_rate.or(by_length).unwrap_or(Change::Same)
}

/// Whether a cause that only one side has would have shown on the other.
fn would_have_shown(cause: &Cause, its: &Side, other: &Side, threshold: f64) -> bool {
    let chance = (its.seconds() / (its.seconds() + other.seconds())).powf(cause.lengths.count as f64);
    let is_clear = median(cause) >= threshold * CLEAR_OF_THRESHOLD;
    if !cause.key.is_own() {
        let total = pollcatch_report::sum(its.summary.causes.iter().map(|cause| cause.lengths.total));
        return is_clear && chance < 0.001 && cause.lengths.total >= total / 50;
    }
    // A hiccup of the machine's makes no function of the program's wait for several thresholds.
    let is_blatant = median(cause) >= threshold * 3.0 && (cause.lengths.count >= 3 || cause.waits.heaviest().is_some());
    (is_clear && chance < 0.01) || (is_blatant && other.is_long_beside(its))
}

impl Diff {
    pub fn new(old: &Side, new: &Side, own: &[String]) -> Diff {
        let thresholds = [old, new].map(|side| side.reading.coverage.threshold_ns.unwrap_or(0));
        let threshold = thresholds[0].max(thresholds[1]) as f64;
        let find = |side: &'_ Side, id: &str| side.summary.causes.iter().position(|cause| cause.key.id() == id);
        let only_old = old.summary.causes.iter().filter(|cause| find(new, &cause.key.id()).is_none());
        let compared = |cause: &Cause| {
            let json = CauseJson::new(cause, own, 0, 0);
            let [before, after] =
                [old, new].map(|side| find(side, &json.id).map(|index| (&side.summary.causes[index], side)));
            let change = match (before, after) {
                (Some(before), Some(after)) => compare(before, after, threshold),
                (None, _) if would_have_shown(cause, new, old, threshold) => Change::New,
                (_, None) if would_have_shown(cause, old, new, threshold) => Change::Gone,
                _ => Change::Same,
            };
            let figures = |(cause, side): (&Cause, &Side)| {
                let (count, lengths) = (cause.lengths.count, cause.lengths.percentiles().unwrap_or_default());
                Figures {
                    count,
                    per_minute: count as f64 * 60.0 / side.seconds(),
                    p50_ns: lengths.p50,
                    max_ns: lengths.max,
                    total_ns: lengths.total,
                }
            };
            let CauseJson { id, function, title, file, line, place, .. } = json;
            Compared {
                id,
                function,
                change,
                undecided: change == Change::Same && (before.is_none() || after.is_none()),
                title,
                file,
                line,
                place,
                old: before.map(figures),
                new: after.map(figures),
            }
        };
        let mut causes: Vec<Compared> = new.summary.causes.iter().chain(only_old).map(compared).collect();
        causes.sort_by_key(|cause| (cause.change, cause.undecided));

        let mut alerts = Vec::new();
        for (name, coverage) in [("old", &old.reading.coverage), ("new", &new.reading.coverage)] {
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
        let counts: Vec<String> = causes.chunk_by(|a, b| a.word() == b.word()).map(count).collect();
        let is_old_too_short =
            !old.is_long_beside(new) && causes.iter().any(|cause| cause.undecided && cause.old.is_none());
        Diff {
            verdict: if counts.is_empty() {
                "Neither recording has a cause.".into()
            } else {
                format!("Causes: {}.", counts.join(", "))
            },
            alerts,
            old_recorded_ns: old.reading.coverage.recorded_ns,
            new_recorded_ns: new.reading.coverage.recorded_ns,
            causes,
            is_old_too_short,
        }
    }
}
