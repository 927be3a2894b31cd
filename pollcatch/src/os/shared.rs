//! A cell that one thread writes with plain stores, and others read.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// An `Option<&'static T>`.
#[derive(Debug)]
pub(crate) struct SharedRef<T>(AtomicPtr<T>);

impl<T> Default for SharedRef<T> {
    fn default() -> SharedRef<T> {
        SharedRef(AtomicPtr::default())
    }
}

impl<T: Sync> SharedRef<T> {
    #[inline]
    pub(crate) fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null_mut(), |value| ptr::from_ref(value).cast_mut()), Release);
    }

    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or came from a `&'static T`.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}

/// The first two words of a value, whatever they hold. Those beyond its size are 0.
#[cfg(feature = "tokio")]
pub(crate) fn leading_words<T>(value: &T) -> [usize; 2] {
    let mut words = [0; 2];
    let copy = std::hint::black_box(ptr::copy_nonoverlapping::<u8> as unsafe fn(_, _, _));
    // SAFETY: both sides have that many bytes. The copy is made through a pointer that the compiler cannot follow, so
    // any padding arrives as whatever bytes are there.
    unsafe { copy(ptr::from_ref(value).cast(), words.as_mut_ptr().cast(), size_of::<T>().min(size_of_val(&words))) };
    words
}
