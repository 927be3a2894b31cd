//! The hooks that go in waker vtables: the one that all tasks share, that of `block_on`, and those of children.
//!
//! A hook gets only the waker's data, and must know whose function to call next. So each patched vtable has an index, and
//! four hooks of its own that pass that index on.
//!
//! A hook changes no waker, with one exception. A clone that stays inside Tokio gets a tag in its data, and the vtable
//! [`TAGGED`]. The tag holds the waker's own data and the index, so nothing that befalls a record can misdirect a wake.

use super::header::TaskHeader;
use crate::hot_path::awaits::{self, Tag, WakerEnd};
use crate::hot_path::records::TaskKey;
use crate::os::stack_position;
use pollcatch_tokio_abi::layout::{COMPLETE, NOTIFIED, RUNNING, STATE};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A `RawWaker`, which is returned in two registers, in an order that is the compiler's to choose.
type RawPair = (usize, usize);

/// A waker vtable, in the order that `waker_order` has proved.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct WakerVtable {
    clone: unsafe fn(usize) -> RawPair,
    wake: unsafe fn(usize),
    wake_by_ref: unsafe fn(usize),
    drop: unsafe fn(usize),
}

impl WakerVtable {
    pub(super) fn words(self) -> [u64; 4] {
        [self.clone as usize, self.wake as usize, self.wake_by_ref as usize, self.drop as usize].map(|word| word as u64)
    }
}

/// What a waker's data points to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wakee {
    Task,
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    Root,
    /// The value in an `Arc`.
    Child,
}

/// A vtable that has been patched.
pub(super) struct Patched {
    pub(super) original: WakerVtable,
    pub(super) wakee: Wakee,
    /// Whether a clone has been seen to raise the word where an `Arc` of an ordinary alignment has its count.
    pub(super) has_arc_count: AtomicBool,
}

/// The most vtables with distinct functions that can be patched. A tag has one byte for the index.
pub(super) const MAX_PATCHED: usize = 256;
/// The tasks' own vtable is patched first.
const TASKS: usize = 0;

/// Each is set before its hooks are put in a vtable.
pub(super) static PATCHED: [OnceLock<Patched>; MAX_PATCHED] = [const { OnceLock::new() }; MAX_PATCHED];

#[inline(always)]
fn patched(index: usize) -> &'static Patched {
    // A hook is reached only through a vtable that it was put in. Otherwise there is nothing to call.
    PATCHED[index % MAX_PATCHED].get().unwrap_or_else(|| std::process::abort())
}

/// The hooks of the vtable whose index has these two hexadecimal digits.
struct Hooks<const HIGH: usize, const LOW: usize>;

// SAFETY, for each of these: it is called as a function of the vtable that it was put in, with a live waker's data.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const HIGH: usize, const LOW: usize> Hooks<HIGH, LOW> {
    const INDEX: usize = HIGH * 16 + LOW;
    const VTABLE: WakerVtable =
        WakerVtable { clone: Self::clone, wake: Self::wake, wake_by_ref: Self::wake_by_ref, drop: Self::drop };

    unsafe fn clone(data: usize) -> RawPair {
        unsafe { clone(data, Self::INDEX, stack_position()) }
    }

    unsafe fn wake(data: usize) {
        unsafe { end(data, Self::INDEX, WakerEnd::Wake, None, stack_position()) }
    }

    unsafe fn wake_by_ref(data: usize) {
        unsafe { end(data, Self::INDEX, WakerEnd::WakeByRef, None, stack_position()) }
    }

    unsafe fn drop(data: usize) {
        unsafe { end(data, Self::INDEX, WakerEnd::Drop, None, 0) }
    }
}

macro_rules! all_hooks {
    ($($high:literal)*) => { [$(all_hooks!($high; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
    ($high:literal; $($low:literal)*) => { [$(Hooks::<$high, $low>::VTABLE),*] };
}

static HOOKS: [[WakerVtable; 16]; 16] = all_hooks!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// The hooks for the vtable with this index.
pub(super) fn hooks(index: usize) -> WakerVtable {
    HOOKS.as_flattened()[index % MAX_PATCHED]
}

/// The data of a tagged waker. From the lowest bit: the record's epoch in the address's three zero bits, the rest of the
/// address, the vtable's index and the mark's.
#[derive(Clone, Copy)]
struct TaggedData(usize);

impl TaggedData {
    #[inline(always)]
    fn new(data: usize, vtable: usize, tag: Tag) -> TaggedData {
        TaggedData(usize::from(tag.epoch % 8) | data | vtable << 48 | usize::from(tag.index) << 56)
    }

    #[inline(always)]
    fn data(self) -> usize {
        self.0 & ((1 << 48) - 8)
    }

    #[inline(always)]
    fn vtable(self) -> usize {
        (self.0 >> 48) % MAX_PATCHED
    }

    #[inline(always)]
    fn tag(self) -> Tag {
        Tag { index: (self.0 >> 56) as u8, epoch: self.0 as u8 % 8 }
    }

    /// # Safety
    ///
    /// As for `end`.
    #[inline(always)]
    unsafe fn end(self, how: WakerEnd, origin: usize) {
        // SAFETY: the caller's promise. A tagged waker holds the reference that a plain one would.
        unsafe { end(self.data(), self.vtable(), how, Some(self.tag()), origin) }
    }
}

// SAFETY, for each of these: it is called with the data of a live waker that has this vtable. A copy gets no tag.
#[allow(clippy::undocumented_unsafe_blocks)]
static TAGGED: WakerVtable = WakerVtable {
    clone: |data| unsafe { clone(TaggedData(data).data(), TaggedData(data).vtable(), 0) },
    wake: |data| unsafe { TaggedData(data).end(WakerEnd::Wake, stack_position()) },
    wake_by_ref: |data| unsafe { TaggedData(data).end(WakerEnd::WakeByRef, stack_position()) },
    drop: |data| unsafe { TaggedData(data).end(WakerEnd::Drop, 0) },
};

/// # Safety
///
/// `data` must be that of a live waker whose wakee is a task.
#[inline(always)]
unsafe fn header(data: usize) -> TaskHeader {
    // SAFETY: such data is the address of the task's header.
    TaskHeader(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(data)) })
}

/// # Safety
///
/// `data` must be that of a live waker with this wakee.
#[inline(always)]
unsafe fn key(data: usize, wakee: Wakee) -> Option<TaskKey> {
    match wakee {
        // SAFETY: the waker keeps the task alive.
        Wakee::Task => unsafe { header(data).vtable()?.key(header(data)) },
        Wakee::Root => TaskKey::root(data as u64),
        Wakee::Child => TaskKey::child(data as u64),
    }
}

/// `origin` is an address in the frame of the vtable's function, or 0 if the clone is no await.
///
/// # Safety
///
/// `data` must be that of a live waker of the vtable with this index.
#[inline(never)]
unsafe fn clone(data: usize, index: usize, origin: usize) -> RawPair {
    let patched = patched(index);
    // SAFETY: the caller's promise. A child's data follows its `Arc`'s counts, so 16 bytes before it are in the allocation.
    let (plain, key) = unsafe {
        let is_unproven = patched.wakee == Wakee::Child && !patched.has_arc_count.load(Relaxed);
        let count = || if is_unproven { crate::os::peek(data - 16) } else { 0 };
        let before = count();
        let plain = (patched.original.clone)(data);
        if count() != before {
            patched.has_arc_count.store(true, Relaxed);
        }
        (plain, key(data, patched.wakee))
    };
    let Some(tag) = key.and_then(|key| awaits::cloned(key, origin, patched.has_arc_count.load(Relaxed))) else {
        return plain;
    };
    let (tagged, vtable) = (TaggedData::new(data, index, tag).0, (&raw const TAGGED).expose_provenance());
    if plain.0 == data { (tagged, vtable) } else { (vtable, tagged) }
}

/// # Safety
///
/// `data` must be that of a live waker of the vtable with this index, which the caller gives up unless it wakes by reference.
#[inline(never)]
unsafe fn end(data: usize, index: usize, how: WakerEnd, tag: Option<Tag>, origin: usize) {
    let Patched { original, wakee, .. } = patched(index);
    // SAFETY: the caller's promise. The waker's reference is passed on last, and nothing is touched after that.
    unsafe {
        if let Some(key) = key(data, *wakee) {
            let is_parked =
                || (*wakee == Wakee::Task).then(|| header(data).word(STATE) & (RUNNING | COMPLETE | NOTIFIED) == 0);
            awaits::ended(key, tag, how, origin, is_parked);
        }
        match how {
            WakerEnd::Wake => (original.wake)(data),
            WakerEnd::WakeByRef => (original.wake_by_ref)(data),
            WakerEnd::Drop => (original.drop)(data),
        }
    }
    if *wakee == Wakee::Child {
        awaits::child_woken();
    }
}

/// One reference to a task, as a waker has.
pub(super) struct TaskRef(TaskHeader);

impl TaskRef {
    /// # Safety
    ///
    /// The task must be alive, and the tasks' waker vtable patched.
    #[inline(always)]
    pub(super) unsafe fn new(task: TaskHeader) -> TaskRef {
        // SAFETY: the caller's promise.
        unsafe { (patched(TASKS).original.clone)(task.address() as usize) };
        TaskRef(task)
    }
}

impl Drop for TaskRef {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the reference is ours to give up.
        unsafe { (patched(TASKS).original.drop)(self.0.address() as usize) }
    }
}
