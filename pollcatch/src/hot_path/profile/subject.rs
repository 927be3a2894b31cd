//! What a row of the profile counts, and which row that is.

use crate::hot_path::sites::{MAX_SITES, Site};
use crate::labels::MAX_LABELS;
use pollcatch_format::WaitEnd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The most rows that are of two awaits. The table that finds them is twice as large, so that a search is short.
const MAX_PAIRS: usize = 16_384;
const MAX_PROBES: usize = 32;

/// The rows come in this order: sites, pairs, and two for each label.
const FIRST_PAIR: usize = MAX_SITES;
const FIRST_LABEL: usize = FIRST_PAIR + MAX_PAIRS;
pub(super) const ROWS: usize = FIRST_LABEL + 2 * (MAX_LABELS + 1);

/// By hash, a pair's key with its number in the low 16 bits. Then the keys by number.
static NUMBERS: [AtomicU64; 2 * MAX_PAIRS] = [const { AtomicU64::new(0) }; 2 * MAX_PAIRS];
static KEYS: [AtomicU64; MAX_PAIRS] = [const { AtomicU64::new(0) }; MAX_PAIRS];
static PAIR_COUNT: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// The waits at `site` that ended so. The way that they ended says what `other` is.
    Waits {
        site: Site,
        end: WaitEnd,
        other: Site,
    },
    /// The time at `site` of the profiled futures with this label.
    Profiled {
        site: Site,
        label: u16,
    },
    Requests {
        label: u16,
        is_abandoned: bool,
    },
}

#[inline(always)]
fn pair_row(end: WaitEnd, site: Site, other: u16) -> Option<usize> {
    let key = (end as u64 + 1) << 32 | u64::from(site.0) << 16 | u64::from(other);
    let first = (crate::hash::spread(key) >> 32) as usize;
    for index in first..first + MAX_PROBES {
        let entry = &NUMBERS[index % NUMBERS.len()];
        let mut found = entry.load(Acquire);
        if found == 0 {
            found = insert(entry, key)?;
        }
        if found >> 16 == key {
            return Some(FIRST_PAIR + usize::from(found as u16));
        }
    }
    None
}

/// Returns what the entry now holds, which may be another thread's pair.
#[cold]
fn insert(entry: &AtomicU64, key: u64) -> Option<u64> {
    let number =
        PAIR_COUNT.fetch_update(Relaxed, Relaxed, |count| (count < MAX_PAIRS as u32).then_some(count + 1)).ok()?;
    KEYS[number as usize].store(key, Release);
    let ours = key << 16 | u64::from(number);
    Some(entry.compare_exchange(0, ours, AcqRel, Acquire).map_or_else(|theirs| theirs, |_| ours))
}

impl Subject {
    /// `None` if the table of pairs is full.
    #[inline(always)]
    pub(super) fn index(self) -> Option<usize> {
        match self {
            Subject::Waits { site, end: WaitEnd::Woken, other: Site::NONE } => Some(site.0.into()),
            Subject::Waits { site, end: WaitEnd::Woken, other } => {
                pair_row(WaitEnd::Woken, site, other.0).or(Some(site.0.into()))
            }
            Subject::Waits { site, end, other } => pair_row(end, site, other.0),
            Subject::Profiled { site, label } => pair_row(WaitEnd::Profiled, site, label),
            Subject::Requests { label, is_abandoned } => {
                Some(FIRST_LABEL + 2 * usize::from(label) + usize::from(is_abandoned))
            }
        }
    }

    pub(super) fn at(index: usize) -> Option<Subject> {
        if let Some(rest) = index.checked_sub(FIRST_LABEL) {
            return Some(Subject::Requests { label: (rest / 2) as u16, is_abandoned: rest % 2 == 1 });
        }
        let Some(number) = index.checked_sub(FIRST_PAIR) else {
            return Some(Subject::Waits { site: Site(index as u16), end: WaitEnd::Woken, other: Site::NONE });
        };
        let key = KEYS[number].load(Acquire);
        let site = Site((key >> 16) as u16);
        Some(match *WaitEnd::ALL.get((key >> 32).checked_sub(1)? as usize)? {
            WaitEnd::Profiled => Subject::Profiled { site, label: key as u16 },
            end => Subject::Waits { site, end, other: Site(key as u16) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subject_has_one_row_of_its_own() {
        let waits = |end, other| Subject::Waits { site: Site(9), end, other: Site(other) };
        for subject in [
            waits(WaitEnd::Woken, 0),
            waits(WaitEnd::Woken, 3),
            waits(WaitEnd::Cancelled, 0),
            waits(WaitEnd::Unpolled, 3),
            Subject::Profiled { site: Site(9), label: 3 },
            Subject::Requests { label: MAX_LABELS as u16, is_abandoned: true },
        ] {
            let index = subject.index().unwrap();
            assert!(index < ROWS);
            assert_eq!((subject.index(), Subject::at(index)), (Some(index), Some(subject)));
        }
    }
}
