//! `futures`: profiled futures, by label.

use crate::model::PlaceJson;
use crate::output;
use crate::read::filter::Filter;
use crate::read::input;
use crate::read::sources::Inputs;
use anstyle::Style;
use anyhow::Result;
use pollcatch_analysis::text::{Nanos, counted, printable};
use pollcatch_analysis::waits::{Place, Waits};
use pollcatch_analysis::{Lengths, Percentiles, frames};
use pollcatch_read::{Analysis, FutureRow, FutureTable, Options};
use pollcatch_stacks::symbols;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::{self, Write};

const HEADING: Style = Style::new().bold();
/// The most awaits that are shown as text for each label.
const MAX_AWAITS: usize = 5;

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
    let options = Options { min_ns: u64::MAX, ..Options::default() };
    let mut analysis = Analysis::new(options);
    input::read(&inputs, |chunk| {
        analysis.add_chunk(chunk)?;
        let name = |thread: u64| chunk.thread_name(thread).map(|name| &**name);
        Ok(table.add_chunk(chunk, |thread, unix_ns, label| {
            filter.keeps((unix_ns, unix_ns), thread, name(thread), Some(label))
        })?)
    })?;
    let mut debug = symbols::DebugFiles::new(&inputs.debug);
    let mut waits = Waits::default();
    for mut snapshot in analysis.finish().snapshots {
        if filter.keeps_waits() && filter.keeps_time((snapshot.unix_ns, snapshot.unix_ns)) {
            debug.name_stacks(snapshot.stacks_mut());
            waits.add(snapshot);
        }
    }
    let (rows, lost) = table.finish(|poll| debug.name_stacks(poll.stacks_mut()));
    for problem in debug.problems().iter() {
        output::say("warning", problem);
    }
    if lost > 0 {
        output::say("warning", &format!("the events of {lost} futures were lost, during a flush or under contention"));
    }
    if rows.is_empty() {
        output::say("note", "No profiled future ended during the recording. Wrap one with `.profile(\"label\")`.");
    }
    output::print_styled(|out| {
        for row in &rows {
            let awaits = waits.profile.profiled(&row.label);
            if json {
                output::json_line(out, &to_json(row, &awaits))?;
            } else {
                write_row(out, row, &awaits, stacks)?;
            }
        }
        Ok(())
    })
}

fn write_row(out: &mut dyn Write, row: &FutureRow, awaits: &[(&Place, &Lengths)], stacks: usize) -> io::Result<()> {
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
        for nanos in nanos.iter() {
            line(&name.replace('_', " "), nanos, |nanos| Nanos(nanos).to_string())?;
        }
    }
    let counts =
        row.polls.iter().map(|polls| ("polls", polls)).chain(row.values.iter().map(|(name, values)| (&**name, values)));
    for (name, values) in counts {
        line(name, values, |count| count.to_string())?;
    }

    for (place, lengths) in awaits.iter().take(MAX_AWAITS) {
        writeln!(
            out,
            "  {} waited {} at {}",
            counted(lengths.count, "future"),
            Nanos(lengths.total),
            printable(&place.to_string())
        )?;
    }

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
        for line in lines.iter() {
            writeln!(out, "    {}", printable(line))?;
        }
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
    awaits: Vec<FutureAwait>,
}

#[derive(Serialize)]
struct FutureAwait {
    #[serde(flatten)]
    place: PlaceJson,
    /// How many of the futures waited there.
    futures: u64,
    total_ns: u64,
}

fn to_json<'a>(row: &'a FutureRow, awaits: &[(&Place, &Lengths)]) -> RowJson<'a> {
    let waited = |&(place, lengths): &(&Place, &Lengths)| FutureAwait {
        place: place.into(),
        futures: lengths.count,
        total_ns: lengths.total,
    };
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
        awaits: awaits.iter().map(waited).collect(),
        samples: row.stacks.iter().map(sampled).collect(),
    }
}
