//! Each thread's state during the walk over one chunk's samples.

use super::timeline::{MAX_WAITING, MAX_WAITING_PER_THREAD, keep_newest};
use asprof_jfr::Sample;
use foldhash::HashMap;
use std::ops::Range;

/// What the walk over a chunk's samples needs to know of a thread.
pub(super) struct ThreadWalk {
    /// No poll that is yet to be read starts before this.
    pub(super) settled_ns: i64,
    pub(super) waiting: Vec<(i64, Sample)>,
    /// A stretch known to hold no selected poll. Most samples fall in the same one as the last.
    pub(super) gap: Range<i64>,
}

impl Default for ThreadWalk {
    fn default() -> ThreadWalk {
        ThreadWalk { settled_ns: i64::MIN, waiting: Vec::new(), gap: 0..0 }
    }
}

/// Each thread's [`ThreadWalk`]. A thread's events come in runs, so the last one found is remembered.
#[derive(Default)]
pub(super) struct Walks {
    pub(super) all: Vec<(u64, ThreadWalk)>,
    places: HashMap<u64, usize>,
    last: usize,
}

impl Walks {
    #[inline(always)]
    pub(super) fn of(&mut self, thread: u64) -> &mut ThreadWalk {
        if self.all.get(self.last).is_none_or(|(last, _)| *last != thread) {
            self.find(thread);
        }
        &mut self.all[self.last].1
    }

    fn find(&mut self, thread: u64) {
        self.last = self.places.get(&thread).copied().unwrap_or_else(|| {
            self.places.insert(thread, self.all.len());
            self.all.push((thread, ThreadWalk::default()));
            self.all.len() - 1
        });
    }

    /// Cuts each thread's waiting samples to its share of the limit, and returns how many remain.
    pub(super) fn thin(&mut self) -> usize {
        let share = (MAX_WAITING / self.all.len().max(1)).clamp(1, MAX_WAITING_PER_THREAD);
        let thin = |(_, walk): &mut (u64, ThreadWalk)| {
            keep_newest(&mut walk.waiting, share, |&(unix_ns, _)| unix_ns);
            walk.waiting.shrink_to(8 * share);
            walk.waiting.len()
        };
        self.all.iter_mut().map(thin).sum()
    }
}
