//! `report`: the causes of long polls, ranked.

use super::profile::Samples;
use crate::model::Report;
use crate::page::{self, Timeline};
use crate::polls::Reading;
use crate::sources::Selection;
use crate::{input, output, terminal};
use anyhow::Result;
use pollcatch_report::Options;
use pollcatch_report::causes::Ranking;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long, conflicts_with = "html")]
    json: bool,
    /// Write one self-contained page, with a timeline and a flame graph; the default for a file named *.html
    #[arg(long)]
    html: bool,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many causes to show as text
    #[arg(long, default_value_t = 10, value_name = "N")]
    top: usize,
    /// Count this crate as the program's own, so that its functions lead; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let Selection { inputs, filter } = &mut arguments.selection;
    arguments.html |= !arguments.json && arguments.output.as_deref().is_some_and(output::is_page);
    if arguments.html && arguments.output.is_none() {
        // `--html report.html` can mean nothing else.
        let page = inputs.files.iter().position(|file| output::is_page(file));
        arguments.output = page.map(|index| inputs.files.remove(index));
    }
    let options = Options { min_ns: input::nanos(inputs.take_min()), ..Options::default() };
    let (mut ranking, mut timeline, mut samples) =
        (Ranking::new(&arguments.own), Timeline::default(), Samples::default());
    let reading = Reading::of(
        inputs,
        filter,
        options,
        |(chunk, coverage)| if coverage.saw_polls() { Ok(()) } else { samples.add_chunk(chunk, filter) },
        |poll| {
            let (verdict, parts) = ranking.add(&poll);
            if arguments.html {
                timeline.add(&poll, verdict, &parts);
            }
        },
    )?;
    let summary = ranking.finish();
    let hottest = if reading.coverage.saw_polls() { Vec::new() } else { samples.hottest() };
    let (report, file) = (Report::new(&reading, &summary, &arguments.own, hottest), arguments.output.as_deref());
    if arguments.json {
        output::save(file, |out| output::json_line(out, &report))
    } else if arguments.html {
        output::save(file, |out| page::write_report(out, &report, &summary, timeline, &arguments.own))
    } else {
        output::save_styled(file, |out| terminal::write_report(out, &report, arguments.top))
    }
}
