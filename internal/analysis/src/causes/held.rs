//! For each cause, the time in which every worker of its runtime was in a long poll at once.

use foldhash::HashMap;

/// When this many stretches wait, the older half is settled. One that comes later still loses what is before that.
const MAX_WAITING: usize = 1 << 15;

/// A poll's start and end, and a cause of it. Only the first cause of a poll takes up the worker.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeldStretch {
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) cause: usize,
    pub(super) takes_worker: bool,
}

#[derive(Debug, Default)]
pub(super) struct Held {
    /// By run, runtime and count of workers: the time settled up to, and the stretches that reach past it.
    runtimes: HashMap<(u64, u32, u32), (i64, Vec<HeldStretch>)>,
    waiting: usize,
    totals: HashMap<usize, u64>,
}

impl Held {
    pub(super) fn add(&mut self, runtime: (u64, u32, u32), stretch: HeldStretch) {
        self.totals.entry(stretch.cause).or_default();
        self.runtimes.entry(runtime).or_insert((i64::MIN, Vec::new())).1.push(stretch);
        self.waiting += 1;
        if self.waiting >= MAX_WAITING {
            self.settle(|stretches| stretches[stretches.len() / 2].end);
        }
    }

    fn settle(&mut self, until: fn(&[HeldStretch]) -> i64) {
        self.waiting = 0;
        for (&(_, _, workers), (settled, stretches)) in self.runtimes.iter_mut().filter(|(_, (_, all))| !all.is_empty())
        {
            stretches.sort_unstable_by_key(|stretch| stretch.end);
            let (from, until) = (*settled, until(stretches).max(*settled));
            let edges = |stretch: &HeldStretch| {
                [(stretch.start, 1), (stretch.end, -1)].map(|(at, step)| (at.clamp(from, until), -step, *stretch))
            };
            let mut edges: Vec<(i64, i64, HeldStretch)> = stretches.iter().flat_map(edges).collect();
            edges.sort_unstable_by_key(|&(at, step, _)| (at, step));
            // A clock that runs only while every worker is held, and each open cause's count and reading of it.
            let (mut busy, mut clock, mut last) = (0i64, 0u64, from);
            let mut open: HashMap<usize, (i64, u64)> = HashMap::default();
            for (at, step, stretch) in edges {
                clock += if busy >= workers.into() { at.abs_diff(last) } else { 0 };
                (last, busy) = (at, busy - step * i64::from(stretch.takes_worker));
                let (count, since) = open.entry(stretch.cause).or_default();
                let total = self.totals.entry(stretch.cause).or_default();
                *total = total.saturating_add(if *count > 0 { clock - *since } else { 0 });
                (*count, *since) = (*count - step, clock);
            }
            stretches.retain(|stretch| stretch.end > until);
            (*settled, self.waiting) = (until, self.waiting + stretches.len());
        }
    }

    /// The time, by cause.
    pub(super) fn finish(mut self) -> HashMap<usize, u64> {
        self.settle(|_| i64::MAX);
        self.totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_with_every_worker_held_counts_and_only_once() {
        let mut held = Held::default();
        for round in 0..20_000 {
            for (start, end, cause) in [(0, 50, 0), (20, 60, 0), (55, 90, 1)] {
                let (start, end) = (start + round * 100, end + round * 100);
                held.add((1, 1, 2), HeldStretch { start, end, cause, takes_worker: true });
            }
        }
        let totals = held.finish();
        assert_eq!((totals[&0], totals[&1]), (35 * 20_000, 5 * 20_000));
    }
}
