//! Tables that take memory only as they are used, and never from the program's allocator.

use std::ptr;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicPtr, AtomicU32};

/// # Safety
///
/// All zeros must be a valid value, and the type must need no more alignment than a page has.
pub(crate) unsafe trait Zeroable: Sync + 'static {}

// SAFETY: zero is a valid number, and null is a table that has not been made.
unsafe impl Zeroable for AtomicU32 {}
// SAFETY: as above.
unsafe impl<T: Zeroable> Zeroable for Lazy<T> {}
// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

/// A zeroed value that is mapped at its first use, and kept for good.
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
        self.get().or_else(|| self.map())
    }

    #[cold]
    fn map(&self) -> Option<&'static T> {
        #[cfg(target_os = "linux")]
        // SAFETY: the mapping is new and zeroed. It is unmapped only if another thread's has been published in its place.
        unsafe {
            let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let pages = libc::mmap(ptr::null_mut(), size_of::<T>(), rights, flags, -1, 0);
            if pages != libc::MAP_FAILED
                && self
                    .0
                    .compare_exchange(ptr::null_mut(), pages.cast(), std::sync::atomic::Ordering::AcqRel, Acquire)
                    .is_err()
            {
                libc::munmap(pages, size_of::<T>());
            }
        }
        self.get()
    }
}
