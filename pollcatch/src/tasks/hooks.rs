//! What is done through Tokio's public API: its official poll hooks, and `spawn`.

use crate::poll::Kind;
use crate::wrap::CatchPolls;
use std::panic::Location;
use tokio::runtime::Builder;
use tokio::task::JoinHandle;

/// Puts Tokio's own poll hooks on a runtime, in a build with `--cfg tokio_unstable`. In any other it does nothing.
///
/// ```
/// let mut builder = tokio::runtime::Builder::new_multi_thread();
/// pollcatch::instrument(builder.enable_all());
/// let runtime = builder.build()?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// A [`Catcher`](crate::Catcher) times every task without this. The hooks serve where it may not stand in Tokio's task
/// tables, as with `POLLCATCH_TASKS=off`, and where there is no `Catcher`, to record the polls that a sample hits.
///
/// A builder keeps one callback for each hook. To share them, call [`before_poll_hook`](crate::before_poll_hook) and
/// [`after_poll_hook`](crate::after_poll_hook) from your own.
#[cfg_attr(not(tokio_unstable), allow(unused_variables))]
pub fn instrument(builder: &mut Builder) {
    #[cfg(tokio_unstable)]
    {
        use crate::poll::{SETTINGS, Task, after_poll_hook, before_hook, drop_unpaired};
        let is_needed = || !SETTINGS.is_catching() || !matches!(super::STANDING.get(), Some(Ok(())));
        if !is_needed() {
            return;
        }
        super::HAS_HOOKS.store(true, std::sync::atomic::Ordering::Relaxed);
        // A `Catcher` can start or stop between the two.
        thread_local!(static OPEN: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
        builder.on_before_task_poll(move |meta| {
            if is_needed() {
                OPEN.set(OPEN.get().saturating_add(1));
                before_hook(Kind::Task, || Task { id: number(meta.id()), spawned_at: Some(meta.spawned_at()) });
            }
        });
        builder.on_after_task_poll(|_| {
            if OPEN.replace(OPEN.get().saturating_sub(1)) > 0 {
                after_poll_hook();
            }
        });
        // The builder has no getters, but its debug text says which hooks are set.
        if !format!("{builder:?}").contains("before_park: Some(") {
            builder.on_thread_park(|| _ = (OPEN.take() > 0).then(drop_unpaired));
        }
    }
}

/// `tokio::spawn`, for a task whose long polls say where it was spawned even without `--cfg tokio_unstable`.
///
/// # Panics
///
/// Outside a Tokio runtime, as `tokio::spawn` does.
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    tokio::spawn(CatchPolls::new(future, Kind::Wrapped, "", Some(Location::caller())))
}

/// `Id` has no accessor, but it hashes as its number.
#[inline]
pub(super) fn number(id: tokio::task::Id) -> u64 {
    struct Capture(u64);

    impl std::hash::Hasher for Capture {
        fn write(&mut self, _: &[u8]) {}

        fn write_u64(&mut self, number: u64) {
            self.0 = number;
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut capture = Capture(0);
    std::hash::Hash::hash(&id, &mut capture);
    capture.0
}

/// The count of workers, if the calling thread is one of a multi-thread runtime's, and 0 if it is in `block_on`.
///
/// It is called between polls. `None` if the thread runs no runtime of the Tokio that we were built with.
#[cfg(has_tables)]
pub(super) fn workers() -> Option<u32> {
    let handle = tokio::runtime::Handle::try_current().ok()?;
    // A worker's loop is itself a task, and so has an id.
    let is_worker = handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread && super::current_id() != 0;
    Some(if is_worker { handle.metrics().num_workers() as u32 } else { 0 })
}
