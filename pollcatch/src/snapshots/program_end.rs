//! Decides which snapshot stands for the program's end. Nothing else guesses at that.
//!
//! As `main` returns it drops its senders and guards, which wakes tasks that would have waited for ever. The runtime then
//! drops the rest. A snapshot that is taken meanwhile shows neither a leak nor a hang, so an earlier one must stand.

use super::reader::RawSnapshot;
use super::totals::WaitTotals;
use crate::clock::{Rate, Ticks};
use crate::sync::lock;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Tasks that go this soon before the `Catcher` stops went with the program. Ending thousands takes tens of milliseconds.
const SHUTDOWN_TIME: Duration = Duration::from_millis(250);
/// A fall of this share of the parked tasks may be the shutdown. A smaller one hides no leak.
const MIN_FALL: f64 = 0.1;

/// What `#[pollcatch::main]` says as its body returns. Under `run`, or with a `Catcher` alone, nobody says it.
#[derive(Clone, Debug, Default)]
pub(crate) struct EndOfMain(Arc<Mutex<Option<(RawSnapshot, u64)>>>);

impl EndOfMain {
    /// `wakes` is how many parked tasks the body's last poll woke.
    #[cfg(feature = "tokio")]
    pub(crate) fn note(&self, snapshot: RawSnapshot, wakes: u64) {
        *lock(&self.0) = Some((snapshot, wakes));
    }

    pub(super) fn has_come(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub(super) fn get(&self) -> Option<(RawSnapshot, u64)> {
        lock(&self.0).clone()
    }
}

#[derive(Default)]
pub(super) struct Ending {
    last: Option<RawSnapshot>,
    /// When the parked tasks were last seen to fall, and the snapshot before that.
    before_fall: Option<(Ticks, RawSnapshot)>,
}

fn is_recent(at: Ticks, now: Ticks) -> bool {
    now - at < Rate::get().ticks(SHUTDOWN_TIME)
}

fn is_fall(gone: u64, left: u64) -> bool {
    gone as f64 > (gone + left) as f64 * MIN_FALL
}

impl Ending {
    /// Follows the snapshots as they are taken. One that the program has asked for was not taken during its end.
    pub(super) fn see(&mut self, snapshot: RawSnapshot, is_asked: bool) {
        let (now, left) = (snapshot.at, snapshot.parked());
        let before = self.last.replace(snapshot);
        self.before_fall.take_if(|(at, _)| is_asked || !is_recent(*at, now));
        if let Some(before) = before
            && !is_asked
            && self.before_fall.is_none()
            && is_fall(before.parked().saturating_sub(left), left)
        {
            self.before_fall = Some((now, before));
        }
    }

    /// The last word on the tasks. `at_stop` was taken as the `Catcher` stopped, and `at_end_of_main` as `EndOfMain` says.
    pub(super) fn last_word(
        &self,
        at_stop: RawSnapshot,
        at_end_of_main: Option<(RawSnapshot, u64)>,
        totals: &WaitTotals,
    ) -> RawSnapshot {
        let mut snapshot = self.pick(at_stop, at_end_of_main, totals);
        // A task whose `JoinHandle` went only with `main` was no leak.
        for group in snapshot.groups.iter_mut().filter(|group| group.is_unreachable) {
            let mut earlier = self.last.iter().flat_map(|last| &last.groups);
            group.is_unreachable = earlier.any(|known| known.is_unreachable && known.function == group.function);
        }
        snapshot
    }

    fn pick(
        &self,
        at_stop: RawSnapshot,
        at_end_of_main: Option<(RawSnapshot, u64)>,
        totals: &WaitTotals,
    ) -> RawSnapshot {
        let now = at_stop.at;
        let latest = match at_end_of_main {
            Some((snapshot, wakes)) if !is_fall(wakes, snapshot.parked()) => return snapshot,
            Some((snapshot, _)) => snapshot,
            // The runtime is still there.
            None if at_stop.tasks > 0 => return at_stop,
            None => at_stop,
        };
        let before_fall = self.before_fall.as_ref().filter(|&&(at, _)| is_recent(at, now)).map(|(_, before)| before);
        let Some(mut standing) = before_fall.or(self.last.as_ref()).cloned() else { return latest };
        for group in &mut standing.groups {
            if group.branches.iter().any(|branch| totals.has_released(branch.site, standing.at)) {
                // Those waits did end, so they must not pass for a hang.
                group.woken += std::mem::take(&mut group.count);
                for branch in &mut group.branches {
                    (branch.longest, branch.total, branch.overdue, branch.overdue_time) = Default::default();
                }
            }
        }
        standing.at = self.last.as_ref().map_or(now, |last| last.at + Ticks(1));
        standing
    }
}

#[cfg(test)]
mod tests {
    use super::super::reader::Group;
    use super::*;

    fn snapshot(millis: u64, count: u64) -> RawSnapshot {
        let at = Rate::get().ticks(Duration::from_millis(millis));
        RawSnapshot { at, tasks: count, groups: vec![Group { count, ..Group::default() }] }
    }

    /// Each snapshot is its time in milliseconds, its parked tasks, and whether it was asked for.
    fn standing(all: &[(u64, u64, bool)], stop: u64, end_of_main: Option<(u64, u64)>) -> u64 {
        let mut ending = Ending::default();
        for &(millis, count, is_asked) in all {
            ending.see(snapshot(millis, count), is_asked);
        }
        let end_of_main = end_of_main.map(|(parked, wakes)| (snapshot(stop, parked), wakes));
        ending.last_word(snapshot(stop, 0), end_of_main, &WaitTotals::default()).parked()
    }

    #[test]
    fn a_snapshot_taken_while_the_program_ends_does_not_stand() {
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false)], 3020, None), 5500);
        assert_eq!(standing(&[(2750, 5500, false), (3000, 4000, false)], 3020, None), 5500);
        assert_eq!(standing(&[(900, 5500, false), (1000, 282, false), (1100, 0, false)], 1120, None), 5500);
    }

    #[test]
    fn tasks_that_went_earlier_or_before_a_flush_stay_gone() {
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false)], 3500, None), 282);
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false), (3010, 0, true)], 3020, None), 0);
        assert_eq!(standing(&[(2750, 5500, false), (3000, 5400, false)], 3020, None), 5400);
    }

    #[test]
    fn the_end_of_main_stands_unless_it_woke_the_tasks() {
        assert_eq!(standing(&[(2750, 5500, false)], 3000, Some((3, 0))), 3);
        assert_eq!(standing(&[(2750, 5500, false)], 3000, Some((3, 6000))), 5500);
        assert_eq!(standing(&[], 50, Some((3, 6000))), 3);
    }
}
