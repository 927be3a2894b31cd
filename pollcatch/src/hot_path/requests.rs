//! Counts and times each labelled future, and keeps the slowest of each label until a snapshot takes them.

use super::awaits::{Stopwatch, is_in_task};
use super::profile::Subject;
use super::records::OpenRequest;
use super::settings::SETTINGS;
use super::slot::Slot;
use super::{slots, spans};
use crate::clock::Ticks;
use crate::labels::MAX_LABELS;
use crate::os::SharedRef;
use crossbeam_queue::ArrayQueue;
use pollcatch_format::Span;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Each request that is the slowest of its period so far is kept, until this many slower ones have come.
const KEPT: usize = 3;

/// The slowest requests with one label.
struct Slowest {
    /// The ticks that a request must exceed to be kept.
    longest: AtomicU64,
    kept: ArrayQueue<(Stopwatch, Vec<Span>)>,
}

static SLOWEST: [SharedRef<Slowest>; MAX_LABELS + 1] = [const { SharedRef::new() }; MAX_LABELS + 1];

#[cold]
fn make_slowest(cell: &SharedRef<Slowest>) -> &'static Slowest {
    let new = Box::leak(Box::new(Slowest { longest: AtomicU64::new(0), kept: ArrayQueue::new(KEPT) }));
    cell.set_if_empty(new).err().unwrap_or(new)
}

/// Takes the slowest requests of each label, with the label's number, and begins a new period.
pub(crate) fn take_slowest() -> Vec<(u16, Stopwatch, Vec<Span>)> {
    let mut all = Vec::new();
    for (label, slowest) in (0..).zip(&SLOWEST).filter_map(|(label, cell)| Some((label, cell.get()?))) {
        slowest.longest.store(0, Relaxed);
        for (stopwatch, spans) in std::iter::from_fn(|| slowest.kept.pop()).take(KEPT) {
            all.push((label, stopwatch, spans));
        }
    }
    all
}

/// The timing of one labelled future. A future that is dropped before its end is counted then.
#[derive(Debug)]
pub(crate) struct RequestTimer {
    label: u16,
    stopwatch: Stopwatch,
    open: Option<OpenRequest>,
    was_in_task: bool,
}

impl RequestTimer {
    pub(crate) fn new(label: u16) -> RequestTimer {
        RequestTimer { label, stopwatch: Stopwatch::default(), open: None, was_in_task: false }
    }

    /// Times one poll.
    #[inline]
    pub(crate) fn time<T>(&mut self, poll: impl FnOnce() -> std::task::Poll<T>) -> std::task::Poll<T> {
        let Some(slot) = slots::own().filter(|_| SETTINGS.is_watching_awaits() && !SETTINGS.is_forked_child()) else {
            return poll();
        };
        self.stopwatch.resume();
        spans::forget_inner(slot);
        let result = poll();
        self.stopwatch.pause();
        if result.is_ready() {
            self.finish(false, Some(slot));
        } else if self.open.is_none() {
            self.open = OpenRequest::new(self.label, self.stopwatch.start, &slot.spares);
            self.was_in_task = is_in_task();
        }
        result
    }

    fn finish(&mut self, is_abandoned: bool, slot: Option<&Slot>) {
        let stopwatch = std::mem::take(&mut self.stopwatch);
        let period = stopwatch.start..stopwatch.counted_to;
        let length = period.end - period.start;
        self.open = None;
        slots::own_profile().add(Subject::Requests { label: self.label, is_abandoned }, period, false);

        let Some(cell) = SLOWEST.get(usize::from(self.label)) else { return };
        let slowest = cell.get().unwrap_or_else(|| make_slowest(cell));
        if length.0 > slowest.longest.load(Relaxed) && length.0 > slowest.longest.fetch_max(length.0, Relaxed) {
            slowest.kept.force_push((stopwatch, slot.map(spans::with_inner).unwrap_or_default()));
        }
    }
}

impl Drop for RequestTimer {
    fn drop(&mut self) {
        if self.stopwatch.start != Ticks::ZERO && SETTINGS.is_watching_awaits() && !SETTINGS.is_forked_child() {
            self.stopwatch.resume();
            // A task's future is dropped in a poll of the task, unless the runtime is shutting down.
            self.finish(self.was_in_task && !is_in_task(), slots::own().filter(|_| is_in_task()));
        }
    }
}
