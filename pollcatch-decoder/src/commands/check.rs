//! `check`: a gate for CI. It passes only on a recording that could have shown a failure.

use super::diff::side;
use crate::model::{Compared, Diff, Report, Side};
use crate::output;
use crate::read::filter::Filter;
use crate::read::input;
use crate::read::reading::{OPEN_END, Reading};
use crate::read::sources::Inputs;
use crate::render::terminal;
use anyhow::{Result, bail};
use pollcatch_analysis::causes::Ranking;
use pollcatch_analysis::findings::{self, Finding, Slowness, words};
use pollcatch_analysis::frames;
use pollcatch_analysis::text::{Nanos, counted, parse_duration, printable};
use pollcatch_analysis::waits::{AwaitKind, ParkedAt, Trouble, WaitEvidence};
use serde::Serialize;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// How many labels and awaits are shown when a request is too long.
const MAX_LABELS_SHOWN: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Fail on a poll of this length or more; with --baseline, the recording's threshold by default
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, required_unless_present_any = ["baseline", "max_wait", "max_request"])]
    max: Option<Duration>,
    /// Fail on a wait of this length or more for a lock, a permit, room in a channel or the blocking pool
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// Fail on a labelled request that took this long, or has taken this long so far
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_request: Option<Duration>,
    /// Do not count polls or waits inside this function or module; may be repeated
    #[arg(long, value_name = "FUNCTION")]
    allow: Vec<String>,
    /// Do not count time in which a poll lacked a CPU: waiting for a core, throttled or paused
    #[arg(long)]
    allow_descheduled: bool,
    /// Fail only on a cause that is new since this recording, or clearly worse
    #[arg(long, value_name = "OLD")]
    baseline: Option<PathBuf>,
    /// Accept a recording that covers only part of the program, or of which a part is unreadable
    #[arg(long)]
    partial: bool,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum CheckResult {
    Passed,
    Failed,
    /// The recording cannot vouch for a pass.
    Error,
}

#[derive(Serialize)]
struct Checked {
    result: CheckResult,
    message: String,
    max_ns: u64,
    max_wait_ns: Option<u64>,
    max_request_ns: Option<u64>,
    left_out: u64,
    baseline: Option<Diff>,
    /// Of the polls that fail.
    #[serde(flatten)]
    report: Report,
}

impl Arguments {
    /// Whether the length of polls is checked at all.
    fn checks_polls(&self) -> bool {
        self.max.is_some() || self.baseline.is_some()
    }

    fn max_wait_ns(&self) -> u64 {
        self.max_wait.map_or(u64::MAX, input::nanos)
    }

    fn read(&self, inputs: &Inputs, filter: &Filter) -> Result<Side> {
        let mut ranking = Ranking::new(&self.own);
        ranking.limit_ns = if self.checks_polls() { self.max.map(input::nanos) } else { Some(u64::MAX) };
        ranking.allow = self.allow.clone();
        ranking.forgives_starvation = self.allow_descheduled;
        side(inputs, filter, ranking)
    }

    /// What a pass would prove.
    fn claim(&self, max_ns: u64) -> String {
        let mut claims = Vec::new();
        if self.baseline.is_some() {
            claims.push("no cause is new or worse than in the baseline".to_string());
        } else if self.max.is_some() {
            claims.push(format!("no task blocked a worker for {} or longer", Nanos(max_ns)));
        }
        if self.max_wait.is_some() {
            claims.push(format!(
                "no task waited {} or longer for a lock, a permit, room or a thread",
                Nanos(self.max_wait_ns())
            ));
        }
        if let Some(limit) = self.max_request {
            claims.push(format!("no request took {} or longer", Nanos(input::nanos(limit))));
        }
        claims.join(", and ")
    }

    /// Whether `--allow` names the line of these waits, or one of its callers.
    fn allows(&self, at: &ParkedAt) -> bool {
        self.allow.iter().any(|name| frames::passes_through(&at.stack, name))
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut new = arguments.read(&arguments.inputs, &arguments.filter)?;
    for name in &new.observed.polls.unused_allow {
        let waits =
            new.observed.waits.iter().map(|found| &found.at).chain(new.observed.awaits.iter().map(|total| &total.at));
        if !waits.into_iter().any(|at| frames::passes_through(&at.stack, name)) {
            output::say("warning", &format!("--allow {name} matches no function in any long poll or wait"));
        }
    }
    let max_ns = arguments.max.map(input::nanos).or(new.reading.coverage.threshold_ns).unwrap_or(0);
    let mut baseline = None;
    if let Some(old) = &arguments.baseline {
        let old = arguments.read(&Inputs::one(old, &arguments.inputs.debug), &arguments.filter.timeless())?;
        baseline = Some(Diff::new(&old, &new));
    }
    let tolerated = keep_what_fails(&mut new, &arguments, baseline.as_ref());
    let Side { reading, observed } = &new;
    let failing = failing_findings(&new, &arguments, baseline.as_ref());
    let report = Report::new(reading, observed, &failing, Vec::new());

    let mut failures = Vec::new();
    if baseline.is_some() && !report.causes.is_empty() {
        failures.push(format!("new or worse than in the baseline: {}", counted(report.causes.len() as u64, "cause")));
    } else if baseline.is_none() && report.long_polls > 0 {
        failures.push(format!("{} took {} or more", counted(report.long_polls, "poll"), Nanos(max_ns)));
    }
    let is_of_polls = |finding: &Finding<'_>| matches!(finding, Finding::LongPolls(_) | Finding::LackOfCpu(_));
    if let Some((_, first)) = failing.iter().zip(&report.findings).find(|(finding, _)| !is_of_polls(finding)) {
        failures.push(first.headline.trim_end_matches('.').into());
    }
    if let Some(limit) = arguments.max_request.map(input::nanos)
        && let Some(label) =
            observed.requests.iter().filter(|label| label.lengths.max >= limit).max_by_key(|label| label.lengths.max)
    {
        failures.push(format!("a request labelled {} took {}", label.label, Nanos(label.lengths.max)));
    }

    let (claim, reservations) = (arguments.claim(max_ns), reservations(reading, &arguments, tolerated));
    let (result, message) = if !failures.is_empty() {
        (CheckResult::Failed, format!("FAILED: {}.", failures.join(", and ")))
    } else if let Some(doubt) = doubt(&new, &arguments, max_ns) {
        (CheckResult::Error, format!("the recording cannot vouch that {claim}: {doubt}"))
    } else if baseline.as_ref().is_some_and(|diff| diff.is_old_too_short) {
        (CheckResult::Error, "the baseline is too short to tell which causes are new; record one about as long".into())
    } else if report.alerts.is_empty() && reading.coverage.caveats().is_empty() {
        (CheckResult::Passed, format!("ok: {claim}.{reservations}"))
    } else {
        (CheckResult::Passed, format!("ok, as far as it was seen: {claim}.{reservations}"))
    };
    let checked = Checked {
        result,
        message,
        max_ns,
        max_wait_ns: arguments.max_wait.map(input::nanos),
        max_request_ns: arguments.max_request.map(input::nanos),
        left_out: reading.left_out,
        baseline,
        report,
    };
    let printed = if arguments.json {
        output::print(|out| output::json_line(out, &checked))
    } else {
        output::print_styled(|out| write_text(out, &checked))
    };
    // The verdict must outlast a closed pipe.
    printed.or_else(|error| if output::is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
    match result {
        CheckResult::Passed => Ok(ExitCode::SUCCESS),
        CheckResult::Failed => Ok(ExitCode::from(3)),
        CheckResult::Error => bail!("{}", checked.message),
    }
}

fn regressions<'a>(baseline: Option<&'a Diff>, id: &'a str) -> impl Iterator<Item = &'a Compared> {
    baseline.into_iter().flat_map(Diff::all).filter(move |compared| compared.id == id && compared.is_regression())
}

/// Leaves only the polls and the waits that fail, and adds the waits that are too long but no finding.
///
/// Returns the worst alarm that does not fail.
fn keep_what_fails(side: &mut Side, arguments: &Arguments, baseline: Option<&Diff>) -> Option<WaitEvidence> {
    let is_worse = |id: String| regressions(baseline, &id).next().is_some();
    let (polls, max_wait_ns) = (&mut side.observed.polls, arguments.max_wait_ns());
    polls.causes.retain(|cause| baseline.is_none() || is_worse(cause.key.id()));
    if arguments.allow_descheduled || baseline.is_some() {
        polls.starvation = Default::default();
    }
    if !side.observed.busy().is_some_and(|busy| is_worse(Finding::Busy(busy).id())) {
        side.observed.polls.busy.clear();
    }

    let fails = |found: &WaitEvidence| {
        let may_be_lock = found.at.kind == AwaitKind::Lock || found.at.is_untold;
        let is_too_long = found.trouble != Trouble::Leak && found.max_ns >= max_wait_ns;
        (found.trouble == Trouble::Stuck && may_be_lock) || is_too_long || is_worse(found.id())
    };
    let all = std::mem::take(&mut side.observed.waits).into_iter().filter(|found| !arguments.allows(&found.at));
    let (mut failing, others): (Vec<WaitEvidence>, Vec<WaitEvidence>) = all.partition(fails);
    for queue in
        side.reading.waits.queues().filter(|queue| queue.longest_ns >= max_wait_ns && !arguments.allows(&queue.at))
    {
        let is_listed = |found: &WaitEvidence| {
            found.at.kind == queue.at.kind && (found.at.place == queue.at.place || found.trouble == Trouble::Pool)
        };
        if !failing.iter().any(is_listed) {
            failing.push(WaitEvidence { is_alarm: true, is_over_limit: true, ..queue.evidence() });
        }
    }
    side.observed.waits = failing;
    others.into_iter().find(|found| found.is_alarm)
}

/// An await that is only slow is a fact and no alarm, so it fails only if it was faster in the baseline.
fn failing_findings<'a>(side: &'a Side, arguments: &Arguments, baseline: Option<&Diff>) -> Vec<Finding<'a>> {
    let mut failing = findings::rank(&side.observed, &side.reading.coverage);
    failing.retain(|finding| match finding {
        Finding::SlowAwait(_) | Finding::Unpolled(_) | Finding::Redial(_) => false,
        Finding::Proven(proven) => proven.is_final,
        Finding::LongPolls(_) | Finding::Waits(_) | Finding::Busy(_) | Finding::LackOfCpu(_) => true,
    });
    let all_waiting_ns = side.observed.request_waiting_ns();
    for total in side.observed.awaits.iter().filter(|total| !arguments.allows(&total.at)) {
        if let Some(compared) = regressions(baseline, &total.id()).find(|compared| compared.line == total.at.place.line)
        {
            let slowness = Slowness::Slower { old_p99_ns: compared.old.as_ref().map_or(0, |old| old.p99_ns) };
            let slow = side.observed.slow_await(total, slowness, total.lengths.total, all_waiting_ns);
            failing.push(Finding::SlowAwait(slow));
        }
    }
    failing
}

/// The sentences that follow a pass, each after a space.
fn reservations(reading: &Reading, arguments: &Arguments, tolerated: Option<WaitEvidence>) -> String {
    let mut text = String::new();
    if let Some(found) = tolerated {
        text += &format!(" But {}; see `report`.", words::of_waits(&found).headline);
    }
    if let Some(unseen) = reading.unseen_awaits() {
        text += &format!(" {unseen}");
    }
    if let Some((length_ns, place)) = &reading.waits.longest_uncertain
        && *length_ns >= arguments.max_wait_ns()
    {
        text += &format!(" A wait at {place} may have lasted {}; it is not known when it ended.", Nanos(*length_ns));
    }
    text
}

fn write_text(out: &mut dyn Write, checked: &Checked) -> io::Result<()> {
    if checked.result == CheckResult::Error {
        return Ok(());
    }
    writeln!(out, "{}", printable(&checked.message))?;
    if checked.result == CheckResult::Failed {
        if let Some(diff) = &checked.baseline {
            terminal::write_diff(out, diff)?;
        }
        terminal::write_findings(out, &checked.report, usize::MAX)?;
        if checked.max_request_ns.is_some() {
            terminal::write_profile(out, &checked.report.profile, MAX_LABELS_SHOWN, 1)?;
        }
        return Ok(());
    }
    let unsure = checked.baseline.iter().flat_map(|diff| &diff.causes).filter(|cause| cause.undecided);
    for cause in unsure.filter(|cause| cause.old.is_none()) {
        writeln!(out, "Not in the baseline, but too rare or too brief to call new: {}", printable(&cause.title))?;
    }
    if checked.left_out > 0 {
        writeln!(out, "The filters left out {} of that length.", counted(checked.left_out, "poll"))?;
    }
    for line in &checked.report.coverage.summary {
        writeln!(out, "{}", printable(line))?;
    }
    Ok(())
}

fn doubt(Side { reading, observed }: &Side, arguments: &Arguments, max_ns: u64) -> Option<String> {
    let coverage = &reading.coverage;
    let unreadable = reading.gaps.damaged.then(|| "part of the input could not be read; see the warnings.".to_string());
    let limit = reading.waits.limits.first().map(|limit| limit.explain().into());
    let limit = limit.or_else(|| reading.waits.explain_hidden()).filter(|_| arguments.max_wait.is_some());
    let unreadable = unreadable.or((coverage.open_ends > 0).then(|| format!("{OPEN_END}.")));
    let partial = unreadable.or(coverage.blind_spots().pop()).or(limit).filter(|_| !arguments.partial);
    match coverage.threshold_ns {
        _ if !coverage.saw_polls() => coverage.explain_no_polls(),
        _ if !coverage.caught_any() => {
            Some("it holds sampled polls only; record with a `Catcher` or `#[pollcatch::main]`".into())
        }
        Some(threshold) if threshold > max_ns => Some(format!(
            "it was made with a threshold of {}; record with a lower one, or raise --max",
            Nanos(threshold)
        )),
        _ if coverage.uncaught_ns > 0 => Some(format!(
            "{} of it was recorded without a `Catcher`; leave out those files",
            Nanos(coverage.uncaught_ns)
        )),
        _ if arguments.max_wait.is_some() && reading.no_awaits().is_some() => reading.no_awaits(),
        _ if arguments.max_request.is_some() && reading.no_profile().is_some() => reading.no_profile(),
        _ if arguments.max_request.is_some() && observed.requests.is_empty() => Some(
            "it has no labelled request; add `CatchPollsLayer`, or wrap each request in `.catch_polls(label)`".into(),
        ),
        _ if arguments.max_wait.is_some_and(|limit| limit < Duration::from_millis(1)) => {
            Some("waits of under 1 ms are not counted; raise --max-wait".into())
        }
        _ => (reading.unmatched.clone())
            .or(partial.map(|partial| format!("{partial} --partial accepts that")))
            .or(coverage.losses().pop()),
    }
}
