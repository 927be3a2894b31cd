//! A thread's own readings of its CPU clock. They say how much of a long poll it ran for, and whether it ever rests.
//!
//! A reading is two system calls, so it is taken before a poll only if the last one is old.

use crate::clock::{self, Rate, Ticks};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::slot::Slot;
use crate::os::{self, Usage};
use std::cell::Cell;
use std::time::Duration;

/// Readings are this many to a threshold. One such part is the most that a poll's CPU time can be out by.
const READINGS_A_THRESHOLD: u64 = 5;
/// With a long threshold they are no further apart than this, so that a worker's rests are still seen.
const LONGEST_INTERVAL: Duration = Duration::from_millis(20);
/// A worker cannot go to sleep and be woken again in less.
const SHORTEST_PARK: Duration = Duration::from_micros(5);
/// A thread that spent this share of its time in polls had no rest, even if it slept in them.
const RESTLESS_PERCENT: u64 = 90;
/// A thread that spent less of its CPU time in polls was doing something other than running tasks.
const RUNTIME_PERCENT: u64 = 10;

pub(super) struct CpuMeter {
    /// The last reading, when it was taken, and when the next is due.
    usage: Cell<Usage>,
    read_at: Cell<Ticks>,
    due: Cell<Ticks>,
    last_end: Cell<Ticks>,
    shortest_park: Cell<Ticks>,
    /// The gaps between polls since the reading in which the thread may have parked.
    gaps: Cell<u64>,
}

impl CpuMeter {
    pub(super) const fn new() -> CpuMeter {
        CpuMeter {
            usage: Cell::new(Usage { cpu_ns: 0, sleeps: 0, preemptions: 0 }),
            read_at: Cell::new(Ticks::ZERO),
            due: Cell::new(Ticks::ZERO),
            last_end: Cell::new(Ticks::ZERO),
            shortest_park: Cell::new(Ticks::ZERO),
            gaps: Cell::new(0),
        }
    }

    /// The start of a poll that begins now. At the thread's first poll, its samples begin, each with what `tag` gives.
    #[inline(always)]
    pub(super) fn start(&self, slot: &'static Slot, tag: fn() -> [u64; 4]) -> Ticks {
        let now = clock::now();
        if now >= self.due.get() {
            return self.read(slot, tag);
        }
        let may_have_parked = now.0.wrapping_sub(self.last_end.get().0) > self.shortest_park.get().0;
        self.gaps.set(self.gaps.get() + u64::from(may_have_parked));
        now
    }

    #[inline(always)]
    pub(super) fn stop(&self, slot: &Slot, length: Ticks, end: Ticks) {
        slot.polled.set(Ticks(slot.polled.get().0.wrapping_add(length.0)));
        self.last_end.set(end);
    }

    #[cold]
    fn read(&self, slot: &'static Slot, tag: fn() -> [u64; 4]) -> Ticks {
        if self.read_at.get() == Ticks::ZERO {
            slot.attach(tag);
        }
        let (rate, usage, polled) = (Rate::get(), os::own_usage(), slot.polled.get());
        let (earlier, now) = (self.usage.replace(usage), clock::now());
        let elapsed = now - self.read_at.replace(now);
        let cpu = rate.ticks(Duration::from_nanos(usage.cpu_ns.saturating_sub(earlier.cpu_ns)));
        let has_rested = usage.sleeps != earlier.sleeps || polled * 100 < cpu * RUNTIME_PERCENT;
        if has_rested && polled * 100 < elapsed * RESTLESS_PERCENT {
            slot.rested_at.set(now);
        }
        slot.note_reading(now, usage.cpu_ns);
        self.due.set(now + (SETTINGS.threshold.get() / READINGS_A_THRESHOLD).min(rate.ticks(LONGEST_INTERVAL)));
        self.shortest_park.set(rate.ticks(SHORTEST_PARK));
        self.gaps.set(0);
        now
    }

    /// Whether the thread went to sleep in the poll that has just ended with this usage.
    pub(super) fn has_slept(&self, usage: Usage) -> bool {
        let earlier = self.usage.get();
        let sleeps = usage.sleeps.saturating_sub(earlier.sleeps);
        // If nothing took its core, any time off the CPU was a sleep, wherever the other sleeps were.
        sleeps > if usage.preemptions == earlier.preemptions { 0 } else { self.gaps.get() }
    }
}
