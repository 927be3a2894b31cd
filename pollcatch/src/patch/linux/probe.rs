//! Checks each fact of `pollcatch_tokio_abi::layout` on tasks of our own, before anything of the program's is written.

use super::header::TaskHeader;
use super::task_hooks::{LAST_PASSED_ON, closure_word};
use crate::patch::ids::id_number;
use pollcatch_tokio_abi::layout::*;
use std::future::poll_fn;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

/// A future lies within this many bytes of its task's header.
const NEAR: u64 = 1024;

/// A copy of our task's vtable in which each function is a spy, then the functions that those pass the call on to.
static SPIES: [AtomicU64; VTABLE_LEN + 1] = [const { AtomicU64::new(0) }; VTABLE_LEN + 1];
static ORIGINALS: [AtomicU64; FUNCTIONS] = [const { AtomicU64::new(0) }; FUNCTIONS];
/// The index of the spy that was called last.
static LAST_SPY: AtomicU64 = AtomicU64::new(u64::MAX);

type SpyFn = unsafe fn(usize, usize, usize);

/// It needs to know nothing of which function it stands for: each takes up to three pointers and returns nothing.
unsafe fn spy<const INDEX: usize>(first: usize, second: usize, third: usize) {
    LAST_SPY.store(INDEX as u64, Relaxed);
    // SAFETY: this is the function that the caller meant to call, and it gets the registers that the caller filled.
    unsafe { std::mem::transmute::<u64, SpyFn>(ORIGINALS[INDEX].load(Relaxed))(first, second, third) }
}

/// What our task saw in its last poll.
#[derive(Default)]
struct LastPoll {
    waker: Option<Waker>,
    future: u64,
    state: u64,
    spy: u64,
}

/// A task that waits at its first poll, and ends at its second.
struct ProbeTask {
    handle: JoinHandle<()>,
    line: u32,
    seen: Arc<Mutex<LastPoll>>,
}

impl ProbeTask {
    /// Returns after the first poll.
    fn start(runtime: &Runtime) -> ProbeTask {
        let seen = Arc::new(Mutex::new(LastPoll::default()));
        let (its, mut is_first) = (Arc::clone(&seen), true);
        let future = poll_fn(move |context| {
            let mut seen = crate::sync::lock(&its);
            if std::mem::take(&mut is_first) {
                (seen.waker, seen.future) = (Some(context.waker().clone()), (&raw const is_first).addr() as u64);
                return Poll::Pending;
            }
            // SAFETY: only `check` wakes the task, once it has found that its waker's data is its header.
            seen.state = unsafe { context.waker().data().cast::<u64>().read_volatile() };
            seen.spy = LAST_SPY.load(Relaxed);
            Poll::Ready(())
        });
        let (handle, line) = (runtime.spawn(future), line!());
        run_tasks(runtime);
        ProbeTask { handle, line, seen }
    }
}

fn run_tasks(runtime: &Runtime) {
    runtime.block_on(tokio::task::yield_now());
}

fn ensure(is_so: bool, what: &str) -> Result<(), String> {
    if is_so { Ok(()) } else { Err(unknown(what)) }
}

fn unknown(what: &str) -> String {
    format!("this build of Tokio has a layout that we do not know ({what})")
}

/// A `JoinHandle` is a pointer to its task's header.
fn pointer_of<T>(handle: &JoinHandle<T>) -> Option<TaskHeader> {
    // SAFETY: it is one word, and a pointer has no padding.
    let word = (size_of_val(handle) == 8).then(|| unsafe { std::mem::transmute_copy::<_, *mut u8>(handle) });
    word.and_then(NonNull::new).map(TaskHeader)
}

/// A private runtime. It must live on a thread of its own, since the caller may be inside another.
pub(super) struct Prober(Runtime);

impl Prober {
    pub(super) fn new() -> Result<Prober, String> {
        let runtime = Builder::new_current_thread().thread_name("pollcatch-probe").build();
        runtime.map(Prober).map_err(|error| format!("a runtime to check Tokio's layout on could not be built: {error}"))
    }

    /// `vtables` are the addresses of all that have the shape of one. Returns the address of the wakers' vtable.
    pub(super) fn check(&self, vtables: &[u64]) -> Result<u64, String> {
        let ProbeTask { mut handle, line, seen } = ProbeTask::start(&self.0);
        let LastPoll { waker, future, .. } = std::mem::take(&mut *crate::sync::lock(&seen));
        let (Some(waker), Some(header)) = (waker, pointer_of(&handle)) else { return Err(unknown("the first poll")) };
        let len = future.wrapping_sub(header.address());
        let is_header = waker.data().cast() == header.0.as_ptr().cast_const() && header.address() % TASK_ALIGNMENT == 0;
        ensure(is_header && (OWNER + 8..NEAR).contains(&len), "the header's address")?;
        let word = |offset: u64| match offset.is_multiple_of(8) && offset < len {
            // SAFETY: the handle keeps the task alive, and the word lies between its start and its future.
            true => unsafe { header.word(offset) },
            false => 0,
        };
        let (vtable, state) = (word(VTABLE), || word(STATE) & (RUNNING | COMPLETE | NOTIFIED));
        ensure(vtables.contains(&vtable), "the shape of a vtable")?;
        let words = VTABLE_LEN + usize::from(cfg!(tokio_unstable));
        // SAFETY: the scan found a vtable there, in the object that holds this code. The flag gives it one more word.
        let entry_of = |vtable: u64, index: usize| unsafe { (vtable as *const u64).add(index).read_volatile() };
        let entry = |index: usize| if index < words { entry_of(vtable, index) } else { 0 };
        if vtables.len() > 1 && vtables.iter().all(|&other| entry_of(other, POLL) == entry(POLL)) {
            return Err("another copy of pollcatch in this program times them".into());
        }
        ensure(word(entry(ID_OFFSET)) == id_number(handle.id()), "the task's id")?;
        ensure(word(OWNER) != 0 && state() == 0, "the header's fields")?;
        if cfg!(tokio_unstable) {
            let location = word(entry(LOCATION_OFFSET));
            let last = location.saturating_add(size_of::<std::panic::Location<'_>>() as u64 - 1);
            let is_mapped = asprof_sys::objects::holding(vtable).is_some_and(|ours| {
                ours.segments(libc::PT_LOAD, libc::PF_R).any(|part| part.contains(&location) && part.contains(&last))
            });
            // SAFETY: all of it is in the object that holds this code, and only a id_number is read there.
            let is_ours = is_mapped
                && location % 8 == 0
                && unsafe { (*(location as *const std::panic::Location<'_>)).line() == line };
            ensure(is_ours, "the spawn location")?;
        }

        // Nothing but behaviour shows which function is which. Only our own task is pointed at the spies.
        let spies: [SpyFn; FUNCTIONS] = [spy::<0>, spy::<1>, spy::<2>, spy::<3>, spy::<4>, spy::<5>, spy::<6>];
        for (index, original) in ORIGINALS.iter().enumerate() {
            original.store(entry(index), Relaxed);
        }
        for (index, word) in SPIES.iter().enumerate() {
            word.store(spies.get(index).map_or_else(|| entry(index), |&spy| spy as usize as u64), Relaxed);
        }
        // SAFETY: that word points to the task's vtable, and the copy does all that the vtable does, for ever. Each task is
        // of that one type and idle, and no other thread knows of it.
        let spy_on = |task: TaskHeader| unsafe {
            task.0.as_ptr().add(VTABLE as usize).cast::<*const AtomicU64>().write_volatile(SPIES.as_ptr())
        };
        spy_on(header);
        let is_pending = Pin::new(&mut handle).poll(&mut Context::from_waker(Waker::noop())).is_pending();
        ensure(is_pending && LAST_SPY.load(Relaxed) == TRY_READ_OUTPUT as u64, "the order of a vtable's functions")?;
        waker.wake_by_ref();
        ensure(state() == NOTIFIED, "the state of a woken task")?;
        run_tasks(&self.0);
        let LastPoll { state: polled, spy, .. } = *crate::sync::lock(&seen);
        ensure(polled & RUNNING != 0 && state() & COMPLETE != 0, "the state of a polled task")?;
        let wakers = std::ptr::from_ref(waker.vtable()).expose_provenance() as u64;
        let other = Prober::new()?;
        let doomed = ProbeTask::start(&other.0);
        if let Some(header) = pointer_of(&doomed.handle) {
            spy_on(header);
        }
        drop(other);
        ensure(
            [spy, LAST_SPY.load(Relaxed)] == [POLL, SHUTDOWN].map(|index| index as u64),
            "the order of a vtable's functions",
        )?;

        Prober::check_job(vtables)?;
        Ok(wakers)
    }

    /// Checks a blocking job that waits behind another, for the pool's only thread.
    fn check_job(vtables: &[u64]) -> Result<(), String> {
        let runtime = Builder::new_current_thread().thread_name("pollcatch-probe").max_blocking_threads(1).build();
        let runtime = runtime.map_err(|error| error.to_string())?;
        let (release, released) = std::sync::mpsc::channel::<()>();
        runtime.spawn_blocking(move || released.recv());
        // Like a worker's loop, its closure holds one `Arc`.
        let captured = Arc::new(0u64);
        // SAFETY: an `Arc` of a sized value is one pointer.
        let expected = unsafe { std::mem::transmute_copy::<Arc<u64>, u64>(&captured) };
        let handle = runtime.spawn_blocking(move || drop(captured));
        let job = pointer_of(&handle).ok_or_else(|| unknown("a blocking job's handle"))?;
        // SAFETY: a job's handle is of the same type as a task's, and keeps the job alive. The job cannot start until
        // `release` is dropped. The vtable is read only if the scan found it, and the flag gives it one more word.
        let is_as_assumed = unsafe {
            let vtable = job.word(VTABLE);
            let entry = |index: usize| (vtable as *const u64).add(index).read_volatile() as u32;
            vtables.contains(&vtable) && job.word(OWNER) == 0 && {
                let location_offset = if cfg!(tokio_unstable) { entry(LOCATION_OFFSET) } else { 0 };
                closure_word(job, closure_offset(entry(ID_OFFSET), location_offset), entry(TRAILER_OFFSET)) == expected
            }
        };
        drop(release);
        ensure(is_as_assumed, "a blocking job's header or closure")
    }

    /// Checks, once the vtables are patched, that a task's poll comes through us with the right id.
    pub(super) fn confirm(&self) -> Result<(), String> {
        let id = id_number(ProbeTask::start(&self.0).handle.id());
        ensure(LAST_PASSED_ON.get() == id, "a poll did not come through its vtable")
    }
}
