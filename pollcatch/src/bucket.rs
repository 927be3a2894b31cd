//! A token bucket, on a clock that is passed in.

use crate::clock::Ticks;

/// It starts full.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bucket {
    /// When all that has been spent will have been earned back.
    full_at: Ticks,
}

impl Bucket {
    /// Takes a token, if there is one in a bucket that holds `burst` and earns one in each `interval`.
    pub(crate) fn take(&mut self, now: Ticks, interval: Ticks, burst: u64) -> bool {
        let full_at = self.full_at.max(now) + interval;
        let has_token = burst > 0 && full_at - now <= interval * burst;
        self.full_at = if has_token { full_at } else { self.full_at };
        has_token
    }
}
