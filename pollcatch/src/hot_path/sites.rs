//! A number for each distinct stack at which a waker is cloned or woken.
//!
//! A stack is unwound once. From then on it is known by its shape: the return addresses, compared where they lie.

use super::limits::reached;
use crate::capture::{OwnStack, StackShape, Walker};
use crate::os::SharedRef;
use pollcatch_analysis::waits::{Awaited, Parent};
use pollcatch_format::{Joins, Limit};
use pollcatch_stacks::symbols::crate_name;
use pollcatch_stacks::{Frame, Stack};
use pollcatch_tokio_abi::names::Cloner;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicUsize};
use std::sync::{Arc, OnceLock};

pub(super) const SITE_BITS: u32 = 14;
pub(super) const MAX_SITES: usize = 1 << SITE_BITS;
const BUCKET_BITS: u32 = 12;
/// The most shapes that are compared for one clone. A stack that is not among them is unwound each time.
const MAX_SHAPES_IN_BUCKET: usize = 24;
/// The same, for a recursive function. Its stacks are too many for any cache to help.
const MAX_RECURSIVE_SHAPES_IN_BUCKET: usize = 2;
/// The most shapes in all, and the most frames in one.
const MAX_SHAPES: usize = 2 * MAX_SITES;
const MAX_SHAPE_LEN: usize = 256;
/// A stack is recursive if one call is on it this often. Layers of middleware repeat a call once or twice.
const MIN_RECURSION: usize = 3;
/// Recursion through many lines has many folded stacks too. Past this many, each keeps only its innermost round.
const MAX_RECURSIVE_SITES: usize = MAX_SITES / 8;

/// Past this many sites, a new one gets no label, so that labels cannot crowd out stacks.
const MAX_LABELLED_SITES: usize = MAX_SITES * 3 / 4;

/// The bits of what is known of a site. It is idle once its names have shown that it waits for no lock, permit or room.
const IDLE: u16 = 1;
const JOINS_TASK: u16 = 2;
const JOINS_JOB: u16 = 4;
const KEEPER: u16 = 8;
const SEMAPHORE: u16 = 16;
const YIELD: u16 = 32;
/// It is an await of a child, or the await of a parent for its children.
const CHILD: u16 = 64;
const PARENT: u16 = 128;
/// Its names have shown that it is, or is not, the timer of a `timeout`.
const DEADLINE: u16 = 256;
const NO_DEADLINE: u16 = 512;

/// The number of a stack under one label. 0 stands for a stack that could not be had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Site(pub(crate) u16);

/// The stack of a site.
pub(crate) struct SiteStack {
    site: Site,
    /// An address inside each call, the innermost first.
    pub(crate) calls: Box<[u64]>,
    /// How many of those are in Tokio's functions that clone wakers, or in what those call.
    cloner_depth: usize,
    /// False if it was cut, or folded.
    pub(crate) is_whole: bool,
    pub(crate) named: OnceLock<Stack>,
    /// A hash of what it waits for, and of its lines outside Tokio's future. It is set once it has been named.
    lines: OnceLock<u64>,
}

/// A node of a list that is only ever added to, so that reading it takes no lock.
struct Node<T: 'static> {
    value: T,
    next: SharedRef<Node<T>>,
}

type Buckets<T> = [SharedRef<Node<T>>; 1 << BUCKET_BITS];

static SHAPES: Buckets<(StackShape, u16, Site)> = [const { SharedRef::new() }; 1 << BUCKET_BITS];
static STACKS: Buckets<SiteStack> = [const { SharedRef::new() }; 1 << BUCKET_BITS];
static BY_NUMBER: [SharedRef<SiteStack>; MAX_SITES] = [const { SharedRef::new() }; MAX_SITES];
static FLAGS: [AtomicU16; MAX_SITES] = [const { AtomicU16::new(0) }; MAX_SITES];
static LABELS: [AtomicU16; MAX_SITES] = [const { AtomicU16::new(0) }; MAX_SITES];
static SITE_COUNT: AtomicUsize = AtomicUsize::new(0);
static SHAPE_COUNT: AtomicUsize = AtomicUsize::new(0);
static RECURSIVE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The functions that are known to clone wakers, in order of address. It is set before any waker is hooked.
pub(crate) static CLONERS: OnceLock<Vec<(Range<u64>, Cloner)>> = OnceLock::new();

#[inline(always)]
fn bucket<T>(buckets: &'static Buckets<T>, key: u64) -> &'static SharedRef<Node<T>> {
    &buckets[(crate::hash::spread(key) >> (u64::BITS - BUCKET_BITS)) as usize]
}

#[inline(always)]
fn values<T: Sync>(head: &'static SharedRef<Node<T>>) -> impl Iterator<Item = &'static T> {
    std::iter::successors(head.get(), |node| node.next.get()).map(|node| &node.value)
}

fn push<T: Sync>(mut link: &'static SharedRef<Node<T>>, value: T) -> &'static T {
    let node: &'static Node<T> = Box::leak(Box::new(Node { value, next: SharedRef::new() }));
    while let Err(other) = link.set_if_empty(node) {
        link = &other.next;
    }
    &node.value
}

/// Keeps only the outermost of each call that is repeated, if the stack is recursive. Returns whether it was.
///
/// `scratch` is overwritten. With `only_innermost`, the stack is cut at its first repeated call instead.
fn fold(calls: &mut Vec<u64>, scratch: &mut Vec<(u64, usize)>, only_innermost: bool) -> bool {
    scratch.clear();
    for &call in calls.iter().rev() {
        match scratch.iter_mut().rev().find(|(known, _)| *known == call) {
            Some((_, count)) => *count += 1,
            None => scratch.push((call, 1)),
        }
    }
    if scratch.iter().all(|&(_, count)| count < MIN_RECURSION) {
        return false;
    }
    if only_innermost {
        let is_repeated = |call: &u64| scratch.iter().any(|&(known, count)| known == *call && count > 1);
        calls.truncate(calls.iter().position(is_repeated).map_or(calls.len(), |index| index + 1));
    } else {
        calls.clear();
        calls.extend(scratch.iter().rev().map(|&(call, _)| call));
    }
    true
}

fn cloner_at(call: u64) -> Option<Cloner> {
    let cloners = CLONERS.get()?;
    let (addresses, cloner) = cloners[..cloners.partition_point(|(addresses, _)| addresses.start <= call)].last()?;
    addresses.contains(&call).then_some(*cloner)
}

/// The flag for the function that cloned the waker. `calls` begins in the caller of the vtable's function.
fn cloner_flag(calls: &[u64]) -> u16 {
    for &call in calls {
        match cloner_at(call) {
            Some(Cloner::Forwarder) => {}
            Some(Cloner::Keeper) => return KEEPER,
            Some(Cloner::Semaphore) => return SEMAPHORE,
            Some(Cloner::Yield) => return YIELD | IDLE,
            None => break,
        }
    }
    0
}

fn hash_lines(stack: &Stack, awaited: &Awaited) -> u64 {
    let is_inside = |frame: &&Arc<Frame>| matches!(crate_name(&frame.symbol), None | Some("core" | "std" | "tokio"));
    let mut hasher = DefaultHasher::new();
    awaited.words.hash(&mut hasher);
    for frame in stack.iter().skip_while(is_inside) {
        (&frame.symbol, frame.line).hash(&mut hasher);
    }
    hasher.finish()
}

impl Site {
    pub(crate) const NONE: Site = Site(0);

    /// Of the calling thread's stack between these addresses. `family` only spreads tasks' stacks over the buckets.
    #[inline(always)]
    pub(super) fn of(addresses: Range<usize>, family: u64, label: u16, walker: &Walker) -> Site {
        let Some(stack) = OwnStack::between(addresses) else { return Site::NONE };
        let shapes = bucket(&SHAPES, family ^ (stack.depth() as u64) << 24 ^ u64::from(label) << 48);
        let mut link = shapes;
        while let Some(Node { value: (shape, its_label, site), next }) = link.get() {
            if *its_label == label && stack.has_shape(shape) {
                return *site;
            }
            link = next;
        }
        Site::unwind(stack, label, shapes, walker)
    }

    #[cold]
    #[inline(never)]
    fn unwind(
        stack: OwnStack,
        label: u16,
        shapes: &'static SharedRef<Node<(StackShape, u16, Site)>>,
        walker: &Walker,
    ) -> Site {
        let site = walker.walk(stack, |walk| {
            let flag = cloner_flag(&walk.calls);
            let is_crowded = RECURSIVE_COUNT.load(Relaxed) >= MAX_RECURSIVE_SITES;
            let len = walk.calls.len();
            let is_recursive = fold(&mut walk.calls, &mut walk.scratch, is_crowded);
            let site = Site::numbered(&walk.calls, label, walk.is_whole && !is_recursive, flag, is_recursive);
            let room = if is_recursive { MAX_RECURSIVE_SHAPES_IN_BUCKET } else { MAX_SHAPES_IN_BUCKET };
            if len <= MAX_SHAPE_LEN && values(shapes).count() < room && SHAPE_COUNT.load(Relaxed) < MAX_SHAPES {
                SHAPE_COUNT.fetch_add(1, Relaxed);
                push(shapes, (walk.shape(), label, site));
            }
            site
        });
        site.unwrap_or(Site::NONE)
    }

    /// Two threads may number one stack at once, which only gives it two numbers.
    fn numbered(calls: &[u64], label: u16, is_whole: bool, flag: u16, is_recursive: bool) -> Site {
        let stacks = bucket(
            &STACKS,
            calls.iter().fold(label.into(), |hash, call| crate::hash::spread(hash ^ call).rotate_left(29)),
        );
        if let Some(known) = values(stacks).find(|known| *known.calls == *calls && known.site.label() == label) {
            // Folding can give one stack to two cloners. A tag is safe only if it is safe for this one.
            let cloner = known.site.flags().load(Relaxed) & (KEEPER | SEMAPHORE | YIELD);
            return if cloner == flag & !IDLE { known.site } else { Site::NONE };
        }
        if label != 0 && SITE_COUNT.load(Relaxed) >= MAX_LABELLED_SITES {
            reached(Limit::Stacks);
            return Site::numbered(calls, 0, is_whole, flag, is_recursive);
        }
        let Ok(last) = SITE_COUNT.fetch_update(Relaxed, Relaxed, |last| (last + 1 < MAX_SITES).then_some(last + 1))
        else {
            reached(Limit::Stacks);
            return Site::NONE;
        };
        RECURSIVE_COUNT.fetch_add(is_recursive.into(), Relaxed);
        let site = Site(last as u16 + 1);
        site.set(flag);
        LABELS[last + 1].store(label, Relaxed);
        let cloner_depth = calls.iter().rposition(|&call| cloner_at(call).is_some()).map_or(0, |index| index + 1);
        let known = push(
            stacks,
            SiteStack {
                site,
                calls: calls.into(),
                cloner_depth,
                is_whole,
                named: OnceLock::new(),
                lines: OnceLock::new(),
            },
        );
        BY_NUMBER[last + 1].set(Some(known));
        site
    }

    /// All that there have been, from this many on.
    pub(crate) fn all(skipped: usize) -> impl Iterator<Item = Site> {
        BY_NUMBER.iter().skip(1 + skipped).map_while(|known| Some(known.get()?.site))
    }

    pub(crate) fn stack(self) -> Option<&'static SiteStack> {
        BY_NUMBER.get(usize::from(self.0))?.get()
    }

    #[inline(always)]
    fn flags(self) -> &'static AtomicU16 {
        &FLAGS[usize::from(self.0) % MAX_SITES]
    }

    #[inline(always)]
    fn set(self, flag: u16) {
        if self != Site::NONE && self.flags().load(Relaxed) & flag != flag {
            self.flags().fetch_or(flag, Relaxed);
        }
    }

    #[inline(always)]
    fn has(self, flag: u16) -> bool {
        self.flags().load(Relaxed) & flag != 0
    }

    /// Notes what its names show.
    pub(crate) fn classify(self, named: &Stack) {
        let awaited = Awaited::of(named, Joins::Nothing);
        if let Some(stack) = self.stack() {
            stack.lines.get_or_init(|| hash_lines(named, &awaited));
        }
        if !awaited.kind.is_contended() {
            self.set(IDLE);
        }
        if awaited.parent == Some(Parent::Watchable) {
            self.set(PARENT);
        }
        self.set(if awaited.is_deadline { DEADLINE } else { NO_DEADLINE });
    }

    /// The number of its label, or 0.
    #[inline(always)]
    pub(crate) fn label(self) -> u16 {
        LABELS[usize::from(self.0) % MAX_SITES].load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn set_child(self) {
        self.set(CHILD);
    }

    #[inline(always)]
    pub(super) fn is_child(self) -> bool {
        self.has(CHILD)
    }

    #[inline(always)]
    pub(super) fn is_parent(self) -> bool {
        self.has(PARENT)
    }

    /// Whether it is the timer of a `timeout`. `None` until it has been named.
    #[inline(always)]
    pub(super) fn is_deadline(self) -> Option<bool> {
        self.has(DEADLINE | NO_DEADLINE).then(|| self.has(DEADLINE))
    }

    #[inline(always)]
    pub(super) fn set_joins(self, is_job: bool) {
        self.set(IDLE | if is_job { JOINS_JOB } else { JOINS_TASK });
    }

    /// Whether it is known to wait for no lock, permit or room.
    #[inline(always)]
    pub(crate) fn is_idle(self) -> bool {
        self.has(IDLE)
    }

    /// Whether the two are one await in the source. Tokio's `Notified` clones at one line in its first poll, and at another
    /// later. And the compiler can copy a branch of `select!`, which only the names show.
    #[inline(never)]
    pub(super) fn is_same_await(self, other: Site) -> bool {
        let Some((one, two)) = self.stack().zip(other.stack()) else { return false };
        let has_same_callers = one.calls.get(one.cloner_depth..) == two.calls.get(two.cloner_depth..);
        let has_same_lines = one.lines.get().is_some_and(|lines| two.lines.get() == Some(lines));
        self.label() == other.label() && (has_same_callers || has_same_lines)
    }

    /// What the function that clones the waker here is, if it is one of Tokio's that we know.
    #[inline(always)]
    pub(super) fn cloner(self) -> Option<Cloner> {
        match self.flags().load(Relaxed) & (KEEPER | SEMAPHORE | YIELD) {
            KEEPER => Some(Cloner::Keeper),
            SEMAPHORE => Some(Cloner::Semaphore),
            YIELD => Some(Cloner::Yield),
            _ => None,
        }
    }

    pub(crate) fn joins(self) -> Joins {
        match self.flags().load(Relaxed) {
            flags if flags & JOINS_JOB != 0 => Joins::Job,
            flags if flags & JOINS_TASK != 0 => Joins::Task,
            _ => Joins::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(calls: &[u64], only_innermost: bool) -> Option<Vec<u64>> {
        let mut calls = calls.to_vec();
        fold(&mut calls, &mut Vec::new(), only_innermost).then_some(calls)
    }

    #[test]
    fn recursion_is_folded_and_layers_are_not() {
        assert_eq!(folded(&[1, 7, 2, 7, 3], false), None);
        assert_eq!(folded(&[1, 2, 5, 6, 5, 5, 6, 9], false), Some(vec![1, 2, 5, 6, 9]));
        assert_eq!(folded(&[1, 2, 6, 6, 6, 5, 6, 9], false), Some(vec![1, 2, 5, 6, 9]));
        assert_eq!(folded(&[1, 2, 5, 6, 5, 5, 6, 9], true), Some(vec![1, 2, 5]));
    }
}
