//! The names of `thread.rs`, for targets without the library. No `Catcher` can start there, so none is reached.

use super::Usage;
use std::sync::atomic::AtomicU32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Thread {
    pub(crate) id: u32,
}

impl Thread {
    pub(crate) fn current() -> Thread {
        Thread { id: 0 }
    }

    pub(crate) fn name(&self) -> String {
        String::new()
    }
}

pub(crate) fn thread_name(_: u32) -> String {
    String::new()
}

pub(crate) fn scheduling(_: u32) -> Option<(std::time::Duration, u64)> {
    None
}

pub(crate) fn cores() -> u64 {
    0
}

pub(crate) fn own_usage() -> Usage {
    Usage::default()
}

pub(crate) fn wake_promptly() {}

pub(crate) fn at_exit(_: extern "C" fn()) {}

pub(crate) fn futex_wait(_: &AtomicU32, _: u32, _: Option<std::time::Duration>) {}

pub(crate) fn futex_wake(_: &AtomicU32) {}
