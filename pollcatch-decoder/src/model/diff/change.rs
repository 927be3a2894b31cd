//! How one finding has changed, and whether a rerun could have given that by chance.

use super::side::Side;
use pollcatch_analysis::Lengths;
use pollcatch_analysis::text::Nanos;
use pollcatch_analysis::waits::Place;
use serde::Serialize;
use std::sync::Arc;

/// A machine's own drift is less than this ratio.
const LEAST_RATIO: f64 = 1.5;
/// The standard errors that a difference must exceed.
const LEAST_ERRORS: f64 = 3.5;
/// A cause whose typical poll is within this of the threshold crosses it or not by chance.
pub(super) const CLEAR_OF_THRESHOLD: f64 = 1.3;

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

#[derive(Debug, Serialize)]
pub struct Figures {
    pub count: u64,
    pub per_minute: f64,
    pub p50_ns: u64,
    pub max_ns: u64,
    pub p99_ns: u64,
    pub total_ns: u64,
    /// The same in words.
    pub text: String,
}

impl Figures {
    pub(super) fn new(lengths: &Lengths, side: &Side, noun: &str) -> Figures {
        let (count, all) = (lengths.count, lengths.percentiles().unwrap_or_default());
        let per_minute = count as f64 * 60.0 / side.seconds();
        let text = format!("{per_minute:.1} {noun}s a minute, typically of {}", Nanos(all.p50));
        Figures { count, per_minute, p50_ns: all.p50, p99_ns: all.p99, max_ns: all.max, total_ns: all.total, text }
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
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub place: Option<String>,
    pub old: Option<Figures>,
    pub new: Option<Figures>,
}

impl Compared {
    /// It has not changed, and has no figures yet.
    pub(super) fn new(id: String, title: String, place: Option<&Place>) -> Compared {
        Compared {
            id,
            function: place.map(|place| place.function.clone()),
            change: Change::Same,
            undecided: false,
            note: None,
            title,
            file: place.and_then(|place| place.file.clone()),
            line: place.and_then(|place| place.line),
            place: place.and_then(Place::location),
            old: None,
            new: None,
        }
    }

    /// Sets the change and the figures. An improvement stands only if the new side could have shown the fault.
    pub(super) fn with(
        self,
        change: Change,
        [before, after]: [Option<Figures>; 2],
        old: &Side,
        new: &Side,
    ) -> Compared {
        let (change, note) = match (change, new.alibi(old)) {
            (Change::Gone | Change::Better, Some(alibi)) => (Change::Same, Some(alibi.into())),
            (Change::Same, _) if before.is_none() || after.is_none() => (change, Some("too little to tell".into())),
            _ => (change, None),
        };
        Compared { change, undecided: note.is_some(), note, old: before, new: after, ..self }
    }

    pub fn is_regression(&self) -> bool {
        matches!(self.change, Change::New | Change::Worse)
    }

    pub fn word(&self) -> &'static str {
        if self.undecided {
            "unsure"
        } else {
            ["new", "worse", "moved", "gone", "better", "same"][self.change as usize]
        }
    }
}

/// Which way an amount has moved, if it has. Each side is an estimate and its variance.
fn moved((old, old_variance): (f64, f64), (new, new_variance): (f64, f64)) -> Option<Change> {
    let is_clear = (new - old).abs() > LEAST_ERRORS * (old_variance + new_variance).sqrt()
        && old.max(new) >= old.min(new) * LEAST_RATIO;
    is_clear.then_some(if new > old { Change::Worse } else { Change::Better })
}

pub(super) fn median(lengths: &Lengths) -> f64 {
    lengths.percentiles().unwrap_or_default().p50 as f64
}

pub(super) fn compare(old: (&Lengths, &Side), new: (&Lengths, &Side), threshold: f64) -> Change {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn change((old_count, old_ms): (u64, u64), (new_count, new_ms): (u64, u64)) -> Change {
        let mut side = Side { reading: Default::default(), observed: Default::default() };
        side.reading.coverage.recorded_ns = 60_000_000_000;
        let [old, new] = [(old_count, old_ms), (new_count, new_ms)].map(|(count, ms)| {
            let mut lengths = Lengths::default();
            lengths.add_many(ms * 1_000_000, count);
            lengths
        });
        compare((&old, &side), (&new, &side), 1e7)
    }

    #[test]
    fn a_change_must_be_large_and_clear_of_chance() {
        assert_eq!(change((100, 50), (300, 50)), Change::Worse);
        assert_eq!(change((100, 50), (100, 20)), Change::Better);
        assert_eq!(change((100, 50), (130, 50)), Change::Same);
        assert_eq!(change((1, 50), (3, 50)), Change::Same);
        assert_eq!(change((100, 11), (300, 11)), Change::Same, "polls near the threshold cross it by chance");
    }
}
