//! Compares the findings among the waits, and every await of the program's.

use super::change::{Change, Compared, Figures, compare};
use super::side::Side;
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::{AwaitTotal, Trouble, WaitEvidence};
use std::collections::BTreeSet;

/// An await is slower if its p99 has grown by this factor. That is a doubling, less the error of two histograms and a run.
const MIN_P99_RATIO: f64 = 1.6;
/// The long waits must be this unlikely to have fallen on one side by chance.
const MAX_CHANCE: f64 = 0.001;
/// A stall of the machine makes many waits long at once. So the long waits must be spread over this many thresholds' time.
const MIN_SPREAD_THRESHOLDS: f64 = 20.0;
/// A loop has gone if its rate has fallen by this factor.
const MIN_LOOP_RATIO: f64 = 10.0;

fn figures(found: &WaitEvidence, side: &Side) -> Figures {
    let figures = Figures::new(&found.lengths, side, "wait");
    let text = match found.trouble {
        Trouble::Stuck => format!("{} stuck, for up to {}", counted(found.count, "task"), Nanos(found.max_ns)),
        Trouble::Leak => format!("{}, and growing", counted(found.count, "task")),
        Trouble::Queue | Trouble::Pool => return figures,
    };
    Figures { count: found.count, max_ns: found.max_ns, total_ns: found.total_ns, text, ..figures }
}

pub(super) fn compare_waits(old: &Side, new: &Side, threshold: f64) -> Vec<Compared> {
    let (mut seen, mut all) = (BTreeSet::new(), Vec::new());
    for found in
        new.observed.waits.iter().chain(&old.observed.waits).filter(|found| found.is_alarm && seen.insert(found.id()))
    {
        let (id, place) = (found.id(), &found.at.place);
        let [before, after] = [old, new].map(|side| side.wait(&id));
        let is_finding = |side: &Side| side.observed.waits.iter().any(|found| found.id() == id);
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
        let title = format!("{}, for {}: {}", found.trouble.key(), found.at.what, place.function);
        let both = [(before, old), (after, new)].map(|(found, side)| Some(figures(&found?, side)));
        all.push(Compared::new(id, title, Some(place)).with(change, both, old, new));
    }
    all
}

/// The chance of `least` or more heads in `tosses`, each with this chance. It is Chernoff's bound.
fn chance_of_at_least(least: u64, tosses: u64, chance: f64) -> f64 {
    let share = least as f64 / tosses.max(1) as f64;
    if share <= chance {
        return 1.0;
    }
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    (-(tosses as f64) * (term(share, chance) + term(1.0 - share, 1.0 - chance))).exp()
}

/// Whether waits of this length or more came at several times, and so not from one stall.
fn is_spread(total: &AwaitTotal, least_ns: u64, threshold: f64) -> bool {
    let times = || total.interludes.iter().filter(|it| it.max_ns >= least_ns).map(|it| it.max_unix_ns);
    let spread = times().max().unwrap_or(0).abs_diff(times().min().unwrap_or(0)) as f64;
    let is_in_most = times().count() * 2 > total.interludes.len();
    is_in_most
        && (total.interludes.len() == 1
            || spread >= threshold * MIN_SPREAD_THRESHOLDS
            || times().count() == total.interludes.len())
}

/// Whether the long waits of `slow` are clearly longer than those of `fast`, which may have none.
fn is_slower(slow: &AwaitTotal, fast: Option<&AwaitTotal>, threshold: f64) -> bool {
    let p99 = |total: &AwaitTotal| total.lengths.percentiles().unwrap_or_default().p99 as f64;
    let fast_p99 = fast.map_or(0.0, p99);
    if p99(slow) < (fast_p99 * MIN_P99_RATIO).max(threshold) {
        return false;
    }
    let between = (p99(slow) / MIN_P99_RATIO.sqrt()).min((p99(slow) * fast_p99.max(threshold / 2.0)).sqrt()) as u64;
    let (long, others_long) =
        (slow.lengths.count_from(between), fast.map_or(0, |fast| fast.lengths.count_from(between)));
    let share =
        fast.map_or(0.5, |fast| slow.lengths.count as f64 / (slow.lengths.count as f64 + fast.lengths.count as f64));
    chance_of_at_least(long, long.saturating_add(others_long), share) <= MAX_CHANCE
        && is_spread(slow, between, threshold)
}

/// The same await on the other side: at the same line or, if lines have moved, at the same place in its function.
fn find<'a>(total: &AwaitTotal, its: &Side, other: &'a Side) -> Option<&'a AwaitTotal> {
    fn like<'a>(total: &AwaitTotal, side: &'a Side) -> Vec<&'a AwaitTotal> {
        let is_like = |it: &&AwaitTotal| it.at.place.function == total.at.place.function && it.id() == total.id();
        let mut all: Vec<&AwaitTotal> = side.observed.awaits.iter().filter(is_like).collect();
        all.sort_by_key(|it| (&it.at.place, &it.at.callers, it.is_in_request));
        all
    }
    let (ours, theirs) = (like(total, its), like(total, other));
    if ours.len() == theirs.len() {
        return theirs.get(ours.iter().position(|it| std::ptr::eq(*it, total))?).copied();
    }
    let distance = |it: &&AwaitTotal| {
        (it.at.place.line.unwrap_or(0).abs_diff(total.at.place.line.unwrap_or(0)), it.at.callers != total.at.callers)
    };
    theirs.into_iter().min_by_key(distance)
}

fn await_figures(total: &AwaitTotal, side: &Side) -> Figures {
    let figures = Figures::new(&total.lengths, side, "wait");
    Figures { text: format!("{}, with a p99 of {}", figures.text, Nanos(figures.p99_ns)), ..figures }
}

/// Only the awaits that have changed. One at which tasks rest is as long as the load makes it, so those are left out.
pub(super) fn compare_awaits(old: &Side, new: &Side, threshold: f64) -> Vec<Compared> {
    if old.reading.no_profile().or(new.reading.no_profile()).is_some() {
        return Vec::new();
    }
    let is_work = |total: &&AwaitTotal| {
        total.at.place.is_own
            && !total.is_resting()
            && !(total.is_in_request && (old.observed.is_idle(total) || new.observed.is_idle(total)))
    };
    let mut pairs: Vec<_> =
        new.observed.awaits.iter().filter(is_work).map(|total| (find(total, new, old), Some(total))).collect();
    let is_paired =
        |total: &&AwaitTotal| pairs.iter().any(|(before, _)| before.is_some_and(|it| std::ptr::eq(it, *total)));
    let only_old: Vec<_> = old.observed.awaits.iter().filter(is_work).filter(|total| !is_paired(total)).collect();
    pairs.extend(only_old.into_iter().map(|total| (Some(total), find(total, old, new))));

    let mut all = Vec::new();
    for (before, after) in pairs {
        let Some(total) = after.or(before) else { continue };
        // Outside requests, an await that only one side has is just other code.
        let may_count = (before.is_some() && after.is_some()) || total.is_in_request;
        let rate =
            |total: Option<&AwaitTotal>, side: &Side| total.map_or(0.0, |total| total.rate(side.observed.period_ns));
        let is_loop =
            |total: Option<&AwaitTotal>, side: &Side| total.is_some_and(|total| side.observed.is_hot_loop(total));
        let mut is_loop_gone = false;
        let change = if may_count && after.is_some_and(|after| is_slower(after, before, threshold)) {
            if before.is_some() { Change::Worse } else { Change::New }
        } else if may_count && before.is_some_and(|before| is_slower(before, after, threshold)) {
            if after.is_some() { Change::Better } else { Change::Gone }
        } else if is_loop(before, old) && rate(before, old) >= rate(after, new) * MIN_LOOP_RATIO {
            is_loop_gone = true;
            Change::Better
        } else if is_loop(after, new) && before.is_some() && rate(after, new) >= rate(before, old) * MIN_LOOP_RATIO {
            Change::Worse
        } else {
            continue;
        };
        let title = format!("await, for {}: {}", total.at.what, total.at.place.function);
        let both = [(before, old), (after, new)].map(|(total, side)| Some(await_figures(total?, side)));
        let mut compared = Compared::new(total.id(), title, Some(&total.at.place)).with(change, both, old, new);
        if is_loop_gone {
            // The loop was the traffic, so less traffic is the fix itself.
            (compared.change, compared.undecided, compared.note) = (Change::Better, false, None);
        }
        all.push(compared);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_analysis::waits::Interlude;

    const MS: u64 = 1_000_000;

    /// 1,000 waits in ten seconds. This many took `slow_ms`, in the first `seconds`, and the rest 3 ms.
    fn waits(slow: u64, slow_ms: u64, seconds: i64) -> AwaitTotal {
        let mut total = AwaitTotal::default();
        total.lengths.add_many(3 * MS, 1000 - slow);
        total.lengths.add_many(slow_ms * MS, slow);
        for second in 0..10 {
            let max_ns = if second < seconds { slow_ms * MS } else { 3 * MS };
            total.interludes.push(Interlude { max_ns, max_unix_ns: second * 1_000_000_000, ..Interlude::default() });
        }
        total
    }

    #[test]
    fn a_doubled_p99_is_slower_and_a_stall_or_a_drift_is_not() {
        let slower = |new: AwaitTotal, old: AwaitTotal| is_slower(&new, Some(&old), 1e7);
        assert!(slower(waits(50, 40, 10), waits(50, 20, 10)));
        assert!(slower(waits(50, 400, 10), waits(0, 3, 0)));
        assert!(!slower(waits(50, 26, 10), waits(50, 20, 10)));
        assert!(!slower(waits(50, 40, 1), waits(0, 3, 0)), "one stall");
        assert!(!slower(waits(11, 40, 10), waits(9, 40, 10)), "the same tail, on either side of 1%");
    }
}
