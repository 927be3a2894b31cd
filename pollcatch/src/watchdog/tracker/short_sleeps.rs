//! Measures sleeps that are too brief for a sample to land in, such as reads and page faults on a fast disk.
//!
//! Without this, their time would pass for lack of CPU.

use crate::clock::Ticks;
use pollcatch_format::WaitKind;

/// With fewer turns on a core than this, the counts prove nothing.
const LEAST_TURNS: u64 = 8;
/// Nor do they if that many short sleeps could not fill this share of the time.
const MIN_SHARE_OF_TIME: f64 = 0.25;
/// The sleeps are page faults if there is one for every this many turns. The other turns follow preemptions.
const TURNS_PER_FAULT: u64 = 2;

/// What the kernel's scheduler has counted for a thread, at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scheduled {
    /// The time for which it has run, or has waited for a core.
    pub(crate) runnable: Ticks,
    /// How often it has been put on a core.
    pub(crate) turns: u64,
    pub(crate) major_faults: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ShortSleeps {
    first: Option<(Ticks, Scheduled)>,
    /// The time asleep since then, and all of the time since then.
    share: (Ticks, Ticks),
    /// The time since then in which the kernel says that it did not sleep.
    pub(super) runnable: Ticks,
    are_page_faults: bool,
}

impl ShortSleeps {
    pub(super) fn note(&mut self, now: Ticks, counts: Scheduled, longest_short_sleep: Ticks) {
        let (since, earlier) = *self.first.get_or_insert((now, counts));
        let (span, turns) = (now - since, counts.turns.saturating_sub(earlier.turns));
        // The kernel counts neither a hypervisor's pauses nor throttling as a wait, but those come in few, long pieces.
        let most = longest_short_sleep * turns;
        let has_short_sleeps = turns >= LEAST_TURNS && most >= span.times(MIN_SHARE_OF_TIME);
        self.runnable = counts.runnable - earlier.runnable;
        let faults = counts.major_faults.saturating_sub(earlier.major_faults);
        self.are_page_faults = faults * TURNS_PER_FAULT >= turns;
        let asleep = span - self.runnable;
        self.share = (if has_short_sleeps { asleep.min(most) } else { Ticks::ZERO }, span);
    }

    pub(super) fn kind(&self) -> WaitKind {
        if self.are_page_faults { WaitKind::PageFault } else { WaitKind::Other }
    }

    /// How much of this time was spent in them.
    pub(super) fn within(&self, length: Ticks) -> Ticks {
        length.scaled(self.share.0, self.share.1)
    }
}
