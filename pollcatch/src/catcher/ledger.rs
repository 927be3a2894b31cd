//! The totals of the waits that have ended since the last snapshot was written, by site.

use crate::awaits::sites::Site;
use crate::awaits::{self, Wait};
use crate::clock::Ticks;
use pollcatch_report::waits::Limit;
use std::collections::{BTreeMap, HashMap};

/// The most ways in which waits are told apart.
const MAX_KINDS: usize = 1024;
/// Lengths are alike if they share this many leading bits, and so are within 7% of each other.
const ALIKE_BITS: u32 = 5;

#[derive(Debug, Default)]
pub(super) struct Totals {
    /// By lengths that are alike: their sum, and their count.
    pub(super) lengths: BTreeMap<u64, (Ticks, u64)>,
    /// The longest, and when it ended.
    pub(super) longest: (Ticks, Ticks),
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// By whether they were for the pool, and the sites of the wait, the releaser and what that had awaited.
    pub(super) totals: HashMap<(bool, [Site; 3]), Totals>,
    /// By site, the last wait that a release ended.
    pub(super) taken: HashMap<Site, Wait>,
}

impl Ledger {
    pub(super) fn add(&mut self, wait: Wait) {
        let (key, length) =
            ((wait.is_for_pool, [wait.site, wait.releaser, wait.held_over]), wait.period.end - wait.period.start);
        if self.totals.len() >= MAX_KINDS && !self.totals.contains_key(&key) {
            return awaits::reached(Limit::Events);
        }
        let (totals, dropped) =
            (self.totals.entry(key).or_default(), (length.0 | 1).ilog2().saturating_sub(ALIKE_BITS - 1));
        let (sum, count) = totals.lengths.entry(length.0 >> dropped << dropped).or_default();
        (*sum, *count, totals.longest) = (*sum + length, *count + 1, totals.longest.max((length, wait.period.end)));
        if wait.taker != 0 && self.taken.get(&wait.site).is_none_or(|last| last.period.end <= wait.period.end) {
            self.taken.insert(wait.site, wait);
        }
    }
}
