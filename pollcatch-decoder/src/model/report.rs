//! All that `report` says.

use super::awaits::ProfileJson;
use super::cause::{CauseJson, HolderJson, source_line};
use super::finding::FindingJson;
use super::waits::{ParkedJson, PlaceJson, WaitJson};
use crate::output;
use crate::read::reading::Reading;
use crate::read::samples::Hot;
use pollcatch_analysis::causes::{Cause, Places, Summary};
use pollcatch_analysis::findings::words::{DEBUG_SETTING, HolderPlace, Setting};
use pollcatch_analysis::findings::{BusyRuntime, Finding, LackOfCpu, Observed};
use pollcatch_analysis::frames::{self, LineKind};
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::{AwaitTotal, Listing, ParkedAt, Place, Trouble, WaitEvidence};
use pollcatch_analysis::{Coverage, PollExt, Unheld};
use pollcatch_format::Poll;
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
struct ProcessJson {
    host: String,
    process_id: u32,
    program: String,
    build_id: String,
}

#[derive(Debug, Serialize)]
struct LackOfCpuJson {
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
struct BusyJson {
    total_ns: u64,
    longest_ns: u64,
    pub headline: String,
    advice: Option<&'static str>,
    pub places: Vec<CauseJson>,
}

#[derive(Debug, Serialize)]
pub struct StuckPoll {
    process_id: Option<u32>,
    /// The `id` of the cause that it counts for.
    cause: Option<String>,
    start_unix_ns: i64,
    pub thread_id: u64,
    thread_name: Option<Arc<str>>,
    pub duration_ns: u64,
    holders: Vec<HolderJson>,
    /// A headline, then its stack and what it waits on.
    pub text: Vec<String>,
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
    /// The worst first.
    pub findings: Vec<FindingJson>,
    waits: Vec<WaitJson>,
    #[serde(skip)]
    pub has_wait_alarm: bool,
    #[serde(flatten)]
    pub profile: ProfileJson,
    /// The most crowded lines at which tasks were parked in the end.
    pub parked: Vec<ParkedJson>,
    pub long_polls: u64,
    excused: u64,
    pub total_ns: u64,
    lack_of_cpu: Option<LackOfCpuJson>,
    pub stuck: Vec<StuckPoll>,
    pub causes: Vec<CauseJson>,
    busy: Option<BusyJson>,
    pub excused_places: Vec<CauseJson>,
    pub hottest: Vec<Hot>,
    processes: Vec<ProcessJson>,
    pub notes: Vec<String>,
    warnings: Vec<String>,
}

impl LackOfCpuJson {
    fn new(lack: &LackOfCpu<'_>, setting: &Setting<'_>) -> LackOfCpuJson {
        let (starvation, wording) = (lack.starvation, Finding::LackOfCpu(lack.clone()).wording(setting));
        let fix = wording.advice.map(|advice| format!("fix: {advice}"));
        LackOfCpuJson {
            polls: starvation.polls,
            total_ns: starvation.total_ns,
            max_ns: starvation.max_ns,
            kinds_ns: starvation.kinds.ranked().into_iter().map(|(kind, nanos)| (kind.key(), nanos)).collect(),
            workers: Some(starvation.workers).filter(|&workers| workers > 0),
            cores: lack.cores,
            quota_cores: lack.quota_cores,
            text: [wording.headline].into_iter().chain(wording.details).chain(fix).collect(),
        }
    }
}

impl BusyJson {
    fn new(busy: &BusyRuntime<'_>, setting: &Setting<'_>, recorded_unix_ns: i64) -> BusyJson {
        let wording = Finding::Busy(busy.clone()).wording(setting);
        BusyJson {
            total_ns: busy.total_ns(),
            longest_ns: busy.longest_ns,
            headline: wording.headline,
            advice: wording.advice,
            places: busy.places.iter().map(|place| CauseJson::new(place, setting, recorded_unix_ns)).collect(),
        }
    }
}

impl StuckPoll {
    fn new(poll: &Poll, listing: &Listing, coverage: &Coverage, places: &mut Places) -> StuckPoll {
        let name = poll.thread_name.as_deref().unwrap_or_default();
        let process = coverage.process_name(poll.run).map(|process| format!(" of {process}")).unwrap_or_default();
        let mut text =
            vec![format!("thread {} ({name}){process}, for at least {}", poll.thread_id, Nanos(poll.duration_ns))];
        if let Some(stack) = poll.stack() {
            let lines = frames::folded_lines(&stack, places.index(&stack), &places.own);
            text.extend(lines.into_iter().filter(|line| line.kind != LineKind::Hidden).map(|line| line.text));
        }
        text.extend(poll.wait().map(|wait| format!("waits {wait}")));
        let holders: Vec<HolderPlace> = poll.holders.iter().map(|holder| HolderPlace::of(holder, places)).collect();
        text.extend(holders.iter().enumerate().map(|(rank, holder)| holder.describe(rank)));
        text.extend(poll.unheld().map(|unheld| unheld.explain().into()));
        if let (Some(Unheld::AcrossAwait), Some(stack)) = (poll.unheld(), poll.stack()) {
            let (here, _) = Place::of(&stack, &places.own);
            let is_in_it = |row: &&ParkedAt| {
                [&row.place].into_iter().chain(&row.callers).any(|place| place.function == here.function)
            };
            text.extend(
                listing
                    .rows
                    .iter()
                    .find(is_in_it)
                    .map(|row| format!("the tasks parked at {} may hold it; `dump` can tell", row.place)),
            );
        }
        let blame = poll.blame();
        let parts = places.split(poll, &blame.shares, blame.own_ns, poll.threshold_ns);
        StuckPoll {
            process_id: poll.process_id,
            cause: parts.first().map(|part| part.key.id()),
            start_unix_ns: poll.start_unix_ns,
            thread_id: poll.thread_id,
            thread_name: poll.thread_name.clone(),
            duration_ns: poll.duration_ns,
            holders: holders.into_iter().map(HolderJson::from).collect(),
            text,
        }
    }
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
fn with_waits(polls: String, reading: &Reading, summary: &Summary, findings: &[Finding<'_>]) -> String {
    let words = [
        (Trouble::Stuck, "are stuck"),
        (Trouble::Queue, "queued for one another"),
        (Trouble::Pool, "waited for the blocking pool"),
        (Trouble::Leak, "pile up"),
    ];
    let has = |trouble: Trouble| findings.iter().any(|found| found.trouble() == Some(trouble) && found.is_alarm());
    let found: Vec<&str> = words.into_iter().filter(|&(trouble, _)| has(trouble)).map(|(_, words)| words).collect();
    let mut verdict = match (&found[..], summary.at_fault) {
        ([], _) => polls,
        (_, 0) => format!("Tasks {}, though no long poll is to blame.", found.join(", and ")),
        _ => format!("Tasks {}. {polls}", found.join(", and ")),
    };
    if findings.iter().any(|found| matches!(found, Finding::Proven(_))) {
        verdict += " A dump of the process proved a hang.";
    }
    if findings.iter().any(|found| matches!(found, Finding::SlowAwait(_))) {
        verdict += " Requests lost time at awaits.";
    }
    if let Some(unwatched) = reading.unseen_awaits() {
        verdict += &format!(" {unwatched}");
    }
    verdict
}

/// What to do about findings that lack a line or a stack. A stripped binary has a warning of its own.
fn notes(causes: &[Cause], waits: &[WaitEvidence], profile: &[AwaitTotal]) -> Vec<String> {
    let stacks = || {
        causes
            .iter()
            .filter_map(|cause| Some((cause, &cause.stack.as_ref()?.0)))
            .filter(|(_, stack)| !frames::is_stripped(stack))
    };
    let is_ours = |stack: &pollcatch_stacks::Stack| stack.iter().any(|frame| frame.address.is_some());
    // The standard library comes with lines of its own, so only the program's count.
    let awaits = waits
        .iter()
        .map(|found| &found.at.stack)
        .chain(profile.iter().map(|total| &total.at.stack))
        .filter(|stack| !frames::is_stripped(stack));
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

fn header(reading: &Reading, blind_spots: &[String]) -> Vec<String> {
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
    let mut summary = coverage.summary();
    summary.retain(|line| !blind_spots.contains(line));
    period.into_iter().chain(processes).chain(summary).chain(reading.filter.clone()).collect()
}

/// What the recording cannot show, which a reader must know before the rest.
fn blind_spots(coverage: &Coverage, has_samples: bool) -> Vec<String> {
    let mut lines = coverage.blind_spots();
    lines.extend(coverage.gaps.iter().map(|gap| gap.explain()));
    lines.extend(coverage.losses());
    if !has_samples {
        lines.extend(coverage.explain_no_polls());
    }
    lines
}

fn alerts(reading: &Reading, summary: &Summary, mut alerts: Vec<String>) -> Vec<String> {
    alerts.extend(reading.waits.limits.iter().map(|limit| limit.explain().to_string()));
    if reading.gaps.damaged {
        alerts.push("Part of the input is damaged or cut short; see the warnings.".into());
    }
    if !summary.stuck.is_empty() {
        alerts.push(format!("{} had not ended when the recording did.", counted(summary.stuck.len() as u64, "poll")));
    }
    alerts
}

/// What to change first, and the lines that say so: where, what it cost, and the fix.
fn lead(finding: &Finding<'_>, setting: &Setting<'_>) -> Option<(PlaceJson, Vec<String>)> {
    let (place, location, wording) = (finding.place()?, finding.location()?, finding.wording(setting));
    let lines =
        [format!("Change first: {location}")].into_iter().chain(wording.cost).chain(wording.advice.map(String::from));
    Some(((&place).into(), lines.collect()))
}

impl CoverageJson {
    fn new(reading: &Reading) -> CoverageJson {
        let coverage = &reading.coverage;
        CoverageJson {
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
        }
    }
}

impl Report {
    /// `findings` are those of `observed` that it is to show, the worst first.
    pub fn new(reading: &Reading, observed: &Observed, findings: &[Finding<'_>], hottest: Vec<Hot>) -> Report {
        let (coverage, summary, own) = (&reading.coverage, &observed.polls, &reading.waits.own);
        let ((start, end), recorded_unix_ns) =
            (reading.period.unwrap_or_default(), coverage.period.unwrap_or_default().0);
        let (long_poll_ns, period_ns) = (observed.long_poll_ns(), observed.period_ns);
        let setting = &Setting { own, coverage, long_poll_ns, period_ns };
        let causes =
            |causes: &[Cause]| causes.iter().map(|cause| CauseJson::new(cause, setting, recorded_unix_ns)).collect();

        let (mut listed, mut busy, mut lack_of_cpu) = (Vec::new(), None, None);
        for finding in findings {
            let mut source = None;
            match finding {
                Finding::LongPolls(cause) => source = source_line(cause, recorded_unix_ns),
                Finding::Busy(found) => busy = Some(BusyJson::new(found, setting, recorded_unix_ns)),
                Finding::LackOfCpu(found) => lack_of_cpu = Some(LackOfCpuJson::new(found, setting)),
                Finding::Proven(_)
                | Finding::Waits(_)
                | Finding::SlowAwait(_)
                | Finding::Unpolled(_)
                | Finding::Redial(_) => {}
            }
            listed.push(FindingJson::new(finding, setting, observed, source));
        }
        let (first, lead) = findings.first().and_then(|finding| lead(finding, setting)).unzip();
        let (unseen, mut places) = (blind_spots(coverage, !hottest.is_empty()), Places::new(own));
        let listing = reading.waits.listing();
        let process = |process: &pollcatch_format::ProcessV1| ProcessJson {
            host: process.host.clone(),
            process_id: process.process_id,
            program: process.program.clone(),
            build_id: process.build_id.clone(),
        };
        Report {
            period: Period {
                start: output::utc(start, 3),
                end: output::utc(end, 3),
                start_unix_ns: start,
                end_unix_ns: end,
                recorded_ns: coverage.recorded_ns,
            },
            coverage: CoverageJson::new(reading),
            header: header(reading, &unseen),
            alerts: alerts(reading, summary, unseen),
            blind_spots: coverage.blind_spots(),
            verdict: verdict(reading, summary, long_poll_ns).map(|polls| with_waits(polls, reading, summary, findings)),
            first,
            lead: lead.unwrap_or_default(),
            findings: listed,
            waits: observed.waits.iter().map(WaitJson::from).collect(),
            has_wait_alarm: observed.waits.iter().any(|found| found.is_alarm),
            profile: observed.into(),
            parked: ParkedJson::all(&listing, coverage).take(MAX_PARKED).collect(),
            long_polls: summary.at_fault + summary.starvation.polls,
            excused: summary.excused_polls,
            total_ns: long_poll_ns,
            lack_of_cpu,
            stuck: summary.stuck.iter().map(|poll| StuckPoll::new(poll, &listing, coverage, &mut places)).collect(),
            causes: causes(&summary.causes),
            busy,
            excused_places: causes(&summary.excused),
            hottest,
            processes: coverage.processes.values().map(process).collect(),
            notes: notes(&summary.causes, &observed.waits, &observed.awaits),
            warnings: reading.gaps.warnings.clone(),
        }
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
