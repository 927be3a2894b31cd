//! The names of `linux/`, for other targets. No `Catcher` can start there, so none is reached.

use super::usage::Usage;
use std::ptr::NonNull;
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

pub(crate) fn major_faults(_: u32) -> Option<u64> {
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

pub(crate) fn after_fork(_: extern "C" fn()) {}

pub(crate) fn write_unlocked(_: &str) {}

pub(crate) fn map_zeros(_: usize) -> Option<NonNull<u8>> {
    None
}

pub(crate) unsafe fn unmap(_: NonNull<u8>, _: usize) {}

pub(crate) unsafe fn zero_pages(_: usize, _: usize) {}

pub(crate) fn read_each<const N: usize>(addresses: &[u64]) -> Vec<Option<[u64; N]>> {
    vec![None; addresses.len()]
}

pub(crate) mod window {
    pub(crate) const WINDOW_LEN: u64 = 0;

    pub(crate) fn show(_: &std::fs::File) -> bool {
        false
    }

    pub(crate) fn hide() {}

    pub(crate) fn write(_: u64, _: &[u8]) -> bool {
        false
    }
}
