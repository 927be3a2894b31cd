//! Everything that touches Tokio's task hooks, which are unstable.

use crate::CatchPolls;
use crate::slot::Kind;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use tokio::runtime::Builder;
use tokio::task::JoinHandle;

/// Puts the poll hooks on a runtime, so that each task's polls are seen, with its id and spawn location.
///
/// Tokio has these hooks only under `--cfg tokio_unstable`; without that, this warns once. They do not see the future
/// given to `block_on` or a `LocalSet`'s tasks: wrap those with [`catch_polls`](crate::FutureExt::catch_polls).
///
/// A builder keeps one callback for each hook. To share them with another tool, call
/// [`before_poll_hook`](crate::before_poll_hook) and [`after_poll_hook`](crate::after_poll_hook) from its callbacks.
pub fn instrument(builder: &mut Builder) {
    #[cfg(tokio_unstable)]
    {
        use crate::slot::{TASK_HOOKS, Task};
        TASK_HOOKS.store(true, std::sync::atomic::Ordering::Relaxed);
        builder.on_before_task_poll(|meta| {
            crate::hooks::before(Kind::Task, || Task { id: number(meta.id()), spawned_at: Some(meta.spawned_at()) });
        });
        builder.on_after_task_poll(|_| crate::after_poll_hook());
    }
    #[cfg(not(tokio_unstable))]
    {
        let _ = builder;
        crate::warn::warn_once!(
            "tasks from `tokio::spawn` are not covered, only the root future of `#[pollcatch::main]`, `catch_polls` and \
             `pollcatch::spawn`. To cover them all, build with RUSTFLAGS=\"--cfg tokio_unstable\""
        );
    }
}

/// `tokio::spawn`, for a task whose polls are seen even without `--cfg tokio_unstable`.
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

/// The id of the task being polled, or 0.
#[inline]
pub(crate) fn current_task_id() -> u64 {
    tokio::task::try_id().map_or(0, number)
}

/// `Id` has no accessor, but it hashes as its number.
#[inline]
fn number(id: tokio::task::Id) -> u64 {
    struct Capture(u64);

    impl Hasher for Capture {
        fn write(&mut self, _: &[u8]) {}

        fn write_u64(&mut self, number: u64) {
            self.0 = number;
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut capture = Capture(0);
    id.hash(&mut capture);
    capture.finish()
}

/// Called from a task hook. `block_in_place` has no hook, and is often inlined out of the stack, but it shows in the
/// runtime's metrics: another thread takes over the worker.
#[cfg(tokio_unstable)]
pub(crate) fn is_worker() -> Option<crate::slot::IsWorker> {
    // Holding the metrics keeps the runtime's memory. A multi-thread runtime's threads end with it; others do not.
    let is_multi_thread =
        |runtime: &tokio::runtime::Handle| runtime.runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread;
    let metrics = tokio::runtime::Handle::try_current().ok().filter(is_multi_thread)?.metrics();
    let thread = Some(std::thread::current().id());
    Some(Box::new(move || (0..metrics.num_workers()).any(|worker| metrics.worker_thread_id(worker) == thread)))
}
