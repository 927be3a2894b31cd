//! `tasks`: where tasks were parked at the recording's end.

use crate::model::ParkedJson;
use crate::output;
use crate::read::filter::Filter;
use crate::read::reading::Reading;
use crate::read::sources::Inputs;
use crate::render::terminal;
use anyhow::{Result, bail};
use pollcatch_read::Options;
use serde::Serialize;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Serialize)]
struct TasksJson {
    time: String,
    unix_ns: i64,
    tasks: u64,
    parked_tasks: u64,
    parked: Vec<ParkedJson>,
    notes: Vec<String>,
}

pub fn run(Arguments { json, own, inputs, filter }: Arguments) -> Result<()> {
    if !filter.keeps_waits() {
        output::usage_error("a parked task has no thread; leave out --thread");
    }
    let reading = Reading::with_own(
        &inputs,
        &filter,
        Options { min_ns: u64::MAX, ..Options::default() },
        &own,
        |_| Ok(()),
        drop,
    )?;
    let Some(unix_ns) = reading.waits.latest_unix_ns() else { bail!("{}", reading.no_awaits().unwrap_or_default()) };
    let mut listing = reading.waits.listing();
    listing.notes.extend(reading.coverage.blind_spots().into_iter().chain(reading.unseen_awaits()));
    let (time, parked) = (output::utc(unix_ns, 3), ParkedJson::all(&listing, &reading.coverage).collect());
    let tasks = TasksJson {
        time,
        unix_ns,
        tasks: listing.tasks,
        parked_tasks: listing.parked,
        parked,
        notes: listing.notes.clone(),
    };
    output::print(|out| {
        if json {
            return output::json_line(out, &tasks);
        }
        writeln!(out, "At {} UTC: {}", output::date(unix_ns), listing.headline())?;
        terminal::write_parked(out, &tasks.notes, &tasks.parked)
    })
}
