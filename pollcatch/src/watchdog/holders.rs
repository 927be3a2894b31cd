//! Finds the thread that holds the lock for which a poll waits.
//!
//! Only a pthread mutex records its owner. For the rest there is evidence: a thread has the lock's address on its stack,
//! or it stayed in one place during the wait and moved on as that ended.

use crate::capture::{self, Call, Guest, State, ThreadReader, Trace};
use crate::clock::{self, Ticks};
use pollcatch_format::WaitKind;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

/// The most threads whose stacks one inquiry reads, and the most whose clocks it reads to choose those.
const MAX_CANDIDATES: usize = 48;
const MAX_CONSIDERED: usize = 4096;
const MAX_OPEN: usize = 4;
/// Inquiries take at most this share of the watchdog's time.
const MAX_SHARE_OF_TIME: f64 = 0.1;
const LEAST_SCORE: i32 = 3;
const CERTAIN: i32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct SuspectedHolder {
    pub(crate) thread: u32,
    pub(crate) name: String,
    pub(crate) trace: Trace,
    pub(crate) is_certain: bool,
    /// It waits for the same lock, and does not hold it.
    pub(crate) is_waiter: bool,
}

/// What has been seen of another thread during a wait.
#[derive(Default)]
struct Candidate {
    thread: u32,
    /// Read at once, since it may exit as it lets go.
    name: String,
    is_waiter: bool,
    cpu: Duration,
    /// Its stack before the wait ended.
    trace: Trace,
    /// The outer frames that all its stacks have shared.
    shared_depth: usize,
    has_address: bool,
    is_owner: bool,
    /// Whether it is blocked in a way that idle threads are, so that waking says little.
    seems_idle: bool,
    is_blocked: bool,
    /// The rounds in which it ran, and how many rounds ago the last of them was, among those before the end.
    moves: u32,
    rounds_still: u32,
    rounds_still_before: u32,
    moved_at_end: bool,
    blocked_after: bool,
    /// Its samples since the end, and how many of those had left the place.
    samples_after: (u32, u32),
    guest: Option<Guest>,
}

impl Candidate {
    fn see(&mut self, trace: Trace, has_address: bool) {
        let depth = self.trace.divergence(&trace).map_or(trace.steps.len(), |(depth, ..)| depth);
        self.shared_depth =
            if self.trace.steps.is_empty() { depth.saturating_sub(1) } else { self.shared_depth.min(depth) };
        (self.trace, self.has_address) = (trace, self.has_address || has_address);
    }

    fn has_left(&self, trace: &Trace) -> bool {
        let parting = self.trace.divergence(trace);
        parting.is_some_and(|(depth, ours, theirs)| {
            depth < self.shared_depth || !ours.is_in_same_function(theirs) && depth == self.shared_depth
        })
    }

    fn score(&self, has_ended: bool) -> i32 {
        // The holder may wake a round before it lets go.
        let stayed = self.rounds_still > 0 || (self.moves > 0 && self.rounds_still_before > 0);
        let (sampled, left) = self.samples_after;
        let by_timing = if !has_ended {
            i32::from(!self.seems_idle || self.is_blocked)
        } else if self.moves <= 3 && self.moved_at_end && (stayed || self.is_blocked) {
            if self.seems_idle { 2 } else { 5 - self.moves.min(2) as i32 }
        } else if !self.is_blocked && self.blocked_after {
            4
        } else if !self.is_blocked && left >= 2 && left == sampled {
            3
        } else {
            i32::from(self.moved_at_end)
        };
        let by_timing = if self.trace.steps.is_empty() { -CERTAIN } else { by_timing };
        by_timing + 2 * i32::from(self.has_address) + CERTAIN * 2 * i32::from(self.is_owner)
    }
}

/// One wait for one lock.
struct Inquiry {
    waiter: u32,
    call: Call,
    /// The waiter's stack and CPU time.
    trace: Trace,
    cpu: Option<Duration>,
    period: Range<Ticks>,
    has_ended: bool,
    candidates: Vec<Candidate>,
}

impl Inquiry {
    /// A read-write lock has two futexes, a word apart.
    fn addresses(&self) -> [u64; 2] {
        let futex = self.call.futex().unwrap_or(0);
        [futex, futex & !7]
    }

    fn is_about(&self, call: &Call, trace: &Trace) -> bool {
        // parking_lot waits on a thread-local, which lies just above the stack, so then only the stack can tell.
        let is_local = |call: &Call| call.futex().is_some_and(|futex| futex.wrapping_sub(call.sp) < 1 << 18);
        call.futex().is_some_and(|futex| futex & !7 == self.addresses()[1])
            || (is_local(call) && trace.whole && *trace == self.trace)
    }

    /// Reads a thread that has moved. `None` if it is gone.
    fn examine(&self, candidate: &mut Candidate, reader: &mut ThreadReader) -> Option<()> {
        if candidate.is_waiter {
            return Some(());
        }
        candidate.is_blocked = match reader.state(candidate.thread)? {
            State::Blocked(Some(call)) => {
                if let Some((trace, wait)) = reader.stack(candidate.thread, &call, None, false) {
                    candidate.is_waiter = self.is_about(&call, &trace);
                    candidate.guest.take_if(|_| candidate.is_waiter);
                    candidate.seems_idle = call.is_epoll() || [WaitKind::Lock, WaitKind::Socket].contains(&wait.kind);
                    candidate.see(trace, reader.last_stack_has(&self.addresses()));
                }
                true
            }
            _ => {
                candidate.guest = candidate.guest.take().or_else(|| Guest::invite(candidate.thread));
                false
            }
        };
        Some(())
    }

    fn advance(&mut self, now: Ticks, reader: &mut ThreadReader) {
        // The candidates first: if the waiter still waits afterwards, they were read during the wait.
        let mut candidates = std::mem::take(&mut self.candidates);
        let clocks: Vec<Option<Duration>> =
            candidates.iter().map(|candidate| capture::cpu_time(candidate.thread)).collect();
        let had_ended = self.has_ended;
        let is_waiting = |reader: &mut ThreadReader| reader.state(self.waiter) == Some(State::Blocked(Some(self.call)));
        self.has_ended |= capture::cpu_time(self.waiter) != self.cpu || !is_waiting(reader);
        let (addresses, ended_after) = (self.addresses(), self.period.end);
        let mut clocks = clocks.into_iter();
        candidates.retain_mut(|candidate| {
            let cpu = if self.has_ended { capture::cpu_time(candidate.thread) } else { clocks.next().flatten() };
            let has_moved = cpu != Some(candidate.cpu);
            candidate.cpu = cpu.unwrap_or_default();
            if let Some(buffer) = candidate.guest.as_ref().map(Guest::buffer) {
                reader.collect(
                    buffer,
                    |_| true,
                    |hit, trace, reader| {
                        match (had_ended, self.has_ended && hit.at > ended_after) {
                            // The buffer's last guest may have posted late.
                            _ if hit.thread != candidate.thread => {}
                            (true, _) => {
                                candidate.samples_after = (
                                    candidate.samples_after.0 + 1,
                                    candidate.samples_after.1 + u32::from(candidate.has_left(&trace)),
                                )
                            }
                            (false, true) if !candidate.trace.steps.is_empty() => {}
                            _ => candidate.see(trace, reader.last_stack_has(&addresses)),
                        }
                    },
                );
            }
            if self.has_ended {
                candidate.moved_at_end |= has_moved && !had_ended;
                candidate.blocked_after |=
                    !candidate.is_blocked && reader.state(candidate.thread) != Some(State::Running);
            } else if has_moved {
                let still = std::mem::take(&mut candidate.rounds_still);
                (candidate.moves, candidate.rounds_still_before) = (candidate.moves + 1, still);
                // A thread that has just woken is still described best by where it was.
                if still == 0 && (candidate.moves < 8 || candidate.moves.is_power_of_two()) {
                    return self.examine(candidate, reader).is_some();
                }
            } else {
                if candidate.rounds_still == 0 && candidate.moves > 0 && self.examine(candidate, reader).is_none() {
                    return false;
                }
                candidate.rounds_still += 1;
            }
            true
        });
        self.candidates = candidates;
        self.period.end = if had_ended { self.period.end } else { now };
    }

    fn suspects(&self) -> Vec<SuspectedHolder> {
        let mut scored: Vec<(i32, &Candidate)> = self
            .candidates
            .iter()
            .filter(|candidate| !candidate.is_waiter)
            .map(|candidate| (candidate.score(self.has_ended), candidate))
            .collect();
        scored.sort_by_key(|&(score, _)| -score);
        let least = LEAST_SCORE.max(scored.first().map_or(0, |&(best, _)| best - 1));
        let holders = scored.into_iter().take(3).filter(|&(score, _)| score >= least).map(|(_, candidate)| candidate);
        let waiters = self.candidates.iter().filter(|candidate| candidate.is_waiter && !self.has_ended);
        let suspect = |&Candidate { thread, ref name, ref trace, is_owner, is_waiter, .. }: &Candidate| {
            SuspectedHolder { thread, name: name.clone(), trace: trace.clone(), is_certain: is_owner, is_waiter }
        };
        holders.chain(waiters).map(suspect).collect()
    }
}

/// What an inquiry found, for the threads that waited.
struct Conclusion {
    waiters: Vec<u32>,
    period: Range<Ticks>,
    suspects: Vec<SuspectedHolder>,
}

#[derive(Default)]
pub(super) struct Inquiries {
    /// Each with the threads that wait for the same lock.
    open: Vec<(Inquiry, Vec<u32>)>,
    conclusions: Vec<Conclusion>,
    /// Each thread's CPU time at the last inquiry. With too many threads, those that have run since come first.
    clocks: HashMap<u32, Duration>,
    not_before: Ticks,
    /// The arguments of `open` that came too soon.
    deferred: Vec<(u32, Call, Trace, Vec<u32>)>,
}

impl Inquiries {
    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty() && self.deferred.is_empty()
    }

    /// Called when a long poll is found in a wait for a lock. `innocent` threads are known to hold none.
    pub(super) fn open(&mut self, waiter: u32, call: Call, trace: &Trace, innocent: &[u32], reader: &mut ThreadReader) {
        let began = clock::now();
        if let Some((_, waiters)) =
            self.open.iter_mut().find(|(inquiry, _)| !inquiry.has_ended && inquiry.is_about(&call, trace))
        {
            return waiters.extend((!waiters.contains(&waiter)).then_some(waiter));
        }
        if self.open.len() >= MAX_OPEN || began < self.not_before {
            self.deferred.retain(|(earlier, ..)| *earlier != waiter);
            let has_room = self.deferred.len() < MAX_OPEN;
            return self.deferred.extend(has_room.then(|| (waiter, call, trace.clone(), innocent.into())));
        }
        let (cpu, owner) = (capture::cpu_time(waiter), call.mutex_owner());
        let mut inquiry = Inquiry {
            waiter,
            call,
            trace: trace.clone(),
            cpu,
            period: began..began,
            has_ended: false,
            candidates: Vec::new(),
        };
        let others = capture::threads().into_iter().filter(|thread| *thread != waiter && !innocent.contains(thread));
        let mut others: Vec<(u32, Duration)> = owner
            .into_iter()
            .chain(others)
            .take(MAX_CONSIDERED)
            .filter_map(|thread| Some((thread, capture::cpu_time(thread)?)))
            .collect();
        let earlier = std::mem::replace(&mut self.clocks, others.iter().copied().collect());
        others.sort_by_key(|&(thread, cpu)| {
            std::cmp::Reverse(cpu.saturating_sub(earlier.get(&thread).copied().unwrap_or_default()))
        });
        if let Some(&owner) = others.iter().find(|(thread, _)| Some(*thread) == owner) {
            others = vec![owner];
        }
        for (thread, cpu) in others.into_iter().take(MAX_CANDIDATES) {
            let mut candidate = Candidate {
                thread,
                name: crate::os::thread_name(thread),
                cpu,
                is_owner: Some(thread) == owner,
                ..Candidate::default()
            };
            if inquiry.examine(&mut candidate, reader).is_some() {
                inquiry.candidates.push(candidate);
            }
        }
        self.not_before = began + (clock::now() - began).times(1.0 / MAX_SHARE_OF_TIME);
        self.open.push((inquiry, vec![waiter]));
    }

    /// Called at each round. After a wait's end, a running thread is given `linger` to show that it has moved on.
    pub(super) fn advance(&mut self, now: Ticks, linger: Ticks, is_settling: bool, reader: &mut ThreadReader) {
        for (inquiry, _) in &mut self.open {
            inquiry.advance(now, reader);
        }
        let is_over = |(inquiry, _): &mut (Inquiry, Vec<u32>)| {
            let is_undecided =
                |candidate: &Candidate| candidate.guest.is_some() && !candidate.blocked_after && !candidate.is_owner;
            inquiry.has_ended
                && (is_settling || now - inquiry.period.end >= linger || !inquiry.candidates.iter().any(is_undecided))
        };
        for (inquiry, waiters) in self.open.extract_if(.., is_over) {
            self.conclusions.push(Conclusion { waiters, suspects: inquiry.suspects(), period: inquiry.period });
        }
        if now >= self.not_before && self.open.len() < MAX_OPEN {
            for (waiter, call, trace, innocent) in std::mem::take(&mut self.deferred) {
                if reader.state(waiter) == Some(State::Blocked(Some(call))) {
                    self.open(waiter, call, &trace, &innocent, reader);
                }
            }
        }
        self.conclusions.drain(..self.conclusions.len().saturating_sub(64));
    }

    /// Whether a poll on this thread that has ended should wait for an inquiry to end too.
    pub(super) fn is_pending(&self, thread: u32) -> bool {
        self.open.iter().any(|(inquiry, waiters)| inquiry.has_ended && waiters.contains(&thread))
    }

    /// The suspects of the longest wait in this poll. `None` if none was looked into.
    pub(super) fn suspects(&self, thread: u32, poll: Range<Ticks>) -> Option<Vec<SuspectedHolder>> {
        let open = self
            .open
            .iter()
            .filter(|(_, waiters)| waiters.contains(&thread))
            .map(|(inquiry, _)| (&inquiry.period, inquiry.suspects()));
        let closed = self
            .conclusions
            .iter()
            .filter(|conclusion| conclusion.waiters.contains(&thread))
            .map(|conclusion| (&conclusion.period, conclusion.suspects.clone()));
        let overlapping = open.chain(closed).filter(|(period, _)| period.start <= poll.end && period.end >= poll.start);
        overlapping
            .max_by_key(|(period, _)| period.end.min(poll.end) - period.start.max(poll.start))
            .map(|(_, suspects)| suspects)
    }
}
