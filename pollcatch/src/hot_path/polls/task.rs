//! Polls that come through Tokio's task vtables, and the blocking jobs that come the same way.

use super::local::{Local, is_forked_child, is_ready, with_local};
use crate::clock;
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::slot::{Job, PollKind, Runtime, Slot, Task};
use crate::hot_path::slots;

/// A poll that was open when a task's began, as a root future's is when it runs a `LocalSet`.
///
/// It ends there, and what is left of it after the task is a poll of its own.
struct Suspended {
    depth: u32,
    frame: usize,
    kind: PollKind,
    task: Task,
}

/// Ends the task's poll, even if that unwinds.
struct TaskPoll<'a>(&'a Local);

impl Drop for TaskPoll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // The depth is 0 if a stray after hook has ended the poll already.
        if self.0.depth.get() > 0 {
            self.0.leave("");
        }
    }
}

/// Times `poll`, which polls a task of the runtime with this number. `describe` is called if that is new to the thread.
///
/// `poll` gets the thread's slot, if the poll is being timed.
#[inline(always)]
pub(crate) fn run_task(
    task: Task,
    runtime: u64,
    describe: impl FnOnce() -> Runtime,
    poll: impl FnOnce(Option<&'static Slot>),
) {
    if !SETTINGS.is_catching() || !is_ready() {
        return poll(None);
    }
    with_local(
        #[inline(always)]
        |local| {
            let outer = (local.depth.get() > 0).then(|| suspend(local));
            if local.runtimes[0].get().number != runtime {
                switch_runtime(local, runtime, describe);
            }
            local.enter(PollKind::Task, crate::os::stack_position(), || task);
            let polling = TaskPoll(local);
            poll(local.watched.get());
            drop(polling);
            if let Some(outer) = outer {
                resume(local, outer);
            }
        },
    );
}

#[cold]
fn suspend(local: &Local) -> Suspended {
    let (depth, frame, slot) = (local.depth.get(), local.frame.get(), local.watched.get());
    let (kind, task) = slot.map_or((PollKind::Wrapped, Task::default()), |slot| (slot.kind(), slot.task()));
    local.leave(slot.map_or("", Slot::label));
    // Hooks that Tokio calls around this very poll would count it twice.
    if let (Some(slot), PollKind::Hooks) = (slot, kind) {
        slot.uncount(kind);
    }
    Suspended { depth, frame, kind, task }
}

#[cold]
fn resume(local: &Local, Suspended { depth, frame, kind, task }: Suspended) {
    local.enter(kind, frame, || task);
    local.depth.set(depth);
    if let Some(slot) = local.watched.get()
        && kind != PollKind::Hooks
    {
        slot.uncount(kind);
    }
}

#[cold]
fn switch_runtime(local: &Local, number: u64, describe: impl FnOnce() -> Runtime) {
    let [latest, other] = &local.runtimes;
    let runtime = Some(other.get()).filter(|known| known.number == number).unwrap_or_else(describe);
    other.set(latest.replace(runtime));
    if let Some(slot) = local.slot() {
        slot.set_runtime(runtime);
    }
}

/// Runs a blocking job, which is no poll, and tells the watchdog of it. It may be a worker's own loop.
pub(crate) fn run_job(key: u64, size: u32, run: impl FnOnce()) {
    if !is_forked_child() {
        with_local(|local| {
            if let Some(slot) = local.slot() {
                slot.set_job(Job { start: clock::now(), key, size });
            }
        });
    }
    run();
    if let Some(slot) = slots::own() {
        slot.set_job(Job::default());
    }
}
