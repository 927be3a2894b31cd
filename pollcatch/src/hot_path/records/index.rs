//! Leads from an address to a number with no lock, through a tree like the kernel's page tables.

use crate::os::{Lazy, Leaf};

const ADDRESS_BITS: u32 = 48;
/// A task is aligned to 128 bytes. Large tasks lie far apart, so each size has its own coarser entries.
const TASK_SHIFT: u32 = 7;
const TASK_SIZES: u32 = 16;
/// A root's or a child's waker points into an `Arc`, and no two of those are within 32 bytes.
const ARC_SHIFT: u32 = 5;
const ROOT: u32 = TASK_SIZES;
const CHILD: u32 = TASK_SIZES + 1;
/// This class is in no index.
const REQUEST: u32 = TASK_SIZES + 2;

/// Tells apart everything that has a waker and is alive. It is the waker's data, with a class above the address's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TaskKey(pub(super) u64);

impl TaskKey {
    /// `None` if the address would not fit in a tag.
    #[inline(always)]
    fn new(address: u64, class: u32) -> Option<TaskKey> {
        let fits = address != 0 && address >> ADDRESS_BITS == 0 && address.is_multiple_of(8);
        fits.then_some(TaskKey(address | u64::from(class) << ADDRESS_BITS))
    }

    /// Of a task or a blocking job that has at least `len` bytes.
    #[inline(always)]
    pub(crate) fn task(address: u64, len: u32) -> Option<TaskKey> {
        TaskKey::new(address, (len >> TASK_SHIFT | 1).ilog2().min(TASK_SIZES - 1))
    }

    /// Of the future that was given to `block_on`.
    pub(crate) fn root(address: u64) -> Option<TaskKey> {
        TaskKey::new(address, ROOT)
    }

    /// Of a future that its parent polls with a waker of its own, as `FuturesUnordered` does.
    #[inline(always)]
    pub(crate) fn child(address: u64) -> Option<TaskKey> {
        TaskKey::new(address, CHILD)
    }

    /// Of any request that has the label with this number.
    pub(super) fn request(label: u16) -> TaskKey {
        TaskKey(u64::from(label) | u64::from(REQUEST) << ADDRESS_BITS)
    }

    /// The number of the label, if it is a request's.
    pub(crate) fn request_label(self) -> Option<u16> {
        (self.0 >> ADDRESS_BITS == u64::from(REQUEST)).then_some(self.0 as u16)
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.0 % (1 << ADDRESS_BITS)
    }

    #[inline(always)]
    fn class(self) -> u32 {
        (self.0 >> ADDRESS_BITS) as u32
    }

    #[inline(always)]
    pub(crate) fn is_root(self) -> bool {
        self.class() == ROOT
    }

    #[inline(always)]
    pub(crate) fn is_child(self) -> bool {
        self.class() == CHILD
    }

    /// Its indexes in the tree's three levels, from the top.
    #[inline(always)]
    fn path(self) -> [usize; 3] {
        let shift = if self.class() < TASK_SIZES { TASK_SHIFT + self.class() } else { ARC_SHIFT };
        // The leading one keeps the sizes apart.
        let number = ((self.address() | 1 << ADDRESS_BITS) >> shift) as usize;
        [number / Leaf::LEN / MIDDLE_LEN % TOP_LEN, number / Leaf::LEN % MIDDLE_LEN, number % Leaf::LEN]
    }
}

const MIDDLE_LEN: usize = 1 << 14;
const TOP_LEN: usize = ((2u64 << (ADDRESS_BITS - ARC_SHIFT)) / Leaf::LEN as u64 / MIDDLE_LEN as u64) as usize;

/// A number for each key, which is 0 until it is set. Its memory is mapped only where keys have been.
pub(crate) struct Index([Lazy<[Leaf; MIDDLE_LEN]>; TOP_LEN]);

pub(super) static RECORD_IDS: Index = Index::new();

impl Index {
    pub(crate) const fn new() -> Index {
        Index([const { Lazy::new() }; TOP_LEN])
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: TaskKey) -> u32 {
        let [top, middle, index] = key.path();
        self.0[top].get().map_or(0, |leaves| leaves[middle].get(index))
    }

    /// Returns false only if memory is short.
    pub(crate) fn insert(&self, key: TaskKey, number: u32) -> bool {
        let [top, middle, index] = key.path();
        self.0[top].get_or_map().is_some_and(|leaves| leaves[middle].insert(index, number))
    }

    /// Sets the key's number to 0, if it is this one. Returns whether it was.
    pub(crate) fn remove(&self, key: TaskKey, number: u32) -> bool {
        let [top, middle, index] = key.path();
        self.0[top].get().is_some_and(|leaves| leaves[middle].remove(index, number))
    }

    /// The key's number itself, in an index that is never trimmed.
    pub(crate) fn entry(&self, key: TaskKey) -> Option<&'static std::sync::atomic::AtomicU32> {
        let [top, middle, index] = key.path();
        self.0[top].get_or_map()?[middle].entry(index)
    }

    pub(super) fn trim(&self) {
        for leaf in self.0.iter().filter_map(Lazy::get).flatten() {
            leaf.trim();
        }
    }
}
