//! What the snapshots of the last minute or two show, for live reports and metrics.

use crate::export::wait_finding::WaitFinding;
use pollcatch_analysis::waits::{SlowestRequest, Trouble, WaitEvidence, Waits};
use pollcatch_format::Snapshot;
use std::time::{Duration, Instant};

/// Each tally is started afresh at twice this age, half way through the other's life.
const WINDOW: Duration = Duration::from_secs(60);
/// A request is far slower than usual if it takes this many times its label's median, and the threshold.
const FAR_SLOWER: u64 = 10;
/// A label has a usual time once it has had this many requests.
const MIN_REQUESTS: u64 = 20;

/// A request that was far slower than its label's usual.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "tracing"), allow(dead_code))]
pub(crate) struct Outlier {
    pub(crate) slowest: SlowestRequest,
    pub(crate) usual_ns: u64,
}

pub(crate) struct LiveWaits {
    /// The older first, each with its start.
    tallies: [(Instant, Waits); 2],
    /// The findings that are alarms now.
    pub(crate) findings: Vec<WaitEvidence>,
    /// What the last snapshot alone shows.
    pub(crate) latest: Waits,
}

impl Default for LiveWaits {
    fn default() -> LiveWaits {
        let tallies = [(); 2].map(|()| (Instant::now(), Waits::default()));
        LiveWaits { tallies, findings: Vec::new(), latest: Waits::default() }
    }
}

impl LiveWaits {
    /// Returns the findings that are new.
    pub(super) fn add(&mut self, snapshot: &Snapshot, threshold: Duration) -> Vec<WaitFinding> {
        if self.tallies[1].0.elapsed() >= WINDOW {
            let fresh = (Instant::now(), self.tallies[1].1.with_history());
            self.tallies[0] = std::mem::replace(&mut self.tallies[1], fresh);
        }
        for (_, waits) in &mut self.tallies {
            waits.add(Snapshot { slowest: Vec::new(), ..snapshot.clone() });
        }
        self.latest = Waits::default();
        self.latest.add(Snapshot { parked: Vec::new(), waited: Vec::new(), ..snapshot.clone() });

        let (start, waits) = &self.tallies[0];
        let mut findings = waits.evidence(threshold.as_nanos() as u64, start.elapsed().as_nanos() as u64);
        findings.retain(|finding| finding.is_alarm);
        let earlier: Vec<String> =
            std::mem::replace(&mut self.findings, findings).iter().map(WaitEvidence::id).collect();
        self.findings.iter().filter(|finding| !earlier.contains(&finding.id())).cloned().map(WaitFinding).collect()
    }

    /// The slowest request of each label in the last snapshot, if it was far slower than usual.
    pub(super) fn outliers(&self, threshold: Duration) -> Vec<Outlier> {
        let (usual, mut outliers) = (self.tallies[0].1.requests(), Vec::new());
        for label in self.latest.requests() {
            let Some(slowest) = label.slowest.into_iter().next() else { continue };
            let known = usual.iter().find(|usual| usual.label == label.label && usual.lengths.count >= MIN_REQUESTS);
            let Some(usual_ns) = known.and_then(|usual| usual.lengths.percentiles()).map(|all| all.p50) else {
                continue;
            };
            if slowest.request.duration_ns() >= usual_ns.saturating_mul(FAR_SLOWER).max(threshold.as_nanos() as u64) {
                outliers.push(Outlier { slowest, usual_ns });
            }
        }
        outliers
    }

    pub(super) fn stuck_tasks(&self) -> u64 {
        self.findings.iter().filter(|finding| finding.trouble == Trouble::Stuck).map(|finding| finding.count).sum()
    }
}
