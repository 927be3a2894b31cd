//! The waits that have ended since the last snapshot was written, by site and by who ended them.

use crate::clock::{Rate, Ticks};
use crate::hot_path::sites::Site;
use crate::hot_path::{EndedWait, reached};
use pollcatch_analysis::Lengths;
use pollcatch_format::Limit;
use std::collections::HashMap;

/// The most ways in which waits are told apart.
const MAX_KINDS: usize = 1024;
/// Lengths are alike if they share this many leading bits, and so are within 7% of each other.
const ALIKE_BITS: u32 = 5;

/// What the waits of one total have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct WaitKey {
    pub(super) site: Site,
    pub(super) releaser: Site,
    pub(super) held_over: Site,
    pub(super) is_for_pool: bool,
    pub(super) is_certain: bool,
    pub(super) was_running: bool,
}

#[derive(Clone, Debug)]
pub(super) struct WaitTotal {
    /// In nanoseconds.
    pub(super) lengths: Lengths,
    pub(super) longest_ended_at: Ticks,
}

/// The watchdog adds to it, and each snapshot that is written takes from it.
#[derive(Debug, Default)]
pub(crate) struct WaitTotals {
    pub(super) totals: HashMap<WaitKey, WaitTotal>,
    /// By site, the last wait that a release ended.
    pub(super) last_released: HashMap<Site, EndedWait>,
}

impl WaitTotals {
    pub(crate) fn add(&mut self, wait: EndedWait, rate: Rate) {
        let EndedWait { site, releaser, held_over, is_for_pool, is_certain, was_running, .. } = wait;
        let key = WaitKey { site, releaser, held_over, is_for_pool, is_certain, was_running };
        let is_sample = site.is_idle() && !is_for_pool;
        if !self.totals.contains_key(&key) {
            if is_sample && self.totals.len() >= MAX_KINDS / 2 {
                return;
            } else if self.totals.len() >= MAX_KINDS {
                return reached(Limit::Events);
            }
        }
        let blank = || WaitTotal { lengths: Lengths::with_precision(ALIKE_BITS), longest_ended_at: Ticks::ZERO };
        let total = self.totals.entry(key).or_insert_with(blank);
        let nanos = rate.nanos(wait.period.end - wait.period.start);
        if nanos >= total.lengths.max {
            total.longest_ended_at = wait.period.end;
        }
        total.lengths.add(nanos);
        let is_latest = self.last_released.get(&site).is_none_or(|last| last.period.end <= wait.period.end);
        if wait.taker.is_some() && is_latest && !is_sample {
            self.last_released.insert(site, wait);
        }
    }

    /// Whether a release has ended a wait at this site since that time.
    pub(super) fn has_released(&self, site: Site, since: Ticks) -> bool {
        self.last_released.get(&site).is_some_and(|wait| wait.period.end > since)
    }
}
