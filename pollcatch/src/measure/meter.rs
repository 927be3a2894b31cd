//! Times the polls of one future.

use super::{Level, Outcome, Probe};
use crate::clock::{self, Rate, Ticks};
use crate::os;
use std::cell::Cell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

/// In nanoseconds once finished. Until then all but `cpu` are in ticks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Times {
    pub(super) polls: u64,
    pub(super) busy: u64,
    pub(super) idle: u64,
    pub(super) scheduled: u64,
    pub(super) longest: u64,
    pub(super) cpu: u64,
}

impl Times {
    pub(super) fn total(&self) -> Duration {
        Duration::from_nanos(self.busy + self.idle + self.scheduled)
    }
}

/// Notes the first wake since the last poll began, and passes every wake on.
#[derive(Debug)]
struct Tap {
    task: Waker,
    /// The data and the vtable of the waker that `task` is a clone of. A clone can have another copy of the vtable, and
    /// so not `will_wake`.
    source: [usize; 2],
    /// In ticks, or 0.
    woken: AtomicU64,
}

/// Every `Tap`'s waker is made here, so that all have the one vtable which a `Catcher` hooks.
#[inline(never)]
fn waker_of(tap: Arc<Tap>) -> Waker {
    std::hint::black_box(tap.into())
}

/// A waker of the type that a measured future gets.
pub(crate) fn sample_waker() -> Waker {
    waker_of(Arc::new(Tap { task: Waker::noop().clone(), source: [0; 2], woken: AtomicU64::new(0) }))
}

impl Wake for Tap {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        if self.woken.load(Relaxed) == 0 {
            self.woken.store(clock::now().0, Relaxed);
        }
        self.task.wake_by_ref();
    }
}

#[derive(Debug)]
pub(super) struct Meter<L, P: Probe> {
    times: Times,
    /// The start and the end of the last poll.
    pub(super) last_poll: (Ticks, Ticks),
    tap: Option<(Arc<Tap>, Waker)>,
    /// `None` once finished.
    probe: Option<P>,
    level: PhantomData<L>,
}

/// Reading the CPU clock is a system call of up to a microsecond. So a thread is taken to have run throughout any
/// stretch shorter than this, which is also the most by which a poll's CPU time can be off.
const CPU_RESOLUTION_NS: u64 = 10_000;

thread_local! {
    /// When this thread's CPU clock was last read, and what it said.
    static LAST_CPU: Cell<(Ticks, u64)> = const { Cell::new((Ticks::ZERO, 0)) };
}

fn read_cpu() -> u64 {
    let cpu = os::thread_cpu_ns();
    LAST_CPU.set((clock::now(), cpu));
    cpu
}

/// The time, and the thread's CPU time then.
#[inline]
fn now_with_cpu() -> (Ticks, u64) {
    let (now, (then, cpu)) = (clock::now(), LAST_CPU.get());
    match Rate::get().nanos(Ticks(now.0.wrapping_sub(then.0))) {
        since @ ..CPU_RESOLUTION_NS => (now, cpu + since),
        _ => {
            read_cpu();
            LAST_CPU.get()
        }
    }
}

/// Ends a poll, even one that panics.
struct MeteredPoll<'a, L: Level, P: Probe> {
    times: &'a mut Times,
    last_poll: &'a mut (Ticks, Ticks),
    probe: &'a mut P,
    cpu_at_start: u64,
    level: PhantomData<L>,
}

impl<L: Level, P: Probe> Drop for MeteredPoll<'_, L, P> {
    #[inline]
    fn drop(&mut self) {
        self.last_poll.1 = clock::now();
        let ticks = self.last_poll.1 - self.last_poll.0;
        if L::CPU {
            self.times.cpu += match Rate::get().nanos(ticks) {
                nanos @ ..CPU_RESOLUTION_NS => nanos,
                nanos => read_cpu().saturating_sub(self.cpu_at_start).min(nanos),
            };
        }
        self.times.busy += ticks.0;
        self.times.longest = self.times.longest.max(ticks.0);
        self.probe.update();
    }
}

impl<L: Level, P: Probe> Meter<L, P> {
    pub(super) fn new(probe: Option<P>) -> Meter<L, P> {
        Meter { times: Times::default(), last_poll: Default::default(), tap: None, probe, level: PhantomData }
    }

    pub(super) fn take_probe(&mut self) -> Option<P> {
        self.probe.take()
    }

    /// Counts the time since the last poll.
    #[inline]
    fn end_gap(&mut self, now: Ticks) {
        if self.times.polls == 0 {
            return;
        }
        let gap = (now - self.last_poll.1).0;
        let scheduled = match &self.tap {
            Some((tap, _)) if L::WAKES => Some(tap.woken.swap(0, Relaxed)).filter(|&woken| woken != 0),
            _ => None,
        };
        let scheduled = scheduled.map_or(0, |woken| now.0.saturating_sub(woken).min(gap));
        self.times.scheduled += scheduled;
        self.times.idle += gap - scheduled;
    }

    #[inline]
    pub(super) fn poll<F: Future>(&mut self, future: Pin<&mut F>, context: &mut Context<'_>) -> Poll<F::Output> {
        if let Some(probe) = &mut self.probe {
            probe.prepare();
        }
        let (start, cpu_at_start) = if L::CPU { now_with_cpu() } else { (clock::now(), 0) };
        self.end_gap(start);
        self.times.polls += 1;
        self.last_poll.0 = start;
        let source = [context.waker().data().addr(), std::ptr::from_ref(context.waker().vtable()).addr()];
        if L::WAKES && self.tap.as_ref().is_none_or(|(tap, _)| tap.source != source) {
            let tap = Arc::new(Tap { task: context.waker().clone(), source, woken: AtomicU64::new(0) });
            self.tap = Some((Arc::clone(&tap), waker_of(tap)));
        }
        let Meter { times, last_poll, tap, probe: Some(probe), .. } = self else { return Poll::Pending };
        let _polling = MeteredPoll::<L, P> { times, last_poll, probe, cpu_at_start, level: PhantomData };
        match tap {
            Some((_, waker)) if L::WAKES => future.poll(&mut Context::from_waker(waker)),
            _ => future.poll(context),
        }
    }

    /// `None` if it has finished already.
    pub(super) fn finish(&mut self, outcome: Outcome) -> Option<(Times, P::Output)> {
        let probe = self.probe.take()?;
        if outcome == Outcome::Cancelled {
            self.end_gap(clock::now());
        }
        let Times { polls, busy, idle, scheduled, longest, cpu } = self.times;
        let rate = Rate::get();
        let [busy, idle, scheduled, longest] = [busy, idle, scheduled, longest].map(|ticks| rate.nanos(Ticks(ticks)));
        let times = Times { polls, busy, idle, scheduled, longest, cpu: cpu.min(busy) };
        Some((times, if outcome == Outcome::Completed { probe.finish() } else { probe.cancelled() }))
    }
}

impl<L, P: Probe> Drop for Meter<L, P> {
    fn drop(&mut self) {
        if let Some(probe) = self.probe.take() {
            probe.cancelled();
        }
    }
}
