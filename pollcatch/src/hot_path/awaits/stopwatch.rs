//! Splits one future's life into running, queued and waiting, and the waiting by await. The parts add up to the whole.

use super::current::{current, with_memory};
use crate::clock::{self, Ticks};
use crate::hot_path::sites::Site;
use std::sync::atomic::Ordering::Relaxed;

/// The awaits that are told apart in one future. When there are more, the one with the least time joins the rest.
const MAX_AWAITS: usize = 7;

/// The waits of one future at one await.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AwaitTime {
    pub(crate) site: Site,
    pub(crate) count: u32,
    pub(crate) time: Ticks,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stopwatch {
    /// Zero until the first poll.
    pub(crate) start: Ticks,
    pub(crate) running: Ticks,
    pub(crate) queued: Ticks,
    /// The first has no site, and holds the time at any await that is not among the others.
    awaits: [AwaitTime; 1 + MAX_AWAITS],
    /// The end of the time that has been counted.
    pub(crate) counted_to: Ticks,
    /// The last await that it reached, and whether it has others open, as in a `select!`.
    resting_at: Site,
    has_branches: bool,
    /// The thread's count of clones as the open poll began.
    clones_before: u32,
}

impl Stopwatch {
    /// Called before each poll, and before a drop.
    #[inline]
    pub(crate) fn resume(&mut self) {
        let (now, since) = (clock::now(), self.counted_to);
        self.counted_to = now.max(since);
        self.clones_before = with_memory(|memory| memory.clones.get().0);
        if self.start == Ticks::ZERO {
            self.start = now;
            return;
        }
        let Some(task) = current() else { return self.add(self.resting_at, 1, now - since) };
        // A task that yields, or is woken while it runs, waits only for a worker.
        let woken_at = task.woken_at.clamp(since, self.counted_to);
        self.queued += now - woken_at;
        if woken_at == since {
            return;
        }
        let is_own_branch =
            self.has_branches && task.woken_by != Site::NONE && task.woken_by.label() == self.resting_at.label();
        let site = if is_own_branch { task.woken_by } else { self.resting_at };
        // A wake for something else in the task ends no wait of this future's.
        let has_ended = task.woken_by == site || task.woken_by == Site::NONE;
        self.add(site, has_ended.into(), woken_at - since);
    }

    /// Called after each poll.
    #[inline]
    pub(crate) fn pause(&mut self) {
        let now = clock::now().max(self.counted_to);
        self.running += now - self.counted_to;
        self.counted_to = now;
        let (clones, site) = with_memory(|memory| memory.clones.get());
        match clones.wrapping_sub(self.clones_before) {
            0 => {}
            // An untagged await clones only once, so it may be open beside this one.
            1 => {
                let has_untagged = current().is_some_and(|task| task.record.untagged_marks.load(Relaxed) > 0);
                self.has_branches = has_untagged && (self.has_branches || site != self.resting_at);
                self.resting_at = site;
            }
            _ => (self.resting_at, self.has_branches) = (site, true),
        }
    }

    fn add(&mut self, site: Site, count: u32, time: Ticks) {
        let index = self.awaits.iter().position(|known| known.site == site).unwrap_or_else(|| {
            let least = (1..=MAX_AWAITS).min_by_key(|&index| self.awaits[index].time).unwrap_or(1);
            let old = std::mem::replace(&mut self.awaits[least], AwaitTime { site, ..AwaitTime::default() });
            self.awaits[0].count = self.awaits[0].count.saturating_add(old.count);
            self.awaits[0].time += old.time;
            least
        });
        self.awaits[index].count = self.awaits[index].count.saturating_add(count);
        self.awaits[index].time += time;
    }

    /// The awaits that it has spent time at.
    pub(crate) fn awaits(&self) -> impl Iterator<Item = AwaitTime> {
        self.awaits.iter().filter(|at| at.time > Ticks::ZERO).map(|at| AwaitTime { count: at.count.max(1), ..*at })
    }
}

/// Whether the calling thread is polling a task whose awaits are watched.
#[inline]
pub(crate) fn is_in_task() -> bool {
    current().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_too_many_awaits_the_longest_keep_their_names_and_no_time_is_lost() {
        let mut stopwatch = Stopwatch::default();
        stopwatch.add(Site(1), 1, Ticks(1000));
        for site in 2..=20 {
            stopwatch.add(Site(site), 1, Ticks(10));
        }
        assert_eq!(stopwatch.awaits().map(|at| at.time.0).sum::<u64>(), 1190);
        assert_eq!(stopwatch.awaits().find(|at| at.site == Site(1)).map(|at| at.time), Some(Ticks(1000)));
    }
}
