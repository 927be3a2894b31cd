//! Takes the stacks that the tracker asks for, and collects those that the threads' timers have taken.

use super::holders::Inquiries;
use super::tracker::{CpuReading, Sample, SampleRequest, Scheduled, ThreadSeen};
use crate::capture::{self, Hit, State, ThreadReader, Trace};
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::{CpuMark, Slot};
use crate::os;
use crate::state::{Run, threads};
use pollcatch_format::{Gap, Wait, WaitKind};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The descriptors that are kept open, so that threads can be read while the program has used up all of its own.
const SPARE_DESCRIPTORS: usize = 4;
/// Answering a signal takes a thread up to this much CPU time, which must not count as leaving its wait.
const SIGNAL_COST: Duration = Duration::from_micros(200);

/// A thread's last direct signal in a wait.
#[derive(Clone, Copy)]
struct Signalled {
    poll_start: Ticks,
    cpu: Ticks,
    kind: WaitKind,
}

pub(super) struct Sampler {
    run: Arc<Run>,
    rate: Rate,
    pub(super) reader: ThreadReader,
    pub(super) inquiries: Inquiries,
    /// By slot.
    signalled: HashMap<usize, Signalled>,
}

/// The start of the poll that the slot's thread is in.
pub(super) fn open_poll(slot: &Slot, rate: Rate) -> Option<CpuReading> {
    let at = Some(slot.start.get()).filter(|&start| start != Ticks::ZERO)?;
    // If the poll ends meanwhile this may be the next one's, but then the end brings the right one.
    Some(CpuReading { at, cpu: slot.cpu_mark().ticks(rate) })
}

impl Sampler {
    pub(super) fn new(run: Arc<Run>, rate: Rate) -> Sampler {
        let (reader, inquiries) = (ThreadReader::new(SPARE_DESCRIPTORS), Inquiries::default());
        Sampler { run, rate, reader, inquiries, signalled: HashMap::new() }
    }

    /// Empties a slot's buffer. A sample is unwound if `wanted` says so of the start of its poll.
    pub(super) fn collect(
        &mut self,
        slot: &Slot,
        sample_gap: Ticks,
        mut wanted: impl FnMut(Ticks) -> bool,
    ) -> Vec<Sample> {
        let (rate, mut samples) = (self.rate, Vec::new());
        let is_wanted = |hit: &Hit| hit.tag[0] != 0 && wanted(Ticks(hit.tag[0]));
        self.reader.collect(&slot.buffer, is_wanted, |hit, trace, _| {
            let [start @ (1..), read_ns, polled, allowing] = hit.tag else { return };
            let seen = match self.signalled.get(&slot.index).filter(|_| hit.was_blocked) {
                Some(&Signalled { kind, .. }) => ThreadSeen::Blocked(Some((trace, Wait { kind, target: None }))),
                None if hit.follows_call => ThreadSeen::Sampled { trace, gap: rate.ticks(hit.gap) },
                None => ThreadSeen::Sampled { trace, gap: rate.ticks(hit.gap).min(sample_gap) },
            };
            let poll = CpuReading { at: Ticks(start), cpu: CpuMark { read_ns, polled: Ticks(polled) }.ticks(rate) };
            let now = CpuReading { at: hit.at, cpu: rate.ticks(hit.cpu) };
            samples.push(Sample { slot: slot.index, poll, now, allowed: allowing != 0, seen, ..Sample::default() });
        });
        samples.sort_by_key(|sample| sample.now.at);
        samples
    }

    /// `None` if the thread has left its poll, or moved while it was being read.
    pub(super) fn answer(&mut self, request: &SampleRequest, slots: &[&'static Slot]) -> Option<Sample> {
        let slot = slots[request.slot];
        let (thread, poll) = (slot.thread_id.load(Relaxed), open_poll(slot, self.rate)?);
        let (state, cpu) = (self.reader.state(thread)?, self.rate.ticks(capture::cpu_time(thread)?));
        let (at, allowed) = (clock::now(), slot.allowing_since.get() != Ticks::ZERO);
        let (facts, spans) = (slot.facts(poll.at, at), crate::hot_path::spans::of(slot));
        let scheduled = if state == State::Running { self.scheduled(thread) } else { None };
        let seen = match state {
            State::Running => ThreadSeen::Running,
            State::Blocked(_) if request.unmoved_at == Some(cpu) => ThreadSeen::Blocked(None),
            State::Blocked(Some(call)) => ThreadSeen::Blocked(Some(self.reader.stack(
                thread,
                &call,
                slot.buffer.stack_top(),
                self.run.has_targets,
            )?)),
            State::Blocked(None) => {
                ThreadSeen::Blocked(Some((Trace::default(), Wait { kind: WaitKind::Other, target: None })))
            }
        };
        if slot.start.get() != poll.at {
            return None;
        }
        if let (State::Blocked(Some(call)), ThreadSeen::Blocked(Some((trace, _)))) = (state, &seen)
            && call.futex().is_some()
        {
            // A worker holds no lock between polls.
            let is_idle = |slot: &&&Slot| slot.runtime().scheduler != 0 && slot.start.get() == Ticks::ZERO;
            let mut innocent = threads::ours();
            innocent.extend(slots.iter().filter(is_idle).map(|slot| slot.thread_id.load(Relaxed)));
            self.inquiries.open(thread, call, trace, &innocent, &mut self.reader);
        }
        let is_unseen = matches!(&seen, ThreadSeen::Blocked(Some((trace, _))) if trace.steps.is_empty());
        if is_unseen && !self.reader.can_see_blocked() {
            self.run.gaps.add(Gap::Blocked);
        }
        let is_known = self.run.direct_signal && self.signal(slot, poll.at, state, is_unseen, cpu);
        let (seen, now) = (if is_known { ThreadSeen::Blocked(None) } else { seen }, CpuReading { at, cpu });
        Some(Sample {
            slot: request.slot,
            poll,
            now,
            allowed,
            seen,
            facts: Some(facts),
            spans,
            scheduled,
            ..Sample::default()
        })
    }

    fn scheduled(&self, thread: u32) -> Option<Scheduled> {
        let (runnable, turns) = os::scheduling(thread)?;
        Some(Scheduled { runnable: self.rate.ticks(runnable), turns, major_faults: os::major_faults(thread)? })
    }

    /// Samples with a signal where the harmless way is closed. Returns whether this wait has had its signal.
    fn signal(&mut self, slot: &Slot, poll_start: Ticks, state: State, is_unseen: bool, cpu: Ticks) -> bool {
        let thread = slot.thread_id.load(Relaxed);
        match state {
            State::Running if self.run.gaps.has(Gap::Running) || self.run.gaps.has(Gap::Tick) => {
                slot.buffer.signal(thread, false);
            }
            State::Blocked(call) if is_unseen => {
                let is_same_wait =
                    |last: &Signalled| last.poll_start == poll_start && cpu - last.cpu <= self.rate.ticks(SIGNAL_COST);
                if self.signalled.get(&slot.index).is_some_and(is_same_wait) {
                    return true;
                }
                let kind = call.map_or(WaitKind::Other, |call| call.kind());
                self.signalled.insert(slot.index, Signalled { poll_start, cpu, kind });
                slot.buffer.signal(thread, true);
            }
            _ => {}
        }
        false
    }
}
