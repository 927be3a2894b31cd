//! Where a process's tasks were parked at one moment, and the waits that had ended since the last.

use crate::poll::Span;
use pollcatch_stacks::Stack;
use std::sync::Arc;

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
    /// The same, and the task has neither a waker nor a `JoinHandle` left. It can never run again.
    Unwakeable,
}

impl Joins {
    /// Whether the stack is that of an await.
    pub fn has_await(self) -> bool {
        !matches!(self, Joins::Unseen | Joins::Unwakeable)
    }
}

/// One await of some parked tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Await {
    pub stack: Stack,
    pub joins: Joins,
    pub label: Option<Arc<str>>,
    /// False if one of the task's waits has ended, and it may have been this one.
    pub is_certain: bool,
    pub longest_ns: u64,
    pub total_ns: u64,
    /// How many waits ended there between the reading of the tasks and the writing of the snapshot.
    pub ended_since: u64,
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

/// Waits that have ended in the same way, with who ended them.
///
/// They are all the waits of a millisecond or more for a lock, a permit, room or the blocking pool. Of any other kind they
/// are a sample, mostly of the long ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waited {
    pub stack: Stack,
    pub joins: Joins,
    pub label: Option<Arc<str>>,
    /// Whether they were a job's waits for a thread of the blocking pool.
    pub is_for_pool: bool,
    /// False if the wait that ended may have been another of the same task's.
    pub is_certain: bool,
    /// The code that ended them, and the await that its task had come from. Either may be empty.
    pub releaser: Stack,
    pub held_over: Stack,
    /// Whether that task spent most of each wait in one poll.
    pub was_running: bool,
    /// Lengths that are alike: their mean, and their count.
    pub lengths: Vec<(u64, u64)>,
    pub max_ns: u64,
    /// How long before the snapshot the longest ended.
    pub max_ago_ns: u64,
}

/// A set of lengths.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// The middle of each bucket, and its count.
    pub buckets: Vec<(u64, u64)>,
    pub total_ns: u64,
    pub max_ns: u64,
}

/// How some waits ended. That says what the other await of an [`EndedAwaits`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WaitEnd {
    /// They were woken. The other await, if there is one, began just before in the same task and was still open.
    #[default]
    Woken,
    /// Their future was dropped. The other await, if there is one, had woken the task.
    Cancelled,
    /// A waker was woken that could be of this await or of the other, which is older.
    Either,
    /// They had been woken, and then went unpolled for this long while their task waited at the other await.
    Unpolled,
    /// Each is the whole time of one future of `profile` at this await. The label is that future's.
    Profiled,
}

impl WaitEnd {
    /// In the order of their codes.
    pub const ALL: [WaitEnd; 5] =
        [WaitEnd::Woken, WaitEnd::Cancelled, WaitEnd::Either, WaitEnd::Unpolled, WaitEnd::Profiled];
}

/// All the waits at one await that have ended in the same way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndedAwaits {
    pub stack: Stack,
    pub joins: Joins,
    pub label: Option<Arc<str>>,
    pub end: WaitEnd,
    pub other: Stack,
    pub other_joins: Joins,
    pub lengths: Histogram,
    /// How many came in a row: their task had been woken at this await once or twice before.
    pub repeats: u64,
    /// How long before the snapshot the longest ended.
    pub max_ago_ns: u64,
}

/// How far a labelled future has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RequestState {
    /// It has returned, or has been cancelled.
    #[default]
    Ended,
    /// It was dropped as its runtime shut down.
    Abandoned,
    /// It is still under way, so a later snapshot counts it again.
    Open,
}

/// The labelled futures with one label that are in one state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestCounts {
    pub label: Arc<str>,
    pub state: RequestState,
    pub lengths: Histogram,
}

/// The time that one future spent at one await. The stack is empty for the time at no known await.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestAwait {
    pub stack: Stack,
    pub joins: Joins,
    pub count: u64,
    pub total_ns: u64,
}

/// One of the slowest labelled futures since the last snapshot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlowRequest {
    pub label: Arc<str>,
    pub start_unix_ns: i64,
    pub running_ns: u64,
    pub queued_ns: u64,
    pub awaits: Vec<RequestAwait>,
    pub spans: Vec<Span>,
}

impl SlowRequest {
    pub fn waiting_ns(&self) -> u64 {
        self.awaits.iter().fold(0, |sum, at| sum.saturating_add(at.total_ns))
    }

    pub fn duration_ns(&self) -> u64 {
        self.running_ns.saturating_add(self.queued_ns).saturating_add(self.waiting_ns())
    }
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
            Limit::Stacks => "Some awaits have no stack or no label: the table of distinct stacks was full.",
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
    /// Whether the run counts every wait and every labelled future. Older releases did not.
    pub has_profile: bool,
    pub limits: Vec<Limit>,
    pub parked: Vec<Parked>,
    /// Some of the waits that have ended, by who ended them. Each is in `ended` too.
    pub waited: Vec<Waited>,
    pub taken: Vec<Taken>,
    /// The profile: every wait that has ended since the last snapshot that had one.
    pub ended: Vec<EndedAwaits>,
    pub requests: Vec<RequestCounts>,
    pub slowest: Vec<SlowRequest>,
    /// Where the blocking pool's threads were while jobs waited for one, and how many were seen there.
    pub jobs: Vec<(Stack, u64)>,
}

impl Snapshot {
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Stack> {
        let parked = self.parked.iter_mut().flat_map(|parked| &mut parked.awaits).map(|at| &mut at.stack);
        let waited = self.waited.iter_mut().flat_map(|it| [&mut it.stack, &mut it.releaser, &mut it.held_over]);
        let taken = self.taken.iter_mut().flat_map(|it| [&mut it.stack, &mut it.releaser, &mut it.taker]);
        let ended = self.ended.iter_mut().flat_map(|it| [&mut it.stack, &mut it.other]);
        let slowest = self.slowest.iter_mut().flat_map(|request| &mut request.awaits).map(|at| &mut at.stack);
        parked
            .chain(waited)
            .chain(taken)
            .chain(ended)
            .chain(slowest)
            .chain(self.jobs.iter_mut().map(|(stack, _)| stack))
    }

    /// Leaves only what is true of its moment, and drops what had ended before.
    pub fn forget_the_past(&mut self) {
        self.waited.clear();
        self.jobs.clear();
        self.ended.clear();
        self.slowest.clear();
        self.requests.retain(|requests| requests.state == RequestState::Open);
    }

    /// Leaves only the waits and the requests whose labels are wanted.
    pub fn retain_labels(&mut self, is_wanted: impl Fn(Option<&str>) -> bool) {
        for parked in &mut self.parked {
            parked.awaits.retain(|at| is_wanted(at.label.as_deref()));
        }
        self.parked.retain(|parked| !parked.awaits.is_empty());
        self.waited.retain(|waited| is_wanted(waited.label.as_deref()));
        self.ended.retain(|ended| is_wanted(ended.label.as_deref()));
        self.requests.retain(|requests| is_wanted(Some(&requests.label)));
        self.slowest.retain(|request| is_wanted(Some(&request.label)));
    }
}
