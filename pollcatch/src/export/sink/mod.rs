//! Where long polls go. Each sink gets every one, on the dispatcher's thread, and must not keep that waiting.

mod counting;
pub(crate) mod files;
mod journal;
mod keys;
pub(crate) mod live;
#[cfg(feature = "metrics")]
mod metrics;
pub(crate) mod recording;
#[cfg(feature = "upload")]
pub(crate) mod upload;

pub(crate) use counting::Counting;
#[cfg(feature = "metrics")]
pub(crate) use metrics::Metrics;

use super::live_waits::{LiveWaits, Outlier};
use super::long_poll::LongPoll;
use crate::clock::Ticks;
use crate::export::wait_finding::WaitFinding;
use crate::snapshots::Urgency;
use crate::state::{Counters, SyncRequest};
use pollcatch_format::{Poll, Snapshot};
use std::ops::Range;

pub(crate) trait Sink: Send {
    /// A poll that has ended or is stuck, excused or not, or a sum of busy stretches.
    fn poll(&mut self, _poll: &LongPoll) {}

    /// A long poll that is still running, as far as it has got.
    fn draft(&mut self, _poll: &Poll, _period: Range<Ticks>) {}

    /// Where the tasks wait, and the findings that there are with it.
    fn snapshot(&mut self, _snapshot: &Snapshot, _urgency: Urgency, _waits: &LiveWaits) {}

    /// What the next snapshot would be now. That snapshot has all that this one has.
    fn snapshot_draft(&mut self, _snapshot: &Snapshot) {}

    /// A wait finding that is new.
    fn wait(&mut self, _finding: &WaitFinding) {}

    /// A request that was far slower than usual. A label has at most one in each snapshot.
    fn slow_request(&mut self, _outlier: &Outlier) {}

    /// Called every few seconds, with the copies of Tokio that were not reached.
    fn status(&mut self, _counters: &Counters, _unreached: &[String]) {}

    /// A sink that finishes its work later answers this once it has.
    fn sync(&mut self, _done: &SyncRequest) {}
}
