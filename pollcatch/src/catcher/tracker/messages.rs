//! What the tracker is told, and what it answers.

use super::account::{Division, Entry};
use super::naps::Scheduled;
use crate::capture::Trace;
use crate::clock::Ticks;
use crate::os::Thread;
use crate::slot::Facts;
use pollcatch_report::{Source, Span, Wait};
use std::ops::Range;

/// The numbers that a worker publishes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    /// Its parks and unparks, so that an even count means awake.
    pub(crate) parks: u64,
    pub(crate) busy: Ticks,
}

impl Progress {
    pub(crate) fn is_awake(self) -> bool {
        self.parks.is_multiple_of(2)
    }
}

/// The worker that a thread runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Worker {
    pub(crate) runtime: u32,
    pub(crate) index: usize,
    /// How many the runtime has.
    pub(crate) count: u32,
    pub(crate) is_multi_thread: bool,
    /// Whether the thread is sure to be this worker's.
    pub(crate) is_sure: bool,
    pub(crate) progress: Progress,
}

/// One thread, as its slot and its runtime show it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct View {
    pub(crate) thread: Thread,
    /// The start of the poll that the hooks are in, or zero.
    pub(crate) poll_start: Ticks,
    /// Whether that poll had ended by the time that the worker's numbers were read.
    pub(crate) is_poll_over: bool,
    /// How many polls the hooks have begun.
    pub(crate) polls: u64,
    /// Its CPU time, unless it is at rest.
    pub(crate) cpu: Option<Ticks>,
    pub(crate) worker: Option<Worker>,
    /// Whether another thread has just taken over its worker.
    pub(crate) is_displaced: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Seen {
    /// A timer's sample, `gap` of CPU time after the last.
    Sampled { trace: Trace, gap: Ticks },
    /// A look found it on a CPU, or ready for one.
    #[default]
    Running,
    /// A look found it blocked. `None` if it has not moved since the last.
    Blocked(Option<(Trace, Wait)>),
}

impl Seen {
    pub(super) fn trace(&self) -> Option<&Trace> {
        match self {
            Seen::Sampled { trace, .. } | Seen::Blocked(Some((trace, _))) => Some(trace),
            _ => None,
        }
    }
}

/// A sample, or the answer to a [`Look`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Sighting {
    pub(crate) slot: usize,
    pub(crate) at: Ticks,
    pub(crate) cpu: Ticks,
    pub(crate) poll_start: Ticks,
    /// Known for a sample only, and otherwise 0.
    pub(crate) task: u64,
    pub(crate) allowed: bool,
    pub(crate) seen: Seen,
    /// Known for a look only.
    pub(crate) facts: Option<Facts>,
    pub(crate) spans: Vec<Span>,
    /// Known for a look that found it running.
    pub(crate) scheduled: Option<Scheduled>,
    /// Known for a look that took a stack without hooks. It changes when a signal interrupts the wait.
    pub(crate) interruption: Option<u64>,
}

/// A long poll that the hooks have timed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timed {
    pub(crate) slot: usize,
    pub(crate) thread: Thread,
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    pub(crate) facts: Facts,
    /// The thread's CPU time at the end, and how often it had slept by then.
    pub(crate) cpu: Ticks,
    pub(crate) sleeps: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Observation {
    /// By slot. It is empty in a step that only answers looks.
    pub(crate) views: Vec<View>,
    /// In order of time for each slot.
    pub(crate) sightings: Vec<Sighting>,
    pub(crate) timed: Vec<Timed>,
    /// A time for which the whole process stood still.
    pub(crate) pause: Option<Range<Ticks>>,
    /// Give up whatever is being held back, because someone waits for it.
    pub(crate) is_settling: bool,
    /// Give up the polls that have not ended, too.
    pub(crate) is_last: bool,
}

/// A request to look at a thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Look {
    pub(crate) slot: usize,
    /// If it is blocked and its CPU time is still this, its stack is known.
    pub(crate) unmoved_at: Option<Ticks>,
}

/// A long poll, before its frames have names.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caught {
    pub(crate) source: Source,
    pub(crate) thread: Thread,
    /// The runtime's number and count of workers, or 0.
    pub(crate) runtime: (u32, u32),
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    /// The part that was seen for sure, if the length is an estimate.
    pub(crate) least: Option<Ticks>,
    pub(crate) finished: bool,
    pub(crate) was_stuck: bool,
    /// Whether only its stacks can say if the thread was running a runtime at all.
    pub(crate) is_unproven: bool,
    pub(crate) unsampled: bool,
    pub(crate) facts: Facts,
    pub(crate) excused: Ticks,
    pub(crate) division: Option<Division>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) spans: Vec<Span>,
}

#[derive(Debug, Default)]
pub(crate) struct Actions {
    pub(crate) looks: Vec<Look>,
    pub(crate) caught: Vec<Caught>,
    /// Threads that turn out not to run the worker that they were thought to, each with its runtime.
    pub(crate) unseat: Vec<(u32, u32)>,
    /// Runtimes that may have shut down.
    pub(crate) probe: Vec<u32>,
    /// When the next step is due. `None` if nothing needs one until a thread starts to poll.
    pub(crate) wake: Option<Ticks>,
}

impl Caught {
    /// Its length, less the time for which it lacked a CPU.
    pub(super) fn own_time(&self) -> Ticks {
        self.end - self.start - self.division.map_or(Ticks::ZERO, |division| division.starved)
    }
}
