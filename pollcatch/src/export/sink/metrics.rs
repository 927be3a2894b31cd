//! The sink that feeds the `metrics` facade. It counts every poll, however live reports are limited.

use super::Sink;
use crate::export::live_waits::LiveWaits;
use crate::export::long_poll::LongPoll;
use crate::snapshots::Urgency;
use crate::state::Counters;
use crate::warn::shielded;
use pollcatch_analysis::Verdict;
use pollcatch_analysis::waits::WaitEvidence;
use pollcatch_format::{RequestState, Snapshot};
use std::collections::{HashMap, HashSet};

/// Past this many pairs of label and cause, new causes count as `(other)`. Past twice as many, so do new labels.
const MAX_SERIES: usize = 200;
const OTHER: &str = "(other)";

/// Runs the block on each version of the facade. The one that has no recorder does nothing.
macro_rules! publish {
    ($block:block) => {
        shielded(|| {
            #[allow(unused_imports)]
            use metrics::{counter, gauge, histogram};
            $block
        });
        shielded(|| {
            #[allow(unused_imports)]
            use metrics_24::{counter, gauge, histogram};
            $block
        });
    };
}

#[derive(Default)]
pub(crate) struct Metrics {
    series: HashSet<[String; 2]>,
    /// The series of awaits and of requests that there have been.
    awaits: HashSet<(String, &'static str, bool)>,
    requests: HashSet<String>,
    findings: HashMap<[(&'static str, String); 3], u64>,
    /// What the counters of losses were when they were last published.
    published: [u64; 3],
}

impl Metrics {
    fn publish_profile(&mut self, snapshot: &Snapshot, waits: &LiveWaits) {
        for total in waits.latest.awaits().iter().filter(|total| total.at.place.is_own) {
            let mut series = (total.at.place.function.clone(), total.at.kind.key(), total.is_in_request);
            if self.awaits.len() >= MAX_SERIES && !self.awaits.contains(&series) {
                series.0 = OTHER.into();
            }
            self.awaits.insert(series.clone());
            let labels = [("function", series.0), ("kind", series.1.into()), ("in_request", series.2.to_string())];
            publish!({
                counter!("pollcatch_awaits_total", &labels).increment(total.count());
                counter!("pollcatch_await_microseconds_total", &labels).increment(total.lengths.total / 1000);
            });
        }
        for requests in snapshot.requests.iter().filter(|requests| requests.state == RequestState::Ended) {
            let is_known = self.requests.len() < MAX_SERIES || self.requests.contains(&*requests.label);
            let label = if is_known { requests.label.to_string() } else { OTHER.into() };
            self.requests.insert(label.clone());
            let (labels, count) = ([("label", label)], requests.lengths.buckets.iter().map(|(_, count)| count).sum());
            publish!({
                counter!("pollcatch_requests_total", &labels).increment(count);
                counter!("pollcatch_request_microseconds_total", &labels).increment(requests.lengths.total_ns / 1000);
            });
        }
    }

    fn labels(&mut self, poll: &LongPoll) -> Vec<(&'static str, String)> {
        let cause = match poll.function() {
            _ if poll.verdict == Verdict::Starved => "(lack of CPU)".into(),
            function => function.unwrap_or("(no stack)".into()),
        };
        let label = poll.label().unwrap_or_default();
        let choices = [([label.into(), cause], MAX_SERIES), ([label.into(), OTHER.into()], 2 * MAX_SERIES)];
        let fits = |(names, most): &([String; 2], usize)| self.series.contains(names) || self.series.len() < *most;
        let names = choices.into_iter().find(fits).map_or([OTHER; 2].map(String::from), |(names, _)| names);
        self.series.insert(names.clone());
        ["label", "cause"].into_iter().zip(names).collect()
    }
}

impl Sink for Metrics {
    fn poll(&mut self, poll: &LongPoll) {
        if poll.is_finished() && poll.counts() {
            let labels = self.labels(poll);
            publish!({
                counter!("pollcatch_long_polls_total", &labels).increment(1);
                counter!("pollcatch_delayed_tasks_total", &labels).increment(poll.delayed_tasks());
                histogram!("pollcatch_long_poll_seconds", &labels).record(poll.duration());
            });
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot, _: Urgency, waits: &LiveWaits) {
        let labels = |found: &WaitEvidence| {
            [
                ("finding", found.trouble.key().into()),
                ("kind", found.at.kind.key().into()),
                ("cause", found.at.place.function.clone()),
            ]
        };
        // A finding that has gone reads 0.
        for count in self.findings.values_mut() {
            *count = 0;
        }
        for finding in &waits.findings {
            if self.findings.len() < MAX_SERIES || self.findings.contains_key(&labels(finding)) {
                *self.findings.entry(labels(finding)).or_default() += finding.count;
            }
        }
        publish!({
            gauge!("pollcatch_parked_tasks").set(snapshot.parked.iter().map(|parked| parked.count).sum::<u64>() as f64);
            for (labels, &count) in &self.findings {
                gauge!("pollcatch_wait_findings", labels).set(count as f64);
            }
        });
        self.publish_profile(snapshot, waits);
    }

    fn status(&mut self, counters: &Counters, _: &[String]) {
        let losses = [counters.lost, counters.write_errors, counters.files_dropped];
        let names = ["pollcatch_lost_polls_total", "pollcatch_write_errors_total", "pollcatch_dropped_files_total"];
        let published = std::mem::replace(&mut self.published, losses);
        publish!({
            gauge!("pollcatch_stuck_polls").set(counters.stuck as f64);
            gauge!("pollcatch_stuck_tasks").set(counters.stuck_tasks as f64);
            gauge!("pollcatch_waiting_files").set(counters.files_waiting as f64);
            gauge!("pollcatch_watched_workers").set(counters.workers_watched as f64);
            gauge!("pollcatch_uncovered_threads").set(counters.uncovered.len() as f64);
            for ((name, now), before) in names.into_iter().zip(losses).zip(published) {
                counter!(name).increment(now.saturating_sub(before));
            }
        });
    }
}
