//! `awaits`: where the time went that tasks and requests spent waiting.

use crate::model::ProfileJson;
use crate::output;
use crate::read::filter::Filter;
use crate::read::reading::Reading;
use crate::read::sources::Inputs;
use crate::render::terminal;
use anyhow::{Result, bail};
use pollcatch_analysis::text::{Nanos, printable};
use pollcatch_read::Options;
use serde::Serialize;

/// How many of each label's slowest requests are shown as text.
const SLOWEST_SHOWN: usize = 3;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// How many awaits, and how many labels, to show as text
    #[arg(long, default_value_t = 20, value_name = "N")]
    top: usize,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Serialize)]
struct AwaitsJson {
    recorded_ns: u64,
    #[serde(flatten)]
    profile: ProfileJson,
    notes: Vec<String>,
}

/// Reads the waits alone. It fails if they were not all counted.
pub fn read(inputs: &Inputs, filter: &Filter, own: &[String]) -> Result<Reading> {
    if !filter.keeps_waits() {
        output::usage_error("a wait has no thread; leave out --thread");
    }
    let reading =
        Reading::with_own(inputs, filter, Options { min_ns: u64::MAX, ..Options::default() }, own, |_| Ok(()), drop)?;
    match reading.no_profile() {
        Some(reason) => bail!("{reason}"),
        None => Ok(reading),
    }
}

pub fn run(Arguments { json, top, own, inputs, filter }: Arguments) -> Result<()> {
    let reading = read(&inputs, &filter, &own)?;
    let observed = reading.observe(Default::default());
    let mut notes = reading.coverage.blind_spots();
    notes.extend(reading.waits.explain_hidden());
    notes.extend(reading.waits.limits.iter().map(|limit| limit.explain().into()));
    let awaits = AwaitsJson { recorded_ns: observed.period_ns, profile: (&observed).into(), notes };
    if json {
        return output::print(|out| output::json_line(out, &awaits));
    }
    output::print_styled(|out| {
        let none = if awaits.profile.awaits.is_empty() { " No task waited." } else { "" };
        writeln!(out, "{} recorded.{none}", Nanos(awaits.recorded_ns))?;
        for note in &awaits.notes {
            writeln!(out, "{}", printable(note))?;
        }
        terminal::write_profile(out, &awaits.profile, top, SLOWEST_SHOWN)
    })
}
