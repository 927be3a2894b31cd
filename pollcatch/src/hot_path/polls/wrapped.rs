//! Polls of wrapped futures, which carry labels, and calls that are allowed to block.

use super::local::{is_ready, with_local};
use crate::clock::{self, Ticks};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::slot::{PollKind, Slot, Task};
use crate::hot_path::slots;
use crate::labels::Label;
use std::panic::Location;

/// A poll of a wrapped future. Unlike the plain hooks, it is paired even if the poll panics.
pub(crate) struct Wrapped {
    label: &'static str,
    /// The depth to go back to, or `None` without the library.
    outer_depth: Option<u32>,
    /// The label to go back to, if this one was published.
    outer_label: Option<Option<&'static &'static str>>,
    /// When it began, if it is nested in a watched poll and has a label.
    nested_since: Option<Ticks>,
}

impl Wrapped {
    /// `task_id` is called if no poll is open.
    #[inline]
    pub(crate) fn enter(
        kind: PollKind,
        label: Label,
        spawned_at: Option<&'static Location<'static>>,
        task_id: impl FnOnce() -> u64,
    ) -> Wrapped {
        let mut wrapped = Wrapped { label: label.text, outer_depth: None, outer_label: None, nested_since: None };
        if !is_ready() {
            return wrapped;
        }
        with_local(|local| {
            let depth = local.depth.get();
            wrapped.outer_depth = Some(depth);
            match depth {
                // No plain hook can be beside a wrapper that is still on the stack.
                0 => local.enter(kind, usize::MAX, || Task { id: task_id(), spawned_at }),
                _ => local.depth.set(depth.saturating_add(1)),
            }
            let Some(slot) = local.watched.get() else { return };
            if depth == 0 {
                slot.note_wrapper();
            } else if let Some(location) = spawned_at {
                slot.set_spawn_location(location);
            }
            if !label.text.is_empty() {
                wrapped.outer_label = Some(slot.label.get());
                slot.label.set(Some(label.published));
                wrapped.nested_since = (depth > 0).then(clock::now);
            }
        });
        wrapped
    }
}

impl Drop for Wrapped {
    #[inline]
    fn drop(&mut self) {
        let Some(outer_depth) = self.outer_depth else { return };
        with_local(|local| {
            if let Some(since) = self.nested_since {
                let now = clock::now();
                let ticks = now - since.max(local.start.get());
                if ticks >= SETTINGS.threshold.get() / 2 {
                    local.note_label(self.label, ticks, now);
                }
            }
            // The depth is 0 if a stray after hook has ended the poll already.
            match (local.depth.get(), outer_depth) {
                (0, _) => {}
                (_, 0) => local.leave(self.label),
                _ => local.depth.set(outer_depth),
            }
            if let Some((slot, outer_label)) = slots::own().zip(self.outer_label) {
                slot.label.set(outer_label);
            }
        });
    }
}

/// Runs a call that is known to block, without blame.
///
/// A poll that is over the threshold only because of such calls is *excused*: `longpolls` lists it, but it counts in
/// no ranking, gate or callback. The call still holds up other tasks, and is still sampled.
///
/// ```
/// let config = pollcatch::allow_blocking(|| std::fs::read("config.toml"));
/// ```
// Never inlined, because its frame is how a sample shows the excuse.
#[inline(never)]
pub fn allow_blocking<T>(call: impl FnOnce() -> T) -> T {
    struct Allowing(&'static Slot);

    impl Drop for Allowing {
        fn drop(&mut self) {
            let start = self.0.start.get();
            self.0.add_allowed(start, clock::now() - self.0.allowing_since.get().max(start));
            self.0.allowing_since.set(Ticks::ZERO);
        }
    }

    let slot = slots::own().filter(|slot| slot.allowing_since.get() == Ticks::ZERO);
    if let Some(slot) = slot {
        slot.allowing_since.set(clock::now());
    }
    let allowing = slot.map(Allowing);
    let result = call();
    drop(allowing);
    result
}
