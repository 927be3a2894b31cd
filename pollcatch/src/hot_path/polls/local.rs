//! The two functions that time a poll, and what a thread keeps to itself between them.

use super::ended::{ENDED, Ended, count_dropped};
use super::meter::CpuMeter;
use crate::clock::{self, Ticks};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::slot::{CpuMark, Facts, PollKind, Runtime, Slot, Task};
use crate::hot_path::slots::{self, OWN_SLOT};
use crate::os;
use crate::warn::warn_once;
use asprof::{ErrorKind, Event, SampleMark};
use pollcatch_format::PollV1;
use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// It has no destructor, so polls can be timed at any point of a thread's exit.
pub(super) struct Local {
    /// How many hook pairs and wrappers are open. Only the outermost is a poll.
    pub(super) depth: Cell<u32>,
    /// Where on the stack the outermost began.
    pub(super) frame: Cell<usize>,
    /// Without a `Catcher`, this is the raw counter.
    pub(super) start: Cell<Ticks>,
    /// The slot, if the open poll began under a `Catcher`.
    pub(super) watched: Cell<Option<&'static Slot>>,
    mark: Cell<Option<SampleMark>>,
    is_ignored: Cell<bool>,
    meter: CpuMeter,
    notes: Cell<Notes>,
    /// The last two whose tasks it polled, the latest first. A `LocalSet` takes turns with its runtime.
    pub(super) runtimes: [Cell<Runtime>; 2],
}

/// What only an unusual poll needs. It is about the poll with this `start`, so a short one need not clear it.
#[derive(Clone, Copy)]
pub(super) struct Notes {
    start: Ticks,
    /// Pairs of plain hooks called from no deeper in the stack than the outermost.
    pub(super) siblings: u32,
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
        with_local(|local| {
            // `process::exit` inside a poll comes here before any exit handler runs.
            if let Some(slot) = local.watched.get().filter(|_| local.depth.get() > 0) {
                local.leave(slot.label());
            }
            local.watched.set(None);
            local.mark.set(None);
            // In a forked child, the locks' holders may not exist.
            if let Some(slot) = OWN_SLOT.take().filter(|_| !is_forked_child()) {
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
            watched: Cell::new(None),
            mark: Cell::new(None),
            is_ignored: Cell::new(false),
            meter: CpuMeter::new(),
            notes: Cell::new(Notes::new(Ticks::ZERO)),
            runtimes: [const { Cell::new(Runtime::NONE) }; 2],
        }
    };
    static GIVE_BACK_SLOT: GiveBackSlot = const { GiveBackSlot };
}

/// `LocalKey::with` is not marked inline, and a call to it would cost more than all else here but the counter.
#[inline(always)]
pub(super) fn with_local(work: impl FnOnce(&Local)) {
    let _ = LOCAL.try_with(work);
}

/// Says that the calling thread is one of ours, whose polls are not the program's.
pub(crate) fn ignore_this_thread() {
    with_local(|local| local.is_ignored.set(true));
}

/// Runs in the signal handler: the open poll's start or 0, its `CpuMark`, and whether blocking is allowed.
pub(super) fn tag_sample() -> [u64; 4] {
    slots::own().map_or([0; 4], |slot| {
        let CpuMark { read_ns, polled } = slot.cpu_mark();
        [slot.start.get().0, read_ns, polled.0, slot.allowing_since.get().0]
    })
}

/// Whether there is anything to record to. In a forked child there is not, and if the parent had a `Catcher`, that is said.
#[inline(always)]
pub(super) fn is_ready() -> bool {
    if !SETTINGS.is_catching() {
        return asprof::is_loaded();
    }
    if SETTINGS.is_forked_child() {
        warn_of_fork();
        return false;
    }
    true
}

pub(super) fn is_forked_child() -> bool {
    SETTINGS.is_forked_child() || asprof::is_forked_child()
}

#[cold]
fn warn_of_fork() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if !WARNED.load(Relaxed) && !WARNED.swap(true, Relaxed) {
        os::write_unlocked(
            "pollcatch: nothing is being recorded, because the process forked after the Catcher started; daemonise first\n",
        );
    }
}

// A short poll makes no call: whatever else can happen is in a cold function.
impl Local {
    /// Begins a poll. None may be open.
    #[inline(always)]
    pub(super) fn enter(&self, kind: PollKind, frame: usize, task: impl FnOnce() -> Task) {
        self.depth.set(1);
        self.frame.set(frame);
        if !SETTINGS.is_catching() {
            self.watched.set(None);
            self.start.set(Ticks(clock::counter()));
            return self.mark.set(SampleMark::current().or_else(no_counter));
        }
        let slot = self.slot();
        self.watched.set(slot);
        let Some(slot) = slot else { return self.mark.set(None) };
        let start = self.meter.start(slot, tag_sample);
        self.start.set(start);
        slot.begin(kind, task(), start);
        SETTINGS.wake_if_asleep();
    }

    /// Ends the open poll. `label` is that of the outermost poll itself.
    #[inline(always)]
    pub(super) fn leave(&self, label: &'static str) {
        self.depth.set(0);
        let Some(slot) = self.watched.get() else {
            if SampleMark::current() != self.mark.get() {
                self.emit_if_sampled();
            }
            return;
        };
        let end = clock::now();
        let length = end - self.start.get();
        if length >= SETTINGS.threshold.get() {
            self.report(slot, end, label);
        }
        // After the report, so that the watchdog never sees the poll gone before it can see it queued.
        slot.start.set(Ticks::ZERO);
        self.meter.stop(slot, length, end);
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> Option<&'static Slot> {
        slots::own().or_else(|| self.take_slot())
    }

    /// `None` for a thread of ours, or one that is too far into its exit to give the slot back.
    #[cold]
    fn take_slot(&self) -> Option<&'static Slot> {
        if self.is_ignored.get() || GIVE_BACK_SLOT.try_with(|_| ()).is_err() {
            return None;
        }
        OWN_SLOT.set(Some(Slot::take()));
        slots::own()
    }

    /// Changes the open poll's notes.
    pub(super) fn note<T>(&self, change: impl FnOnce(&mut Notes) -> T) -> T {
        let start = self.start.get();
        let mut notes = Some(self.notes.get()).filter(|notes| notes.start == start).unwrap_or(Notes::new(start));
        let result = change(&mut notes);
        self.notes.set(notes);
        result
    }

    #[cold]
    pub(super) fn note_label(&self, label: &'static str, ticks: Ticks, now: Ticks) {
        self.note(|notes| {
            // One with under half of the poll so far can win only by being the longest.
            let half = (now - notes.start) / 2;
            let contenders = notes.labels.into_iter().filter(|&(_, earlier)| earlier > half.min(ticks));
            let mut labels = contenders.chain([(label, ticks)]);
            notes.labels = std::array::from_fn(|_| labels.next().unwrap_or(("", Ticks::ZERO)));
        });
    }

    #[cold]
    fn report(&self, slot: &Slot, end: Ticks, own_label: &'static str) {
        let Some(queue) = ENDED.get().filter(|_| !is_forked_child()) else { return };
        super::ended::journal(slot, self.start.get(), end);
        let (start, labels, usage) = (self.start.get(), self.note(|notes| notes.labels), os::own_usage());
        let majority = labels.iter().find(|&&(_, ticks)| ticks > (end - start) / 2);
        let longest = labels.iter().max_by_key(|&&(_, ticks)| ticks).filter(|_| own_label.is_empty());
        let label = majority.or(longest).map(|&(label, _)| label).filter(|label| !label.is_empty());
        let ended = Ended {
            slot: slot.index,
            thread: os::Thread::current(),
            start,
            end,
            facts: Facts { label: label.unwrap_or(own_label), ..slot.facts(start, end) },
            cpu: [slot.cpu_mark(), CpuMark { read_ns: usage.cpu_ns, polled: Ticks::ZERO }],
            slept: self.meter.has_slept(usage),
        };
        SETTINGS.last_long_end.set(end);
        if queue.push(ended).is_err() {
            count_dropped(end - start);
        }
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
