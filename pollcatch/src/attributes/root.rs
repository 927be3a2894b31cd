//! Watches the awaits of the future that is given to `block_on`. That future is no task, and has a waker of another type.

use crate::clock::Ticks;
use crate::hot_path::SETTINGS;
use crate::hot_path::awaits::{self, Polling};
use crate::hot_path::records::{self, RecordFlag, TaskKey};
use crate::hot_path::slots;
use crate::patch;
use std::pin::Pin;
use std::task::{Context, Poll};

pin_project_lite::pin_project! {
    /// It must be given to `block_on` inside a `CatchPolls`. Its future gets `block_on`'s own waker.
    pub(super) struct Root<F> {
        #[pin]
        future: F,
        key: Option<TaskKey>,
    }

    impl<F> PinnedDrop for Root<F> {
        fn drop(this: Pin<&mut Self>) {
            if let Some(key) = this.key {
                records::end(key);
            }
        }
    }
}

impl<F> Root<F> {
    pub(super) fn new(future: F, key: Option<TaskKey>) -> Root<F> {
        Root { future, key }
    }
}

/// Hooks the waker that `block_on` gave, and returns the key for a [`Root`]. It is always ready.
pub(super) async fn root_key() -> Option<TaskKey> {
    let hook = |context: &mut Context<'_>| {
        Poll::Ready(if SETTINGS.is_watching_awaits() { patch::hook_root(context.waker()) } else { None })
    };
    std::future::poll_fn(hook).await
}

impl<F: Future> Future for Root<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let slot = slots::own().filter(|slot| slot.start.get() != Ticks::ZERO);
        // A root belongs to no runtime. Its thread gives it a number, so that a test can tell its own root from others.
        let runtime = slot.map_or(0, |slot| slot.root_number());
        let polling = Polling::enter(*this.key, runtime.into(), 0, slot);
        if let Some(record) = polling.record {
            record.set(RecordFlag::Running, true);
        }
        awaits::take_wakes();
        // If the optimiser saw which vtable this waker has, it would call that vtable's functions and not our hooks.
        let polled = this.future.poll(std::hint::black_box(context));
        if let Some(record) = polling.record {
            record.set(RecordFlag::Running, false);
        }
        polled
    }
}
