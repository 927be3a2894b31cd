//! Tells a count of tasks that keeps growing from a crowd that is steady, or that came and stayed.

/// A history keeps this many points.
const MAX_POINTS: usize = 64;
/// Fewer new tasks than this are no leak.
const LEAST_GROWTH: u64 = 100;
/// Growth must be seen in each of this many parts of a time that is at least this long.
const PARTS: i64 = 5;
const SHORTEST_NS: i64 = 1_000_000_000;
/// A count that is still growing may have dipped to this share of its peak.
const MIN_SHARE_OF_PEAK: f64 = 0.9;
/// Each part must have at least one in this of an even share of the growth.
const EVENNESS: u64 = 5;
/// A count that has grown by less than half must never have fallen, in this many snapshots. A crowd wanders.
const STEADY_POINTS: usize = 12;

/// The number of tasks at one place, by time.
#[derive(Clone, Debug, Default)]
pub(super) struct History(Vec<(i64, u64)>);

/// How a count has grown up to the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub from: u64,
    pub to: u64,
    pub within_ns: u64,
    pub end_unix_ns: i64,
}

impl History {
    pub(super) fn add(&mut self, unix_ns: i64, count: u64) {
        self.0.insert(self.0.partition_point(|&(at, _)| at <= unix_ns), (unix_ns, count));
        if self.0.len() > MAX_POINTS {
            // The point whose neighbours are closest, so that what is left is spread evenly.
            let gap = |&index: &usize| self.0[index + 1].0.abs_diff(self.0[index - 1].0);
            let crowded = (1..self.0.len() - 1).min_by_key(gap);
            if let Some(index) = crowded {
                let _ = self.0.remove(index);
            }
        }
    }

    /// `None` unless it was still growing at `end`, over the whole of its history or the last half or quarter.
    pub(super) fn growth(&self, end: i64) -> Option<Growth> {
        let (&(first, _), &(_, to)) = (self.0.first()?, self.0.last().filter(|&&(at, _)| at == end)?);
        let peak = self.0.iter().map(|&(_, count)| count).max()?;
        if (to as f64) < peak as f64 * MIN_SHARE_OF_PEAK {
            return None;
        }
        let count_at =
            |time: i64| self.0[..self.0.partition_point(|&(at, _)| at <= time)].last().map_or(0, |&(_, count)| count);
        [1, 2, 4].into_iter().map(|part| end.saturating_sub(first) / part).filter(|&span| span >= SHORTEST_NS).find_map(
            |span| {
                let counts: Vec<u64> = (0..=PARTS).rev().map(|part| count_at(end - span / PARTS * part)).collect();
                let (from, grown) = (counts[0], to.saturating_sub(counts[0]));
                let is_even = counts
                    .windows(2)
                    .all(|pair| pair[1].saturating_sub(pair[0]) >= (grown / PARTS as u64 / EVENNESS).max(1));
                let points: Vec<_> = self.0.iter().filter(|(at, _)| (end - span..=end).contains(at)).collect();
                let is_steady = points.len() >= STEADY_POINTS && points.is_sorted_by_key(|&&(_, count)| count);
                (grown >= LEAST_GROWTH && is_even && (grown >= from / 2 || is_steady)).then_some(Growth {
                    from,
                    to,
                    within_ns: span as u64,
                    end_unix_ns: end,
                })
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A count each second.
    fn grows(counts: impl IntoIterator<Item = u64>) -> bool {
        let mut history = History::default();
        for (second, count) in (0..).zip(counts) {
            history.add(second * 1_000_000_000, count);
        }
        history.growth(history.0.last().unwrap().0).is_some()
    }

    #[test]
    fn a_leak_is_found_whether_it_is_fast_slow_or_late() {
        assert!(grows((0..8).map(|second| 3000 * second)));
        assert!(grows((0..3600).map(|second| 1_000_000 + second)));
        assert!(grows((0..1000u64).map(|second| 50 + 10 * second.saturating_sub(600))));
        let mut dipped = History((0..10).map(|step| (step * 250_000_000, 1000 * step as u64)).collect());
        dipped.add(2_500_000_000, 8900);
        assert_eq!(dipped.growth(2_500_000_000).map(|growth| growth.to), Some(8900));
    }

    #[test]
    fn a_crowd_that_arrives_wanders_or_leaves_is_none() {
        assert!(!grows((0..60).map(|second| (1000 * second).min(10_000))));
        assert!(!grows((0..60).map(|second| 10_000 - 300 * (30u64.abs_diff(second)))));
        assert!(!grows((0..60).map(|second| if second < 58 { 10 } else { 5000 })));
        assert!(!grows(0..60));
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            assert!(!grows((0..120).map(|_| random.u64(4000..5000))), "{seed}");
        }
    }
}
