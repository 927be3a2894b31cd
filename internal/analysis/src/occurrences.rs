//! In which processes something was seen, and when.

use std::collections::BTreeSet;

/// Enough to show a pattern on a timeline. A service keeps this many for each await.
const MAX_PERIODS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Occurrence {
    pub run: u64,
    pub end_unix_ns: i64,
    pub length_ns: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Occurrences {
    /// Every run that had one.
    pub runs: BTreeSet<u64>,
    /// The longest first.
    pub longest: Vec<Occurrence>,
}

impl Occurrences {
    pub fn add(&mut self, run: u64, end_unix_ns: i64, length_ns: u64) {
        self.runs.insert(run);
        let rank = self.longest.partition_point(|known| known.length_ns >= length_ns);
        if rank < MAX_PERIODS {
            self.longest.truncate(MAX_PERIODS - 1);
            self.longest.insert(rank, Occurrence { run, end_unix_ns, length_ns });
        }
    }

    pub fn absorb(&mut self, other: &Occurrences) {
        self.runs.extend(&other.runs);
        for it in &other.longest {
            self.add(it.run, it.end_unix_ns, it.length_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_longest_and_every_run() {
        let mut seen = Occurrences::default();
        for run in 0..1000 {
            seen.add(run, 0, run * 7 % 1000);
        }
        let lengths: Vec<u64> = seen.longest.iter().map(|it| it.length_ns).collect();
        assert_eq!((seen.runs.len(), lengths), (1000, (936..1000).rev().collect()));
    }
}
