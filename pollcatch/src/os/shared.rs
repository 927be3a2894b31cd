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
