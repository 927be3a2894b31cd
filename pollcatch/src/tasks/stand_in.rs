//! The functions that go in the task tables. Each does its part, and calls the one whose place it took.
//!
//! They stay for the life of the process, and without a `Catcher` only pass the call on.

use super::layout::*;
use super::waker::Held;
use crate::awaits::{self, Polling, Status, TaskKey, TaskState};
use crate::poll::{self, Runtime, SETTINGS, Task};
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::Location;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// What a table held before we stood in it.
#[derive(Clone, Copy)]
struct Original {
    /// The table's address, or 0 in an empty place.
    address: u64,
    poll: unsafe fn(Header),
    shutdown: unsafe fn(Header),
    try_read_output: unsafe fn(Header, *mut (), &Waker),
    id_offset: u32,
    scheduler_offset: u32,
    /// 0 if its tasks have no spawn location.
    location_offset: u32,
    /// The bytes of a task up to its trailer.
    len: u32,
}

impl Original {
    #[inline(always)]
    fn key(&self, task: Header) -> Option<TaskKey> {
        TaskKey::new(task.address(), self.len)
    }
}

/// An open hash table, by address. It is a power of two long, and mostly empty.
static ORIGINALS: OnceLock<Box<[Original]>> = OnceLock::new();

thread_local! {
    /// The id of the last task that this thread polled with no `Catcher` running.
    pub(super) static LAST_PASSED_ON: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
fn first_place(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
}

/// Copies what the tables hold.
///
/// # Safety
///
/// As for `tables::enter`.
pub(super) unsafe fn remember(tables: &[u64], has_locations: bool) {
    // SAFETY: the caller's promise.
    let read = |address: u64| unsafe {
        let entry = |place: usize| (address as *const u64).add(place).read_volatile();
        Original {
            address,
            poll: std::mem::transmute::<u64, unsafe fn(Header)>(entry(POLL)),
            shutdown: std::mem::transmute::<u64, unsafe fn(Header)>(entry(SHUTDOWN)),
            try_read_output: std::mem::transmute::<u64, unsafe fn(Header, *mut (), &Waker)>(entry(TRY_READ_OUTPUT)),
            id_offset: entry(ID_OFFSET) as u32,
            scheduler_offset: entry(SCHEDULER_OFFSET) as u32,
            // Another copy of Tokio may be too old to have them. The location follows the id.
            location_offset: if has_locations && entry(LOCATION_OFFSET) == entry(ID_OFFSET) + 8 {
                entry(LOCATION_OFFSET) as u32
            } else {
                0
            },
            len: entry(TRAILER_OFFSET) as u32,
        }
    };
    let Some(&first) = tables.first() else { return };
    let len = (4 * tables.len()).next_power_of_two();
    let mut all = vec![Original { address: 0, ..read(first) }; len];
    for &table in tables {
        let place = (first_place(table)..).map(|place| place & (len - 1)).find(|&place| all[place].address == 0);
        place.into_iter().for_each(|place| all[place] = read(table));
    }
    ORIGINALS.get_or_init(|| all.into());
}

/// In the order of their places in a table.
pub(super) fn functions() -> [u64; 3] {
    [poll as *const (), try_read_output as *const (), shutdown as *const ()].map(|function| function as u64)
}

#[inline(always)]
fn find(table: u64) -> Option<&'static Original> {
    let (all, mut place) = (ORIGINALS.get()?, first_place(table));
    loop {
        match all.get(place & (all.len() - 1))? {
            original if original.address == table => return Some(original),
            Original { address: 0, .. } => return None,
            _ => place += 1,
        }
    }
}

/// # Safety
///
/// The task must be alive.
#[inline(always)]
unsafe fn original(task: Header) -> &'static Original {
    // SAFETY: the caller's promise. Tokio reached us through this very word, and we are in no table that is not known.
    unsafe { find(task.word(TABLE)).unwrap_unchecked() }
}

/// The task is alive until its own `poll` is called, and is touched after that only while it is `Held`.
unsafe fn poll(task: Header) {
    // SAFETY: Tokio keeps to `poll`'s terms. Each offset is one that the task's own table gives.
    unsafe {
        let original = original(task);
        let (id, owner) = (task.word(original.id_offset.into()), task.word(OWNER));
        if !SETTINGS.is_catching() && super::IS_PRELOADED.load(Relaxed) {
            // The workers' loops begin before the first task starts the `Catcher`, and it must know them.
            if owner == 0 {
                return run_job(task, original);
            }
            crate::preload::on_task();
        }
        if !SETTINGS.is_catching() {
            LAST_PASSED_ON.set(id);
            // A record from an earlier `Catcher` would go stale, and nothing would free it.
            original.key(task).into_iter().for_each(TaskKey::end);
            return (original.poll)(task);
        }
        if owner == 0 {
            return run_job(task, original);
        }
        let spawned_at = (cfg!(tokio_unstable) && original.location_offset != 0)
            .then(|| &*(task.word(original.location_offset.into()) as *const Location<'static>));
        let describe = || runtime(owner, task.word(original.scheduler_offset.into()));
        poll::run_task(
            Task { id, spawned_at },
            owner,
            describe,
            #[inline(always)]
            |slot| {
                let polling = Polling::enter(original.key(task), original.address, slot);
                // The poll can end the task and free it, so only a count of our own lets us see which it did.
                let held = polling.task.map(|key| (key, Held::new(task)));
                (original.poll)(task);
                held.iter().filter(|_| task.word(STATE) & COMPLETE != 0).for_each(|(key, _)| key.end());
            },
        );
    }
}

/// # Safety
///
/// As for `poll`.
#[inline(never)]
unsafe fn run_job(job: Header, original: &Original) {
    // The closure comes after the id, any spawn location, and a word that says that it has not yet run.
    let closure = original.id_offset.max(original.location_offset) + 16;
    let mut key = [0; 8];
    // SAFETY: those bytes are inside the job. They are copied through a pointer that the compiler cannot follow, since
    // a small closure leaves some of them unwritten.
    unsafe {
        if closure + 8 <= original.len {
            std::hint::black_box(
                libc::memcpy as unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
            )(key.as_mut_ptr().cast(), job.0.as_ptr().add(closure as usize).cast(), key.len());
        }
        poll::run_job(u64::from_ne_bytes(key), original.len, || {
            awaits::run_job(original.key(job), || (original.poll)(job))
        });
    }
}

/// The other way for a task to end: its runtime is shutting down.
unsafe fn shutdown(task: Header) {
    // SAFETY: Tokio keeps to `shutdown`'s terms.
    unsafe {
        let original = original(task);
        original.key(task).into_iter().for_each(TaskKey::end);
        (original.shutdown)(task);
    }
}

unsafe fn try_read_output(task: Header, output: *mut (), waker: &Waker) {
    // SAFETY: Tokio keeps to `try_read_output`'s terms.
    unsafe {
        let original = original(task);
        let job = (task.word(OWNER) == 0).then(|| (original.key(task), task.word(STATE) & (RUNNING | COMPLETE) != 0));
        // A task's record is freed as soon as the poll that completed it returns.
        let completed = original.key(task).filter(|_| job.is_none() && task.word(STATE) & COMPLETE != 0);
        completed.and_then(TaskKey::polled_at).into_iter().for_each(poll::journal_completed);
        awaits::joining(job, || (original.try_read_output)(task, output, waker));
    }
}

/// Reads tasks that may be freed at any moment, and so through the kernel. `None` for one that it will not read.
pub(crate) fn states(tasks: &[u64]) -> Vec<Option<TaskState>> {
    let state = |[state, _, table, runtime]: [u64; 4]| {
        let original = find(table).filter(|_| table != 0);
        let status = match () {
            () if state & COMPLETE != 0 || original.is_none() => Status::Ended,
            () if state & RUNNING != 0 => Status::Running,
            () if state & NOTIFIED != 0 => Status::Woken,
            () => Status::Parked,
        };
        TaskState { status, runtime, function: original.map_or(0, |original| original.poll as usize as u64) }
    };
    crate::os::read_each(tasks).into_iter().map(|header| header.map(state)).collect()
}

/// What the calling thread is to the runtime that owns a task.
#[cold]
fn runtime(number: u64, scheduler: u64) -> Runtime {
    #[cfg(feature = "tokio")]
    let workers = super::hooks::workers();
    #[cfg(not(feature = "tokio"))]
    let workers = None;
    let is_worker = || poll::own_slot().is_some_and(|slot| is_worker_of(slot.job().key, scheduler));
    match workers {
        Some(workers @ 1..) => Runtime { number, scheduler, workers },
        None if is_worker() => Runtime { number, scheduler, workers: 0 },
        _ => Runtime { number, scheduler: 0, workers: 1 },
    }
}
