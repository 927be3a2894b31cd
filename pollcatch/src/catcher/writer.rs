//! Emits the records, flushes and rotates, and reads each finished chunk back for the stacks.
//!
//! One thread does it all, because the library drops what is emitted during a flush. Reading back also shows what it
//! dropped under contention, which is then emitted again.

use super::observer::Estimate;
use super::reporter::Reporter;
use super::{LongPoll, Shared};
use crate::slot::{self, DROPPED, Sighting, TASK_HOOKS};
use crate::{Error, ErrorKind, clock, lock};
use asprof::__private::{Driver, Finished};
use asprof::{EventKey, Profiler};
use pollcatch_report::payload::{CoverageV1, PollCounts, PollV2};
use pollcatch_report::{Analysis, Poll};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant, SystemTime};

const TICK: Duration = Duration::from_millis(100);
/// A flush adds about 10 KB, so they are spaced out: less so for a stuck poll, whose process may soon be killed.
const FLUSH_GAP: Duration = Duration::from_secs(1);
const STUCK_FLUSH_GAP: Duration = Duration::from_millis(200);
/// With no long polls, the coverage is flushed at doubling intervals, up to this.
const LONGEST_QUIET: Duration = Duration::from_secs(3600);
/// Bounds the memory that reading a chunk back takes, when other sampling runs beside us.
const MAX_CHUNK_LEN: u64 = 4 << 20;
const MAX_EMITS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Stuck,
    /// Still stuck, and written again only because the file is new.
    Repeated,
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Caught {
    pub(super) sighting: Sighting,
    pub(super) stage: Stage,
    pub(super) threshold_ns: u64,
    pub(super) excused: bool,
    pub(super) excused_ns: u64,
    pub(super) estimate: Estimate,
}

pub(super) enum Message {
    Poll(Caught),
    Sync(Sender<()>),
}

pub(super) struct Keys {
    poll: EventKey,
    coverage: EventKey,
}

impl Keys {
    pub(super) fn register(profiler: Profiler) -> Result<Keys, Error> {
        Ok(Keys { poll: profiler.register_event(PollV2::NAME)?, coverage: profiler.register_event(CoverageV1::NAME)? })
    }
}

/// A record that has been emitted, but not yet read back.
struct Pending {
    caught: Caught,
    sequence: u64,
    emits: u32,
    payload: Vec<u8>,
}

/// The totals at one moment. A coverage event is the difference between two.
#[derive(Clone, Copy)]
struct Totals {
    sequence: u64,
    dropped: u64,
    polls: PollCounts,
}

impl Totals {
    fn now(sequence: u64) -> Totals {
        Totals { sequence, dropped: DROPPED.load(Relaxed), polls: slot::poll_counts() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Close {
    Flush,
    Rotate,
    Stop,
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    driver: Option<Driver>,
    keys: Keys,
    reporter: Reporter,
    analysis: Analysis,
    run: u64,
    sequence: u64,
    pending: Vec<Pending>,
    /// What the coverage events in the files add up to.
    covered: Totals,
    started: Instant,
    last_flush: Instant,
    next_flush: Instant,
    failing: bool,
    first_failure: Option<Error>,
}

fn unix_ns_ago(age: Duration) -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age).as_nanos() as i64
}

impl Writer {
    pub(super) fn new(shared: Arc<Shared>, driver: Driver, keys: Keys, reporter: Reporter) -> Writer {
        let started = Instant::now();
        Writer {
            shared,
            driver: Some(driver),
            keys,
            reporter,
            analysis: Analysis::default(),
            run: RandomState::new().hash_one((std::process::id(), SystemTime::now())),
            sequence: 0,
            pending: Vec::new(),
            covered: Totals::now(0),
            started,
            last_flush: started,
            next_flush: started + FLUSH_GAP,
            failing: false,
            first_failure: None,
        }
    }

    /// Runs until the watchdog hangs up. Returns the first failure.
    pub(super) fn run(mut self, messages: &Receiver<Message>) -> Result<(), Error> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            match messages.recv_timeout(next_tick.min(self.next_flush).saturating_duration_since(Instant::now())) {
                Ok(Message::Poll(caught)) => self.add(caught),
                Ok(Message::Sync(done)) => {
                    self.close(Close::Flush);
                    self.flush_pending();
                    let _ = done.send(());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                self.check_file();
            }
            if Instant::now() >= self.next_flush {
                self.close(Close::Flush);
            }
        }
        self.flush_pending();
        self.close(Close::Stop);
        self.first_failure.take().map_or(Ok(()), Err)
    }

    fn check_file(&mut self) {
        let Some(driver) = &self.driver else { return };
        match driver.is_rotation_due() {
            Ok(true) => self.close(Close::Rotate),
            Ok(false) if !self.failing && driver.unflushed_len() >= MAX_CHUNK_LEN => self.close(Close::Flush),
            Err(error) if !self.failing => self.fail(error),
            _ => {}
        }
    }

    fn flush_pending(&mut self) {
        while !self.pending.is_empty() {
            self.close(Close::Flush);
        }
    }

    fn add(&mut self, caught: Caught) {
        self.sequence += 1;
        self.emit(Pending { caught, sequence: self.sequence - 1, emits: 0, payload: Vec::new() });
    }

    fn emit(&mut self, mut pending: Pending) {
        let Caught { sighting, stage, threshold_ns, excused, excused_ns, estimate } = pending.caught;
        let record = PollV2 {
            run: self.run,
            sequence: pending.sequence,
            process_id: std::process::id(),
            thread_id: sighting.thread.id,
            finished: stage == Stage::Ended,
            excused,
            activity: estimate.activity,
            threshold_ns,
            excused_ns,
            blocked_ns: estimate.blocked_ns,
            cpu_ns: estimate.cpu_ns,
            task_id: sighting.task.id,
            thread_name: &sighting.thread.name(),
            label: sighting.label,
            spawned_at: &sighting.task.spawned_at.map(ToString::to_string).unwrap_or_default(),
            interval: clock::interval(sighting.start, sighting.end),
        };
        (pending.payload, pending.emits) = (record.encode(), pending.emits + 1);
        // A failure shows as the record missing from the chunk.
        let _ = self.keys.poll.emit(&pending.payload);
        let gap = if stage == Stage::Stuck || pending.emits > 1 { STUCK_FLUSH_GAP } else { FLUSH_GAP };
        self.next_flush = self.next_flush.min(self.last_flush + gap);
        self.pending.push(pending);
    }

    fn emit_coverage(&self) -> Totals {
        let (before, now) = (self.covered, Totals::now(self.sequence));
        let coverage = CoverageV1 {
            run: self.run,
            threshold_ns: self.shared.threshold_ns.load(Relaxed),
            first_sequence: before.sequence,
            next_sequence: now.sequence,
            dropped: now.dropped - before.dropped,
            polls: now.polls.zip(before.polls, u64::wrapping_sub),
            task_hooks: TASK_HOOKS.load(Relaxed),
        };
        let _ = self.keys.coverage.emit(&coverage.encode());
        now
    }

    /// Finishes the chunk, and reports its polls.
    fn close(&mut self, how: Close) {
        let totals = self.emit_coverage();
        let finished = match how {
            Close::Flush => self.driver.as_mut().map(Driver::flush),
            Close::Rotate => self.driver.as_mut().map(Driver::rotate),
            Close::Stop => self.driver.take().map(Driver::stop),
        };
        self.last_flush = Instant::now();
        // A new file is unreadable until its first flush.
        let quiet =
            if how == Close::Rotate { FLUSH_GAP } else { self.started.elapsed().clamp(FLUSH_GAP, LONGEST_QUIET) };
        self.next_flush = self.last_flush + quiet;
        self.shared.rotations.fetch_add(u64::from(how == Close::Rotate), Relaxed);

        let reports = self.analysis.coverage().reports;
        match finished.transpose() {
            Ok(finished) => {
                self.failing = false;
                finished.flatten().into_iter().for_each(|finished| self.read_back(finished));
            }
            Err(error) => self.fail(error),
        }
        if self.analysis.coverage().reports > reports {
            self.covered = totals;
        }
        self.report_pending();
        let threshold = Duration::from_nanos(self.shared.threshold_ns.load(Relaxed));
        self.analysis.forget_samples_before(unix_ns_ago(threshold + Duration::from_secs(5)));
    }

    fn read_back(&mut self, finished: Finished) {
        let mut reader = asprof_jfr::Reader::new(finished);
        // What cannot be read is counted as lost, below.
        while let Ok(Some(chunk)) = reader.next_chunk() {
            let _ = self.analysis.add_chunk(&chunk);
        }
    }

    fn report_pending(&mut self) {
        let mut reports = Vec::new();
        for pending in std::mem::take(&mut self.pending) {
            let Some(record) = PollV2::decode(&pending.payload) else { continue };
            let read_back = self.analysis.claim(&record);
            if read_back.is_none() && !self.failing && self.driver.is_some() && pending.emits < MAX_EMITS {
                self.emit(pending);
                continue;
            }
            let mut counters = lock(&self.shared.counters);
            counters.lost += u64::from(read_back.is_none());
            let age = Duration::from_nanos(record.interval.nanos_to(clock::now()));
            let poll = read_back.unwrap_or_else(|| Poll::from_record(&record, unix_ns_ago(age)));
            if poll.finished && poll.excused {
                counters.excused += 1;
            } else if poll.finished {
                counters.long_polls += 1;
                counters.long_poll_time += Duration::from_nanos(poll.duration_ns);
                counters.without_stack += u64::from(poll.stack().is_none());
            }
            if !poll.excused && pending.caught.stage != Stage::Repeated {
                reports.push((pending.caught.sighting.scope, LongPoll::new(poll)));
            }
        }
        let skipped = self.reporter.report(reports);
        lock(&self.shared.counters).reports_skipped += skipped;
    }

    fn fail(&mut self, error: Error) {
        lock(&self.shared.counters).write_errors += 1;
        if !std::mem::replace(&mut self.failing, true) && error.kind() != ErrorKind::Closed {
            self.reporter.report_error(&error);
        }
        self.first_failure.get_or_insert(error);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.driver.take().map(Driver::stop);
        self.shared.stopped.store(true, Release);
    }
}
