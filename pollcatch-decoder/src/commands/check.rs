//! `check`: a gate for CI. It passes only on a recording that could have shown a failure.

use super::{Polls, report};
use crate::cli::Inputs;
use crate::filter::Filter;
use crate::input;
use crate::output::{self, counted};
use anyhow::{Result, bail};
use pollcatch_report::text::{Nanos, parse_duration};
use pollcatch_report::{Activity, Options, rank};
use std::process::ExitCode;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Fail on a poll of this length or more
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max: Duration,
    /// Do not count time inside this function or module; may be repeated
    #[arg(long, value_name = "FUNCTION")]
    allow: Vec<String>,
    /// Do not fail on a poll that was long only because the machine was busy
    #[arg(long)]
    allow_descheduled: bool,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let max_ns = input::nanos(arguments.max);
    let mut polls =
        Polls::read(&arguments.inputs, &arguments.filter, Options { min_ns: max_ns, ..Options::default() })?;
    polls.findings.polls.retain(|poll| {
        let forgiven = poll.excused || (arguments.allow_descheduled && poll.activity == Activity::Descheduled);
        !forgiven && poll.blamed_ns().saturating_sub(poll.time_inside(&arguments.allow)) >= max_ns
    });
    polls.findings.polls.iter_mut().for_each(|poll| poll.hide_stacks_inside(&arguments.allow));
    let (failures, max) = (polls.findings.polls.len(), Nanos(max_ns));
    if failures > 0 {
        let printed = output::print_styled(|out| {
            writeln!(out, "FAILED: {} took {max} or more.", counted(failures, "poll"))?;
            report::write_causes(out, &polls, &rank(&polls.findings.polls, &[]), usize::MAX)
        });
        // The verdict must outlast a closed pipe.
        return printed
            .or_else(|error| if output::is_closed_pipe(&error) { Ok(()) } else { Err(error) })
            .map(|()| ExitCode::from(3));
    }
    if let Some(doubt) = doubt(&polls, &arguments.filter, max_ns) {
        bail!("the recording cannot vouch that no poll took {max}: {doubt}");
    }
    output::print(|out| {
        writeln!(out, "ok: no poll is to blame for {max} or more.")?;
        if polls.left_out > 0 {
            writeln!(out, "The filters left out {} of that length.", counted(polls.left_out, "poll"))?;
        }
        polls.findings.coverage.summary().iter().try_for_each(|line| writeln!(out, "{line}"))
    })?;
    Ok(ExitCode::SUCCESS)
}

fn doubt(polls: &Polls, filter: &Filter, max_ns: u64) -> Option<String> {
    let coverage = &polls.findings.coverage;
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
        _ if coverage.period.is_some_and(|period| !filter.keeps_time(period)) => {
            Some("none of it lies between --since and --until; `report` shows its period".into())
        }
        _ if polls.gaps.damaged => Some("part of the input could not be read; see the warnings".into()),
        _ => coverage.losses().pop(),
    }
}
