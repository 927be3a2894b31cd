//! Finding and patching the vtables, on Linux.

mod copies;
mod header;
#[cfg(feature = "tokio")]
mod probe;
mod task_hooks;
mod task_vtables;
mod vtables;
mod waker_hooks;
mod waker_order;
mod waker_vtables;

pub(crate) use copies::{TokioCopy, Unreached};
pub(crate) use header::is_worker_of;
pub(crate) use task_hooks::{is_preloaded, set_preloaded, task_states};
pub(super) use task_vtables::patch_task_vtables;
pub(crate) use waker_vtables::hook_own_child;
#[cfg(feature = "tokio")]
pub(crate) use waker_vtables::hook_root;
pub(super) use waker_vtables::patch_waker_vtables;
