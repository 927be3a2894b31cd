//! What is known of one cause, summed over its polls.

use super::places::{CauseKey, Part, Places};
use crate::blame::PollExt;
use crate::frames;
use crate::occurrences::Occurrences;
use crate::tally::{Lengths, Tally, sum};
use crate::waits::Place;
use asprof_jfr::ThreadState;
use pollcatch_format::{Activity, Poll, Source, Span, Wait, WaitKind};
use pollcatch_stacks::{Frame, Stack, symbols};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A place that held the lock: its function, its file and line, its thread's name, and whether the lock named it.
pub type HolderTally = Tally<(Option<String>, Option<(Arc<str>, u32)>, Arc<str>, bool)>;

/// The long polls with one cause.
#[derive(Clone, Debug, Default)]
pub struct Cause {
    pub key: CauseKey,
    /// Its number in order of appearance, which `Ranking::add` gives.
    pub number: usize,
    /// Of its time in each poll.
    pub lengths: Lengths,
    /// The whole length of the longest poll that it had a part in.
    pub longest_poll_ns: u64,
    pub unfinished: u64,
    /// How many of the lengths are estimates, because the poll was found without hooks.
    pub watched: u64,
    /// How many samples it rests on, and the time that they stand for.
    pub samples: u64,
    pub sampled_ns: u64,
    pub activities: Tally<Activity>,
    pub labels: Tally<Arc<str>>,
    pub spawned_at: Tally<Arc<str>>,
    /// The time by the function that the culprit was calling, or `None` in its own code.
    pub calls: Tally<Option<Arc<str>>>,
    /// The time by the culprit's file and line.
    pub lines: Tally<(Arc<str>, u32)>,
    pub waits: Tally<Wait>,
    pub holders: HolderTally,
    /// Why, if a poll was still waiting for a lock that no other thread seemed to hold.
    pub unheld: Option<crate::blame::Unheld>,
    /// The title of a cause that waited for a lock while this one held it.
    pub keeps_waiting: Option<String>,
    stacks: Tally<Stack>,
    /// The spans of its longest poll that had any.
    pub spans: Vec<Span>,
    spans_ns: u64,
    pub seen: Occurrences,
    /// The time in which every worker of the runtime was held. `None` if the runtime is not known.
    pub all_held_ns: Option<u64>,
    /// The tasks that it delayed, by the place that they were woken from and their label.
    pub victims: BTreeMap<(Place, Option<Arc<str>>), Delays>,
    pub driver_unpolled_ns: u64,
    /// The stack to show, and the culprit's place in it.
    pub stack: Option<(Stack, Option<usize>)>,
}

/// Past this many kinds of victim, a cause counts new ones under no place.
const MAX_VICTIMS: usize = 64;

/// How many tasks were delayed, by how much in all, and the most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    pub tasks: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

impl Delays {
    pub fn and(self, other: Delays) -> Delays {
        Delays {
            tasks: sum([self.tasks, other.tasks]),
            total_ns: sum([self.total_ns, other.total_ns]),
            max_ns: self.max_ns.max(other.max_ns),
        }
    }
}

impl Cause {
    /// Charges it with what the poll did to others. Only a poll's heaviest cause is.
    pub(super) fn add_victims(&mut self, poll: &Poll, places: &mut Places) {
        self.driver_unpolled_ns = sum([self.driver_unpolled_ns, poll.driver_unpolled_ns]);
        for &pollcatch_format::Victim { ref stack, ref label, tasks, total_ns, max_ns } in &poll.victims {
            let key = (places.of_await(stack), label.clone());
            let has_room = self.victims.len() < MAX_VICTIMS || self.victims.contains_key(&key);
            let delays = self
                .victims
                .entry(if has_room { key } else { (places.of_await(&Stack::default()), None) })
                .or_default();
            *delays = delays.and(Delays { tasks, total_ns, max_ns });
        }
    }

    /// Its own time, the delays that it caused, and the time for which it kept the whole runtime from waking.
    pub fn harm_ns(&self) -> u64 {
        sum([self.lengths.total, self.delays().total_ns, self.driver_unpolled_ns])
    }

    pub fn delays(&self) -> Delays {
        self.victims.values().copied().fold(Delays::default(), Delays::and)
    }

    pub(super) fn add(&mut self, poll: &Poll, part: &Part<'_>, places: &mut Places) {
        self.lengths.add(part.nanos);
        self.longest_poll_ns = self.longest_poll_ns.max(poll.duration_ns);
        self.unfinished += u64::from(!poll.finished);
        self.watched += u64::from(poll.source == Source::Watched);
        self.seen.add(poll.run, poll.end_unix_ns(), poll.duration_ns);
        if let Some(label) = &poll.label {
            self.labels.add(Arc::clone(label), 1);
        }
        if let Some(location) = &poll.spawned_at {
            self.spawned_at.add(Arc::clone(location), 1);
        }
        if !poll.spans.is_empty() && part.nanos > self.spans_ns {
            (self.spans, self.spans_ns) = (poll.spans.clone(), part.nanos);
        }

        // A sample with a wait comes from our own capture, which tells blocked time from computing exactly.
        let sampled = sum(part.shares.iter().map(|&(_, nanos)| nanos));
        self.sampled_ns = self.sampled_ns.saturating_add(sampled);
        let is_blocked =
            |&&(sample, _): &&(&pollcatch_format::PollSample, u64)| sample.state == Some(ThreadState::Sleeping);
        let has_address = |&(sample, _): &(&pollcatch_format::PollSample, u64)| {
            sample.wait.is_some() || sample.stack.iter().any(|frame| frame.address.is_some())
        };
        if part.shares.iter().any(has_address) {
            let blocked = crate::tally::scale(
                part.nanos,
                sum(part.shares.iter().filter(is_blocked).map(|&(_, nanos)| nanos)),
                sampled,
            );
            let split = [(Activity::Blocked, blocked), (Activity::OnCpu, part.nanos.saturating_sub(blocked))];
            for (activity, nanos) in split.into_iter().filter(|&(_, nanos)| nanos > 0) {
                self.activities.add(activity, nanos);
            }
        } else {
            self.activities.add(poll.activity, part.nanos);
        }
        for &(sample, nanos) in &part.shares {
            if let Some(wait) = &sample.wait {
                self.waits.add(wait.clone(), nanos);
            }
            if sample.stack.is_empty() {
                continue;
            }
            self.samples += u64::from(sample.count);
            self.stacks.add(sample.stack.clone(), nanos);
            let Some(found) = places.find(&sample.stack) else { continue };
            self.calls.add(found.called.clone(), nanos);
            if let Some(line) = line_of(&sample.stack[found.index]) {
                self.lines.add(line, nanos);
            }
        }

        if part.shares.iter().any(|(sample, _)| sample.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock)) {
            self.unheld = self.unheld.or(poll.unheld());
            for (rank, holder) in poll.holders.iter().filter(|holder| !holder.is_waiting_writer).enumerate() {
                let frame = places.frame(&holder.stack);
                let (function, line) = (frame.as_deref().map(symbols::name), frame.as_deref().and_then(line_of));
                self.holders
                    .add((function, line, Arc::clone(&holder.thread_name), holder.certain), part.nanos >> (2 * rank));
            }
        }
    }

    pub(super) fn finish(&mut self, places: &mut Places) {
        let stack = frames::stack_to_show(&self.stacks.ranked(), |stack| places.index(stack));
        self.stack = stack.map(|stack| (stack.clone(), places.index(&stack)));
    }

    /// The file and line that took the most time.
    pub fn line(&self) -> Option<(Arc<str>, u32)> {
        self.lines.heaviest()
    }

    /// Whether the culprit was only polling other futures, so that its work cannot move to another thread.
    pub fn is_in_futures(&self) -> bool {
        let Some((stack, Some(index))) = &self.stack else { return false };
        let called = &stack[..*index];
        let is_async = called.last().is_some_and(|frame| symbols::closure_depth(&frame.symbol) > 0);
        is_async || called.iter().any(|frame| symbols::function(&frame.symbol).contains("::poll"))
    }

    /// The culprit's frame in the stack that is shown.
    pub fn frame(&self) -> Option<&Frame> {
        self.stack.as_ref().and_then(|(stack, index)| Some(&*stack[(*index)?]))
    }
}

fn line_of(frame: &Frame) -> Option<(Arc<str>, u32)> {
    frame.file.clone().filter(|_| frame.line > 0).map(|file| (file, frame.line))
}
