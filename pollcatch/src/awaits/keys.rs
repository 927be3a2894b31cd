//! Leads from a task's address to its record with no lock, through a table like the kernel's page tables.

use super::limits::reached;
use super::records::{Record, Spares};
use crate::os::Lazy;
use pollcatch_report::waits::Limit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub(super) const ADDRESS_BITS: u32 = 48;
/// A task is aligned to 2 to the power of this.
const ALIGNMENT_BITS: u32 = 7;
/// Large tasks lie far apart, so each of this many sizes has its own coarser entries.
const SIZES: u32 = 16;
const LEVEL_BITS: u32 = 14;

type Level<T> = [T; 1 << LEVEL_BITS];

/// A word for each place in memory where a task may be. It is mapped only where tasks have been.
pub(super) struct Entries(Level<Lazy<Level<Lazy<Level<AtomicU32>>>>>);

static RECORD_IDS: Entries = Entries::new();

impl Entries {
    pub(super) const fn new() -> Entries {
        Entries([const { Lazy::new() }; 1 << LEVEL_BITS])
    }

    /// The word is 0 until it is set. With `map`, `None` only if memory is short.
    #[inline(always)]
    pub(super) fn get(&self, key: TaskKey, map: bool) -> Option<&'static AtomicU32> {
        // The leading one keeps the sizes apart.
        let index = (key.address() | 1 << ADDRESS_BITS) >> (ALIGNMENT_BITS + key.0 as u32 % SIZES);
        let part = |level: u32| (index >> (level * LEVEL_BITS)) as usize % (1 << LEVEL_BITS);
        let middle = &if map { self.0[part(2)].get_or_map() } else { self.0[part(2)].get() }?[part(1)];
        Some(&if map { middle.get_or_map() } else { middle.get() }?[part(0)])
    }
}

/// Tells a task, or a blocking job, from every other that is alive. It is the address, with the size in its low bits.
#[derive(Clone, Copy)]
pub(crate) struct TaskKey(pub(super) u64);

impl TaskKey {
    /// For one that has at least `len` bytes at this address. `None` if a waker's data could not hold the address.
    #[inline(always)]
    pub(crate) fn new(address: u64, len: u32) -> Option<TaskKey> {
        let size = (len >> ALIGNMENT_BITS | 1).ilog2().min(SIZES - 1);
        (TaskKey(address).address() == address).then_some(TaskKey(address | u64::from(size))).or_else(out_of_room)
    }

    #[inline(always)]
    pub(super) fn address(self) -> u64 {
        self.0 & ((1 << ADDRESS_BITS) - (1 << ALIGNMENT_BITS))
    }

    /// The task's record and its id, unless the task has ended.
    #[inline(always)]
    pub(super) fn find(self) -> Option<(u32, &'static Record)> {
        let id = RECORD_IDS.get(self, false)?.load(Acquire);
        Some((id, Record::get(id)?))
    }

    /// The same, made if this is the task's first poll.
    #[inline(always)]
    pub(super) fn record(self, spares: &'static Spares) -> Option<(u32, &'static Record)> {
        self.find().or_else(|| self.first_record(spares))
    }

    #[inline(never)]
    fn first_record(self, spares: &'static Spares) -> Option<(u32, &'static Record)> {
        let entry = RECORD_IDS.get(self, true).or_else(out_of_room)?;
        Record::take(self.address(), spares).inspect(|&(id, _)| entry.store(id, Release)).or_else(out_of_room)
    }

    /// Gives the task's record back. Its memory must not yet be another task's.
    pub(crate) fn end(self) {
        let entry = RECORD_IDS.get(self, false).filter(|entry| entry.load(Acquire) != 0);
        entry.inspect(|entry| Record::give_back(entry.swap(0, AcqRel)));
    }

    /// When its last poll began, if it has a record.
    #[inline(always)]
    pub(crate) fn polled_at(self) -> Option<crate::clock::Ticks> {
        self.find().map(|(_, record)| record.polled_at.get())
    }
}

#[cold]
fn out_of_room<T>() -> Option<T> {
    reached(Limit::Tasks);
    None
}
