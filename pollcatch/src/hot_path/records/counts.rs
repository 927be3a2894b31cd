//! How many wakers a task has. Any thread that clones, wakes or drops one changes these, in one atomic step.

/// `ends` wraps at this.
const ENDS_LIMIT: u16 = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts {
    /// The wakers with no tag that are alive.
    pub(crate) untagged: u32,
    /// Those with a tag. They are counted only for a child, whose record lives as long as it has a waker.
    pub(crate) tagged: u8,
    /// Those that the scheduler holds after a yield. The scheduler wakes each once, so that ends no other wait.
    pub(crate) yields: u8,
    /// How often an untagged waker has been woken or dropped. Each time, any untagged await may have ended.
    pub(crate) ends: u16,
    /// Whether an untagged waker has been woken by reference since the last poll began. That changes no count.
    pub(crate) was_woken_by_ref: bool,
    /// Whether a child's last waker has gone, so that its record is being freed.
    pub(crate) is_dead: bool,
}

impl Counts {
    #[inline(always)]
    pub(super) fn pack(self) -> u64 {
        let high = self.ends | u16::from(self.was_woken_by_ref) << 14 | u16::from(self.is_dead) << 15;
        u64::from(self.untagged) | u64::from(self.tagged) << 32 | u64::from(self.yields) << 40 | u64::from(high) << 48
    }

    #[inline(always)]
    pub(super) fn unpack(word: u64) -> Counts {
        Counts {
            untagged: word as u32,
            tagged: (word >> 32) as u8,
            yields: (word >> 40) as u8,
            ends: (word >> 48) as u16 % ENDS_LIMIT,
            was_woken_by_ref: word >> 62 & 1 != 0,
            is_dead: word >> 63 != 0,
        }
    }

    #[inline(always)]
    pub(crate) fn wakers(self) -> u64 {
        u64::from(self.untagged) + u64::from(self.tagged) + u64::from(self.yields)
    }

    /// What `ends` will be after one more.
    #[inline(always)]
    pub(crate) fn next_end(self) -> u16 {
        (self.ends + 1) % ENDS_LIMIT
    }

    /// A value that `ends` has had, and that it will not have again for as long as can be.
    #[inline(always)]
    pub(crate) fn past_end(self) -> u16 {
        (self.ends + ENDS_LIMIT - 1) % ENDS_LIMIT
    }
}
