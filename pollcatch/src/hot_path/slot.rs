//! What one thread shares with the watchdog.

use super::events::EventQueue;
use super::profile::ProfileTable;
use super::records::Spares;
use crate::capture::{SampleBuffer, Timer, Walker};
use crate::clock::{Rate, SharedTicks, Ticks};
use crate::os::{SharedRef, Thread};
use pollcatch_format::PollCounts;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

/// How a poll came to be seen, in the order of `PollCounts`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum PollKind {
    Task,
    #[default]
    Hooks,
    Wrapped,
    Root,
}

/// Which task is polled. An id of 0 is none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Task {
    pub(crate) id: u64,
    pub(crate) spawned_at: Option<&'static Location<'static>>,
}

/// A runtime or a `LocalSet`, as a thread that polls its tasks knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Runtime {
    /// 0 if it is not known.
    pub(crate) number: u64,
    /// The address of its scheduler, if this thread is one of its workers. 0 for a thread that runs it in `block_on`.
    pub(crate) scheduler: u64,
    /// 0 if only the watchdog can count them.
    pub(crate) workers: u32,
}

impl Runtime {
    pub(super) const NONE: Runtime = Runtime { number: 0, scheduler: 0, workers: 0 };
}

/// A job of the blocking pool. A worker's own loop is one too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Job {
    /// Zero for none.
    pub(crate) start: Ticks,
    /// The first word of its closure. For a worker's loop, that points to the worker.
    pub(crate) key: u64,
    /// The bytes of its task, which all workers' loops have in common.
    pub(crate) size: u32,
}

/// A thread's CPU time at some moment: its last reading of that clock, and its time in polls since.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CpuMark {
    pub(crate) read_ns: u64,
    pub(crate) polled: Ticks,
}

impl CpuMark {
    pub(crate) fn ticks(self, rate: Rate) -> Ticks {
        rate.ticks(Duration::from_nanos(self.read_ns)) + self.polled
    }
}

/// What a thread says of its poll.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Facts {
    pub(crate) task: Task,
    pub(crate) runtime: Runtime,
    /// The job that the poll runs inside.
    pub(crate) job: Job,
    pub(crate) label: &'static str,
    /// The time inside `allow_blocking`.
    pub(crate) allowed: Ticks,
}

/// The thread that has a slot, or had it last.
#[derive(Default)]
pub(crate) struct SlotOwner {
    pub(crate) thread: Thread,
    pub(crate) is_alive: bool,
    /// Whether it has polled. A thread that only runs blocking jobs has not.
    pub(super) has_polled: bool,
    pub(super) timer: Option<Timer>,
}

/// One thread's current poll. Only that thread writes the first part, which has its cache lines to itself.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Slot {
    /// Zero between polls.
    pub(crate) start: SharedTicks,
    polls: [AtomicU64; 4],
    /// The time in polls since the thread last read its CPU clock.
    pub(super) polled: SharedTicks,
    task_id: AtomicU64,
    spawned_at: SharedRef<Location<'static>>,
    kind: AtomicU8,
    /// Whether the thread has polled a wrapped future that was in no task.
    has_wrapper: AtomicBool,
    workers: AtomicU32,
    /// That reading, when it was taken, and when the thread was last found to have rested.
    cpu_ns: AtomicU64,
    pub(crate) read_at: SharedTicks,
    pub(crate) rested_at: SharedTicks,
    runtime: [AtomicU64; 2],
    job: [AtomicU64; 3],
    /// Of the innermost wrapped future being polled.
    pub(crate) label: SharedRef<&'static str>,
    /// The start of the poll that `allowed` is about.
    allowed_in: SharedTicks,
    allowed: SharedTicks,
    /// When the current `allow_blocking` began, or zero.
    pub(crate) allowing_since: SharedTicks,
    /// The ids of the `tracing` spans that the thread is in, the outermost first, and how many those are.
    pub(crate) spans: [AtomicU64; 16],
    pub(crate) span_depth: AtomicUsize,
    pub(crate) index: usize,
    /// The kernel's id for the owner.
    pub(crate) thread_id: AtomicU32,
    pub(crate) spares: Spares,
    pub(crate) events: EventQueue,
    pub(crate) profile: ProfileTable,
    pub(super) walker: Walker,
    pub(crate) buffer: SampleBuffer,
    /// Locked by the thread only when it takes the slot, at its first poll, and when it exits.
    pub(crate) owner: Mutex<SlotOwner>,
}

impl Slot {
    pub(super) fn new(index: usize) -> Slot {
        Slot { index, ..Slot::default() }
    }

    /// Forgets what the next owner must not inherit.
    pub(super) fn clear(&self) {
        self.start.set(Ticks::ZERO);
        self.label.set(None);
        self.allowing_since.set(Ticks::ZERO);
        self.span_depth.store(0, Relaxed);
        self.has_wrapper.store(false, Relaxed);
        self.polled.set(Ticks::ZERO);
        self.set_runtime(Runtime::NONE);
        self.set_job(Job::default());
    }

    #[inline(always)]
    pub(super) fn begin(&self, kind: PollKind, task: Task, start: Ticks) {
        let count = &self.polls[kind as usize];
        count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
        self.kind.store(kind as u8, Relaxed);
        self.task_id.store(task.id, Relaxed);
        self.spawned_at.set(task.spawned_at);
        self.start.set(start);
    }

    /// Takes back the count of a poll that is only a part of another.
    pub(super) fn uncount(&self, kind: PollKind) {
        let count = &self.polls[kind as usize];
        count.store(count.load(Relaxed).wrapping_sub(1), Relaxed);
    }

    pub(super) fn note_reading(&self, now: Ticks, cpu_ns: u64) {
        self.cpu_ns.store(cpu_ns, Relaxed);
        self.polled.set(Ticks::ZERO);
        self.read_at.set(now);
    }

    /// As of the start of the open poll.
    pub(crate) fn cpu_mark(&self) -> CpuMark {
        CpuMark { read_ns: self.cpu_ns.load(Relaxed), polled: self.polled.get() }
    }

    #[inline]
    pub(super) fn set_spawn_location(&self, location: &'static Location<'static>) {
        self.spawned_at.set(Some(location));
    }

    #[inline]
    pub(super) fn note_wrapper(&self) {
        self.has_wrapper.store(true, Relaxed);
    }

    /// Whether the thread runs tasks from inside `block_on`, whose own future nothing times.
    pub(super) fn has_untimed_root(&self) -> bool {
        let runtime = self.runtime();
        runtime.number != 0 && runtime.scheduler == 0 && !self.has_wrapper.load(Relaxed)
    }

    pub(super) fn set_runtime(&self, runtime: Runtime) {
        self.runtime[0].store(runtime.number, Relaxed);
        self.runtime[1].store(runtime.scheduler, Relaxed);
        self.workers.store(runtime.workers, Relaxed);
    }

    /// What a root future on this thread has in place of its runtime's number. Those numbers count up from 1.
    #[cfg(feature = "tokio")]
    pub(crate) fn root_number(&self) -> u32 {
        u32::MAX - self.index as u32
    }

    /// The last whose task it polled.
    pub(crate) fn runtime(&self) -> Runtime {
        let [number, scheduler] = self.runtime.each_ref().map(|word| word.load(Relaxed));
        Runtime { number, scheduler, workers: self.workers.load(Relaxed) }
    }

    pub(super) fn set_job(&self, job: Job) {
        self.job[0].store(job.start.0, Relaxed);
        self.job[1].store(job.key, Relaxed);
        self.job[2].store(job.size.into(), Relaxed);
    }

    pub(crate) fn job(&self) -> Job {
        let [start, key, size] = self.job.each_ref().map(|word| word.load(Relaxed));
        Job { start: Ticks(start), key, size: size as u32 }
    }

    pub(super) fn kind(&self) -> PollKind {
        [PollKind::Task, PollKind::Hooks, PollKind::Wrapped, PollKind::Root][usize::from(self.kind.load(Relaxed) & 3)]
    }

    pub(super) fn task(&self) -> Task {
        Task { id: self.task_id.load(Relaxed), spawned_at: self.spawned_at.get() }
    }

    pub(super) fn label(&self) -> &'static str {
        self.label.get().map_or("", |label| label)
    }

    /// Of the poll with this start, as of `now`.
    pub(crate) fn facts(&self, start: Ticks, now: Ticks) -> Facts {
        let (since, kind, runtime) = (self.allowing_since.get(), self.kind(), self.runtime());
        let allowing = if since == Ticks::ZERO { since } else { now - since.max(start) };
        // A root future on a current-thread runtime holds up its tasks, but one on another thread holds up none.
        let runtime = if kind == PollKind::Task || runtime.scheduler == 0 { runtime } else { Runtime::NONE };
        let (task, job, label) = (self.task(), self.job(), self.label());
        Facts { task, runtime, job, label, allowed: self.allowed(start) + allowing }
    }

    fn allowed(&self, start: Ticks) -> Ticks {
        if self.allowed_in.get() == start { self.allowed.get() } else { Ticks::ZERO }
    }

    pub(super) fn add_allowed(&self, start: Ticks, ticks: Ticks) {
        self.allowed.set(self.allowed(start) + ticks);
        self.allowed_in.set(start);
    }

    pub(crate) fn counts(&self) -> PollCounts {
        PollCounts::from(self.polls.each_ref().map(|count| count.load(Relaxed)))
    }
}
