//! Which records are in use. A thread claims them by the group, lowest first, so that the high ones can be given back.

use super::record::{CHUNK_LEN, CHUNKS, ID_BITS, MEMORY, Record, get};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A group is as many records as a word has bits, and a chunk is as many groups.
const GROUP_LEN: u32 = u64::BITS;
const _: () = assert!(CHUNK_LEN == GROUP_LEN * u64::BITS);
const GROUPS: usize = (1 << ID_BITS) / GROUP_LEN as usize;
/// A group is claimed again once this many of its records are free, so that a claim serves several tasks.
const MIN_FREE: u32 = 16;
/// Fewer empty groups than this, which are half a megabyte, are not worth giving back.
const MIN_TRIMMED: u32 = 64;

/// For each group, a bit for each record that is in use or that a thread has claimed.
static TAKEN: [AtomicU64; GROUPS] = [const { AtomicU64::new(0) }; GROUPS];
/// For each chunk, a bit for each group that is worth claiming, and a bit for each that takes memory.
static ROOMY: [AtomicU64; CHUNKS] = [const { AtomicU64::new(0) }; CHUNKS];
static RESIDENT: [AtomicU64; CHUNKS] = [const { AtomicU64::new(0) }; CHUNKS];
/// How many groups there have ever been.
static GROUP_COUNT: AtomicU32 = AtomicU32::new(0);

/// A group's chunk, and its bit in that chunk's words.
fn in_chunk(group: u32) -> (usize, u64) {
    ((group / u64::BITS) as usize, 1 << (group % u64::BITS))
}

fn chunk_count() -> usize {
    GROUP_COUNT.load(Relaxed).div_ceil(u64::BITS) as usize
}

/// The free records that one thread has claimed. Only that thread touches it.
#[derive(Default)]
pub(crate) struct Spares {
    group: AtomicU32,
    free: AtomicU64,
}

impl Spares {
    pub(super) fn take(&self) -> Option<(u32, &'static Record)> {
        let mut free = self.free.load(Relaxed);
        while free == 0 {
            let group = roomy_group().or_else(new_group)?;
            // The first record of all is never used, since its id would be 0.
            free = !TAKEN[group as usize].swap(u64::MAX, AcqRel) & !u64::from(group == 0);
            self.group.store(group, Relaxed);
            let (chunk, bit) = in_chunk(group);
            RESIDENT[chunk].fetch_or(bit, Relaxed);
        }
        self.free.store(free & (free - 1), Relaxed);
        let id = self.group.load(Relaxed) * GROUP_LEN + free.trailing_zeros();
        Some((id, get(id)?))
    }
}

fn roomy_group() -> Option<u32> {
    for (chunk, roomy) in ROOMY.iter().take(chunk_count()).enumerate() {
        let without_lowest = |bits: u64| (bits != 0).then(|| bits & (bits - 1));
        if let Ok(bits) = roomy.fetch_update(AcqRel, Relaxed, without_lowest) {
            return Some(chunk as u32 * u64::BITS + bits.trailing_zeros());
        }
    }
    None
}

fn new_group() -> Option<u32> {
    let grow = |count: u32| MEMORY.get(in_chunk(count).0)?.get_or_map().map(|_| count + 1);
    GROUP_COUNT.fetch_update(Relaxed, Relaxed, grow).ok()
}

/// Chains one more record to this one, for its marks alone. Only the thread that polls the task calls it.
#[cold]
pub(crate) fn insert_overflow(last: &Record, spares: &Spares) -> Option<&'static Record> {
    let (id, record) = spares.take()?;
    record.clear_marks();
    last.next.store(id, Release);
    Some(record)
}

/// Frees a record, and those that are chained to it.
pub(super) fn release(mut id: u32) {
    while let Some(record) = get(id) {
        let next = record.next.load(Acquire);
        record.forget();
        let (group, bit) = (id / GROUP_LEN, 1 << (id % GROUP_LEN));
        let taken = TAKEN[group as usize].fetch_and(!bit, AcqRel) & !bit;
        if taken.count_zeros() == MIN_FREE {
            let (chunk, bit) = in_chunk(group);
            ROOMY[chunk].fetch_or(bit, Release);
        }
        id = next;
    }
}

/// Every record that may be in use.
pub(crate) fn all() -> impl Iterator<Item = &'static Record> {
    let groups = (0..GROUP_COUNT.load(Relaxed)).filter(|&group| TAKEN[group as usize].load(Acquire) != 0);
    groups.flat_map(|group| (0..GROUP_LEN).filter_map(move |index| get(group * GROUP_LEN + index)))
}

/// About how many records `all` gives.
pub(crate) fn high_water() -> u32 {
    RESIDENT.iter().take(chunk_count()).map(|bits| bits.load(Relaxed).count_ones() * GROUP_LEN).sum()
}

/// The groups of a chunk that take memory and hold nothing.
fn empty_groups(chunk: usize) -> u64 {
    let is_empty = |index: &usize| TAKEN[chunk * u64::BITS as usize + index].load(Relaxed) == 0;
    let empty = (0..u64::BITS as usize).filter(is_empty).fold(0, |bits, index| bits | 1 << index);
    empty & RESIDENT[chunk].load(Relaxed)
}

/// Gives back the pages of empty groups, if there are many. Returns whether there were.
pub(super) fn trim() -> bool {
    let empty: Vec<u64> = (0..chunk_count()).map(empty_groups).collect();
    if empty.iter().map(|bits| bits.count_ones()).sum::<u32>() < MIN_TRIMMED {
        return false;
    }
    for (chunk, bits) in empty.into_iter().enumerate() {
        let taken = &TAKEN[chunk * u64::BITS as usize..][..u64::BITS as usize];
        // Claiming a group, as any thread would, keeps the other threads out of it meanwhile.
        let claim = |index: &usize| {
            bits & 1 << index != 0 && taken[*index].compare_exchange(0, u64::MAX, AcqRel, Relaxed).is_ok()
        };
        let claimed: Vec<usize> = (0..taken.len()).filter(claim).collect();
        for run in claimed.chunk_by(|index, next| index + 1 == *next) {
            MEMORY[chunk].discard(run[0] * GROUP_LEN as usize..(run[0] + run.len()) * GROUP_LEN as usize);
        }
        for index in claimed {
            RESIDENT[chunk].fetch_and(!(1 << index), Relaxed);
            taken[index].store(0, Release);
            ROOMY[chunk].fetch_or(1 << index, Release);
        }
    }
    true
}
