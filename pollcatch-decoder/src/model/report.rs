//! All that `report` says.

use super::cause::{CauseJson, HolderJson};
use super::order::{Item, lead, order};
use super::waits::{ParkedJson, PlaceJson, WaitJson};
use crate::output;
use crate::polls::Reading;
use pollcatch_analysis::causes::{Cause, DEBUG_SETTING, Places, Starvation, Summary};
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::{Finding, FindingKind};
use pollcatch_analysis::{Coverage, PollExt, frames, sum};
use pollcatch_format::{Poll, Shortage};
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Arc;

/// `tasks` lists them all.
const MAX_PARKED: usize = 20;
const UNSAMPLED: &str = "A poll has no stack if no sample landed in it, as when every core is held or the process is \
                         paused. Its length is still true.";

#[derive(Debug, Serialize)]
pub struct Period {
    start: String,
    end: String,
    pub start_unix_ns: i64,
    pub end_unix_ns: i64,
    recorded_ns: u64,
}

#[derive(Debug, Serialize)]
pub struct CoverageJson {
    pub summary: Vec<String>,
    polls_seen: Option<u64>,
    threshold_ns: Option<u64>,
    sampled_polls: u64,
    sampled_only: bool,
    wrapped_only: bool,
    lost: u64,
    partial: bool,
    uncovered: Vec<String>,
    workers_watched: u64,
    awaits_watched: bool,
}

#[derive(Debug, Serialize)]
struct Process {
    host: String,
    process_id: u32,
    program: String,
    build_id: String,
}

#[derive(Debug, Serialize)]
pub struct LackOfCpu {
    pub polls: u64,
    pub total_ns: u64,
    max_ns: u64,
    /// By `waiting_for_core`, `throttled` and `paused`.
    kinds_ns: BTreeMap<&'static str, u64>,
    workers: Option<u32>,
    cores: Option<u64>,
    quota_cores: Option<f64>,
    /// A headline, then the details.
    pub text: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Busy {
    total_ns: u64,
    longest_ns: u64,
    pub headline: String,
    pub advice: &'static str,
    pub places: Vec<CauseJson>,
}

#[derive(Debug, Serialize)]
pub struct Stuck {
    process_id: Option<u32>,
    pub thread_id: u64,
    thread_name: Option<Arc<str>>,
    pub duration_ns: u64,
    holders: Vec<HolderJson>,
    /// A headline, then its stack and what it waits on.
    pub text: Vec<String>,
}

/// A function in a profile that has no polls.
#[derive(Clone, Debug, Serialize)]
pub struct Hot {
    pub function: String,
    /// The samples in its own code, and those anywhere below it.
    pub self_samples: u64,
    pub total_samples: u64,
    pub share: f64,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub period: Period,
    pub coverage: CoverageJson,
    /// What a reader must know before the rest.
    pub alerts: Vec<String>,
    #[serde(skip)]
    pub blind_spots: Vec<String>,
    /// The period, the processes, the coverage and the filters, in words.
    pub header: Vec<String>,
    pub verdict: Option<String>,
    /// What to change first, and the lines that say so.
    first: Option<PlaceJson>,
    pub lead: Vec<String>,
    /// The causes, the waits, the busy time and the lack of CPU, the worst first.
    pub findings: Vec<Item>,
    pub waits: Vec<WaitJson>,
    /// The most crowded lines at which tasks were parked in the end.
    pub parked: Vec<ParkedJson>,
    pub long_polls: u64,
    excused: u64,
    pub total_ns: u64,
    pub lack_of_cpu: Option<LackOfCpu>,
    pub stuck: Vec<Stuck>,
    pub causes: Vec<CauseJson>,
    pub busy: Option<Busy>,
    pub excused_places: Vec<CauseJson>,
    pub hottest: Vec<Hot>,
    processes: Vec<Process>,
    pub notes: Vec<String>,
    warnings: Vec<String>,
}

fn lack_of_cpu(starvation: &Starvation, coverage: &Coverage) -> Option<LackOfCpu> {
    let kinds = starvation.kinds.ranked();
    let process = coverage.processes.get(&starvation.run);
    let (workers, cores) =
        (Some(starvation.workers).filter(|&workers| workers > 0), process.map(|process| process.cores));
    let quota_cores = process.map(|process| process.quota_millicores as f64 / 1000.0).filter(|&quota| quota > 0.0);
    let alone =
        Some(format!(" It alone made {} long.", counted(starvation.polls, "poll"))).filter(|_| starvation.polls > 0);
    let mut text = vec![format!(
        "Lack of CPU took {}, and up to {} in one poll.{} No function is at fault for this.",
        Nanos(starvation.total_ns),
        Nanos(starvation.max_ns),
        alone.unwrap_or_default()
    )];
    text.extend(kinds.iter().map(|(kind, nanos)| format!("{} {kind}", Nanos(*nanos))));
    let numbers = [
        workers.map(|workers| counted(workers.into(), "worker")),
        cores.map(|cores| counted(cores, "core")),
        quota_cores.map(|quota| format!("a quota of {quota} cores")),
    ];
    text.extend(
        Some(numbers.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|numbers| !numbers.is_empty()),
    );
    text.push(format!(
        "fix: {}",
        match kinds.first()?.0 {
            Shortage::Cores => "Run fewer workers and other threads, or give the process more cores.",
            Shortage::Throttled => "Raise the CPU limit, or run no more workers than it has cores.",
            Shortage::Paused => "Find what stops the process: a signal, a debugger, a freezer, or the machine's host.",
        }
    ));
    let kinds_ns = kinds.iter().map(|&(kind, nanos)| (kind.key(), nanos)).collect();
    let &Starvation { polls, total_ns, max_ns, .. } = starvation;
    Some(LackOfCpu { polls, total_ns, max_ns, kinds_ns, workers, cores, quota_cores, text })
}

fn stuck(poll: &Poll, places: &mut Places) -> Stuck {
    let name = poll.thread_name.as_deref().unwrap_or_default();
    let mut text = vec![format!("thread {} ({name}), for at least {}", poll.thread_id, Nanos(poll.duration_ns))];
    if let Some(stack) = poll.stack() {
        let lines = frames::folded(&stack, places.index(&stack), &places.own);
        text.extend(lines.into_iter().filter(|line| !line.starts_with("from (")));
    }
    text.extend(poll.wait().map(|wait| format!("waits {wait}")));
    let holders: Vec<HolderJson> = poll.holders.iter().map(|holder| HolderJson::of(holder, places)).collect();
    text.extend(holders.iter().enumerate().map(|(rank, holder)| holder.describe(rank)));
    text.extend(poll.unheld().map(|unheld| unheld.explain().into()));
    let (process_id, thread_id, thread_name) = (poll.process_id, poll.thread_id, poll.thread_name.clone());
    Stuck { process_id, thread_id, thread_name, duration_ns: poll.duration_ns, holders, text }
}

/// The line that sums up the findings, unless no polls were seen.
fn verdict(reading: &Reading, summary: &Summary, total_ns: u64) -> Option<String> {
    let excused = match summary.excused_polls {
        0 => String::new(),
        count => format!(" Left out as excused: {}.", counted(count, "poll")),
    };
    let is_partial = !reading.coverage.blind_spots().is_empty();
    let partial = if is_partial { " Part of the program was not watched." } else { "" };
    let busy = if summary.busy.is_empty() { "" } else { " But the runtime was busy." };
    Some(match (summary.at_fault, summary.starvation.polls) {
        (0, _) if reading.kept == 0 => reading.none_found()? + busy,
        (0, 0) if is_partial => {
            format!("Part of the program was not watched. In the rest, no poll is to blame.{excused}{busy}")
        }
        (0, 0) => format!("No poll is to blame.{excused}{busy}"),
        (0, starved) => {
            format!("{} lacked a CPU, and no function is to blame.{excused}{partial}", counted(starved, "long poll"))
        }
        (count, starved) => {
            let all = count.saturating_add(starved);
            let more = (starved > 0).then(|| format!(" Another {starved} only lacked a CPU, which makes {all}."));
            let excused = more.unwrap_or_default() + &excused;
            let causes = counted(summary.causes.len() as u64, "cause");
            format!("{} took {}, with {causes}.{excused}{partial}", counted(count, "long poll"), Nanos(total_ns))
        }
    })
}

/// Adds what there is to say of the awaits, so that the verdict never reads as healthy by leaving them out.
fn with_waits(polls: String, reading: &Reading, summary: &Summary) -> String {
    let words = [
        (FindingKind::Stuck, "are stuck"),
        (FindingKind::Queue, "queued for one another"),
        (FindingKind::Pool, "waited for the blocking pool"),
        (FindingKind::Leak, "keep growing in number"),
    ];
    let has = |kind: FindingKind| reading.findings.iter().any(|found| found.finding == kind && found.is_alarm);
    let found: Vec<&str> = words.into_iter().filter(|&(kind, _)| has(kind)).map(|(_, words)| words).collect();
    let verdict = match (&found[..], summary.at_fault) {
        ([], _) => polls,
        (_, 0) => format!("Tasks {}, though no long poll is to blame.", found.join(", and ")),
        _ => format!("Tasks {}. {polls}", found.join(", and ")),
    };
    reading.unseen_awaits().into_iter().fold(verdict, |verdict, unwatched| format!("{verdict} {unwatched}"))
}

/// What to do about findings that lack a line or a stack. A stripped binary has a warning of its own.
fn notes(causes: &[Cause], waits: &[Finding]) -> Vec<String> {
    let stacks = || {
        causes
            .iter()
            .filter_map(|cause| Some((cause, &cause.stack.as_ref()?.0)))
            .filter(|(_, stack)| !frames::is_stripped(stack))
    };
    let is_ours = |stack: &pollcatch_stacks::Stack| stack.iter().any(|frame| frame.address.is_some());
    // The standard library comes with lines of its own, so only the program's count.
    let awaits = waits.iter().map(|found| &found.at.stack).filter(|stack| !frames::is_stripped(stack));
    let all = || stacks().map(|(_, stack)| stack).chain(awaits.clone());
    let has_lines = all().flat_map(|stack| stack.iter()).any(|frame| {
        frame.file.as_ref().is_some_and(|file| !file.starts_with("/rustc/") && !file.starts_with("library/"))
    });
    let lacks_lines = (!has_lines && all().any(is_ours)).then(|| {
        format!("For lines and inlined functions, add this to Cargo.toml. If it is there already, set `strip = false` too, or give the program with --debug.\n{DEBUG_SETTING}")
    });
    let is_old = stacks().any(|(cause, stack)| !is_ours(stack) && !cause.key.is_own()).then(|| {
        format!("Where a library's function leads, yours may have been inlined. To see it, record with a current `Catcher`, and add this to Cargo.toml.\n{DEBUG_SETTING}")
    });
    let unsampled = causes.iter().any(|cause| cause.stack.is_none()).then(|| UNSAMPLED.into());
    [lacks_lines.or(is_old), unsampled].into_iter().flatten().collect()
}

fn header(reading: &Reading, alerts: &[String]) -> Vec<String> {
    let coverage = &reading.coverage;
    let period = coverage.period.map(|(start, end)| {
        format!("From {} to {} UTC, {} recorded.", output::date(start), output::date(end), Nanos(coverage.recorded_ns))
    });
    let distinct = |field: fn(&pollcatch_format::ProcessV1) -> &String| {
        coverage.processes.values().map(field).collect::<std::collections::BTreeSet<_>>().len() as u64
    };
    let processes = coverage.processes.values().next().map(|first| match coverage.processes.len() {
        1 => format!("{}, process {} on {}.", first.program, first.process_id, first.host),
        count => {
            let (hosts, builds) = (
                counted(distinct(|process| &process.host), "host"),
                counted(distinct(|process| &process.build_id), "build"),
            );
            format!("{count} processes on {hosts}, of {builds}.")
        }
    });
    let summary = coverage.summary().into_iter().chain(coverage.losses()).filter(|line| !alerts.contains(line));
    period.into_iter().chain(processes).chain(summary).chain(reading.filter.clone()).collect()
}

impl Report {
    pub fn new(reading: &Reading, summary: &Summary, own: &[String], hottest: Vec<Hot>) -> Report {
        let (coverage, (start, end)) = (&reading.coverage, reading.period.unwrap_or_default());
        let causes = |causes: &[Cause]| -> Vec<CauseJson> {
            causes
                .iter()
                .map(|cause| CauseJson::new(cause, own, &coverage.processes, coverage.period.unwrap_or_default().0))
                .collect()
        };
        let total = |causes: &[Cause]| sum(causes.iter().map(|cause| cause.lengths.total));
        let mut alerts =
            [coverage.blind_spots(), coverage.gaps.iter().map(|gap| gap.explain()).collect(), coverage.losses()]
                .concat();
        alerts.extend(coverage.summary().pop().filter(|_| !coverage.saw_polls() && hottest.is_empty()));
        alerts.extend(reading.waits.limits.iter().map(|limit| limit.explain().to_string()));
        alerts.extend(
            reading.gaps.damaged.then(|| "Part of the input is damaged or cut short; see the warnings.".into()),
        );
        if !summary.stuck.is_empty() {
            alerts
                .push(format!("{} had not ended when the recording did.", counted(summary.stuck.len() as u64, "poll")));
        }
        let longest_ns = summary.busy_longest_ns.min(total(&summary.busy));
        let busy = (!summary.busy.is_empty()).then(|| Busy {
            total_ns: total(&summary.busy),
            longest_ns,
            headline: format!(
                "The runtime was busy: workers ran short polls without a rest for {} in all, and for up to {} at a stretch.",
                Nanos(total(&summary.busy)),
                Nanos(longest_ns)
            ),
            advice: "Limit how many such tasks run at once, move the work to `spawn_blocking`, or find the loop that never waits.",
            places: causes(&summary.busy),
        });
        let mut places = Places::new(own);
        let mut report = Report {
            period: Period {
                start: output::utc(start, 3),
                end: output::utc(end, 3),
                start_unix_ns: start,
                end_unix_ns: end,
                recorded_ns: coverage.recorded_ns,
            },
            coverage: CoverageJson {
                summary: coverage.summary(),
                polls_seen: coverage.threshold_ns.map(|_| coverage.polls_seen.total()),
                threshold_ns: coverage.threshold_ns,
                sampled_polls: coverage.sampled_polls,
                sampled_only: coverage.sampled_polls > 0 && !coverage.caught_any(),
                wrapped_only: coverage.wrapped_only(),
                lost: coverage.lost(),
                partial: !coverage.blind_spots().is_empty(),
                uncovered: coverage.uncovered.union(&coverage.unreached).cloned().collect(),
                workers_watched: coverage.workers_watched,
                awaits_watched: reading.no_awaits().is_none(),
            },
            header: header(reading, &alerts),
            alerts,
            blind_spots: coverage.blind_spots(),
            verdict: verdict(reading, summary, total(&summary.causes)).map(|polls| with_waits(polls, reading, summary)),
            first: None,
            lead: Vec::new(),
            findings: Vec::new(),
            waits: reading.findings.iter().map(WaitJson::from).collect(),
            parked: ParkedJson::all(&reading.waits.listing()).take(MAX_PARKED).collect(),
            long_polls: summary.at_fault + summary.starvation.polls,
            excused: summary.excused_polls,
            total_ns: total(&summary.causes),
            lack_of_cpu: lack_of_cpu(&summary.starvation, coverage)
                .filter(|lack| lack.polls > 0 || lack.total_ns > total(&summary.causes) / 10),
            stuck: summary.stuck.iter().map(|poll| stuck(poll, &mut places)).collect(),
            causes: causes(&summary.causes),
            busy,
            excused_places: causes(&summary.excused),
            hottest,
            processes: (coverage.processes.values().cloned())
                .map(|process| Process {
                    host: process.host,
                    process_id: process.process_id,
                    program: process.program,
                    build_id: process.build_id,
                })
                .collect(),
            notes: notes(&summary.causes, &reading.findings),
            warnings: reading.gaps.warnings.clone(),
        };
        report.findings = order(&report, summary, &reading.findings, coverage.recorded_ns);
        (report.first, report.lead) = lead(&report, summary);
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_format::PollSample;
    use pollcatch_stacks::{Address, Frame};

    fn notes_on(symbols: &[&str], file: Option<&str>) -> String {
        let address = Some(Address { module: Arc::default(), offset: 1 });
        let frame = |symbol: &&str| {
            Arc::new(Frame { address: address.clone(), file: file.map(Into::into), ..Frame::new("app", symbol) })
        };
        let samples = vec![PollSample { stack: symbols.iter().map(frame).collect(), ..PollSample::default() }];
        notes(
            &pollcatch_analysis::causes::rank(&[Poll { duration_ns: 10, samples, ..Poll::default() }], &[]).causes,
            &[],
        )
        .concat()
    }

    #[test]
    fn advice_is_given_only_where_it_would_help() {
        assert!(notes_on(&["std::fs::read::inner", "app::load"], None).ends_with(DEBUG_SETTING));
        assert_eq!(notes_on(&[], None), UNSAMPLED);
        assert_eq!(notes_on(&["app::load"], Some("src/main.rs")), "");
        assert_eq!(notes_on(&["", ""], None), "");
    }
}
