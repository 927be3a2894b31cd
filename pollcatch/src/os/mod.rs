//! Calls into the operating system, and memory that threads share without a lock.

#![cfg_attr(not(supported), allow(dead_code))]

mod clocks;
mod shared;
#[cfg_attr(supported, path = "linux/mod.rs")]
#[cfg_attr(not(supported), path = "unsupported.rs")]
mod system;
mod usage;
mod zeroed;

pub(crate) use clocks::*;
pub(crate) use shared::*;
pub(crate) use system::*;
pub(crate) use usage::Usage;
pub(crate) use zeroed::*;

/// An address in the caller's frame.
#[inline(always)]
pub(crate) fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    (&raw const marker).addr()
}

/// The memory that the process's limits still allow it to take, in bytes. `None` if it has no such limit.
pub(crate) fn spare_memory() -> Option<u64> {
    /// Each thread of ours can have the allocator reserve far more addresses than it uses.
    const ADDRESSES_A_BYTE: u64 = 4;
    let [limits, status] = ["limits", "status"].map(|name| std::fs::read_to_string(format!("/proc/self/{name}")));
    let number = |text: &std::io::Result<String>, name: &str| -> Option<u64> {
        text.as_ref().ok()?.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    let spare = |limit: &str, used: &str| Some(number(&limits, limit)?.saturating_sub(number(&status, used)? << 10));
    let addresses = spare("Max address space", "VmSize:").map(|bytes| bytes / ADDRESSES_A_BYTE);
    spare("Max data size", "VmData:").into_iter().chain(addresses).min()
}
