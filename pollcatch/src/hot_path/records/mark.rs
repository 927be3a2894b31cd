//! One await of a task.

use crate::clock::SharedTicks;
use crate::hot_path::sites::{SITE_BITS, Site};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum MarkState {
    #[default]
    Empty,
    /// A tagged waker names this mark. The mark is not reused until that waker has gone.
    Tagged,
    /// The same, and it awaits a blocking job that has no thread yet.
    Queued,
    /// The same, and the waker has been woken by reference.
    Woken,
    /// Its waker has no tag, so only the task's counts can say whether it still waits.
    Counted,
    /// The same. A wait has ended since, but the counts then showed that each mark still had a waker.
    Confirmed,
    /// The same. The counts have not matched the marks, so the next end of any wait puts it in doubt for good.
    Unbalanced,
    /// It has no waker. A child was woken at this site, and its parent has not been polled since.
    Unpolled,
}

impl MarkState {
    #[inline(always)]
    pub(crate) fn is_untagged(self) -> bool {
        matches!(self, MarkState::Counted | MarkState::Confirmed | MarkState::Unbalanced)
    }

    #[inline(always)]
    pub(crate) fn is_tagged_wait(self) -> bool {
        matches!(self, MarkState::Tagged | MarkState::Queued)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Mark {
    pub(crate) state: MarkState,
    pub(crate) site: Site,
    /// For an untagged mark, [`Counts::ends`](super::Counts::ends) when it was last known to wait.
    /// For an unpolled one, the site of the parent.
    pub(crate) ends: u16,
    /// Its place among all of the task's clones.
    pub(crate) sequence: u32,
}

const STATE_BITS: u32 = 3;

/// Where a mark is kept, with the start of its wait.
#[derive(Default)]
pub(crate) struct MarkCell {
    word: AtomicU64,
    pub(crate) since: SharedTicks,
}

impl Mark {
    /// From the lowest bit: the state, the site, the ends and the sequence.
    #[inline(always)]
    fn pack(self) -> u64 {
        let low =
            self.state as u32 | u32::from(self.site.0) << STATE_BITS | u32::from(self.ends) << (STATE_BITS + SITE_BITS);
        u64::from(low) | u64::from(self.sequence) << u32::BITS
    }

    #[inline(always)]
    fn unpack(word: u64) -> Mark {
        let state = match word % (1 << STATE_BITS) {
            1 => MarkState::Tagged,
            2 => MarkState::Queued,
            3 => MarkState::Woken,
            4 => MarkState::Counted,
            5 => MarkState::Confirmed,
            6 => MarkState::Unbalanced,
            7 => MarkState::Unpolled,
            _ => MarkState::Empty,
        };
        Mark {
            state,
            site: Site(((word >> STATE_BITS) % (1 << SITE_BITS)) as u16),
            ends: (word as u32 >> (STATE_BITS + SITE_BITS)) as u16,
            sequence: (word >> u32::BITS) as u32,
        }
    }
}

impl MarkCell {
    #[inline(always)]
    pub(crate) fn get(&self) -> Mark {
        Mark::unpack(self.word.load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn set(&self, mark: Mark) {
        self.word.store(mark.pack(), Release);
    }

    #[inline(always)]
    pub(crate) fn clear(&self) {
        self.word.store(0, Release);
    }

    /// For a thread that does not hold the mark's waker. Returns whether the mark was still `old`.
    pub(crate) fn change_state(&self, old: Mark, state: MarkState) -> bool {
        self.word.compare_exchange(old.pack(), Mark { state, ..old }.pack(), Release, Relaxed).is_ok()
    }
}
