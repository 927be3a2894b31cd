//! The names of `linux/`, for other targets. No `Catcher` can start there, so none is reached.

use super::state::TaskState;
use crate::hot_path::records::TaskKey;
use std::task::Waker;

pub(super) fn patch_task_vtables() -> Result<(), String> {
    Err("this platform is not supported".into())
}

pub(super) fn patch_waker_vtables() -> Result<bool, String> {
    patch_task_vtables().map(|()| false)
}

pub(crate) fn hook_root(_: &Waker) -> Option<TaskKey> {
    None
}

pub(crate) fn hook_own_child(_: &Waker) -> bool {
    false
}

pub(crate) fn is_preloaded() -> bool {
    false
}

pub(crate) fn task_states(tasks: &[u64]) -> Vec<Option<TaskState>> {
    vec![None; tasks.len()]
}

pub(crate) fn is_worker_of(_: u64, _: u64) -> bool {
    false
}

#[derive(Default)]
pub(crate) struct Unreached(Vec<String>);

impl Unreached {
    pub(crate) fn find(&mut self) -> &[String] {
        &self.0
    }
}
