//! Everything that touches a Tokio runtime: its hooks, its metrics, and the tasks that find its threads.

use crate::slot::{Kind, SETTINGS, Slot};
use crate::workers::{self, Progress, Runtime};
use crate::wrap::CatchPolls;
use crate::{hooks, lock, os};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::runtime::{Builder, Handle, RuntimeFlavor, RuntimeMetrics};
use tokio::task::JoinHandle;

/// The longest that a probe holds a worker, waiting for the other probes to reach the others.
const RENDEZVOUS: Duration = Duration::from_millis(1);

/// Covers every task of the runtime that this builder builds, once a [`Catcher`](crate::Catcher) runs.
///
/// ```
/// let mut builder = tokio::runtime::Builder::new_multi_thread();
/// pollcatch::instrument(builder.enable_all());
/// let runtime = builder.build()?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// It works on stable Tokio, by watching each worker's progress. With `--cfg tokio_unstable` it also sets the poll
/// hooks, which give exact lengths, task ids and spawn locations. On a multi-thread runtime, the future given to
/// `block_on` runs on no worker: wrap it with [`catch_polls`](crate::FutureExt::catch_polls).
///
/// A builder keeps one callback for each hook. This uses `on_thread_start`, `on_thread_park` and `on_thread_unpark`
/// only if you have not set them, so call it after setting yours. If you need both of the last two, use [`watch`]. To
/// share the poll hooks, call [`before_poll_hook`](crate::before_poll_hook) and
/// [`after_poll_hook`](crate::after_poll_hook) from your own.
pub fn instrument(builder: &mut Builder) {
    instrument_with(builder, || {});
    // A current-thread runtime runs its first tasks before it calls any hook.
    if let Some(slot) = hooks::enrol().filter(|_| Handle::try_current().is_err()) {
        let presumed = Runtime::find_or_add(presumed_identity(slot), || (None, false, 1));
        presumed.wakes_watchdog.store(true, Relaxed);
        presumed.seat(slot, os::Thread::current().id, Some(0));
        SETTINGS.wake();
    }
}

/// `on_start` runs on each thread that the runtime starts.
pub(crate) fn instrument_with(builder: &mut Builder, on_start: impl Fn() + Send + Sync + 'static) {
    static BUILDERS: AtomicU64 = AtomicU64::new(1);
    let binding = BUILDERS.fetch_add(1, Relaxed) << 1;
    let presumed = hooks::slot().or_else(hooks::enrol).map(presumed_identity);
    // The builder has no getters, but its debug text says which hooks are set.
    let described = format!("{builder:?}");
    let is_free = |hook: &str| !described.contains(&format!("{hook}: Some("));
    if is_free("after_start") {
        builder.on_thread_start(move || {
            on_start();
            thread_started(presumed);
        });
    }
    if is_free("before_park") {
        builder.on_thread_park(move || at_rest(binding, presumed, false));
    }
    if is_free("after_unpark") {
        builder.on_thread_unpark(move || at_rest(binding, presumed, true));
    }
    #[cfg(tokio_unstable)]
    {
        use crate::slot::{TASK_HOOKS, Task};
        TASK_HOOKS.store(true, Relaxed);
        builder.on_before_task_poll(|meta| {
            hooks::before(Kind::Task, || Task { id: Task::number(meta.id()), spawned_at: Some(meta.spawned_at()) });
        });
        builder.on_after_task_poll(|_| hooks::after_poll_hook());
    }
}

/// Covers every task of a runtime that someone else built, while a [`Catcher`](crate::Catcher) runs.
///
/// ```
/// # let runtime = tokio::runtime::Runtime::new()?;
/// # runtime.block_on(async {
/// pollcatch::watch(&tokio::runtime::Handle::current());
/// # });
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// It works on stable Tokio, for either flavour, and sees a `LocalSet`'s tasks too. Call it from any thread, any
/// number of times. It does not keep the runtime from shutting down, and lets go of it soon after.
///
/// To find the workers' threads it spawns a brief task for each. Such a runtime cannot wake the watchdog, which
/// therefore stays awake while the service is idle. Prefer [`instrument`] for a runtime that you build.
pub fn watch(handle: &Handle) {
    if asprof::is_forked_child() || !cfg!(target_os = "linux") {
        // That says so, if a `Catcher` was running before the fork.
        hooks::enrol();
        return;
    }
    if !SETTINGS.is_catching() {
        workers::sweep();
    }
    let runtime = register(handle);
    // The runtime's own thread may be about to block, before any probe could run.
    let is_inside =
        !runtime.is_multi_thread && Handle::try_current().is_ok_and(|current| identity(&current) == runtime.identity);
    if is_inside && lock(&runtime.seating).seats[0].is_none() {
        seat_this_thread(&runtime);
    }
    if SETTINGS.is_catching() {
        if !runtime.is_fully_seated() {
            runtime.probe(handle.metrics().num_workers());
        }
        SETTINGS.wake();
    }
}

/// Seats the calling thread, which is about to call `block_on` on a runtime that `instrument_with` has hooked.
pub(crate) fn before_block_on(handle: &Handle) {
    if handle.runtime_flavor() == RuntimeFlavor::CurrentThread && hooks::enrol().is_some() {
        let runtime = register(handle);
        runtime.wakes_watchdog.store(true, Relaxed);
        seat_this_thread(&runtime);
    }
}

/// `tokio::spawn`, for a task whose polls are timed exactly even without `--cfg tokio_unstable`.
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

/// A handle is a flavour and a pointer. `Handle::id` says the same, but not on every version that is supported.
fn identity(handle: &Handle) -> [usize; 2] {
    os::leading_words(handle)
}

fn presumed_identity(slot: &Slot) -> [usize; 2] {
    [usize::MAX, slot.index]
}

fn register(handle: &Handle) -> Arc<Runtime> {
    Runtime::find_or_add(identity(handle), || {
        let (metrics, is_multi_thread) = (handle.metrics(), handle.runtime_flavor() == RuntimeFlavor::MultiThread);
        let workers = metrics.num_workers();
        (Some(Box::new(Metrics { handle: handle.clone(), metrics })), is_multi_thread, workers)
    })
}

/// The current runtime, as seen from one of its hooks. The thread that was presumed to run it no longer is.
fn register_current(presumed: Option<[usize; 2]>) -> Option<Arc<Runtime>> {
    let runtime = register(&Handle::try_current().ok().filter(|_| asprof::is_loaded() && SETTINGS.is_catching())?);
    workers::all().iter().filter(|other| Some(other.identity) == presumed).for_each(|presumed| presumed.close());
    SETTINGS.wake_if_asleep();
    Some(runtime)
}

/// `tokio::runtime::worker_index`, where Tokio has it. A name from the inner block hides one from the outer.
#[allow(unused_imports, dead_code)]
fn worker_index() -> Option<usize> {
    mod older {
        pub(super) fn worker_index() -> Option<usize> {
            None
        }
    }
    use older::*;
    {
        use tokio::runtime::*;
        worker_index()
    }
}

fn seat_this_thread(runtime: &Runtime) -> bool {
    let index = if runtime.is_multi_thread { worker_index() } else { Some(0) };
    hooks::enrol().is_some_and(|slot| runtime.seat(slot, os::Thread::current().id, index))
}

/// A worker may run a task before it first parks. The first threads that a runtime starts are its workers.
fn thread_started(presumed: Option<[usize; 2]>) {
    let is_multi_thread =
        Handle::try_current().is_ok_and(|handle| handle.runtime_flavor() == RuntimeFlavor::MultiThread);
    let Some(runtime) = is_multi_thread.then(|| register_current(presumed)).flatten() else { return };
    let mut seating = lock(&runtime.seating);
    seating.threads_started += 1;
    let is_worker = seating.threads_started <= seating.seats.len() && seating.seats.iter().any(Option::is_none);
    drop(seating);
    if let Some(slot) = is_worker.then(hooks::enrol).flatten() {
        runtime.admit(slot, os::Thread::current().id);
    }
}

/// A worker is parking or unparking. A slot's binding is its builder's, with the lowest bit set on a multi-thread runtime.
#[inline]
fn at_rest(binding: u64, presumed: Option<[usize; 2]>, is_unparking: bool) {
    if !SETTINGS.is_catching() {
        return;
    }
    let bound = hooks::slot().map_or(0, |slot| slot.binding.load(Relaxed));
    hooks::between_polls(bound == binding | 1);
    if bound & !1 != binding {
        bind(binding, presumed, is_unparking);
    }
    SETTINGS.wake_if_asleep();
}

#[cold]
fn bind(binding: u64, presumed: Option<[usize; 2]>, is_unparking: bool) {
    let Some((slot, runtime)) = hooks::enrol().zip(register_current(presumed)) else { return };
    let is_seated = seat_this_thread(&runtime);
    runtime.wakes_watchdog.fetch_or(is_unparking, Relaxed);
    // Until the unpark hook has been seen to run, the next hook comes here again.
    if is_seated && (is_unparking || runtime.wakes_watchdog.load(Relaxed) || PARKS_ALONE.replace(true)) {
        PARKS_ALONE.set(false);
        slot.binding.store(binding | u64::from(runtime.is_multi_thread), Relaxed);
    }
}

thread_local!(static PARKS_ALONE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

struct Metrics {
    handle: Handle,
    metrics: RuntimeMetrics,
}

impl Progress for Metrics {
    fn read(&self, worker: usize) -> (u64, Duration) {
        (self.metrics.worker_park_unpark_count(worker), self.metrics.worker_total_busy_duration(worker))
    }

    fn probe(&self, runtime: &Arc<Runtime>, count: usize) {
        for _ in 0..count {
            let probe = Probe { runtime: Arc::downgrade(runtime), has_run: false };
            self.handle.spawn(async move { probe.run(count > 1) });
        }
    }
}

struct Probe {
    /// Weak, since the runtime holds the probe.
    runtime: std::sync::Weak<Runtime>,
    has_run: bool,
}

impl Probe {
    fn run(mut self, meets_others: bool) {
        self.has_run = true;
        hooks::disown_poll();
        let Some(runtime) = self.runtime.upgrade().filter(|runtime| !runtime.is_closed.load(Relaxed)) else { return };
        seat_this_thread(&runtime);
        SETTINGS.wake_if_asleep();
        let start = Instant::now();
        while meets_others
            && !runtime.is_fully_seated()
            && runtime.probes_out.load(Relaxed) > 1
            && start.elapsed() < RENDEZVOUS
        {
            std::thread::sleep(RENDEZVOUS / 10);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.upgrade() {
            runtime.probes_out.fetch_sub(1, Relaxed);
            if !self.has_run && !asprof::is_forked_child() {
                runtime.close();
            }
        }
    }
}
