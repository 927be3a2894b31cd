//! Where one future's time went. Start from [`measure`](crate::FutureExt::measure) or
//! [`profile`](crate::FutureExt::profile).
//!
//! | if this is large | the future |
//! |---|---|
//! | [`cpu`](Stats::cpu) | computes |
//! | [`blocked`](Stats::blocked) | makes blocking calls, or its thread is descheduled |
//! | [`idle`](Stats::idle) | awaits something slow |
//! | [`scheduled`](Stats::scheduled) | is ready, but queues behind other tasks |
//!
//! Time is counted from the first poll. An outer future's times include an inner one's.

mod meter;
#[cfg(feature = "perf")]
mod perf;
mod probe;
mod profile;

#[cfg(feature = "perf")]
pub use perf::{PerfCount, PerfEvent, PerfProbe, PerfUnavailable};
#[doc(inline)]
pub use pollcatch_format::Outcome;
pub use probe::Probe;
pub use profile::{AwaitSummary, OnReport, Profile, Report};

pub(crate) use meter::sample_waker;
use meter::{Meter, Times};
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

mod sealed {
    pub trait Sealed {
        const WAKES: bool;
        const CPU: bool;
    }
}

/// How much is measured: [`Basic`], [`Wakes`] or [`Full`]. [`Stats`] has no method for what was not.
pub trait Level: sealed::Sealed {}

/// Polls, busy time, idle time and the longest poll, for two counter reads a poll.
#[derive(Clone, Copy, Debug)]
pub struct Basic;

/// Also the time from a wake to its poll. It allocates one waker for the future.
#[derive(Clone, Copy, Debug)]
pub struct Wakes;

/// Also CPU time, to within 10 µs a poll, for up to two system calls a poll. The default.
#[derive(Clone, Copy, Debug)]
pub struct Full;

macro_rules! level {
    ($level:ty, $wakes:literal, $cpu:literal) => {
        impl sealed::Sealed for $level {
            const WAKES: bool = $wakes;
            const CPU: bool = $cpu;
        }
        impl Level for $level {}
    };
}

level!(Basic, false, false);
level!(Wakes, true, false);
level!(Full, true, true);

/// The measurements of one future, and the output of its probes.
#[derive(Clone, Copy, Debug)]
pub struct Stats<L = Full, T = ()> {
    times: Times,
    probes: T,
    level: PhantomData<L>,
}

impl<L, T> Stats<L, T> {
    /// How often it was polled.
    pub fn polls(&self) -> u64 {
        self.times.polls
    }

    /// The time inside its polls.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.times.busy)
    }

    /// The time from the end of a poll to the next wake. At the [`Basic`] level, to the next poll.
    pub fn idle(&self) -> Duration {
        Duration::from_nanos(self.times.idle)
    }

    /// Its longest poll.
    pub fn longest_poll(&self) -> Duration {
        Duration::from_nanos(self.times.longest)
    }

    /// The time from its first poll to its end.
    pub fn total(&self) -> Duration {
        self.times.total()
    }

    /// What its probe gave, which is a tuple for a tuple of probes.
    pub fn probes(&self) -> &T {
        &self.probes
    }
}

impl<T> Stats<Wakes, T> {
    /// The time from its wakes to their polls.
    pub fn scheduled(&self) -> Duration {
        Duration::from_nanos(self.times.scheduled)
    }
}

impl<T> Stats<Full, T> {
    /// The time from its wakes to their polls.
    pub fn scheduled(&self) -> Duration {
        Duration::from_nanos(self.times.scheduled)
    }

    /// The CPU time of its polls.
    pub fn cpu(&self) -> Duration {
        Duration::from_nanos(self.times.cpu)
    }

    /// Busy time less CPU time.
    pub fn blocked(&self) -> Duration {
        self.busy().saturating_sub(self.cpu())
    }
}

pin_project_lite::pin_project! {
    /// The future of [`measure`](crate::FutureExt::measure).
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Measure<F, L: Level = Full, P: Probe = ()> {
        #[pin]
        future: F,
        meter: Meter<L, P>,
    }
}

impl<F> Measure<F> {
    pub(crate) fn new(future: F) -> Measure<F> {
        Measure { future, meter: Meter::new(Some(())) }
    }
}

impl<F, L: Level> Measure<F, L> {
    /// Adds a measurement of your own. For several, pass a tuple. Measuring starts afresh.
    pub fn probe<P: Probe>(self, probe: P) -> Measure<F, L, P> {
        Measure { future: self.future, meter: Meter::new(Some(probe)) }
    }
}

impl<F, L: Level, P: Probe> Measure<F, L, P> {
    /// Measures less, for less: `future.measure().level(Basic)`. Measuring starts afresh.
    pub fn level<M: Level>(mut self, _level: M) -> Measure<F, M, P> {
        Measure { future: self.future, meter: Meter::new(self.meter.take_probe()) }
    }
}

impl<F: Future, L: Level, P: Probe> Future for Measure<F, L, P> {
    type Output = (F::Output, Stats<L, P::Output>);

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let output = ready!(this.meter.poll(this.future, context));
        // A future that has completed stays pending, rather than panic.
        let Some((times, probes)) = this.meter.finish(Outcome::Completed) else { return Poll::Pending };
        Poll::Ready((output, Stats { times, probes, level: PhantomData }))
    }
}
