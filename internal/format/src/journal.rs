//! Pages in a file's first chunk that the process overwrites in place, so that its last moments outlast it.

use super::wire::{Reader, Writer};
use std::ops::Range;

/// Tells a page from the rest of a file, with the run and the page's number.
const MARK: &[u8] = b"JOURNAL1";
const HEAD_LEN: usize = 17;
const CHECK_LEN: usize = 4;

/// The first page is a ring of long polls that have ended. Then come a log of unflushed events, and a [`SnapshotDraft`].
#[derive(Debug)]
pub struct JournalV2;

impl JournalV2 {
    pub const NAME: &str = "pollcatch.JournalV2";
    /// The event that has no pages for a draft.
    pub const NAME_V1: &str = "pollcatch.JournalV1";
    pub const PAGE_LEN: usize = 2016;
    /// A few dozen polls fit in the log.
    pub const LOG_PAGES: Range<u8> = 1..8;
    /// The totals of a few hundred awaits fit in a draft.
    pub const DRAFT_PAGES: Range<u8> = 8..24;
    pub const PAGES: u8 = JournalV2::DRAFT_PAGES.end;

    /// Whether an event with this name is a page.
    pub fn is_page(name: &str) -> bool {
        name == JournalV2::NAME || name == JournalV2::NAME_V1
    }

    /// What comes before a page's bytes.
    pub fn head(run: u64, page: u8) -> Vec<u8> {
        [MARK, &Writer::default().u64s(&[run]).u8(page).0].concat()
    }

    pub fn blank(run: u64, page: u8) -> Vec<u8> {
        [JournalV2::head(run, page), vec![0; JournalV2::PAGE_LEN]].concat()
    }

    /// The run, the page's number and its bytes.
    pub fn decode(bytes: &[u8]) -> Option<(u64, u8, &[u8])> {
        let input = &mut Reader(bytes.strip_prefix(MARK)?);
        let (run, page) = (input.u64()?, input.u8()?);
        (page < JournalV2::PAGES).then_some((run, page, bytes.get(HEAD_LEN..HEAD_LEN + JournalV2::PAGE_LEN)?))
    }
}

/// FNV-1a. A process can die, or a reader can read, halfway through an entry.
fn check(bytes: &[u8]) -> [u8; CHECK_LEN] {
    bytes.iter().fold(0x811c_9dc5_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).to_le_bytes()
}

fn checked(bytes: &[u8]) -> Option<Reader<'_>> {
    bytes.split_last_chunk().filter(|(body, found)| check(body) == **found).map(|(body, _)| Reader(body))
}

/// Takes a length, and then that many bytes, which end in their check.
fn next_entry<'a>(bytes: &mut &'a [u8]) -> Option<Reader<'a>> {
    let len = u16::from_le_bytes(bytes.split_off(..2)?.try_into().ok()?);
    checked(bytes.split_off(..usize::from(len))?)
}

/// A long poll, as its own thread noted it on ending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EndedPoll {
    pub thread_id: u32,
    /// As in the interval of the poll's record.
    pub start: u64,
    pub end_unix_ns: i64,
    pub duration_ns: u64,
    pub excused_ns: u64,
    pub task_id: u64,
}

impl EndedPoll {
    pub const LEN: usize = 48;
    pub const IN_RING: usize = JournalV2::PAGE_LEN / EndedPoll::LEN;

    /// It allocates nothing.
    pub fn encode(&self) -> [u8; EndedPoll::LEN] {
        let words = [self.start, self.end_unix_ns as u64, self.duration_ns, self.excused_ns, self.task_id];
        let mut bytes = [0; EndedPoll::LEN];
        let fields = words.into_iter().flat_map(u64::to_le_bytes).chain(self.thread_id.to_le_bytes());
        for (place, byte) in bytes.iter_mut().zip(fields) {
            *place = byte;
        }
        let (body, end) = bytes.split_at_mut(EndedPoll::LEN - CHECK_LEN);
        end.copy_from_slice(&check(body));
        bytes
    }

    pub fn decode_ring(page: &[u8]) -> Vec<EndedPoll> {
        let decode = |bytes: &[u8]| {
            let mut input = checked(bytes)?;
            let (start, end_unix_ns, duration_ns) = (input.u64()?, input.u64()? as i64, input.u64()?);
            let (excused_ns, task_id, thread_id) = (input.u64()?, input.u64()?, input.u32()?);
            Some(EndedPoll { thread_id, start, end_unix_ns, duration_ns, excused_ns, task_id })
        };
        page.chunks(EndedPoll::LEN).filter_map(decode).collect()
    }
}

/// What an entry of the log holds. A draft is the record of a poll that is still running, and goes nowhere else.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoggedKind {
    Names,
    Poll,
    Draft,
    AwaitsV1,
    Coverage,
    AwaitsV2,
}

const KINDS: [LoggedKind; 6] = [
    LoggedKind::Names,
    LoggedKind::Poll,
    LoggedKind::Draft,
    LoggedKind::AwaitsV1,
    LoggedKind::Coverage,
    LoggedKind::AwaitsV2,
];

/// An entry of the log.
#[derive(Clone, Debug, PartialEq)]
pub struct Logged {
    pub kind: LoggedKind,
    /// The number of the flush that will put it in the file.
    pub flush: u64,
    /// A poll's start, and otherwise when it was written.
    pub unix_ns: i64,
    pub payload: Vec<u8>,
}

impl Logged {
    pub fn encode(&self) -> Vec<u8> {
        let head = Writer::default().u8(self.kind as u8).ints(&[self.flush, self.unix_ns as u64]).0;
        let body = [head, self.payload.clone()].concat();
        [&((body.len() + CHECK_LEN) as u16).to_le_bytes()[..], &body, &check(&body)].concat()
    }

    /// The entries up to the first that is torn, or that an earlier flush left.
    pub fn decode_log(mut log: &[u8]) -> Vec<Logged> {
        let mut next = || {
            let mut input = next_entry(&mut log)?;
            let (kind, [flush, unix_ns]) = (*KINDS.get(usize::from(input.u8()?))?, input.ints()?);
            Some(Logged { kind, flush, unix_ns: unix_ns as i64, payload: input.0.into() })
        };
        let mut flush = None;
        std::iter::from_fn(&mut next).take_while(|entry| *flush.get_or_insert(entry.flush) == entry.flush).collect()
    }
}

/// The snapshot that would have been written next. Any later snapshot of its run has all that it has.
#[derive(Debug, PartialEq)]
pub struct SnapshotDraft {
    pub unix_ns: i64,
    /// Each is an `AwaitsV2`.
    pub payloads: Vec<Vec<u8>>,
}

impl SnapshotDraft {
    /// `None` if it does not fit its pages.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut body = Writer::default().ints(&[self.unix_ns as u64, self.payloads.len() as u64]);
        for payload in &self.payloads {
            body = body.ints(&[payload.len() as u64]);
            body.0.extend(payload);
        }
        let len = u16::try_from(body.0.len() + CHECK_LEN).ok()?;
        let bytes = [&len.to_le_bytes()[..], &body.0, &check(&body.0)].concat();
        (bytes.len() <= JournalV2::DRAFT_PAGES.len() * JournalV2::PAGE_LEN).then_some(bytes)
    }

    /// `None` if the pages are blank or torn.
    pub fn decode(mut pages: &[u8]) -> Option<SnapshotDraft> {
        let mut input = next_entry(&mut pages)?;
        let unix_ns = input.int()? as i64;
        let payloads = input.list(|input| {
            let len = usize::try_from(input.int()?).ok()?;
            input.0.split_off(..len).map(Vec::from)
        })?;
        Some(SnapshotDraft { unix_ns, payloads })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_is_whole_or_absent() {
        let draft = SnapshotDraft { unix_ns: 7, payloads: vec![vec![1; 2048], vec![2; 30]] };
        let mut pages = [draft.encode().unwrap(), vec![9; 99]].concat();
        assert_eq!(SnapshotDraft::decode(&pages), Some(draft));
        pages[2060] ^= 1;
        assert_eq!(SnapshotDraft::decode(&pages), None);
        assert_eq!(SnapshotDraft::decode(&[0; 99]), None);
        assert_eq!(SnapshotDraft { unix_ns: 7, payloads: vec![vec![1; 2048]; 16] }.encode(), None);
    }

    #[test]
    fn torn_and_stale_entries_are_left_out() {
        let entry = |flush| Logged { kind: LoggedKind::Draft, flush, unix_ns: 7, payload: vec![1; 300] };
        let log = [entry(2).encode(), entry(2).encode(), entry(1).encode(), vec![0; 99]].concat();
        assert_eq!(Logged::decode_log(&log), [entry(2), entry(2)]);
        assert_eq!(Logged::decode_log(&log[..400]), [entry(2)]);

        let ended = EndedPoll { thread_id: 1, start: 2, end_unix_ns: 3, duration_ns: 4, excused_ns: 5, task_id: 6 };
        let mut ring = [ended.encode(), ended.encode(), [0; EndedPoll::LEN]].concat();
        ring[60] ^= 1;
        assert_eq!(EndedPoll::decode_ring(&ring), [ended]);
    }
}
