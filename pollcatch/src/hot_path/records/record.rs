//! One task's record, and the memory of them all.

use super::counts::Counts;
use super::index::TaskKey;
use super::mark::{Mark, MarkCell};
use crate::clock::{SharedTicks, Ticks};
use crate::hot_path::settings::SETTINGS;
use crate::os::{Lazy, Zeroable};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// A record's id has this many bits. No record has the id 0.
pub(crate) const ID_BITS: u32 = 24;
/// Records are mapped this many at a time, and never unmapped.
pub(super) const CHUNK_LEN: u32 = 4096;
pub(super) const CHUNKS: usize = (1 << ID_BITS) / CHUNK_LEN as usize;

pub(super) static MEMORY: [Lazy<[Record; CHUNK_LEN as usize]>; CHUNKS] = [const { Lazy::new() }; CHUNKS];

#[inline(always)]
pub(crate) fn get(id: u32) -> Option<&'static Record> {
    if id == 0 {
        return None;
    }
    Some(&MEMORY.get((id / CHUNK_LEN) as usize)?.get()?[(id % CHUNK_LEN) as usize])
}

#[derive(Clone, Copy)]
pub(crate) enum RecordFlag {
    /// A root is being polled. A task's own header says that of a task.
    Running = 1,
    /// After the task last cloned or dropped an untagged waker itself, it had as many as it had untagged marks.
    Balanced = 2,
    /// The word 16 bytes before a child's address is its `Arc`'s count, which says whether its parent still has it.
    HasArcCount = 4,
}

/// A mark, and the way to it.
#[derive(Clone, Copy)]
pub(crate) struct MarkRef {
    pub(crate) record: &'static Record,
    pub(crate) cell: &'static MarkCell,
    pub(crate) index: u8,
}

impl MarkRef {
    #[inline(always)]
    pub(crate) fn is_of(&self, record: &Record) -> bool {
        std::ptr::eq(self.record, record)
    }
}

/// What is known of one task, root or child. A request that is under way has one too, with only its start in `polled_at`.
///
/// No value of it is invalid, so a race can only cost an await its line.
///
/// The thread that polls the task writes it before and during a poll, never after: by then another thread may be polling
/// the task. Any other thread writes only the three fields about wakes, the counts, and the mark that its waker's tag names.
#[derive(Default)]
pub(crate) struct Record {
    /// 0 in a record that is free, or that only holds more marks.
    key: AtomicU64,
    pub(crate) polled_at: SharedTicks,
    /// When it was first woken since its last poll, or zero. `woken_by` is the site of the await that ended then.
    pub(crate) woken_at: SharedTicks,
    pub(crate) woken_by: AtomicU16,
    /// The last other site that woke it before that one.
    pub(crate) earlier_woken_by: AtomicU16,
    counts: AtomicU64,
    /// The id of the record that holds more marks, or 0.
    pub(super) next: AtomicU32,
    pub(crate) runtime: AtomicU32,
    /// How many clones it has made at awaits, and how many of those were in its last poll.
    pub(crate) sequence: AtomicU32,
    pub(crate) clones_in_poll: AtomicU16,
    /// How many were in the poll before that. The highest value stands for any more.
    pub(crate) clones_in_earlier_poll: AtomicU8,
    pub(crate) untagged_marks: AtomicU8,
    /// [`Counts::ends`] when [`RecordFlag::Balanced`] was last worked out.
    pub(crate) checked_ends: AtomicU16,
    flags: AtomicU8,
    /// Tells its tags from those of a record that an earlier `Catcher` made for the same task.
    pub(crate) epoch: AtomicU8,
    pub(crate) marks: [MarkCell; Record::MARKS],
}

// SAFETY: it holds only atomic numbers.
unsafe impl Zeroable for Record {}

impl Record {
    /// Most tasks wait at no more awaits than this. One that does gets more records, chained to its first.
    pub(crate) const MARKS: usize = 4;
    /// The most marks of one task. A tag has room for an index of one byte.
    pub(crate) const MAX_MARKS: usize = 128;

    #[inline(always)]
    pub(crate) fn key(&self) -> Option<TaskKey> {
        Some(self.key.load(Acquire)).filter(|&key| key != 0).map(TaskKey)
    }

    pub(super) fn reset(&self, key: TaskKey) {
        self.clear_marks();
        self.polled_at.set(Ticks::ZERO);
        self.woken_at.set(Ticks::ZERO);
        self.woken_by.store(0, Relaxed);
        self.earlier_woken_by.store(0, Relaxed);
        self.counts.store(0, Relaxed);
        self.untagged_marks.store(0, Relaxed);
        self.flags.store(0, Relaxed);
        self.epoch.store(SETTINGS.epoch(), Relaxed);
        self.key.store(key.0, Release);
    }

    pub(super) fn clear_marks(&self) {
        self.next.store(0, Relaxed);
        for cell in &self.marks {
            cell.clear();
        }
    }

    pub(super) fn forget(&self) {
        self.key.store(0, Release);
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: RecordFlag) -> bool {
        self.flags.load(Relaxed) & flag as u8 != 0
    }

    /// Only the thread that polls the task calls it.
    #[inline(always)]
    pub(crate) fn set(&self, flag: RecordFlag, is_on: bool) {
        let others = self.flags.load(Relaxed) & !(flag as u8);
        self.flags.store(if is_on { others | flag as u8 } else { others }, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn counts(&self) -> Counts {
        Counts::unpack(self.counts.load(Acquire))
    }

    /// How many clones the task has made since this mark's.
    #[inline(always)]
    pub(crate) fn age(&self, mark: Mark) -> u32 {
        self.sequence.load(Relaxed).wrapping_sub(mark.sequence)
    }

    /// Returns the counts before and after the change. `None` if the record is being freed.
    #[inline(always)]
    pub(crate) fn update_counts(&self, change: impl Fn(&mut Counts)) -> Option<(Counts, Counts)> {
        let mut word = self.counts.load(Relaxed);
        loop {
            let before = Counts::unpack(word);
            if before.is_dead {
                return None;
            }
            let mut after = before;
            change(&mut after);
            match self.counts.compare_exchange_weak(word, after.pack(), AcqRel, Relaxed) {
                Ok(_) => return Some((before, after)),
                Err(newer) => word = newer,
            }
        }
    }

    /// The next record in its chain.
    #[inline(always)]
    pub(crate) fn overflow(&self) -> Option<&'static Record> {
        get(self.next.load(Acquire))
    }

    /// The cells of all its marks, by index.
    #[inline(always)]
    pub(crate) fn cells(&'static self) -> impl Iterator<Item = &'static MarkCell> {
        // A chain that is freed and reused as it is read could loop.
        let chain =
            std::iter::successors(Some(self), |record| record.overflow()).take(Record::MAX_MARKS / Record::MARKS);
        chain.flat_map(|record| &record.marks)
    }

    #[inline(always)]
    pub(crate) fn cell(&'static self, index: u8) -> Option<&'static MarkCell> {
        let mut record = self;
        for _ in 0..usize::from(index) / Record::MARKS {
            record = record.overflow()?;
        }
        Some(&record.marks[usize::from(index) % Record::MARKS])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each task costs this much.
    #[test]
    fn a_record_stays_small() {
        assert!(size_of::<Record>() <= 120);
    }
}
