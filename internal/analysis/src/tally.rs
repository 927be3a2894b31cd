//! Sums and spreads, in bounded memory.

use foldhash::HashMap;
use pollcatch_format::Histogram;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;

const MAX_KEYS: usize = 512;
const MAX_EXACT_LENGTHS: usize = 4096;
/// Past that many, the lengths in a bucket share this many leading bits.
const COARSE_BITS: u32 = 9;

/// A sum that a hostile file cannot overflow.
pub fn sum(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add)
}

/// `amount`, times `part` over `whole`.
pub fn scale(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part) / u128::from(whole.max(1))).try_into().unwrap_or(u64::MAX)
}

/// Amounts by key. Past 512 keys, the lighter half is forgotten.
#[derive(Clone, Debug)]
pub struct Tally<K>(HashMap<K, u64>);

impl<K> Default for Tally<K> {
    fn default() -> Tally<K> {
        Tally(HashMap::default())
    }
}

impl<K: Ord + Hash + Clone> Tally<K> {
    pub fn add(&mut self, key: K, amount: u64) {
        if self.0.len() >= MAX_KEYS && !self.0.contains_key(&key) {
            self.0 = self.ranked().into_iter().take(MAX_KEYS / 2).collect();
        }
        let total = self.0.entry(key).or_default();
        *total = total.saturating_add(amount);
    }

    /// The largest first.
    pub fn ranked(&self) -> Vec<(K, u64)> {
        let mut all: Vec<(K, u64)> = self.0.iter().map(|(key, &amount)| (key.clone(), amount)).collect();
        all.sort_unstable_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        all
    }

    pub fn heaviest(&self) -> Option<K> {
        self.0.iter().max_by_key(|&(key, amount)| (amount, Reverse(key))).map(|(key, _)| key.clone())
    }
}

impl<K: Ord + Hash + Clone> FromIterator<(K, u64)> for Tally<K> {
    fn from_iter<I: IntoIterator<Item = (K, u64)>>(items: I) -> Tally<K> {
        let mut tally = Tally::default();
        for (key, amount) in items {
            tally.add(key, amount);
        }
        tally
    }
}

/// A set of lengths, summed up. The percentiles are by nearest rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Percentiles {
    pub total: u64,
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
}

/// A histogram of lengths. It is the only one: for polls, for waits, and in the process as in the decoder.
///
/// Past 4,096 distinct lengths, those that are alike share a bucket, and the percentiles are right to 0.4%.
#[derive(Clone, Debug, Default)]
pub struct Lengths {
    /// By the lowest length that each can hold: the sum of its lengths, and their count.
    buckets: BTreeMap<u64, (u64, u64)>,
    /// How many leading bits the lengths in a bucket share. `None` while each length has its own.
    precision: Option<u32>,
    pub count: u64,
    pub total: u64,
    pub max: u64,
    /// The sum of the squares, for the variance.
    pub squares: f64,
}

impl Lengths {
    /// One whose buckets hold the lengths that share this many leading bits.
    pub fn with_precision(bits: u32) -> Lengths {
        Lengths { precision: Some(bits), ..Lengths::default() }
    }

    pub fn add(&mut self, value: u64) {
        self.add_many(value, 1);
    }

    pub fn add_many(&mut self, value: u64, count: u64) {
        // No file may make the sums of the counts overflow.
        let count = count.min((u64::MAX / 100).saturating_sub(self.count));
        if count == 0 {
            return;
        }
        self.count += count;
        self.max = self.max.max(value);
        self.total = sum([self.total, value.saturating_mul(count)]);
        self.squares += (value as f64).powi(2) * count as f64;
        self.put(value, count);
        if self.precision.is_none() && self.buckets.len() > MAX_EXACT_LENGTHS {
            self.precision = Some(COARSE_BITS);
            for (value, (_, count)) in std::mem::take(&mut self.buckets) {
                self.put(value, count);
            }
        }
    }

    fn put(&mut self, value: u64, count: u64) {
        let dropped = self.precision.map_or(0, |bits| (u64::BITS - value.leading_zeros()).saturating_sub(bits));
        let (total, held) = self.buckets.entry(value >> dropped << dropped).or_default();
        *total = total.saturating_add(value.saturating_mul(count));
        *held += count;
    }

    /// Each bucket's mean length and its count, the shortest first.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        self.buckets.values().map(|&(total, count)| (total / count, count))
    }

    pub fn absorb(&mut self, other: &Lengths) {
        let total = sum([self.total, other.total]);
        for (value, count) in other.buckets() {
            self.add_many(value, count);
        }
        (self.total, self.max) = (total, self.max.max(other.max));
    }

    /// Adds what a recording holds. The buckets' middles are scaled so that they add up to the exact total.
    pub fn add_histogram(&mut self, histogram: &Histogram) {
        let rough = sum(histogram.buckets.iter().map(|&(length, count)| length.saturating_mul(count)));
        let total = sum([self.total, histogram.total_ns]);
        for &(length, count) in &histogram.buckets {
            self.add_many(scale(length, histogram.total_ns, rough).min(histogram.max_ns), count);
        }
        (self.total, self.max) = (total, self.max.max(histogram.max_ns));
    }

    /// How many are this long or longer.
    pub fn count_from(&self, least: u64) -> u64 {
        sum(self.buckets.range(least..).map(|(_, &(_, count))| count))
    }

    /// The sum of those that are this long or longer.
    pub fn total_from(&self, least: u64) -> u64 {
        sum(self.buckets.range(least..).map(|(_, &(total, _))| total))
    }

    fn percentile(&self, percent: u64) -> Option<u64> {
        let mut left = (self.count * percent).div_ceil(100);
        for (value, count) in self.buckets() {
            left = left.saturating_sub(count);
            if left == 0 {
                return Some(value);
            }
        }
        None
    }

    /// `None` if there are none.
    pub fn percentiles(&self) -> Option<Percentiles> {
        Some(Percentiles { total: self.total, p50: self.percentile(50)?, p99: self.percentile(99)?, max: self.max })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: impl Iterator<Item = u64>) -> Lengths {
        let mut lengths = Lengths::default();
        for value in values {
            lengths.add(value);
        }
        lengths
    }

    #[test]
    fn percentiles_are_by_nearest_rank_and_stay_small() {
        assert_eq!(
            of((1..=200).rev()).percentiles(),
            Some(Percentiles { total: 20_100, p50: 100, p99: 198, max: 200 })
        );
        assert_eq!(of(0..0).percentiles(), None);
        let many = of(1..=200_000);
        let Percentiles { total, p50, max, .. } = many.percentiles().unwrap();
        assert_eq!((total, max), (20_000_100_000, 200_000));
        assert!(p50.abs_diff(100_000) < 400 && many.buckets.len() < 4096);
    }
}
