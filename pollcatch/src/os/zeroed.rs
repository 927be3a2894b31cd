//! Tables that take memory only as they are used, and never from the program's allocator.

use super::system::{map_zeros, unmap, zero_pages};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

/// Enough for the tables of about 100,000 tasks, or of 100 workers. Only the pages that are written take memory.
const RESERVE_LEN: usize = 16 << 20;
/// A whole number of pages, on any kernel.
const RESERVE_STEP: usize = 64 << 10;

/// The address of the reserve, and how much of it has been handed out.
static RESERVE: OnceLock<Option<usize>> = OnceLock::new();
static RESERVE_USED: AtomicUsize = AtomicUsize::new(0);

/// # Safety
///
/// The type must hold only atomics, of which all zeros must be a valid value. It must need no more alignment than a page.
pub(crate) unsafe trait Zeroable: Sync + 'static {}

// SAFETY: zero is a valid number.
unsafe impl Zeroable for AtomicU32 {}
// SAFETY: null is a leaf that has not been mapped.
unsafe impl Zeroable for Leaf {}
// SAFETY: null is a value that has not been mapped.
unsafe impl<T: Zeroable> Zeroable for Lazy<T> {}
// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

/// Maps the pages that the first tables will take, so that no poll has to.
///
/// `mmap` waits for the process's `mmap_lock`. Threads that are starting hold that lock often, and one that loses its CPU
/// meanwhile would make the poll long.
pub(crate) fn prepare_reserve() {
    RESERVE.get_or_init(|| {
        let pages = map_zeros(RESERVE_LEN)?;
        // SAFETY: the pages are new. The kernel needs that lock for a mapping's first write too, so that is made here.
        unsafe { pages.write_volatile(0) };
        Some(pages.as_ptr().expose_provenance())
    });
}

/// Pages of zeros that nothing else has. `None` once the reserve is used up.
fn take_from_reserve(len: usize) -> Option<NonNull<u8>> {
    let (start, len) = ((*RESERVE.get()?)?, len.next_multiple_of(RESERVE_STEP));
    let offset = RESERVE_USED.fetch_update(Relaxed, Relaxed, |used| (len <= RESERVE_LEN - used).then(|| used + len));
    NonNull::new(ptr::with_exposed_provenance_mut(start + offset.ok()?))
}

/// Maps a zeroed value and stores its address, unless another thread is quicker. `None` if memory is short.
#[cold]
fn map<T: Zeroable>(pointer: &AtomicPtr<T>) -> Option<()> {
    let reserved = take_from_reserve(size_of::<T>());
    let pages = reserved.or_else(|| map_zeros(size_of::<T>()))?;
    let is_stored = pointer.compare_exchange(ptr::null_mut(), pages.as_ptr().cast(), AcqRel, Acquire).is_ok();
    if !is_stored && reserved.is_none() {
        // SAFETY: no other thread has seen these pages.
        unsafe { unmap(pages, size_of::<T>()) };
    }
    Some(())
}

/// A zeroed value that is mapped at its first use, and never unmapped.
pub(crate) struct Lazy<T>(AtomicPtr<T>);

impl<T: Zeroable> Lazy<T> {
    pub(crate) const fn new() -> Lazy<T> {
        Lazy(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or leads to a mapping of a valid `T` that is never unmapped.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// `None` if memory is short.
    #[inline(always)]
    pub(crate) fn get_or_map(&self) -> Option<&'static T> {
        if self.get().is_none() {
            map(&self.0)?;
        }
        self.get()
    }
}

impl<T: Zeroable, const N: usize> Lazy<[T; N]> {
    /// Gives back the pages that lie wholly inside these elements. What was on them turns to zeros.
    pub(crate) fn discard(&self, indexes: std::ops::Range<usize>) {
        if let Some(part) = self.get().and_then(|all| all.get(indexes)) {
            // SAFETY: the pages are from `map`, and hold only atomics for which zero is valid.
            unsafe { zero_pages(part.as_ptr().addr(), size_of_val(part)) };
        }
    }
}

type Entries = [AtomicU32; Leaf::LEN];

/// Numbers that are 0 until they are set. Once all are 0 again, their memory can be given back while other threads run.
///
/// `trim` sets the pointer's lowest bit, checks that all are 0, and takes the pointer away if the bit is still set.
/// `insert` stores its number and then clears that bit. So one of the two always sees the other.
pub(crate) struct Leaf(AtomicPtr<Entries>);

impl Leaf {
    pub(crate) const LEN: usize = 1 << 14;
    const TRIMMING: usize = 1;

    #[inline(always)]
    fn entries(&self) -> Option<&'static Entries> {
        let pointer = self.0.load(Acquire).map_addr(|address| address & !Leaf::TRIMMING);
        // SAFETY: the pointer is null, or leads to a mapping of atomics that is never unmapped.
        unsafe { pointer.as_ref() }
    }

    fn entries_or_map(&self) -> Option<&'static Entries> {
        // A trim can take the entries away again between the two steps.
        loop {
            match self.entries() {
                Some(entries) => return Some(entries),
                None => map(&self.0)?,
            }
        }
    }

    /// The pointer to these entries, without and with the bit.
    fn pointers(entries: &Entries) -> (*mut Entries, *mut Entries) {
        let plain = ptr::from_ref(entries).cast_mut();
        (plain, plain.map_addr(|address| address | Leaf::TRIMMING))
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> u32 {
        self.entries().map_or(0, |entries| entries[index % Leaf::LEN].load(Acquire))
    }

    /// A number itself. What is stored in it can be lost if the leaf is trimmed.
    pub(crate) fn entry(&self, index: usize) -> Option<&'static AtomicU32> {
        self.entries_or_map()?.get(index)
    }

    /// Returns false only if memory is short.
    pub(crate) fn insert(&self, index: usize, number: u32) -> bool {
        while let Some(entries) = self.entries_or_map() {
            let (entry, (plain, trimming)) = (&entries[index % Leaf::LEN], Leaf::pointers(entries));
            entry.store(number, SeqCst);
            let is_in_use =
                self.0.load(SeqCst) == plain || self.0.compare_exchange(trimming, plain, SeqCst, SeqCst).is_ok();
            // A whole trim can have passed between the store and that check.
            if is_in_use && entry.load(SeqCst) == number {
                return true;
            }
            let _ = entry.compare_exchange(number, 0, SeqCst, SeqCst);
        }
        false
    }

    /// Sets a number to 0, if it is this one. Returns whether it was.
    pub(crate) fn remove(&self, index: usize, number: u32) -> bool {
        self.entries()
            .is_some_and(|entries| entries[index % Leaf::LEN].compare_exchange(number, 0, AcqRel, Acquire).is_ok())
    }

    /// Gives back the memory if every number is 0. One thread at a time calls it.
    pub(crate) fn trim(&self) {
        let Some(entries) = self.entries() else { return };
        let (plain, trimming) = Leaf::pointers(entries);
        self.0.store(trimming, SeqCst);
        if entries.iter().any(|entry| entry.load(SeqCst) != 0) {
            self.0.store(plain, SeqCst);
        } else if self.0.compare_exchange(trimming, ptr::null_mut(), SeqCst, SeqCst).is_ok() {
            // SAFETY: the pages are from `map`, and hold only atomic numbers.
            unsafe { zero_pages(plain.addr(), size_of::<Entries>()) };
            // If `insert` has mapped new pages meanwhile, these stay unused. They take no memory.
            let _ = self.0.compare_exchange(ptr::null_mut(), plain, SeqCst, SeqCst);
        }
    }
}

#[cfg(all(test, supported))]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn no_number_is_lost_while_its_leaf_is_trimmed() {
        let (leaf, is_done) = (Leaf(AtomicPtr::default()), AtomicBool::new(false));
        let lost = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    leaf.trim();
                }
            });
            let is_kept = |number: &u32| {
                let is_inserted = leaf.insert(7, *number);
                let is_removed = leaf.remove(7, *number);
                // This gives a trim the time to get through all the numbers.
                std::thread::sleep(std::time::Duration::from_micros(u64::from(number % 200)));
                is_inserted && is_removed
            };
            let lost = (1..3000).find(|number| !is_kept(number));
            is_done.store(true, SeqCst);
            lost
        });
        assert_eq!(lost, None);
    }
}
