//! Which tasks are stuck. An old wait is not enough: the line's waits must have stopped ending, or used to be far shorter.

use super::evidence::{MAX_INVOLVED, Relation, Trouble, WaitEvidence};
use super::listing::{Listing, ParkedAt};
use super::place::Place;
use super::profile::AwaitTotal;
use super::totals::Waits;
use crate::sum;
use pollcatch_format::{Joins, STUCK_NS, Snapshot};
use pollcatch_tokio_abi::names::AwaitKind;

/// A wait is far longer than its line's if it is this many times the longest that has ended there.
pub const FAR_LONGER: u64 = 10;
/// A line has a history once this many waits have ended there.
const MIN_HISTORY: u64 = 5;
/// Nothing is being released if this many waits in a row have been cancelled, after a second in all.
const MIN_CANCELLED: u64 = 3;

/// Whether the queue at this line still moves, and this row's longest wait is no stranger in it.
fn is_moving(waits: &Waits, row: &ParkedAt) -> bool {
    let taken = waits.processes.values().flat_map(|process| &process.latest.taken);
    let here = taken.filter(|taken| Place::of(&taken.stack, &waits.own).0 == row.place);
    let Some(ago_ns) = here.map(|taken| taken.ago_ns).min() else { return false };
    let in_profile = waits.profile.ended_at(row).map(|total| total.longest_woken_ns).max();
    let in_queue = || waits.queues.get(&(row.place.clone(), row.kind)).map(|queue| queue.lengths.max);
    let longest_ns = in_profile.or_else(in_queue).unwrap_or(0);
    ago_ns < STUCK_NS.max(longest_ns) && row.longest_ns < longest_ns.saturating_mul(FAR_LONGER)
}

fn evidence_of(row: &ParkedAt) -> WaitEvidence {
    WaitEvidence {
        count: row.overdue.max(1),
        total_ns: row.overdue_ns,
        max_ns: row.longest_ns,
        ..WaitEvidence::new(Trouble::Stuck, row)
    }
}

/// The rows that pass the test, with those at one line joined.
fn by_line(listing: &Listing, is_wanted: impl Fn(&ParkedAt) -> bool) -> Vec<ParkedAt> {
    let mut rows: Vec<ParkedAt> = Vec::new();
    for row in listing.parked_rows().filter(|row| row.is_certain && row.longest_ns >= STUCK_NS && is_wanted(row)) {
        match rows.iter_mut().find(|known| (&known.place, known.kind) == (&row.place, row.kind)) {
            Some(known) => known.absorb(row),
            None => rows.push(row.clone()),
        }
    }
    rows
}

/// A lock that was free is taken with no await, which we cannot see. But a task that waits further on in the same
/// function has been past this line.
fn add_task_further_on(evidence: &mut WaitEvidence, listing: &Listing) {
    let here = evidence.at.place.clone();
    if evidence.at.kind == AwaitKind::Room || evidence.has_holder() || here.line.is_none() {
        return;
    }
    let is_later =
        |place: &&Place| (&place.function, &place.file) == (&here.function, &here.file) && place.line > here.line;
    let later_line = |row: &ParkedAt| [&row.place].into_iter().chain(&row.callers).find(is_later)?.line;
    let further_on = listing.parked_rows().filter(|row| row.is_certain).filter_map(|row| Some((later_line(row)?, row)));
    if let Some((_, nearest)) = further_on.min_by_key(|&(line, _)| line) {
        evidence.involve(Relation::LikelyHolder, [nearest.place.clone()]);
    }
}

/// Adds who last got what the tasks wait for, at the same line, and who released it.
fn add_last_taker(own: &[String], evidence: &mut WaitEvidence, snapshot: &Snapshot) {
    let place = |stack| Place::of(stack, own).0;
    let here = snapshot.taken.iter().filter(|taken| place(&taken.stack) == evidence.at.place);
    let Some(last) = here.min_by_key(|taken| taken.ago_ns) else { return };
    if !last.releaser.is_empty() {
        evidence.involve(Relation::LastReleaser { ago_ns: last.ago_ns }, [place(&last.releaser)]);
    }
    // Had the taker released it since these began to wait, that would have woken one of them.
    if last.taker.is_empty() || last.ago_ns > evidence.max_ns || evidence.at.kind == AwaitKind::Room {
        return;
    }
    let (taken_at, holder) = (ParkedAt::new(&last.stack, Joins::Nothing, own), place(&last.taker));
    if holder == evidence.at.place && holder.line.is_none() {
        // Without lines, all the awaits of a function look alike.
    } else if holder == evidence.at.place && evidence.at.kind == AwaitKind::Lock {
        evidence.involve(Relation::SameTask, [taken_at.callers.first().unwrap_or(&holder).clone()]);
    } else {
        evidence.involve(Relation::LikelyHolder, [holder]);
    }
}

/// Tasks that wait for a lock, a permit or room.
fn in_queues(waits: &Waits, listing: &Listing) -> Vec<WaitEvidence> {
    let is_idle = |row: &ParkedAt| listing.parked_rows().any(|other| row.shares_receiver_with(other));
    let mut rows = by_line(listing, |row| row.kind.is_contended() && !is_idle(row));
    rows.retain(|row| !is_moving(waits, row));
    let mut all = Vec::new();
    for row in &rows {
        let mut evidence = evidence_of(row);
        for process in waits.processes.values() {
            add_last_taker(&waits.own, &mut evidence, &process.latest);
        }
        add_task_further_on(&mut evidence, listing);
        // Nothing says which lock a task waits for, so these may wait for another.
        for other in rows.iter().filter(|other| other.place != row.place).take(MAX_INVOLVED) {
            evidence.involve(Relation::AlsoStuck { what: other.what }, [other.place.clone()]);
        }
        all.push(evidence);
    }
    for outer in 0..all.len() {
        blame_second_taking(&mut all, outer);
    }
    all
}

/// If the holders of a pool are themselves stuck on such a pool, they are at fault, and the others only wait behind them.
fn blame_second_taking(all: &mut [WaitEvidence], outer: usize) {
    let (at, tasks) = (all[outer].at.clone(), all[outer].count);
    let is_holder = |inner: &WaitEvidence| {
        all[outer].is_held_at(&inner.at.place)
            && at.kind == AwaitKind::Permit
            && inner.at.what == at.what
            && inner.at.place != at.place
            && !at.is_untold
    };
    let Some(inner) = all.iter().position(is_holder) else { return };
    all[outer].involved.retain(|other| !other.relation.is_holder());
    all[inner].involved.retain(|other| other.place != at.place && other.relation != Relation::LikelyHolder);
    all[inner].involve(Relation::TookBefore, [at.place.clone()]);
    all[inner].involve(Relation::Behind { tasks }, [at.place]);
}

/// A line whose waits are all cancelled before they are old, as when each has a timeout.
fn only_cancelled(total: &AwaitTotal, latest_unix_ns: i64) -> Option<WaitEvidence> {
    let recent: Vec<_> = total.interludes.iter().rev().take_while(|it| it.cancelled == it.count).collect();
    let (count, total_ns) = (sum(recent.iter().map(|it| it.count)), sum(recent.iter().map(|it| it.total_ns)));
    let (last, first) = (recent.first()?, recent.last()?);
    let lasted_ns = last.end_unix_ns.abs_diff(first.max_unix_ns).saturating_add(first.max_ns);
    // Waits that have stopped coming show nothing of the present.
    let is_current = latest_unix_ns.abs_diff(last.end_unix_ns) <= lasted_ns;
    let blank = WaitEvidence::new(Trouble::Stuck, &total.at);
    (count >= MIN_CANCELLED && total_ns.min(lasted_ns) >= STUCK_NS && is_current).then_some(WaitEvidence {
        count,
        total_ns,
        max_ns: lasted_ns,
        only_cancelled: true,
        ..blank
    })
}

/// Waits of any other kind. Long ones are normal, so someone must be known to be kept waiting.
fn elsewhere(waits: &Waits, listing: &Listing, queues: &[WaitEvidence]) -> Vec<WaitEvidence> {
    let is_for_answer = |row: &ParkedAt| {
        row.place.is_own
            && !row.kind.is_contended()
            && row.kind != AwaitKind::Timer
            && !row.is_for_work
            && row.parent.is_none()
    };
    let rows = by_line(listing, is_for_answer);
    let mut all: Vec<WaitEvidence> = Vec::new();
    for row in rows.iter().filter(|row| row.joins.has_await()) {
        let ended = sum(waits.profile.ended_at(row).map(|total| total.lengths.count));
        let usual_ns = waits.profile.ended_at(row).map(|total| total.lengths.max).max().unwrap_or(0);
        if ended < MIN_HISTORY || row.longest_ns < usual_ns.saturating_mul(FAR_LONGER) {
            continue;
        }
        let mut evidence = WaitEvidence { usual_ns: Some(usual_ns), ..evidence_of(row) };
        let is_ours =
            |function: &String| [&row.place].into_iter().chain(&row.callers).any(|place| place.function == *function);
        for other in rows.iter().filter(|other| other.place != row.place) {
            if waits.profile.ended_at(other).any(|total| total.woken_from.heaviest().as_ref().is_some_and(is_ours)) {
                evidence.involve(Relation::Behind { tasks: other.count }, [other.place.clone()]);
            }
        }
        for queue in queues.iter().filter(|queue| queue.is_held_at(&row.place)) {
            evidence.involve(Relation::Behind { tasks: queue.count }, [queue.at.place.clone()]);
        }
        if row.is_served || row.has_label || !evidence.involved.is_empty() {
            all.push(evidence);
        }
    }
    // Tasks that wait for a stuck task are its victims, unless each waits for the other.
    let is_victim = |found: &WaitEvidence| {
        all.iter().any(|other| other.explains(&found.at.place) && !found.explains(&other.at.place))
    };
    all.iter().filter(|found| !is_victim(found)).cloned().collect()
}

pub(super) fn find(waits: &Waits, listing: &Listing) -> Vec<WaitEvidence> {
    let mut all = in_queues(waits, listing);
    let mut locks: Vec<&AwaitTotal> = waits.profile.ended().filter(|total| total.at.kind.is_contended()).collect();
    locks.sort_by_key(|total| (&total.at.place, &total.at.callers));
    for total in locks {
        if let Some(mut found) = only_cancelled(total, waits.latest_unix_ns().unwrap_or(0))
            && all.iter().all(|known| known.at.place != found.at.place)
        {
            add_task_further_on(&mut found, listing);
            all.push(found);
        }
    }
    let unanswered = elsewhere(waits, listing, &all);
    all.extend(unanswered);
    all
}
