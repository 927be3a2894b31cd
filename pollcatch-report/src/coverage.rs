//! What a set of recordings can vouch for.

use crate::payload::{CoverageV1, PollCounts};
use crate::text::Nanos;

/// Totals over every chunk read, whatever polls were selected.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// The earliest start and the latest end, in nanoseconds since the epoch.
    pub period: Option<(i64, i64)>,
    /// The time recorded, which leaves out gaps.
    pub recorded_ns: u64,
    /// The part of that without a `Catcher`.
    pub uncaught_ns: u64,
    /// CPU and wall samples.
    pub samples: u64,
    /// Polls recorded because a sample hit them.
    pub sampled_polls: u64,
    /// Sampled polls that could not be timed.
    pub untimed_polls: u64,
    /// Polls from a side file that fall inside the recordings.
    pub side_polls: u64,
    /// The highest threshold of any `Catcher`, or `None` if none ran.
    pub threshold_ns: Option<u64>,
    /// The polls that a `Catcher` saw.
    pub polls_seen: PollCounts,
    /// Whether `instrument` had put hooks on a runtime.
    pub task_hooks: bool,
    /// How many reports of its coverage a `Catcher` made.
    pub reports: u64,
    /// pollcatch's events whose payload is malformed.
    pub malformed: u64,
    /// pollcatch's events of a later version than this one.
    pub newer: u64,
    pub(crate) records_read: u64,
    records_written: u64,
    records_dropped: u64,
}

impl Coverage {
    pub(crate) fn add_threshold(&mut self, threshold_ns: u64) {
        self.threshold_ns = self.threshold_ns.max(Some(threshold_ns));
    }

    pub(crate) fn add_report(&mut self, report: &CoverageV1) {
        self.add_threshold(report.threshold_ns);
        self.reports += 1;
        self.polls_seen = self.polls_seen.zip(report.polls, u64::saturating_add);
        self.task_hooks |= report.task_hooks;
        self.records_written =
            self.records_written.saturating_add(report.next_sequence.saturating_sub(report.first_sequence));
        self.records_dropped = self.records_dropped.saturating_add(report.dropped);
    }

    /// Records of long polls that a `Catcher` made but the files do not hold.
    pub fn lost(&self) -> u64 {
        self.records_written.saturating_sub(self.records_read).saturating_add(self.records_dropped)
    }

    /// Whether a `Catcher` saw any poll.
    pub fn caught_any(&self) -> bool {
        self.polls_seen.total() > 0 || self.records_read > 0
    }

    /// Whether there is any sign of a poll.
    pub fn saw_polls(&self) -> bool {
        self.caught_any() || self.sampled_polls > 0 || self.side_polls > 0
    }

    /// Whether a `Catcher` saw polls, but not those of a runtime's tasks.
    pub fn wrapped_only(&self) -> bool {
        self.caught_any() && !self.task_hooks && self.polls_seen.tasks == 0 && self.polls_seen.hooks == 0
    }

    /// Sentences that say what was seen, and how.
    pub fn summary(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(threshold) = self.threshold_ns.filter(|_| self.caught_any()) {
            let PollCounts { tasks, hooks, wrapped, roots } = self.polls_seen;
            let kinds = [
                (tasks, "of Tokio tasks"),
                (hooks, "through the plain hooks"),
                (wrapped, "of wrapped futures"),
                (roots, "of the root future"),
            ];
            let kinds: Vec<String> =
                kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}")).collect();
            lines.push(format!(
                "{} polls were seen ({}), and those of {} or more were recorded.",
                self.polls_seen.total(),
                kinds.join(", "),
                Nanos(threshold)
            ));
        }
        if self.wrapped_only() {
            lines.push(
                "Only wrapped futures are covered, not tasks from `tokio::spawn`. To cover those, build with \
                 `--cfg tokio_unstable` and use `#[pollcatch::main]` or `pollcatch::instrument`."
                    .into(),
            );
        }
        if self.sampled_polls > 0 {
            let scope = if self.caught_any() { "Some figures" } else { "The figures" };
            lines.push(format!(
                "{scope} come from sampled polls only: the {} polls that a sample happened to hit. A `Catcher` records every long poll.",
                self.sampled_polls
            ));
        }
        if self.side_polls > 0 {
            lines.push(format!("{} polls come from the side file.", self.side_polls));
        }
        if !self.saw_polls() {
            lines.push(match (self.threshold_ns, self.samples) {
                (Some(_), _) => "A Catcher ran, but no polls were seen: the hooks were never installed, or nothing was polled. \
                                 Use `#[pollcatch::main]`, or `pollcatch::instrument` with `--cfg tokio_unstable`, or `catch_polls`."
                    .into(),
                (None, samples) => format!(
                    "The recording has {samples} samples, but no polls were seen: the poll hooks were not installed, or no \
                     sample hit a poll. Use `#[pollcatch::main]`, or `pollcatch::instrument` with a `Catcher`."
                ),
            });
        }
        lines
    }

    /// Sentences about long polls that may be missing.
    pub fn losses(&self) -> Vec<String> {
        let losses = [
            (self.lost(), "records of long polls were lost, to a full queue or a failed write"),
            (self.untimed_polls, "polls were left out: on a monotonic clock, timing them takes two polls or more"),
            (self.malformed, "of pollcatch's events are malformed, and were left out"),
            (self.newer, "events come from a newer pollcatch, and were left out; upgrade this decoder"),
        ];
        losses.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect()
    }
}
