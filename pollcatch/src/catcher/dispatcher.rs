//! Turns what the watchdog caught into long polls with names, off the workers, and hands each to every sink.

use super::census::Censor;
use super::cgroup::Quota;
use super::holders::Suspect;
use super::live_waits::LiveWaits;
use super::long_poll::LongPoll;
use super::namer::Namer;
use super::shared::Shared;
use super::sink::Sink;
use super::tracker::{Caught, Division, Entry};
use super::victims::Charges;
use super::watchdog::Message;
use crate::clock::{self, Rate, Ticks};
use crate::tasks::{HAS_HOOKS, Unreached};
use crate::warn::warn;
use crate::{lock, os};
use asprof_jfr::ThreadState;
use pollcatch_report::causes::Places;
use pollcatch_report::format::Gap;
use pollcatch_report::text::printable;
use pollcatch_report::{Activity, Coverage, Holder, Poll, PollSample, Shortage, Stack, Victim, WaitKind, symbols};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Reviews come one part in this of the run's age apart, between these bounds, so that a short run has enough of them.
const REVIEW_AGE_PARTS: u32 = 12;
const FIRST_REVIEW: Duration = Duration::from_millis(100);
const LAST_REVIEW: Duration = Duration::from_secs(2);
/// The indexes of lines are freed once no address has been new for this long.
const NAMER_REST: Duration = Duration::from_secs(30);

pub(super) struct Dispatcher {
    shared: Arc<Shared>,
    sinks: Vec<Box<dyn Sink>>,
    namer: Namer,
    places: Places,
    quota: Option<Quota>,
    unreached: Unreached,
    censor: Option<Censor>,
    waits: LiveWaits,
    /// The start, as a time of day, of each poll that has been passed on as stuck.
    stuck: HashMap<(u32, Ticks), i64>,
    gaps_told: BTreeSet<Gap>,
}

fn activity(division: Division, threshold: Ticks) -> Activity {
    let own = division.blocked + division.cpu;
    match () {
        () if division.starved > own && own < threshold => Activity::Descheduled,
        () if division.blocked > division.cpu => Activity::Blocked,
        () => Activity::OnCpu,
    }
}

/// A moment in nanoseconds since the epoch, and how long ago it was.
fn time_of_day(at: Ticks) -> (i64, Duration) {
    let age = Rate::get().duration(clock::now() - at);
    (os::unix_ns().saturating_sub(age.as_nanos() as i64), age)
}

impl Dispatcher {
    /// Runs until the watchdog hangs up.
    pub(super) fn run(
        shared: Arc<Shared>,
        messages: &Receiver<Message>,
        sinks: Vec<Box<dyn Sink>>,
        quota: Option<Quota>,
        takes_snapshots: bool,
    ) {
        if let Some(reason) = shared.no_tables {
            warn(format_args!("{}", Coverage::explain_no_tables(reason, cfg!(tokio_unstable))));
        }
        let mut this = Dispatcher {
            sinks,
            namer: Namer::new(shared.has_lines),
            places: Places::default(),
            quota,
            unreached: Unreached::default(),
            stuck: HashMap::new(),
            gaps_told: BTreeSet::new(),
            censor: (takes_snapshots && shared.no_awaits.is_none()).then(Censor::default),
            waits: LiveWaits::default(),
            shared,
        };
        let started = Instant::now();
        let (mut next_review, mut next_rest) = (started + FIRST_REVIEW, started + NAMER_REST);
        loop {
            match messages.recv_timeout(next_review.saturating_duration_since(Instant::now())) {
                Ok(Message::Caught(all)) => {
                    let count = all.len() as u64;
                    all.into_iter().for_each(|(caught, charges, suspects)| this.dispatch(caught, charges, suspects));
                    this.shared.in_flight.fetch_sub(count, Relaxed);
                }
                Ok(Message::Draft(caught)) => {
                    let (start_unix_ns, age) = time_of_day(caught.start);
                    let poll = this.describe(&caught, start_unix_ns, age);
                    this.sinks.iter_mut().for_each(|sink| sink.draft(&poll, caught.start..caught.end));
                }
                Ok(Message::Sync(done)) => {
                    this.review(true);
                    this.sinks.iter_mut().for_each(|sink| sink.sync(&done));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= next_review {
                let longest =
                    if this.censor.as_ref().is_some_and(Censor::is_lively) { LAST_REVIEW / 2 } else { LAST_REVIEW };
                this.review(false);
                next_review = Instant::now() + (started.elapsed() / REVIEW_AGE_PARTS).clamp(FIRST_REVIEW, longest);
            }
            if Instant::now() >= next_rest {
                next_rest = Instant::now() + NAMER_REST;
                this.namer.rest();
            }
        }
        this.review(true);
    }

    /// Takes a snapshot of the tasks if one is due or `is_asked` for. Looks for what is not covered, and says so once.
    fn review(&mut self, is_asked: bool) {
        if let Some((snapshot, urgency)) =
            self.censor.as_mut().and_then(|censor| censor.review(&self.shared, &mut self.namer, is_asked))
        {
            let news = self.waits.add(&snapshot, self.shared.threshold());
            lock(&self.shared.counters).stuck_tasks = self.waits.stuck_tasks();
            lock(&self.shared.counters).wait_findings += news.len() as u64;
            for sink in &mut self.sinks {
                sink.snapshot(&snapshot, urgency, &self.waits);
                news.iter().for_each(|finding| sink.wait(finding));
            }
        }
        self.quota.iter_mut().for_each(Quota::refresh);
        for gap in self.shared.open_gaps().into_iter().filter(|&gap| self.gaps_told.insert(gap)) {
            warn(format_args!("{}", gap.explain()));
        }
        let unreached = self.unreached.find();
        let known = std::mem::replace(&mut *lock(&self.shared.unreached), unreached.into()).len();
        unreached[known..]
            .iter()
            .for_each(|name| warn(format_args!("{}", printable(&Coverage::explain_unreached(name)))));
        let program = (self.shared.no_tables.is_some() && !HAS_HOOKS.load(Relaxed)).then_some("the program");
        let names: Vec<&str> = program.into_iter().chain(unreached.iter().map(String::as_str)).collect();
        if lock(&self.shared.counters).uncovered != names {
            // Kept for good, so that the counters can be copied. It changes only when a library is new.
            lock(&self.shared.counters).uncovered =
                names.into_iter().map(crate::intern_label).collect::<Vec<_>>().leak();
        }
        let counters = self.shared.counters();
        self.sinks.iter_mut().for_each(|sink| sink.status(&counters));
    }

    fn dispatch(&mut self, caught: Caught, charges: Charges, suspects: Option<Vec<Suspect>>) {
        let key = (caught.thread.id, caught.start);
        let (start_unix_ns, age) = time_of_day(caught.start);
        let start_unix_ns = self.stuck.remove(&key).unwrap_or(start_unix_ns);
        let mut poll = self.describe(&caught, start_unix_ns, age);
        if !poll.finished {
            self.stuck.insert(key, start_unix_ns);
        }
        let is_lock = |sample: &PollSample| {
            sample.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock)
                && (symbols::futex_kind(&sample.stack) == Some(WaitKind::Lock) || symbols::is_stripped(&sample.stack))
        };
        // A channel or a condition variable has no holder.
        if let Some(suspects) = suspects.filter(|_| poll.samples.iter().any(is_lock)) {
            let holder = |suspect: Suspect| Holder {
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
        poll.settle();
        let poll = LongPoll::new(poll, caught.start..caught.end, &mut self.places);
        self.sinks.iter_mut().for_each(|sink| sink.poll(&poll));
    }

    /// The worst first. Those beyond what a record holds are summed up in the last.
    fn victims(&mut self, charges: Charges) -> Vec<Victim> {
        let (rate, mut victims) = (Rate::get(), Vec::<Victim>::new());
        let mut charges: Vec<_> = charges.into_iter().collect();
        charges.sort_unstable_by_key(|(key, charge)| (std::cmp::Reverse(charge.total), *key));
        for (rank, ((site, label), charge)) in charges.into_iter().enumerate() {
            if rank + 1 < Poll::MAX_VICTIMS {
                victims.push(Victim {
                    stack: self.namer.site(site),
                    label: crate::labels::by_number(label).map(Into::into),
                    ..Victim::default()
                });
            }
            victims.resize(victims.len().max(Poll::MAX_VICTIMS.min(rank + 1)), Victim::default());
            let Some(last) = victims.last_mut() else { continue };
            (last.tasks, last.total_ns) = (last.tasks + charge.tasks, last.total_ns + rate.nanos(charge.total));
            last.max_ns = last.max_ns.max(rate.nanos(charge.longest));
        }
        victims
    }

    fn describe(&mut self, caught: &Caught, start_unix_ns: i64, age: Duration) -> Poll {
        let (rate, mut division) = (Rate::get(), caught.division.unwrap_or_default());
        let sample = |entry: &Entry| PollSample {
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
                && symbols::waits_in_allocator(&sample.stack)
                && u64::from(caught.facts.runtime.workers) > os::cores()
        };
        for sample in samples.extract_if(.., is_crowded) {
            let time = rate.ticks(Duration::from_nanos(sample.weight_ns));
            (division.blocked, division.starved) = (division.blocked - time, division.starved + time);
        }
        let measured = caught.division.map(|_| division);
        let (threshold, starved) = (self.shared.threshold(), rate.duration(division.starved));
        let is_throttled = |quota: &mut Quota| starved > threshold / 2 && quota.throttled_within(age) >= starved / 2;
        let shortage = match () {
            () if self.quota.as_mut().is_some_and(is_throttled) => Shortage::Throttled,
            () if division.paused > division.starved / 2 => Shortage::Paused,
            () => Shortage::Cores,
        };
        let text = |text: String| (!text.is_empty()).then(|| text.into());
        Poll {
            source: caught.source,
            run: self.shared.run,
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
