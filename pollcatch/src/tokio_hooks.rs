//! What is done through Tokio's public API: its official poll hooks, and `spawn`.

use crate::hot_path::PollKind;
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
/// A [`Catcher`](crate::Catcher) times every task without this. The hooks serve where it may not patch Tokio's task
/// vtables, as with `POLLCATCH_TASKS=off`, and where there is no `Catcher`, to record the polls that a sample hits.
///
/// A builder keeps one callback for each hook. To share them, call [`before_poll_hook`](crate::before_poll_hook) and
/// [`after_poll_hook`](crate::after_poll_hook) from your own.
#[cfg_attr(not(tokio_unstable), allow(unused_variables))]
pub fn instrument(builder: &mut Builder) {
    #[cfg(tokio_unstable)]
    {
        use crate::hot_path::polls::{after_poll_hook, before_hook, drop_unpaired};
        use crate::hot_path::{SETTINGS, Task};
        use crate::patch;
        let is_needed = || !SETTINGS.is_catching() || !patch::are_tasks_hooked();
        if !is_needed() {
            return;
        }
        crate::state::HAS_OFFICIAL_HOOKS.store(true, std::sync::atomic::Ordering::Relaxed);
        // A `Catcher` can start or stop between the two.
        thread_local!(static OPEN: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
        builder.on_before_task_poll(move |meta| {
            if is_needed() {
                OPEN.set(OPEN.get().saturating_add(1));
                before_hook(PollKind::Task, || Task {
                    id: patch::id_number(meta.id()),
                    spawned_at: Some(meta.spawned_at()),
                });
            }
        });
        builder.on_after_task_poll(|_| {
            if OPEN.replace(OPEN.get().saturating_sub(1)) > 0 {
                after_poll_hook();
            }
        });
        // The builder has no getters, but its debug text says which hooks are set.
        if !format!("{builder:?}").contains("before_park: Some(") {
            builder.on_thread_park(|| {
                if OPEN.take() > 0 {
                    drop_unpaired();
                }
            });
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
    tokio::spawn(CatchPolls::new(future, PollKind::Wrapped, "", Some(Location::caller())))
}
