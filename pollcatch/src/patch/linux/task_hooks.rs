//! The hooks that go in the task vtables. They stay for the life of the process, and without a `Catcher` only pass calls on.

use super::header::{TaskHeader, TaskVtable, is_worker_of};
use super::waker_hooks::TaskRef;
use crate::hot_path::awaits::{self, Polling};
use crate::hot_path::slots;
use crate::hot_path::{Runtime, SETTINGS, Task, polls, records};
use crate::patch::ids;
use crate::patch::state::{TaskState, TaskStatus};
use pollcatch_tokio_abi::layout::*;
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::Location;
use std::sync::OnceLock;
use std::task::Waker;

/// Set if we were loaded into a program that was built without us. It is called before a poll with no `Catcher` running.
static ON_UNWATCHED_TASK: OnceLock<fn()> = OnceLock::new();

pub(crate) fn set_preloaded(on_unwatched_task: fn()) {
    ON_UNWATCHED_TASK.get_or_init(|| on_unwatched_task);
}

/// Whether the program's Tokio is not the one that we were built with.
pub(crate) fn is_preloaded() -> bool {
    ON_UNWATCHED_TASK.get().is_some()
}

thread_local! {
    /// The id of the last task that this thread polled with no `Catcher` running.
    pub(super) static LAST_PASSED_ON: Cell<u64> = const { Cell::new(0) };
}

/// Copies what the vtables hold.
///
/// # Safety
///
/// They must be task vtables with the layout that we know. With `has_locations`, each must have one more word.
pub(super) unsafe fn remember(vtables: &[u64], has_locations: bool) {
    // SAFETY: the caller's promise.
    let read = |&address: &u64| unsafe {
        let entry = |index: usize| (address as *const u64).add(index).read_volatile();
        // Another copy of Tokio may be too old to have spawn locations. The location follows the id.
        let has_location = has_locations && entry(LOCATION_OFFSET) == entry(ID_OFFSET) + 8;
        TaskVtable {
            address,
            poll: std::mem::transmute::<u64, unsafe fn(TaskHeader)>(entry(POLL)),
            shutdown: std::mem::transmute::<u64, unsafe fn(TaskHeader)>(entry(SHUTDOWN)),
            try_read_output: std::mem::transmute::<u64, unsafe fn(TaskHeader, *mut (), &Waker)>(entry(TRY_READ_OUTPUT)),
            id_offset: entry(ID_OFFSET) as u32,
            scheduler_offset: entry(SCHEDULER_OFFSET) as u32,
            location_offset: if has_location { entry(LOCATION_OFFSET) as u32 } else { 0 },
            len: entry(TRAILER_OFFSET) as u32,
        }
    };
    TaskVtable::keep(vtables.iter().map(read).collect());
}

/// Each hook, after its index in a vtable.
pub(super) fn hooks() -> [(usize, u64); 3] {
    [
        (POLL, poll as *const () as u64),
        (TRY_READ_OUTPUT, try_read_output as *const () as u64),
        (SHUTDOWN, shutdown as *const () as u64),
    ]
}

/// # Safety
///
/// The task must be alive.
#[inline(always)]
unsafe fn original(task: TaskHeader) -> &'static TaskVtable {
    // Tokio reached the hook through this very vtable, so it is one that we know. Otherwise there is nothing to call.
    // SAFETY: the caller's promise.
    unsafe { task.vtable() }.unwrap_or_else(|| std::process::abort())
}

/// The task is alive until its own `poll` is called, and is touched after that only through a `TaskRef`.
unsafe fn poll(task: TaskHeader) {
    // SAFETY: Tokio keeps to `poll`'s terms. Each offset is one that the task's own vtable gives.
    unsafe {
        let original = original(task);
        let (id, owner, key) = (task.word(original.id_offset.into()), task.word(OWNER), original.key(task));
        // Under `run`, the workers' loops begin before the first task starts the `Catcher`, and it must know them.
        if owner == 0 && (SETTINGS.is_catching() || is_preloaded()) {
            return run_job(task, original);
        }
        if !SETTINGS.is_catching()
            && let Some(start) = ON_UNWATCHED_TASK.get()
        {
            start();
        }
        if !SETTINGS.is_catching() {
            LAST_PASSED_ON.set(id);
            // A record from an earlier `Catcher` would go stale, and nothing would free it.
            if let Some(key) = key {
                records::end(key);
            }
            return (original.poll)(task);
        }
        let mut spawned_at = None;
        if cfg!(tokio_unstable) && original.location_offset != 0 {
            spawned_at = Some(&*(task.word(original.location_offset.into()) as *const Location<'static>));
        }
        let describe = || runtime(owner, task.word(original.scheduler_offset.into()));
        polls::run_task(
            Task { id, spawned_at },
            owner,
            describe,
            #[inline(always)]
            |slot| {
                let polling = Polling::enter(key, owner, original.address, slot);
                // The poll can end the task and free it, so only a reference of our own lets us see which it did.
                let task_ref = polling.record.map(|_| TaskRef::new(task));
                (original.poll)(task);
                // Freeing the task can drop wakers, which must not find its record current.
                drop(polling);
                if let (Some(key), Some(_)) = (key, &task_ref)
                    && task.word(STATE) & COMPLETE != 0
                {
                    records::end(key);
                }
            },
        );
    }
}

/// The first word of a blocking job's closure, or 0 if the job is too small to have one.
///
/// # Safety
///
/// The job must be alive and not running, and have `len` bytes.
pub(super) unsafe fn closure_word(job: TaskHeader, offset: u32, len: u32) -> u64 {
    type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    let mut word = [0; 8];
    if offset + 8 <= len {
        // SAFETY: those bytes are inside the job. They are copied through a pointer that the compiler cannot follow, since
        // a small closure leaves some of them unwritten.
        unsafe {
            let source = job.0.as_ptr().add(offset as usize);
            std::hint::black_box(libc::memcpy as Memcpy)(word.as_mut_ptr().cast(), source.cast(), word.len());
        }
    }
    u64::from_ne_bytes(word)
}

/// # Safety
///
/// As for `poll`.
#[inline(never)]
unsafe fn run_job(job: TaskHeader, original: &TaskVtable) {
    // SAFETY: the caller's promise.
    unsafe {
        let closure = closure_word(job, closure_offset(original.id_offset, original.location_offset), original.len);
        polls::run_job(closure, original.len, || awaits::run_job(original.key(job), || (original.poll)(job)));
    }
}

/// The other way for a task to end: its runtime is shutting down.
unsafe fn shutdown(task: TaskHeader) {
    // SAFETY: Tokio keeps to `shutdown`'s terms.
    unsafe {
        let original = original(task);
        // A task that is running is only told to stop. The hook of that poll then sees it end.
        if let Some(key) = original.key(task)
            && task.word(STATE) & RUNNING == 0
        {
            records::end(key);
        }
        awaits::shut_down(|| (original.shutdown)(task));
    }
}

/// Tokio calls it to poll the task's `JoinHandle`.
unsafe fn try_read_output(task: TaskHeader, output: *mut (), waker: &Waker) {
    // SAFETY: Tokio keeps to `try_read_output`'s terms.
    unsafe {
        let original = original(task);
        let (key, state) = (original.key(task), task.word(STATE));
        let mut job = None;
        if task.word(OWNER) == 0 {
            job = Some((key, state & (RUNNING | COMPLETE) != 0));
        } else if state & COMPLETE != 0
            && let Some((_, record)) = key.and_then(records::find)
        {
            // It still has a record, so the poll that completed it has not returned.
            polls::journal_completed(record.polled_at.get());
        }
        awaits::joining(waker.data().addr() as u64, job, || (original.try_read_output)(task, output, waker));
    }
}

/// Reads tasks that may be freed at any moment, and so through the kernel. `None` for one that it will not read.
pub(crate) fn task_states(tasks: &[u64]) -> Vec<Option<TaskState>> {
    let state = |words: [u64; 3]| {
        let (state, original) = (words[STATE as usize / 8], TaskVtable::at(words[VTABLE as usize / 8]));
        let status = if state & COMPLETE != 0 || original.is_none() {
            TaskStatus::Ended
        } else if state & RUNNING != 0 {
            TaskStatus::Running
        } else if state & NOTIFIED != 0 {
            TaskStatus::Woken
        } else {
            TaskStatus::Parked
        };
        let function = original.map_or(0, |original| original.poll as usize as u64);
        TaskState { status, function, is_unreachable: status == TaskStatus::Parked && state / REF_ONE == 1 }
    };
    crate::os::read_each(tasks).into_iter().map(|header| header.map(state)).collect()
}

/// What the calling thread is to the runtime that owns a task.
#[cold]
fn runtime(number: u64, scheduler: u64) -> Runtime {
    let is_worker = || slots::own().is_some_and(|slot| is_worker_of(slot.job().key, scheduler));
    match ids::workers() {
        Some(workers @ 1..) => Runtime { number, scheduler, workers },
        None if is_worker() => Runtime { number, scheduler, workers: 0 },
        _ => Runtime { number, scheduler: 0, workers: 1 },
    }
}
