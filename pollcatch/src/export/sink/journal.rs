//! Writes the live file's journal, which holds what has not been flushed yet. `docs/formats.md` has its layout.

use crate::hot_path::polls;
use crate::os::window::{self, WINDOW_LEN};
use pollcatch_format::{JournalV2, Logged, LoggedKind, SnapshotDraft};
use std::fs::OpenOptions;
use std::io::Read;
use std::path::Path;

#[derive(Debug, Default)]
pub(super) struct Journal {
    /// Where each page's bytes are in the file. Empty while there is no journal.
    pages: Vec<u64>,
    /// The bytes of the log that are in use.
    len: usize,
    /// Where the last entry starts, if it is a coverage. The next one takes its place.
    coverage_at: Option<usize>,
    /// Whether an entry has been left out. No later one is then taken, since it may need that one's names.
    is_full: bool,
    /// The number of the next flush, from 1.
    pub(super) flush: u64,
}

impl Journal {
    /// Finds the blank pages that a flush has just put at the start of this file.
    pub(super) fn open(&mut self, path: &Path, run: u64) {
        let find = || {
            let (file, mut start) = (OpenOptions::new().read(true).write(true).open(path).ok()?, Vec::new());
            (&file).take(WINDOW_LEN).read_to_end(&mut start).ok()?;
            let page = |page: u8| {
                let head = JournalV2::head(run, page);
                Some((start.windows(head.len()).position(|bytes| bytes == head)? + head.len()) as u64)
            };
            let pages: Vec<u64> = (0..JournalV2::PAGES).map(page).collect::<Option<_>>()?;
            // A ring that is not blank tells a reader that the journal works.
            (window::show(&file) && window::write(pages[0], &[1])).then_some(pages)
        };
        self.pages = find().unwrap_or_default();
        polls::set_ring(self.pages.first().copied());
    }

    pub(super) fn is_open(&self) -> bool {
        !self.pages.is_empty()
    }

    /// Leaves the pages as they are, unless the file is whole without them.
    pub(super) fn close(&mut self, is_whole: bool) {
        polls::set_ring(None);
        for page in std::mem::take(&mut self.pages).into_iter().filter(|_| is_whole) {
            window::write(page, &[0; JournalV2::PAGE_LEN]);
        }
        window::hide();
    }

    /// Called after each flush.
    pub(super) fn restart(&mut self) {
        (self.len, self.is_full, self.flush) = (0, false, self.flush + 1);
        self.coverage_at = None;
    }

    /// Returns whether there was room.
    pub(super) fn log(&mut self, kind: LoggedKind, unix_ns: i64, payload: &[u8]) -> bool {
        let entry = Logged { kind, flush: self.flush, unix_ns, payload: payload.into() }.encode();
        let is_coverage = kind == LoggedKind::Coverage;
        self.len = self.coverage_at.filter(|_| is_coverage).unwrap_or(self.len);
        self.coverage_at = is_coverage.then_some(self.len);
        self.is_full |= !self.is_open() || self.len + entry.len() > JournalV2::LOG_PAGES.len() * JournalV2::PAGE_LEN;
        if !self.is_full {
            self.write(JournalV2::LOG_PAGES.start, self.len, &entry);
            self.len += entry.len();
        }
        !self.is_full
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    /// Puts this in the place of the last one. Returns whether there was room.
    pub(super) fn set_draft(&self, draft: &SnapshotDraft) -> bool {
        let Some(bytes) = draft.encode() else { return false };
        self.write(JournalV2::DRAFT_PAGES.start, 0, &bytes);
        true
    }

    /// Writes to the pages from this one on, as if they lay end to end.
    fn write(&self, first_page: u8, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Some(page) = self.pages.get(usize::from(first_page) + offset / JournalV2::PAGE_LEN)
        {
            let in_page = offset % JournalV2::PAGE_LEN;
            let (part, rest) = bytes.split_at(bytes.len().min(JournalV2::PAGE_LEN - in_page));
            window::write(page + in_page as u64, part);
            (bytes, offset) = (rest, offset + part.len());
        }
    }
}
