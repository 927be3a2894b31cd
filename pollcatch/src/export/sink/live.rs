//! The sinks that run the user's code: the callback and `tracing`. They get a thread of their own, and a limited rate.

use super::Sink;
use crate::bucket::Bucket;
use crate::clock::{self, Rate};
use crate::export::live_waits::Outlier;
use crate::export::long_poll::LongPoll;
use crate::export::wait_finding::WaitFinding;
use crate::state::SharedCounters;
use crate::state::threads;
use crate::warn::shielded;
use asprof::Error;
#[cfg(feature = "tracing")]
use pollcatch_analysis::{findings::words, text::printable};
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
            printable(&words::of_waits(&wait.0).headline)
        );
    }

    fn slow_request(&mut self, Outlier { slowest, usual_ns }: &Outlier) {
        let (request, place) = (&slowest.request, slowest.parts.first().map(|part| &part.at.place));
        let wording = words::of_slowest(slowest, &format!("slow request {}", request.label));
        let text: Vec<&str> =
            [&wording.headline].into_iter().chain(wording.details.first()).map(String::as_str).collect();
        tracing::warn!(
            target: "pollcatch",
            label = &*request.label,
            duration_us = request.duration_ns() / 1000,
            usual_us = usual_ns / 1000,
            function = place.map(|place| place.function.as_str()),
            file = place.and_then(|place| place.file.as_deref()),
            line = place.and_then(|place| place.line),
            "{}",
            printable(&text.join("; "))
        );
    }
}

pub(crate) enum Delivery {
    Poll(Box<LongPoll>),
    Wait(Box<WaitFinding>),
    SlowRequest(Box<Outlier>),
    Error(Error),
}

/// Passes polls on to the sinks on the other thread, as far as the limit allows.
pub(crate) struct Live {
    counters: SharedCounters,
    pub(crate) channel: SyncSender<Delivery>,
    per_second: u64,
    /// Each kind of report has a limit of its own, so that none crowds out another.
    ordinary_polls: Bucket,
    stuck_polls: Bucket,
    slow_requests: Bucket,
}

impl Live {
    pub(crate) fn start(
        counters: &SharedCounters,
        mut sinks: Vec<Box<dyn Sink>>,
        mut on_error: Option<OnError>,
        per_second: u32,
    ) -> Result<(Live, JoinHandle<()>), Error> {
        let (channel, reports) = mpsc::sync_channel((per_second as usize).saturating_mul(6).clamp(32, 4096));
        let deliver = move || {
            for report in reports {
                if let (Delivery::Error(error), Some(callback)) = (&report, &mut on_error) {
                    shielded(|| callback(error));
                }
                for sink in &mut sinks {
                    shielded(|| match &report {
                        Delivery::Poll(poll) => sink.poll(poll),
                        Delivery::Wait(finding) => sink.wait(finding),
                        Delivery::SlowRequest(outlier) => sink.slow_request(outlier),
                        Delivery::Error(_) => {}
                    });
                }
            }
        };
        let thread = threads::spawn("pollcatch-live", deliver)?;
        let (counters, per_second) = (counters.clone(), per_second.into());
        Ok((
            Live {
                counters,
                channel,
                per_second,
                ordinary_polls: Bucket::default(),
                stuck_polls: Bucket::default(),
                slow_requests: Bucket::default(),
            },
            thread,
        ))
    }
}

fn take(bucket: &mut Bucket, per_second: u64) -> bool {
    bucket.take(clock::now(), Rate::get().ticks(Duration::from_secs(1)) / per_second, BURST_SECONDS * per_second)
}

impl Sink for Live {
    fn slow_request(&mut self, outlier: &Outlier) {
        if take(&mut self.slow_requests, self.per_second) {
            let _ = self.channel.try_send(Delivery::SlowRequest(outlier.clone().into()));
        }
    }

    fn wait(&mut self, finding: &WaitFinding) {
        let is_skipped = self.channel.try_send(Delivery::Wait(finding.clone().into())).is_err();
        self.counters.lock().reports_skipped += u64::from(is_skipped);
    }

    fn poll(&mut self, poll: &LongPoll) {
        if !poll.counts() {
            return;
        }
        let bucket = if poll.poll.was_stuck { &mut self.stuck_polls } else { &mut self.ordinary_polls };
        let is_allowed = take(bucket, self.per_second);
        if !is_allowed || self.channel.try_send(Delivery::Poll(poll.clone().into())).is_err() {
            self.counters.lock().reports_skipped += 1;
        }
    }
}
