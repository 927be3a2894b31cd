//! Reads the threads of the blocking pool from outside. A job is no task, so no waker shows where it waits.

use crate::capture::{self, State, ThreadReader};
use crate::clock::{Rate, Ticks};
use crate::hot_path::slots;
use crate::namer::Namer;
use pollcatch_analysis::waits::{AwaitKind, Awaited};
use pollcatch_analysis::{Tally, frames};
use pollcatch_format::{Await, Joins, Parked, STUCK_NS, Snapshot, Taken, Waited};
use pollcatch_stacks::Stack;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The most threads whose stacks are read for one snapshot.
const MAX_STACKS: usize = 32;

/// A job's thread, for as long as its CPU time stays the same.
struct Standstill {
    cpu: Duration,
    since: Ticks,
    last_seen: Ticks,
    is_read: bool,
    /// Its stack, if it waits in `blocking_lock` or the like.
    lock: Option<Stack>,
}

#[derive(Default)]
pub(super) struct Jobs {
    /// Where the threads were while other jobs waited for one.
    fillers: Tally<Stack>,
    /// By thread.
    standstills: HashMap<u32, Standstill>,
    /// The waits for a lock that have ended since the last snapshot, each with its length and its end.
    ended: Vec<(Stack, Ticks, Ticks)>,
    /// When one last ended at each stack.
    last_ends: HashMap<Stack, Ticks>,
}

fn job_threads() -> Vec<u32> {
    let jobs = slots::all().into_iter().filter(|slot| slot.job().start != Ticks::ZERO && slot.runtime().number == 0);
    jobs.map(|slot| slot.thread_id.load(Relaxed)).collect()
}

/// `None` unless the thread is blocked in a job.
fn blocked_stack(thread: u32, reader: &mut ThreadReader, namer: &mut Namer) -> Option<Stack> {
    let State::Blocked(Some(call)) = reader.state(thread)? else { return None };
    let stack = namer.stack(&reader.stack(thread, &call, None, false)?.0);
    // A worker that has polled nothing yet looks like a job.
    (!stack.is_empty() && !frames::is_parked(&stack)).then_some(stack)
}

impl Jobs {
    /// Notes where some of the threads of a full pool are.
    pub(super) fn sample_full_pool(&mut self, namer: &mut Namer) {
        let (threads, mut reader) = (job_threads(), ThreadReader::new(0));
        for &thread in threads.iter().step_by(threads.len().div_ceil(MAX_STACKS).max(1)) {
            if let Some(stack) = blocked_stack(thread, &mut reader, namer) {
                self.fillers.add(stack, 1);
            }
        }
    }

    /// Finds the jobs that wait for a lock of Tokio's. It reads only a thread that has not run since the last call.
    pub(super) fn review(&mut self, now: Ticks, namer: &mut Namer) {
        let (mut before, mut reader, mut stacks_left) = (std::mem::take(&mut self.standstills), None, MAX_STACKS);
        for thread in job_threads() {
            let Some(cpu) = capture::cpu_time(thread) else { continue };
            let mut standstill = Standstill { cpu, since: now, last_seen: now, is_read: false, lock: None };
            if before.get(&thread).is_some_and(|known| known.cpu == cpu)
                && let Some(known) = before.remove(&thread)
            {
                standstill = Standstill { last_seen: now, ..known };
                if !standstill.is_read && stacks_left > 0 {
                    stacks_left -= 1;
                    let stack = blocked_stack(thread, reader.get_or_insert_with(|| ThreadReader::new(0)), namer);
                    standstill.lock = stack.filter(|stack| Awaited::of(stack, Joins::Nothing).kind == AwaitKind::Lock);
                    standstill.is_read = true;
                }
            }
            self.standstills.insert(thread, standstill);
        }
        for Standstill { since, last_seen, lock, .. } in before.into_values() {
            if let Some(stack) = lock {
                self.last_ends.insert(stack.clone(), now);
                self.ended.push((stack, last_seen - since, last_seen));
            }
        }
    }

    /// For each job that waits for a lock, its stack and the least that it has waited.
    pub(super) fn at_locks(&self) -> impl Iterator<Item = (&Stack, Ticks)> {
        self.standstills.values().filter_map(|it| Some((it.lock.as_ref()?, it.last_seen - it.since)))
    }

    /// Adds all that has been seen since `forget_news`. A job that waits for a lock counts as a parked task.
    pub(super) fn add_news(&self, snapshot: &mut Snapshot, taken_at: Ticks) {
        let rate = Rate::get();
        for (stack, waited) in self.at_locks() {
            let longest_ns = rate.nanos(waited);
            let overdue = u64::from(longest_ns >= STUCK_NS);
            let at = Await {
                stack: stack.clone(),
                is_certain: true,
                longest_ns,
                total_ns: longest_ns,
                overdue,
                overdue_ns: overdue * longest_ns,
                ..Await::default()
            };
            snapshot.tasks += 1;
            snapshot.parked.push(Parked { count: 1, awaits: vec![at], ..Parked::default() });
        }
        for (stack, length, end) in self.ended.iter().cloned() {
            let (max_ns, max_ago_ns) = (rate.nanos(length), rate.nanos(taken_at - end));
            let lengths = vec![(max_ns, 1)];
            snapshot.waited.push(Waited { stack, is_certain: true, lengths, max_ns, max_ago_ns, ..Waited::default() });
        }
        for (stack, &end) in &self.last_ends {
            snapshot.taken.push(Taken { stack: stack.clone(), ago_ns: rate.nanos(taken_at - end), ..Taken::default() });
        }
        snapshot.jobs = self.fillers.ranked();
    }

    pub(super) fn forget_news(&mut self) {
        (self.ended, self.fillers) = Default::default();
    }
}
