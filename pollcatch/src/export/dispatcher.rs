//! Turns what the watchdog caught into long polls with names, off the workers, and hands each to every sink.

use super::cgroup::Quota;
use super::live_waits::LiveWaits;
use super::long_poll::LongPoll;
use super::sink::Sink;
use crate::clock::{self, Rate, Ticks};
use crate::labels::intern_label;
use crate::namer::Namer;
use crate::os;
use crate::patch::Unreached;
use crate::snapshots::{Review, SnapshotScheduler, Urgency};
use crate::state::{HAS_OFFICIAL_HOOKS, Run, SharedCounters};
use crate::warn::warn;
use crate::watchdog::{Caught, CaughtPoll, Charges, Division, SampleEntry, SuspectedHolder, WatchdogMessage};
use asprof_jfr::ThreadState;
use pollcatch_analysis::causes::Places;
use pollcatch_analysis::text::printable;
use pollcatch_analysis::{Coverage, PollExt, frames};
use pollcatch_format::{Activity, Gap, Holder, Poll, PollSample, Shortage, Snapshot, Victim, WaitKind};
use pollcatch_stacks::{Stack, symbols};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Reviews come this share of the run's age apart, between these bounds, so that a short run has enough of them.
const REVIEW_SHARE: f64 = 1.0 / 12.0;
const FIRST_REVIEW: Duration = Duration::from_millis(100);
const LAST_REVIEW: Duration = Duration::from_secs(2);
/// A `block_in_place` that has waited this long for a lock or a future is reported while it waits. A slow call is shorter.
const HUNG_IN_PLACE: Duration = Duration::from_secs(3);
/// The indexes of lines are freed once no address has been new for this long.
const NAMER_REST: Duration = Duration::from_secs(30);

/// The other end of the watchdog's `Outlet`.
pub(crate) struct Inlet {
    pub(crate) messages: Receiver<WatchdogMessage>,
    pub(crate) in_flight: Arc<AtomicU64>,
}

pub(crate) struct Dispatcher {
    run: Arc<Run>,
    counters: SharedCounters,
    sinks: Vec<Box<dyn Sink>>,
    namer: Namer,
    places: Places,
    quota: Option<Quota>,
    unreached: Unreached,
    /// How many of those have been warned of.
    unreached_told: usize,
    snapshots: Option<SnapshotScheduler>,
    waits: LiveWaits,
    /// The start, as a time of day, of each poll that has been passed on as stuck.
    stuck: HashMap<(u32, Ticks), i64>,
    gaps_told: BTreeSet<Gap>,
}

fn activity(division: Division, threshold: Ticks) -> Activity {
    let own = division.blocked + division.cpu;
    if division.starved > own && own < threshold {
        Activity::Descheduled
    } else if division.blocked > division.cpu {
        Activity::Blocked
    } else {
        Activity::OnCpu
    }
}

/// A moment in nanoseconds since the epoch, and how long ago it was.
fn time_of_day(at: Ticks) -> (i64, Duration) {
    let age = Rate::get().duration(clock::now() - at);
    (os::unix_ns().saturating_sub(age.as_nanos() as i64), age)
}

impl Dispatcher {
    pub(crate) fn new(
        run: Arc<Run>,
        counters: SharedCounters,
        sinks: Vec<Box<dyn Sink>>,
        quota: Option<Quota>,
        snapshots: Option<SnapshotScheduler>,
    ) -> Dispatcher {
        Dispatcher {
            namer: Namer::new(run.has_lines),
            run,
            counters,
            sinks,
            places: Places::default(),
            quota,
            unreached: Unreached::default(),
            unreached_told: 0,
            stuck: HashMap::new(),
            gaps_told: BTreeSet::new(),
            snapshots,
            waits: LiveWaits::default(),
        }
    }

    /// Runs until the watchdog hangs up.
    pub(crate) fn run(mut self, inlet: &Inlet) {
        if let Some(reason) = self.run.no_vtables {
            warn(format_args!("{}", Coverage::explain_no_vtables(reason, cfg!(tokio_unstable))));
        }
        let started = Instant::now();
        let (mut next_review, mut next_rest) = (started + FIRST_REVIEW, started + NAMER_REST);
        loop {
            match inlet.messages.recv_timeout(next_review.saturating_duration_since(Instant::now())) {
                Ok(WatchdogMessage::Caught(all)) => {
                    let count = all.len() as u64;
                    for poll in all {
                        self.dispatch(poll);
                    }
                    inlet.in_flight.fetch_sub(count, Relaxed);
                }
                Ok(WatchdogMessage::Draft(caught)) => {
                    let (start_unix_ns, age) = time_of_day(caught.start);
                    let poll = self.describe(&caught, start_unix_ns, age);
                    for sink in &mut self.sinks {
                        sink.draft(&poll, caught.start..caught.end);
                    }
                }
                Ok(WatchdogMessage::Sync(done)) => {
                    self.review(true);
                    for sink in &mut self.sinks {
                        sink.sync(&done);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= next_review {
                let is_lively = self.snapshots.as_ref().is_some_and(SnapshotScheduler::is_lively);
                let longest = if is_lively { LAST_REVIEW / 2 } else { LAST_REVIEW };
                self.review(false);
                next_review = Instant::now() + started.elapsed().mul_f64(REVIEW_SHARE).clamp(FIRST_REVIEW, longest);
            }
            if Instant::now() >= next_rest {
                next_rest = Instant::now() + NAMER_REST;
                self.namer.rest();
            }
        }
        let last = self.snapshots.as_mut().and_then(|snapshots| snapshots.last(&mut self.namer));
        self.send_snapshot(last);
        self.send_status();
    }

    /// Takes a snapshot of the tasks if one is due or `is_asked` for.
    fn review(&mut self, is_asked: bool) {
        if let Some(snapshots) = &mut self.snapshots {
            let Review { due, draft } = snapshots.review(&mut self.namer, is_asked);
            self.send_snapshot(due);
            if let Some(draft) = draft {
                for sink in &mut self.sinks {
                    sink.snapshot_draft(&draft);
                }
            }
        }
        self.send_status();
    }

    fn send_snapshot(&mut self, snapshot: Option<(Snapshot, Urgency)>) {
        let Some((snapshot, urgency)) = snapshot else { return };
        let news = self.waits.add(&snapshot, self.run.threshold());
        self.counters.lock().stuck_tasks = self.waits.stuck_tasks();
        self.counters.lock().wait_findings += news.len() as u64;
        let outliers = self.waits.outliers(self.run.threshold());
        for sink in &mut self.sinks {
            sink.snapshot(&snapshot, urgency, &self.waits);
            for finding in &news {
                sink.wait(finding);
            }
            for outlier in &outliers {
                sink.slow_request(outlier);
            }
        }
    }

    /// Looks for what is not covered, says so once, and gives the sinks the counters.
    fn send_status(&mut self) {
        if let Some(quota) = &mut self.quota {
            quota.refresh();
        }
        for gap in self.run.open_gaps() {
            if self.gaps_told.insert(gap) {
                warn(format_args!("{}", gap.explain()));
            }
        }
        let unreached = self.unreached.find();
        for name in &unreached[self.unreached_told..] {
            warn(format_args!("{}", printable(&Coverage::explain_unreached(name))));
        }
        self.unreached_told = unreached.len();
        let mut uncovered: Vec<&str> = unreached.iter().map(String::as_str).collect();
        if self.run.no_vtables.is_some() && !HAS_OFFICIAL_HOOKS.load(Relaxed) {
            uncovered.insert(0, "the program");
        }
        if self.counters.lock().uncovered != uncovered {
            // Kept for good, so that the counters can be copied. It changes only when a library is new.
            self.counters.lock().uncovered = uncovered.into_iter().map(intern_label).collect::<Vec<_>>().leak();
        }
        let counters = self.counters.get();
        for sink in &mut self.sinks {
            sink.status(&counters, unreached);
        }
    }

    fn dispatch(&mut self, CaughtPoll { caught, charges, holders: suspects }: CaughtPoll) {
        let key = (caught.thread.id, caught.start);
        let (start_unix_ns, age) = time_of_day(caught.start);
        let start_unix_ns = self.stuck.remove(&key).unwrap_or(start_unix_ns);
        let mut poll = self.describe(&caught, start_unix_ns, age);
        if !poll.finished {
            self.stuck.insert(key, start_unix_ns);
        }
        let is_lock = |sample: &PollSample| {
            sample.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock)
                && (frames::futex_kind(&sample.stack) == Some(WaitKind::Lock) || frames::is_stripped(&sample.stack))
        };
        // A channel or a condition variable has no holder.
        if let Some(suspects) = suspects.filter(|_| poll.samples.iter().any(is_lock)) {
            let holder = |suspect: SuspectedHolder| Holder {
                thread_id: suspect.thread.into(),
                thread_name: suspect.name.into(),
                stack: self.namer.stack(&suspect.trace),
                certain: suspect.is_certain,
                is_waiting_writer: suspect.is_waiter,
            };
            (poll.sought_holders, poll.holders) = (true, suspects.into_iter().map(holder).collect());
            let calls =
                |stack: &Stack, name: &str| stack.iter().any(|frame| symbols::function(&frame.symbol).ends_with(name));
            let is_reading = poll.samples.iter().any(|sample| calls(&sample.stack, "RwLock::read"));
            poll.holders
                .retain(|holder| !holder.is_waiting_writer || (is_reading && calls(&holder.stack, "RwLock::write")));
        }
        poll.victims = self.victims(charges);
        if age >= HUNG_IN_PLACE {
            poll.note_if_hung();
        }
        poll.settle();
        let poll = LongPoll::new(poll, caught.start..caught.end, &mut self.places);
        for sink in &mut self.sinks {
            sink.poll(&poll);
        }
    }

    /// The worst first. Those beyond what a record holds are summed up in the last.
    fn victims(&mut self, charges: Charges) -> Vec<Victim> {
        let (rate, mut victims) = (Rate::get(), Vec::<Victim>::new());
        let mut charges: Vec<_> = charges.into_iter().collect();
        charges.sort_unstable_by_key(|(key, charge)| (std::cmp::Reverse(charge.total), *key));
        let mut rest = Victim::default();
        for ((site, label), charge) in charges {
            let (total_ns, max_ns) = (rate.nanos(charge.total), rate.nanos(charge.longest));
            if victims.len() + 1 < Poll::MAX_VICTIMS {
                let label = crate::labels::by_number(label).map(Into::into);
                victims.push(Victim { stack: self.namer.site(site), label, tasks: charge.tasks, total_ns, max_ns });
            } else {
                rest.tasks += charge.tasks;
                rest.total_ns += total_ns;
                rest.max_ns = rest.max_ns.max(max_ns);
            }
        }
        if rest.tasks > 0 {
            victims.push(rest);
        }
        victims
    }

    fn describe(&mut self, caught: &Caught, start_unix_ns: i64, age: Duration) -> Poll {
        let (rate, mut division) = (Rate::get(), caught.division.unwrap_or_default());
        let sample = |entry: &SampleEntry| PollSample {
            unix_ns: start_unix_ns.saturating_add_unsigned(rate.nanos(entry.at - caught.start)),
            count: entry.count,
            state: Some(if entry.wait.is_some() { ThreadState::Sleeping } else { ThreadState::Running }),
            stack: if entry.trace.steps.is_empty() { Stack::default() } else { self.namer.stack(&entry.trace) },
            weight_ns: rate.nanos(entry.weight),
            wait: entry.wait.clone(),
            allowed: entry.allowed,
        };
        let mut samples: Vec<PollSample> = caught.entries.iter().map(sample).collect();
        samples.sort_by_key(|sample| sample.unix_ns);
        // The allocator holds its locks for microseconds, unless the holder has lost its CPU.
        let is_crowded = |sample: &mut PollSample| {
            sample.wait.is_some()
                && frames::waits_in_allocator(&sample.stack)
                && u64::from(caught.facts.runtime.workers) > os::cores()
        };
        for sample in samples.extract_if(.., is_crowded) {
            let time = rate.ticks(Duration::from_nanos(sample.weight_ns));
            (division.blocked, division.starved) = (division.blocked - time, division.starved + time);
        }
        let measured = caught.division.map(|_| division);
        let (threshold, starved) = (self.run.threshold(), rate.duration(division.starved));
        let is_throttled = |quota: &mut Quota| starved > threshold / 2 && quota.throttled_within(age) >= starved / 2;
        let shortage = if self.quota.as_mut().is_some_and(is_throttled) {
            Shortage::Throttled
        } else if division.paused > division.starved / 2 {
            Shortage::Paused
        } else {
            Shortage::Cores
        };
        let text = |text: String| (!text.is_empty()).then(|| text.into());
        Poll {
            source: caught.source,
            run: self.run.id,
            process_id: Some(std::process::id()),
            thread_id: caught.thread.id.into(),
            thread_name: text(caught.thread.name()),
            runtime: caught.facts.runtime.number as u32,
            workers: caught.facts.runtime.workers,
            start_unix_ns,
            duration_ns: clock::interval(caught.start, caught.end).nanos_to(caught.end.0),
            least_ns: caught.longest.map(|longest| rate.nanos(longest)),
            finished: caught.finished,
            was_stuck: caught.was_stuck,
            excused_ns: rate.nanos(caught.excused),
            threshold_ns: threshold.as_nanos() as u64,
            activity: measured.map_or(Activity::Unknown, |division| activity(division, rate.ticks(threshold))),
            blocked_ns: measured.map(|division| rate.nanos(division.blocked)),
            cpu_ns: measured.map(|division| rate.nanos(division.cpu)),
            starved_ns: starved.as_nanos() as u64,
            shortage,
            driver_unpolled_ns: rate.nanos(caught.driver_unpolled),
            unsampled: caught.unsampled,
            task_id: Some(caught.facts.task.id).filter(|&id| id != 0),
            label: text(caught.facts.label.into()),
            spawned_at: caught.facts.task.spawned_at.and_then(|location| text(location.to_string())),
            spans: caught.spans.clone(),
            samples,
            ..Poll::default()
        }
    }
}
