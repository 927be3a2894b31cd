//! The wait findings of the last minute or two, for live reports and metrics.

use crate::export::wait_finding::WaitFinding;
use pollcatch_analysis::waits::{Finding, FindingKind, Waits};
use pollcatch_format::Snapshot;
use std::time::{Duration, Instant};

/// Each tally is started afresh at twice this age, half way through the other's life.
const WINDOW: Duration = Duration::from_secs(60);

pub(crate) struct LiveWaits {
    /// The older first, each with its start.
    tallies: [(Instant, Waits); 2],
    /// The findings that are alarms now.
    pub(crate) findings: Vec<Finding>,
}

impl Default for LiveWaits {
    fn default() -> LiveWaits {
        LiveWaits { tallies: [(); 2].map(|()| (Instant::now(), Waits::default())), findings: Vec::new() }
    }
}

impl LiveWaits {
    /// Returns the findings that are new.
    pub(super) fn add(&mut self, snapshot: &Snapshot, threshold: Duration) -> Vec<WaitFinding> {
        if self.tallies[1].0.elapsed() >= WINDOW {
            self.tallies[0] = std::mem::replace(&mut self.tallies[1], (Instant::now(), Waits::default()));
        }
        self.tallies.iter_mut().for_each(|(_, waits)| waits.add(snapshot.clone()));
        let (start, waits) = &self.tallies[0];
        let mut findings = waits.findings(threshold.as_nanos() as u64, start.elapsed().as_nanos() as u64);
        findings.retain(|finding| finding.is_alarm);
        let earlier: Vec<String> = std::mem::replace(&mut self.findings, findings).iter().map(Finding::id).collect();
        self.findings.iter().filter(|finding| !earlier.contains(&finding.id())).cloned().map(WaitFinding).collect()
    }

    pub(super) fn stuck_tasks(&self) -> u64 {
        self.findings.iter().filter(|finding| finding.finding == FindingKind::Stuck).map(|finding| finding.count).sum()
    }
}
