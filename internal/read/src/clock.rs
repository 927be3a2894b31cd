//! Places payloads' times on a file's clock.

use asprof_jfr::Chunk;
use pollcatch_format::Interval;

/// The start of an interval whose event has the time `event_ticks`.
///
/// The emitting thread may have been descheduled between writing the payload and the library's reading of its clock.
/// So the payload's own reading is used, of whichever clock the file turns out to have.
pub(crate) fn start_unix_ns(chunk: &Chunk<'_>, event_ticks: i64, interval: &Interval) -> i64 {
    let lag =
        |written: u64| (event_ticks as u64).checked_sub(written).filter(|&lag| lag / 10 < chunk.ticks_per_second());
    let lag = [interval.written, interval.written_monotonic_ns].into_iter().filter_map(lag).min().unwrap_or(0);
    chunk.unix_ns(event_ticks.wrapping_sub_unsigned(lag)).saturating_sub_unsigned(interval.nanos_to(interval.written))
}

/// A time as the older decoders print it: ticks over their rate.
pub(crate) fn clock_seconds(chunk: &Chunk<'_>, unix_ns: i64) -> f64 {
    chunk.start_ticks() as f64 / chunk.ticks_per_second() as f64
        + unix_ns.saturating_sub(chunk.start_unix_ns()) as f64 / 1e9
}

/// Whether the file's clock may be the monotonic one. Only a recording's first chunk says so, but every chunk of one
/// claims exactly 1 GHz.
#[inline]
pub(crate) fn may_be_monotonic(chunk: &Chunk<'_>) -> bool {
    chunk.ticks_per_second() == 1_000_000_000
}

/// Finds the timestamp counter's rate from moments known on both clocks.
#[derive(Debug, Default)]
pub(crate) struct RateFit {
    pairs: Vec<(u64, i64)>,
    seen: u64,
    /// One pair in two to this power is kept.
    thinning: u32,
}

impl RateFit {
    pub(crate) fn add(&mut self, counter: u64, nanos: i64) {
        if self.seen.trailing_zeros() >= self.thinning {
            self.pairs.push((counter, nanos));
        }
        self.seen += 1;
        if self.pairs.len() == 512 {
            self.pairs = self.pairs.iter().copied().step_by(2).collect();
            self.thinning += 1;
        }
    }

    /// The median slope between pairs half the set apart, which a few delayed events cannot move.
    pub(crate) fn nanos_per_tick(&self) -> Option<f64> {
        let mut pairs = self.pairs.clone();
        pairs.sort_unstable();
        let mut slopes: Vec<f64> = (pairs.iter().zip(&pairs[pairs.len() / 2..]))
            .filter(|(early, late)| late.0 > early.0 && late.1.saturating_sub(early.1) > 100_000)
            .map(|(early, late)| late.1.abs_diff(early.1) as f64 / (late.0 - early.0) as f64)
            .collect();
        slopes.sort_unstable_by(f64::total_cmp);
        slopes.get(slopes.len() / 2).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_survives_delayed_events() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut fit = RateFit::default();
        fit.add(5, 5);
        assert_eq!(fit.nanos_per_tick(), None);
        for step in 1..5000u64 {
            let delay = if random.u8(..10) == 0 { 30_000_000 } else { random.i64(100..400) };
            fit.add(step * 2_500_000, step as i64 * 1_000_000 + delay);
        }
        assert!((fit.nanos_per_tick().unwrap() / 0.4 - 1.0).abs() < 1e-6);
    }
}
