//! Holds each long poll for a moment after its end, until the tasks that it delayed have run and can be counted.

use super::tracker::{Caught, View};
use super::victims::{self, Charges, SuspectedPoll};
use crate::bucket::Bucket;
use crate::clock::{Rate, Ticks};
use crate::hot_path::Delay;
use crate::hot_path::{SETTINGS, reached};
use crate::snapshots;
use pollcatch_format::{Limit, Source};
use std::collections::HashMap;
use std::time::Duration;

/// Thousands of short polls fit in this time.
const HOLD: Duration = Duration::from_millis(15);
/// Tasks that still wait after that are found by reading every record, if there are no more than this, at this rate.
const MAX_RECORDS: u32 = 250_000;
const BETWEEN_READS: Duration = Duration::from_millis(50);
const READS_AT_ONCE: u64 = 4;

#[derive(Default)]
pub(super) struct Outbox {
    held: Vec<Caught>,
    /// The polls that are held, and those that were open at the last round and not too young to matter.
    suspects: Vec<SuspectedPoll>,
    charges: HashMap<(u32, Ticks), Charges>,
    reads: Bucket,
}

fn suspect(caught: &Caught) -> SuspectedPoll {
    SuspectedPoll {
        thread: caught.thread.id,
        runtime: caught.facts.runtime.number as u32,
        period: caught.start..caught.end,
    }
}

impl Outbox {
    /// Takes in a round's polls, before its delays.
    pub(super) fn update(&mut self, caught: Vec<Caught>, views: &[View], shortest: Ticks) {
        self.held.extend(caught);
        let ended = self.held.iter().filter(|caught| caught.finished && caught.source != Source::Busy);
        self.suspects.clear();
        self.suspects.extend(ended.map(suspect));
        for view in views {
            let open = view.poll.filter(|start| view.at - start.at >= shortest);
            let open = open.map(|start| SuspectedPoll {
                thread: view.thread.id,
                runtime: view.runtime.number as u32,
                period: start.at..Ticks::NEVER,
            });
            let is_new = |open: &SuspectedPoll| {
                self.suspects.iter().rev().take(views.len()).all(|known| known.key() != open.key())
            };
            self.suspects.extend(open.filter(is_new));
        }
        self.charges.retain(|key, _| self.suspects.iter().any(|suspect| suspect.key() == *key));
    }

    pub(super) fn charge(&mut self, delay: &Delay, thread: u32, shortest: Ticks) {
        victims::share(delay, thread, &self.suspects, |suspect, share, overlap| {
            if overlap >= shortest {
                victims::add(self.charges.entry(suspect.key()).or_default(), delay, share, overlap);
            }
        });
    }

    /// When the next poll is due to leave.
    pub(super) fn due(&self, rate: Rate) -> Option<Ticks> {
        self.held.iter().map(|caught| caught.end + rate.ticks(HOLD)).min()
    }

    /// Gives up the polls that have been held for long enough, and that `may_leave`. With `is_settling`, all.
    pub(super) fn release(
        &mut self,
        (now, rate, shortest): (Ticks, Rate, Ticks),
        is_settling: bool,
        may_leave: impl Fn(&Caught) -> bool,
    ) -> Vec<(Caught, Charges)> {
        let is_due = |caught: &Caught| {
            !SETTINGS.is_watching_awaits() || !caught.finished || now - caught.end >= rate.ticks(HOLD)
        };
        let leaving: Vec<Caught> =
            self.held.extract_if(.., |caught| is_settling || is_due(caught) && may_leave(caught)).collect();
        let Some(last_end) = leaving.iter().map(|caught| caught.end).max() else { return Vec::new() };
        // While some poll still has a worker, or has only just let go of it, the victims may not have run yet.
        let is_unsettled = is_settling || self.suspects.iter().any(|suspect| suspect.period.end > last_end);
        let mut waiting = Vec::new();
        if is_unsettled
            && SETTINGS.is_watching_awaits()
            && self.reads.take(now, rate.ticks(BETWEEN_READS), READS_AT_ONCE)
        {
            match snapshots::woken(last_end, MAX_RECORDS) {
                Some(woken) => waiting = woken,
                None => reached(Limit::Events),
            }
        }
        let with_charges = |caught: Caught| {
            let key = suspect(&caught).key();
            let mut charges = if caught.finished { self.charges.remove(&key) } else { self.charges.get(&key).cloned() }
                .unwrap_or_default();
            for delay in &waiting {
                victims::share(delay, 0, &self.suspects, |suspect, share, overlap| {
                    if suspect.key() == key && overlap >= shortest {
                        victims::add(&mut charges, delay, share, overlap);
                    }
                });
            }
            (caught, charges)
        };
        leaving.into_iter().map(with_charges).collect()
    }
}
