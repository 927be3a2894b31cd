//! The times by which the tracker acts, and the looks that it may spend.

use super::account::Conditions;
use crate::clock::Ticks;

/// Looks cost about 30 µs, so this many a second keeps a storm to a few percent of a core.
const LOOKS_A_SECOND: u64 = 2000;
const BURST: u64 = 128;

pub(super) struct Rules {
    pub(super) conditions: Conditions,
    pub(super) millisecond: Ticks,
    /// The looks that may be taken, as the time that it took to earn them.
    credit: Ticks,
    credited: Ticks,
    /// When a look was last refused.
    refused: Option<Ticks>,
}

impl Rules {
    pub(super) fn new() -> Rules {
        let conditions = Conditions { threshold: Ticks::NEVER, ..Conditions::default() };
        Rules { conditions, millisecond: Ticks(1), credit: Ticks::NEVER, credited: Ticks::ZERO, refused: None }
    }

    pub(super) fn threshold(&self) -> Ticks {
        self.conditions.threshold
    }

    /// The longest sleep while any thread is at work. No poll can begin after one round and be long before the next.
    pub(super) fn period(&self) -> Ticks {
        (self.threshold() * 4 / 5).min((self.threshold() / 2).max(self.millisecond * 8)).min(self.millisecond * 100)
    }

    /// The time until the next look at a poll of this age. It bounds the error in each stack's time.
    pub(super) fn between_looks(&self, age: Ticks) -> Ticks {
        let closest = (self.threshold() / 4).min(self.millisecond * 25).max(self.millisecond / 4);
        if age > self.millisecond * 10_000 {
            self.millisecond * 50
        } else {
            (age / 50).min(self.threshold()).max(closest)
        }
    }

    /// A poll is stuck once it is over this.
    pub(super) fn stuck_after(&self) -> Ticks {
        self.threshold().max(self.millisecond * 1000)
    }

    /// A worker is busy once it has gone this long without a rest.
    pub(super) fn busy_after(&self) -> Ticks {
        (self.threshold() * 3).max(self.millisecond * 30)
    }

    pub(super) fn earn(&mut self, now: Ticks) {
        // Until the times are set, a look has no price.
        if self.threshold() == Ticks::NEVER {
            return;
        }
        self.credit = (self.credit + (now - std::mem::replace(&mut self.credited, now))).min(self.price() * BURST);
    }

    /// Whether there have lately been more long polls than looks.
    pub(super) fn is_storm(&self) -> bool {
        self.refused.is_some_and(|refused| self.credited - refused < self.millisecond * 1000)
    }

    fn price(&self) -> Ticks {
        self.millisecond * 1000 / LOOKS_A_SECOND
    }

    /// Whether a look may be taken. Half the burst is kept for polls that have had none.
    pub(super) fn spend(&mut self, is_first: bool) -> bool {
        let allowed = self.credit >= self.price() * if is_first { 1 } else { BURST / 2 };
        self.refused = if allowed { self.refused } else { Some(self.credited) };
        self.credit = self.credit - if allowed { self.price() } else { Ticks::ZERO };
        allowed
    }
}
