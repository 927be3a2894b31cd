//! The profile of waiting: the totals of every await.
//!
//! A task that waits at several awaits at once, as in a `select!` or a `timeout`, has one wait. Its time goes to:
//!
//! - the await that woke the task;
//! - but for the timer of a `timeout`, to the await that the timer cut short;
//! - and to an await of the program's that a library cancelled, as a server does when its client has gone.

use super::kind::Parent;
use super::listing::{Describer, ParkedAt, hides_awaits};
use super::live::{excludes, live_awaits, shared_frames};
use super::place::Place;
use crate::tally::{Lengths, Tally, scale, sum};
use crate::text::stable_id;
use foldhash::HashMap;
use pollcatch_format::{EndedAwaits, Histogram, Joins, Parked, Snapshot, WaitEnd, Waited};
use pollcatch_stacks::Stack;
use pollcatch_tokio_abi::names::{self, AwaitKind};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The most awaits that are told apart. Any more are summed up as one.
const MAX_AWAITS: usize = 4096;
/// The most interludes that are kept for one await. Past that, neighbours are joined.
const MAX_INTERLUDES: usize = 240;
/// What another task did during a shorter wait is of no interest.
const MIN_MEANWHILE_NS: u64 = 1_000_000;
/// Lengths are alike if they share this many leading bits, which is finer than a recording's buckets.
const ALIKE_BITS: u32 = 7;

/// The waits at one await that ended between two snapshots.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interlude {
    pub end_unix_ns: i64,
    pub count: u64,
    pub cancelled: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// When the longest ended.
    pub max_unix_ns: i64,
}

impl Interlude {
    fn join(&mut self, other: Interlude) {
        (self.max_ns, self.max_unix_ns) = (self.max_ns, self.max_unix_ns).max((other.max_ns, other.max_unix_ns));
        self.cancelled = sum([self.cancelled, other.cancelled]);
        self.end_unix_ns = self.end_unix_ns.max(other.end_unix_ns);
        (self.count, self.total_ns) = (sum([self.count, other.count]), sum([self.total_ns, other.total_ns]));
    }
}

/// What the task that ended some waits had been doing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Meanwhile {
    /// Where it woke them.
    pub woke_at: Place,
    /// The await that it had come from, then that await's callers. Empty if it had been running.
    pub awaited_at: Vec<Place>,
}

#[derive(Clone, Debug, Default)]
pub struct AwaitTotal {
    pub at: ParkedAt,
    pub is_in_request: bool,
    /// Of the waits whose time is this await's, whether they have ended or not.
    pub lengths: Lengths,
    /// How many more lost a `select!`. Their time is the winner's.
    pub lost: u64,
    /// This includes those that lost.
    pub cancelled: u64,
    pub unfinished: u64,
    /// How many came in a row, in one task.
    pub repeats: u64,
    /// The time by label, and by what the task that ended the wait had been doing.
    pub labels: Tally<Arc<str>>,
    pub meanwhile: Tally<Meanwhile>,
    /// The program's own functions that have ended waits here.
    pub woken_from: Tally<String>,
    /// The longest wait that was woken.
    pub longest_woken_ns: u64,
    /// In order of time.
    pub interludes: Vec<Interlude>,
}

impl AwaitTotal {
    pub fn count(&self) -> u64 {
        sum([self.lengths.count, self.lost])
    }

    /// How many waits there were in a second, over a period of this length.
    pub fn rate(&self, period_ns: u64) -> f64 {
        self.count() as f64 * 1e9 / period_ns.max(1) as f64
    }

    /// How many waits a task has here in a row, on average.
    pub fn run_length(&self) -> u64 {
        let runs = self.lengths.count.saturating_sub(self.repeats).max(1);
        (self.lengths.count as f64 / runs as f64).round() as u64
    }

    /// Whether tasks rest here until there is work, and do not pass through on their way to an end.
    pub fn is_resting(&self) -> bool {
        let is_ticker = self.at.kind == AwaitKind::Timer && self.unfinished > 0 && self.repeats > 0;
        let is_endless = self.unfinished == self.lengths.count && !self.at.kind.is_contended();
        !self.is_in_request && (self.at.is_for_work || is_ticker || is_endless)
    }

    /// Whether it is the program's own line, and tasks pass through it outside any request.
    pub fn is_own_work(&self) -> bool {
        self.at.place.is_own && !self.is_resting() && !self.is_in_request
    }

    /// The same in another run, and in another build in which only line numbers moved. Two awaits can share it.
    pub fn id(&self) -> String {
        let callers = self.at.callers.iter().map(|caller| caller.function.as_str());
        let parts = ["await", &self.at.place.function, self.at.kind.key()].into_iter().chain(callers);
        stable_id(parts.flat_map(|part| part.bytes().chain([0])))
    }

    fn add_interlude(&mut self, new: Interlude) {
        match self.interludes.binary_search_by_key(&new.end_unix_ns, |known| known.end_unix_ns) {
            Ok(index) => self.interludes[index].join(new),
            Err(index) => self.interludes.insert(index, new),
        }
        if self.interludes.len() > MAX_INTERLUDES {
            let join = |pair: &[Interlude]| {
                let mut first = pair[0];
                first.join(pair.get(1).copied().unwrap_or_default());
                first
            };
            self.interludes = self.interludes.chunks(2).map(join).collect();
        }
    }
}

/// Children that had been woken at one await, and were not polled while their task waited at another.
#[derive(Clone, Debug, Default)]
pub struct Unpolled {
    pub child: ParkedAt,
    pub task: ParkedAt,
    pub lengths: Lengths,
}

/// An await's place, its callers, what it waits for, and whether it is in a request.
type AwaitKey = (Place, Vec<Place>, &'static str, bool);

#[derive(Clone, Debug, Default)]
pub struct AwaitProfile {
    totals: HashMap<AwaitKey, AwaitTotal>,
    unpolled: BTreeMap<(Place, Place), Unpolled>,
    /// By the label of a profiled future, and the place.
    profiled: BTreeMap<(Arc<str>, Place), Lengths>,
}

fn count_of(lengths: &Histogram) -> u64 {
    sum(lengths.buckets.iter().map(|&(_, count)| count))
}

/// Whether the await is inside the `timeout` whose timer has this stack.
fn is_guarded(stack: &Stack, timer: &Stack) -> bool {
    let timeout =
        timer.iter().position(|frame| frame.symbol.contains(names::TIMEOUT) && frame.symbol.ends_with("::poll"));
    timeout.is_some_and(|index| {
        stack.len() >= timer.len() - index && shared_frames(stack, timer) + 1 >= timer.len() - index
    })
}

/// The stack to give a wait that was at one of these two: the newer if the task cannot be at both, or else their caller.
fn either(newer: &Stack, older: &Stack, describer: &mut Describer) -> Stack {
    let [newer_is_own, older_is_own] =
        [newer, older].map(|stack| describer.describe(stack, Joins::Nothing).place.is_own);
    if older_is_own && !newer_is_own {
        return older.clone();
    }
    let shared: Stack = newer[newer.len() - shared_frames(newer, older)..].iter().cloned().collect();
    if !older_is_own || excludes(newer, older) || !describer.describe(&shared, Joins::Nothing).place.is_own {
        return newer.clone();
    }
    shared
}

impl AwaitProfile {
    /// `None` for a parent's wait for its children, which are counted in its place.
    fn total(&mut self, at: &ParkedAt, label: Option<&Arc<str>>, snapshot: &Snapshot) -> Option<&mut AwaitTotal> {
        if at.parent.is_some() && !hides_awaits(at.parent, snapshot) {
            return None;
        }
        let is_in_request = at.is_served || label.is_some();
        let key: AwaitKey = (at.place.clone(), at.callers.clone(), at.what, is_in_request);
        let blank = |at: ParkedAt| AwaitTotal {
            at,
            is_in_request,
            lengths: Lengths::with_precision(ALIKE_BITS),
            ..AwaitTotal::default()
        };
        if self.totals.len() < MAX_AWAITS || self.totals.contains_key(&key) {
            return Some(self.totals.entry(key).or_insert_with(|| blank(at.clone())));
        }
        let place = Place { function: "(other awaits)".into(), ..Place::default() };
        let rest = self.totals.entry((place.clone(), Vec::new(), "", is_in_request));
        Some(rest.or_insert_with(|| blank(ParkedAt { place, what: "a wake", ..ParkedAt::default() })))
    }

    pub(super) fn add(&mut self, snapshot: &Snapshot, describer: &mut Describer) {
        for ended in &snapshot.ended {
            self.add_ended(ended, snapshot, describer);
        }
        for waited in snapshot.waited.iter().filter(|waited| snapshot.has_profile && !waited.releaser.is_empty()) {
            self.add_waker(waited, snapshot, describer);
        }
    }

    fn add_ended(&mut self, ended: &EndedAwaits, snapshot: &Snapshot, describer: &mut Describer) {
        let mut at = describer.describe(&ended.stack, ended.joins).clone();
        let other = describer.describe(&ended.other, ended.other_joins).clone();
        let (mut is_cancelled, mut has_lost) = (false, false);
        match ended.end {
            WaitEnd::Woken if at.is_deadline => {
                is_cancelled = true;
                if is_guarded(&other.stack, &at.stack)
                    && (other.parent.is_none() || other.parent == Some(Parent::Opaque))
                {
                    at = other;
                }
            }
            WaitEnd::Woken => {}
            WaitEnd::Cancelled if at.is_deadline || other.is_deadline => return,
            WaitEnd::Cancelled => {
                is_cancelled = true;
                has_lost = !ended.other.is_empty() && (other.place.is_own || !at.place.is_own);
            }
            WaitEnd::Either if at.parent.is_some() || other.parent.is_some() => return,
            WaitEnd::Either => {
                let stack = either(&at.stack, &other.stack, describer);
                if stack != at.stack {
                    at = describer.describe(&stack, Joins::Nothing).clone();
                }
            }
            WaitEnd::Unpolled => return self.add_unpolled(at, other, ended, snapshot),
            WaitEnd::Profiled => {
                let key = (ended.label.clone().unwrap_or_default(), at.place);
                if self.profiled.len() < MAX_AWAITS || self.profiled.contains_key(&key) {
                    self.profiled.entry(key).or_default().add_histogram(&ended.lengths);
                }
                return;
            }
        }
        let Some(total) = self.total(&at, ended.label.as_ref(), snapshot) else { return };
        let (count, Histogram { total_ns, max_ns, .. }) = (count_of(&ended.lengths), ended.lengths.clone());
        if is_cancelled {
            total.cancelled = sum([total.cancelled, count]);
        }
        if has_lost {
            total.lost = sum([total.lost, count]);
            return;
        }
        total.lengths.add_histogram(&ended.lengths);
        if !is_cancelled {
            total.longest_woken_ns = total.longest_woken_ns.max(max_ns);
        }
        total.repeats = sum([total.repeats, ended.repeats]);
        if let Some(label) = &ended.label {
            total.labels.add(Arc::clone(label), total_ns);
        }
        let max_unix_ns = snapshot.unix_ns.saturating_sub_unsigned(ended.max_ago_ns);
        total.at.seen.add(snapshot.run, max_unix_ns, max_ns);
        total.add_interlude(Interlude {
            end_unix_ns: snapshot.unix_ns,
            count,
            cancelled: if is_cancelled { count } else { 0 },
            total_ns,
            max_ns,
            max_unix_ns,
        });
    }

    fn add_unpolled(&mut self, child: ParkedAt, task: ParkedAt, ended: &EndedAwaits, snapshot: &Snapshot) {
        let key = (child.place.clone(), task.place.clone());
        if self.unpolled.len() < MAX_AWAITS || self.unpolled.contains_key(&key) {
            let unpolled =
                self.unpolled.entry(key).or_insert_with(|| Unpolled { child, task, lengths: Lengths::default() });
            unpolled.lengths.add_histogram(&ended.lengths);
            let end_unix_ns = snapshot.unix_ns.saturating_sub_unsigned(ended.max_ago_ns);
            unpolled.child.seen.add(snapshot.run, end_unix_ns, ended.lengths.max_ns);
        }
    }

    fn add_waker(&mut self, waited: &Waited, snapshot: &Snapshot, describer: &mut Describer) {
        let mut woke_at = describer.describe(&waited.releaser, Joins::Nothing).place.clone();
        let at = describer.describe(&waited.stack, waited.joins).clone();
        let Some(total) = self.total(&at, waited.label.as_ref(), snapshot) else { return };
        if woke_at.is_own {
            total.woken_from.add(woke_at.function.clone(), 1);
        }
        if waited.max_ns < MIN_MEANWHILE_NS {
            return;
        }
        let mut awaited_at = Vec::new();
        if !waited.was_running {
            let before = describer.describe(&waited.held_over, Joins::Nothing);
            if !before.place.is_own {
                return;
            }
            awaited_at = [before.place.clone()].into_iter().chain(before.callers.iter().cloned()).collect();
        }
        // A task that ends wakes its `JoinHandle` from no line of its own.
        if !woke_at.is_own {
            let Some(outermost) = awaited_at.last() else { return };
            woke_at = Place { line: None, ..outermost.clone() };
        }
        let weight = sum(waited.lengths.iter().map(|&(length, count)| length.saturating_mul(count)));
        total.meanwhile.add(Meanwhile { woke_at, awaited_at }, weight);
    }

    /// Each task counts once, at the program's own await if it has one.
    fn add_open(&mut self, parked: &Parked, snapshot: &Snapshot, describer: &mut Describer) {
        let live = live_awaits(parked).into_iter().filter(|live| live.is_certain && live.at.joins.has_await());
        let described = live.map(|live| (live.at, describer.describe(&live.at.stack, live.at.joins).clone()));
        let best = described.min_by_key(|(_, at)| (at.is_deadline, !at.place.is_own, at.is_for_work));
        // Those that have ended since the tasks were read are counted among the ended waits.
        let Some((open, at)) = best.filter(|(open, _)| parked.count > open.ended_since) else { return };
        let count = parked.count - open.ended_since;
        let Some(total) = self.total(&at, open.label.as_ref(), snapshot) else { return };
        // Only the longest and the sum are known.
        let (max_ns, total_ns) = (open.longest_ns, scale(open.total_ns, count, parked.count).max(open.longest_ns));
        let others = ((total_ns - max_ns) / (count - 1).max(1), count - 1);
        total.lengths.add_histogram(&Histogram { buckets: vec![others, (max_ns, 1)], total_ns, max_ns });
        total.unfinished = sum([total.unfinished, count]);
        total.at.seen.add(snapshot.run, snapshot.unix_ns, max_ns);
        if let Some(label) = &open.label {
            total.labels.add(Arc::clone(label), total_ns);
        }
    }

    /// Every await, with the waits that were open in these last snapshots.
    ///
    /// The program's own lines are first. Of those, requests come before other work, and that before rest.
    pub(super) fn totals<'a>(&self, latest: impl Iterator<Item = &'a Snapshot>, own: &[String]) -> Vec<AwaitTotal> {
        let (mut all, mut describer) =
            (AwaitProfile { totals: self.totals.clone(), ..AwaitProfile::default() }, Describer::new(own));
        for snapshot in latest.filter(|snapshot| snapshot.has_profile) {
            for parked in &snapshot.parked {
                all.add_open(parked, snapshot, &mut describer);
            }
        }
        // A timer that never fires is only a guard.
        let is_shown =
            |total: &AwaitTotal| total.lengths.count > 0 || (total.lost > 0 && total.at.kind != AwaitKind::Timer);
        let mut totals: Vec<AwaitTotal> = all.totals.into_values().filter(is_shown).collect();
        totals.sort_by_cached_key(|total| {
            let class = (!total.at.place.is_own, total.is_resting(), !total.is_in_request);
            (class, Reverse(total.lengths.total), total.at.place.clone(), total.at.callers.clone(), total.at.what)
        });
        totals
    }

    /// The totals of the waits that have ended, in no order.
    pub(super) fn ended(&self) -> impl Iterator<Item = &AwaitTotal> {
        self.totals.values()
    }

    /// Those at this row's line, through any callers.
    pub(super) fn ended_at<'a>(&'a self, row: &'a ParkedAt) -> impl Iterator<Item = &'a AwaitTotal> {
        self.ended().filter(move |total| total.at.place == row.place && total.at.kind == row.kind)
    }

    pub fn unpolled(&self) -> impl Iterator<Item = &Unpolled> {
        self.unpolled.values()
    }

    /// Where the futures of `profile` with this label waited, the longest first. Each length is of one future.
    pub fn profiled(&self, label: &str) -> Vec<(&Place, &Lengths)> {
        let with_label = self.profiled.iter().filter(|((its, _), _)| **its == *label);
        let mut all: Vec<(&Place, &Lengths)> = with_label.map(|((_, place), lengths)| (place, lengths)).collect();
        all.sort_by_key(|(_, lengths)| Reverse(lengths.total));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::Frame;

    const SLEEP: &str = "<tokio::time::sleep::Sleep as core::future::Future>::poll";
    const READ: &str = "tokio::runtime::io::scheduled_io::ScheduledIo::poll_readiness";
    const TIMEOUT: &str = "<tokio::time::timeout::Timeout<T> as core::future::Future>::poll";

    fn stack(symbols: &[&str]) -> Stack {
        let file =
            |symbol: &str| if symbol.starts_with("app") { "src/main.rs" } else { "/rustc/1/library/core/src/lib.rs" };
        symbols
            .iter()
            .map(|symbol| Frame { file: Some(file(symbol).into()), line: 1, ..Frame::new("app", symbol) }.into())
            .collect()
    }

    /// Each is one wait of a microsecond. The result has each function with its count, its cancelled waits and its time.
    fn totals(waits: &[(&[&str], WaitEnd, &[&str])]) -> Vec<(String, u64, u64, u64)> {
        let lengths = Histogram { buckets: vec![(1000, 1)], total_ns: 1000, max_ns: 1000 };
        let ended = |&(at, end, other): &(&[&str], WaitEnd, &[&str])| EndedAwaits {
            stack: stack(at),
            end,
            other: stack(other),
            lengths: lengths.clone(),
            ..EndedAwaits::default()
        };
        let mut profile = AwaitProfile::default();
        profile.add(
            &Snapshot { ended: waits.iter().map(ended).collect(), ..Snapshot::default() },
            &mut Describer::default(),
        );
        let row =
            |total: AwaitTotal| (total.at.place.function.clone(), total.count(), total.cancelled, total.lengths.total);
        profile.totals([].into_iter(), &[]).into_iter().map(row).collect()
    }

    #[test]
    fn a_timeout_that_fires_gives_its_time_to_the_await_inside_once() {
        let inner = [READ, "app::query", TIMEOUT, "app::f"];
        let timer = [SLEEP, "tokio::time::timeout::poll_delay", TIMEOUT, "app::f"];
        let fired = totals(&[(&timer, WaitEnd::Woken, &inner), (&inner, WaitEnd::Cancelled, &timer)]);
        assert_eq!(fired, [("app::query".into(), 1, 1, 1000)]);
        let in_time = totals(&[(&inner, WaitEnd::Woken, &[]), (&timer, WaitEnd::Cancelled, &inner)]);
        assert_eq!(in_time, [("app::query".into(), 1, 0, 1000)]);
    }

    #[test]
    fn a_branch_that_loses_has_no_time_unless_a_library_cancelled_it() {
        let (a, b) = ([READ, "app::a"], [READ, "app::b"]);
        let both = totals(&[(&a, WaitEnd::Woken, &[]), (&b, WaitEnd::Cancelled, &a)]);
        assert_eq!(both, [("app::a".into(), 1, 0, 1000), ("app::b".into(), 1, 1, 0)]);
        assert_eq!(totals(&[(&b, WaitEnd::Cancelled, &[READ])]), [("app::b".into(), 1, 1, 1000)]);
    }

    #[test]
    fn a_wake_that_could_be_of_two_branches_counts_for_their_caller() {
        let (a, b) = ([READ, "app::a", "app::both"], [READ, "app::b", "app::both"]);
        assert_eq!(totals(&[(&a, WaitEnd::Either, &b)]), [("app::both".into(), 1, 0, 1000)]);
    }
}
