//! A record for each task that has been polled and has not ended. Records are reused, and never unmapped.

use super::sites::{SITE_BITS, Site};
use crate::clock::{SharedTicks, Ticks};
use crate::os::{Lazy, SharedRef, Zeroable};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

/// The most awaits at which one task is known to wait at once.
pub(super) const BRANCHES: usize = 6;
pub(super) const ID_BITS: u32 = 24;
const CHUNK_BITS: u32 = 12;

/// The low bits of `Record::task`, whose other bits are an address or, in a free record, the id of the next.
pub(super) const FLAGS: u64 = 7;
const FREE: u64 = 2;
/// The states of a root future, which is no task.
pub(super) const ROOT_PARKED: u64 = 1;
pub(super) const ROOT_RUNNING: u64 = 5;

/// A poll of a task, and an await's place in the order of that poll's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(pub(super) u16);

impl Turn {
    const ORDER: u16 = 7;

    /// The poll's number, which wraps.
    #[inline(always)]
    pub(super) fn poll(self) -> u16 {
        self.0 & !Turn::ORDER
    }

    #[inline(always)]
    pub(super) fn next_poll(self) -> Turn {
        Turn((self.0 | Turn::ORDER).wrapping_add(1))
    }

    #[inline(always)]
    pub(super) fn next_await(self) -> Turn {
        Turn(self.0 + u16::from(self.0 & Turn::ORDER != Turn::ORDER))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Empty,
    Waiting,
    /// For a blocking job that has no thread yet.
    Queued,
    Woken,
}

/// One await of a task: its site, its turn and its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mark(pub(super) u32);

impl Mark {
    pub(super) const EMPTY: Mark = Mark(0);

    #[inline(always)]
    pub(super) fn new(site: Site, turn: Turn) -> Mark {
        Mark(u32::from(site.0) << (32 - SITE_BITS) | u32::from(turn.0) << 2 | State::Waiting as u32)
    }

    #[inline(always)]
    pub(super) fn site(self) -> Site {
        Site((self.0 >> (32 - SITE_BITS)) as u16)
    }

    #[inline(always)]
    pub(super) fn turn(self) -> Turn {
        Turn((self.0 >> 2) as u16)
    }

    #[inline(always)]
    pub(super) fn state(self) -> State {
        match self.0 as usize & 3 {
            0 => State::Empty,
            1 => State::Waiting,
            2 => State::Queued,
            _ => State::Woken,
        }
    }

    #[inline(always)]
    pub(super) fn with(self, state: State) -> Mark {
        Mark(self.0 & !3 | state as u32)
    }

    #[inline(always)]
    pub(super) fn is_waiting(self) -> bool {
        matches!(self.state(), State::Waiting | State::Queued)
    }
}

/// What is known of one task. Its polls write it, and so does whoever wakes it. No value of it is invalid, so a race
/// can only cost an await its line.
#[repr(C)]
pub(super) struct Record {
    pub(super) task: AtomicU64,
    pub(super) polled_at: SharedTicks,
    /// When it was first woken since its last poll, or zero.
    pub(super) woken_at: SharedTicks,
    pub(super) turn: AtomicU16,
    pub(super) label: AtomicU16,
    /// The sites of `Wait`, for the wait that was woken.
    pub(super) releaser: AtomicU16,
    pub(super) held_over: AtomicU16,
    marks: [AtomicU32; BRANCHES],
    /// When each await began.
    pub(super) since: [SharedTicks; BRANCHES],
    home: SharedRef<Spares>,
}

// With the entry that leads to it, a task costs no more than 128 bytes.
const _: () = assert!(size_of::<Record>() <= 112);

// SAFETY: it holds only atomic numbers, and a pointer that may be null.
unsafe impl Zeroable for Record {}

type Chunk = [Record; 1 << CHUNK_BITS];

static CHUNKS: [Lazy<Chunk>; 1 << (ID_BITS - CHUNK_BITS)] = [const { Lazy::new() }; 1 << (ID_BITS - CHUNK_BITS)];
/// No record has the id 0.
static LAST_ID: AtomicU32 = AtomicU32::new(0);

/// The records that one thread may reuse. Each goes back to the thread that made it, so no thread hoards them.
#[derive(Default)]
pub(crate) struct Spares {
    /// A list that only its thread touches, and one that any thread adds to.
    own: AtomicU32,
    returned: AtomicU32,
}

impl Record {
    #[inline(always)]
    pub(super) fn get(id: u32) -> Option<&'static Record> {
        let chunk = CHUNKS.get((id >> CHUNK_BITS) as usize).filter(|_| id != 0)?.get()?;
        Some(&chunk[id as usize % chunk.len()])
    }

    /// Those that are in use, each with its id and its `task`.
    pub(super) fn all() -> impl Iterator<Item = (u32, &'static Record, u64)> {
        let all = (1..=LAST_ID.load(Relaxed))
            .filter_map(|id| Record::get(id).map(|record| (id, record, record.task.load(Acquire))));
        all.filter(|&(_, _, task)| task != 0 && task & FLAGS != FREE)
    }

    /// How many there have been at once.
    pub(super) fn count() -> u32 {
        LAST_ID.load(Relaxed)
    }

    /// An empty record, and its id. `spares` must be the calling thread's.
    pub(super) fn take(task: u64, spares: &'static Spares) -> Option<(u32, &'static Record)> {
        let first =
            Some(spares.own.load(Relaxed)).filter(|&id| id != 0).unwrap_or_else(|| spares.returned.swap(0, Acquire));
        let (id, record) = match Record::get(first) {
            Some(record) => {
                spares.own.store((record.task.load(Relaxed) >> 3) as u32, Relaxed);
                (first, record)
            }
            None => Record::fresh(spares)?,
        };
        record.woken_at.set(Ticks::ZERO);
        record.held_over.store(0, Relaxed);
        (0..BRANCHES).for_each(|branch| record.set_mark(branch, Mark::EMPTY));
        record.task.store(task, Release);
        Some((id, record))
    }

    #[cold]
    fn fresh(spares: &'static Spares) -> Option<(u32, &'static Record)> {
        let has_chunk = |id: &u32| CHUNKS.get((id >> CHUNK_BITS) as usize).and_then(Lazy::get_or_map).is_some();
        let id = LAST_ID.fetch_update(Relaxed, Relaxed, |last| Some(last + 1).filter(has_chunk)).ok()? + 1;
        Record::get(id).inspect(|record| record.home.set(Some(spares))).map(|record| (id, record))
    }

    pub(super) fn give_back(id: u32) {
        let Some((record, home)) = Record::get(id).and_then(|record| Some((record, record.home.get()?))) else {
            return;
        };
        let _ = home.returned.fetch_update(Release, Relaxed, |next| {
            record.task.store(u64::from(next) << 3 | FREE, Relaxed);
            Some(id)
        });
    }

    #[inline(always)]
    pub(super) fn mark(&self, branch: usize) -> Mark {
        Mark(self.marks.get(branch).map_or(0, |mark| mark.load(Relaxed)))
    }

    #[inline(always)]
    pub(super) fn set_mark(&self, branch: usize, mark: Mark) {
        self.marks.get(branch).inspect(|old| old.store(mark.0, Relaxed));
    }

    /// For a thread that may race with the task's poll. Returns whether the mark was still `old`.
    #[inline(always)]
    pub(super) fn replace_mark(&self, branch: usize, old: Mark, new: Mark) -> bool {
        self.marks.get(branch).is_some_and(|mark| mark.compare_exchange(old.0, new.0, Relaxed, Relaxed).is_ok())
    }

    #[inline(always)]
    pub(super) fn turn(&self) -> Turn {
        Turn(self.turn.load(Relaxed))
    }
}
