//! `report`: every finding, ranked.

use crate::model::Report;
use crate::read::input;
use crate::read::reading::Reading;
use crate::read::samples::Samples;
use crate::read::sources::Selection;
use crate::render::destination::Destination;
use crate::render::page::{self, Timeline};
use crate::render::terminal;
use anyhow::Result;
use pollcatch_analysis::causes::Ranking;
use pollcatch_analysis::findings;
use pollcatch_read::Options;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    destination: Destination,
    /// How many findings to show as text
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
    arguments.destination.claim_page(&mut inputs.files);
    let options = Options { min_ns: input::nanos(inputs.take_min()), ..Options::default() };
    let (mut ranking, mut timeline, mut samples) =
        (Ranking::new(&arguments.own), Timeline::default(), Samples::default());
    let reading = Reading::with_own(
        inputs,
        filter,
        options,
        &arguments.own,
        |(chunk, coverage)| if coverage.saw_polls() { Ok(()) } else { samples.add_chunk(chunk, filter) },
        |poll| {
            let (verdict, parts) = ranking.add(&poll);
            if arguments.destination.is_page() {
                timeline.add(&poll, verdict, &parts);
            }
        },
    )?;
    let observed = reading.observe(ranking.finish());
    let hottest = if reading.coverage.saw_polls() { Vec::new() } else { samples.hottest() };
    let report = Report::new(&reading, &observed, &findings::rank(&observed, &reading.coverage), hottest);
    arguments.destination.write(
        &report,
        |out| page::write_report(out, &report, &observed.polls, &reading.coverage, timeline, &arguments.own),
        |out| terminal::write_report(out, &report, arguments.top),
    )
}
