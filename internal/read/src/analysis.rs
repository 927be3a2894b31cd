//! Joins polls with samples, a chunk at a time.
//!
//! Each chunk is walked twice, for its polls and then for its samples, so that only the selected polls and their
//! samples are ever held.

use super::batches::{Batch, SampleBatch};
use super::clock::{self, RateFit};
use super::journal::{self, ReadJournal};
use super::side_file::SideFile;
use super::timeline::{MAX_WAITING, MAX_WAITING_PER_THREAD, StackSet, ThreadTimeline, TimelineEntry, keep_newest};
use super::walks::Walks;
use asprof_jfr::{Chunk, Error, Sample, StackId, UserEvent};
use foldhash::HashMap;
use pollcatch_analysis::{Coverage, PollExt};
use pollcatch_format::{
    AwaitsV2, CoverageV3, DumpV1, EndedPoll, FuturePollV1, FutureV1, Interval, JournalV2, LoggedKind, Names, Poll,
    PollSample, PollV1, PollV2, PollV4, ProcessV1, Proven, Seen, Snapshot, SnapshotDraft, Source,
};
use pollcatch_stacks::Stack;

/// With more polls than this at hand, [`Analysis::take_settled`] gives up those that have ended.
const MAX_HELD: usize = 8192;

/// What an [`Analysis`] keeps.
#[derive(Debug, Default)]
pub struct Options {
    /// Polls shorter than this are counted, and dropped.
    pub min_ns: u64,
    /// Keep the samples that fall in no poll, as polls of no length.
    pub keep_loose_samples: bool,
    /// More polls, to join with the same samples.
    pub side_file: SideFile,
}

/// The result of an [`Analysis`].
#[derive(Debug)]
pub struct Findings {
    /// In order of start.
    pub polls: Vec<Poll>,
    /// The stretches in which workers had no rest.
    pub busy: Vec<Poll>,
    /// Samples in no poll, each as a poll of no length, in order of time.
    pub loose_samples: Vec<Poll>,
    /// Those that had not been taken.
    pub snapshots: Vec<Snapshot>,
    /// What was read.
    pub coverage: Coverage,
}

/// Tells apart processes, whose thread ids and times may coincide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Origin {
    Run(u64),
    /// A recording without a `Catcher`, by its start.
    Recording(i64),
}

/// The join, so far.
#[derive(Debug, Default)]
pub struct Analysis {
    options: Options,
    coverage: Coverage,
    origin: Option<Origin>,
    /// Where the recording's last coverage event left off.
    next_sequence: Option<u64>,
    timelines: HashMap<(Origin, u64), ThreadTimeline>,
    /// At least the number of samples waiting in `timelines`.
    waiting: usize,
    stacks: StackSet,
    names: Names,
    busy: Vec<TimelineEntry>,
    /// The events of snapshots that have not been taken: each name, and its payload.
    awaits: Vec<(&'static str, Vec<u8>)>,
    /// By run, the time of the latest snapshot that has been taken.
    latest_snapshots: HashMap<u64, i64>,
    /// The findings of dumps in this chunk, whose run is not known until the walk ends.
    proven: Vec<Proven>,
    /// By run.
    journals: HashMap<u64, ReadJournal>,
    chunk_start_ns: i64,
    rate: RateFit,
    /// Sampled polls that wait for `rate`, each with its thread and end.
    untimed: Vec<(u64, i64, PollV1)>,
    loose_samples: Vec<(Origin, Poll)>,
}

impl Analysis {
    /// An analysis of nothing yet.
    pub fn new(options: Options) -> Analysis {
        Analysis { options, ..Analysis::default() }
    }

    /// What has been read so far.
    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    /// Adds all that can be read of the chunk, and returns the first error in it.
    pub fn add_chunk(&mut self, chunk: &Chunk<'_>) -> Result<(), Error> {
        if !chunk.continues_previous() {
            self.coverage.untimed_polls += std::mem::take(&mut self.untimed).len() as u64;
            (self.origin, self.next_sequence, self.rate) = (None, None, RateFit::default());
        }
        let mut failure = None;
        self.chunk_start_ns = chunk.start_unix_ns();
        let mut walks = Walks::default();
        let (samples, polls) =
            SampleBatch::beside(chunk, chunk.samples(), || self.read_polls(chunk, &mut walks, &mut failure));
        let origin = *self.origin.get_or_insert(Origin::Recording(chunk.start_unix_ns()));
        for mut poll in polls {
            poll.thread_name = chunk.thread_name(poll.thread_id).cloned();
            poll.clock_seconds = clock::clock_seconds(chunk, poll.start_unix_ns);
            walks.of(poll.thread_id);
            self.timelines.entry((origin, poll.thread_id)).or_default().add(poll);
        }
        for &(thread, ref walk) in &walks.all {
            if let Some(timeline) = self.timelines.get_mut(&(origin, thread)) {
                timeline.settle(walk.settled_ns);
            }
        }
        if let Err(error) = self.read_samples(chunk, samples, origin, walks, &mut failure) {
            failure = Some(error);
        }
        self.bound_memory();

        // An unfinished chunk claims no time, but lasts as long as its events do.
        let start = chunk.start_unix_ns();
        let last_event =
            || chunk.user_events().flatten().map(|event| chunk.unix_ns(event.ticks)).max().unwrap_or(start);
        let nanos = if chunk.is_finished() {
            chunk.duration().as_nanos() as u64
        } else {
            last_event().max(start).abs_diff(start)
        };
        let coverage = &mut self.coverage;
        coverage.current_run = if let Origin::Run(run) = origin { run } else { 0 };
        for proven in self.proven.drain(..) {
            coverage.add_proven(Proven { run: coverage.current_run, ..proven });
        }
        coverage.extend_period(start, start.saturating_add_unsigned(nanos));
        coverage.recorded_ns = coverage.recorded_ns.saturating_add(nanos);
        if let Some(journal) = self.journals.get_mut(&coverage.current_run) {
            journal.counted_until = journal.counted_until.max(start.saturating_add_unsigned(nanos));
        }
        if matches!(origin, Origin::Recording(_)) {
            coverage.uncaught_ns = coverage.uncaught_ns.saturating_add(nanos);
        }
        failure.map_or(Ok(()), Err)
    }

    /// Files a `Catcher`'s records, and returns the other polls, whose origin is not known until the walk ends.
    fn read_polls(&mut self, chunk: &Chunk<'_>, walks: &mut Walks, failure: &mut Option<Error>) -> Vec<Poll> {
        let nanos_per_tick = self.counter_rate(chunk);
        let min_ns = if self.options.keep_loose_samples { 0 } else { self.options.min_ns };
        let sampled = |thread_id: u64, end_unix_ns: i64, poll: PollV1, rate: f64| {
            let duration_ns = ((poll.after - poll.before) as f64 * rate) as u64;
            let start_unix_ns = end_unix_ns.saturating_sub_unsigned(duration_ns);
            (duration_ns >= min_ns).then(|| Poll {
                thread_id,
                start_unix_ns,
                duration_ns,
                finished: true,
                ..Poll::default()
            })
        };
        // A little low, and only there to spare most polls the arithmetic.
        let min_ticks = nanos_per_tick.map_or(0, |rate| (min_ns as f64 / rate * 0.99) as u64);
        let mut polls = Vec::new();
        if let Some(rate) = nanos_per_tick {
            polls.extend(self.untimed.drain(..).filter_map(|(thread, end, poll)| sampled(thread, end, poll, rate)));
        }
        let mut settle = |thread: u64, unix_ns: i64| {
            let walk = walks.of(thread);
            walk.settled_ns = walk.settled_ns.max(unix_ns);
        };

        for event in chunk.user_events() {
            let Ok(event) = event.map_err(|error| _ = failure.get_or_insert(error)) else { continue };
            let decoded = match event.name {
                PollV1::NAME => PollV1::decode(event.data).map(|poll| {
                    self.coverage.sampled_polls += 1;
                    // If the file's clock is the counter, the payload has the end without the delay of the emit.
                    let lag = (event.ticks as u64).checked_sub(poll.after);
                    let exact =
                        lag.is_some_and(|lag| lag < chunk.ticks_per_second()) && !clock::may_be_monotonic(chunk);
                    let end = chunk.unix_ns(if exact { poll.after as i64 } else { event.ticks });
                    match nanos_per_tick {
                        Some(rate) => {
                            settle(event.thread_id, end);
                            if poll.after - poll.before >= min_ticks {
                                polls.extend(sampled(event.thread_id, end, poll, rate));
                            }
                        }
                        None if self.untimed.len() < 1024 => self.untimed.push((event.thread_id, end, poll)),
                        None => self.coverage.untimed_polls += 1,
                    }
                }),
                _ => self.read_event(chunk, &event, |thread| settle(thread, i64::MIN)),
            };
            self.coverage.malformed += u64::from(decoded.is_none());
        }

        for (thread_id, start_unix_ns, duration_ns) in self.options.side_file.take_overlapping(chunk) {
            self.coverage.side_polls += 1;
            let poll = Poll {
                source: Source::SideFile,
                thread_id,
                start_unix_ns,
                duration_ns,
                finished: true,
                ..Poll::default()
            };
            polls.extend((duration_ns >= min_ns).then_some(poll));
        }
        polls
    }

    /// Files any event but a sampled poll. `None` if it is ours and malformed.
    ///
    /// Records can be repeated out of order, and files given in any order, so they settle nothing.
    fn read_event(&mut self, chunk: &Chunk<'_>, event: &UserEvent<'_>, mut touch: impl FnMut(u64)) -> Option<()> {
        let start = |interval: &Interval| clock::start_unix_ns(chunk, event.ticks, interval);
        let (payload_start, mut entry) = match event.name {
            PollV4::NAME | PollV4::NAME_V3 => {
                let record = PollV4::decode(event.name, event.data)?;
                (
                    record.interval.start,
                    TimelineEntry { poll: record.outline(start(&record.interval)), record: Some(record.into()) },
                )
            }
            PollV2::NAME => {
                let record = PollV2::decode(event.data)?;
                (record.interval.start, TimelineEntry { poll: record.to_poll(start(&record.interval)), record: None })
            }
            CoverageV3::NAME | CoverageV3::NAME_V2 | CoverageV3::NAME_V1 => {
                let mut report = CoverageV3::decode(event.name, event.data)?;
                // async-profiler may have dropped a coverage event too, whose records must still be counted.
                let left_off = self.next_sequence.replace(report.next_sequence);
                report.first_sequence = report.first_sequence.min(left_off.unwrap_or(u64::MAX));
                self.origin = Some(Origin::Run(report.run));
                let journal = self.journals.entry(report.run).or_default();
                journal.clock = (chunk.start_unix_ns(), clock::clock_seconds(chunk, chunk.start_unix_ns()));
                if report.flush >= journal.flushed {
                    (journal.flushed, journal.is_closed) = (report.flush, report.is_last || report.flush == 0);
                }
                let start = chunk.start_unix_ns();
                self.coverage.extend_period(start.saturating_sub_unsigned(report.lead_ns), start);
                self.coverage.recorded_ns = self.coverage.recorded_ns.saturating_add(report.lead_ns);
                self.coverage.add_report(report);
                return Some(());
            }
            AwaitsV2::NAME | AwaitsV2::NAME_V1 => {
                let name = if event.name == AwaitsV2::NAME { AwaitsV2::NAME } else { AwaitsV2::NAME_V1 };
                // Its stacks may be defined later in the chunk.
                self.awaits.push((name, event.data.into()));
                return Some(());
            }
            JournalV2::NAME | JournalV2::NAME_V1 => {
                let (run, page, bytes) = JournalV2::decode(event.data)?;
                self.journals.entry(run).or_default().add_page(page, bytes);
                return Some(());
            }
            DumpV1::NAME => {
                self.proven.extend(DumpV1::decode(event.data)?);
                return Some(());
            }
            Names::NAME => return self.names.add(event.data),
            ProcessV1::NAME => {
                return ProcessV1::decode(event.data)
                    .map(|process| _ = self.coverage.processes.insert(process.run, process));
            }
            Seen::NAME => return Seen::decode(event.data).map(|seen| self.coverage.add_seen(seen)),
            FutureV1::NAME | FuturePollV1::NAME => return Some(()),
            name => {
                self.coverage.newer += u64::from(name.starts_with("pollcatch.") || name.starts_with("tokio.Pollcatch"));
                return Some(());
            }
        };
        let poll = &mut entry.poll;
        poll.clock_seconds = clock::clock_seconds(chunk, poll.start_unix_ns);
        self.coverage.add_record(poll);
        if let Some(journal) = self.journals.get_mut(&poll.run).filter(|_| poll.finished) {
            journal.strike(poll.thread_id, payload_start);
        }
        let origin = *self.origin.insert(Origin::Run(poll.run));
        if poll.source == Source::Busy {
            self.busy.push(entry);
        } else {
            touch(poll.thread_id);
            self.timelines.entry((origin, poll.thread_id)).or_default().add_record(payload_start, entry);
        }
        Some(())
    }

    /// Nanoseconds for each tick of a sampled poll's payload.
    fn counter_rate(&mut self, chunk: &Chunk<'_>) -> Option<f64> {
        if !clock::may_be_monotonic(chunk) {
            return Some(1e9 / chunk.ticks_per_second() as f64);
        }
        let mut same_clock = false;
        for event in chunk.user_events().flatten().filter(|event| event.name == PollV1::NAME) {
            if let Some(poll) = PollV1::decode(event.data) {
                same_clock |= (event.ticks as u64).wrapping_sub(poll.after) < 100_000;
                self.rate.add(poll.after, event.ticks);
            }
        }
        self.rate.nanos_per_tick().or(same_clock.then_some(1.0))
    }

    fn read_samples<I: Iterator<Item = Result<Sample, Error>> + Clone + Send>(
        &mut self,
        chunk: &Chunk<'_>,
        mut samples: SampleBatch<I>,
        origin: Origin,
        mut walks: Walks,
        failure: &mut Option<Error>,
    ) -> Result<(), Error> {
        let (mut decoder, mut shared) = (chunk.stacks(), HashMap::<StackId, Stack>::default());
        let mut resolve = |unix_ns: i64, sample: &Sample| -> Result<PollSample, Error> {
            let stack = match shared.get(&sample.stack) {
                Some(stack) => stack.clone(),
                None => shared.entry(sample.stack).or_insert(self.stacks.share(&decoder.get(sample.stack)?)).clone(),
            };
            Ok(PollSample { unix_ns, count: sample.count, state: sample.state, stack, ..PollSample::default() })
        };

        let mut waiting = 0;
        loop {
            let passes_over = |batch: &Batch<I>| {
                let timeline = self.timelines.get(&(origin, batch.thread_id));
                let is_unwanted = !self.options.keep_loose_samples
                    && *batch.unix_ns.end() <= walks.of(batch.thread_id).settled_ns
                    && timeline.is_none_or(|timeline| timeline.is_idle_in(&batch.unix_ns));
                self.coverage.samples += if is_unwanted { batch.count } else { 0 };
                is_unwanted
            };
            let Some(sample) = samples.next(passes_over) else { break };
            let Ok(sample) = sample.map_err(|error| _ = failure.get_or_insert(error)) else { continue };
            self.coverage.samples += u64::from(sample.count);
            let (unix_ns, thread_id) = (chunk.unix_ns(sample.ticks), sample.thread_id);
            let walk = walks.of(thread_id);
            if !walk.gap.contains(&unix_ns) {
                let mut timeline = self.timelines.get_mut(&(origin, thread_id));
                if let Some(poll) = timeline.as_mut().and_then(|timeline| timeline.poll_at(unix_ns)) {
                    poll.samples.push(resolve(unix_ns, &sample)?);
                    continue;
                }
                walk.gap = timeline.map_or(i64::MIN..i64::MAX, |timeline| timeline.gap_at(unix_ns));
            }
            if self.options.keep_loose_samples {
                let (thread_name, samples) = (chunk.thread_name(thread_id).cloned(), vec![resolve(unix_ns, &sample)?]);
                let clock_seconds = clock::clock_seconds(chunk, unix_ns);
                let loose =
                    Poll { thread_id, thread_name, start_unix_ns: unix_ns, clock_seconds, samples, ..Poll::default() };
                self.loose_samples.push((origin, loose));
            }
            if unix_ns > walk.settled_ns {
                walk.waiting.push((unix_ns, sample));
                waiting += 1;
                if waiting >= 4 * MAX_WAITING.max(walks.all.len()) {
                    waiting = walks.thin();
                }
            }
        }
        walks.thin();
        for (thread_id, walk) in walks.all.into_iter().filter(|(_, walk)| !walk.waiting.is_empty()) {
            self.waiting += walk.waiting.len();
            let timeline = self.timelines.entry((origin, thread_id)).or_default();
            for (unix_ns, sample) in &walk.waiting {
                timeline.waiting.push(resolve(*unix_ns, sample)?);
            }
            if timeline.waiting.len() > 2 * MAX_WAITING_PER_THREAD {
                keep_newest(&mut timeline.waiting, MAX_WAITING_PER_THREAD, |sample| sample.unix_ns);
            }
        }
        Ok(())
    }

    fn bound_memory(&mut self) {
        if self.waiting > 2 * MAX_WAITING {
            let mut times: Vec<i64> =
                self.timelines.values().flat_map(|timeline| &timeline.waiting).map(|sample| sample.unix_ns).collect();
            keep_newest(&mut times, MAX_WAITING, |&time| time);
            self.waiting = times.len();
            if let Some(&oldest) = times.iter().min().filter(|_| times.len() == MAX_WAITING) {
                self.forget_samples_before(oldest.saturating_add(1));
            }
        }
        self.stacks.sweep();
    }

    /// Drops older samples that no poll has claimed, except on a thread that is stuck.
    fn forget_samples_before(&mut self, unix_ns: i64) {
        self.timelines.retain(|_, timeline| {
            if timeline.polls.last_key_value().is_none_or(|(_, entry)| entry.poll.finished) {
                timeline.waiting.retain(|sample| sample.unix_ns >= unix_ns);
                timeline.waiting.shrink_to_fit();
            }
            !timeline.is_empty()
        });
    }

    fn conclude(&mut self, entry: TimelineEntry) -> Option<Poll> {
        (entry.poll.duration_ns >= self.options.min_ns || entry.poll.source == Source::Busy).then(|| self.filled(entry))
    }

    fn filled(&mut self, TimelineEntry { mut poll, record }: TimelineEntry) -> Poll {
        match record {
            Some(record) => record.fill(&mut poll, &mut self.names),
            None if poll.samples.iter().all(|sample| sample.weight_ns == 0) => poll.weigh_by_time(),
            None => {}
        }
        poll
    }

    /// Hands over polls to which nothing more can be added, if many are at hand. They come in no order.
    ///
    /// async-profiler can write a sample in the chunk after its poll, so the last chunk's polls stay if they need those.
    pub fn take_settled(&mut self, mut visit: impl FnMut(Poll)) {
        let held: usize = self.timelines.values().map(|timeline| timeline.polls.len()).sum();
        if held <= MAX_HELD || self.options.keep_loose_samples {
            return;
        }
        let (mut timelines, chunk_start) = (std::mem::take(&mut self.timelines), self.chunk_start_ns);
        let is_settled = |entry: &TimelineEntry| {
            entry.poll.finished && (entry.record.is_some() || entry.poll.end_unix_ns() < chunk_start)
        };
        for timeline in timelines.values_mut() {
            for mut poll in timeline.take(is_settled).filter_map(|entry| self.conclude(entry)) {
                poll.settle();
                visit(poll);
            }
        }
        timelines.retain(|_, timeline| !timeline.is_empty());
        self.timelines = timelines;
        self.names.sweep();
    }

    /// Hands over the snapshots of the chunks read so far.
    pub fn take_snapshots(&mut self) -> Vec<Snapshot> {
        let mut snapshots = Vec::new();
        for (name, payload) in std::mem::take(&mut self.awaits) {
            self.coverage.malformed +=
                u64::from(AwaitsV2::decode(name, &payload, &mut self.names, &mut snapshots).is_none());
        }
        for snapshot in &snapshots {
            let latest = self.latest_snapshots.entry(snapshot.run).or_insert(snapshot.unix_ns);
            *latest = snapshot.unix_ns.max(*latest);
        }
        snapshots
    }

    /// The last snapshots, with each run's draft if no snapshot has replaced it.
    fn take_last_snapshots(&mut self, drafts: Vec<(u64, SnapshotDraft)>) -> Vec<Snapshot> {
        let mut snapshots = self.take_snapshots();
        for (run, draft) in drafts {
            if self.latest_snapshots.get(&run).is_none_or(|&latest| latest < draft.unix_ns) {
                self.awaits.extend(draft.payloads.into_iter().map(|payload| (AwaitsV2::NAME, payload)));
            }
        }
        snapshots.extend(self.take_snapshots());
        snapshots
    }

    /// Adds what a journal holds that no chunk did. Returns whether that is all that its run can have left unflushed.
    fn add_journal(&mut self, run: u64, mut journal: ReadJournal) -> bool {
        let (mut report, unflushed) = (None, journal.unflushed());
        let ends =
            unflushed.iter().map(|logged| logged.unix_ns).chain(journal.ended.iter().map(|poll| poll.end_unix_ns));
        let ends = ends.chain(journal.draft().map(|draft| draft.unix_ns));
        if let Some(end) = ends.max().filter(|&end| end > journal.counted_until && journal.counted_until != 0) {
            self.coverage.extend_period(end, end);
            self.coverage.recorded_ns = self.coverage.recorded_ns.saturating_add(end.abs_diff(journal.counted_until));
        }
        for logged in unflushed {
            match logged.kind {
                LoggedKind::Names => _ = self.names.add(&logged.payload),
                LoggedKind::AwaitsV1 => self.awaits.push((AwaitsV2::NAME_V1, logged.payload)),
                LoggedKind::AwaitsV2 => self.awaits.push((AwaitsV2::NAME, logged.payload)),
                LoggedKind::Coverage => report = CoverageV3::decode(CoverageV3::NAME, &logged.payload),
                LoggedKind::Poll | LoggedKind::Draft => {
                    let Some(record) = PollV4::decode(PollV4::NAME, &logged.payload) else { continue };
                    let (start, poll) = (record.interval.start, journal.timed(record.outline(logged.unix_ns)));
                    self.coverage.add_record(&poll);
                    if poll.finished {
                        journal.strike(poll.thread_id, start);
                    }
                    let entry = TimelineEntry { poll, record: Some(record.into()) };
                    match entry.poll.source {
                        Source::Busy => self.busy.push(entry),
                        _ => self.timeline(run, entry.poll.thread_id).add_record(start, entry),
                    }
                }
            }
        }
        // Its count of records may include some that the log had no room for, and the ring has those.
        if let Some(report) = report {
            self.coverage.add_report(CoverageV3 { next_sequence: 0, ..report });
        }
        for ended in &journal.ended {
            let seen = self.timeline(run, ended.thread_id.into()).recorded(ended.start).cloned();
            if seen.as_ref().is_none_or(|seen| !seen.poll.finished) {
                let seen = seen.map(|entry| self.filled(entry));
                let mut entry = journal::complete(seen, ended, run, self.coverage.threshold_ns.unwrap_or(0));
                entry.poll = journal.timed(entry.poll);
                entry.poll.process_id = self.coverage.processes.get(&run).map(|process| process.process_id);
                self.coverage.add_record(&entry.poll);
                self.timeline(run, entry.poll.thread_id).add_record(ended.start, entry);
            }
        }
        journal.is_closed || (journal.is_present && journal.ended.len() < EndedPoll::IN_RING)
    }

    fn timeline(&mut self, run: u64, thread_id: u64) -> &mut ThreadTimeline {
        self.timelines.entry((Origin::Run(run), thread_id)).or_default()
    }

    /// For following a live file: reads its journal again, from its first chunk.
    pub fn reread_journal(&mut self, first: &Chunk<'_>) {
        let pages = first.user_events().flatten().filter(|event| JournalV2::is_page(event.name));
        for (run, page, bytes) in pages.filter_map(|event| JournalV2::decode(event.data)) {
            let journal = self.journals.entry(run).or_default();
            if page == 0 {
                journal.forget_pages();
            }
            journal.add_page(page, bytes);
        }
    }

    /// For following a live file: forgets what ended before this time, and gives what `finish` would for the rest.
    pub fn recent(&mut self, since_unix_ns: i64) -> Findings {
        let is_old = |entry: &TimelineEntry| entry.poll.finished && entry.poll.end_unix_ns() < since_unix_ns;
        for timeline in self.timelines.values_mut() {
            timeline.take(is_old).for_each(drop);
        }
        self.busy.retain(|entry| !is_old(entry));
        let mut journals = self.journals.clone();
        for journal in journals.values_mut() {
            journal.ended.retain(|ended| ended.end_unix_ns >= since_unix_ns);
        }
        let (timelines, busy, coverage) = (self.timelines.clone(), self.busy.clone(), self.coverage.clone());
        let (names, awaits) = (std::mem::take(&mut self.names), std::mem::take(&mut self.awaits));
        let latest_snapshots = self.latest_snapshots.clone();
        let mut copy =
            Analysis { timelines, busy, coverage, journals, names, awaits, latest_snapshots, ..Analysis::default() };
        let findings = copy.end();
        self.names = copy.names;
        findings
    }

    /// Ends the join, with the polls that have not been taken.
    pub fn finish(mut self) -> Findings {
        self.end()
    }

    fn end(&mut self) -> Findings {
        let mut drafts = Vec::new();
        for (run, journal) in std::mem::take(&mut self.journals) {
            drafts.extend(journal.draft().map(|draft| (run, draft)));
            self.coverage.open_ends += u64::from(!self.add_journal(run, journal));
        }
        self.coverage.untimed_polls += self.untimed.len() as u64;
        let mut loose_samples = std::mem::take(&mut self.loose_samples);
        loose_samples.retain(|(origin, sample)| {
            let timeline = self.timelines.get_mut(&(*origin, sample.thread_id));
            timeline.and_then(|timeline| timeline.poll_at(sample.start_unix_ns)).is_none()
        });
        let loose_samples = loose_samples.into_iter().map(|(_, sample)| sample).collect();
        let entries =
            std::mem::take(&mut self.timelines).into_values().flat_map(|timeline| timeline.polls.into_values());
        let entries: Vec<TimelineEntry> = entries.map(|entry| *entry).chain(std::mem::take(&mut self.busy)).collect();
        let all = entries.into_iter().filter_map(|entry| self.conclude(entry));
        let (busy, polls) = all.partition(|poll: &Poll| poll.source == Source::Busy);
        let snapshots = self.take_last_snapshots(drafts);
        self.coverage.names_missing = self.names.missing;
        let mut findings =
            Findings { polls, busy, loose_samples, snapshots, coverage: std::mem::take(&mut self.coverage) };
        for item in &mut findings.polls {
            Poll::settle(item);
        }
        for list in [&mut findings.polls, &mut findings.busy, &mut findings.loose_samples] {
            list.sort_unstable_by_key(|poll| (poll.start_unix_ns, poll.thread_id));
        }
        findings
    }
}
