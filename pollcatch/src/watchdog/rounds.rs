//! Observes the threads for the tracker, and carries out its actions. It touches no disk and waits on no queue.

use super::holders::SuspectedHolder;
use super::outbox::Outbox;
use super::sampler::{Sampler, open_poll};
use super::tracker::{Caught, CpuReading, Observation, Sample, SampleRequest, Timed, Tracker, View};
use super::victims::Charges;
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::polls::{self, ENDED, Ended};
use crate::hot_path::{Delay, EndedWait, Event, Facts, SETTINGS, SHARED_EVENTS, Slot, slots};
use crate::snapshots::WaitTotals;
use crate::state::{Control, Run, SHORTEST_WAIT, SyncRequest};
use crate::sync::lock;
use crate::workers::{Others, Workers};
use crate::{capture, os};
use pollcatch_format::Gap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The most polls that may wait for their names.
const MAX_IN_FLIGHT: u64 = 1 << 16;
/// Slow checks are made once in this many rounds.
const CHECK_EVERY: u64 = 64;
/// After a round the watchdog rests for this many times as long, so that the threads that it samples keep the cores.
const REST_RATIO: u64 = 8;
/// The kernel does not count every wait for a core, so a shorter delay is no sign that the process was stopped.
const SHORTEST_PAUSE: Duration = Duration::from_millis(40);
/// Nor is a delay that is less than this many times the CPU time which the process used meanwhile.
const PAUSE_CPU_RATIO: u64 = 3;
/// After a wait for a lock has ended, its holder is given this long to show that it has moved on.
const HOLDER_LINGER: Duration = Duration::from_millis(10);

/// A long poll, with the tasks that it delayed, and the suspected holders of its lock if they were sought.
pub(crate) struct CaughtPoll {
    pub(crate) caught: Caught,
    pub(crate) charges: Charges,
    pub(crate) holders: Option<Vec<SuspectedHolder>>,
}

pub(crate) enum WatchdogMessage {
    Caught(Vec<CaughtPoll>),
    /// A poll that is still running, for the journal alone.
    Draft(Box<Caught>),
    Sync(SyncRequest),
}

/// Where the watchdog sends what it finds.
pub(crate) struct Outlet {
    pub(crate) messages: Sender<WatchdogMessage>,
    /// How many polls have been sent and not yet dealt with. The receiver counts it down.
    pub(crate) in_flight: Arc<AtomicU64>,
    pub(crate) wait_totals: Arc<Mutex<WaitTotals>>,
}

pub(crate) struct Watchdog {
    run: Arc<Run>,
    control: Arc<Control>,
    outlet: Outlet,
    tracker: Tracker,
    sampler: Sampler,
    workers: Workers,
    /// Fixed, so that equal readings stay equal.
    rate: Rate,
    slots: Vec<&'static Slot>,
    /// By slot, its owner as last read.
    threads: Vec<os::Thread>,
    outbox: Outbox,
    /// When the next round should have begun, and this thread's runnable time at a recent one.
    expected: Ticks,
    runnable: Option<Duration>,
    /// The CPU time that the threads had reported by the last round, and how much of that was new.
    cpu: Ticks,
    ran: Ticks,
}

impl Watchdog {
    /// Runs until `control` says to stop.
    pub(crate) fn run(run: Arc<Run>, control: Arc<Control>, outlet: Outlet) {
        os::wake_promptly();
        let rate = Rate::calibrated();
        let mut watchdog = Watchdog {
            sampler: Sampler::new(Arc::clone(&run), rate),
            run,
            control,
            outlet,
            tracker: Tracker::default(),
            workers: Workers::default(),
            rate,
            slots: Vec::new(),
            threads: Vec::new(),
            outbox: Outbox::default(),
            expected: Ticks::NEVER,
            runnable: None,
            cpu: Ticks::ZERO,
            ran: Ticks::ZERO,
        };
        for round in 0.. {
            let wakes = SETTINGS.wakes();
            let (is_last, began) = (watchdog.control.is_stopping(), clock::now());
            let wake = watchdog.round(is_last, round % CHECK_EVERY == 0);
            if is_last {
                return;
            }
            watchdog.sleep(wakes, began, wake);
        }
    }

    fn sleep(&mut self, wakes: u32, began: Ticks, wake: Option<Ticks>) {
        let (now, period) = (clock::now(), self.tracker.rules.period());
        let is_deep = wake.is_none_or(|wake| wake > now + period * 2);
        // The round after the flag is set sees any poll that began without seeing the flag.
        let was_set = SETTINGS.set_asleep(is_deep);
        let wake = if is_deep && !was_set { Some(now + period) } else { wake };
        let least = ((now - began) * REST_RATIO).min(period / 2);
        self.expected = wake.map_or(Ticks::NEVER, |wake| wake.max(now + least));
        SETTINGS.sleep(wakes, wake.map(|_| self.rate.duration(self.expected - now)));
        self.expected = self.expected.min(if is_deep && was_set { clock::now() } else { Ticks::NEVER });
    }

    /// If this thread is far behind, and did not wait for a core, and the others did not run, the process was stopped.
    fn pause(&mut self, now: Ticks, is_checking: bool) -> Option<Range<Ticks>> {
        let late = std::mem::replace(&mut self.expected, now)..now;
        let is_late = now - late.start > self.rate.ticks(SHORTEST_PAUSE).max(self.ran * PAUSE_CPU_RATIO);
        let own = || os::scheduling(os::Thread::current().id).map(|(runnable, _)| runnable);
        if !is_late && !is_checking {
            return None;
        }
        let earlier = std::mem::replace(&mut self.runnable, own());
        let runnable = self.runnable.zip(earlier).map_or(Duration::ZERO, |(now, earlier)| now.saturating_sub(earlier));
        (is_late && self.rate.ticks(runnable) < (now - late.start) / 2).then_some(late)
    }

    fn round(&mut self, is_last: bool, is_checking: bool) -> Option<Ticks> {
        let syncs = self.control.take_syncs();
        let is_settling = is_last || !syncs.is_empty();
        if is_checking {
            self.check_conditions();
        }
        if SETTINGS.threshold.get() != self.tracker.rules.threshold {
            let [millisecond, gap] = [Duration::from_millis(1), self.run.sample_gap().max(capture::sampling::tick())];
            self.tracker.set_times(SETTINGS.threshold.get(), self.rate.ticks(millisecond), self.rate.ticks(gap));
        }

        // First, so that each poll which a delay overlaps is either open in the views or has ended in the queue.
        let events = self.events();
        let views = self.views();
        let timed = self.drain();
        let samples = self.samples(&views, &timed);
        let now = clock::now();
        let pause = self.pause(now, is_checking);
        let mut actions =
            self.tracker.step(now, Observation { views: views.clone(), timed, samples, pause, is_settling, is_last });
        self.sampler.inquiries.advance(now, self.rate.ticks(HOLDER_LINGER), is_settling, &mut self.sampler.reader);

        let samples: Vec<Sample> = actions.requests.iter().filter_map(|request| self.answer(request)).collect();
        if !samples.is_empty() {
            let now = clock::now();
            let pause = self.pause(now, false);
            actions
                .caught
                .extend(self.tracker.step(now, Observation { samples, pause, ..Observation::default() }).caught);
        }
        if self.outlet.in_flight.load(Relaxed) < MAX_IN_FLIGHT {
            for draft in self.tracker.drafts(now) {
                let _ = self.outlet.messages.send(WatchdogMessage::Draft(draft.into()));
            }
        }
        let shortest = self.rate.ticks(SHORTEST_WAIT);
        self.outbox.update(actions.caught, &views, shortest);
        SETTINGS.set_old_poll(views.iter().any(|view| view.poll.is_some_and(|start| view.at - start.at >= shortest)));
        for (thread, event) in events {
            match event {
                // A record can be left from an earlier `Catcher`.
                Event::Delay(Delay { period, .. }) | Event::Wait(EndedWait { period, .. })
                    if period.start < self.run.started => {}
                Event::Delay(delay) => self.outbox.charge(&delay, thread, shortest),
                Event::Wait(wait) => lock(&self.outlet.wait_totals).add(wait, self.rate),
            }
        }
        self.pass_on(now, shortest, is_settling);
        for sync in syncs {
            let _ = self.outlet.messages.send(WatchdogMessage::Sync(sync));
        }
        let inquiry = (!self.sampler.inquiries.is_idle()).then(|| now + self.tracker.rules.period() / 2);
        actions.wake.into_iter().chain(inquiry).chain(self.outbox.due(self.rate)).min()
    }

    fn check_conditions(&mut self) {
        let is_intact = capture::sampling::is_intact();
        if !is_intact && !self.run.gaps.has(Gap::Running) {
            slots::sample_every(Duration::ZERO);
            self.run.gaps.add(Gap::Handler);
        }
        if is_intact && slots::TIMER_REFUSED.load(Relaxed) {
            self.run.gaps.add(Gap::Running);
        }
    }

    /// Each with the thread that it came from.
    fn events(&mut self) -> Vec<(u32, Event)> {
        slots::refresh(&mut self.slots);
        let queues =
            self.slots.iter().map(|slot| (slot.thread_id.load(Relaxed), &slot.events)).chain([(0, &SHARED_EVENTS)]);
        queues.flat_map(|(thread, events)| events.drain().map(move |event| (thread, event))).collect()
    }

    fn views(&mut self) -> Vec<View> {
        self.threads.resize_with(self.slots.len(), os::Thread::default);
        let (at, rate) = (clock::now(), self.rate);
        let view = |(slot, thread): (&&Slot, &mut os::Thread)| {
            if slot.thread_id.load(Relaxed) != thread.id {
                *thread = lock(&slot.owner).thread;
            }
            let (restless, polls) = (slot.rested_at.get()..slot.read_at.get(), slot.counts().total());
            View { thread: *thread, runtime: slot.runtime(), at, poll: open_poll(slot, rate), polls, restless }
        };
        let views: Vec<View> = self.slots.iter().zip(&mut self.threads).map(view).collect();
        let cpu = rate.ticks(Duration::from_nanos(self.slots.iter().map(|slot| slot.cpu_mark().read_ns).sum()));
        self.ran = cpu - std::mem::replace(&mut self.cpu, cpu);
        views
    }

    fn drain(&mut self) -> Vec<Timed> {
        let ended = ENDED.get().into_iter().flat_map(|queue| std::iter::from_fn(|| queue.pop()).take(queue.capacity()));
        let timed = |Ended { slot, thread, start, end, facts, cpu, slept }| {
            let [start, end] =
                [(start, cpu[0]), (end, cpu[1])].map(|(at, cpu)| CpuReading { at, cpu: cpu.ticks(self.rate) });
            let others = self.workers.others(&self.slots, slot, &facts);
            Timed { slot, thread, start, end, facts: self.counted(facts), slept, others }
        };
        ended.map(timed).collect()
    }

    fn counted(&mut self, facts: Facts) -> Facts {
        Facts { runtime: self.workers.counted(&self.slots, facts.job, facts.runtime), ..facts }
    }

    fn samples(&mut self, views: &[View], timed: &[Timed]) -> Vec<Sample> {
        // A thread may have taken its slot, and ended a long poll, since the views were read.
        slots::refresh(&mut self.slots);
        let (sample_gap, mut samples) = (self.tracker.rules.sample_gap, Vec::new());
        for slot in &self.slots {
            let may_be_long = |view: &View, start: Ticks| {
                start >= view.poll.map_or(view.at, |poll| poll.at)
                    || timed.iter().any(|timed| (timed.slot, timed.start.at) == (slot.index, start))
            };
            let wanted = |start| {
                views.get(slot.index).is_none_or(|view| may_be_long(view, start) || self.tracker.wants_short(view))
            };
            samples.extend(self.sampler.collect(slot, sample_gap, wanted));
        }
        samples
    }

    fn answer(&mut self, request: &SampleRequest) -> Option<Sample> {
        let sample = self.sampler.answer(request, &self.slots)?;
        let facts = self.counted(sample.facts?);
        let is_driver_unpolled =
            self.workers.is_driver_unpolled(&self.slots, request.slot, &facts, &mut self.sampler.reader);
        let others = Others { is_driver_unpolled, ..self.workers.others(&self.slots, request.slot, &facts) };
        Some(Sample { facts: Some(facts), others, ..sample })
    }

    fn pass_on(&mut self, now: Ticks, shortest: Ticks, is_settling: bool) {
        let inquiries = &self.sampler.inquiries;
        let may_leave = |caught: &Caught| !inquiries.is_pending(caught.thread.id);
        let room = MAX_IN_FLIGHT.saturating_sub(self.outlet.in_flight.load(Relaxed)) as usize;
        let mut ready = Vec::new();
        for (caught, charges) in self.outbox.release((now, self.rate, shortest), is_settling, may_leave) {
            if ready.len() < room {
                let holders = inquiries.suspects(caught.thread.id, caught.start..caught.end);
                ready.push(CaughtPoll { caught, charges, holders });
            } else {
                polls::count_dropped(caught.end - caught.start);
            }
        }
        if !ready.is_empty() {
            self.outlet.in_flight.fetch_add(ready.len() as u64, Relaxed);
            let _ = self.outlet.messages.send(WatchdogMessage::Caught(ready));
        }
    }
}
