//! Reads a live task's header, and finds what its vtable held before we patched it.

use crate::hot_path::records::TaskKey;
use pollcatch_tokio_abi::layout::{VTABLE, WORKER_FIELDS, WORKER_FIELDS_LEN};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// The address of a task.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub(super) struct TaskHeader(pub(super) NonNull<u8>);

impl TaskHeader {
    #[inline(always)]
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

    /// `None` if its vtable is not one that we patched.
    ///
    /// # Safety
    ///
    /// The task must be alive.
    #[inline(always)]
    pub(super) unsafe fn vtable(self) -> Option<&'static TaskVtable> {
        // SAFETY: the caller's promise.
        TaskVtable::at(unsafe { self.word(VTABLE) })
    }
}

/// What a task vtable held before we patched it.
#[derive(Clone, Copy)]
pub(super) struct TaskVtable {
    /// The vtable's address.
    pub(super) address: u64,
    pub(super) poll: unsafe fn(TaskHeader),
    pub(super) shutdown: unsafe fn(TaskHeader),
    pub(super) try_read_output: unsafe fn(TaskHeader, *mut (), &Waker),
    pub(super) id_offset: u32,
    pub(super) scheduler_offset: u32,
    /// 0 if its tasks have no spawn location.
    pub(super) location_offset: u32,
    /// The bytes of a task up to its trailer.
    pub(super) len: u32,
}

/// An open hash table, by address. It is a power of two long, and mostly empty.
static ORIGINALS: OnceLock<Box<[Option<TaskVtable>]>> = OnceLock::new();

#[inline(always)]
fn first_index(address: u64) -> usize {
    (crate::hash::spread(address) >> 32) as usize
}

impl TaskVtable {
    /// Only the first call has any effect.
    pub(super) fn keep(originals: Vec<TaskVtable>) {
        let mut all = vec![None; (4 * originals.len()).next_power_of_two()];
        for original in originals {
            let mut index = first_index(original.address) % all.len();
            while all[index].is_some() {
                index = (index + 1) % all.len();
            }
            all[index] = Some(original);
        }
        ORIGINALS.get_or_init(|| all.into());
    }

    #[inline(always)]
    pub(super) fn at(address: u64) -> Option<&'static TaskVtable> {
        let (all, mut index) = (ORIGINALS.get()?, first_index(address));
        loop {
            let original = all.get(index & (all.len() - 1))?.as_ref()?;
            if original.address == address {
                return Some(original);
            }
            index += 1;
        }
    }

    #[inline(always)]
    pub(super) fn key(&self, task: TaskHeader) -> Option<TaskKey> {
        TaskKey::task(task.address(), self.len)
    }
}

/// Whether a blocking job whose closure starts with this word is the loop of a worker of this scheduler.
pub(crate) fn is_worker_of(closure: u64, scheduler: u64) -> bool {
    if closure == 0 || !closure.is_multiple_of(8) {
        return false;
    }
    let fields = crate::os::read_array_somehow::<WORKER_FIELDS_LEN>(closure.wrapping_add(WORKER_FIELDS));
    fields.is_some_and(|fields| fields.as_chunks().0.contains(&scheduler.to_ne_bytes()))
}
