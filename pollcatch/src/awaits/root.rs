//! Watches the awaits of the future that is given to `block_on`. It is no task, so it gets a waker of ours.

use super::keys::TaskKey;
use super::records::{FLAGS, ROOT_PARKED, ROOT_RUNNING, Record};
use super::wakers::{Polling, Tag, WAKES, cloned, dropped, is_watching, woke};
use crate::clock::Ticks;
use crate::poll;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

/// Every waker of ours holds one count of this. It is aligned as a task is, so that a tag can hold its address.
#[repr(align(128))]
struct Shared {
    /// The one that `block_on` gave, which stays the same.
    waker: Waker,
}

/// For a waker whose data is the address of a `Shared`, and for one whose data is a tag.
static PLAIN: RawWakerVTable = RawWakerVTable::new(clone, wake, wake_by_ref, release);
static TAGGED: RawWakerVTable = RawWakerVTable::new(clone_tagged, wake_tagged, wake_tagged_by_ref, drop_tagged);

unsafe fn clone(shared: *const ()) -> RawWaker {
    // SAFETY: the waker that is being cloned holds a count.
    unsafe { Arc::increment_strong_count(shared.cast::<Shared>()) };
    match cloned(shared.expose_provenance() as u64) {
        Some(Tag(tag)) => RawWaker::new(ptr::without_provenance(tag as usize), &TAGGED),
        None => RawWaker::new(shared, &PLAIN),
    }
}

unsafe fn wake(shared: *const ()) {
    // SAFETY: the waker's count is ours to give up.
    unsafe { Arc::from_raw(shared.cast::<Shared>()) }.waker.wake_by_ref();
}

unsafe fn wake_by_ref(shared: *const ()) {
    // SAFETY: the waker holds a count.
    unsafe { &*shared.cast::<Shared>() }.waker.wake_by_ref();
}

unsafe fn release(shared: *const ()) {
    // SAFETY: the waker's count is ours to give up.
    unsafe { Arc::decrement_strong_count(shared.cast::<Shared>()) };
}

fn untagged(tag: *const ()) -> *const () {
    ptr::with_exposed_provenance(Tag(tag.addr() as u64).task() as usize)
}

unsafe fn clone_tagged(tag: *const ()) -> RawWaker {
    // SAFETY: the waker that is being cloned holds a count.
    unsafe { Arc::increment_strong_count(untagged(tag).cast::<Shared>()) };
    RawWaker::new(tag, &TAGGED)
}

unsafe fn wake_tagged(tag: *const ()) {
    // SAFETY: the waker holds a count, which is ours to give up afterwards.
    unsafe {
        wake_tagged_by_ref(tag);
        release(untagged(tag));
    }
}

unsafe fn wake_tagged_by_ref(tag: *const ()) {
    let is_parked = |(record, _): (&Record, _)| {
        record.task.load(Relaxed) & FLAGS == ROOT_PARKED && record.woken_at.get() == Ticks::ZERO
    };
    woke(Tag(tag.addr() as u64), Tag(tag.addr() as u64).find().is_some_and(is_parked));
    // SAFETY: the waker holds a count.
    unsafe { wake_by_ref(untagged(tag)) };
}

unsafe fn drop_tagged(tag: *const ()) {
    dropped(Tag(tag.addr() as u64));
    // SAFETY: the waker's count is ours to give up.
    unsafe { release(untagged(tag)) };
}

pin_project_lite::pin_project! {
    /// It must be given to `block_on` inside a `CatchPolls`.
    pub(crate) struct Root<F> {
        #[pin]
        future: F,
        shared: Option<Arc<Shared>>,
    }

    impl<F> PinnedDrop for Root<F> {
        fn drop(this: Pin<&mut Self>) {
            this.shared.iter().filter_map(key).for_each(TaskKey::end);
        }
    }
}

fn key(shared: &Arc<Shared>) -> Option<TaskKey> {
    TaskKey::new(Arc::as_ptr(shared).expose_provenance() as u64, size_of::<Shared>() as u32)
}

fn set_state(task: Option<TaskKey>, state: u64) {
    task.and_then(|task| Some((task, task.find()?.1)))
        .inspect(|(task, record)| record.task.store(task.address() | state, Release));
}

impl<F> Root<F> {
    pub(crate) fn new(future: F) -> Root<F> {
        Root { future, shared: None }
    }
}

impl<F: Future> Future for Root<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let slot = poll::own_slot().filter(|slot| is_watching() && slot.start.get() != Ticks::ZERO);
        let Some(slot) = slot else { return this.future.poll(context) };
        let shared = this.shared.get_or_insert_with(|| Arc::new(Shared { waker: context.waker().clone() }));
        let polling = Polling::enter(key(shared), 0, Some(slot));
        set_state(polling.task, ROOT_RUNNING);
        WAKES.set(0);
        // SAFETY: the table's functions keep to a waker's terms. This one borrows our count, and is never dropped.
        let waker = ManuallyDrop::new(unsafe { Waker::new(Arc::as_ptr(shared).cast(), &PLAIN) });
        let polled = this.future.poll(&mut Context::from_waker(&waker));
        set_state(polling.task, ROOT_PARKED);
        polled
    }
}
