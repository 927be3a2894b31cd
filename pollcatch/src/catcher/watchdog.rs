//! Watches the slots, and has overdue threads sampled. It never touches the disk, so it is never late on its account.

use super::Shared;
use super::observer::Observer;
use super::writer::{Caught, Message, Stage};
use crate::clock::{self, Rate};
use crate::os::{self, Sampler, Usage};
use crate::slot::{self, DROPPED, SETTINGS, Sighting, Slot};
use crate::warn::warn_once;
use crate::{Error, ErrorKind, lock};
use asprof::__private::{error, is_between_chunks};
use asprof::Profiler;
use crossbeam_queue::ArrayQueue;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A poll is stuck once it is over this and the threshold.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_micros(300);
const CLOSEST_LOOKS: Duration = Duration::from_millis(1);
/// After this many in one sleep, a thread that has not left it is not signalled again: its stack is the same, and a
/// timed read that is retried on `EINTR` would start its timeout afresh.
const SAMPLES_PER_SLEEP: u32 = 3;
/// More than a thread needs to take a sample and go back to sleep.
const ANSWER_CPU_NS: u64 = 200_000;

/// A poll that has run for half the threshold. Times are in ticks.
#[derive(Default)]
struct Track {
    start: u64,
    /// Its end has been passed on.
    ended: bool,
    observer: Observer,
    /// What the intervals between looks grow from: the start, or the end of a long `allow_blocking`.
    base: u64,
    allowed_at_base: u64,
    looks: u32,
    next_look: u64,
    /// The thread's count of sleeps and the file's number, when it was last signalled while asleep.
    sampled_asleep: Option<(u64, u64)>,
    /// Its CPU time then.
    sampled_cpu_ns: u64,
    /// How many signals in a row have found it in that sleep.
    samples_in_sleep: u32,
    /// The last look at which the thread was still a worker, and whether a later one found it replaced.
    worker_until: u64,
    handed_off: bool,
    next_report: u64,
    /// The number of the file that has its last unfinished record.
    reported_in: Option<u64>,
}

struct Watchdog {
    shared: Arc<Shared>,
    sampler: Sampler,
    ended: &'static ArrayQueue<(Sighting, Usage)>,
    writer: SyncSender<Message>,
    rate: Rate,
    threshold: u64,
}

/// Starts the thread, and waits for it to prove that a signal yields a sample, which upstream does not promise.
pub(super) fn start(
    profiler: Profiler,
    sampler: Option<Sampler>,
    shared: Arc<Shared>,
    ended: &'static ArrayQueue<(Sighting, Usage)>,
    writer: SyncSender<Message>,
) -> Result<JoinHandle<()>, Error> {
    let (probed, probe) = mpsc::channel();
    let watchdog = super::spawn("pollcatch-watch", move || {
        let Some(sampler) = sampler.filter(|sampler| samples_on_demand(profiler, sampler)) else { return };
        let _ = shared.watchdog.set(thread::current());
        let _ = probed.send(());
        os::wake_promptly();
        Watchdog { shared, sampler, ended, writer, rate: Rate::get(), threshold: u64::MAX }.run();
    })?;
    probe.recv().map(|()| watchdog).map_err(|_| {
        let version = profiler.version();
        let message = format!("async-profiler {version} gave no sample on demand, so long polls would have no stacks; use a version from 4.1 to 4.6");
        error(ErrorKind::Unsupported, message)
    })
}

fn samples_on_demand(profiler: Profiler, sampler: &Sampler) -> bool {
    let before = profiler.sample_mark();
    (0..200).any(|attempt| {
        thread::sleep(Duration::from_micros(10) * attempt);
        sampler.sample(&os::Thread::current()) && profiler.sample_mark() != before
    })
}

impl Watchdog {
    fn run(mut self) {
        let (mut slots, mut starts, mut tracks) = (Vec::new(), Vec::new(), Vec::<Option<Track>>::new());
        loop {
            let stopping = self.shared.stopping.load(Acquire);
            let syncs = std::mem::take(&mut *lock(&self.shared.syncs));
            (self.rate, self.threshold) = (Rate::get(), SETTINGS.threshold.load(Relaxed));

            // Starts first: a long poll that this shows to be over is then certainly in the queue.
            slot::refresh(&mut slots);
            starts.clear();
            starts.extend(slots.iter().map(|slot| slot.start.load(Acquire)));
            tracks.resize_with(slots.len(), || None);
            self.drain(&mut tracks);
            for done in syncs {
                let _ = self.writer.send(Message::Sync(done));
            }

            let now = clock::now();
            let mut wake = now + (self.threshold / 2).min(self.rate.ticks(LONGEST_SLEEP));
            for ((slot, &start), track) in slots.iter().zip(&starts).zip(&mut tracks) {
                track.take_if(|track| track.start != start);
                let first_look = start.saturating_add(self.threshold / 2);
                if start != 0 && now < first_look {
                    wake = wake.min(first_look);
                } else if start != 0 {
                    let next_report = start + self.threshold.max(self.rate.ticks(STUCK_AFTER));
                    let track =
                        track.get_or_insert_with(|| Track { start, base: start, next_report, ..Track::default() });
                    wake = wake.min(self.attend(slot, track, stopping).unwrap_or(wake));
                }
            }
            let stuck = tracks.iter().flatten().filter(|track| track.reported_in.is_some() && !track.ended);
            self.shared.stuck.store(stuck.count() as u64, Relaxed);
            if stopping {
                // A poll may have ended between the last drain and its look.
                return self.drain(&mut tracks);
            }
            thread::park_timeout(Duration::from_nanos(self.rate.nanos(wake.saturating_sub(clock::now()))));
        }
    }

    fn drain(&self, tracks: &mut [Option<Track>]) {
        for (sighting, usage) in std::iter::from_fn(|| self.ended.pop()).take(self.ended.capacity()) {
            let track =
                tracks.get_mut(sighting.slot).and_then(Option::as_mut).filter(|track| track.start == sighting.start);
            self.pass_on_ended(track.unwrap_or(&mut Track::default()), sighting, usage);
        }
    }

    /// Does what is due for an overdue poll, and returns when more will be. `None` if the poll is over.
    fn attend(&self, slot: &Slot, track: &mut Track, stopping: bool) -> Option<u64> {
        // The lock keeps the slot from passing to another thread meanwhile.
        let owner = lock(&slot.owner);
        let owner = owner.as_ref().filter(|_| !track.ended)?;
        let (now, file) = (clock::now(), self.shared.rotations.load(Relaxed));
        let is_current = |track: &Track| slot.start.load(Acquire) == track.start;

        let allowed = slot.allowed(track.start);
        if allowed.saturating_sub(track.allowed_at_base) > self.threshold / 2 {
            (track.base, track.allowed_at_base, track.looks, track.next_look) = (now, allowed, 0, now);
        }
        if now >= track.next_look && !stopping {
            if is_between_chunks() {
                return Some(now + self.rate.ticks(RETRY_AFTER));
            }
            let (usage, is_worker) = (owner.thread.usage(), owner.is_worker.as_ref().map(|is_worker| is_worker()));
            // Checked last, so that a later, short poll is not interrupted.
            is_current(track).then_some(())?;
            self.sample(&owner.thread, track, usage, file);
            if let Some(usage) = usage {
                self.observe(track, now, usage);
            }
            match is_worker {
                Some(true) => (track.worker_until, track.handed_off) = (now, false),
                Some(false) => track.handed_off = true,
                None => {}
            }
            track.looks += 1;
            track.next_look = now + self.interval(track.looks, now.saturating_sub(track.base));
        }

        let report = now >= track.next_report;
        let in_old_file = track.reported_in.is_some_and(|reported_in| reported_in != file);
        if report || in_old_file || (stopping && now.saturating_sub(track.start) >= self.threshold) {
            let allowing = Some(slot.allowing_since.load(Relaxed))
                .filter(|&since| since != 0)
                .map_or(0, |since| now.saturating_sub(since));
            let sighting = Sighting {
                slot: slot.index,
                thread: owner.thread,
                scope: slot.scope.load(Relaxed),
                task: slot.task(),
                label: slot.label.get(),
                start: track.start,
                end: now,
                allowed: allowed + allowing,
            };
            let usage = owner.thread.usage();
            is_current(track).then_some(())?;
            if let Some(usage) = usage {
                self.observe(track, now, usage);
            }
            self.pass_on(track, sighting, if report || stopping { Stage::Stuck } else { Stage::Repeated });
            track.reported_in = Some(file);
            if report {
                track.next_report = now + now.saturating_sub(track.start);
            }
        }
        Some(track.next_look.min(track.next_report))
    }

    /// The time until the next look.
    fn interval(&self, looks: u32, age: u64) -> u64 {
        match looks {
            // The second is just inside the threshold, so that every long poll has two chances of a stack.
            1 => (self.threshold / 10 * 9).saturating_sub(age).max(self.threshold / 5),
            _ if self.shared.looks_closely => (self.threshold / 8).max(self.rate.ticks(CLOSEST_LOOKS)),
            _ => age / 2,
        }
    }

    fn sample(&self, thread: &os::Thread, track: &mut Track, usage: Option<Usage>, file: u64) {
        // On a busy machine, a thread that the last signal woke may still be waiting to answer it.
        let is_answering = |usage: Usage| {
            usage.sleeps.is_some_and(|sleeps| track.sampled_asleep == Some((sleeps, file)))
                && usage.cpu_ns.saturating_sub(track.sampled_cpu_ns) < ANSWER_CPU_NS
        };
        if usage.is_some_and(is_answering) {
            return;
        }
        let sleeps = usage.filter(|usage| usage.asleep == Some(true)).and_then(|usage| usage.sleeps);
        // The last signal woke it once. Any more, and it has moved.
        let unmoved = sleeps.is_some_and(|sleeps| track.sampled_asleep == Some((sleeps.wrapping_sub(1), file)));
        if unmoved && track.samples_in_sleep >= SAMPLES_PER_SLEEP {
            return;
        }
        track.samples_in_sleep = if unmoved { track.samples_in_sleep + 1 } else { 1 };
        track.sampled_asleep = sleeps.map(|sleeps| (sleeps, file));
        track.sampled_cpu_ns = usage.map_or(0, |usage| usage.cpu_ns);
        if !self.sampler.sample(thread) {
            warn_once!(
                "the program has replaced the handler of the sampling signal, so long polls now have no stacks; install it before the Catcher starts, and another signal is chosen"
            );
        }
    }

    fn observe(&self, track: &mut Track, at: u64, usage: Usage) {
        let late = at.saturating_sub(track.next_look) > self.threshold;
        track.observer.look(self.rate.nanos(at.saturating_sub(track.start)), usage, late);
    }

    fn pass_on_ended(&self, track: &mut Track, sighting: Sighting, usage: Usage) {
        (track.start, track.ended) = (sighting.start, true);
        self.observe(track, sighting.end, usage);
        self.pass_on(track, sighting, Stage::Ended);
    }

    fn pass_on(&self, track: &Track, sighting: Sighting, stage: Stage) {
        let ticks = sighting.end.saturating_sub(sighting.start);
        let handed_off =
            if track.handed_off { sighting.end.saturating_sub(track.worker_until.max(sighting.start)) } else { 0 };
        let excused = sighting.allowed.max(handed_off).min(ticks);
        let threshold_ns = self.shared.threshold_ns.load(Relaxed);
        let caught = Caught {
            sighting,
            stage,
            threshold_ns,
            excused: excused > 0 && ticks - excused < self.threshold,
            excused_ns: self.rate.nanos(excused),
            estimate: track.observer.estimate(self.rate.nanos(ticks), threshold_ns),
        };
        if self.writer.try_send(Message::Poll(caught)).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}
