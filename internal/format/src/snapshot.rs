//! Where a process's tasks were parked at one moment, and the waits that had ended since the last.

use pollcatch_stacks::Stack;

/// A task that has waited this long for a lock, a permit or room is stuck.
pub const STUCK_NS: u64 = 1_000_000_000;

/// What is known of an await without any name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Joins {
    /// It awaits no `JoinHandle`.
    #[default]
    Nothing,
    Task,
    /// A blocking job that has a thread.
    Job,
    /// A blocking job that has none yet.
    QueuedJob,
    /// No await was seen, and the stack is only the name of the task's future.
    Unseen,
}

/// One await of some parked tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Await {
    pub stack: Stack,
    pub joins: Joins,
    /// False if one of the task's waits has ended, and it may have been this one.
    pub is_certain: bool,
    pub longest_ns: u64,
    /// How many have waited for [`STUCK_NS`] or more, and the sum of those waits.
    pub overdue: u64,
    pub overdue_ns: u64,
}

/// Tasks that wait at the same awaits. A child of a `FuturesUnordered` counts as a task.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parked {
    pub count: u64,
    /// More of them, which have been woken and wait for a worker.
    pub woken: u64,
    /// How many of all those were polled in the last second.
    pub active: u64,
    /// In the order in which they last cloned the waker.
    pub awaits: Vec<Await>,
}

/// Waits of a millisecond or more that have ended in the same way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waited {
    pub stack: Stack,
    /// Whether they were a job's waits for a thread of the blocking pool.
    pub is_for_pool: bool,
    /// False if the wait that ended may have been another of the same task's.
    pub is_certain: bool,
    /// The code that ended them, and the await that its task had come from. Either may be empty.
    pub releaser: Stack,
    pub held_over: Stack,
    /// Lengths that are alike: their mean, and their count.
    pub lengths: Vec<(u64, u64)>,
    pub max_ns: u64,
    /// How long before the snapshot the longest ended.
    pub max_ago_ns: u64,
}

/// The last time that a wait at some stack was ended by a release.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Taken {
    pub stack: Stack,
    pub releaser: Stack,
    pub ago_ns: u64,
    /// Where the task that got it is parked now. Empty if it is not.
    pub taker: Stack,
}

/// A table of ours that was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Tasks,
    Stacks,
    Branches,
    Events,
    Groups,
}

impl Limit {
    /// In the order of their bits.
    pub const ALL: [Limit; 5] = [Limit::Tasks, Limit::Stacks, Limit::Branches, Limit::Events, Limit::Groups];

    pub fn explain(self) -> &'static str {
        match self {
            Limit::Tasks => {
                "The awaits of some tasks were not watched: there were over 16 million, or memory ran short."
            }
            Limit::Stacks => "Some awaits have no stack: the limit of 16,383 distinct stacks was reached.",
            Limit::Branches => "A task waited at more awaits at once than are kept, so some are not shown.",
            Limit::Events => {
                "Some waits and delays were not counted, because they came faster than they could be read."
            }
            Limit::Groups => "Tasks were parked in over 1,024 ways, so some of those ways are left out.",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub run: u64,
    pub unix_ns: i64,
    /// The tasks that had been polled and had not ended, parked or not.
    pub tasks: u64,
    /// Whether the futures inside a `FuturesUnordered` or a `Shared` were watched.
    pub sees_children: bool,
    /// The same for the futures inside `measure` and `profile`.
    pub sees_measured: bool,
    pub limits: Vec<Limit>,
    pub parked: Vec<Parked>,
    pub waited: Vec<Waited>,
    pub taken: Vec<Taken>,
    /// Where the blocking pool's threads were while jobs waited for one, and how many were seen there.
    pub jobs: Vec<(Stack, u64)>,
}

impl Snapshot {
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Stack> {
        let parked = self.parked.iter_mut().flat_map(|parked| &mut parked.awaits).map(|at| &mut at.stack);
        let waited = self.waited.iter_mut().flat_map(|it| [&mut it.stack, &mut it.releaser, &mut it.held_over]);
        let taken = self.taken.iter_mut().flat_map(|it| [&mut it.stack, &mut it.releaser, &mut it.taker]);
        parked.chain(waited).chain(taken).chain(self.jobs.iter_mut().map(|(stack, _)| stack))
    }
}
