//! A long poll, as a live report shows it.

use crate::Activity;
use pollcatch_report::text::{Nanos, printable};
use pollcatch_report::{Poll, symbols};
use std::fmt;
use std::time::{Duration, SystemTime};

/// A poll over the threshold. It displays as a headline and a short stack.
#[derive(Clone, Debug)]
pub struct LongPoll {
    pub(crate) poll: Poll,
}

impl LongPoll {
    pub(super) fn new(poll: Poll) -> LongPoll {
        LongPoll { poll }
    }

    /// Its length, or its length so far if it is stuck.
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.poll.duration_ns)
    }

    /// False if it was still running when it was reported.
    pub fn is_finished(&self) -> bool {
        self.poll.finished
    }

    /// When it began.
    pub fn started_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.poll.start_unix_ns.try_into().unwrap_or(0))
    }

    /// The kernel's id for its thread.
    pub fn thread_id(&self) -> u64 {
        self.poll.thread_id
    }

    /// The kernel's name for its thread, which has at most 15 bytes.
    pub fn thread_name(&self) -> &str {
        self.poll.thread_name.as_deref().unwrap_or_default()
    }

    /// Tokio's id for the task, as `tokio::task::Id` displays it.
    pub fn task_id(&self) -> Option<u64> {
        self.poll.task_id
    }

    /// The label of the innermost wrapped future that took most of it.
    pub fn label(&self) -> Option<&str> {
        self.poll.label.as_deref()
    }

    /// Where the task was spawned, as `file:line:column`.
    pub fn spawned_at(&self) -> Option<&str> {
        self.poll.spawned_at.as_deref()
    }

    /// An estimate of what it mostly did.
    pub fn activity(&self) -> Activity {
        self.poll.activity
    }

    /// The stack in which it spent the most time, as `library.symbol` from the innermost frame out. It is empty if
    /// no sample landed in time.
    pub fn stack(&self) -> Vec<String> {
        self.poll.stack().iter().flat_map(|stack| stack.iter()).map(ToString::to_string).collect()
    }

    /// The function to look at first: the innermost in [`stack`](Self::stack) that seems to be the program's own.
    pub fn function(&self) -> Option<String> {
        symbols::culprit(self.poll.stack()?, &[]).map(|(_, culprit)| culprit.function)
    }

    #[cfg(feature = "tracing")]
    pub(super) fn log(&self) {
        tracing::warn!(
            target: "pollcatch",
            duration_us = self.poll.duration_ns / 1000,
            finished = self.is_finished(),
            activity = self.activity().key(),
            function = self.function(),
            label = self.label(),
            spawned_at = self.spawned_at(),
            task_id = self.task_id(),
            thread_id = self.thread_id(),
            "{self}"
        );
    }
}

impl fmt::Display for LongPoll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (length, so_far) = (Nanos(self.poll.duration_ns), if self.is_finished() { "" } else { " so far" });
        let thread = printable(self.thread_name());
        write!(f, "poll of {length}{so_far} ({}) on thread {} ({thread})", self.activity(), self.thread_id())?;
        for (what, text) in [("labelled", self.label()), ("spawned at", self.spawned_at())] {
            text.map_or(Ok(()), |text| write!(f, ", {what} {}", printable(text)))?;
        }
        let Some(stack) = self.poll.stack() else { return write!(f, "\n    no stack was had") };
        let place = symbols::culprit(stack, &[]).map(|(place, _)| place);
        symbols::folded(stack, place).iter().try_for_each(|line| write!(f, "\n    {}", printable(line)))
    }
}
