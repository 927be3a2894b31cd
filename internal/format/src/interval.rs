//! Times, as payloads hold them.

use super::wire::{Reader, Writer};

/// A stretch of time, with what a reader needs to place it on the file's clock, whichever that is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interval {
    /// Whether the ticks are monotonic nanoseconds, and not the timestamp counter's.
    pub monotonic: bool,
    /// The rate of the ticks. Never 0.
    pub ticks_per_second: u64,
    /// The start, in ticks.
    pub start: u64,
    /// The end, in ticks.
    pub end: u64,
    /// When the payload was written, in ticks.
    pub written: u64,
    /// The same moment, in monotonic nanoseconds.
    pub written_monotonic_ns: u64,
}

impl Interval {
    /// From the start to `ticks`, in nanoseconds.
    pub fn nanos_to(&self, ticks: u64) -> u64 {
        (ticks.saturating_sub(self.start) as f64 * 1e9 / self.ticks_per_second as f64) as u64
    }

    pub(super) fn write(&self, out: Writer) -> Writer {
        out.u8(self.monotonic.into()).u64s(&[
            self.ticks_per_second,
            self.start,
            self.end,
            self.written,
            self.written_monotonic_ns,
        ])
    }

    pub(super) fn read(input: &mut Reader<'_>) -> Option<Interval> {
        Some(Interval {
            monotonic: input.u8()? == 1,
            ticks_per_second: input.u64().filter(|&rate| rate > 0)?,
            start: input.u64()?,
            end: input.u64()?,
            written: input.u64()?,
            written_monotonic_ns: input.u64()?,
        })
    }
}
