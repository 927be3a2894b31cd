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
    pub(crate) const fn new() -> SharedRef<T> {
        SharedRef(AtomicPtr::new(ptr::null_mut()))
    }

    /// Any thread may call this. The error is what it held.
    pub(crate) fn set_if_empty(&self, value: &'static T) -> Result<(), &'static T> {
        let swapped = self.0.compare_exchange(ptr::null_mut(), ptr::from_ref(value).cast_mut(), Release, Acquire);
        // SAFETY: a pointer that is not null came from a `&'static T`.
        swapped.map(drop).map_err(|other| unsafe { &*other })
    }

    #[inline]
    pub(crate) fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null_mut(), |value| ptr::from_ref(value).cast_mut()), Release);
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or came from a `&'static T`.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}
