//! `check`: a gate for CI. It passes only on a recording that could have shown a failure.

use super::diff::side;
use crate::filter::Filter;
use crate::model::{Change, Diff, Report};
use crate::polls::{OPEN_END, Reading};
use crate::sources::Inputs;
use crate::{input, output, terminal};
use anyhow::{Result, bail};
use pollcatch_analysis::causes::Ranking;
use pollcatch_analysis::text::{Nanos, counted, parse_duration, printable};
use pollcatch_analysis::waits::{AwaitKind, Finding, FindingKind};
use serde::Serialize;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Fail on a poll of this length or more; with --baseline, the recording's threshold by default
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, required_unless_present_any = ["baseline", "max_wait"])]
    max: Option<Duration>,
    /// Fail on a wait of this length or more for a lock, a permit, room in a channel or the blocking pool
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// Do not count time inside this function or module; may be repeated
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
enum Outcome {
    Passed,
    Failed,
    /// The recording cannot vouch for a pass.
    Error,
}

#[derive(Serialize)]
struct Checked {
    result: Outcome,
    message: String,
    max_ns: u64,
    max_wait_ns: Option<u64>,
    left_out: u64,
    baseline: Option<Diff>,
    /// Of the polls that fail.
    #[serde(flatten)]
    report: Report,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let only_waits = arguments.max.is_none() && arguments.baseline.is_none();
    let read = |inputs: &Inputs, filter: &Filter| {
        let mut ranking = Ranking::new(&arguments.own);
        (ranking.limit_ns, ranking.allow) =
            (arguments.max.map(input::nanos).or(only_waits.then_some(u64::MAX)), arguments.allow.clone());
        ranking.forgives_starvation = arguments.allow_descheduled;
        side(inputs, filter, ranking)
    };
    let mut new = read(&arguments.inputs, &arguments.filter)?;
    new.summary
        .unused_allow
        .iter()
        .for_each(|name| output::say("warning", &format!("--allow {name} matches no function in any long poll")));
    let max_ns = arguments.max.map(input::nanos).or(new.reading.coverage.threshold_ns).unwrap_or(0);
    let old = arguments
        .baseline
        .as_ref()
        .map(|old| read(&Inputs::one(old, &arguments.inputs.debug), &arguments.filter.timeless()));
    let baseline = old.transpose()?.map(|old| Diff::new(&old, &new, &arguments.own));
    let is_worse = |id: String| {
        let mut all = baseline.iter().flat_map(|diff| diff.causes.iter().chain(&diff.waits));
        all.any(|cause| cause.id == id && [Change::New, Change::Worse].contains(&cause.change))
    };
    new.summary.causes.retain(|cause| baseline.is_none() || is_worse(cause.key.id()));
    new.summary.busy.clear();
    let max_wait_ns = arguments.max_wait.map_or(u64::MAX, input::nanos);
    let tolerated = keep_failing_waits(&mut new.reading, max_wait_ns, is_worse);
    if arguments.allow_descheduled || baseline.is_some() {
        new.summary.starvation = Default::default();
    }
    let (report, max) = (Report::new(&new.reading, &new.summary, &arguments.own, Vec::new()), Nanos(max_ns));
    let failure = match &baseline {
        Some(_) => (!report.causes.is_empty())
            .then(|| format!("new or worse than in the baseline: {}", counted(report.causes.len() as u64, "cause"))),
        None => (report.long_polls > 0).then(|| format!("{} took {max} or more", counted(report.long_polls, "poll"))),
    };
    let failure = failure
        .into_iter()
        .chain(report.waits.first().map(|wait| wait.headline.clone()))
        .reduce(|polls, wait| format!("{polls}, and {wait}"));
    let claims = [
        baseline.is_some().then(|| "no cause is new or worse than in the baseline".to_string()),
        (baseline.is_none() && !only_waits).then(|| format!("no task blocked a worker for {max} or longer")),
        arguments.max_wait.map(|_| format!("no task waited {} or longer for its turn", Nanos(max_wait_ns))),
    ];
    let claim = claims.into_iter().flatten().collect::<Vec<_>>().join(", and ");
    let is_whole = report.alerts.is_empty() && new.reading.coverage.caveats().is_empty();
    let uncertain = new.reading.waits.longest_uncertain.as_ref().filter(|&&(length_ns, _)| length_ns >= max_wait_ns);
    let uncertain = uncertain.map(|(length_ns, place)| {
        format!("A wait at {place} may have lasted {}; it is not known when it ended.", Nanos(*length_ns))
    });
    let reservations: String = tolerated
        .first()
        .map(|headline| format!("But {headline}; see `report`."))
        .into_iter()
        .chain(new.reading.unseen_awaits())
        .chain(uncertain)
        .map(|text| format!(" {text}"))
        .collect();
    let (result, message) = match (failure, doubt(&new.reading, &arguments, max_ns)) {
        (Some(failure), _) => (Outcome::Failed, format!("FAILED: {failure}.")),
        (None, Some(doubt)) => (Outcome::Error, format!("the recording cannot vouch that {claim}: {doubt}")),
        (None, None) if baseline.as_ref().is_some_and(|diff| diff.is_old_too_short) => {
            (Outcome::Error, "the baseline is too short to tell which causes are new; record one about as long".into())
        }
        (None, None) if is_whole => (Outcome::Passed, format!("ok: {claim}.{reservations}")),
        (None, None) => (Outcome::Passed, format!("ok, as far as it was seen: {claim}.{reservations}")),
    };
    let checked = Checked {
        result,
        message,
        max_ns,
        max_wait_ns: arguments.max_wait.map(input::nanos),
        left_out: new.reading.left_out,
        baseline,
        report,
    };
    let printed = match arguments.json {
        true => output::print(|out| output::json_line(out, &checked)),
        false => output::print_styled(|out| write_text(out, &checked)),
    };
    // The verdict must outlast a closed pipe.
    printed.or_else(|error| if output::is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
    match result {
        Outcome::Passed => Ok(ExitCode::SUCCESS),
        Outcome::Failed => Ok(ExitCode::from(3)),
        Outcome::Error => bail!("{}", checked.message),
    }
}

/// Leaves only the waits that fail, and adds those that are too long but no finding. Returns the other alarms' headlines.
fn keep_failing_waits(reading: &mut Reading, max_wait_ns: u64, is_worse: impl Fn(String) -> bool) -> Vec<String> {
    let fails = |found: &Finding| {
        let may_be_lock = found.at.kind == AwaitKind::Lock || found.at.what == AwaitKind::UNTOLD;
        let is_too_long = found.finding != FindingKind::Leak && found.max_ns >= max_wait_ns;
        (found.finding == FindingKind::Stuck && may_be_lock) || is_too_long || is_worse(found.id())
    };
    let (mut failing, others): (Vec<Finding>, Vec<Finding>) =
        std::mem::take(&mut reading.findings).into_iter().partition(fails);
    for queue in reading.waits.queues.values().filter(|queue| queue.longest_ns >= max_wait_ns) {
        let is_listed = |found: &Finding| {
            found.at.kind == queue.at.kind && (found.at.place == queue.at.place || found.finding == FindingKind::Pool)
        };
        if !failing.iter().any(is_listed) {
            let headline =
                format!("a task waited {} for {} at {}", Nanos(queue.longest_ns), queue.at.what, queue.at.place);
            failing.push(Finding { headline, is_alarm: true, ..queue.finding() });
        }
    }
    reading.findings = failing;
    others.into_iter().filter(|found| found.is_alarm).map(|found| found.headline).collect()
}

fn write_text(out: &mut dyn Write, checked: &Checked) -> io::Result<()> {
    if checked.result == Outcome::Error {
        return Ok(());
    }
    writeln!(out, "{}", printable(&checked.message))?;
    if checked.result == Outcome::Failed {
        checked.baseline.iter().try_for_each(|diff| terminal::write_diff(out, diff))?;
        return terminal::write_findings(out, &checked.report, usize::MAX);
    }
    let unsure = checked.baseline.iter().flat_map(|diff| &diff.causes).filter(|cause| cause.undecided);
    for cause in unsure.filter(|cause| cause.old.is_none()) {
        writeln!(out, "Not in the baseline, but too rare or too brief to call new: {}", printable(&cause.title))?;
    }
    if checked.left_out > 0 {
        writeln!(out, "The filters left out {} of that length.", counted(checked.left_out, "poll"))?;
    }
    checked.report.coverage.summary.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))
}

fn doubt(reading: &Reading, arguments: &Arguments, max_ns: u64) -> Option<String> {
    let coverage = &reading.coverage;
    let unreadable = reading.gaps.damaged.then(|| "part of the input could not be read; see the warnings.".to_string());
    let limit = reading.waits.limits.first().map(|limit| limit.explain().into());
    let limit = limit.or_else(|| reading.waits.explain_hidden()).filter(|_| arguments.max_wait.is_some());
    let unreadable = unreadable.or((coverage.open_ends > 0).then(|| format!("{OPEN_END}.")));
    let partial = unreadable.or(coverage.blind_spots().pop()).or(limit).filter(|_| !arguments.partial);
    match coverage.threshold_ns {
        _ if !coverage.saw_polls() => coverage.summary().pop(),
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
        _ if arguments.max_wait.is_some_and(|limit| limit < Duration::from_millis(1)) => {
            Some("waits of under 1 ms are not counted; raise --max-wait".into())
        }
        _ => (reading.unmatched.clone())
            .or(partial.map(|partial| format!("{partial} --partial accepts that")))
            .or(coverage.losses().pop()),
    }
}
