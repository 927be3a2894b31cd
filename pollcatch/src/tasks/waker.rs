//! Stands in for `clone` in the one table that all tasks' wakers share, and gives each clone a table of our own.
//!
//! Such a clone holds the count that Tokio's would, and passes each use on to Tokio's own function. `will_wake` is then
//! false, which its terms allow. So a pending future clones the waker again in each poll, and says where it waits.

use super::layout::{COMPLETE, Header, NOTIFIED, RUNNING, STATE};
use super::tables;
use crate::awaits::{self, Tag};
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{RawWaker, RawWakerVTable};

/// A `RawWaker`, which is returned in two registers, in an order that is the compiler's to choose.
type Pair = (usize, usize);
type Clone = unsafe fn(usize) -> Pair;
type Use = unsafe fn(usize);

/// The places of a waker's functions in its table.
const CLONE: usize = 0;
const WAKE: usize = 1;
const WAKE_BY_REF: usize = 2;
const DROP: usize = 3;

static ORIGINALS: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

#[repr(C)]
struct Table(Clone, Use, Use, Use);

static TAGGED: Table = Table(clone_tagged, wake, wake_by_ref, release);

/// Whether this compiler keeps a waker's functions in the order that they are declared in.
pub(super) fn is_in_order() -> bool {
    fn cloned(data: *const ()) -> RawWaker {
        RawWaker::new(data, &TABLE)
    }
    // Each differs, so that they are not merged.
    static TABLE: RawWakerVTable = RawWakerVTable::new(cloned, |_| note(WAKE), |_| note(WAKE_BY_REF), |_| note(DROP));
    static CALLED: AtomicUsize = AtomicUsize::new(0);
    fn note(place: usize) {
        CALLED.store(place, Relaxed);
    }

    // SAFETY: the table is four pointers to functions. Those that are called take a word and ignore it.
    size_of::<RawWakerVTable>() == size_of::<Table>()
        && [WAKE, WAKE_BY_REF, DROP].into_iter().all(|place| unsafe {
            CALLED.store(CLONE, Relaxed);
            (&raw const TABLE).cast::<Use>().add(place).read_volatile()(0);
            CALLED.load(Relaxed) == place
        })
}

/// # Safety
///
/// `table` must be Tokio's waker table, with its functions in order, in an object that is never unloaded.
pub(super) unsafe fn stand_in(table: u64) -> Result<(), String> {
    // SAFETY: the caller's promise. The originals are stored before anything can need them.
    unsafe {
        let original = |place: usize| (table as *const usize).add(place).read_volatile();
        ORIGINALS.iter().enumerate().for_each(|(place, function)| function.store(original(place), Release));
        tables::replace(&[(table + 8 * CLONE as u64, clone as Clone as usize as u64)]).map(drop)
    }
}

/// # Safety
///
/// `place` must not be `CLONE`, and the caller must keep to that function's terms for the task.
#[inline(always)]
unsafe fn pass_on(place: usize, task: u64) {
    // SAFETY: the caller's promise. No waker of ours exists before the originals are stored.
    unsafe { transmute::<usize, Use>(ORIGINALS[place].load(Acquire))(task as usize) }
}

/// # Safety
///
/// The task must be alive.
#[inline(always)]
unsafe fn clone_original(task: usize) -> Pair {
    // SAFETY: as for `pass_on`.
    unsafe { transmute::<usize, Clone>(ORIGINALS[CLONE].load(Acquire))(task) }
}

#[inline(always)]
fn tagged(tag: Tag, is_data_first: bool) -> Pair {
    let (data, table) = (tag.0 as usize, (&raw const TAGGED).expose_provenance());
    if is_data_first { (data, table) } else { (table, data) }
}

unsafe fn clone(task: usize) -> Pair {
    // SAFETY: Tokio's waker is being cloned, and this is its data.
    let plain = unsafe { clone_original(task) };
    let Some(tag) = awaits::cloned(task as u64) else { return plain };
    tagged(tag, plain.0 == task)
}

/// A count of a task, as a waker has.
pub(super) struct Held(Header);

impl Held {
    /// # Safety
    ///
    /// The task must be alive, and the wakers' table stood in.
    #[inline(always)]
    pub(super) unsafe fn new(task: Header) -> Held {
        // SAFETY: the caller's promise.
        unsafe { clone_original(task.address() as usize) };
        Held(task)
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the count is ours to give up.
        unsafe { pass_on(DROP, self.0.address()) }
    }
}

// In the rest, the waker holds a count of the task whose address is in its tag.

unsafe fn clone_tagged(tag: usize) -> Pair {
    let tag = Tag(tag as u64);
    // SAFETY: see above.
    tagged(tag, unsafe { clone_original(tag.task() as usize) }.0 as u64 == tag.task())
}

#[inline(always)]
unsafe fn wake_with(place: usize, tag: Tag) {
    let task = tag.task();
    // SAFETY: see above. The waker's count is passed on if it is used up, and nothing is touched after that.
    unsafe {
        let state = Header(NonNull::new_unchecked(ptr::with_exposed_provenance_mut(task as usize))).word(STATE);
        awaits::woke(tag, state & (RUNNING | COMPLETE | NOTIFIED) == 0);
        pass_on(place, task);
    }
}

unsafe fn wake(tag: usize) {
    // SAFETY: see above.
    unsafe { wake_with(WAKE, Tag(tag as u64)) }
}

unsafe fn wake_by_ref(tag: usize) {
    // SAFETY: see above.
    unsafe { wake_with(WAKE_BY_REF, Tag(tag as u64)) }
}

unsafe fn release(tag: usize) {
    let tag = Tag(tag as u64);
    awaits::dropped(tag);
    // SAFETY: see above. The waker's count is passed on, and nothing is touched after that.
    unsafe { pass_on(DROP, tag.task()) }
}
