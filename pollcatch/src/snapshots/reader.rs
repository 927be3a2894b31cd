//! Reads every record from outside, and groups the tasks by their awaits.

use crate::clock::{self, Rate, Ticks};
use crate::hot_path::awaits::{OpenWait, lock_waits, open_waits};
use crate::hot_path::profile::{ProfileTable, Subject};
use crate::hot_path::records::{self, Record, RecordFlag, TaskKey};
use crate::hot_path::sites::Site;
use crate::hot_path::{Delay, reached, slots};
use crate::os;
use crate::patch::{self, TaskState, TaskStatus};
use pollcatch_format::{Limit, STUCK_NS, WaitEnd};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The tasks whose states are asked of the kernel at once.
const BATCH: usize = 1024;
/// A snapshot keeps this many groups: those that may be stuck, then the most crowded. It picks them from this many.
const MAX_GROUPS: usize = 1024;
const MAX_CANDIDATE_GROUPS: usize = 16 * MAX_GROUPS;
/// The most awaits of one group, so that it fits an event.
const MAX_BRANCHES: usize = 64;
/// A task that was woken longer ago than this is held up by its worker, whatever else it waits for.
const LONGEST_TURN: Duration = Duration::from_millis(250);

/// One await of a group.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Branch {
    pub(crate) site: Site,
    pub(crate) is_queued: bool,
    pub(crate) is_certain: bool,
    pub(crate) longest: Ticks,
    pub(crate) total: Ticks,
    /// How many waits had ended at its site when it was read. It wraps.
    pub(crate) ended_before: u32,
    /// How many have waited for the time that makes a task stuck, and the sum of those waits.
    pub(crate) overdue: u64,
    pub(crate) overdue_time: Ticks,
}

impl Branch {
    pub(crate) fn may_be_stuck(&self) -> bool {
        self.overdue > 0 && self.is_certain && (self.is_queued || !self.site.is_idle())
    }
}

/// Tasks that wait at the same awaits.
#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    /// Without any await there is one branch with no site, and this is the function that polls their type of future.
    pub(crate) function: Option<u64>,
    pub(crate) is_unreachable: bool,
    pub(crate) branches: Vec<Branch>,
    pub(crate) count: u64,
    pub(crate) woken: u64,
    pub(crate) active: u64,
}

/// A snapshot whose stacks have no names yet.
#[derive(Clone, Debug, Default)]
pub(crate) struct RawSnapshot {
    pub(crate) at: Ticks,
    pub(crate) tasks: u64,
    pub(crate) groups: Vec<Group>,
}

/// The status that a record alone shows, for what has no header or where the kernel will not read one for us.
fn status_by_record(key: TaskKey, record: &Record) -> TaskStatus {
    if record.has(RecordFlag::Running) {
        TaskStatus::Running
    } else if record.woken_at.get() != Ticks::ZERO && !key.is_child() {
        TaskStatus::Woken
    } else {
        TaskStatus::Parked
    }
}

/// Visits the records that are `wanted`, each with its task's state. It leaves out tasks that have ended.
fn for_each_task(wanted: impl Fn(&Record) -> bool, mut visit: impl FnMut(&'static Record, TaskState)) {
    let mut all = records::all()
        .filter_map(|record| Some((record.key()?, record)))
        .filter(|(key, record)| key.request_label().is_none() && wanted(record))
        .peekable();
    while all.peek().is_some() {
        let batch: Vec<(TaskKey, &'static Record)> = all.by_ref().take(BATCH).collect();
        let keys = || batch.iter().map(|&(key, _)| key);
        let tasks: Vec<u64> = keys().filter(|key| !key.is_root() && !key.is_child()).map(TaskKey::address).collect();
        let arcs: Vec<u64> = keys().filter(|key| key.is_child()).map(|key| key.address() - 16).collect();
        let mut states = patch::task_states(&tasks).into_iter();
        let mut arc_counts = os::read_each::<1>(&arcs).into_iter();
        for (key, record) in batch {
            let mut state = TaskState { status: status_by_record(key, record), function: 0, is_unreachable: false };
            if key.is_child() {
                // Only wakers that it left behind still keep a child that has ended. Its parent has let go.
                let count = arc_counts.next().flatten().filter(|_| record.has(RecordFlag::HasArcCount));
                if count.is_some_and(|[count]| count <= record.counts().wakers()) {
                    continue;
                }
            } else if !key.is_root()
                && let Some(read) = states.next().flatten()
            {
                // Its header was read a moment ago, with a whole batch, and it may have been woken since.
                let status = if read.status == TaskStatus::Parked { state.status } else { read.status };
                state = TaskState { status, ..read };
            }
            // A task that has been freed meanwhile has left other bytes in its place.
            if state.status != TaskStatus::Ended && record.key() == Some(key) {
                visit(record, state);
            }
        }
    }
}

/// How many waits have ended at each site. The counts wrap.
pub(super) fn ended_by_site() -> HashMap<Site, u32> {
    let mut counts: HashMap<Site, u32> = HashMap::new();
    for (subject, row) in slots::profiles().into_iter().flat_map(ProfileTable::rows) {
        if let Subject::Waits { site, end: WaitEnd::Woken | WaitEnd::Cancelled | WaitEnd::Either, .. } = subject {
            let count = counts.entry(site).or_default();
            *count = count.wrapping_add(row.count.load(Relaxed));
        }
    }
    counts
}

type GroupKey = (Vec<(Site, bool, bool)>, Option<u64>, bool);

/// Sums tasks into groups.
struct Grouping {
    now: Ticks,
    stuck_after: Ticks,
    groups: HashMap<GroupKey, Group>,
}

impl Grouping {
    fn add(&mut self, waits: &[OpenWait], polled_at: Ticks, state: TaskState) {
        let branches = waits.iter().map(|wait| (wait.site, wait.is_queued, wait.is_certain));
        let key: GroupKey = (branches.collect(), waits.is_empty().then_some(state.function), state.is_unreachable);
        if self.groups.len() >= MAX_CANDIDATE_GROUPS && !self.groups.contains_key(&key) {
            return reached(Limit::Groups);
        }
        let group = self.groups.entry(key).or_insert_with_key(|(branches, function, is_unreachable)| {
            let branch = |&(site, is_queued, is_certain)| Branch { site, is_queued, is_certain, ..Branch::default() };
            let unseen = function.map(|_| Branch { is_certain: true, ..Branch::default() });
            Group {
                function: *function,
                is_unreachable: *is_unreachable,
                branches: branches.iter().map(branch).chain(unseen).collect(),
                ..Group::default()
            }
        });
        group.active += u64::from(self.now - polled_at < self.stuck_after);
        if state.status == TaskStatus::Woken {
            group.woken += 1;
            return;
        }
        group.count += 1;
        for (branch, since) in group.branches.iter_mut().zip(waits.iter().map(|wait| wait.since).chain([polled_at])) {
            let length = self.now - since;
            branch.longest = branch.longest.max(length);
            branch.total += length;
            if length >= self.stuck_after {
                branch.overdue += 1;
                branch.overdue_time += length;
            }
        }
    }

    fn finish(self) -> Vec<Group> {
        let mut groups: Vec<(GroupKey, Group)> = self.groups.into_iter().collect();
        if groups.len() > MAX_GROUPS {
            groups.sort_by_key(|(_, group)| Reverse((group.branches.iter().any(Branch::may_be_stuck), group.count)));
            groups.truncate(MAX_GROUPS);
            reached(Limit::Groups);
        }
        groups.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        groups.into_iter().map(|(_, group)| group).collect()
    }
}

impl RawSnapshot {
    /// Of the tasks that have been polled from `since` on, and whose records are `wanted`.
    pub(crate) fn take(since: Ticks, wanted: impl Fn(&Record) -> bool) -> RawSnapshot {
        let stuck_after = Rate::get().ticks(Duration::from_nanos(STUCK_NS));
        let mut grouping = Grouping { now: clock::now(), stuck_after, groups: HashMap::new() };
        let (mut tasks, mut waits) = (0, Vec::new());
        let turns_since = grouping.now - Rate::get().ticks(LONGEST_TURN);
        let add = |record: &'static Record, state: TaskState| {
            // A task that a heartbeat has just woken is still stuck at its lock.
            if state.status != TaskStatus::Parked && record.woken_at.get().max(record.polled_at.get()) > turns_since {
                lock_waits(record, grouping.now - stuck_after, &mut waits);
                if (1..=MAX_BRANCHES).contains(&waits.len()) {
                    tasks += 1;
                    return grouping.add(
                        &waits,
                        record.polled_at.get(),
                        TaskState { status: TaskStatus::Parked, ..state },
                    );
                }
            }
            open_waits(record, &mut waits);
            if waits.is_empty() && record.key().is_some_and(TaskKey::is_child) {
                return;
            }
            tasks += 1;
            if state.status == TaskStatus::Running {
                return;
            }
            let woken = OpenWait::woken(record);
            if state.status == TaskStatus::Woken
                && woken.site != Site::NONE
                && waits.iter().all(|wait| wait.site != woken.site)
            {
                waits.push(woken);
            }
            if waits.len() > MAX_BRANCHES {
                waits.drain(..waits.len() - MAX_BRANCHES);
                reached(Limit::Branches);
            }
            grouping.add(&waits, record.polled_at.get(), state);
        };
        for_each_task(|record| record.polled_at.get() >= since && wanted(record), add);
        let (at, ended, mut groups) = (grouping.now, ended_by_site(), grouping.finish());
        for branch in groups.iter_mut().flat_map(|group| &mut group.branches) {
            branch.ended_before = ended.get(&branch.site).copied().unwrap_or(0);
        }
        RawSnapshot { at, tasks, groups }
    }

    /// How many tasks wait and have not been woken.
    pub(crate) fn parked(&self) -> u64 {
        self.groups.iter().map(|group| group.count).sum()
    }

    pub(crate) fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.groups.iter().flat_map(|group| &group.branches)
    }
}

/// The last await at which this task is known to be parked.
pub(super) fn last_await(key: TaskKey) -> Option<Site> {
    let (_, record) = records::find(key).filter(|(_, record)| !record.has(RecordFlag::Running))?;
    let mut waits = Vec::new();
    open_waits(record, &mut waits);
    waits.iter().rfind(|wait| wait.is_certain).map(|wait| wait.site)
}

/// The tasks that were woken before this time and still wait for a worker, as delays up to now.
///
/// `None` if there are more than `most` records to read.
pub(crate) fn woken(before: Ticks, most: u32) -> Option<Vec<Delay>> {
    if records::high_water() > most {
        return None;
    }
    let (now, mut delays) = (clock::now(), Vec::new());
    let add = |record: &'static Record, state: TaskState| {
        let since = record.woken_at.get();
        if state.status == TaskStatus::Woken && since != Ticks::ZERO {
            let runtime = record.runtime.load(Relaxed);
            delays.push(Delay { period: since..now, site: OpenWait::woken(record).site, runtime, tasks: 1 });
        }
    };
    for_each_task(|record| (Ticks(1)..before).contains(&record.woken_at.get()), add);
    Some(delays)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_lone_stuck_task_outranks_any_crowd() {
        let mut grouping = Grouping { now: Ticks(1000), stuck_after: Ticks(100), groups: HashMap::new() };
        let parked = TaskState { status: TaskStatus::Parked, function: 0, is_unreachable: false };
        let mut add = |site: u16, since: u64| {
            let wait = OpenWait { site: Site(site), since: Ticks(since), is_queued: false, is_certain: true, age: 0 };
            grouping.add(&[wait], Ticks(since), parked);
        };
        for site in (1..=2 * MAX_GROUPS as u16).flat_map(|site| [site; 2]) {
            add(site, 990);
        }
        add(9999, 1);
        let groups = grouping.finish();
        assert_eq!(groups.len(), MAX_GROUPS);
        let stuck = groups.last().unwrap().branches[0];
        assert_eq!((stuck.site, stuck.overdue, stuck.longest), (Site(9999), 1, Ticks(999)));
    }
}
