//! Counts a wait that has ended: in the profile always, and for the watchdog if it matters who ended it.

use super::current::{Current, is_shutting_down};
use crate::clock::{self, Ticks};
use crate::hot_path::events::{EndedWait, Event, SHARED_EVENTS};
use crate::hot_path::profile::{Row, Subject};
use crate::hot_path::records::{Counts, Mark, MarkCell, Record, TaskKey};
use crate::hot_path::settings::SETTINGS;
use crate::hot_path::sites::Site;
use crate::hot_path::slots;
use pollcatch_format::WaitEnd;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// Of the short waits at one site, one is sampled in this many thresholds' time.
const SHORT_SAMPLE_THRESHOLDS: u64 = 100;

/// What is being done to a waker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WakerEnd {
    Wake,
    WakeByRef,
    Drop,
}

/// One call of a waker's `wake`, `wake_by_ref` or `drop`.
pub(super) struct WakerCall {
    pub(super) key: TaskKey,
    pub(super) id: u32,
    pub(super) record: &'static Record,
    pub(super) end: WakerEnd,
    /// The task that this thread is polling, and whether the waker is that task's or one of its children's.
    pub(super) current: Option<Current>,
    pub(super) is_own: bool,
    /// Whether it wakes a task that was parked.
    pub(super) is_first_wake: bool,
    /// An address in the frame of the vtable's function.
    pub(super) origin: usize,
}

impl WakerCall {
    /// Whether a tagged mark's future was still being polled. A future that loses a `select!` can leave its waker behind.
    #[inline(always)]
    fn is_awaited(&self, mark: Mark) -> bool {
        let (clones, earlier) =
            (self.record.clones_in_poll.load(Relaxed), self.record.clones_in_earlier_poll.load(Relaxed));
        let is_in_earlier_poll = earlier == u8::MAX || self.record.age(mark) < u32::from(clones) + u32::from(earlier);
        self.record.age(mark) < clones.into() || (is_in_earlier_poll && !self.is_first_wake)
    }

    /// When the wait ended. `None` during a shutdown. A drop outside the task's own poll is taken for one.
    #[inline(always)]
    fn time(&self) -> Option<Ticks> {
        match (self.end, self.current) {
            (WakerEnd::Drop, Some(current)) if self.is_own || self.key.is_child() => {
                Some(current.record.polled_at.get())
            }
            (WakerEnd::Drop, _) => None,
            (_, None) if is_shutting_down() => None,
            _ if self.is_first_wake => Some(self.record.woken_at.get()),
            _ => Some(clock::now()),
        }
    }

    #[inline(always)]
    pub(super) fn count_tagged_wait(&self, cell: &MarkCell) {
        let Some(end) = self.time() else { return };
        let (mark, period) = (cell.get(), cell.since.get()..end);
        let row = if self.is_awaited(mark) { self.add_to_profile(mark, period.clone()) } else { None };
        self.tell_watchdog(mark.site, period, true, row);
    }

    /// Counts the wait that has ended or, if it could be any of several, says so. Returns its site, if that is certain.
    pub(super) fn count_untagged_wait(&self, counts: Counts) -> Site {
        let Some(end) = self.time().filter(|_| counts.untagged > 0) else { return Site::NONE };
        let marks = self.record.untagged_marks.load(Relaxed);
        let cells = || self.record.cells().filter(|cell| cell.get().state.is_untagged()).take(marks.into());
        let Some(newest) = cells().min_by_key(|cell| self.record.age(cell.get())) else { return Site::NONE };
        let mark = newest.get();
        let is_certain = marks == 1 && (counts.untagged == 1 || self.end != WakerEnd::Drop);

        // If another wait has ended since it began, all that is known is that the task has waited since its last poll.
        let is_unshaken = mark.ends == counts.ends;
        let start = if is_unshaken { newest.since.get() } else { newest.since.get().max(self.record.polled_at.get()) };
        let is_wake = self.end != WakerEnd::Drop && (is_unshaken || self.is_first_wake);
        let older = cells()
            .map(MarkCell::get)
            .filter(|other| other.site != mark.site)
            .min_by_key(|other| self.record.age(*other));
        let row = match older {
            Some(older) if is_wake => self.add(mark.site, WaitEnd::Either, older.site, start..end),
            None if is_wake || (is_certain && is_unshaken) => self.add_to_profile(mark, start..end),
            _ => None,
        };
        for cell in cells().filter(|cell| cell.get().ends == counts.ends) {
            self.tell_watchdog(cell.get().site, cell.since.get()..end, is_certain, row.filter(|_| is_certain));
        }
        if is_certain { mark.site } else { Site::NONE }
    }

    /// A `timeout` polls its future once more before it gives up. That can leave a waker, which the task then wakes as it
    /// drops the channel's other end.
    #[inline(always)]
    fn is_left_by_timeout(&self, mark: Mark) -> bool {
        let may_have_timed_out =
            |current: Current| current.woken_by != Site::NONE && current.woken_by.is_deadline() != Some(false);
        self.is_own
            && !self.key.is_child()
            && self.record.age(mark) < self.record.clones_in_poll.load(Relaxed).into()
            && self.current.is_some_and(may_have_timed_out)
    }

    #[inline(always)]
    fn add_to_profile(&self, mark: Mark, period: Range<Ticks>) -> Option<&'static Row> {
        if self.end == WakerEnd::Drop || self.is_left_by_timeout(mark) {
            // Some futures register a waker and then find that they are ready.
            let current = self.current.filter(|_| period.start < period.end)?;
            // If it is not known which await woke the task, this one stands in: it lost to something.
            let is_unknown = current.woken_by == Site::NONE && current.woken_at != Ticks::ZERO;
            return self.add(
                mark.site,
                WaitEnd::Cancelled,
                if is_unknown { mark.site } else { current.woken_by },
                period,
            );
        }
        let may_be_deadline =
            mark.site.is_deadline() != Some(false) && SETTINGS.is_worth_counting(period.end - period.start);
        let guarded = if may_be_deadline { self.cut_short(mark, period.end) } else { Site::NONE };
        self.add(mark.site, WaitEnd::Woken, guarded, period)
    }

    /// A `timeout` polls its future and then its timer. So the await that its timer cuts short is the one just before.
    #[inline(never)]
    fn cut_short(&self, timer: Mark, now: Ticks) -> Site {
        let is_open = |mark: Mark| mark.state.is_untagged() || (mark.state.is_tagged_wait() && self.is_awaited(mark));
        let before = self
            .record
            .cells()
            .filter(|cell| is_open(cell.get()) && self.record.age(cell.get()) > self.record.age(timer));
        let Some(cell) = before.min_by_key(|cell| self.record.age(cell.get())) else { return Site::NONE };
        // The future may leave its waker behind, and a late wake of that must not count the time again.
        if timer.site.is_deadline() == Some(true) && cell.get().site.is_idle() {
            cell.since.set(now);
        }
        cell.get().site
    }

    #[inline(always)]
    fn add(&self, site: Site, end: WaitEnd, other: Site, period: Range<Ticks>) -> Option<&'static Row> {
        if !SETTINGS.is_watching_awaits() {
            return None;
        }
        let is_repeat = self.end != WakerEnd::Drop
            && (self.record.woken_by.load(Relaxed) == site.0 || self.record.earlier_woken_by.load(Relaxed) == site.0);
        let profile = self.current.map_or_else(slots::own_profile, |current| &current.slot.profile);
        profile.add(Subject::Waits { site, end, other }, period, is_repeat)
    }

    #[inline(always)]
    fn tell_watchdog(&self, site: Site, period: Range<Ticks>, is_certain: bool, row: Option<&Row>) {
        let length = period.end - period.start;
        if !site.is_idle() && SETTINGS.is_worth_counting(length) {
            let wait = self.describe(site, period, is_certain);
            return self.current.map_or(&SHARED_EVENTS, |current| &current.slot.events).push(Event::Wait(wait));
        }
        // Of the idle waits that another task ends, a few show which task that is, and what it was doing.
        let threshold = SETTINGS.threshold.get();
        let gap = if length >= threshold { threshold } else { threshold * SHORT_SAMPLE_THRESHOLDS };
        if let Some((row, waker)) = row.zip(self.current)
            && self.end != WakerEnd::Drop
            && !self.is_own
            && site.is_idle()
            && period.end - row.sampled_at.get() >= gap
        {
            row.sampled_at.set(period.end);
            waker.slot.events.push_if_roomy(Event::Wait(self.describe(site, period, is_certain)));
        }
    }

    #[inline(never)]
    fn describe(&self, site: Site, period: Range<Ticks>, is_certain: bool) -> EndedWait {
        let mut wait = EndedWait { period, site, is_certain, ..EndedWait::default() };
        if self.end == WakerEnd::Drop || !is_certain {
            return wait;
        }
        wait.taker = Some(self.key);
        if let Some(releaser) = self.current {
            let polled_at = releaser.record.polled_at.get();
            wait.releaser = releaser.site(self.origin, 0);
            wait.was_running = wait.period.end - polled_at > polled_at - wait.period.start;
            // If the wait began before this poll, the releaser held on through the await that it has just come from.
            if wait.period.start < polled_at {
                wait.held_over = releaser.woken_by;
            }
        }
        wait
    }
}
