//! The sinks that run the user's code: the callback and `tracing`. They get a thread of their own, and a limited rate.

use super::Sink;
use crate::bucket::Bucket;
use crate::clock::{self, Rate};
use crate::export::long_poll::LongPoll;
use crate::export::wait_finding::WaitFinding;
use crate::state::SharedCounters;
use crate::state::threads;
use crate::warn::shielded;
use asprof::Error;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

/// Reports may come this many seconds' worth at once.
const BURST_SECONDS: u64 = 3;

pub(crate) type OnError = Box<dyn FnMut(&Error) + Send>;

/// The sink of `on_long_poll`.
pub(crate) struct Callback<F>(pub(crate) F);

impl<F: FnMut(&LongPoll) + Send> Sink for Callback<F> {
    fn poll(&mut self, poll: &LongPoll) {
        (self.0)(poll);
    }
}

/// The sink of `on_wait`.
pub(crate) struct WaitCallback<F>(pub(crate) F);

impl<F: FnMut(&WaitFinding) + Send> Sink for WaitCallback<F> {
    fn wait(&mut self, finding: &WaitFinding) {
        (self.0)(finding);
    }
}

/// Logs each poll as one line, with its facts as fields.
#[cfg(feature = "tracing")]
pub(crate) struct Log;

#[cfg(feature = "tracing")]
impl Sink for Log {
    fn poll(&mut self, poll: &LongPoll) {
        let (kind, target) = poll.waited_on().unzip();
        tracing::warn!(
            target: "pollcatch",
            duration_us = poll.duration().as_micros() as u64,
            finished = poll.is_finished(),
            activity = poll.activity().key(),
            function = poll.function(),
            file = poll.file(),
            line = poll.line(),
            cause = poll.cause_id(),
            waited_on = kind,
            waited_target = target.flatten(),
            holder = poll.holders().first(),
            spans = Some(poll.spans().join(", in ")).filter(|spans| !spans.is_empty()),
            delayed_tasks = poll.delayed_tasks(),
            driver_unpolled_us = poll.driver_unpolled().as_micros() as u64,
            label = poll.label(),
            spawned_at = poll.spawned_at(),
            task_id = poll.task_id(),
            thread_id = poll.thread_id(),
            "{}",
            poll.headline()
        );
    }

    fn wait(&mut self, wait: &WaitFinding) {
        tracing::warn!(
            target: "pollcatch",
            finding = wait.finding(),
            kind = wait.kind(),
            function = wait.function(),
            file = wait.file(),
            line = wait.line(),
            cause = wait.id(),
            count = wait.count(),
            longest_us = wait.longest().as_micros() as u64,
            "{}",
            pollcatch_analysis::text::printable(&wait.0.headline)
        );
    }
}

pub(crate) enum Report {
    Poll(Box<LongPoll>),
    Wait(Box<WaitFinding>),
    Error(Error),
}

/// Passes polls on to the sinks on the other thread, as far as the limit allows.
pub(crate) struct Live {
    counters: SharedCounters,
    pub(crate) channel: SyncSender<Report>,
    per_second: u64,
    /// For ordinary polls, and for those that were stuck, so that the first crowd out none of the second.
    buckets: [Bucket; 2],
}

impl Live {
    pub(crate) fn start(
        counters: &SharedCounters,
        mut sinks: Vec<Box<dyn Sink>>,
        mut on_error: Option<OnError>,
        per_second: u32,
    ) -> Result<(Live, JoinHandle<()>), Error> {
        let (channel, reports) = mpsc::sync_channel((per_second as usize).saturating_mul(6).clamp(32, 4096));
        let deliver = move |report: Report| match report {
            Report::Poll(poll) => sinks.iter_mut().for_each(|sink| shielded(|| sink.poll(&poll))),
            Report::Wait(finding) => sinks.iter_mut().for_each(|sink| shielded(|| sink.wait(&finding))),
            Report::Error(error) => on_error.iter_mut().for_each(|callback| shielded(|| callback(&error))),
        };
        let thread = threads::spawn("pollcatch-live", move || reports.into_iter().for_each(deliver))?;
        let (counters, per_second) = (counters.clone(), per_second.into());
        Ok((Live { counters, channel, per_second, buckets: Default::default() }, thread))
    }
}

impl Sink for Live {
    fn wait(&mut self, finding: &WaitFinding) {
        let is_skipped = self.channel.try_send(Report::Wait(finding.clone().into())).is_err();
        self.counters.lock().reports_skipped += u64::from(is_skipped);
    }

    fn poll(&mut self, poll: &LongPoll) {
        if !poll.counts() {
            return;
        }
        let (bucket, burst) = (&mut self.buckets[usize::from(poll.poll.was_stuck)], BURST_SECONDS * self.per_second);
        let is_allowed = bucket.take(clock::now(), Rate::get().ticks(Duration::from_secs(1)) / self.per_second, burst);
        if !is_allowed || self.channel.try_send(Report::Poll(poll.clone().into())).is_err() {
            self.counters.lock().reports_skipped += 1;
        }
    }
}
