//! Reads every record from outside, and groups the tasks by their awaits. No worker waits for it.

use super::limits::reached;
use super::records::{BRANCHES, FLAGS, Mark, ROOT_PARKED, ROOT_RUNNING, Record, State};
use super::sites::Site;
use crate::clock::{self, Ticks};
use pollcatch_report::waits::Limit;
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The tasks whose states are asked for at once.
const BATCH: usize = 1024;
const MAX_GROUPS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Parked,
    /// It waits for a worker.
    Woken,
    Running,
    Ended,
}

/// What a task's own memory says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskState {
    pub(crate) status: Status,
    /// Its runtime's number, and the address of the function that polls its type of future. Each is 0 if not known.
    pub(crate) runtime: u64,
    pub(crate) function: u64,
}

/// One await of a group.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Branch {
    pub(crate) site: Site,
    pub(crate) is_queued: bool,
    pub(crate) longest: Ticks,
    /// How many have waited for the time that makes a task stuck, and the sum of those waits.
    pub(crate) overdue: (u64, Ticks),
}

/// Tasks whose last poll left the same awaits.
#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    /// Without any await there is one branch with no site, and this says what future they are.
    pub(crate) function: Option<u64>,
    pub(crate) branches: Vec<Branch>,
    pub(crate) count: u64,
    pub(crate) woken: u64,
    pub(crate) active: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    pub(crate) at: Ticks,
    pub(crate) tasks: u64,
    pub(crate) groups: Vec<Group>,
}

/// The awaits that a task's last poll left, in its order, each with its start.
fn marks_of(record: &Record) -> impl Iterator<Item = (Mark, Ticks)> + Clone + use<> {
    let poll = record.turn().poll();
    let mut marks: [(Mark, Ticks); BRANCHES] =
        std::array::from_fn(|branch| (record.mark(branch), record.since[branch].get()));
    marks.sort_unstable_by_key(|(mark, _)| mark.turn());
    marks.into_iter().filter(move |(mark, _)| mark.state() != State::Empty && mark.turn().poll() == poll)
}

/// The last await that the task with this record is parked at.
pub(crate) fn awaits_of(id: u32) -> Option<Site> {
    let record = Record::get(id).filter(|record| matches!(record.task.load(Acquire) & FLAGS, 0 | ROOT_PARKED))?;
    marks_of(record).filter(|(mark, _)| mark.is_waiting()).last().map(|(mark, _)| mark.site())
}

/// Visits the records that are `wanted`, each with its task's state. `states` reads those of tasks by their addresses.
fn visit(
    wanted: impl Fn(&Record) -> bool,
    states: impl Fn(&[u64]) -> Vec<Option<TaskState>>,
    mut visit: impl FnMut(&Record, TaskState),
) {
    let mut all = Record::all().filter(|(_, record, _)| wanted(record)).peekable();
    while all.peek().is_some() {
        let (roots, tasks): (Vec<_>, Vec<_>) = all.by_ref().take(BATCH).partition(|(_, _, task)| task & FLAGS != 0);
        let read = states(&tasks.iter().map(|&(_, _, task)| task).collect::<Vec<_>>());
        let known = tasks.into_iter().zip(read).chain(roots.into_iter().map(|root| (root, None)));
        // A task that has been freed meanwhile has left other bytes in its place.
        for ((_, record, task), state) in known.filter(|((_, record, task), _)| record.task.load(Acquire) == *task) {
            let status = match task & FLAGS {
                ROOT_RUNNING => Status::Running,
                0 | ROOT_PARKED if record.woken_at.get() != Ticks::ZERO => Status::Woken,
                ROOT_PARKED => Status::Parked,
                // If the kernel will not read a task for us, only an await shows that it has not ended.
                0 if marks_of(record).next().is_some() => Status::Parked,
                _ => Status::Ended,
            };
            visit(record, state.unwrap_or(TaskState { status, runtime: 0, function: 0 }));
        }
    }
}

impl Census {
    /// How many tasks wait and have not been woken.
    pub(crate) fn parked(&self) -> u64 {
        self.groups.iter().map(|group| group.count).sum()
    }

    /// Of the tasks that have been polled from `since` on, and whose runtime is `wanted`.
    pub(crate) fn take(
        since: Ticks,
        second: Ticks,
        states: impl Fn(&[u64]) -> Vec<Option<TaskState>>,
        wanted: impl Fn(u64) -> bool,
    ) -> Census {
        let (now, mut tasks, mut groups) = (clock::now(), 0, HashMap::<_, Group>::new());
        let add = |record: &Record, TaskState { status, runtime, function }| {
            if status == Status::Ended || !wanted(runtime) {
                return;
            }
            tasks += 1;
            // Its state was read a moment ago, with a whole batch.
            let is_woken = status == Status::Parked && record.woken_at.get() != Ticks::ZERO;
            let status = if is_woken { Status::Woken } else { status };
            let marks = marks_of(record).filter(|(mark, _)| status == Status::Woken || mark.is_waiting());
            let mut key = ([None; BRANCHES], marks.clone().next().is_none().then_some(function));
            key.0
                .iter_mut()
                .zip(marks.clone())
                .for_each(|(key, (mark, _))| *key = Some((mark.site(), mark.state() == State::Queued)));
            if status == Status::Running {
                return;
            } else if groups.len() >= MAX_GROUPS && !groups.contains_key(&key) {
                return reached(Limit::Groups);
            }
            let group = groups.entry(key).or_insert_with(|| {
                let branches = key.0.into_iter().flatten().map(|(site, is_queued)| Branch {
                    site,
                    is_queued,
                    ..Branch::default()
                });
                Group {
                    function: key.1,
                    branches: branches.chain(key.1.map(|_| Branch::default())).collect(),
                    ..Group::default()
                }
            });
            let polled_at = record.polled_at.get();
            group.active += u64::from(now - polled_at < second);
            if status == Status::Woken {
                return group.woken += 1;
            }
            group.count += 1;
            for (branch, since) in group.branches.iter_mut().zip(marks.map(|(_, since)| since).chain([polled_at])) {
                branch.longest = branch.longest.max(now - since);
                if now - since >= second {
                    branch.overdue = (branch.overdue.0 + 1, branch.overdue.1 + (now - since));
                }
            }
        };
        visit(|record| record.polled_at.get() >= since, states, add);
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable_by_key(|&(key, _)| key);
        Census { at: now, tasks, groups: groups.into_iter().map(|(_, group)| group).collect() }
    }
}

/// The tasks that were woken before this time and still wait for a worker, as delays up to now.
///
/// `None` if there are more than `most` records to read.
pub(crate) fn woken(
    before: Ticks,
    most: u32,
    states: impl Fn(&[u64]) -> Vec<Option<TaskState>>,
) -> Option<Vec<super::Delay>> {
    (Record::count() <= most).then_some(())?;
    let (now, mut delays) = (clock::now(), Vec::new());
    let add = |record: &Record, state: TaskState| {
        let woken = (0..BRANCHES).map(|branch| record.mark(branch)).find(|mark| mark.state() == State::Woken);
        let (site, label, since) =
            (woken.map_or(Site::NONE, Mark::site), record.label.load(Relaxed), record.woken_at.get());
        let delay = super::Delay { period: since..now, site, label, runtime: state.runtime as u32, tasks: 1 };
        delays.extend((state.status == Status::Woken && since != Ticks::ZERO).then_some(delay));
    };
    visit(|record| (Ticks(1)..before).contains(&record.woken_at.get()), states, add);
    Some(delays)
}
