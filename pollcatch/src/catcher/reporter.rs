//! Runs the user's callbacks and `tracing`'s subscribers on a thread of their own, at a limited rate.

use super::{LongPoll, Tap};
use crate::Error;
use crate::warn::{warn, warn_once};
use std::cmp::Reverse;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Instant;

type Callback<T> = Option<Box<dyn FnMut(&T) + Send>>;

#[derive(Default)]
pub(super) struct Callbacks {
    pub(super) on_long_poll: Callback<LongPoll>,
    pub(super) on_error: Callback<Error>,
}

enum Report {
    Poll(Box<LongPoll>),
    Error(Error),
}

/// The writer's end.
pub(super) struct Reporter {
    /// `None` if nothing listens.
    channel: Option<SyncSender<Report>>,
    tap: Option<Tap>,
    per_second: f64,
    /// How many reports may be sent now.
    credit: f64,
    credited: Instant,
}

impl Reporter {
    pub(super) fn start(
        mut callbacks: Callbacks,
        per_second: u32,
        tap: Option<Tap>,
    ) -> Result<(Reporter, Option<JoinHandle<()>>), Error> {
        let mut reporter =
            Reporter { channel: None, tap, per_second: per_second.into(), credit: f64::MAX, credited: Instant::now() };
        if callbacks.on_long_poll.is_none() && callbacks.on_error.is_none() && !cfg!(feature = "tracing") {
            return Ok((reporter, None));
        }
        let (channel, reports) = mpsc::sync_channel((per_second as usize).saturating_mul(3).clamp(32, 4096));
        reporter.channel = Some(channel);
        let thread =
            super::spawn("pollcatch-live", move || reports.iter().for_each(|report| callbacks.deliver(&report)))?;
        Ok((reporter, Some(thread)))
    }

    /// Passes on as many as the limit allows, in order of start, and returns how many it skipped.
    pub(super) fn report(&mut self, mut polls: Vec<(u64, LongPoll)>) -> u64 {
        if let Some(tap) = self.tap {
            polls.iter().for_each(|(scope, poll)| tap(*scope, poll));
        }
        let Some(channel) = &self.channel else { return 0 };
        let elapsed = std::mem::replace(&mut self.credited, Instant::now()).elapsed();
        self.credit = (self.credit + elapsed.as_secs_f64() * self.per_second).min(3.0 * self.per_second);
        let offered = polls.len();
        polls.sort_by_key(|(_, poll)| (poll.is_finished(), Reverse(poll.duration())));
        polls.truncate(self.credit as usize);
        polls.sort_by_key(|(_, poll)| (poll.started_at(), poll.duration()));
        self.credit -= polls.len() as f64;
        let sent = polls.into_iter().map(|(_, poll)| channel.try_send(Report::Poll(poll.into()))).filter(Result::is_ok);
        (offered - sent.count()) as u64
    }

    pub(super) fn report_error(&self, error: &Error) {
        warn(format_args!("long polls are not reaching the file: {error}"));
        self.channel.as_ref().inspect(|channel| _ = channel.try_send(Report::Error(error.clone())));
    }
}

impl Callbacks {
    fn deliver(&mut self, report: &Report) {
        match report {
            Report::Poll(poll) => {
                #[cfg(feature = "tracing")]
                shielded(|| poll.log());
                self.on_long_poll.iter_mut().for_each(|callback| shielded(|| callback(poll)));
            }
            Report::Error(error) => self.on_error.iter_mut().for_each(|callback| shielded(|| callback(error))),
        }
    }
}

/// Runs the user's code, which must not take ours down with it.
pub(crate) fn shielded(call: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
        warn_once!("a callback panicked; it will be called again");
        // Dropping the payload can panic as well.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
