//! Compares the causes of long polls, and the busy time.

use super::change::{CLEAR_OF_THRESHOLD, Change, Compared, Figures, compare, median};
use super::side::Side;
use pollcatch_analysis::causes::Cause;
use pollcatch_analysis::findings::Finding;
use pollcatch_analysis::text::Nanos;
use pollcatch_analysis::waits::{Trouble, WaitEvidence};

/// A few polls of a cause that the other side lacks prove nothing, unless they exceed the threshold by this many in all.
const BLATANT_THRESHOLDS: f64 = 10.0;
/// The busy time has changed if its share of the run has by this factor, and is this large on one side.
const MIN_BUSY_RATIO: f64 = 3.0;
const MIN_BUSY_SHARE: f64 = 0.2;

/// Whether a cause that only one side has would have shown on the other.
fn would_have_shown(cause: &Cause, its: &Side, other: &Side, threshold: f64) -> bool {
    let chance = (its.seconds() / (its.seconds() + other.seconds())).powf(cause.lengths.count as f64);
    let is_clear = median(&cause.lengths) >= threshold * CLEAR_OF_THRESHOLD;
    if !cause.key.is_own() {
        let total = pollcatch_analysis::sum(its.observed.polls.causes.iter().map(|cause| cause.lengths.total));
        return is_clear && chance < 0.001 && cause.lengths.total >= total / 50;
    }
    // A hiccup of the machine's makes no function of the program's wait for several thresholds.
    let excess = cause.lengths.total as f64 - threshold * cause.lengths.count as f64;
    let is_blatant =
        excess >= threshold * BLATANT_THRESHOLDS && (cause.lengths.count >= 3 || cause.waits.heaviest().is_some());
    (is_clear && chance < 0.01) || (is_blatant && other.is_long_beside(its))
}

/// The await at which tasks now lose about the time that they lost in this cause, if there is one.
fn successor<'a>(cause: &Cause, old: &Side, new: &'a Side) -> Option<&'a WaitEvidence> {
    let function = &cause.key.culprit.as_ref()?.function;
    new.observed.waits.iter().filter(|found| found.is_alarm && found.trouble != Trouble::Leak).find(|found| {
        let is_there = found
            .involved
            .iter()
            .map(|other| &other.place)
            .chain([&found.at.place])
            .chain(&found.at.callers)
            .any(|place| place.function == *function);
        let before = old.wait(&found.id()).map_or(0, |before| before.total_ns) as f64 / old.seconds();
        is_there && found.total_ns as f64 / new.seconds() - before >= cause.lengths.total as f64 / old.seconds() / 2.0
    })
}

/// An `async` block's id depends on what it was seen to call, so its line is tried too.
fn find<'a>(side: &'a Side, cause: &Cause) -> Option<&'a Cause> {
    let (all, id) = (&side.observed.polls.causes, cause.key.id());
    let is_at_line = |other: &&Cause| cause.key.is_own() && cause.line().is_some() && other.place() == cause.place();
    all.iter().find(|other| other.key.id() == id).or_else(|| all.iter().find(is_at_line))
}

pub(super) fn compare_causes(old: &Side, new: &Side, threshold: f64) -> Vec<Compared> {
    let only_old = old.observed.polls.causes.iter().filter(|cause| find(new, cause).is_none());
    let mut all = Vec::new();
    for cause in new.observed.polls.causes.iter().chain(only_old) {
        let (before, after) = (find(old, cause), find(new, cause));
        let change = match (before, after) {
            (Some(before), Some(after)) => compare((&before.lengths, old), (&after.lengths, new), threshold),
            (None, _) if would_have_shown(cause, new, old, threshold) => Change::New,
            (_, None) if would_have_shown(cause, old, new, threshold) => Change::Gone,
            _ => Change::Same,
        };
        let figures =
            [(before, old), (after, new)].map(|(cause, side)| Some(Figures::new(&cause?.lengths, side, "poll")));
        let place = cause.key.culprit.as_ref().map(|_| cause.place());
        let mut compared =
            Compared::new(cause.key.id(), cause.key.title(), place.as_ref()).with(change, figures, old, new);
        if let Some(before) = before.filter(|_| after.is_none() || change == Change::Better)
            && let Some(found) = successor(before, old, new)
        {
            let note = format!("that is no fix: tasks now wait as long for {} at {}", found.at.what, found.at.place);
            (compared.change, compared.undecided, compared.note) = (Change::Moved, false, Some(note));
        }
        all.push(compared);
    }
    all
}

pub(super) fn compare_busy(old: &Side, new: &Side) -> Option<Compared> {
    let [before, after] = [old, new].map(|side| side.observed.busy());
    let finding = Finding::Busy(after.clone().or(before.clone())?);
    let totals =
        [(&before, old), (&after, new)].map(|(busy, side)| (busy.as_ref().map_or(0, |busy| busy.total_ns()), side));
    let [old_share, new_share] = totals.map(|(total_ns, side)| total_ns as f64 / 1e9 / side.seconds());
    let is_clear = |more: f64, less: f64| more >= MIN_BUSY_SHARE.max(less * MIN_BUSY_RATIO);
    let change = match (&before, &after) {
        (None, _) if is_clear(new_share, old_share) => Change::New,
        (_, None) if is_clear(old_share, new_share) => Change::Gone,
        _ if is_clear(new_share, old_share) => Change::Worse,
        _ if is_clear(old_share, new_share) => Change::Better,
        _ => Change::Same,
    };
    let figures = totals.map(|(total_ns, side)| {
        let text = format!("{} without a rest in each second", Nanos((total_ns as f64 / side.seconds()) as u64));
        let per_minute = 60.0 / side.seconds();
        (total_ns > 0).then_some(Figures { count: 1, per_minute, p50_ns: 0, p99_ns: 0, max_ns: 0, total_ns, text })
    });
    Some(
        Compared::new(finding.id(), "the runtime was busy".into(), finding.place().as_ref())
            .with(change, figures, old, new),
    )
}
