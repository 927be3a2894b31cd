//! Notices from counts alone that a hang may have begun, so that snapshots come sooner. The analysis decides if it has.

use super::reader::Branch;
use crate::clock::{Rate, Ticks};
use crate::hot_path::profile::{ProfileTable, Subject};
use crate::hot_path::sites::Site;
use crate::hot_path::slots;
use pollcatch_analysis::waits::FAR_LONGER;
use pollcatch_format::WaitEnd;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

/// How many waits have ended at one site. The counts wrap.
#[derive(Clone, Copy, Default)]
struct Ends {
    woken: u32,
    cancelled: u32,
}

/// Of the sites that wait for a lock, a permit or room.
fn read_ends() -> HashMap<Site, Ends> {
    let mut all: HashMap<Site, Ends> = HashMap::new();
    for (subject, row) in slots::profiles().into_iter().flat_map(ProfileTable::rows) {
        if let Subject::Waits { site, end, .. } = subject
            && !site.is_idle()
        {
            let ends = all.entry(site).or_default();
            let count = if end == WaitEnd::Cancelled { &mut ends.cancelled } else { &mut ends.woken };
            *count = count.wrapping_add(row.count.load(Relaxed));
        }
    }
    all
}

/// Follows the sites at which waits for a lock, a permit or room are cancelled, and none is woken.
#[derive(Default)]
pub(super) struct Cancellations {
    ends: HashMap<Site, Ends>,
    since: HashMap<Site, Ticks>,
}

impl Cancellations {
    /// For how long that has gone on at the site where it began last, of those where it still goes on.
    pub(super) fn review(&mut self, now: Ticks) -> Option<Ticks> {
        self.update(read_ends(), now)
    }

    fn update(&mut self, all: HashMap<Site, Ends>, now: Ticks) -> Option<Ticks> {
        let mut latest = None;
        for (site, ends) in all {
            let before = self.ends.insert(site, ends).unwrap_or_default();
            if ends.woken != before.woken {
                self.since.remove(&site);
            } else if ends.cancelled != before.cancelled {
                latest = latest.max(Some(*self.since.entry(site).or_insert(now)));
            }
        }
        latest.map(|since| now - since)
    }
}

/// Whether a wait here is far longer than any that has ended. `usual_ns` is the longest of those that has been read.
pub(super) fn outlasts_history(branch: &Branch, usual_ns: u64) -> bool {
    let is_far_longer = Rate::get().nanos(branch.longest) >= usual_ns.saturating_mul(FAR_LONGER);
    branch.is_certain && branch.overdue > 0 && branch.ended_before > 0 && is_far_longer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_cancellations_ages_until_a_wait_is_woken() {
        let mut cancellations = Cancellations::default();
        let steps = [(1, 0), (1, 1), (1, 4), (1, 4), (1, 5), (2, 6), (2, 7)];
        let ages: Vec<Option<u64>> = (0..)
            .zip(steps)
            .map(|(now, (woken, cancelled))| {
                cancellations.update([(Site(1), Ends { woken, cancelled })].into(), Ticks(now))
            })
            .map(|age| Some(age?.0))
            .collect();
        assert_eq!(ages, [None, Some(0), Some(1), None, Some(3), None, Some(0)]);
    }
}
