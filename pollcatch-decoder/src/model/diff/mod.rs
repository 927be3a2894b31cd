//! Compares two sets of recordings, finding by finding. It calls a change only when a rerun would not have given it.

mod causes;
mod change;
mod side;
mod waits;

pub use change::{Change, Compared};
pub use side::Side;

use pollcatch_analysis::text::Nanos;
use serde::Serialize;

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
    /// Only those that have changed.
    pub awaits: Vec<Compared>,
    /// The busy time, if either side has any.
    pub runtime: Vec<Compared>,
    /// Whether the old recording is too short to show that a cause is new.
    #[serde(skip)]
    pub is_old_too_short: bool,
}

/// "Causes: 1 new, 2 same."
fn count_changes(name: &str, all: &[Compared]) -> Option<String> {
    let counts: Vec<String> =
        all.chunk_by(|a, b| a.word() == b.word()).map(|same| format!("{} {}", same.len(), same[0].word())).collect();
    (!counts.is_empty()).then(|| format!("{name}: {}.", counts.join(", ")))
}

impl Diff {
    pub fn new(old: &Side, new: &Side) -> Diff {
        let thresholds = [old, new].map(|side| side.observed.threshold_ns);
        let threshold = thresholds[0].max(thresholds[1]) as f64;
        let sorted = |mut all: Vec<Compared>| {
            all.sort_by_key(|compared| (compared.change, compared.undecided));
            all
        };
        let causes = sorted(causes::compare_causes(old, new, threshold));
        let waits = sorted(waits::compare_waits(old, new, threshold));
        let mut awaits = sorted(waits::compare_awaits(old, new, threshold));
        awaits.retain(|it| waits.iter().all(|known| (&known.function, known.line) != (&it.function, it.line)));
        let runtime = Vec::from_iter(causes::compare_busy(old, new));

        let (mut alerts, mut header) = (Vec::new(), Vec::new());
        for (name, side) in [("old", old), ("new", new)] {
            let coverage = &side.reading.coverage;
            let traffic =
                side.polls_per_second().map(|rate| format!(", with {rate:.0} polls a second")).unwrap_or_default();
            let unwatched = side.reading.unseen_awaits().map(|unwatched| format!(" {unwatched}")).unwrap_or_default();
            header.push(format!("The {name} recording lasts {}{traffic}.{unwatched}", Nanos(coverage.recorded_ns)));
            for line in coverage.blind_spots().into_iter().chain(coverage.explain_no_polls()).chain(coverage.losses()) {
                alerts.push(format!("In the {name} recording: {line}"));
            }
        }
        if thresholds[0] != thresholds[1] {
            let [before, after] = thresholds.map(Nanos);
            alerts
                .push(format!("The thresholds differ, {before} and {after}, so shorter polls show on one side only."));
        }
        let lists = [("Causes", &causes), ("Waits", &waits), ("Awaits", &awaits), ("Busy time", &runtime)];
        let mut verdict = lists.iter().filter_map(|(name, all)| count_changes(name, all)).collect::<Vec<_>>().join(" ");
        if verdict.is_empty() {
            let has_profiles = old.reading.no_profile().or(new.reading.no_profile()).is_none();
            verdict = format!(
                "Neither recording has a cause{}.",
                if has_profiles { ", and no await has changed" } else { "" }
            );
        }
        Diff {
            verdict,
            alerts,
            header,
            old_polls_per_second: old.polls_per_second(),
            new_polls_per_second: new.polls_per_second(),
            old_recorded_ns: old.reading.coverage.recorded_ns,
            new_recorded_ns: new.reading.coverage.recorded_ns,
            is_old_too_short: !old.is_long_beside(new)
                && causes.iter().any(|cause| cause.undecided && cause.old.is_none()),
            causes,
            waits,
            awaits,
            runtime,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Compared> {
        [&self.causes, &self.waits, &self.awaits, &self.runtime].into_iter().flatten()
    }
}
