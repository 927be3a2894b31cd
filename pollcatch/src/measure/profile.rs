//! A future that reports its own measurements.

use super::meter::{Meter, Times};
use super::{Full, Level, Outcome, Probe};
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::awaits::{AwaitTime, Stopwatch};
use crate::hot_path::profile::Subject;
use crate::hot_path::{SETTINGS, slots};
use crate::labels::{self, Label};
use crate::namer::Namer;
use crate::snapshots::named_awaits;
use crate::warn::{shielded, warn_once};
use asprof::{ErrorKind, Event};
use pollcatch_analysis::text::{Nanos, counted, printable};
use pollcatch_analysis::waits::Place;
use pollcatch_format::{FuturePollV1, FutureV1, RequestAwait};
use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

/// How a [profiled](crate::FutureExt::profile) future ended, and where its time went. It displays as one line.
///
/// The times mean what they do in [`Stats`](super::Stats), and are `None` where the level left them out.
#[derive(Clone, Debug)]
pub struct Report<T = ()> {
    label: &'static str,
    outcome: Outcome,
    times: Times,
    cpu_ns: Option<u64>,
    scheduled_ns: Option<u64>,
    probes: T,
    stopwatch: Stopwatch,
}

impl<T> Report<T> {
    /// The future's label.
    pub fn label(&self) -> &'static str {
        self.label
    }

    /// How it ended.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// How often it was polled.
    pub fn polls(&self) -> u64 {
        self.times.polls
    }

    /// The time from its first poll to its end.
    pub fn total(&self) -> Duration {
        self.times.total()
    }

    /// The time inside its polls.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.times.busy)
    }

    /// The time that it waited for a wake.
    pub fn idle(&self) -> Duration {
        Duration::from_nanos(self.times.idle)
    }

    /// Its longest poll.
    pub fn longest_poll(&self) -> Duration {
        Duration::from_nanos(self.times.longest)
    }

    /// The time from its wakes to their polls.
    pub fn scheduled(&self) -> Option<Duration> {
        self.scheduled_ns.map(Duration::from_nanos)
    }

    /// The CPU time of its polls.
    pub fn cpu(&self) -> Option<Duration> {
        self.cpu_ns.map(Duration::from_nanos)
    }

    /// Busy time less CPU time.
    pub fn blocked(&self) -> Option<Duration> {
        self.cpu().map(|cpu| self.busy().saturating_sub(cpu))
    }

    /// The lines that it waited at, the longest first. There are none unless a [`Catcher`](crate::Catcher) runs.
    ///
    /// It blocks while it looks up a line that is new. The `Catcher` looks up each within a second of its first wait.
    pub fn awaits(&self) -> Vec<AwaitSummary> {
        let has_lines = crate::environment::switch("POLLCATCH_LINES", true);
        let is_named = |at: AwaitTime| at.site.stack().is_none_or(|known| known.named.get().is_some());
        let mut namer = if self.stopwatch.awaits().all(is_named) { Namer::default() } else { Namer::new(has_lines) };
        let awaits = named_awaits(&self.stopwatch, &mut namer);
        let summary = |at: &RequestAwait| AwaitSummary {
            place: Place::of(&at.stack, &[]).0,
            count: at.count,
            total_ns: at.total_ns,
        };
        awaits.iter().filter(|at| !at.stack.is_empty()).map(summary).collect()
    }

    /// What its probe gave.
    pub fn probes(&self) -> &T {
        &self.probes
    }

    fn emit(&self, values: Vec<(&'static str, u64)>) {
        static FUTURE: Event = Event::new(FutureV1::NAME);
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        let event = FutureV1 {
            sequence: SEQUENCE.fetch_add(1, Relaxed),
            outcome: self.outcome,
            polls: self.times.polls,
            busy_ns: self.times.busy,
            idle_ns: self.times.idle,
            longest_ns: self.times.longest,
            cpu_ns: self.cpu_ns,
            scheduled_ns: self.scheduled_ns,
            label: self.label,
            values,
        };
        emit(&FUTURE, &event.encode());
    }
}

/// The waits of a profiled future at one line. It displays as one line.
#[derive(Clone, Debug)]
pub struct AwaitSummary {
    place: Place,
    count: u64,
    total_ns: u64,
}

impl AwaitSummary {
    /// The innermost function of the program's own.
    pub fn function(&self) -> &str {
        &self.place.function
    }

    /// The source file of [`function`](Self::function).
    pub fn file(&self) -> Option<&str> {
        self.place.file.as_deref()
    }

    /// The line in [`file`](Self::file).
    pub fn line(&self) -> Option<u32> {
        self.place.line
    }

    /// How many waits there were.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The sum of their lengths.
    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_ns)
    }
}

impl fmt::Display for AwaitSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} in {} at {}",
            Nanos(self.total_ns),
            counted(self.count, "wait"),
            printable(&self.place.to_string())
        )
    }
}

impl<T> fmt::Display for Report<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Times { polls, busy, idle, longest, .. } = self.times;
        write!(f, "{}: {:?} after {polls} polls", printable(self.label), self.outcome)?;
        let times = [
            ("busy", Some(busy)),
            ("CPU", self.cpu_ns),
            ("idle", Some(idle)),
            ("scheduled", self.scheduled_ns),
            ("longest poll", Some(longest)),
        ];
        for (name, nanos) in times {
            if let Some(nanos) = nanos {
                write!(f, ", {name} {}", Nanos(nanos))?;
            }
        }
        // This can run on a worker, so it looks up no line.
        if let Some(longest) = self.stopwatch.awaits().max_by_key(|at| at.time)
            && let Some(stack) = longest.site.stack().and_then(|known| known.named.get())
        {
            let (place, total_ns) = (Place::of(stack, &[]).0, Rate::get().nanos(longest.time));
            write!(f, "; {}", AwaitSummary { place, count: longest.count.into(), total_ns })?;
        }
        Ok(())
    }
}

fn emit(event: &Event, payload: &[u8]) {
    if let Err(error) = event.emit(payload)
        && error.kind() != ErrorKind::Closed
    {
        warn_once!("profiled futures are not being recorded: {error}");
    }
}

/// Any `FnOnce(Report<P::Output>)`.
pub trait OnReport<P: Probe>: FnOnce(Report<P::Output>) {}

impl<P: Probe, C: FnOnce(Report<P::Output>)> OnReport<P> for C {}

/// Everything but the future, so that this can have the destructor.
struct Reporting<L: Level, P: Probe, C: OnReport<P>> {
    label: &'static str,
    meter: Meter<L, P>,
    callback: Option<C>,
    /// If this is still set on drop, a poll panicked.
    polling: bool,
    stopwatch: Stopwatch,
}

impl<L: Level, P: Probe, C: OnReport<P>> Reporting<L, P, C> {
    fn new(label: &'static str, probe: Option<P>, callback: Option<C>) -> Self {
        Reporting { label, meter: Meter::new(probe), callback, polling: false, stopwatch: Stopwatch::default() }
    }

    fn report(&mut self, outcome: Outcome) {
        let Some((times, probes)) = self.meter.finish(outcome) else { return };
        let (cpu_ns, scheduled_ns) = (L::CPU.then_some(times.cpu), L::WAKES.then_some(times.scheduled));
        if outcome == Outcome::Cancelled && self.stopwatch.start != Ticks::ZERO {
            self.stopwatch.resume();
        }
        for at in self.stopwatch.awaits() {
            let subject = Subject::Profiled { site: at.site, label: labels::number(Label::new(self.label).published) };
            slots::own_profile().add(subject, self.stopwatch.counted_to - at.time..self.stopwatch.counted_to, false);
        }
        let report =
            Report { label: self.label, outcome, times, cpu_ns, scheduled_ns, probes, stopwatch: self.stopwatch };
        if asprof::is_loaded() {
            let mut values = Vec::new();
            P::record(&report.probes, &mut |name, value| values.push((name, value)));
            report.emit(values);
        }
        // This may run during unwinding, when a second panic would abort.
        #[cfg(feature = "tracing")]
        shielded(|| {
            tracing::info!(
                target: "pollcatch::future",
                label = report.label,
                outcome = ?outcome,
                polls = times.polls,
                busy_ns = times.busy,
                idle_ns = times.idle,
                longest_poll_ns = times.longest,
                cpu_ns,
                scheduled_ns,
                "{report}"
            );
        });
        if let Some(callback) = self.callback.take() {
            shielded(|| callback(report));
        }
    }
}

impl<L: Level, P: Probe, C: OnReport<P>> Drop for Reporting<L, P, C> {
    fn drop(&mut self) {
        self.report(if self.polling { Outcome::Panicked } else { Outcome::Cancelled });
    }
}

pin_project_lite::pin_project! {
    /// The future of [`profile`](crate::FutureExt::profile). Its methods start the measuring afresh, so call them
    /// before the first poll, and [`on_report`](Self::on_report) last.
    #[must_use = "futures do nothing unless polled"]
    pub struct Profile<F, L: Level = Full, P: Probe = (), C: OnReport<P> = fn(Report<<P as Probe>::Output>)> {
        #[pin]
        future: F,
        reporting: Reporting<L, P, C>,
    }
}

impl<F, L: Level, P: Probe, C: OnReport<P>> fmt::Debug for Profile<F, L, P, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").field("label", &self.reporting.label).finish_non_exhaustive()
    }
}

impl<F> Profile<F> {
    pub(crate) fn new(future: F, label: &'static str) -> Profile<F> {
        Profile { future, reporting: Reporting::new(label, Some(()), None) }
    }
}

impl<F, L: Level> Profile<F, L> {
    /// Adds a measurement of your own. For several, pass a tuple.
    pub fn probe<P: Probe>(mut self, probe: P) -> Profile<F, L, P> {
        self.reporting.meter.take_probe();
        Profile { future: self.future, reporting: Reporting::new(self.reporting.label, Some(probe), None) }
    }
}

impl<F, L: Level, P: Probe> Profile<F, L, P> {
    /// Measures less, for less: `future.profile("label").level(Basic)`.
    pub fn level<M: Level>(mut self, _level: M) -> Profile<F, M, P> {
        let Reporting { label, meter, callback, .. } = &mut self.reporting;
        Profile { future: self.future, reporting: Reporting::new(label, meter.take_probe(), callback.take()) }
    }

    /// Calls back when the future ends, on the thread where it does.
    pub fn on_report<C: FnOnce(Report<P::Output>)>(mut self, callback: C) -> Profile<F, L, P, C> {
        let Reporting { label, meter, .. } = &mut self.reporting;
        Profile { future: self.future, reporting: Reporting::new(label, meter.take_probe(), Some(callback)) }
    }
}

impl<F: Future, L: Level, P: Probe, C: OnReport<P>> Future for Profile<F, L, P, C> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        static SAMPLED_POLL: Event = Event::new(FuturePollV1::NAME);
        let this = self.project();
        let reporting = this.reporting;
        let before = asprof::SampleMark::current();
        reporting.polling = true;
        let is_watched = SETTINGS.is_watching_awaits();
        if is_watched {
            reporting.stopwatch.resume();
        }
        let poll = reporting.meter.poll(this.future, context);
        if is_watched {
            reporting.stopwatch.pause();
        }
        reporting.polling = false;
        let (start, end) = reporting.meter.last_poll;
        // A `Catcher`'s own samples do not move the mark, but it takes them only of polls that are long.
        if before.is_some() && (asprof::SampleMark::current() != before || end - start >= SETTINGS.threshold.get() / 2)
        {
            emit(
                &SAMPLED_POLL,
                &FuturePollV1 { interval: clock::interval(start, end), label: reporting.label }.encode(),
            );
        }
        if poll.is_ready() {
            reporting.report(Outcome::Completed);
        }
        poll
    }
}
