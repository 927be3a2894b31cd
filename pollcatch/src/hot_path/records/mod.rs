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
pub(crate) use index::{Index, TaskKey};
pub(crate) use mark::{Mark, MarkCell, MarkState};
pub(crate) use record::{ID_BITS, MarkRef, Record, RecordFlag, get};
pub(crate) use slab::{Spares, all, high_water};

/// The record of a task that has not ended.
#[inline(always)]
pub(crate) fn find(key: TaskKey) -> Option<(u32, &'static Record)> {
    let id = index::RECORD_IDS.get(key);
    let record = get(id).filter(|record| record.key() == Some(key))?;
    Some((id, record))
}

/// Makes a record. `spares` must be the calling thread's. `None` if there is no room.
#[inline(never)]
pub(crate) fn create(key: TaskKey, spares: &Spares) -> Option<(u32, &'static Record)> {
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

/// A mark of this record that is empty. `spares` must be the calling thread's. `None` if there is no room.
#[inline(always)]
pub(crate) fn empty_mark(record: &'static Record, spares: &Spares) -> Option<MarkRef> {
    let mut holder = record;
    for first in (0..Record::MAX_MARKS).step_by(Record::MARKS) {
        if first > 0 {
            holder = holder.overflow().or_else(|| slab::insert_overflow(holder, spares))?;
        }
        if let Some(index) = holder.marks.iter().position(|cell| cell.get().state == MarkState::Empty) {
            return Some(MarkRef { record, cell: &holder.marks[index], index: (first + index) as u8 });
        }
    }
    None
}

/// Frees a task's record, if it has one. The task's memory must not yet be another task's.
#[inline]
pub(crate) fn end(key: TaskKey) {
    if let Some((id, _)) = find(key)
        && index::RECORD_IDS.remove(key, id)
    {
        slab::release(id);
    }
}

/// Frees a child's record. The caller must be the one thread that saw its last waker go.
pub(crate) fn end_child(key: TaskKey, id: u32) {
    // If this fails, the child's next await has already put a new record in its place.
    index::RECORD_IDS.remove(key, id);
    slab::release(id);
}

/// Shows the snapshots that a request is under way, until this is dropped.
#[derive(Debug)]
pub(crate) struct OpenRequest(u32);

impl OpenRequest {
    /// `spares` must be the calling thread's. `None` if there is no room.
    pub(crate) fn new(label: u16, start: crate::clock::Ticks, spares: &Spares) -> Option<OpenRequest> {
        let (id, record) = spares.take()?;
        record.reset(TaskKey::request(label));
        record.polled_at.set(start);
        Some(OpenRequest(id))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        slab::release(self.0);
    }
}

/// Gives the kernel back the memory that a burst of tasks has left unused. One thread at a time calls it.
pub(crate) fn trim() {
    if slab::trim() {
        index::RECORD_IDS.trim();
    }
}
