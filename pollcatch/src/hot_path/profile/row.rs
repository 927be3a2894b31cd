//! A histogram that one thread adds to with plain stores, and the table of them.

use super::subject::{ROWS, Subject};
use crate::clock::{Rate, SharedTicks, Ticks};
use crate::hot_path::limits::reached;
use crate::os::{Lazy, Zeroable};
use pollcatch_format::Limit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Each doubling of length has 8 buckets, so the middle of a bucket is within 6% of any length in it.
const SUB_BITS: u32 = 3;
/// Lengths are counted in units of about a microsecond.
const UNIT_BITS: u32 = 10;
/// The last bucket begins at two hours, and has all that is longer.
pub(crate) const BUCKETS: usize = 246;
/// Rows are mapped this many at a time. Only the pages that are written take memory.
const CHUNK_LEN: usize = 64;

#[inline(always)]
fn bucket(nanos: u64) -> usize {
    let units = nanos >> UNIT_BITS;
    let shift = (units | 1 << SUB_BITS).ilog2() - SUB_BITS;
    (((shift as usize) << SUB_BITS) + (units >> shift) as usize).min(BUCKETS - 1)
}

/// In nanoseconds.
pub(crate) fn middle_of_bucket(bucket: usize) -> u64 {
    let shift = (bucket >> SUB_BITS).saturating_sub(1);
    let lowest = (bucket - (shift << SUB_BITS)) as u64;
    (2 * lowest + 1) << (shift as u32 + UNIT_BITS - 1)
}

/// The counts wrap.
#[repr(C)]
pub(crate) struct Row {
    pub(crate) total_ns: AtomicU64,
    /// The longest since the reader last cleared it, and when that ended.
    pub(crate) max_ns: AtomicU64,
    pub(crate) max_at: SharedTicks,
    /// When a wait was last passed on with who ended it.
    pub(crate) sampled_at: SharedTicks,
    pub(crate) count: AtomicU32,
    pub(crate) repeats: AtomicU32,
    pub(crate) buckets: [AtomicU32; BUCKETS],
}

const _: () = assert!(size_of::<Row>() == 1024);

// SAFETY: it holds only atomic numbers.
unsafe impl Zeroable for Row {}

type Chunks = [Lazy<[Row; CHUNK_LEN]>; ROWS.div_ceil(CHUNK_LEN)];

pub(crate) struct ProfileTable {
    chunks: Lazy<Chunks>,
    /// Whether several threads add to it, and so need atomic additions.
    is_shared: bool,
}

/// For a thread that has never run a task or a job, and so has no slot.
pub(crate) static SHARED_PROFILE: ProfileTable = ProfileTable { chunks: Lazy::new(), is_shared: true };

impl Default for ProfileTable {
    fn default() -> ProfileTable {
        ProfileTable { chunks: Lazy::new(), is_shared: false }
    }
}

impl ProfileTable {
    #[inline(always)]
    fn row(&self, subject: Subject) -> Option<&'static Row> {
        let index = subject.index()?;
        Some(&self.chunks.get_or_map()?.get(index / CHUNK_LEN)?.get_or_map()?[index % CHUNK_LEN])
    }

    /// Counts one length. Returns its row, unless there was no room.
    #[inline(always)]
    pub(crate) fn add(&self, subject: Subject, period: Range<Ticks>, is_repeat: bool) -> Option<&'static Row> {
        let Some(row) = self.row(subject) else {
            reached(Limit::Stacks);
            return None;
        };
        let nanos = Rate::get().nanos(period.end - period.start);
        let additions = [(&row.buckets[bucket(nanos)], 1), (&row.repeats, is_repeat.into()), (&row.count, 1)];
        if self.is_shared {
            row.total_ns.fetch_add(nanos, Relaxed);
            for (count, more) in additions {
                count.fetch_add(more, Relaxed);
            }
        } else {
            row.total_ns.store(row.total_ns.load(Relaxed).wrapping_add(nanos), Relaxed);
            for (count, more) in additions {
                count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
            }
        }
        if nanos > row.max_ns.load(Relaxed) {
            row.max_ns.fetch_max(nanos, Relaxed);
            row.max_at.set(period.end);
        }
        Some(row)
    }

    /// The rows that have been added to.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (Subject, &'static Row)> {
        let chunks = self.chunks.get().into_iter().flatten().enumerate();
        let mapped = chunks.filter_map(|(number, chunk)| Some((number * CHUNK_LEN, chunk.get()?)));
        let rows = mapped.flat_map(|(first, rows)| (first..).zip(rows));
        rows.filter(|(_, row)| row.max_at.get() != Ticks::ZERO || row.count.load(Relaxed) != 0)
            .filter_map(|(index, row)| Some((Subject::at(index)?, row)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_middle_of_a_bucket_is_near_each_length_in_it() {
        let mut nanos = 10_000;
        while nanos < 7_000_000_000_000 {
            let middle = middle_of_bucket(bucket(nanos));
            assert!(middle.abs_diff(nanos) <= nanos / 16 + 1, "{nanos} is in the bucket of {middle}");
            nanos += nanos / 50;
        }
        assert_eq!((bucket(0), bucket(u64::MAX)), (0, BUCKETS - 1));
    }
}
