//! A poll, with the samples that fell inside it.

use crate::payload::PollV2;
use crate::symbols;
use asprof_jfr::{Stack, ThreadState};
use foldhash::HashMap;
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
    /// A `Catcher`, which records every poll over its threshold.
    Catcher,
    /// Hooks alone, which record a poll only if a sample hit it.
    #[default]
    Sampled,
    /// A `performance.pr` file.
    SideFile,
}

/// A sample, or a batch of them.
#[derive(Clone, Debug)]
pub struct PollSample {
    /// When it was taken.
    pub unix_ns: i64,
    /// How many samples it stands for.
    pub count: u32,
    /// The thread's state.
    pub state: Option<ThreadState>,
    /// The thread's stack.
    pub stack: Stack,
}

/// One outermost poll.
#[derive(Clone, Debug, Default)]
pub struct Poll {
    /// What recorded it.
    pub source: Source,
    /// The process, if a `Catcher` recorded it.
    pub process_id: Option<u32>,
    /// The kernel's id for the thread.
    pub thread_id: u64,
    /// The thread's name.
    pub thread_name: Option<Arc<str>>,
    /// Its start.
    pub start_unix_ns: i64,
    /// Its start on the file's clock, which is roughly the time since boot.
    pub clock_seconds: f64,
    /// Its length, or its length so far.
    pub duration_ns: u64,
    /// Whether it has ended.
    pub finished: bool,
    /// Whether `allow_blocking` or `block_in_place` accounts for it.
    pub excused: bool,
    /// How much of it they account for, as far as the `Catcher` knew.
    pub excused_ns: u64,
    /// The `Catcher`'s threshold, or 0.
    pub threshold_ns: u64,
    /// What it mostly did.
    pub activity: Activity,
    /// A `Catcher`'s estimate of the time blocked.
    pub blocked_ns: Option<u64>,
    /// A `Catcher`'s estimate of the time on a CPU.
    pub cpu_ns: Option<u64>,
    /// Tokio's id for the task.
    pub task_id: Option<u64>,
    /// The label of the innermost wrapped future that took most of it.
    pub label: Option<Arc<str>>,
    /// Where the task was spawned.
    pub spawned_at: Option<Arc<str>>,
    /// In order of time.
    pub samples: Vec<PollSample>,
}

fn is_inside(stack: &Stack, functions: &[impl AsRef<str>]) -> bool {
    functions.iter().any(|name| symbols::passes_through(stack, name.as_ref()))
}

impl Poll {
    /// A poll without samples.
    pub fn from_record(record: &PollV2<'_>, start_unix_ns: i64) -> Poll {
        let text = |text: &str| (!text.is_empty()).then(|| text.into());
        let estimate = |nanos: u64| (record.activity != Activity::Unknown).then_some(nanos);
        Poll {
            source: Source::Catcher,
            process_id: Some(record.process_id),
            thread_id: record.thread_id.into(),
            thread_name: text(record.thread_name),
            start_unix_ns,
            duration_ns: record.interval.nanos_to(record.interval.end),
            finished: record.finished,
            excused: record.excused,
            excused_ns: record.excused_ns,
            threshold_ns: record.threshold_ns,
            activity: record.activity,
            blocked_ns: estimate(record.blocked_ns),
            cpu_ns: estimate(record.cpu_ns),
            task_id: (record.task_id != 0).then_some(record.task_id),
            label: text(record.label),
            spawned_at: text(record.spawned_at),
            ..Poll::default()
        }
    }

    /// Its end, or how far it had got.
    pub fn end_unix_ns(&self) -> i64 {
        self.start_unix_ns.saturating_add_unsigned(self.duration_ns)
    }

    /// The part of it that is not excused.
    pub fn blamed_ns(&self) -> u64 {
        if self.excused { 0 } else { self.duration_ns.saturating_sub(self.excused_ns) }
    }

    /// Each sample, with the time that it stands for: until the next, and for the first also since the start.
    ///
    /// The watchdog samples at growing intervals, and leaves alone a thread that has not moved.
    pub fn weighted_samples(&self) -> impl Iterator<Item = (&PollSample, u64)> {
        let boundary = |index: usize| match self.samples.get(index) {
            Some(_) if index == 0 => self.start_unix_ns,
            Some(sample) => sample.unix_ns,
            None => self.end_unix_ns(),
        };
        self.samples
            .iter()
            .enumerate()
            .map(move |(index, sample)| (sample, boundary(index + 1).abs_diff(boundary(index))))
    }

    /// Its distinct stacks with their time, the largest first. Unless it is excused, excused ones are left out.
    pub fn stacks(&self) -> Vec<(&Stack, u64)> {
        let mut stacks: Vec<(&Stack, u64)> = Vec::new();
        let mut positions: HashMap<*const (), usize> = HashMap::default();
        for (sample, nanos) in self.weighted_samples().filter(|(sample, _)| !sample.stack.is_empty()) {
            // Equal stacks are one allocation.
            let position = *positions.entry(Arc::as_ptr(&sample.stack).cast()).or_insert(stacks.len());
            if position == stacks.len() {
                stacks.push((&sample.stack, 0));
            }
            stacks[position].1 = stacks[position].1.saturating_add(nanos);
        }
        stacks.retain(|(stack, _)| self.excused || symbols::excuse(stack).is_none());
        stacks.sort_by_key(|&(_, nanos)| std::cmp::Reverse(nanos));
        stacks
    }

    /// The time in stacks that pass through any of the named functions.
    pub fn time_inside(&self, functions: &[impl AsRef<str>]) -> u64 {
        let inside = self.stacks().into_iter().filter(|(stack, _)| is_inside(stack, functions));
        inside.fold(0, |sum, (_, nanos)| sum.saturating_add(nanos))
    }

    /// Empties those stacks, so that another gets the blame.
    pub fn hide_stacks_inside(&mut self, functions: &[impl AsRef<str>]) {
        for sample in self.samples.iter_mut().filter(|sample| is_inside(&sample.stack, functions)) {
            sample.stack = Stack::default();
        }
    }

    /// The stack in which it spent the most time.
    pub fn stack(&self) -> Option<&Stack> {
        self.stacks().first().map(|&(stack, _)| stack)
    }

    /// Orders the samples, and adds what only they can tell.
    pub(crate) fn conclude(&mut self) {
        self.samples.sort_by_key(|sample| sample.unix_ns);
        let time_where = |test: &dyn Fn(&PollSample) -> bool| {
            self.weighted_samples()
                .filter(|(sample, _)| test(sample))
                .fold(0u64, |sum, (_, nanos)| sum.saturating_add(nanos))
        };
        let sleeping = time_where(&|sample| sample.state == Some(ThreadState::Sleeping));
        let running = time_where(&|sample| sample.state == Some(ThreadState::Running));
        // A Catcher has timed `allow_blocking` exactly, so then its stacks add nothing.
        let timed =
            |excuse: symbols::Excuse| excuse == symbols::Excuse::AllowBlocking && self.source == Source::Catcher;
        let allowed = time_where(&|sample| symbols::excuse(&sample.stack).is_some_and(|excuse| !timed(excuse)));
        if self.source != Source::Catcher && sleeping.max(running) > 0 {
            self.activity = if sleeping >= running { Activity::Blocked } else { Activity::OnCpu };
        }
        let limit = if self.source == Source::Catcher { self.threshold_ns } else { self.duration_ns / 10 };
        self.excused |= allowed > 0 && self.duration_ns.saturating_sub(allowed) < limit;
    }
}
