//! The hot path: what a thread does before and after each poll.
//!
//! After a thread's first poll, a short unsampled one writes only the thread's own memory.

use crate::clock::{self, Ticks};
use crate::labels::Label;
use crate::os;
use crate::slot::{self, ENDED, Ended, Facts, Kind, SETTINGS, Slot, Task};
use crate::warn::warn_once;
use asprof::{ErrorKind, Event, SampleMark, is_forked_child};
use pollcatch_report::format::PollV1;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

/// How many unanswered calls of the before hook, or pairs beside one, show that its after hook is never coming.
const UNPAIRED_LIMIT: u32 = 1024;

/// It has no destructor, so the hooks work at any point of a thread's exit.
struct Local {
    depth: Cell<u32>,
    /// Where on the stack the outermost poll began.
    frame: Cell<usize>,
    /// Without a `Catcher`, this is the raw counter.
    start: Cell<Ticks>,
    /// The end of the last poll and the watchdog's round then, or round 0 once the thread has parked.
    last_end: Cell<(Ticks, u64)>,
    /// Whether the thread is a worker that runs nothing but tasks, and tells us when it parks.
    chains_polls: Cell<bool>,
    /// The slot, if the outermost poll began under a `Catcher`.
    watched: Cell<Option<&'static Slot>>,
    mark: Cell<Option<SampleMark>>,
    slot: Cell<Option<&'static Slot>>,
    notes: Cell<Notes>,
}

/// What only an unusual poll needs. It is about the poll with this `start`, so a short one need not clear it.
#[derive(Clone, Copy)]
struct Notes {
    start: Ticks,
    /// Pairs of plain hooks called from no deeper in the stack than the outermost.
    siblings: u32,
    /// The wrapped futures that ran long enough to name the poll, with their ticks, the innermost first.
    labels: [(&'static str, Ticks); 6],
}

impl Notes {
    const fn new(start: Ticks) -> Notes {
        Notes { start, siblings: 0, labels: [("", Ticks::ZERO); 6] }
    }
}

struct GiveBackSlot;

impl Drop for GiveBackSlot {
    fn drop(&mut self) {
        LOCAL.with(|local| {
            // `process::exit` inside a poll comes here before any exit handler runs.
            if let Some(slot) = local.watched.get().filter(|_| local.depth.get() > 0) {
                local.end(slot.label());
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
            start: Cell::new(Ticks::ZERO),
            last_end: Cell::new((Ticks::ZERO, 0)),
            chains_polls: Cell::new(false),
            watched: Cell::new(None),
            mark: Cell::new(None),
            slot: Cell::new(None),
            notes: Cell::new(Notes::new(Ticks::ZERO)),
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

/// Whether the library is there to record to. In a forked child it is not, and if a `Catcher` was, that is said.
#[inline(always)]
fn is_ready() -> bool {
    let is_loaded = asprof::is_loaded();
    if !is_loaded && SETTINGS.is_catching() {
        warn_of_fork();
    }
    is_loaded
}

#[cold]
fn warn_of_fork() {
    static WARNED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if !WARNED.load(Relaxed) && !WARNED.swap(true, Relaxed) {
        crate::os::write_unlocked(
            "pollcatch: nothing is being recorded, because the process forked after the Catcher started; daemonise first\n",
        );
    }
}

#[inline(always)]
pub(crate) fn before(kind: Kind, task: impl FnOnce() -> Task) {
    if !is_ready() {
        return;
    }
    let frame = stack_position();
    with_local(
        #[inline(always)]
        |local| match local.depth.get() {
            0 => local.begin(kind, frame, task),
            _ => local.begin_nested(kind, frame, task()),
        },
    );
}

// A short poll makes no call: whatever else can happen is in a cold function.
impl Local {
    #[inline(always)]
    fn begin(&self, kind: Kind, frame: usize, task: impl FnOnce() -> Task) {
        self.depth.set(1);
        self.frame.set(frame);
        if SETTINGS.is_catching() {
            return self.begin_watched(kind, task());
        }
        self.watched.set(None);
        self.start.set(Ticks(clock::counter()));
        self.mark.set(SampleMark::current().or_else(no_counter));
    }

    #[inline(always)]
    fn begin_watched(&self, kind: Kind, task: Task) {
        let slot = self.slot.get().or_else(|| self.take_slot());
        self.watched.set(slot);
        let Some(slot) = slot else { return self.mark.set(None) };
        // Between two tasks such a worker does next to nothing, so one read serves for both. The round bounds the
        // error if `block_in_place` sent the thread away in between.
        let (last_end, round) = self.last_end.get();
        let is_chained = kind == Kind::Task && self.chains_polls.get() && round == SETTINGS.round.load(Relaxed);
        let start = if is_chained { last_end } else { clock::now() };
        self.start.set(start);
        slot.begin(kind, task, start);
        SETTINGS.wake_if_asleep();
    }

    /// `label` is that of the outermost poll itself.
    #[inline(always)]
    fn end(&self, label: &'static str) {
        self.depth.set(0);
        if let Some(slot) = self.watched.get() {
            self.end_watched(slot, label);
        } else if SampleMark::current() != self.mark.get() {
            self.emit_if_sampled();
        }
    }

    #[inline(always)]
    fn end_watched(&self, slot: &Slot, label: &'static str) {
        let end = clock::now();
        self.last_end.set((end, SETTINGS.round.load(Relaxed)));
        if end - self.start.get() >= SETTINGS.threshold.get() {
            self.report(slot, end, label);
        }
        // After the report, so that the watchdog never sees the poll gone before it can see it queued.
        slot.start.set(Ticks::ZERO);
    }

    /// Counts a nested call, unless it shows that the outermost one was never paired.
    #[cold]
    fn begin_nested(&self, kind: Kind, frame: usize, task: Task) {
        let (depth, mut notes) = (self.depth.get(), self.notes());
        // A poll that is really nested runs deeper in the stack than the hook of the poll around it.
        let beside = depth == 1 && frame >= self.frame.get();
        notes.siblings += u32::from(beside);
        self.notes.set(notes);
        if depth.max(notes.siblings) >= UNPAIRED_LIMIT || (beside && kind == Kind::Task) {
            self.abandon();
            return self.begin(kind, frame, || task);
        }
        self.depth.set(depth + 1);
    }

    /// Drops a poll whose after hook never came.
    #[cold]
    fn abandon(&self) {
        warn_of_lost_hook();
        self.depth.set(0);
        self.last_end.set((Ticks::ZERO, 0));
        self.watched.take().inspect(|slot| slot.start.set(Ticks::ZERO));
    }

    fn notes(&self) -> Notes {
        Some(self.notes.get()).filter(|notes| notes.start == self.start.get()).unwrap_or(Notes::new(self.start.get()))
    }

    /// `None` if the thread is too far into its exit to give the slot back.
    #[cold]
    fn take_slot(&self) -> Option<&'static Slot> {
        GIVE_BACK_SLOT.try_with(|_| ()).ok()?;
        let slot = Slot::take(tag_sample);
        self.slot.set(Some(slot));
        Some(slot)
    }

    #[cold]
    fn note_label(&self, label: &'static str, ticks: Ticks, now: Ticks) {
        let mut notes = self.notes();
        // One with under half of the poll so far can win only by being the longest.
        let half = (now - notes.start) / 2;
        let contenders = notes.labels.into_iter().filter(|&(_, earlier)| earlier > half.min(ticks));
        let mut labels = contenders.chain([(label, ticks)]);
        notes.labels = std::array::from_fn(|_| labels.next().unwrap_or(("", Ticks::ZERO)));
        self.notes.set(notes);
    }

    #[cold]
    fn report(&self, slot: &Slot, end: Ticks, own_label: &'static str) {
        let Some(queue) = ENDED.get().filter(|_| !is_forked_child()) else { return };
        let (start, labels) = (self.start.get(), self.notes().labels);
        let majority = labels.iter().find(|&&(_, ticks)| ticks > (end - start) / 2);
        let longest = labels.iter().max_by_key(|&&(_, ticks)| ticks).filter(|_| own_label.is_empty());
        let label = majority.or(longest).map_or(own_label, |&(label, _)| label);
        let facts = Facts { label, ..slot.facts(start, end) };
        let ended =
            Ended { slot: slot.index, thread: os::Thread::current(), start, end, facts, usage: os::own_usage() };
        if queue.push(ended).is_err() {
            slot::count_dropped(end - start);
        }
        self.last_end.set((Ticks::ZERO, 0));
        SETTINGS.wake_if_asleep();
    }

    #[cold]
    fn emit_if_sampled(&self) {
        static SAMPLED_POLL: Event = Event::new(PollV1::NAME);
        let before = self.start.get().0;
        let poll = PollV1 { before, after: clock::counter().max(before) };
        let marks = self.mark.get().zip(SampleMark::current());
        if marks.is_some_and(|(before, after)| before != after)
            && !SETTINGS.is_catching()
            && let Err(error) = SAMPLED_POLL.emit(&poll.encode())
            && error.kind() != ErrorKind::Closed
        {
            warn_once!("polls are not being recorded: {error}");
        }
    }
}

#[cold]
fn no_counter() -> Option<SampleMark> {
    warn_once!("polls are not being recorded: async-profiler gave no sample counter; use version 4.1 or newer");
    None
}

#[cold]
pub(crate) fn warn_of_lost_hook() {
    warn_once!(
        "a poll began but never ended, and was dropped. A Tokio builder keeps one callback for each hook: if you set \
         `on_after_task_poll`, call `pollcatch::after_poll_hook` in it"
    );
}

/// Runs in the signal handler: the hooked poll's start or 0, the task's id or 0, and whether blocking is allowed.
fn tag_sample() -> [u64; 3] {
    let slot = LOCAL.try_with(|local| local.slot.get()).ok().flatten();
    let [start, allowing] = slot.map_or([0; 2], |slot| [slot.start.get().0, slot.allowing_since.get().0]);
    [start, Task::current(None).id, allowing]
}

/// The calling thread's slot, if it has one.
#[cfg(any(feature = "tokio", feature = "spans"))]
#[inline]
pub(crate) fn slot() -> Option<&'static Slot> {
    LOCAL.try_with(|local| local.slot.get()).ok()?
}

/// The calling thread's slot, which it is given if a `Catcher` runs.
#[cfg(feature = "tokio")]
pub(crate) fn enrol() -> Option<&'static Slot> {
    (is_ready() && SETTINGS.is_catching())
        .then(|| LOCAL.with(|local| local.slot.get().or_else(|| local.take_slot())))?
}

/// Called by a worker as it parks and unparks. `chains_polls` says that it runs nothing but tasks in between.
#[cfg(feature = "tokio")]
#[inline]
pub(crate) fn between_polls(chains_polls: bool) {
    with_local(|local| {
        local.last_end.set((Ticks::ZERO, 0));
        local.chains_polls.set(chains_polls);
        // A runtime that is nested in a task parks with that task's id still set.
        let open = local.watched.get().filter(|_| local.depth.get() > 0);
        if open.is_some_and(|slot| slot.kind() == Kind::Task && slot.task().id != Task::current(None).id) {
            local.abandon();
        }
    });
}

/// Called from a task of our own, whose poll is none of the program's.
#[cfg(feature = "tokio")]
pub(crate) fn disown_poll() {
    with_local(|local| {
        if let Some(slot) = local.watched.get().filter(|slot| local.depth.get() == 1 && slot.kind() == Kind::Task) {
            slot.disown();
            local.watched.set(None);
            local.last_end.set((Ticks::ZERO, 0));
        }
    });
}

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
    #[inline]
    pub(crate) fn enter(kind: Kind, label: Label, task: impl FnOnce() -> Task) -> Wrapped {
        let mut wrapped = Wrapped { label: label.text, outer_depth: None, outer_label: None, nested_since: None };
        if !is_ready() {
            return wrapped;
        }
        with_local(|local| {
            let depth = local.depth.get();
            wrapped.outer_depth = Some(depth);
            match depth {
                // No plain hook can be beside a wrapper that is still on the stack.
                0 => local.begin(kind, usize::MAX, task),
                _ => local.depth.set(depth.saturating_add(1)),
            }
            if let Some(slot) = local.watched.get().filter(|_| !label.text.is_empty()) {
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
                let ticks = now - since;
                if ticks >= SETTINGS.threshold.get() / 2 {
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
    struct Allowing(&'static Slot);

    impl Drop for Allowing {
        fn drop(&mut self) {
            let start = LOCAL.with(|local| local.start.get());
            self.0.add_allowed(start, clock::now() - self.0.allowing_since.get().max(start));
            self.0.allowing_since.set(Ticks::ZERO);
        }
    }

    let slot = LOCAL.with(|local| local.slot.get()).filter(|slot| slot.allowing_since.get() == Ticks::ZERO);
    let allowing = slot.inspect(|slot| slot.allowing_since.set(clock::now())).map(Allowing);
    let result = call();
    drop(allowing);
    result
}
