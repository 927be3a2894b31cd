//! What a set of recordings can vouch for.

use crate::format::{CoverageV2, Gap, PollCounts, ProcessV1, Seen};
use crate::poll::Poll;
use crate::text::{Nanos, counted};
use std::collections::{BTreeMap, BTreeSet};

const MAX_NAMES: usize = 1 << 16;

/// What to add for threads that run tasks unwatched.
const WATCH_ADVICE: &str = "call `pollcatch::watch(&tokio::runtime::Handle::current())` on each runtime";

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
    /// The most workers whose progress one `Catcher` watched at once.
    pub workers_watched: u64,
    /// Why polls may lack stacks.
    pub gaps: BTreeSet<Gap>,
    /// The names of threads that ran tasks unwatched.
    pub uncovered: BTreeSet<String>,
    /// The labels and threads that were seen. Recordings without it do not say.
    pub seen: BTreeSet<Seen>,
    /// By run.
    pub processes: BTreeMap<u64, ProcessV1>,
    /// The time in long polls that found a queue full.
    pub dropped_ns: u64,
    /// By run, whether it saw polls, and whether it covered a runtime's tasks.
    runs: BTreeMap<u64, (bool, bool)>,
    pub(crate) names_missing: u64,
    /// pollcatch's events whose payload is malformed.
    pub malformed: u64,
    /// pollcatch's events of a later version than this one.
    pub newer: u64,
    records_read: u64,
    records_written: u64,
    records_dropped: u64,
}

impl Coverage {
    pub(crate) fn extend_period(&mut self, start: i64, end: i64) {
        self.period = Some(self.period.map_or((start, end), |(first, last)| (first.min(start), last.max(end))));
    }

    pub(crate) fn add_record(&mut self, poll: &Poll) {
        self.records_read += 1;
        self.threshold_ns = self.threshold_ns.max(Some(poll.threshold_ns));
        // A poll that is stuck can begin before its file does.
        self.extend_period(poll.start_unix_ns, poll.end_unix_ns());
    }

    pub(crate) fn add_seen(&mut self, seen: Vec<Seen>) {
        self.seen.extend(if self.seen.len() < MAX_NAMES { seen } else { vec![Seen::More] });
    }

    pub(crate) fn add_report(&mut self, report: CoverageV2) {
        self.threshold_ns = self.threshold_ns.max(Some(report.threshold_ns));
        let (saw_polls, saw_tasks) = self.runs.entry(report.run).or_default();
        *saw_polls |= report.polls.total() > 0;
        *saw_tasks |=
            report.task_hooks || report.workers_watched > 0 || report.polls.tasks > 0 || report.polls.hooks > 0;
        self.workers_watched = self.workers_watched.max(report.workers_watched);
        self.dropped_ns = self.dropped_ns.saturating_add(report.dropped_ns);
        self.gaps.extend(report.gaps);
        self.uncovered.extend(report.uncovered.into_iter().take(MAX_NAMES.saturating_sub(self.uncovered.len())));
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
        self.polls_seen.total() > 0 || self.records_read > 0 || self.workers_watched > 0
    }

    /// Whether there is any sign of a poll.
    pub fn saw_polls(&self) -> bool {
        self.caught_any() || self.sampled_polls > 0 || self.side_polls > 0
    }

    /// Whether a `Catcher` saw polls, but not those of a runtime's tasks.
    pub fn wrapped_only(&self) -> bool {
        self.runs.values().any(|&(saw_polls, saw_tasks)| saw_polls && !saw_tasks)
    }

    /// Sentences about the parts of the program that were not watched.
    pub fn blind_spots(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if !self.uncovered.is_empty() {
            let names: Vec<&str> = self.uncovered.iter().map(String::as_str).collect();
            lines.push(Coverage::explain_uncovered(&names));
        }
        if self.wrapped_only() {
            lines.push(format!(
                "Only wrapped futures are covered, not tasks from `tokio::spawn`. To cover those, use \
                 `#[pollcatch::main]`, or {WATCH_ADVICE}."
            ));
        }
        lines
    }

    /// What to say of threads with these names that run tasks unwatched.
    pub fn explain_uncovered(names: &[&str]) -> String {
        let more = if names.len() > 8 { format!(" and {} more", names.len() - 8) } else { String::new() };
        let names = names[..names.len().min(8)].join(", ");
        format!("These threads run tasks that are not watched: {names}{more}. To cover them, {WATCH_ADVICE}.")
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
            let seen = format!("{} polls were seen ({})", self.polls_seen.total(), kinds.join(", "));
            let (workers, threshold) = (counted(self.workers_watched, "worker"), Nanos(threshold));
            lines.push(match (self.workers_watched, tasks) {
                (0, _) | (_, 1..) => format!("{seen}, and those of {threshold} or more were recorded."),
                _ => format!("The tasks of {workers} were watched, and polls of {threshold} or more were recorded."),
            });
        }
        lines.extend(self.blind_spots());
        lines.extend(self.gaps.iter().map(|gap| gap.explain()));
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
                (Some(_), _) => "A Catcher ran, but no polls were seen: no runtime was watched, or nothing was polled. \
                                 Use `#[pollcatch::main]`, `pollcatch::instrument` or `pollcatch::watch`."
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
            (self.names_missing, "names or stacks were lost, because async-profiler dropped their events"),
            (self.untimed_polls, "polls were left out: on a monotonic clock, timing them takes two polls or more"),
            (self.malformed, "of pollcatch's events are malformed, and were left out"),
            (self.newer, "events come from a newer pollcatch, and were left out; upgrade this decoder"),
        ];
        let lines = losses.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        let dropped = || {
            format!("the {} long polls that found a queue full took {}", self.records_dropped, Nanos(self.dropped_ns))
        };
        lines.chain((self.dropped_ns > 0).then(dropped)).collect()
    }
}
