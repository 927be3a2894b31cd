//! The sink that writes the recording. One thread emits, flushes and rotates, because the library drops what is emitted
//! during a flush.

use super::Sink;
use super::files::Files;
use super::journal::Journal;
use super::keys::EventKeys;
use super::live::Delivery;
use crate::clock::{self, Rate, Ticks};
use crate::export::live_waits::LiveWaits;
use crate::export::long_poll::LongPoll;
use crate::hot_path::SETTINGS;
use crate::hot_path::polls;
use crate::hot_path::slots::{self, MAX_DEPARTED};
use crate::snapshots::Urgency;
use crate::state::threads;
use crate::state::{Flag, HAS_OFFICIAL_HOOKS, Run, SharedCounters, SyncRequest};
use crate::warn::warn;
use crate::{labels, os};
use asprof::{Config, Error, ErrorKind, Profiler, Recorder};
use pollcatch_analysis::Verdict;
use pollcatch_analysis::causes::CauseKey;
use pollcatch_format::{
    AwaitsV2, CoverageV3, DumpV1, JournalV2, LoggedKind, NamesWriter, Poll, PollCounts, PollV4, ProcessV1, Seen,
    Snapshot, SnapshotDraft, Source,
};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A flush adds about 10 KB, so they are spaced out: less so for a stuck poll, whose process may soon be killed, and
/// more so for a cause that is known, once long polls have been coming for a minute.
const STUCK_FLUSH_GAP: Duration = Duration::from_millis(200);
const FLUSH_GAP: Duration = Duration::from_secs(1);
const REPEAT_FLUSH_GAP: Duration = Duration::from_secs(10);
const SNAPSHOT_FLUSH_GAP: Duration = Duration::from_secs(15);
const FIRST_MINUTE: Duration = Duration::from_secs(60);
/// With no long polls, the coverage is flushed at doubling intervals, up to this.
const LONGEST_QUIET: Duration = Duration::from_secs(3600);
/// How often the file is looked at while much is written to it, and otherwise.
const CHECK_GAPS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// Bounds the memory that reading a chunk takes.
const MAX_CHUNK_LEN: u64 = 1 << 20;
/// The most polls that wait for this thread, and the most that are kept to be written again after a failure.
const MAX_QUEUED: u64 = 1 << 16;
const MAX_KEPT: usize = 1024;

enum Message {
    Poll(LongPoll),
    Draft(Box<Poll>, Range<Ticks>),
    Snapshot(Snapshot, Urgency),
    SnapshotDraft(Snapshot),
    /// What is not covered has changed. It has the copies of Tokio that were not reached.
    Uncovered(Vec<String>),
    Sync(SyncRequest),
}

/// The dispatcher's end.
pub(crate) struct Recording {
    channel: Sender<Message>,
    queued: Arc<AtomicU64>,
    has_queued_draft: Arc<AtomicBool>,
    uncovered: &'static [&'static str],
}

impl Sink for Recording {
    fn poll(&mut self, poll: &LongPoll) {
        if self.queued.load(Relaxed) >= MAX_QUEUED {
            return polls::count_dropped(poll.period.end - poll.period.start);
        }
        self.queued.fetch_add(1, Relaxed);
        let _ = self.channel.send(Message::Poll(poll.clone()));
    }

    fn draft(&mut self, poll: &Poll, period: Range<Ticks>) {
        if self.queued.load(Relaxed) < MAX_QUEUED {
            self.queued.fetch_add(1, Relaxed);
            let _ = self.channel.send(Message::Draft(poll.clone().into(), period));
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot, urgency: Urgency, _: &LiveWaits) {
        if self.queued.fetch_add(1, Relaxed) >= MAX_QUEUED
            || self.channel.send(Message::Snapshot(snapshot.clone(), urgency)).is_err()
        {
            self.queued.fetch_sub(1, Relaxed);
        }
    }

    fn snapshot_draft(&mut self, snapshot: &Snapshot) {
        // Drafts must not pile up behind a stalled disk, and the next one has all that this one has.
        if !self.has_queued_draft.swap(true, Relaxed) {
            let _ = self.channel.send(Message::SnapshotDraft(snapshot.clone()));
        }
    }

    fn status(&mut self, counters: &crate::state::Counters, unreached: &[String]) {
        if std::mem::replace(&mut self.uncovered, counters.uncovered) != counters.uncovered {
            let _ = self.channel.send(Message::Uncovered(unreached.into()));
        }
    }

    fn sync(&mut self, done: &SyncRequest) {
        let _ = self.channel.send(Message::Sync(done.clone()));
    }
}

/// The totals at one moment. A coverage event is the difference between two.
#[derive(Clone, Copy)]
struct Totals {
    sequence: u64,
    dropped: (u64, Ticks),
    polls: PollCounts,
}

#[derive(Clone, Copy, PartialEq)]
enum Close {
    Flush,
    Rotate,
    Stop,
}

pub(crate) struct RecordingWriter {
    run: Arc<Run>,
    counters: SharedCounters,
    is_writing: Flag,
    /// As in a coverage. It is 0 after the first.
    lead_ns: u64,
    unreached: Vec<String>,
    profiler: Profiler,
    config: Config,
    recorder: Recorder,
    /// Of polls, names, coverage, the process, what was seen, awaits, and the journal.
    keys: EventKeys,
    journal: Journal,
    /// The last draft on each thread whose poll has not ended, with its start. Each flush empties the journal of them.
    drafts: HashMap<u64, (i64, Vec<u8>)>,
    /// The polls that there had been when the journal was last told.
    polls_logged: u64,
    process: ProcessV1,
    pub(crate) errors: Option<SyncSender<Delivery>>,
    pub(crate) files: Option<Files>,
    names: NamesWriter,
    /// Definitions that are emitted once more, since under contention the library drops an event without saying so.
    fresh_names: Vec<Vec<u8>>,
    seen: HashSet<Seen>,
    sequence: u64,
    /// What the coverage events in the files add up to.
    covered: Totals,
    /// The polls emitted since the last flush, as far as they are kept, and how many there were.
    unflushed: (Vec<LongPoll>, u64),
    /// Each file has the polls that are stuck, by thread and start.
    stuck: HashMap<(u64, Ticks), LongPoll>,
    /// Each file also starts with where the tasks were last seen.
    snapshot: Option<Snapshot>,
    snapshot_draft: Option<Snapshot>,
    has_queued_draft: Arc<AtomicBool>,
    /// Asks for a snapshot in the place of a draft that did not fit the journal.
    pub(crate) is_draft_too_large: Arc<AtomicBool>,
    /// The causes met since long polls began to come, and when that was.
    causes: (HashSet<CauseKey>, Instant),
    last_poll: Instant,
    started: Instant,
    last_flush: Instant,
    next_flush: Instant,
    /// Whether the file has had no flush yet.
    is_new_file: bool,
    is_failing: bool,
    first_failure: Option<Error>,
}

impl RecordingWriter {
    /// Starts the recording. Its file can be read once this returns.
    pub(crate) fn start(
        run: Arc<Run>,
        counters: SharedCounters,
        is_writing: Flag,
        profiler: Profiler,
        config: Config,
        process: ProcessV1,
    ) -> Result<RecordingWriter, Error> {
        let (keys, now) = (EventKeys::register(profiler)?, Instant::now());
        let mut writer = RecordingWriter {
            recorder: profiler.start_recorder(&config)?,
            lead_ns: if SETTINGS.is_catching() { Rate::get().nanos(clock::now() - run.started) } else { 0 },
            covered: Totals { sequence: 0, dropped: counters.dropped_before, polls: counters.polls_before },
            run,
            counters,
            is_writing,
            unreached: Vec::new(),
            profiler,
            config,
            keys,
            journal: Journal::default(),
            drafts: HashMap::new(),
            polls_logged: 0,
            process,
            errors: None,
            files: None,
            names: NamesWriter::default(),
            fresh_names: Vec::new(),
            seen: HashSet::new(),
            sequence: 0,
            unflushed: (Vec::new(), 0),
            stuck: HashMap::new(),
            snapshot: None,
            snapshot_draft: None,
            has_queued_draft: Arc::default(),
            is_draft_too_large: Arc::default(),
            causes: (HashSet::new(), now),
            last_poll: now,
            started: now,
            last_flush: now,
            next_flush: now + FLUSH_GAP,
            is_new_file: true,
            is_failing: false,
            first_failure: None,
        };
        writer.is_writing.set(true);
        writer.journal.restart();
        writer.begin_file();
        writer.covered = writer.emit_coverage(false);
        writer.lead_ns = 0;
        writer.recorder.flush()?;
        writer.after_flush();
        Ok(writer)
    }

    pub(crate) fn path(&self) -> std::path::PathBuf {
        self.recorder.path().map(Into::into).unwrap_or_default()
    }

    /// The thread ends once the sink is dropped, and returns the first failure.
    pub(crate) fn spawn(self) -> Result<(Recording, JoinHandle<Result<(), Error>>), Error> {
        let ((channel, messages), queued) = (mpsc::channel(), Arc::new(AtomicU64::new(0)));
        let has_queued_draft = Arc::clone(&self.has_queued_draft);
        let sink = Recording { channel, queued: Arc::clone(&queued), has_queued_draft, uncovered: &[] };
        Ok((sink, threads::spawn("pollcatch-write", move || self.run(&messages, &queued))?))
    }

    fn run(mut self, messages: &Receiver<Message>, queued: &AtomicU64) -> Result<(), Error> {
        let (mut next_check, mut last_len) = (Instant::now() + CHECK_GAPS[0], 0);
        self.hand_over_files();
        loop {
            match messages.recv_timeout(next_check.min(self.next_flush).saturating_duration_since(Instant::now())) {
                Ok(Message::Poll(poll)) => {
                    queued.fetch_sub(1, Relaxed);
                    self.add(poll);
                    next_check = next_check.min(Instant::now() + CHECK_GAPS[0]);
                }
                Ok(Message::Snapshot(snapshot, urgency)) => {
                    queued.fetch_sub(1, Relaxed);
                    self.add_snapshot(snapshot, urgency);
                }
                Ok(Message::SnapshotDraft(snapshot)) => {
                    self.has_queued_draft.store(false, Relaxed);
                    self.snapshot_draft = Some(snapshot);
                    self.write_snapshot_draft();
                }
                Ok(Message::Draft(poll, period)) => {
                    queued.fetch_sub(1, Relaxed);
                    self.add_draft(&poll, period);
                }
                Ok(Message::Uncovered(unreached)) => {
                    self.unreached = unreached;
                    self.flush_within(STUCK_FLUSH_GAP);
                }
                Ok(Message::Sync(done)) => _ = done.send(self.close(Close::Flush)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= next_check {
                self.log_coverage();
                let len = self.check_file();
                let is_quiet = std::mem::replace(&mut last_len, len) == len && self.started.elapsed() > FLUSH_GAP * 3;
                next_check = Instant::now() + CHECK_GAPS[usize::from(is_quiet && !self.is_failing)];
            }
            if Instant::now() >= self.next_flush {
                self.close(Close::Flush);
            }
        }
        // The program may have closed our descriptors since the last check.
        self.check_file();
        self.close(Close::Stop);
        self.counters.lock().lost += self.unflushed.1;
        self.first_failure.take().map_or(Ok(()), Err)
    }

    /// Rotates or restarts the recording if it needs that. Returns the bytes that have not been flushed.
    fn check_file(&mut self) -> u64 {
        let len = self.recorder.unflushed_len();
        match self.recorder.is_rotation_due() {
            Ok(true) => _ = self.close(Close::Rotate),
            Ok(false) if !self.is_failing && len >= MAX_CHUNK_LEN => _ = self.close(Close::Flush),
            Err(error) if error.kind() == ErrorKind::NotRunning => {
                if !self.is_failing {
                    self.fail(error);
                }
                // Something else has stopped it. If that has started a recording of its own, this fails until that ends.
                if let Ok(recorder) = self.profiler.start_recorder(&self.config) {
                    self.recorder = recorder;
                    self.begin_file();
                    self.close(Close::Flush);
                }
            }
            _ => {}
        }
        len
    }

    fn flush_within(&mut self, gap: Duration) {
        self.next_flush = self.next_flush.min(self.last_flush + gap);
    }

    fn add(&mut self, poll: LongPoll) {
        if self.last_poll.elapsed() > FIRST_MINUTE || self.sequence == 0 {
            self.causes = (HashSet::new(), Instant::now());
        }
        let is_busy = poll.poll.source == Source::Busy;
        let is_new =
            poll.verdict == Verdict::AtFault && self.causes.0.len() < 4096 && self.causes.0.insert(poll.key.clone());
        self.last_poll = if is_busy { self.last_poll } else { Instant::now() };
        self.flush_within(if !poll.is_finished() {
            STUCK_FLUSH_GAP
        } else if is_new || self.causes.1.elapsed() < FIRST_MINUTE {
            FLUSH_GAP
        } else {
            REPEAT_FLUSH_GAP
        });
        let key = (poll.thread_id(), poll.period.start);
        if poll.is_finished() {
            self.stuck.remove(&key);
        } else {
            self.stuck.insert(key, poll.clone());
        }
        self.drafts.remove(&poll.thread_id());
        self.emit(&poll);
        self.unflushed.1 += 1;
        if self.unflushed.0.len() < MAX_KEPT {
            self.unflushed.0.push(poll);
        }
    }

    /// A failure to emit shows in the decoder, as a gap in the sequence.
    fn emit(&mut self, poll: &LongPoll) {
        let interval = clock::interval(poll.period.start, poll.period.end);
        let record = PollV4::encode(&poll.poll, self.sequence, &interval, &mut self.names);
        self.sequence += 1;
        let _ = self.keys.poll.emit(&record);
        self.emit_names();
        if !self.journal.log(LoggedKind::Poll, poll.poll.start_unix_ns, &record) {
            self.flush_within(FLUSH_GAP);
        }
    }

    fn add_draft(&mut self, poll: &Poll, period: Range<Ticks>) {
        let record = PollV4::encode(poll, self.sequence, &clock::interval(period.start, period.end), &mut self.names);
        let has_new_names = self.emit_names();
        if !self.journal.log(LoggedKind::Draft, poll.start_unix_ns, &record) && self.journal.is_open() {
            // A first stack can have more names than the journal holds.
            self.flush_within(if has_new_names { Duration::ZERO } else { FLUSH_GAP });
        }
        self.drafts.insert(poll.thread_id, (poll.start_unix_ns, record));
    }

    fn log_coverage(&mut self) {
        let polls = slots::poll_counts().total();
        if std::mem::replace(&mut self.polls_logged, polls) != polls {
            let coverage = self.coverage(&slots::pollers(false), false).0.encode();
            self.journal.log(LoggedKind::Coverage, os::unix_ns(), &coverage);
        }
    }

    fn after_flush(&mut self) {
        self.journal.restart();
        if !self.journal.is_open() && std::mem::take(&mut self.is_new_file) {
            self.journal.open(&self.path(), self.run.id);
        }
        for (start, record) in self.drafts.values() {
            let _ = self.journal.log(LoggedKind::Draft, *start, record);
        }
        self.write_snapshot_draft();
    }

    fn write_snapshot_draft(&mut self) {
        let Some(snapshot) = &self.snapshot_draft else { return };
        let draft = SnapshotDraft { unix_ns: snapshot.unix_ns, payloads: AwaitsV2::encode(snapshot, &mut self.names) };
        self.emit_names();
        if !self.journal.is_open() {
            return;
        }
        if self.journal.is_full() {
            // The log may lack the draft's names, or the snapshot before it. The flush writes both, and then the draft.
            self.flush_within(FLUSH_GAP);
        } else if !self.journal.set_draft(&draft) {
            self.is_draft_too_large.store(true, Relaxed);
        }
    }

    fn add_snapshot(&mut self, mut snapshot: Snapshot, urgency: Urgency) {
        self.flush_within(match urgency {
            Urgency::Stuck => STUCK_FLUSH_GAP,
            Urgency::New => FLUSH_GAP,
            Urgency::Routine => (self.last_flush - self.started).clamp(FLUSH_GAP, SNAPSHOT_FLUSH_GAP),
        });
        self.emit_snapshot(&snapshot);
        snapshot.forget_the_past();
        (self.snapshot, self.snapshot_draft) = (Some(snapshot), None);
    }

    fn emit_snapshot(&mut self, snapshot: &Snapshot) {
        let payloads = AwaitsV2::encode(snapshot, &mut self.names);
        self.emit_names();
        for payload in payloads {
            let _ = self.keys.awaits.emit(&payload);
            if !self.journal.log(LoggedKind::AwaitsV2, snapshot.unix_ns, &payload) && self.journal.is_open() {
                self.flush_within(FLUSH_GAP);
            }
        }
    }

    /// Returns whether there were any.
    fn emit_names(&mut self) -> bool {
        let known = self.fresh_names.len();
        for names in self.names.take(self.run.id) {
            let _ = self.keys.names.emit(&names);
            self.journal.log(LoggedKind::Names, os::unix_ns(), &names);
            self.fresh_names.push(names);
        }
        self.fresh_names.len() > known
    }

    /// Gives a new file all that it needs to stand alone, and the polls that a failed one lost.
    fn begin_file(&mut self) {
        self.journal.close(false);
        self.is_new_file = true;
        self.drafts.clear();
        if crate::patch::is_preloaded() {
            for _ in 0..DumpV1::PAGES {
                let _ = self.keys.dump.emit(&DumpV1::encode(None));
            }
        }
        for page in 0..JournalV2::PAGES {
            let _ = self.keys.journal.emit(&JournalV2::blank(self.run.id, page));
        }
        self.names.forget();
        self.fresh_names.clear();
        self.seen.clear();
        let _ = self.keys.process.emit(&self.process.encode());
        let (kept, all) = std::mem::take(&mut self.unflushed);
        let lost = all - kept.len() as u64;
        self.counters.lock().lost += lost;
        self.sequence = self.covered.sequence + lost;
        let stuck: Vec<LongPoll> = self.stuck.values().cloned().collect();
        for poll in kept.iter().chain(&stuck) {
            self.emit(poll);
        }
        for snapshot in self.snapshot.clone().iter() {
            self.emit_snapshot(snapshot);
        }
        self.write_snapshot_draft();
        self.unflushed = (kept, all - lost);
    }

    fn emit_coverage(&mut self, is_last: bool) -> Totals {
        for names in std::mem::take(&mut self.fresh_names).iter() {
            let _ = self.keys.names.emit(names);
        }
        let ((labels, has_more), pollers) = (labels::all(), slots::pollers(true));
        let more =
            (has_more || pollers.len() >= MAX_DEPARTED || self.seen.len() >= 4 * MAX_DEPARTED).then_some(Seen::More);
        let threads = pollers.iter().map(|poller| Seen::Thread(poller.thread.id.into(), poller.thread.name()));
        let threads = threads.take(if self.seen.len() < 4 * MAX_DEPARTED { usize::MAX } else { 0 });
        let all =
            labels.filter(|label| !label.is_empty()).map(|label| Seen::Label(label.into())).chain(threads).chain(more);
        let new: Vec<Seen> = all.filter(|seen| self.seen.insert(seen.clone())).collect();
        for seen in Seen::encode(&new).iter() {
            let _ = self.keys.seen.emit(seen);
        }
        let (coverage, totals) = self.coverage(&pollers, is_last);
        let _ = self.keys.coverage.emit(&coverage.encode());
        totals
    }

    /// What has been seen since the last flush, and the totals that it leads to.
    fn coverage(&self, threads: &[slots::Poller], is_last: bool) -> (CoverageV3, Totals) {
        let untimed = threads.iter().filter(|poller| poller.has_untimed_root).map(|poller| poller.thread.name());
        let untimed: BTreeSet<String> = untimed.chain(crate::patch::is_preloaded().then(|| "main".into())).collect();
        let runtimes = threads.iter().map(|poller| poller.runtime).filter(|runtime| runtime.number != 0);
        let workers_watched =
            runtimes.map(|runtime| runtime.workers.into()).fold(self.counters.get().workers_watched, u64::max);
        let (before, now) =
            (self.covered, Totals { sequence: self.sequence, dropped: polls::dropped(), polls: slots::poll_counts() });
        let coverage = CoverageV3 {
            run: self.run.id,
            threshold_ns: self.run.threshold_ns.load(Relaxed),
            first_sequence: before.sequence,
            next_sequence: now.sequence,
            dropped: now.dropped.0 - before.dropped.0,
            dropped_ns: Rate::get().nanos(now.dropped.1 - before.dropped.1),
            polls: now.polls.zip(before.polls, u64::wrapping_sub),
            task_hooks: self.run.no_vtables.is_none() || HAS_OFFICIAL_HOOKS.load(Relaxed),
            workers_watched,
            gaps: self.run.open_gaps(),
            uncovered: Vec::new(),
            no_vtables: self.run.no_vtables.unwrap_or_default().into(),
            no_awaits: self.run.no_awaits.clone().unwrap_or_default(),
            unreached: self.unreached.clone(),
            untimed_roots: untimed.into_iter().collect(),
            flush: self.journal.flush,
            is_last,
            lead_ns: self.lead_ns,
        };
        (coverage, now)
    }

    /// Finishes the chunk, and returns whether it is whole.
    fn close(&mut self, how: Close) -> bool {
        let totals = self.emit_coverage(how != Close::Flush);
        let closed = match how {
            Close::Flush => self.recorder.flush(),
            Close::Rotate => self.recorder.rotate(),
            Close::Stop => self.recorder.stop(),
        };
        let is_whole = closed.is_ok() && !(self.is_failing && how == Close::Rotate);
        match closed {
            Ok(()) => self.is_failing = false,
            Err(error) => self.fail(error),
        }
        if is_whole {
            (self.covered, self.unflushed) = (totals, (Vec::new(), 0));
        }
        if how != Close::Flush {
            // After a failure the next file gets the unflushed polls too, but that file may never be written.
            self.journal.close(is_whole);
            self.journal.restart();
        } else if is_whole {
            self.after_flush();
        }
        self.last_flush = Instant::now();
        self.next_flush = self.last_flush + self.started.elapsed().clamp(FLUSH_GAP, LONGEST_QUIET);
        if how == Close::Rotate {
            self.begin_file();
            // A new file is unreadable, and has no journal, until its first flush.
            self.flush_within(if self.is_failing { FLUSH_GAP } else { Duration::ZERO });
        }
        self.hand_over_files();
        is_whole
    }

    fn hand_over_files(&mut self) {
        let finished = self.recorder.take_finished();
        if let Some(files) = &self.files {
            for file in finished {
                files.offer(file);
            }
        }
    }

    fn fail(&mut self, error: Error) {
        self.counters.lock().write_errors += 1;
        if !std::mem::replace(&mut self.is_failing, true) && error.kind() != ErrorKind::Closed {
            warn(format_args!("long polls are not reaching the file: {error}"));
            if let Some(errors) = &self.errors {
                let _ = errors.try_send(Delivery::Error(error.clone()));
            }
        }
        self.first_failure.get_or_insert(error);
    }
}

impl Drop for RecordingWriter {
    fn drop(&mut self) {
        let _ = self.recorder.stop();
        self.is_writing.set(false);
    }
}
