//! Checks each fact of `layout` on tasks of our own, before anything of the program's is written.

use super::hooks::number;
use super::layout::*;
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

/// A copy of our task's table in which each function is a spy, then the functions that those pass the call on to.
static SPIES: [AtomicU64; TABLE_LEN + 1] = [const { AtomicU64::new(0) }; TABLE_LEN + 1];
static ORIGINALS: [AtomicU64; FUNCTIONS] = [const { AtomicU64::new(0) }; FUNCTIONS];
/// The place of the spy that was called last.
static LAST_SPY: AtomicU64 = AtomicU64::new(u64::MAX);

type Function = unsafe fn(usize, usize, usize);

/// It needs to know nothing of which function it stands for: each takes up to three pointers and returns nothing.
unsafe fn spy<const PLACE: usize>(first: usize, second: usize, third: usize) {
    LAST_SPY.store(PLACE as u64, Relaxed);
    // SAFETY: this is the function that the caller meant to call, and it gets the registers that the caller filled.
    unsafe { std::mem::transmute::<u64, Function>(ORIGINALS[PLACE].load(Relaxed))(first, second, third) }
}

/// What our task saw in its last poll.
#[derive(Default)]
struct Seen {
    waker: Option<Waker>,
    future: u64,
    state: u64,
    spy: u64,
}

/// A task that waits at its first poll, and ends at its second.
struct Probe {
    handle: JoinHandle<()>,
    line: u32,
    seen: Arc<Mutex<Seen>>,
}

impl Probe {
    /// Returns after the first poll.
    fn start(runtime: &Runtime) -> Probe {
        let seen = Arc::new(Mutex::new(Seen::default()));
        let (its, mut is_first) = (Arc::clone(&seen), true);
        let future = poll_fn(move |context| {
            let mut seen = crate::lock(&its);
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
        Probe { handle, line, seen }
    }
}

fn run_tasks(runtime: &Runtime) {
    runtime.block_on(tokio::task::yield_now());
}

fn ensure(is_so: bool, what: &str) -> Result<(), String> {
    is_so.then_some(()).ok_or_else(|| unknown(what))
}

fn unknown(what: &str) -> String {
    format!("this build of Tokio has a layout that we do not know ({what})")
}

/// A `JoinHandle` is a pointer to its task's header.
fn pointer_of<T>(handle: &JoinHandle<T>) -> Option<Header> {
    // SAFETY: it is one word, and a pointer has no padding.
    let word = (size_of_val(handle) == 8).then(|| unsafe { std::mem::transmute_copy::<_, *mut u8>(handle) });
    word.and_then(NonNull::new).map(Header)
}

/// A private runtime. It must live on a thread of its own, since the caller may be inside another.
pub(super) struct Prober(Runtime);

impl Prober {
    pub(super) fn new() -> Result<Prober, String> {
        let runtime = Builder::new_current_thread().thread_name("pollcatch-probe").build();
        runtime.map(Prober).map_err(|error| format!("a runtime to check Tokio's layout on could not be built: {error}"))
    }

    /// `tables` are the addresses of all that have the shape of one. Returns the address of the wakers' table.
    pub(super) fn check(&self, tables: &[u64]) -> Result<u64, String> {
        let Probe { mut handle, line, seen } = Probe::start(&self.0);
        let Seen { waker, future, .. } = std::mem::take(&mut *crate::lock(&seen));
        let (Some(waker), Some(header)) = (waker, pointer_of(&handle)) else { return Err(unknown("the first poll")) };
        let len = future.wrapping_sub(header.address());
        let is_header = waker.data().cast() == header.0.as_ptr().cast_const() && header.address() % TASK_ALIGNMENT == 0;
        ensure(is_header && (OWNER + 8..NEAR).contains(&len), "the header's address")?;
        let word = |offset: u64| match offset.is_multiple_of(8) && offset < len {
            // SAFETY: the handle keeps the task alive, and the word lies between its start and its future.
            true => unsafe { header.word(offset) },
            false => 0,
        };
        let (table, state) = (word(TABLE), || word(STATE) & (RUNNING | COMPLETE | NOTIFIED));
        ensure(tables.contains(&table), "the shape of a table")?;
        let words = TABLE_LEN + usize::from(cfg!(tokio_unstable));
        // SAFETY: the scan found a table there, in the object that holds this code. The flag gives it one more word.
        let entry_of = |table: u64, place: usize| unsafe { (table as *const u64).add(place).read_volatile() };
        let entry = |place: usize| if place < words { entry_of(table, place) } else { 0 };
        if tables.len() > 1 && tables.iter().all(|&other| entry_of(other, POLL) == entry(POLL)) {
            return Err("another copy of pollcatch in this program times them".into());
        }
        ensure(word(entry(ID_OFFSET)) == number(handle.id()), "the task's id")?;
        ensure(word(OWNER) != 0 && state() == 0, "the header's fields")?;
        if cfg!(tokio_unstable) {
            let location = word(entry(LOCATION_OFFSET));
            let last = location.saturating_add(size_of::<std::panic::Location<'_>>() as u64 - 1);
            let is_mapped = asprof_sys::objects::holding(table).is_some_and(|ours| {
                ours.segments(libc::PT_LOAD, libc::PF_R).any(|part| part.contains(&location) && part.contains(&last))
            });
            // SAFETY: all of it is in the object that holds this code, and only a number is read there.
            let is_ours = is_mapped
                && location % 8 == 0
                && unsafe { (*(location as *const std::panic::Location<'_>)).line() == line };
            ensure(is_ours, "the spawn location")?;
        }

        // Nothing but behaviour shows which function is which. Only our own task is pointed at the spies.
        let spies: [Function; FUNCTIONS] = [spy::<0>, spy::<1>, spy::<2>, spy::<3>, spy::<4>, spy::<5>, spy::<6>];
        ORIGINALS.iter().enumerate().for_each(|(place, original)| original.store(entry(place), Relaxed));
        for (place, word) in SPIES.iter().enumerate() {
            word.store(spies.get(place).map_or_else(|| entry(place), |&spy| spy as usize as u64), Relaxed);
        }
        // SAFETY: that word points to the task's table, and the copy does all that the table does, for ever. Each task is
        // of that one type and idle, and no other thread knows of it.
        let spy_on = |task: Header| unsafe {
            task.0.as_ptr().add(TABLE as usize).cast::<*const AtomicU64>().write_volatile(SPIES.as_ptr())
        };
        spy_on(header);
        let is_pending = Pin::new(&mut handle).poll(&mut Context::from_waker(Waker::noop())).is_pending();
        ensure(is_pending && LAST_SPY.load(Relaxed) == TRY_READ_OUTPUT as u64, "the order of a table's functions")?;
        waker.wake_by_ref();
        ensure(state() == NOTIFIED, "the state of a woken task")?;
        run_tasks(&self.0);
        let Seen { state: polled, spy, .. } = *crate::lock(&seen);
        ensure(polled & RUNNING != 0 && state() & COMPLETE != 0, "the state of a polled task")?;
        let wakers = std::ptr::from_ref(waker.vtable()).expose_provenance() as u64;
        let other = Prober::new()?;
        let doomed = Probe::start(&other.0);
        pointer_of(&doomed.handle).into_iter().for_each(spy_on);
        drop(other);
        ensure(
            [spy, LAST_SPY.load(Relaxed)] == [POLL, SHUTDOWN].map(|place| place as u64),
            "the order of a table's functions",
        )?;

        let job = self.0.spawn_blocking(|| {});
        // SAFETY: a job's handle is of the same type as a task's, and keeps its header alive.
        let is_job =
            pointer_of(&job).is_some_and(|job| unsafe { tables.contains(&job.word(TABLE)) && job.word(OWNER) == 0 });
        ensure(is_job, "a blocking job's header").map(|()| wakers)
    }

    /// Checks, once the tables are stood in, that a task's poll comes through us with the right id.
    pub(super) fn confirm(&self) -> Result<(), String> {
        let id = number(Probe::start(&self.0).handle.id());
        ensure(super::stand_in::LAST_PASSED_ON.get() == id, "a poll did not come through its table")
    }
}
