//! The hot path: what a thread does before and after each poll.
//!
//! After a thread's first poll, a short unsampled one writes only the thread's own memory.

use crate::slot::{DROPPED, ENDED, Kind, Owner, SETTINGS, Sighting, Slot, Task};
use crate::warn::warn_once;
use crate::{clock, os};
use asprof::__private::{Library, cached_sample_mark, is_forked_child};
use asprof::{ErrorKind, Event, SampleMark};
use pollcatch_report::payload::PollV1;
use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// How many unanswered calls of the before hook, or pairs beside one, show that its after hook is never coming.
const UNPAIRED_LIMIT: u32 = 1024;

/// It has no destructor, so the hooks work at any point of a thread's exit.
struct Local {
    depth: Cell<u32>,
    /// Where on the stack the outermost poll began.
    frame: Cell<usize>,
    start: Cell<u64>,
    /// The slot, if the outermost poll began under a `Catcher`.
    watched: Cell<Option<&'static Slot>>,
    mark: Cell<Option<SampleMark>>,
    slot: Cell<Option<&'static Slot>>,
    scope: Cell<u64>,
    notes: Cell<Notes>,
}

/// What only an unusual poll needs. It is about the poll with this `start`, so a short one need not clear it.
#[derive(Clone, Copy)]
struct Notes {
    start: u64,
    /// Pairs of plain hooks called from no deeper in the stack than the outermost.
    siblings: u32,
    /// The wrapped futures that ran long enough to name the poll, with their ticks, the innermost first.
    labels: [(&'static str, u64); 6],
}

impl Notes {
    const fn new(start: u64) -> Notes {
        Notes { start, siblings: 0, labels: [("", 0); 6] }
    }
}

struct GiveBackSlot;

impl Drop for GiveBackSlot {
    fn drop(&mut self) {
        LOCAL.with(|local| {
            // `process::exit` inside a poll comes here before any exit handler runs.
            if let Some(slot) = local.watched.get().filter(|_| local.depth.get() > 0) {
                local.end(slot.label.get());
            }
            local.watched.set(None);
            local.mark.set(None);
            // In a forked child, the locks' holders may not exist.
            if let Some(slot) = local.slot.take().filter(|_| !is_forked_child()) {
                slot.give_back();
            }
        });
    }
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            depth: Cell::new(0),
            frame: Cell::new(0),
            start: Cell::new(0),
            watched: Cell::new(None),
            mark: Cell::new(None),
            slot: Cell::new(None),
            scope: Cell::new(0),
            notes: Cell::new(Notes::new(0)),
        }
    };
    static GIVE_BACK_SLOT: GiveBackSlot = const { GiveBackSlot };
}

/// `LocalKey::with` is not marked inline, and a call to it would cost more than all else here but the counter.
#[inline(always)]
fn with_local(work: impl FnOnce(&Local)) {
    let _ = LOCAL.try_with(work);
}

/// Call on the polling thread just before a poll. Pairs of hooks may nest, and only the outermost counts.
///
/// No set-up is needed. The hooks work once `asprof::Profiler::load` has run, or if async-profiler was in the process
/// before their first call; until then they cost a load and a branch. Under a [`Catcher`](crate::Catcher) every long
/// poll is recorded. Otherwise a poll is recorded, as `tokio.PollcatchV1`, only if a sample hit it.
pub fn before_poll_hook() {
    before(Kind::Hooks, Task::default);
}

/// Call on the polling thread just after a poll. Without a matching [`before_poll_hook`], it does nothing.
pub fn after_poll_hook() {
    with_local(
        #[inline(always)]
        |local| match local.depth.get() {
            0 => {}
            1 => local.end(""),
            depth => local.depth.set(depth - 1),
        },
    );
}

#[inline(always)]
fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    (&raw const marker).addr()
}

#[inline(always)]
pub(crate) fn before(kind: Kind, task: impl FnOnce() -> Task) {
    let Some(library) = Library::current() else { return };
    let frame = stack_position();
    with_local(
        #[inline(always)]
        |local| match local.depth.get() {
            0 => local.begin(library, kind, frame, task),
            _ => local.begin_nested(library, kind, frame, task()),
        },
    );
}

// Each path ends in at most one call, so that the short one needs no stack frame.
impl Local {
    #[inline(always)]
    fn begin(&self, library: Library, kind: Kind, frame: usize, task: impl FnOnce() -> Task) {
        self.depth.set(1);
        self.frame.set(frame);
        if SETTINGS.catching.load(Relaxed) {
            return self.begin_watched(kind, task());
        }
        self.watched.set(None);
        self.start.set(clock::counter());
        match cached_sample_mark() {
            Some(mark) => self.mark.set(Some(mark)),
            None => self.fetch_mark(library),
        }
    }

    #[inline(never)]
    fn begin_watched(&self, kind: Kind, task: Task) {
        let slot = self.slot.get().or_else(|| self.take_slot(kind));
        self.watched.set(slot);
        let Some(slot) = slot else { return self.mark.set(None) };
        let start = clock::now();
        self.start.set(start);
        slot.begin(kind, task, start);
    }

    #[cold]
    fn fetch_mark(&self, library: Library) {
        self.mark.set(library.sample_mark());
        if self.mark.get().is_none() {
            warn_once!("polls are not being recorded: async-profiler gave no sample counter; use version 4.1 or newer");
        }
    }

    /// `label` is that of the outermost poll itself.
    #[inline(always)]
    fn end(&self, label: &'static str) {
        self.depth.set(0);
        if let Some(slot) = self.watched.get() {
            self.end_watched(slot, label);
        } else if cached_sample_mark().is_none_or(|mark| Some(mark) != self.mark.get()) {
            self.emit_if_sampled();
        }
    }

    #[inline(never)]
    fn end_watched(&self, slot: &Slot, label: &'static str) {
        let end = clock::now();
        if end.saturating_sub(self.start.get()) >= SETTINGS.threshold.load(Relaxed) {
            self.report(slot, end, label);
        }
        // After the report, so that the watchdog never sees the poll gone before it can see it queued.
        slot.start.store(0, Release);
    }

    /// Counts a nested call, unless it shows that the outermost one was never paired.
    #[cold]
    fn begin_nested(&self, library: Library, kind: Kind, frame: usize, task: Task) {
        let (depth, mut notes) = (self.depth.get(), self.notes());
        // A poll that is really nested runs deeper in the stack than the hook of the poll around it.
        let beside = depth == 1 && frame >= self.frame.get();
        notes.siblings += u32::from(beside);
        self.notes.set(notes);
        if depth.max(notes.siblings) >= UNPAIRED_LIMIT || (beside && kind == Kind::Task) {
            warn_once!(
                "a poll began but never ended, and was dropped. A Tokio builder keeps one callback for each hook: if \
                 you set `on_after_task_poll`, call `pollcatch::after_poll_hook` in it"
            );
            self.watched.take().inspect(|slot| slot.start.store(0, Release));
            return self.begin(library, kind, frame, || task);
        }
        self.depth.set(depth + 1);
    }

    fn notes(&self) -> Notes {
        Some(self.notes.get()).filter(|notes| notes.start == self.start.get()).unwrap_or(Notes::new(self.start.get()))
    }

    /// `None` if the thread is too far into its exit to give the slot back.
    #[cold]
    fn take_slot(&self, kind: Kind) -> Option<&'static Slot> {
        GIVE_BACK_SLOT.try_with(|_| ()).ok()?;
        let is_worker = match kind {
            #[cfg(all(feature = "tokio", tokio_unstable))]
            Kind::Task => crate::tokio_hooks::is_worker(),
            _ => None,
        };
        let slot = Slot::take(Owner { thread: os::Thread::current(), is_worker });
        slot.scope.store(self.scope.get(), Relaxed);
        self.slot.set(Some(slot));
        Some(slot)
    }

    #[cold]
    fn note_label(&self, label: &'static str, ticks: u64, now: u64) {
        let mut notes = self.notes();
        // One with under half of the poll so far can win only by being the longest.
        let half = now.saturating_sub(notes.start) / 2;
        let contenders = notes.labels.into_iter().filter(|&(_, earlier)| earlier > half.min(ticks));
        let mut labels = contenders.chain([(label, ticks)]);
        notes.labels = std::array::from_fn(|_| labels.next().unwrap_or(("", 0)));
        self.notes.set(notes);
    }

    #[cold]
    fn report(&self, slot: &Slot, end: u64, own_label: &'static str) {
        let Some(queue) = ENDED.get().filter(|_| !is_forked_child()) else { return };
        let (start, labels) = (self.start.get(), self.notes().labels);
        let majority = labels.iter().find(|&&(_, ticks)| ticks > (end - start) / 2);
        let longest = labels.iter().max_by_key(|&&(_, ticks)| ticks).filter(|_| own_label.is_empty());
        let sighting = Sighting {
            slot: slot.index,
            thread: os::Thread::current(),
            scope: self.scope.get(),
            task: slot.task(),
            label: majority.or(longest).map_or(own_label, |&(label, _)| label),
            start,
            end,
            allowed: slot.allowed(start),
        };
        if queue.push((sighting, os::own_usage())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
    }

    #[cold]
    fn emit_if_sampled(&self) {
        static SAMPLED_POLL: Event = Event::new(PollV1::NAME);
        let before = self.start.get();
        let poll = PollV1 { before, after: clock::counter().max(before) };
        let marks = self.mark.get().zip(Library::current().and_then(Library::sample_mark));
        if marks.is_some_and(|(before, after)| before != after)
            && !SETTINGS.catching.load(Relaxed)
            && let Err(error) = SAMPLED_POLL.emit(&poll.encode())
            && error.kind() != ErrorKind::Closed
        {
            warn_once!("polls are not being recorded: {error}");
        }
    }
}

/// Marks this thread's polls as a test's. Returns the previous mark.
#[cfg(feature = "tokio")]
pub(crate) fn set_scope(scope: u64) -> u64 {
    LOCAL.with(|local| {
        local.slot.get().inspect(|slot| slot.scope.store(scope, Relaxed));
        local.scope.replace(scope)
    })
}

/// A poll of a wrapped future. Unlike the plain hooks, it is paired even if the poll panics.
pub(crate) struct Wrapped {
    label: &'static str,
    /// The depth to go back to, or `None` without the library.
    outer_depth: Option<u32>,
    /// The label to go back to, if this one was published.
    outer_label: Option<&'static str>,
    /// When it began, if it is nested in a watched poll and has a label.
    nested_since: Option<u64>,
}

impl Wrapped {
    #[inline]
    pub(crate) fn enter(kind: Kind, label: &'static str, task: impl FnOnce() -> Task) -> Wrapped {
        let mut wrapped = Wrapped { label, outer_depth: None, outer_label: None, nested_since: None };
        let Some(library) = Library::current() else { return wrapped };
        with_local(|local| {
            let depth = local.depth.get();
            wrapped.outer_depth = Some(depth);
            match depth {
                // No plain hook can be beside a wrapper that is still on the stack.
                0 => local.begin(library, kind, usize::MAX, task),
                _ => local.depth.set(depth.saturating_add(1)),
            }
            if let Some(slot) = local.watched.get().filter(|_| !label.is_empty()) {
                wrapped.outer_label = Some(slot.label.get());
                slot.label.set(label);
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
                let ticks = now.saturating_sub(since);
                if ticks >= SETTINGS.threshold.load(Relaxed) / 2 {
                    local.note_label(self.label, ticks, now);
                }
            }
            // The depth is 0 if a stray after hook has ended the poll already.
            match (local.depth.get(), outer_depth) {
                (0, _) => {}
                (_, 0) => local.end(self.label),
                _ => local.depth.set(outer_depth),
            }
            if let Some((slot, outer_label)) = local.slot.get().zip(self.outer_label) {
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
    struct Allowing;

    impl Drop for Allowing {
        fn drop(&mut self) {
            LOCAL.with(|local| {
                if let Some(slot) = local.slot.get() {
                    let since = slot.allowing_since.load(Relaxed).max(local.start.get());
                    slot.add_allowed(local.start.get(), clock::now().saturating_sub(since));
                    slot.allowing_since.store(0, Relaxed);
                }
            });
        }
    }

    let allowing = LOCAL.with(|local| {
        let slot =
            local.watched.get().filter(|slot| local.depth.get() > 0 && slot.allowing_since.load(Relaxed) == 0)?;
        slot.allowing_since.store(clock::now(), Relaxed);
        Some(Allowing)
    });
    let result = call();
    drop(allowing);
    result
}
