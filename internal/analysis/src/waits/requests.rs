//! The totals and the slowest requests of each label.

use super::listing::{Describer, ParkedAt};
use crate::tally::{Lengths, sum};
use pollcatch_format::{RequestState, SlowRequest, Snapshot};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The most labels that are summed, and the most requests that are kept for each.
const MAX_LABELS: usize = 8192;
const MAX_SLOWEST: usize = 10;

/// The time that one request spent at one line.
#[derive(Clone, Debug)]
pub struct RequestPart {
    pub at: ParkedAt,
    pub count: u64,
    pub total_ns: u64,
}

#[derive(Clone, Debug)]
pub struct SlowestRequest {
    pub request: SlowRequest,
    /// The longest first.
    pub parts: Vec<RequestPart>,
}

#[derive(Clone, Debug, Default)]
pub struct LabelTotal {
    pub label: Arc<str>,
    /// Of all its requests. One that is unfinished counts with the time that it had taken.
    pub lengths: Lengths,
    pub unfinished: u64,
    /// The slowest first.
    pub slowest: Vec<SlowestRequest>,
}

#[derive(Debug, Default)]
pub struct Requests(BTreeMap<Arc<str>, LabelTotal>);

fn with_parts(request: &SlowRequest, describer: &mut Describer) -> SlowestRequest {
    let mut parts: Vec<RequestPart> = Vec::new();
    for waits in &request.awaits {
        let at = describer.describe(&waits.stack, waits.joins);
        match parts.iter_mut().find(|part| (&part.at.place, &part.at.callers) == (&at.place, &at.callers)) {
            Some(part) => {
                (part.count, part.total_ns) = (sum([part.count, waits.count]), sum([part.total_ns, waits.total_ns]))
            }
            None => parts.push(RequestPart { at: at.clone(), count: waits.count, total_ns: waits.total_ns }),
        }
    }
    parts.sort_by_key(|part| Reverse(part.total_ns));
    SlowestRequest { request: request.clone(), parts }
}

impl Requests {
    fn total(&mut self, label: &Arc<str>) -> Option<&mut LabelTotal> {
        if self.0.len() >= MAX_LABELS && !self.0.contains_key(label) {
            return None;
        }
        Some(
            self.0
                .entry(Arc::clone(label))
                .or_insert_with(|| LabelTotal { label: Arc::clone(label), ..LabelTotal::default() }),
        )
    }

    fn add_counts(&mut self, snapshot: &Snapshot, is_wanted: impl Fn(RequestState) -> bool) {
        for requests in snapshot.requests.iter().filter(|requests| is_wanted(requests.state)) {
            let Some(total) = self.total(&requests.label) else { continue };
            let before = total.lengths.count;
            total.lengths.add_histogram(&requests.lengths);
            if requests.state != RequestState::Ended {
                total.unfinished += total.lengths.count - before;
            }
        }
    }

    pub(super) fn add(&mut self, snapshot: &Snapshot, describer: &mut Describer) {
        self.add_counts(snapshot, |state| state != RequestState::Open);
        for request in &snapshot.slowest {
            let Some(LabelTotal { slowest, .. }) = self.total(&request.label) else { continue };
            let rank = slowest.partition_point(|known| known.request.duration_ns() >= request.duration_ns());
            if rank < MAX_SLOWEST {
                slowest.insert(rank, with_parts(request, describer));
                slowest.truncate(MAX_SLOWEST);
            }
        }
    }

    /// Each label with the requests that were open in these last snapshots. The one that took the most time is first.
    pub(super) fn totals<'a>(&self, latest: impl Iterator<Item = &'a Snapshot>) -> Vec<LabelTotal> {
        let mut all = Requests(self.0.clone());
        for snapshot in latest {
            all.add_counts(snapshot, |state| state == RequestState::Open);
        }
        let mut totals: Vec<LabelTotal> = all.0.into_values().collect();
        totals.sort_by_key(|total| Reverse(total.lengths.total));
        totals
    }
}
