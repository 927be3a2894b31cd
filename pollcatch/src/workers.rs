//! The runtimes whose workers are watched, and which thread runs each worker. It knows nothing of Tokio.

use crate::lock;
use crate::slot::{SETTINGS, Slot};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// What a runtime publishes. A worker does so when it parks and unparks, and every 61 ticks.
pub(crate) trait Progress: Send + Sync {
    /// How often the worker has parked or unparked, so that an even count means awake. Then its time at work.
    fn read(&self, worker: usize) -> (u64, Duration);

    /// Sends tasks that seat whichever threads run them. If they are dropped instead, the runtime has shut down.
    fn probe(&self, runtime: &Arc<Runtime>, count: usize);
}

/// The thread that runs a worker.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) slot: &'static Slot,
    pub(crate) thread: u32,
    /// False if it is only the thread that was left over.
    pub(crate) is_sure: bool,
}

#[derive(Default)]
pub(crate) struct Seating {
    /// By worker.
    pub(crate) seats: Vec<Option<Seat>>,
    /// Threads that are known to be workers, but not which.
    pub(crate) standing: Vec<Seat>,
    /// Threads whose worker another has taken over, as happens in `block_in_place`.
    pub(crate) displaced: Vec<Seat>,
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) threads_started: usize,
}

pub(crate) struct Runtime {
    pub(crate) number: u32,
    /// Equal for handles of one runtime.
    pub(crate) identity: [usize; 2],
    pub(crate) is_multi_thread: bool,
    /// `None` for a runtime that this thread is presumed to be about to build and run, since no hook tells of its start.
    pub(crate) progress: Option<Box<dyn Progress>>,
    pub(crate) seating: Mutex<Seating>,
    /// Whether its workers wake the watchdog as they unpark.
    pub(crate) wakes_watchdog: AtomicBool,
    pub(crate) probes_out: AtomicU32,
    /// Whether its seats are thought to be out of date.
    pub(crate) needs_probe: AtomicBool,
    pub(crate) is_closed: AtomicBool,
}

static RUNTIMES: Mutex<Vec<Arc<Runtime>>> = Mutex::new(Vec::new());

/// Replaces `known` with the runtimes that are watched. One that has shut down is there a last time.
pub(crate) fn refresh(known: &mut Vec<Arc<Runtime>>) {
    // The last reference frees the runtime, which must not happen under the lock.
    known.clear();
    let mut runtimes = lock(&RUNTIMES);
    known.extend(runtimes.iter().cloned());
    runtimes.retain(|runtime| !runtime.is_closed.load(Relaxed));
}

pub(crate) fn all() -> Vec<Arc<Runtime>> {
    lock(&RUNTIMES).clone()
}

/// Lets go of the runtimes that have shut down, when there is no watchdog to do so.
pub(crate) fn sweep() {
    let mut runtimes = all();
    runtimes.iter().filter(|runtime| runtime.seems_left()).for_each(|runtime| runtime.probe(1));
    refresh(&mut runtimes);
}

/// Lets go of every runtime whose hooks will bring it back if a `Catcher` starts again.
pub(crate) fn release_hooked() {
    all().iter().filter(|runtime| runtime.wakes_watchdog.load(Relaxed)).for_each(|runtime| runtime.close());
    sweep();
}

#[cfg_attr(not(feature = "tokio"), allow(dead_code))]
impl Runtime {
    /// The runtime with this identity, which `progress` describes if it is new: its flavour and its count of workers.
    pub(crate) fn find_or_add(
        identity: [usize; 2],
        progress: impl FnOnce() -> (Option<Box<dyn Progress>>, bool, usize),
    ) -> Arc<Runtime> {
        static NUMBERS: AtomicU32 = AtomicU32::new(1);
        let mut runtimes = lock(&RUNTIMES);
        if let Some(known) = runtimes.iter().find(|known| known.identity == identity && !known.is_closed.load(Relaxed))
        {
            return Arc::clone(known);
        }
        let (progress, is_multi_thread, workers) = progress();
        let runtime = Arc::new(Runtime {
            number: NUMBERS.fetch_add(1, Relaxed),
            identity,
            is_multi_thread,
            progress,
            seating: Mutex::new(Seating { seats: vec![None; workers], ..Seating::default() }),
            wakes_watchdog: AtomicBool::new(false),
            probes_out: AtomicU32::new(0),
            needs_probe: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        runtimes.push(Arc::clone(&runtime));
        runtime
    }

    /// Notes that this thread runs a worker. If `index` is not known, it is the one awake worker that has no thread.
    ///
    /// Returns whether the seat is sure.
    pub(crate) fn seat(&self, slot: &'static Slot, thread: u32, index: Option<usize>) -> bool {
        slot.runtime.store(self.number, Relaxed);
        let mut seating = lock(&self.seating);
        let Seating { seats, standing, displaced, .. } = &mut *seating;
        let is_mine = |seat: &Seat| seat.thread == thread;
        let index = index.or_else(|| {
            let is_awake =
                |index: &usize| self.progress.as_ref().is_none_or(|progress| progress.read(*index).0 % 2 == 0);
            let only = |indexes: Vec<usize>| indexes.first().copied().filter(|_| indexes.len() == 1);
            let awake = || (0..seats.len()).filter(is_awake);
            let open = awake().filter(|&index| seats[index].is_none_or(|seat| is_mine(&seat) || !seat.is_sure));
            only(awake().collect()).or_else(|| only(open.collect()))
        });
        standing.retain(|seat| !is_mine(seat));
        let Some(index) = index.filter(|&index| index < seats.len()) else {
            if !seats.iter().flatten().any(is_mine) {
                standing.push(Seat { slot, thread, is_sure: false });
            }
            return false;
        };
        seats.iter_mut().for_each(|seat| _ = seat.take_if(|seat| is_mine(seat)));
        if let Some(earlier) = seats[index].replace(Seat { slot, thread, is_sure: true }) {
            earlier.slot.binding.store(0, Relaxed);
            if !earlier.is_sure {
                standing.push(earlier);
            } else if self.is_multi_thread && displaced.len() < 512 {
                displaced.push(earlier);
            }
        }
        true
    }

    /// Notes that this thread is one of the workers.
    pub(crate) fn admit(&self, slot: &'static Slot, thread: u32) {
        slot.runtime.store(self.number, Relaxed);
        lock(&self.seating).standing.push(Seat { slot, thread, is_sure: false });
    }

    /// Frees the seat of a thread that has been found not to run its worker.
    pub(crate) fn unseat(&self, thread: u32) {
        for seat in lock(&self.seating).seats.iter_mut().filter_map(|seat| seat.take_if(|seat| seat.thread == thread)) {
            seat.slot.binding.store(0, Relaxed);
        }
    }

    pub(crate) fn is_fully_seated(&self) -> bool {
        lock(&self.seating).seats.iter().all(|seat| seat.is_some_and(|seat| seat.is_sure))
    }

    /// A runtime that has shut down looks awake for ever.
    fn seems_left(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.read(0).0 % 2 == 0)
    }

    /// Sends probes, unless some are still on their way.
    pub(crate) fn probe(self: &Arc<Runtime>, count: usize) {
        if let Some(progress) = &self.progress
            && self.probes_out.compare_exchange(0, count as u32, Relaxed, Relaxed).is_ok()
        {
            progress.probe(self, count);
        }
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        lock(&self.seating).seats.iter().flatten().for_each(|seat| seat.slot.binding.store(0, Relaxed));
        SETTINGS.wake_if_asleep();
    }
}
