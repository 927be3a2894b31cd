//! Where long polls go. Each sink gets every one, on the dispatcher's thread, and must not keep that waiting.

mod counting;
pub(super) mod files;
mod journal;
pub(super) mod live;
#[cfg(feature = "metrics")]
mod metrics;
pub(super) mod recording;
#[cfg(feature = "upload")]
pub(super) mod upload;

pub(super) use counting::Counting;
#[cfg(feature = "metrics")]
pub(super) use metrics::Metrics;

use super::census::Urgency;
use super::live_waits::LiveWaits;
use super::long_poll::LongPoll;
use super::parked::WaitFinding;
use super::shared::{Counters, SyncRequest};
use crate::clock::Ticks;
use pollcatch_report::Poll;
use pollcatch_report::waits::Snapshot;
use std::ops::Range;

pub(crate) trait Sink: Send {
    /// A poll that has ended or is stuck, excused or not, or a sum of busy stretches.
    fn poll(&mut self, _poll: &LongPoll) {}

    /// A long poll that is still running, as far as it has got.
    fn draft(&mut self, _poll: &Poll, _period: Range<Ticks>) {}

    /// Where the tasks wait, and the findings that there are with it.
    fn snapshot(&mut self, _snapshot: &Snapshot, _urgency: Urgency, _waits: &LiveWaits) {}

    /// A wait finding that is new.
    fn wait(&mut self, _finding: &WaitFinding) {}

    /// Called every few seconds.
    fn status(&mut self, _counters: &Counters) {}

    /// A sink that finishes its work later answers this once it has.
    fn sync(&mut self, _done: &SyncRequest) {}
}
