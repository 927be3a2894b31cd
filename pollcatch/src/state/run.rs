//! One run of a `Catcher`: its settings, and what it cannot see.

use crate::capture::sampling;
use crate::clock::{Rate, Ticks};
use crate::hot_path::{SETTINGS, slots};
use crate::sync::lock;
use pollcatch_format::Gap;
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

/// A wait or a delay that is shorter than this is not counted.
pub(crate) const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// Whether `instrument` has put Tokio's own poll hooks on a runtime.
pub(crate) static HAS_OFFICIAL_HOOKS: AtomicBool = AtomicBool::new(false);

#[derive(Debug, Default)]
pub(crate) struct Run {
    /// Random, and the same in all of this `Catcher`'s events.
    pub(crate) id: u64,
    pub(crate) started: Ticks,
    /// Why the task vtables are not patched, if they are not.
    pub(crate) no_vtables: Option<&'static str>,
    /// Why awaits are not watched, if they are not.
    pub(crate) no_awaits: Option<String>,
    /// As in a snapshot.
    pub(crate) sees_children: bool,
    pub(crate) sees_measured: bool,
    /// Whether lines are looked up, and whether the path or the peer that a poll waited on is.
    pub(crate) has_lines: bool,
    pub(crate) has_targets: bool,
    /// Whether stacks may be taken with a signal, where the harmless way is closed.
    pub(crate) direct_signal: bool,
    /// Only the tests that share a `Catcher` change it.
    pub(crate) threshold_ns: AtomicU64,
    pub(crate) gaps: Gaps,
}

impl Run {
    pub(crate) fn threshold(&self) -> Duration {
        Duration::from_nanos(self.threshold_ns.load(Relaxed))
    }

    /// The CPU time between a running thread's samples. The kernel rounds each gap up to a tick.
    pub(crate) fn sample_gap(&self) -> Duration {
        /// A long poll gets two samples or more, at least this often. A long threshold gets eight, at most this far apart.
        const USUAL_GAP: Duration = Duration::from_millis(5);
        const LONGEST_GAP: Duration = Duration::from_millis(100);
        let (threshold, tick) = (self.threshold(), sampling::tick());
        let gap = (threshold / 2).min(USUAL_GAP).max((threshold / 8).min(LONGEST_GAP));
        if gap + tick > threshold { gap.min(threshold.saturating_sub(tick).max(tick / 8)) } else { gap }
    }

    pub(crate) fn set_threshold(&self, threshold: Duration) {
        self.threshold_ns.store(threshold.as_nanos() as u64, Relaxed);
        SETTINGS.threshold.set(Rate::calibrated().ticks(threshold));
        if sampling::has_harmless_timers() && sampling::is_intact() {
            slots::sample_every(self.sample_gap());
            if threshold < sampling::tick() {
                self.gaps.add(Gap::Tick);
            }
        } else {
            slots::sample_every(Duration::ZERO);
            self.gaps.add(Gap::Running);
        }
        SETTINGS.wake();
    }

    /// The gaps that a direct signal does not fill.
    pub(crate) fn open_gaps(&self) -> Vec<Gap> {
        lock(&self.gaps.0).iter().copied().filter(|&gap| !self.direct_signal || gap == Gap::Handler).collect()
    }
}

/// The reasons for which polls may lack stacks.
#[derive(Debug, Default)]
pub(crate) struct Gaps(Mutex<BTreeSet<Gap>>);

impl Gaps {
    pub(crate) fn add(&self, gap: Gap) {
        lock(&self.0).insert(gap);
    }

    pub(crate) fn has(&self, gap: Gap) -> bool {
        lock(&self.0).contains(&gap)
    }
}
