//! `futures`: profiled futures, by label.

use crate::filter::Filter;
use crate::sources::Inputs;
use crate::{input, output};
use anstyle::Style;
use anyhow::Result;
use pollcatch_analysis::text::{Nanos, counted, printable};
use pollcatch_analysis::{Percentiles, frames};
use pollcatch_read::{FutureRow, FutureTable};
use pollcatch_stacks::symbols;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::{self, Write};

const HEADING: Style = Style::new().bold();

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print one JSON object a line, for each label
    #[arg(long)]
    json: bool,
    /// How many sampled stacks to show for each label; JSON always has them all
    #[arg(long, default_value_t = 3, value_name = "N")]
    stacks: usize,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(Arguments { json, stacks, inputs, filter }: Arguments) -> Result<()> {
    filter.validate();
    let mut table = FutureTable::default();
    input::read(&inputs, |chunk| {
        let name = |thread: u64| chunk.thread_name(thread).map(|name| &**name);
        Ok(table.add_chunk(chunk, |thread, unix_ns, label| {
            filter.keeps((unix_ns, unix_ns), thread, name(thread), Some(label))
        })?)
    })?;
    let mut debug = symbols::DebugFiles::new(&inputs.debug);
    let (rows, lost) = table.finish(|poll| debug.name_stacks(poll.stacks_mut()));
    debug.problems().iter().for_each(|problem| output::say("warning", problem));
    if lost > 0 {
        output::say("warning", &format!("the events of {lost} futures were lost, during a flush or under contention"));
    }
    if rows.is_empty() {
        output::say("note", "No profiled future ended during the recording. Wrap one with `.profile(\"label\")`.");
    }
    output::print_styled(|out| {
        rows.iter()
            .try_for_each(|row| if json { output::json_line(out, &to_json(row)) } else { write_row(out, row, stacks) })
    })
}

fn write_row(out: &mut dyn Write, row: &FutureRow, stacks: usize) -> io::Result<()> {
    let [completed, cancelled, panicked] = row.outcomes;
    writeln!(
        out,
        "{HEADING}{}{HEADING:#}: {completed} completed, {cancelled} cancelled, {panicked} panicked",
        printable(&row.label)
    )?;
    writeln!(out, "  {:<16}{:>12}{:>12}{:>12}{:>12}", "", "p50", "p99", "max", "sum")?;
    let mut line = |name: &str, values: &Percentiles, show: fn(u64) -> String| {
        let [p50, p99, max, sum] = [values.p50, values.p99, values.max, values.total].map(show);
        writeln!(out, "  {:<16}{p50:>12}{p99:>12}{max:>12}{sum:>12}", printable(name))
    };
    for (name, nanos) in &row.times {
        nanos.iter().try_for_each(|nanos| line(&name.replace('_', " "), nanos, |nanos| Nanos(nanos).to_string()))?;
    }
    let counts =
        row.polls.iter().map(|polls| ("polls", polls)).chain(row.values.iter().map(|(name, values)| (&**name, values)));
    counts.into_iter().try_for_each(|(name, values)| line(name, values, |count| count.to_string()))?;

    // Stacks that read the same once folded are one.
    let mut folded: Vec<(Vec<String>, u64)> = row
        .stacks
        .iter()
        .map(|(stack, count)| (frames::folded(stack, frames::culprit(stack, &[]).map(|(place, _)| place), &[]), *count))
        .collect();
    folded.sort_unstable();
    let mut merged: Vec<(&[String], u64)> = folded
        .chunk_by(|a, b| a.0 == b.0)
        .map(|same| (&same[0].0[..], same.iter().map(|(_, count)| count).sum()))
        .collect();
    merged.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    for (lines, count) in merged.into_iter().take(stacks) {
        writeln!(out, "  {} inside its polls:", counted(count, "sample"))?;
        lines.iter().try_for_each(|line| writeln!(out, "    {}", printable(line)))?;
    }
    writeln!(out)
}

#[derive(Serialize)]
struct Spread {
    p50: u64,
    p99: u64,
    max: u64,
    sum: u64,
}

#[derive(Serialize)]
struct Sampled {
    count: u64,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

#[derive(Serialize)]
struct RowJson<'a> {
    label: &'a str,
    completed: u64,
    cancelled: u64,
    panicked: u64,
    polls: Option<Spread>,
    /// Each time, as `NAME_ns`.
    #[serde(flatten)]
    times: BTreeMap<String, Option<Spread>>,
    probes: BTreeMap<&'a str, Spread>,
    samples: Vec<Sampled>,
}

fn to_json(row: &FutureRow) -> RowJson<'_> {
    let spread = |values: &Percentiles| Spread { p50: values.p50, p99: values.p99, max: values.max, sum: values.total };
    let sampled = |(stack, count): &(_, u64)| Sampled {
        count: *count,
        frames: output::frames(stack),
        lines: output::lines(stack),
    };
    let [completed, cancelled, panicked] = row.outcomes;
    RowJson {
        label: &row.label,
        completed,
        cancelled,
        panicked,
        polls: row.polls.as_ref().map(spread),
        times: row.times.iter().map(|(name, nanos)| (format!("{name}_ns"), nanos.as_ref().map(spread))).collect(),
        probes: row.values.iter().map(|(name, values)| (&**name, spread(values))).collect(),
        samples: row.stacks.iter().map(sampled).collect(),
    }
}
