//! Raw ticks now, conversion later.

use crate::os;
use pollcatch_format::Interval;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

/// A moment on [`now`]'s clock, or a stretch of it. Arithmetic saturates, since CPUs can disagree by a little.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticks(pub(crate) u64);

impl Ticks {
    pub(crate) const ZERO: Ticks = Ticks(0);
    pub(crate) const NEVER: Ticks = Ticks(u64::MAX);

    pub(crate) fn times(self, share: f64) -> Ticks {
        Ticks((self.0 as f64 * share) as u64)
    }

    /// This, times `part` over `whole`.
    pub(crate) fn scaled(self, part: Ticks, whole: Ticks) -> Ticks {
        Ticks(pollcatch_analysis::scale(self.0, part.0, whole.0))
    }
}

macro_rules! operator {
    ($name:ident $method:ident $right:ty, |$a:ident, $b:ident| $result:expr) => {
        impl std::ops::$name<$right> for Ticks {
            type Output = Ticks;

            #[inline(always)]
            fn $method(self, $b: $right) -> Ticks {
                let $a = self.0;
                Ticks($result)
            }
        }
    };
}

operator!(Add add Ticks, |a, b| a.saturating_add(b.0));
operator!(Sub sub Ticks, |a, b| a.saturating_sub(b.0));
operator!(Mul mul u64, |a, b| a.saturating_mul(b));
operator!(Div div u64, |a, b| a.checked_div(b).unwrap_or(0));

impl std::ops::AddAssign for Ticks {
    fn add_assign(&mut self, other: Ticks) {
        *self = *self + other;
    }
}

/// [`Ticks`] that one thread writes and others read.
#[derive(Debug, Default)]
pub(crate) struct SharedTicks(AtomicU64);

impl SharedTicks {
    pub(crate) const fn new(ticks: Ticks) -> SharedTicks {
        SharedTicks(AtomicU64::new(ticks.0))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Ticks {
        Ticks(self.0.load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn set(&self, ticks: Ticks) {
        self.0.store(ticks.0, Release);
    }
}

/// The CPU's timestamp counter, or monotonic nanoseconds where there is none.
#[inline(always)]
pub(crate) fn counter() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has `rdtsc`, which touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    {
        let ticks: u64;
        // SAFETY: Linux lets every process read this register, and the read touches no memory.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack, preserves_flags)) };
        ticks
    }
    #[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_os = "linux"))))]
    os::monotonic_ns()
}

/// Whether the counter's rate is constant, by the same test as async-profiler's.
fn counter_is_steady() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "`__cpuid` is safe in newer versions of Rust")]
    // SAFETY: every x86-64 CPU has `cpuid`.
    return unsafe {
        use std::arch::x86_64::__cpuid;
        __cpuid(0x8000_0000).eax >= 0x8000_0007 && __cpuid(0x8000_0007).edx & (1 << 8) != 0
    };
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(all(target_arch = "aarch64", target_os = "linux"))
}

static USE_COUNTER: AtomicBool = AtomicBool::new(false);

/// The first moment read on both clocks, or `None` if the ticks are monotonic nanoseconds.
fn origin() -> Option<(u64, u64)> {
    static ORIGIN: OnceLock<Option<(u64, u64)>> = OnceLock::new();
    *ORIGIN.get_or_init(|| {
        let refused = asked_for().is_some_and(|clock| clock == "monotonic");
        let origin = (counter_is_steady() && !refused).then(|| both_clocks(counter));
        USE_COUNTER.store(origin.is_some(), Relaxed);
        origin
    })
}

fn asked_for() -> Option<String> {
    crate::environment::variable("POLLCATCH_CLOCK").map(|clock| clock.to_string_lossy().trim().to_lowercase())
}

pub(crate) fn warn_of_unknown_choice() {
    if let Some(clock) = asked_for().filter(|clock| clock != "monotonic") {
        let clock = pollcatch_analysis::text::printable(&clock);
        crate::warn::warn(format_args!("POLLCATCH_CLOCK={clock} is ignored; its only value is `monotonic`"));
    }
}

/// Ticks of the counter if it is steady, and otherwise monotonic nanoseconds. Never 0 in practice.
#[inline(always)]
pub(crate) fn now() -> Ticks {
    #[cold]
    fn undecided_or_monotonic() -> u64 {
        if origin().is_some() { counter() } else { os::monotonic_ns() }
    }

    Ticks(if USE_COUNTER.load(Relaxed) { counter() } else { undecided_or_monotonic() })
}

/// Whether the ticks are monotonic nanoseconds.
pub(crate) fn is_monotonic() -> bool {
    origin().is_none()
}

/// One moment in ticks and in monotonic nanoseconds: the tightest of three tries, as any may be interrupted.
fn both_clocks(ticks: fn() -> u64) -> (u64, u64) {
    let attempt = |_| {
        let (before, nanos) = (ticks(), os::monotonic_ns());
        let width = ticks().wrapping_sub(before);
        (width, before.wrapping_add(width / 2), nanos)
    };
    (0..3).map(attempt).min().map_or((0, 0), |(_, ticks, nanos)| (ticks, nanos))
}

/// Converts between ticks and time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    nanos_per_tick: f64,
}

impl Rate {
    /// Measured from the first reading of the clock until now, so it is right to tens of nanoseconds for any stretch
    /// already past. After a quarter of a second it is right to a part in a million, and is kept.
    #[inline]
    pub(crate) fn get() -> Rate {
        static SETTLED: AtomicU64 = AtomicU64::new(0);

        #[cold]
        fn measure() -> f64 {
            let Some((first_ticks, first_nanos)) = origin() else { return 1.0 };
            let (ticks, nanos) = both_clocks(counter);
            let elapsed = nanos.saturating_sub(first_nanos);
            let nanos_per_tick = elapsed.max(1) as f64 / ticks.saturating_sub(first_ticks).max(1) as f64;
            if elapsed >= 250_000_000 {
                SETTLED.store(nanos_per_tick.to_bits(), Relaxed);
            }
            nanos_per_tick
        }

        Rate {
            nanos_per_tick: Some(SETTLED.load(Relaxed)).filter(|&bits| bits != 0).map_or_else(measure, f64::from_bits),
        }
    }

    /// A rate fit for stretches still to come. The first call may sleep for 2 ms.
    pub(crate) fn calibrated() -> Rate {
        if let Some((_, first_nanos)) = origin() {
            std::thread::sleep(Duration::from_nanos((first_nanos + 2_000_000).saturating_sub(os::monotonic_ns())));
        }
        Rate::get()
    }

    #[inline]
    pub(crate) fn nanos(self, ticks: Ticks) -> u64 {
        (ticks.0 as f64 * self.nanos_per_tick) as u64
    }

    pub(crate) fn duration(self, ticks: Ticks) -> Duration {
        Duration::from_nanos(self.nanos(ticks))
    }

    pub(crate) fn ticks(self, duration: Duration) -> Ticks {
        Ticks((duration.as_nanos() as f64 / self.nanos_per_tick) as u64)
    }
}

/// Describes a stretch for a payload that is about to be emitted.
pub(crate) fn interval(Ticks(start): Ticks, Ticks(end): Ticks) -> Interval {
    let ticks_per_second = Rate::get().ticks(Duration::from_secs(1)).0.max(1);
    let (written, written_monotonic_ns) = both_clocks(|| now().0);
    Interval { monotonic: is_monotonic(), ticks_per_second, start, end, written, written_monotonic_ns }
}
