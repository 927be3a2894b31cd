//! What is kept for each task that has been polled and has not ended.
//!
//! A [`Record`] has a [`Mark`] for each of the task's awaits, and [`Counts`] of its wakers. `slab` hands records
//! out, and `index` leads from a task's address to its record. None of it takes a lock or uses the program's allocator.

mod counts;
mod index;
mod mark;
#[allow(unsafe_code)]
mod record;
mod slab;

pub(crate) use counts::Counts;
pub(crate) use index::{Index, Key};
pub(crate) use mark::{Mark, MarkCell, MarkState};
pub(crate) use record::{ID_BITS, Record, RecordFlag, get};
pub(crate) use slab::{Spares, all, high_water, insert_overflow};

/// The record of a task that has not ended.
#[inline(always)]
pub(crate) fn find(key: Key) -> Option<(u32, &'static Record)> {
    let id = index::RECORD_IDS.get(key);
    let record = get(id).filter(|record| record.key() == Some(key))?;
    Some((id, record))
}

/// Makes a record. `spares` must be the calling thread's. `None` if there is no room.
#[inline(never)]
pub(crate) fn create(key: Key, spares: &Spares) -> Option<(u32, &'static Record)> {
    if let Some((id, record)) = spares.take() {
        record.reset(key);
        if index::RECORD_IDS.insert(key, id) {
            return Some((id, record));
        }
        slab::release(id);
    }
    super::limits::reached(pollcatch_format::Limit::Tasks);
    None
}

/// Frees a task's record, if it has one. The task's memory must not yet be another task's.
#[inline]
pub(crate) fn end(key: Key) {
    if let Some((id, _)) = find(key)
        && index::RECORD_IDS.remove(key, id)
    {
        slab::release(id);
    }
}

/// Frees a child's record. The caller must be the one thread that saw its last waker go.
pub(crate) fn end_child(key: Key, id: u32) {
    // If this fails, the child's next await has already put a new record in its place.
    index::RECORD_IDS.remove(key, id);
    slab::release(id);
}

/// Gives the kernel back the memory that a burst of tasks has left unused. One thread at a time calls it.
pub(crate) fn trim() {
    if slab::trim() {
        index::RECORD_IDS.trim();
    }
}
