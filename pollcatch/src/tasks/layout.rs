//! What a Tokio task and its table look like in memory. It is the same from Tokio 1.38 on.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The places in a table of the functions that we stand in for.
pub(super) const POLL: usize = 0;
pub(super) const TRY_READ_OUTPUT: usize = 3;
pub(super) const SHUTDOWN: usize = 6;
/// How many functions a table starts with.
pub(super) const FUNCTIONS: usize = 7;
/// The places of the offsets that follow. The last is there only with `--cfg tokio_unstable`.
pub(super) const TRAILER_OFFSET: usize = 7;
pub(super) const SCHEDULER_OFFSET: usize = 8;
pub(super) const ID_OFFSET: usize = 9;
pub(super) const LOCATION_OFFSET: usize = 10;
/// The words that every table has.
pub(super) const TABLE_LEN: usize = 10;

/// The bits of a task's state.
pub(super) const RUNNING: u64 = 1;
pub(super) const COMPLETE: u64 = 2;
pub(super) const NOTIFIED: u64 = 4;

/// The offsets of a header's fields.
pub(super) const STATE: u64 = 0;
pub(super) const TABLE: u64 = 16;
pub(super) const OWNER: u64 = 24;
/// A header has from four to eight words, by Tokio's version and features.
const HEADER_LEN: Range<u64> = 32..65;
/// A scheduler is a pointer or, for a blocking job, a few.
const MAX_SCHEDULER_LEN: u64 = 64;
/// No future is aligned to more, or is larger.
const MAX_ALIGNMENT: u64 = 1 << 16;
const MAX_TASK_LEN: u64 = 1 << 31;
/// A task is aligned to this.
#[cfg(feature = "tokio")]
pub(super) const TASK_ALIGNMENT: u64 = 128;

/// Whether these words have the shape of a table: addresses of code, then three offsets that fit a task.
#[inline]
pub(super) fn is_table(word: impl Fn(usize) -> u64, is_code: impl Fn(u64) -> bool) -> bool {
    let scheduler = word(SCHEDULER_OFFSET);
    // The scheduler follows the header, at the future's alignment.
    if !(HEADER_LEN.contains(&scheduler)
        || scheduler.is_power_of_two() && (HEADER_LEN.end..=MAX_ALIGNMENT).contains(&scheduler))
    {
        return false;
    }
    let (trailer, id) = (word(TRAILER_OFFSET), word(ID_OFFSET));
    (scheduler..=scheduler + MAX_SCHEDULER_LEN).contains(&id)
        && (id + 16..MAX_TASK_LEN).contains(&trailer)
        && (scheduler | trailer | id).is_multiple_of(8)
        && (0..FUNCTIONS).all(|index| is_code(word(index)))
}

/// The address of a task.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub(super) struct Header(pub(super) NonNull<u8>);

impl Header {
    pub(super) fn address(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// # Safety
    ///
    /// The task must be alive, and have an aligned word there.
    #[inline(always)]
    pub(super) unsafe fn word(self, offset: u64) -> u64 {
        // SAFETY: the caller's promise. Of the words that we read, Tokio changes only the state, and that atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset as usize).cast()).load(Relaxed) }
    }
}

/// Whether a job with this key is the loop of a worker of this scheduler.
///
/// That job's closure holds only an `Arc` of the worker: two counts, then three words, of which one is the scheduler.
pub(crate) fn is_worker_of(key: u64, scheduler: u64) -> bool {
    let fields =
        (key != 0 && key.is_multiple_of(8)).then(|| crate::os::read_array::<24>(key.wrapping_add(16))).flatten();
    fields.is_some_and(|fields| fields.as_chunks().0.contains(&scheduler.to_ne_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_seven_functions_and_three_fitting_offsets_are_a_table() {
        let check = |words: [u64; 10]| is_table(|index| words[index], |word| word >= 0x1000_0000_0000);
        let with = |offsets: [u64; 3]| std::array::from_fn(|at| if at < 7 { 1 << 46 } else { offsets[at - 7] });
        for offsets in [[88, 32, 40], [1088, 40, 56], [8192, 4096, 4104], [88, 32, 32]] {
            assert!(check(with(offsets)), "{offsets:?}");
        }
        for offsets in [[0, 32, 40], [32, 88, 40], [88, 40, 32], [88, 36, 44], [400, 72, 80], [400, 32, 200], [0; 3]] {
            assert!(!check(with(offsets)), "{offsets:?}");
        }
        let mut shuffled = with([88, 32, 40]);
        shuffled.swap(3, 7);
        assert!(!check(shuffled));
    }
}
