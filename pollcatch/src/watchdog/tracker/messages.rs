//! What the tracker is told, and what it answers.

use super::account::{CpuReading, Division, SampleEntry};
use super::short_sleeps::Scheduled;
use crate::capture::Trace;
use crate::clock::Ticks;
use crate::hot_path::{Facts, Runtime};
use crate::os::Thread;
use crate::workers::Others;
use pollcatch_format::{Source, Span, Wait};
use std::ops::Range;

/// One thread, as its slot shows it at the start of a round.
#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    pub(crate) thread: Thread,
    pub(crate) runtime: Runtime,
    pub(crate) at: Ticks,
    /// The start of the poll that it is in.
    pub(crate) poll: Option<CpuReading>,
    /// How many polls it has begun.
    pub(crate) polls: u64,
    /// The latest time for which it is known to have had no rest.
    pub(crate) restless: Range<Ticks>,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum ThreadSeen {
    /// A timer's sample, `gap` of CPU time after the last. Its trace is empty if it was not wanted.
    Sampled { trace: Trace, gap: Ticks },
    /// A sample found it on a CPU, or ready for one.
    #[default]
    Running,
    /// A sample found it blocked. `None` if it has not moved since the last.
    Blocked(Option<(Trace, Wait)>),
}

/// A sample of a poll, or the answer to a [`SampleRequest`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    pub(crate) slot: usize,
    /// The start of the poll.
    pub(crate) poll: CpuReading,
    pub(crate) now: CpuReading,
    pub(crate) allowed: bool,
    pub(crate) seen: ThreadSeen,
    /// The rest is known for a sample only.
    pub(crate) facts: Option<Facts>,
    pub(crate) spans: Vec<Span>,
    /// Known if it was running.
    pub(crate) scheduled: Option<Scheduled>,
    pub(crate) others: Others,
}

/// A long poll that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timed {
    pub(crate) slot: usize,
    pub(crate) thread: Thread,
    pub(crate) start: CpuReading,
    pub(crate) end: CpuReading,
    pub(crate) facts: Facts,
    pub(crate) slept: bool,
    pub(crate) others: Others,
}

/// The watchdog reads these in order. So a long poll that a view shows to be over is in `timed`, with all its samples.
#[derive(Debug, Default)]
pub(crate) struct Observation {
    /// By slot. It is empty in a step that only answers requests for samples.
    pub(crate) views: Vec<View>,
    pub(crate) timed: Vec<Timed>,
    /// In order of time for each slot.
    pub(crate) samples: Vec<Sample>,
    /// A time for which the whole process stood still.
    pub(crate) pause: Option<Range<Ticks>>,
    /// Give up whatever is being held back, because someone waits for it.
    pub(crate) is_settling: bool,
    /// Give up the polls that have not ended, too.
    pub(crate) is_last: bool,
}

/// A request to look at a thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SampleRequest {
    pub(crate) slot: usize,
    /// If it is blocked and its CPU time is still this, its stack is known.
    pub(crate) unmoved_at: Option<Ticks>,
}

/// A long poll, before its frames have names.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caught {
    pub(crate) source: Source,
    pub(crate) thread: Thread,
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    /// For a sum of busy stretches, the longest.
    pub(crate) longest: Option<Ticks>,
    pub(crate) finished: bool,
    pub(crate) was_stuck: bool,
    /// Whether a storm left it without a stack.
    pub(crate) unsampled: bool,
    pub(crate) facts: Facts,
    pub(crate) excused: Ticks,
    pub(crate) driver_unpolled: Ticks,
    pub(crate) division: Option<Division>,
    pub(crate) entries: Vec<SampleEntry>,
    pub(crate) spans: Vec<Span>,
}

#[derive(Debug, Default)]
pub(crate) struct Actions {
    pub(crate) requests: Vec<SampleRequest>,
    pub(crate) caught: Vec<Caught>,
    /// When the next step is due. `None` if nothing needs one until a thread starts to poll.
    pub(crate) wake: Option<Ticks>,
}

impl Actions {
    pub(super) fn wake_by(&mut self, time: Ticks) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }
}
