//! A long poll: the one shape that it has in the `Catcher`, in live reports and in the decoder.

use asprof_jfr::ThreadState;
use pollcatch_stacks::Stack;
use std::fmt;
use std::sync::Arc;

/// An estimate of what a long poll mostly did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Activity {
    /// It slept in the kernel: on I/O, a lock or a timer.
    Blocked,
    /// It computed.
    OnCpu,
    /// It was ready to run, and was long only because the machine ran something else.
    Descheduled,
    /// Too little of it was observed to say.
    #[default]
    Unknown,
}

impl Activity {
    /// Its name in JSON.
    #[doc(hidden)]
    pub fn key(self) -> &'static str {
        match self {
            Activity::Blocked => "blocked",
            Activity::OnCpu => "on_cpu",
            Activity::Descheduled => "descheduled",
            Activity::Unknown => "unknown",
        }
    }
}

impl std::fmt::Display for Activity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Activity::OnCpu { "on the CPU" } else { self.key() })
    }
}

/// What recorded a poll.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// A `Catcher`, which times every poll.
    Catcher,
    /// An older `Catcher` that watched the worker's progress, so the length is an estimate.
    Watched,
    /// No one poll, but the sum of stretches in which a worker ran short ones without a rest.
    Busy,
    /// Hooks alone, which record a poll only if a sample hit it.
    #[default]
    Sampled,
    /// A `performance.pr` file.
    SideFile,
}

/// Why a thread that was ready did not run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Shortage {
    /// Other threads had the cores.
    #[default]
    Cores,
    /// The cgroup had used up its quota.
    Throttled,
    /// The whole process was stopped, or its machine was frozen.
    Paused,
}

impl Shortage {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["waiting_for_core", "throttled", "paused"][self as usize]
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["waiting for a core", "throttled by the cgroup's quota", "with the process paused"][*self as usize])
    }
}

/// The kind of thing that a blocked thread waited on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WaitKind {
    Sleep,
    /// Any futex, until its stack has names that say more.
    Lock,
    Socket,
    File,
    Pipe,
    Child,
    PageFault,
    Other,
    Channel,
    Condvar,
    /// Another thread's end, or its work: a join, rayon, or a `block_on`.
    Thread,
}

impl WaitKind {
    /// In the order of their numbers in a payload.
    pub(crate) const ALL: [WaitKind; 11] = [
        Self::Sleep,
        Self::Lock,
        Self::Socket,
        Self::File,
        Self::Pipe,
        Self::Child,
        Self::PageFault,
        Self::Other,
        Self::Channel,
        Self::Condvar,
        Self::Thread,
    ];

    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["sleep", "lock", "socket", "file", "pipe", "child", "page_fault", "other", "channel", "condvar", "thread"]
            [self as usize]
    }
}

/// What a blocked thread waited on. It displays as the words after "waited".
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Wait {
    pub kind: WaitKind,
    /// A path, a socket's peer, or `stdout` or `stderr`.
    pub target: Option<Arc<str>>,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plain, before_target) = match self.kind {
            WaitKind::Sleep => ("in a sleep", ""),
            WaitKind::Lock => ("for a lock", ""),
            WaitKind::Socket => ("on a socket", "on a socket to "),
            WaitKind::File => ("on a file", "on the file "),
            WaitKind::Pipe => ("on a pipe", "on the pipe "),
            WaitKind::Child => ("for a child process", ""),
            WaitKind::PageFault => ("for page faults", ""),
            WaitKind::Channel => ("on a blocking channel", ""),
            WaitKind::Condvar => ("on a condition variable", ""),
            WaitKind::Thread => ("for another thread", ""),
            WaitKind::Other => ("in the kernel", "on "),
        };
        match &self.target {
            Some(target) => write!(f, "{before_target}{target}"),
            None => f.write_str(plain),
        }
    }
}

/// A thread that held the lock for which a poll waited.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub thread_id: u64,
    pub thread_name: Arc<str>,
    pub stack: Stack,
    /// Whether the lock itself named this thread.
    pub certain: bool,
    /// Whether it does not hold the lock, but waits to write. That keeps new readers out.
    pub is_waiting_writer: bool,
}

impl Holder {
    /// The words before its name. `rank` is 0 for the likeliest.
    pub fn introduction(certain: bool, is_waiting_writer: bool, rank: usize) -> &'static str {
        match (certain, rank) {
            _ if is_waiting_writer => "also waiting, to write:",
            (true, _) => "held by",
            (false, 0) => "likely held by",
            (false, _) => "or by",
        }
    }
}

/// A `tracing` span that a poll was in.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub name: Arc<str>,
    pub fields: Vec<(Arc<str>, Arc<str>)>,
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        for (name, value) in &self.fields {
            write!(f, " {name}={value}")?;
        }
        Ok(())
    }
}

/// A sample, or a batch of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PollSample {
    /// When it was taken.
    pub unix_ns: i64,
    /// How many samples it stands for.
    pub count: u32,
    pub state: Option<ThreadState>,
    /// Empty if none could be taken.
    pub stack: Stack,
    /// The time that it stands for.
    pub weight_ns: u64,
    pub wait: Option<Wait>,
    /// Whether the thread was inside `allow_blocking`.
    pub allowed: bool,
}

/// Tasks that were ready to run during a long poll, and had to wait for a worker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Victim {
    /// The await that they had been woken from.
    pub stack: Stack,
    pub label: Option<Arc<str>>,
    pub tasks: u64,
    /// The part of their delays that this poll is charged with, and the most that one of them waited during it.
    pub total_ns: u64,
    pub max_ns: u64,
}

/// One outermost poll.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Poll {
    pub source: Source,
    /// The `Catcher` that recorded it, or 0.
    pub run: u64,
    pub process_id: Option<u32>,
    /// The kernel's id for the thread.
    pub thread_id: u64,
    pub thread_name: Option<Arc<str>>,
    /// The number of the thread's runtime within the run, and its count of workers. 0 if it is not known.
    pub runtime: u32,
    pub workers: u32,
    pub start_unix_ns: i64,
    /// Its start on the file's clock, which is roughly the time since boot.
    pub clock_seconds: f64,
    /// Its length, or its length so far.
    pub duration_ns: u64,
    /// If the length is an estimate, the part that was seen for sure. For [`Source::Busy`], the longest stretch.
    pub least_ns: Option<u64>,
    pub finished: bool,
    /// Whether it was still waiting for a lock or a future inside `block_in_place` at the end, and so has no excuse.
    pub is_hung: bool,
    /// Whether it was recorded while it was still running.
    pub was_stuck: bool,
    /// Whether `allow_blocking` or `block_in_place` accounts for it.
    pub excused: bool,
    /// How much of it they account for, as far as the `Catcher` timed it.
    pub excused_ns: u64,
    /// The `Catcher`'s threshold, or 0.
    pub threshold_ns: u64,
    pub activity: Activity,
    /// The time blocked, if the `Catcher` saw enough to say.
    pub blocked_ns: Option<u64>,
    /// The time on a CPU, likewise.
    pub cpu_ns: Option<u64>,
    /// The time for which it was ready to run and did not, and why.
    pub starved_ns: u64,
    pub shortage: Shortage,
    /// Whether it was passed over because too many polls were long at once.
    pub unsampled: bool,
    /// Tokio's id for the task.
    pub task_id: Option<u64>,
    /// The label of the innermost wrapped future that took most of it.
    pub label: Option<Arc<str>>,
    /// Where the task was spawned.
    pub spawned_at: Option<Arc<str>>,
    /// The outermost first.
    pub spans: Vec<Span>,
    /// Whether the other threads were searched for the holder of a lock.
    pub sought_holders: bool,
    /// The likeliest first.
    pub holders: Vec<Holder>,
    /// The tasks that it delayed, the worst first.
    pub victims: Vec<Victim>,
    /// For how much of it no thread polled the runtime's sockets and timers, while the other workers slept.
    pub driver_unpolled_ns: u64,
    /// In order of time.
    pub samples: Vec<PollSample>,
}

impl Poll {
    /// A record keeps this many kinds of victim. Its writer sums up the rest in the last.
    pub const MAX_VICTIMS: usize = 6;

    /// Its end, or how far it had got.
    pub fn end_unix_ns(&self) -> i64 {
        self.start_unix_ns.saturating_add_unsigned(self.duration_ns)
    }

    /// Whether a `Catcher` recorded it.
    pub fn is_caught(&self) -> bool {
        matches!(self.source, Source::Catcher | Source::Watched | Source::Busy)
    }

    /// Weighs async-profiler's samples: each stands for the time until the next, and the first also since the start.
    pub fn weigh_by_time(&mut self) {
        self.samples.sort_by_key(|sample| sample.unix_ns);
        let mut until = self.end_unix_ns();
        for (index, sample) in self.samples.iter_mut().enumerate().rev() {
            let from = if index == 0 { self.start_unix_ns } else { sample.unix_ns };
            sample.weight_ns = until.abs_diff(from);
            until = from;
        }
        let time_in = |state: ThreadState| {
            let samples = self.samples.iter().filter(|sample| sample.state == Some(state));
            samples.map(|sample| sample.weight_ns).fold(0, u64::saturating_add)
        };
        let (sleeping, running) = (time_in(ThreadState::Sleeping), time_in(ThreadState::Running));
        if !self.is_caught() && sleeping.max(running) > 0 {
            self.activity = if sleeping >= running { Activity::Blocked } else { Activity::OnCpu };
        }
    }

    /// Every stack in it, so that their frames can be given names.
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Stack> {
        let samples = self.samples.iter_mut().map(|sample| &mut sample.stack);
        let holders = self.holders.iter_mut().map(|holder| &mut holder.stack);
        let victims = self.victims.iter_mut().map(|victim| &mut victim.stack);
        samples.chain(holders).chain(victims)
    }
}
