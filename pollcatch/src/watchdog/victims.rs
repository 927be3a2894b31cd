//! Charges the time for which tasks were ready, and had no worker, to the long polls that had the workers meanwhile.

use crate::clock::Ticks;
use crate::hot_path::Delay;
use crate::hot_path::sites::Site;
use std::collections::HashMap;
use std::ops::Range;

/// In a storm of more polls than this, no one of them is to blame for a delay.
const MAX_SUSPECTS: usize = 64;
/// A poll's victims are told apart in up to this many ways.
const MAX_KINDS: usize = 64;

/// Some tasks, their share of their delays, and the longest that one waited during the poll.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Charge {
    pub(crate) tasks: u64,
    pub(crate) total: Ticks,
    pub(crate) longest: Ticks,
}

/// By the await that they were woken from, and their label.
pub(crate) type Charges = HashMap<(Site, u16), Charge>;

/// A poll that is open or has just ended.
#[derive(Clone, Debug)]
pub(crate) struct SuspectedPoll {
    pub(crate) thread: u32,
    pub(crate) runtime: u32,
    pub(crate) period: Range<Ticks>,
}

impl SuspectedPoll {
    pub(crate) fn key(&self) -> (u32, Ticks) {
        (self.thread, self.period.start)
    }
}

/// Shares one delay among the polls that it overlaps. `thread` is the one that polled the task in the end, or 0.
pub(crate) fn share(
    delay: &Delay,
    thread: u32,
    suspects: &[SuspectedPoll],
    mut charge: impl FnMut(&SuspectedPoll, Ticks, Ticks),
) {
    let overlap = |suspect: &SuspectedPoll| {
        let is_related = suspect.thread == thread || (suspect.runtime == delay.runtime && delay.runtime != 0);
        let overlap = suspect.period.end.min(delay.period.end) - suspect.period.start.max(delay.period.start);
        if is_related && suspects.len() <= MAX_SUSPECTS { overlap } else { Ticks::ZERO }
    };
    let (length, all) = (
        delay.period.end - delay.period.start,
        suspects.iter().take(MAX_SUSPECTS).fold(Ticks::ZERO, |sum, it| sum + overlap(it)),
    );
    for suspect in suspects.iter().take(MAX_SUSPECTS).filter(|suspect| overlap(suspect) > Ticks::ZERO) {
        charge(suspect, overlap(suspect).scaled(length, all.max(length)), overlap(suspect));
    }
}

pub(crate) fn add(charges: &mut Charges, delay: &Delay, share: Ticks, overlap: Ticks) {
    let key =
        Some((delay.site, delay.site.label())).filter(|key| charges.len() < MAX_KINDS || charges.contains_key(key));
    let charge = charges.entry(key.unwrap_or_default()).or_default();
    *charge = Charge {
        tasks: charge.tasks + u64::from(delay.tasks),
        total: charge.total + share * delay.tasks.into(),
        longest: charge.longest.max(overlap),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_is_charged_once_and_only_to_its_own_runtime() {
        let suspect = |thread, runtime, start, end| SuspectedPoll { thread, runtime, period: Ticks(start)..Ticks(end) };
        let shares = |suspects: &[SuspectedPoll]| {
            let (delay, mut shares) =
                (Delay { period: Ticks(100)..Ticks(200), site: Site::NONE, runtime: 1, tasks: 1 }, Vec::new());
            share(&delay, 7, suspects, |suspect, share, overlap| shares.push((suspect.thread, share.0, overlap.0)));
            shares
        };
        assert_eq!(
            shares(&[suspect(1, 1, 0, 200), suspect(2, 1, 50, 300), suspect(3, 2, 0, 300)]),
            [(1, 50, 100), (2, 50, 100)]
        );
        assert_eq!(
            shares(&[suspect(1, 1, 0, 130), suspect(1, 1, 130, 190), suspect(1, 1, 200, 300)]),
            [(1, 30, 30), (1, 60, 60)]
        );
        assert_eq!(shares(&[suspect(7, 0, 0, 200)]), [(7, 100, 100)]);
    }
}
