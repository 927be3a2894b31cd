//! A number for each distinct stack at which a waker is cloned or woken.

use super::limits::reached;
use crate::capture::{Frames, Shape};
use crate::os::SharedRef;
use pollcatch_report::Stack;
use pollcatch_report::waits::{Joins, Limit};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

pub(super) const SITE_BITS: u32 = 14;
const MAX_SITES: usize = 1 << SITE_BITS;
const BUCKET_BITS: u32 = 12;

/// What is known of a site, as bits. It is idle once its names have shown that it waits for no lock, permit or room.
const IDLE: u8 = 1;
const JOINS_TASK: u8 = 2;
const JOINS_JOB: u8 = 4;

/// 0 stands for a stack that could not be had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Site(pub(super) u16);

pub(crate) struct Known {
    site: Site,
    pub(crate) shape: Shape,
    pub(crate) named: OnceLock<Stack>,
    /// The next in its bucket.
    next: SharedRef<Known>,
}

/// Lists that are only ever added to, so that a site which is known costs only reads.
static BUCKETS: [SharedRef<Known>; 1 << BUCKET_BITS] = [const { SharedRef::new() }; 1 << BUCKET_BITS];
static BY_NUMBER: [SharedRef<Known>; MAX_SITES] = [const { SharedRef::new() }; MAX_SITES];
static FLAGS: [AtomicU8; MAX_SITES] = [const { AtomicU8::new(0) }; MAX_SITES];
static LAST_NUMBER: AtomicUsize = AtomicUsize::new(0);

impl Site {
    pub(crate) const NONE: Site = Site(0);

    /// The caller's stack, up to `base`. `family` only spreads the stacks of different tasks over the buckets.
    #[inline(always)]
    pub(super) fn here(base: usize, family: u64) -> Site {
        let Some(frames) = Frames::up_to(base) else { return Site::NONE };
        let hash = (family ^ (frames.depth() as u64) << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut link = &BUCKETS[(hash >> (64 - BUCKET_BITS)) as usize];
        while let Some(known) = link.get() {
            if frames.have(&known.shape) {
                return known.site;
            }
            link = &known.next;
        }
        Site::learn(frames, link)
    }

    /// Two threads may learn one stack at once, which only gives it two numbers.
    #[cold]
    #[inline(never)]
    fn learn(frames: Frames, mut link: &'static SharedRef<Known>) -> Site {
        let next = |last: usize| (last + 1 < MAX_SITES).then_some(last + 1);
        let Ok(last) = LAST_NUMBER.fetch_update(Relaxed, Relaxed, next) else {
            reached(Limit::Stacks);
            return Site::NONE;
        };
        let (site, shape) = (Site(last as u16 + 1), frames.unwind());
        let known: &'static Known =
            Box::leak(Box::new(Known { site, shape, named: OnceLock::new(), next: SharedRef::new() }));
        BY_NUMBER[last + 1].set(Some(known));
        while let Err(other) = link.set_if_empty(known) {
            link = &other.next;
        }
        site
    }

    /// All that there have been, from this many on.
    pub(crate) fn all(skipped: usize) -> impl Iterator<Item = Site> {
        BY_NUMBER.iter().skip(1 + skipped).map_while(|known| Some(known.get()?.site))
    }

    pub(crate) fn known(self) -> Option<&'static Known> {
        BY_NUMBER.get(usize::from(self.0))?.get()
    }

    #[inline(always)]
    fn flags(self) -> &'static AtomicU8 {
        &FLAGS[usize::from(self.0) % MAX_SITES]
    }

    #[inline(always)]
    fn set(self, flag: u8) {
        if self != Site::NONE && self.flags().load(Relaxed) & flag == 0 {
            self.flags().fetch_or(flag, Relaxed);
        }
    }

    pub(crate) fn set_idle(self) {
        self.set(IDLE);
    }

    #[inline(always)]
    pub(super) fn set_joins(self, is_job: bool) {
        self.set(if is_job { JOINS_JOB } else { JOINS_TASK });
    }

    /// Whether the length of its waits is of no interest.
    #[inline(always)]
    pub(crate) fn is_idle(self) -> bool {
        self.flags().load(Relaxed) != 0
    }

    pub(crate) fn joins(self) -> Joins {
        match self.flags().load(Relaxed) {
            flags if flags & JOINS_JOB != 0 => Joins::Job,
            flags if flags & JOINS_TASK != 0 => Joins::Task,
            _ => Joins::Nothing,
        }
    }
}
