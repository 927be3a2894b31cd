//! Polls that are told of by a pair of calls, which a program can fail to pair.

use super::local::{Local, is_ready, with_local};
use crate::clock::Ticks;
use crate::hot_path::slot::{PollKind, Task};
use crate::warn::warn_once;

/// How many unanswered calls of the before hook, or pairs beside one, show that its after hook is never coming.
const UNPAIRED_LIMIT: u32 = 1024;

/// Call on the polling thread just before a poll. Pairs of hooks may nest, and only the outermost counts.
///
/// No set-up is needed. The hooks work once `asprof::Profiler::load` has run, or if async-profiler was in the process
/// before their first call; until then they cost a load and a branch. Under a [`Catcher`](crate::Catcher) every long
/// poll is recorded. Otherwise a poll is recorded, as `tokio.PollcatchV1`, only if a sample hit it.
pub fn before_poll_hook() {
    before_hook(PollKind::Hooks, Task::default);
}

/// Call on the polling thread just after a poll. Without a matching [`before_poll_hook`], it does nothing.
pub fn after_poll_hook() {
    with_local(
        #[inline(always)]
        |local| match local.depth.get() {
            0 => {}
            1 => local.leave(""),
            depth => local.depth.set(depth - 1),
        },
    );
}

#[inline(always)]
pub(crate) fn before_hook(kind: PollKind, task: impl FnOnce() -> Task) {
    if !is_ready() {
        return;
    }
    let frame = crate::os::stack_position();
    with_local(
        #[inline(always)]
        |local| match local.depth.get() {
            0 => local.enter(kind, frame, task),
            _ => nest(local, kind, frame, task()),
        },
    );
}

/// Counts a nested call, unless it shows that the outermost one was never paired. That one is then dropped.
#[cold]
fn nest(local: &Local, kind: PollKind, frame: usize, task: Task) {
    let depth = local.depth.get();
    // A poll that is really nested runs deeper in the stack than the hook of the poll around it.
    let is_beside = depth == 1 && frame >= local.frame.get();
    let siblings = local.note(|notes| {
        notes.siblings += u32::from(is_beside);
        notes.siblings
    });
    if depth.max(siblings) < UNPAIRED_LIMIT && !(is_beside && kind == PollKind::Task) {
        return local.depth.set(depth + 1);
    }
    drop_unpaired();
    local.enter(kind, frame, || task);
}

/// Forgets the open poll, whose after hook is never coming.
#[cold]
pub(crate) fn drop_unpaired() {
    warn_once!(
        "a poll began but never ended, and was dropped. A Tokio builder keeps one callback for each hook: if you set \
         `on_after_task_poll`, call `pollcatch::after_poll_hook` in it"
    );
    with_local(|local| {
        local.depth.set(0);
        if let Some(slot) = local.watched.take() {
            slot.start.set(Ticks::ZERO);
        }
    });
}
