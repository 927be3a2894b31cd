//! What a set of recordings can vouch for.

use crate::text::{Nanos, counted};
use pollcatch_format::{CoverageV3, Gap, Poll, PollCounts, ProcessV1, Proven, Seen};
use std::collections::{BTreeMap, BTreeSet};

/// The most findings of dumps that are kept, from all the processes.
const MAX_PROVEN: usize = 256;
const MAX_NAMES: usize = 1 << 16;

/// What one `Catcher` covered.
#[derive(Clone, Debug, Default)]
struct RunCoverage {
    saw_polls: bool,
    covered_tasks: bool,
    /// Why it did not stand in the task tables, if it says.
    no_vtables: String,
}

/// A few of these names, as a list in words.
fn some_of(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 8;
    let more = (names.len() > SHOWN).then(|| format!(" and {} more", names.len() - SHOWN));
    names.iter().take(SHOWN).cloned().collect::<Vec<_>>().join(", ") + &more.unwrap_or_default()
}

/// Totals over every chunk read, whatever polls were selected.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// The hangs that `run` proved by dumping the program.
    pub proven: Vec<Proven>,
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
    /// The most workers that one `Catcher` saw at once.
    pub workers_watched: u64,
    /// Why polls may lack stacks.
    pub gaps: BTreeSet<Gap>,
    /// The names of threads that ran tasks unwatched, which only older recordings have.
    pub uncovered: BTreeSet<String>,
    /// The copies of Tokio that were not reached.
    pub unreached: BTreeSet<String>,
    /// The names of threads whose `block_on` future was not timed.
    pub untimed_roots: BTreeSet<String>,
    /// Why awaits were not watched, in some part of the recordings.
    pub no_awaits: Option<String>,
    /// The labels and threads that were seen. Recordings without it do not say.
    pub seen: BTreeSet<Seen>,
    /// The `Catcher` that wrote the last chunk, or 0.
    pub current_run: u64,
    /// By run.
    pub processes: BTreeMap<u64, ProcessV1>,
    /// The time in long polls that found a queue full.
    pub dropped_ns: u64,
    runs: BTreeMap<u64, RunCoverage>,
    pub names_missing: u64,
    /// pollcatch's events whose payload is malformed.
    pub malformed: u64,
    /// pollcatch's events of a later version than this one.
    pub newer: u64,
    /// The runs whose last polls may be missing: they have no proper end, and no journal that makes up for it.
    pub open_ends: u64,
    records_read: u64,
    records_written: u64,
    records_dropped: u64,
}

impl Coverage {
    /// A later dump that finds the same hang replaces an earlier one.
    pub fn add_proven(&mut self, proven: Proven) {
        self.proven.retain(|known| (known.run, &known.text) != (proven.run, &proven.text));
        if self.proven.len() < MAX_PROVEN {
            self.proven.push(proven);
        }
    }

    pub fn extend_period(&mut self, start: i64, end: i64) {
        self.period = Some(self.period.map_or((start, end), |(first, last)| (first.min(start), last.max(end))));
    }

    pub fn add_record(&mut self, poll: &Poll) {
        self.records_read += 1;
        self.threshold_ns = self.threshold_ns.max(Some(poll.threshold_ns));
        // A poll that is stuck can begin before its file does.
        self.extend_period(poll.start_unix_ns, poll.end_unix_ns());
    }

    pub fn add_seen(&mut self, seen: Vec<Seen>) {
        self.seen.extend(if self.seen.len() < MAX_NAMES { seen } else { vec![Seen::More] });
    }

    pub fn add_report(&mut self, report: CoverageV3) {
        self.threshold_ns = self.threshold_ns.max(Some(report.threshold_ns));
        let run = self.runs.entry(report.run).or_default();
        run.saw_polls |= report.polls.total() > 0;
        run.covered_tasks |=
            report.task_hooks || report.workers_watched > 0 || report.polls.tasks > 0 || report.polls.hooks > 0;
        run.no_vtables = report.no_vtables;
        self.no_awaits = self.no_awaits.take().or(Some(report.no_awaits).filter(|reason| !reason.is_empty()));
        self.workers_watched = self.workers_watched.max(report.workers_watched);
        self.dropped_ns = self.dropped_ns.saturating_add(report.dropped_ns);
        self.gaps.extend(report.gaps);
        let sets = [&mut self.uncovered, &mut self.unreached, &mut self.untimed_roots];
        for (set, names) in sets.into_iter().zip([report.uncovered, report.unreached, report.untimed_roots]) {
            set.extend(names.into_iter().take(MAX_NAMES.saturating_sub(set.len())));
        }
        self.polls_seen = self.polls_seen.zip(report.polls, u64::saturating_add);
        self.records_written =
            self.records_written.saturating_add(report.next_sequence.saturating_sub(report.first_sequence));
        self.records_dropped = self.records_dropped.saturating_add(report.dropped);
    }

    /// The process of this run, if there are several to tell apart.
    pub fn process_name(&self, run: u64) -> Option<String> {
        let process = self.processes.get(&run).filter(|_| self.processes.len() > 1)?;
        Some(format!("{} {} on {}", process.program, process.process_id, process.host))
    }

    /// Names the processes of these runs, if there are several to tell apart.
    pub fn seen_in(&self, runs: &BTreeSet<u64>) -> Option<String> {
        const SHOWN: usize = 3;
        let names: Vec<String> = runs.iter().filter_map(|&run| self.process_name(run)).take(SHOWN).collect();
        let more = if runs.len() > SHOWN { ", and more" } else { "" };
        let (count, all) = (runs.len(), self.processes.len());
        (!names.is_empty()).then(|| format!("seen in {count} of {all} processes: {}{more}", names.join(", ")))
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
        self.runs.values().any(|run| run.saw_polls && !run.covered_tasks)
    }

    fn without_tables(&self, has_hooks: bool) -> BTreeSet<String> {
        let runs = self.runs.values().filter(|run| !run.no_vtables.is_empty() && run.covered_tasks == has_hooks);
        runs.map(|run| Coverage::explain_no_vtables(&run.no_vtables, has_hooks)).collect()
    }

    /// Sentences about tasks that were not timed.
    pub fn blind_spots(&self) -> Vec<String> {
        let mut lines: Vec<String> = self.without_tables(false).into_iter().collect();
        lines.extend((!self.unreached.is_empty()).then(|| Coverage::explain_unreached(&some_of(&self.unreached))));
        let advice = "Record again with a current pollcatch, which times every task.";
        if !self.uncovered.is_empty() {
            lines.push(format!("These threads run tasks that are not watched: {}. {advice}", some_of(&self.uncovered)));
        }
        if self.runs.values().any(|run| run.saw_polls && !run.covered_tasks && run.no_vtables.is_empty()) {
            lines.push(format!("Only wrapped futures are covered, not tasks from `tokio::spawn`. {advice}"));
        }
        lines
    }

    /// Sentences about what else may have gone untimed.
    pub fn caveats(&self) -> Vec<String> {
        let mut lines: Vec<String> = self.without_tables(true).into_iter().collect();
        if !self.untimed_roots.is_empty() {
            lines.push(format!(
                "Spawned tasks were timed, but not the future in `block_on` on these threads: {}. `#[pollcatch::main]` and \
                 `#[pollcatch::test]` time their bodies, and `pollcatch::catch_polls` times any other future.",
                some_of(&self.untimed_roots)
            ));
        }
        let PollCounts { tasks, hooks, wrapped, roots } = self.polls_seen;
        if wrapped > 0 && [tasks, hooks, roots] == [0; 3] && self.workers_watched == 0 && !self.wrapped_only() {
            lines.push("No Tokio task ran. On another executor, only wrapped futures are timed.".into());
        }
        lines
    }

    /// What to say when the task tables are not stood in.
    pub fn explain_no_vtables(reason: &str, has_hooks: bool) -> String {
        match has_hooks {
            true => format!(
                "Tasks are timed by Tokio's own hooks, because {reason}. Those miss a `LocalSet`, and any runtime that \
                 neither `#[pollcatch::main]` nor `pollcatch::instrument` has set up."
            ),
            false => format!(
                "Tasks are not covered, because {reason}. Only wrapped futures are timed. To use Tokio's own hooks \
                 instead, build with `--cfg tokio_unstable`."
            ),
        }
    }

    /// What to say of a copy of Tokio that was not reached.
    pub fn explain_unreached(name: &str) -> String {
        format!(
            "Tasks of another copy of Tokio are not covered: {name}. One Tokio in a process is timed: the one that is linked with pollcatch or, under `run`, the first."
        )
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
                // An older recording, which did not count polls.
                _ => format!("The tasks of {workers} were watched, and polls of {threshold} or more were recorded."),
            });
        }
        lines.extend(self.blind_spots());
        lines.extend(self.caveats());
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
        lines.extend(self.explain_no_polls());
        lines
    }

    /// What to say if no polls were seen.
    pub fn explain_no_polls(&self) -> Option<String> {
        match (self.threshold_ns, self.samples) {
            _ if self.saw_polls() => None,
            (Some(_), _) if self.open_ends > 0 => Some(
                "A Catcher ran, but its process ended, or its disk filled, before any poll reached the file.".into(),
            ),
            (Some(_), _) => Some(
                "A Catcher ran, but no polls were seen: no Tokio task ran, and no wrapped future. The future given to \
                 `block_on` is no task: use `#[pollcatch::main]`, or wrap it with `catch_polls`."
                    .into(),
            ),
            (None, samples) => Some(format!(
                "The recording has {samples} samples, but no polls were seen: the poll hooks were not installed, or no \
                 sample hit a poll. Use `#[pollcatch::main]`, or start a `Catcher`."
            )),
        }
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
