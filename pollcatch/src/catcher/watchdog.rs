//! Observes the threads for the tracker, and carries out its actions. It touches no disk and waits on no queue.

use super::holders::{Inquiries, Suspect};
use super::shared::{Shared, SyncRequest};
use super::tracker::{
    Actions, Caught, Look, Observation, Progress, Scheduled, Seen, Sighting, Timed, Tracker, View, Worker,
};
use crate::capture::{self, Reader, State, Trace};
use crate::clock::{self, Rate, Ticks};
use crate::slot::{self, ENDED, SETTINGS, Slot, TIMER_REFUSED};
use crate::workers::{self, Runtime};
use crate::{lock, os};
use pollcatch_report::format::Gap;
use pollcatch_report::{Wait, WaitKind};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::Sender;
use std::time::Duration;

/// The most polls that may wait for their names.
const MAX_IN_FLIGHT: u64 = 1 << 16;
/// Slow checks are made once in this many rounds.
const CHECK_EVERY: u64 = 64;

pub(super) enum Message {
    /// Each with the suspected holders of its lock, if they were sought.
    Caught(Vec<(Caught, Option<Vec<Suspect>>)>),
    Sync(SyncRequest),
}

/// What is remembered of a slot.
#[derive(Clone, Copy, Default)]
struct Memo {
    view: View,
    /// The last reading of the thread's CPU time.
    cpu: Option<Ticks>,
    /// Its CPU time when it was last signalled in a wait, the wait's kind, and a number that differs for a later poll.
    signalled: Option<(Ticks, WaitKind, u64)>,
}

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    output: Sender<Message>,
    targets: bool,
    tracker: Tracker,
    reader: Reader,
    inquiries: Inquiries,
    /// Fixed, so that equal readings stay equal.
    rate: Rate,
    watched: u64,
    slots: Vec<&'static Slot>,
    memos: Vec<Memo>,
    runtimes: Vec<Arc<Runtime>>,
    /// By runtime, when it may next be probed, and the wait after that.
    probes: HashMap<u32, (Ticks, Ticks)>,
    /// Polls that wait for an inquiry to end.
    held: Vec<Caught>,
    /// When the next round should have begun, and this thread's runnable time at a recent one.
    expected: Ticks,
    runnable: Option<Duration>,
    /// The CPU time that the watched threads had between the last two rounds.
    ran: Ticks,
}

impl Watchdog {
    /// Without `targets`, no path or peer is looked up.
    pub(super) fn run(shared: Arc<Shared>, output: Sender<Message>, targets: bool) {
        os::wake_promptly();
        let mut watchdog = Watchdog {
            shared,
            output,
            targets,
            tracker: Tracker::new(),
            reader: Reader::new(4),
            inquiries: Inquiries::default(),
            rate: Rate::calibrated(),
            watched: 0,
            slots: Vec::new(),
            memos: Vec::new(),
            runtimes: Vec::new(),
            probes: HashMap::new(),
            held: Vec::new(),
            expected: Ticks::NEVER,
            runnable: None,
            ran: Ticks::ZERO,
        };
        for round in 0.. {
            let is_last = watchdog.shared.stopping.load(Acquire);
            let began = clock::now();
            let wake = watchdog.round(is_last, round % CHECK_EVERY == 0);
            if is_last {
                return;
            }
            watchdog.sleep(began, wake);
        }
    }

    fn ticks(&self, millis: u64) -> Ticks {
        self.rate.ticks(Duration::from_millis(millis))
    }

    fn sleep(&mut self, began: Ticks, wake: Option<Ticks>) {
        let (now, period) = (clock::now(), self.tracker.period());
        let is_deep = wake.is_none_or(|wake| wake > now + period * 2);
        // The round after the flag is set sees any poll that began without seeing the flag.
        let was_set = SETTINGS.set_asleep(is_deep);
        let wake = if is_deep && !was_set { Some(now + period) } else { wake };
        // However many threads need looking at, most of the time is left to them.
        let least = ((now - began) * 8).min(period / 2);
        self.expected = wake.map_or(Ticks::NEVER, |wake| wake.max(now + least));
        match wake {
            Some(_) => std::thread::park_timeout(self.rate.duration(self.expected - now)),
            None => std::thread::park(),
        }
        self.expected = self.expected.min(if is_deep && was_set { clock::now() } else { Ticks::NEVER });
    }

    /// If this thread is far behind, and did not wait for a core, and the others did not run, the process was stopped.
    ///
    /// The kernel does not count every wait for a core, so a short delay proves nothing.
    fn pause(&mut self, now: Ticks, is_checking: bool) -> Option<Range<Ticks>> {
        let late = std::mem::replace(&mut self.expected, now)..now;
        let is_late = now - late.start > self.ticks(40).max(self.ran * 3);
        let own = || os::scheduling(os::Thread::current().id).map(|(runnable, _)| runnable);
        let earlier = (is_late || is_checking).then(|| std::mem::replace(&mut self.runnable, own()))?;
        let runnable = self.runnable.zip(earlier).map_or(Duration::ZERO, |(now, earlier)| now.saturating_sub(earlier));
        (is_late && self.rate.ticks(runnable) < (now - late.start) / 2).then_some(late)
    }

    fn round(&mut self, is_last: bool, is_checking: bool) -> Option<Ticks> {
        let syncs = std::mem::take(&mut *lock(&self.shared.syncs));
        let is_settling = is_last || !syncs.is_empty();
        SETTINGS.round.store(SETTINGS.round.load(Relaxed) + 1, Relaxed);
        if is_checking {
            self.check_conditions();
        }
        if SETTINGS.threshold.get() != self.tracker.threshold() {
            let gap = self.shared.sample_gap().max(capture::sampling::tick());
            self.tracker.set_times(SETTINGS.threshold.get(), self.ticks(1), self.rate.ticks(gap));
        }

        // Views first: a long poll that one shows to be over is then certainly in the queue.
        let views = self.views();
        let timed = self.drain();
        let sightings = self.samples(&views, &timed);
        let now = clock::now();
        let pause = self.pause(now, is_checking);
        let mut actions = self.tracker.step(now, Observation { views, sightings, timed, pause, is_settling, is_last });
        self.inquiries.advance(now, self.ticks(10), is_settling, &mut self.reader);

        let sightings: Vec<Sighting> = actions.looks.iter().filter_map(|look| self.look(look)).collect();
        if !sightings.is_empty() {
            let now = clock::now();
            let pause = self.pause(now, false);
            actions
                .caught
                .extend(self.tracker.step(now, Observation { sightings, pause, ..Observation::default() }).caught);
        }
        let wake = self.tend_runtimes(now, &actions).into_iter().chain(actions.wake);
        let wake = wake.chain((!self.inquiries.is_idle()).then(|| now + self.tracker.period() / 2)).min();
        self.pass_on(actions.caught, is_settling);
        syncs.into_iter().for_each(|sync| _ = self.output.send(Message::Sync(sync)));
        wake
    }

    fn check_conditions(&mut self) {
        let is_intact = capture::sampling::is_intact();
        if !is_intact && !lock(&self.shared.gaps).contains(&Gap::Running) {
            slot::sample_every(Duration::ZERO);
            self.shared.note_gap(Gap::Handler, true);
        }
        self.shared.note_gap(Gap::Running, is_intact && TIMER_REFUSED.load(Relaxed));
    }

    fn views(&mut self) -> Vec<View> {
        workers::refresh(&mut self.runtimes);
        slot::refresh(&mut self.slots);
        self.memos.resize_with(self.slots.len(), Memo::default);
        let view = |slot: &&Slot| View {
            thread: lock(&slot.owner).thread,
            poll_start: slot.start.get(),
            polls: slot.counts().total(),
            ..View::default()
        };
        let mut views: Vec<View> = self.slots.iter().map(view).collect();
        let (mut watched, stopper) = (0, self.shared.stopper.load(Acquire));
        self.ran = Ticks::ZERO;
        for runtime in &self.runtimes {
            let seating = &mut *lock(&runtime.seating);
            let count = seating.seats.len() as u32;
            for (index, seat) in seating.seats.iter_mut().enumerate() {
                *seat = seat.or_else(|| seating.standing.pop());
                let Some((seat, view)) = seat.and_then(|seat| Some((seat, views.get_mut(seat.slot.index)?))) else {
                    continue;
                };
                let (parks, busy) =
                    runtime.progress.as_ref().map_or((0, Duration::ZERO), |progress| progress.read(index));
                let (progress, is_multi_thread) =
                    (Progress { parks, busy: self.rate.ticks(busy) }, runtime.is_multi_thread);
                // A thread may have run several runtimes. The one that seated it last is the one that it runs.
                let is_running_it = seat.slot.runtime.load(Relaxed) == runtime.number && seat.thread != stopper;
                if view.thread.id == seat.thread && is_running_it {
                    view.worker = Some(Worker {
                        runtime: runtime.number,
                        index,
                        count,
                        is_multi_thread,
                        is_sure: seat.is_sure,
                        progress,
                    });
                    watched += u64::from(runtime.progress.is_some());
                }
            }
            for seat in seating.displaced.drain(..) {
                views
                    .get_mut(seat.slot.index)
                    .into_iter()
                    .for_each(|view| view.is_displaced = view.thread.id == seat.thread);
            }
        }
        self.shared.most_workers.fetch_max(watched, Relaxed);
        if std::mem::replace(&mut self.watched, watched) != watched {
            lock(&self.shared.counters).workers_watched = watched;
        }
        for ((view, memo), slot) in views.iter_mut().zip(&mut self.memos).zip(&self.slots) {
            view.is_poll_over = slot.start.get() != view.poll_start;
            let is_awake = view.worker.is_some_and(|worker| worker.progress.is_awake());
            if is_awake
                || view.poll_start != Ticks::ZERO
                || (view.polls, view.worker) != (memo.view.polls, memo.view.worker)
            {
                view.cpu = capture::cpu_time(view.thread.id).map(|cpu| self.rate.ticks(cpu));
            }
            *memo = if memo.view.thread.id == view.thread.id {
                self.ran += view.cpu.zip(memo.cpu).map_or(Ticks::ZERO, |(now, before)| now - before);
                Memo { view: *view, cpu: view.cpu.or(memo.cpu), ..*memo }
            } else {
                Memo { view: *view, cpu: view.cpu, signalled: None }
            };
        }
        views
    }

    fn drain(&self) -> Vec<Timed> {
        let ended = ENDED.get().into_iter().flat_map(|queue| std::iter::from_fn(|| queue.pop()).take(queue.capacity()));
        let timed = |slot::Ended { slot, thread, start, end, facts, usage }| Timed {
            slot,
            thread,
            start,
            end,
            facts,
            cpu: self.rate.ticks(Duration::from_nanos(usage.cpu_ns)),
            sleeps: usage.sleeps,
        };
        ended.map(timed).collect()
    }

    fn samples(&mut self, views: &[View], timed: &[Timed]) -> Vec<Sighting> {
        let mut wanted: Vec<bool> =
            views.iter().enumerate().map(|(slot, view)| self.tracker.wants_samples(slot, view)).collect();
        timed.iter().for_each(|timed| wanted.get_mut(timed.slot).into_iter().for_each(|wanted| *wanted = true));
        let (mut sightings, mut hits) = (Vec::new(), Vec::new());
        for (index, (slot, memo)) in self.slots.iter().zip(&self.memos).enumerate() {
            if wanted[index] {
                self.reader.collect(&slot.mailbox, |hit, trace, _| hits.push((hit, Some(trace))));
            } else {
                slot.mailbox.skim(|hit| hits.push((hit, None)));
            }
            hits.sort_by_key(|(hit, _)| hit.at);
            for (hit, trace) in hits.drain(..).filter(|(hit, _)| hit.thread == memo.view.thread.id) {
                let Some(trace) = trace else { continue };
                let seen = match memo.signalled.filter(|_| hit.was_blocked) {
                    Some((_, kind, _)) => Seen::Blocked(Some((trace, Wait { kind, target: None }))),
                    None if hit.follows_call => Seen::Sampled { trace, gap: self.rate.ticks(hit.gap) },
                    None => Seen::Sampled { trace, gap: self.rate.ticks(hit.gap).min(self.tracker.sample_gap()) },
                };
                let [poll_start, task, allowing] = hit.tag;
                let (cpu, poll_start) = (self.rate.ticks(hit.cpu), Ticks(poll_start));
                sightings.push(Sighting {
                    slot: index,
                    at: hit.at,
                    cpu,
                    poll_start,
                    task,
                    allowed: allowing != 0,
                    seen,
                    ..Sighting::default()
                });
            }
        }
        sightings
    }

    /// `None` if the thread has exited, or moved while it was being read.
    fn look(&mut self, look: &Look) -> Option<Sighting> {
        let (slot, thread) = (self.slots[look.slot], self.memos[look.slot].view.thread.id);
        let poll_start = slot.start.get();
        let (state, cpu) = (self.reader.state(thread)?, self.rate.ticks(capture::cpu_time(thread)?));
        let (at, allowed) = (clock::now(), slot.allowing_since.get() != Ticks::ZERO);
        let (facts, spans) = (slot.facts(poll_start, at), crate::spans::of(slot));
        let scheduled = (state == State::Running).then(|| os::scheduling(thread)).flatten();
        let scheduled = scheduled.map(|(runnable, turns)| Scheduled { runnable: self.rate.ticks(runnable), turns });
        let (mut lock_wait, mut interruption) = (None, None);
        let seen = match state {
            State::Running => Seen::Running,
            State::Blocked(_) if look.unmoved_at == Some(cpu) => Seen::Blocked(None),
            State::Blocked(Some(call)) => {
                let (trace, wait) = self.reader.stack(thread, &call, slot.mailbox.stack_top(), self.targets)?;
                if poll_start == Ticks::ZERO {
                    interruption = call.interruption();
                    // A signal since `cpu` was read would pass for a move at the next look.
                    (self.rate.ticks(capture::cpu_time(thread)?) == cpu).then_some(())?;
                }
                lock_wait = call.futex().map(|_| (call, trace.clone()));
                Seen::Blocked(Some((trace, wait)))
            }
            State::Blocked(None) => {
                Seen::Blocked(Some((Trace::default(), Wait { kind: WaitKind::Other, target: None })))
            }
        };
        (slot.start.get() == poll_start).then_some(())?;
        let is_unseen = matches!(&seen, Seen::Blocked(Some((trace, _))) if trace.steps.is_empty());
        self.shared.note_gap(Gap::Blocked, is_unseen && !self.reader.can_see_blocked());
        let is_known = self.shared.direct_signal && self.signal(look.slot, state, is_unseen, cpu);
        let seen = if is_known { Seen::Blocked(None) } else { seen };
        if let Some((call, trace)) = lock_wait {
            let is_parked =
                |memo: &&Memo| memo.view.worker.is_some_and(|worker| worker.is_sure && !worker.progress.is_awake());
            let mut innocent = lock(&self.shared.own_threads).clone();
            innocent.extend(self.memos.iter().filter(is_parked).map(|memo| memo.view.thread.id));
            self.inquiries.open(thread, call, &trace, &innocent, &mut self.reader);
        }
        Some(Sighting {
            slot: look.slot,
            at,
            cpu,
            poll_start,
            task: 0,
            allowed,
            seen,
            facts: Some(facts),
            spans,
            scheduled,
            interruption,
        })
    }

    /// Samples with a signal where the harmless way is closed. Returns whether this wait has had its signal.
    fn signal(&mut self, slot: usize, state: State, is_unseen: bool, cpu: Ticks) -> bool {
        // Answering takes the thread a little CPU time, which must not count as leaving the wait.
        let answer = self.ticks(1) / 5;
        let (memo, mailbox) = (&mut self.memos[slot], &self.slots[slot].mailbox);
        match state {
            State::Running if lock(&self.shared.gaps).iter().any(|gap| matches!(gap, Gap::Running | Gap::Tick)) => {
                mailbox.signal(memo.view.thread.id, false);
            }
            State::Blocked(call) if is_unseen => {
                let poll = memo.view.polls + memo.view.worker.map_or(0, |worker| worker.progress.parks);
                if memo.signalled.is_some_and(|(signalled, _, last)| cpu - signalled <= answer && last == poll) {
                    return true;
                }
                memo.signalled = Some((cpu, call.map_or(WaitKind::Other, |call| call.kind()), poll));
                mailbox.signal(memo.view.thread.id, true);
            }
            _ => {}
        }
        false
    }

    /// Keeps each worker's seat filled, and finds the runtimes that have shut down. Returns when to look again.
    fn tend_runtimes(&mut self, now: Ticks, actions: &Actions) -> Option<Ticks> {
        let (first_wait, last_wait, mut wake) = (self.ticks(10), self.ticks(5000), None);
        self.probes.retain(|number, _| self.runtimes.iter().any(|runtime| runtime.number == *number));
        for runtime in &self.runtimes {
            let seats: Vec<workers::Seat> = lock(&runtime.seating).seats.iter().flatten().copied().collect();
            let has_exited = |seat: &&workers::Seat| {
                let owner = lock(&seat.slot.owner);
                !owner.is_alive || owner.thread.id != seat.thread
            };
            let gone = seats.iter().filter(has_exited).map(|seat| seat.thread);
            let wrong =
                actions.unseat.iter().filter(|(number, _)| *number == runtime.number).map(|&(_, thread)| thread);
            let is_doubtful = gone.chain(wrong).map(|thread| runtime.unseat(thread)).count() > 0
                || runtime.needs_probe.swap(false, Relaxed)
                || actions.probe.contains(&runtime.number);
            if is_doubtful && runtime.progress.is_none() && seats.iter().any(|seat| has_exited(&seat)) {
                runtime.close();
            }
            let is_hooked = runtime.wakes_watchdog.load(Relaxed);
            let workers = lock(&runtime.seating).seats.len();
            // A thread that has gone on to another runtime no longer shows whether this one lives.
            let is_left = seats.iter().any(|seat| seat.slot.runtime.load(Relaxed) != runtime.number);
            let is_incomplete = seats.len() < workers || is_left || (!is_hooked && !runtime.is_fully_seated());
            let (not_before, wait) = self.probes.entry(runtime.number).or_insert((now + first_wait, first_wait));
            // Whether its hooks wake this thread shows only once a worker has been woken.
            let is_incomplete = is_incomplete || (!is_hooked && *wait < first_wait * 16);
            if is_doubtful || (is_incomplete && now >= *not_before) {
                runtime.probe(workers);
                (*not_before, *wait) =
                    (now + *wait, if is_incomplete { (*wait * 2).min(last_wait) } else { first_wait });
            }
            let next = match () {
                () if !is_hooked || is_doubtful => Some(now + self.tracker.period()),
                () => (is_incomplete && runtime.probes_out.load(Relaxed) == 0).then_some(*not_before),
            };
            wake = wake.into_iter().chain(next).min();
        }
        // A runtime that has shut down is freed here, and not at some later round.
        self.runtimes.clear();
        wake
    }

    fn pass_on(&mut self, caught: Vec<Caught>, is_settling: bool) {
        self.held.extend(caught);
        let is_ready = |caught: &mut Caught| is_settling || !self.inquiries.is_pending(caught.thread.id);
        let mut ready: Vec<Caught> = self.held.extract_if(.., is_ready).collect();
        let room = MAX_IN_FLIGHT.saturating_sub(self.shared.in_flight.load(Relaxed)) as usize;
        ready.drain(room.min(ready.len())..).for_each(|dropped| slot::count_dropped(dropped.end - dropped.start));
        if !ready.is_empty() {
            self.shared.in_flight.fetch_add(ready.len() as u64, Relaxed);
            let with_suspects = |caught: Caught| {
                let suspects = self.inquiries.suspects(caught.thread.id, caught.start..caught.end);
                (caught, suspects)
            };
            let _ = self.output.send(Message::Caught(ready.into_iter().map(with_suspects).collect()));
        }
    }
}
