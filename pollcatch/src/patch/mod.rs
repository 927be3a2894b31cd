//! Puts our hooks in Tokio's vtables. This is the only code that writes to the program's memory.
//!
//! Every poll of a task is a call through the task's vtable, and every use of a waker is a call through the waker's. A
//! hook tells `hot_path` of the call, and then calls the function whose place it took.
//!
//! The crate `pollcatch-tokio-abi` lists all that this assumes of Tokio, and which check here covers each assumption.

#![cfg_attr(not(supported), allow(dead_code))]

mod ids;
mod state;
#[cfg_attr(supported, path = "linux/mod.rs")]
#[cfg_attr(not(supported), path = "unsupported.rs")]
mod system;

pub(crate) use ids::*;
pub(crate) use state::{TaskState, TaskStatus};
pub(crate) use system::*;

use crate::environment::switch;
use std::sync::OnceLock;

/// Why the task vtables are not patched, if they are not. Wakers outlive any `Catcher`, so this is decided once.
static TASKS: OnceLock<Result<(), String>> = OnceLock::new();

/// Patches the task vtables, unless that has been tried. The error is a clause that says why nothing was written.
pub(crate) fn hook_tasks() -> Result<(), &'static str> {
    let attempt = || {
        if !switch("POLLCATCH_TASKS", true) {
            return Err("POLLCATCH_TASKS=off is set".into());
        }
        system::patch_task_vtables()
    };
    TASKS.get_or_init(attempt).as_ref().map(drop).map_err(String::as_str)
}

#[cfg(all(tokio_unstable, feature = "tokio"))]
pub(crate) fn are_tasks_hooked() -> bool {
    matches!(TASKS.get(), Some(Ok(())))
}

/// Patches the waker vtables too, unless that has been tried.
///
/// Returns whether the children of every `FuturesUnordered` are watched. The error says why no await is.
pub(crate) fn hook_wakers() -> Result<bool, String> {
    static WAKERS: OnceLock<Result<bool, String>> = OnceLock::new();
    hook_tasks()?;
    if !switch("POLLCATCH_AWAITS", true) {
        return Err("POLLCATCH_AWAITS=off is set".into());
    }
    WAKERS.get_or_init(system::patch_waker_vtables).clone()
}
