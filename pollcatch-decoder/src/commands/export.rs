//! `export`: stacks for other tools.

use super::{Polls, pprof};
use crate::cli::{Selection, usage_error};
use crate::{input, output};
use anyhow::Result;
use asprof_jfr::{Stack, StackId};
use foldhash::HashMap;
use pollcatch_report::text::printable;
use pollcatch_report::{Options, Poll};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    /// Lines of `outer;inner MICROSECONDS`, for flame graph tools
    #[value(alias = "collapsed")]
    Folded,
    /// A gzipped profile.proto
    Pprof,
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The format; by default pprof for a file named *.pprof or *.pb.gz, and otherwise folded
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Export the count of every CPU and wall sample, in a poll or not
    #[arg(long)]
    all_samples: bool,
    #[command(flatten)]
    selection: Selection,
}

/// Amounts by stack and label, in a stable order.
pub struct Profile {
    /// Whether the amounts are counts of samples, and not nanoseconds.
    pub counts: bool,
    pub period: (i64, i64),
    pub amounts: Vec<(LabelledStack, u64)>,
}

type LabelledStack = (Stack, Option<Arc<str>>);
type Amounts = HashMap<LabelledStack, u64>;

fn add(amounts: &mut Amounts, stack: Stack, label: Option<Arc<str>>, amount: u64) {
    let stack = if stack.is_empty() { [Arc::new(asprof_jfr::Frame::new("", "(no stack)"))].into() } else { stack };
    let sum = amounts.entry((stack, label)).or_default();
    *sum = sum.saturating_add(amount);
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let name = arguments.output.as_ref().map(|path| path.to_string_lossy()).unwrap_or_default();
    if arguments.format.is_none() && [".svg", ".html"].iter().any(|end| name.ends_with(end)) {
        usage_error("export writes folded stacks or pprof; for a flame graph, use `report --html`");
    }
    let by_name =
        if [".pprof", ".pb.gz", ".pb"].iter().any(|end| name.ends_with(end)) { Format::Pprof } else { Format::Folded };
    let format = arguments.format.unwrap_or(by_name);
    if format == Format::Pprof && arguments.output.is_none() && io::stdout().is_terminal() {
        usage_error("pprof is binary; name a file with -o, or pipe it");
    }
    let mut amounts = Amounts::default();
    let period = if arguments.all_samples {
        add_samples(&arguments.selection, &mut amounts)?
    } else {
        add_polls(&mut arguments.selection, &mut amounts)?
    };
    let mut profile = Profile { counts: arguments.all_samples, period, amounts: amounts.into_iter().collect() };
    profile.amounts.sort_unstable();
    output::save(arguments.output.as_deref(), |out| match format {
        Format::Folded => write_folded(out, &profile),
        Format::Pprof => pprof::write(out, &profile),
    })
}

fn add_polls(selection: &mut Selection, amounts: &mut Amounts) -> Result<(i64, i64)> {
    let options = Options { min_ns: input::nanos(selection.inputs.take_min()), ..Options::default() };
    let polls = Polls::read(&selection.inputs, &selection.filter, options)?;
    for poll in polls.findings.polls.iter().filter(|poll| !poll.excused) {
        for (stack, nanos) in blamed_stacks(poll) {
            add(amounts, stack, poll.label.clone(), nanos);
        }
    }
    if amounts.is_empty() {
        polls.explain_emptiness();
        output::say("note", "The export is empty. --all-samples exports the samples outside polls too.");
    }
    Ok(polls.findings.coverage.period.unwrap_or_default())
}

/// The poll's stacks, with shares that add up to the time for which it is blamed. Without any, one empty stack.
pub fn blamed_stacks(poll: &Poll) -> Vec<(Stack, u64)> {
    let stacks = poll.stacks();
    let total: u128 = stacks.iter().map(|&(_, nanos)| u128::from(nanos)).sum();
    if total == 0 {
        return vec![(stacks.first().map(|&(stack, _)| stack.clone()).unwrap_or_default(), poll.blamed_ns())];
    }
    stacks
        .into_iter()
        .map(|(stack, nanos)| (stack.clone(), (u128::from(nanos) * u128::from(poll.blamed_ns()) / total) as u64))
        .collect()
}

fn add_samples(Selection { inputs, filter }: &Selection, amounts: &mut Amounts) -> Result<(i64, i64)> {
    filter.validate();
    let mut period = (i64::MAX, i64::MIN);
    input::read(inputs, |chunk| {
        let end = chunk.start_unix_ns().saturating_add_unsigned(input::nanos(chunk.duration()));
        period = (period.0.min(chunk.start_unix_ns()), period.1.max(end));
        let mut counts: HashMap<StackId, u64> = HashMap::default();
        let counted = chunk.samples().try_for_each(|sample| {
            let sample = sample?;
            if filter.keeps_event(chunk, sample.ticks, sample.thread_id) {
                *counts.entry(sample.stack).or_default() += u64::from(sample.count);
            }
            Ok::<(), asprof_jfr::Error>(())
        });
        let mut stacks = chunk.stacks();
        for (stack, count) in counts {
            add(amounts, stacks.get(stack)?, None, count);
        }
        Ok(counted?)
    })?;
    if amounts.is_empty() {
        output::say("note", "The export is empty: the recording holds no samples that the filters select.");
    }
    Ok(period)
}

fn write_folded(out: &mut dyn Write, profile: &Profile) -> io::Result<()> {
    // The format has no labels, and no escape for its separator.
    for same_stack in profile.amounts.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
        let names: Vec<String> =
            same_stack[0].0.0.iter().rev().map(|frame| printable(frame.symbol()).replace(';', ",")).collect();
        let amount = same_stack.iter().fold(0u64, |sum, (_, amount)| sum.saturating_add(*amount));
        writeln!(out, "{} {}", names.join(";"), if profile.counts { amount } else { amount.div_ceil(1000) })?;
    }
    Ok(())
}
