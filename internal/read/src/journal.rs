//! What a run's journal holds beyond its last flush.

use super::timeline::TimelineEntry;
use pollcatch_analysis::scale;
use pollcatch_format::{EndedPoll, JournalV2, Logged, Poll, SnapshotDraft, Source};

#[derive(Clone, Debug, Default)]
pub(super) struct ReadJournal {
    /// The polls of the ring for which no finished record has been read.
    pub(super) ended: Vec<EndedPoll>,
    log: Vec<u8>,
    draft: Vec<u8>,
    /// The number of the last flush that has been read.
    pub(super) flushed: u64,
    /// The end of the run's last chunk, in nanoseconds since the epoch.
    pub(super) counted_until: i64,
    /// One moment, in nanoseconds since the epoch and in seconds on the recording's clock.
    pub(super) clock: (i64, f64),
    /// Whether the process was writing to it.
    pub(super) is_present: bool,
    /// Whether the last of its chunks that was read ends a file.
    pub(super) is_closed: bool,
}

impl ReadJournal {
    /// A run has a journal in each of its files, and blanks each but the last.
    pub(super) fn add_page(&mut self, page: u8, bytes: &[u8]) {
        if page == 0 {
            self.is_present |= bytes.iter().any(|&byte| byte != 0);
            self.ended.extend(EndedPoll::decode_ring(bytes));
        } else if bytes.iter().any(|&byte| byte != 0) {
            let (part, first_page) = if JournalV2::LOG_PAGES.contains(&page) {
                (&mut self.log, JournalV2::LOG_PAGES.start)
            } else {
                (&mut self.draft, JournalV2::DRAFT_PAGES.start)
            };
            part.resize(usize::from(page - first_page) * JournalV2::PAGE_LEN, 0);
            part.extend(bytes);
        }
    }

    /// Before the same pages are read again.
    pub(super) fn forget_pages(&mut self) {
        (self.ended, self.log, self.draft) = Default::default();
    }

    pub(super) fn strike(&mut self, thread_id: u64, start: u64) {
        self.ended.retain(|ended| (u64::from(ended.thread_id), ended.start) != (thread_id, start));
    }

    pub(super) fn timed(&self, poll: Poll) -> Poll {
        Poll { clock_seconds: self.clock.1 + poll.start_unix_ns.saturating_sub(self.clock.0) as f64 / 1e9, ..poll }
    }

    pub(super) fn unflushed(&self) -> Vec<Logged> {
        Logged::decode_log(&self.log).into_iter().filter(|entry| entry.flush > self.flushed).collect()
    }

    pub(super) fn draft(&self) -> Option<SnapshotDraft> {
        SnapshotDraft::decode(&self.draft)
    }
}

/// The poll with its true length. What was seen of its first part, if anything, stands for the whole.
pub(super) fn complete(seen: Option<Poll>, ended: &EndedPoll, run: u64, threshold_ns: u64) -> TimelineEntry {
    let mut poll = seen.unwrap_or(Poll {
        source: Source::Catcher,
        run,
        thread_id: ended.thread_id.into(),
        start_unix_ns: ended.end_unix_ns.saturating_sub_unsigned(ended.duration_ns),
        threshold_ns,
        task_id: (ended.task_id != 0).then_some(ended.task_id),
        ..Poll::default()
    });
    let seen_ns = poll.duration_ns.max(1);
    let parts = [&mut poll.blocked_ns, &mut poll.cpu_ns].into_iter().flatten();
    let parts = parts.chain([&mut poll.starved_ns, &mut poll.excused_ns, &mut poll.driver_unpolled_ns]);
    let weights = poll.samples.iter_mut().map(|sample| &mut sample.weight_ns);
    for part in parts.chain(weights) {
        *part = scale(*part, ended.duration_ns, seen_ns);
    }
    let excused_ns = poll.excused_ns.max(ended.excused_ns);
    TimelineEntry { poll: Poll { duration_ns: ended.duration_ns, finished: true, excused_ns, ..poll }, record: None }
}
