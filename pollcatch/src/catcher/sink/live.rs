//! The sinks that run the user's code: the callback and `tracing`. They get a thread of their own, and a limited rate.

use super::Sink;
use crate::catcher::long_poll::LongPoll;
use crate::catcher::shared::Shared;
use crate::warn::shielded;
use crate::{Error, lock};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Instant;

pub(in crate::catcher) type OnError = Box<dyn FnMut(&Error) + Send>;

/// The sink of `on_long_poll`.
pub(in crate::catcher) struct Callback<F>(pub(in crate::catcher) F);

impl<F: FnMut(&LongPoll) + Send> Sink for Callback<F> {
    fn poll(&mut self, poll: &LongPoll) {
        (self.0)(poll);
    }
}

/// Logs each poll as one line, with its facts as fields.
#[cfg(feature = "tracing")]
pub(in crate::catcher) struct Log;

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
            label = poll.label(),
            spawned_at = poll.spawned_at(),
            task_id = poll.task_id(),
            thread_id = poll.thread_id(),
            "{}",
            poll.headline()
        );
    }
}

pub(in crate::catcher) enum Report {
    Poll(Box<LongPoll>),
    Error(Error),
}

/// Passes polls on to the sinks on the other thread, as far as the limit allows.
pub(in crate::catcher) struct Live {
    shared: Arc<Shared>,
    pub(in crate::catcher) channel: SyncSender<Report>,
    per_second: f64,
    /// How many reports may be sent now: of polls that were stuck, and of the others, so that those crowd out none.
    credit: [f64; 2],
    credited: Instant,
}

impl Live {
    pub(in crate::catcher) fn start(
        shared: &Arc<Shared>,
        mut sinks: Vec<Box<dyn Sink>>,
        mut on_error: Option<OnError>,
        per_second: u32,
    ) -> Result<(Live, JoinHandle<()>), Error> {
        let (channel, reports) = mpsc::sync_channel((per_second as usize).saturating_mul(6).clamp(32, 4096));
        let deliver = move |report: Report| match report {
            Report::Poll(poll) => sinks.iter_mut().for_each(|sink| shielded(|| sink.poll(&poll))),
            Report::Error(error) => on_error.iter_mut().for_each(|callback| shielded(|| callback(&error))),
        };
        let thread = shared.spawn("pollcatch-live", move || reports.into_iter().for_each(deliver))?;
        let (shared, per_second) = (Arc::clone(shared), per_second.into());
        Ok((Live { shared, channel, per_second, credit: [f64::MAX; 2], credited: Instant::now() }, thread))
    }
}

impl Sink for Live {
    fn poll(&mut self, poll: &LongPoll) {
        if !poll.counts() {
            return;
        }
        let earned = std::mem::replace(&mut self.credited, Instant::now()).elapsed().as_secs_f64() * self.per_second;
        self.credit = self.credit.map(|credit| (credit + earned).min(3.0 * self.per_second));
        let credit = &mut self.credit[usize::from(poll.poll.was_stuck)];
        if *credit >= 1.0 && self.channel.try_send(Report::Poll(poll.clone().into())).is_ok() {
            *credit -= 1.0;
        } else {
            lock(&self.shared.counters).reports_skipped += 1;
        }
    }
}
