//! Cells that one thread writes with plain stores, and others read.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize, fence};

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

/// A `&'static str`. It is two words, so a version number, odd during a write, tells a reader if they belong together.
///
/// Only the thread that holds the enclosing `Slot` may call `set`.
#[derive(Debug, Default)]
pub(crate) struct SharedStr {
    version: AtomicUsize,
    start: AtomicPtr<u8>,
    len: AtomicUsize,
}

impl SharedStr {
    #[inline]
    pub(crate) fn set(&self, text: &'static str) {
        let version = self.version.load(Relaxed);
        self.version.store(version.wrapping_add(1), Relaxed);
        fence(Release);
        self.start.store(text.as_ptr().cast_mut(), Relaxed);
        self.len.store(text.len(), Relaxed);
        self.version.store(version.wrapping_add(2), Release);
    }

    /// Empty if it was never set, or is being set.
    #[inline]
    pub(crate) fn get(&self) -> &'static str {
        let version = self.version.load(Acquire);
        let (start, len) = (self.start.load(Relaxed), self.len.load(Relaxed));
        fence(Acquire);
        if version & 1 == 1 || version != self.version.load(Relaxed) || start.is_null() {
            return "";
        }
        // SAFETY: there is one writer, and no write overlapped the reads, so both words are of one `&'static str`.
        unsafe { str::from_utf8_unchecked(std::slice::from_raw_parts(start, len)) }
    }
}
