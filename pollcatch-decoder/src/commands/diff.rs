//! `diff`: what has changed between two recordings.

use crate::model::{Diff, Side};
use crate::read::filter::Filter;
use crate::read::reading::Reading;
use crate::read::sources::Inputs;
use crate::render::destination::Destination;
use crate::render::{page, terminal};
use anyhow::{Result, ensure};
use pollcatch_analysis::causes::Ranking;
use pollcatch_read::Options;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The recording from before: a file or a folder
    old: PathBuf,
    /// The recording from after
    new: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    /// Name a stripped program's frames from this binary, debug file or folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    debug: Vec<PathBuf>,
}

/// Reads one set of recordings into the ranking.
pub fn side(inputs: &Inputs, filter: &Filter, mut ranking: Ranking) -> Result<Side> {
    let options = Options { min_ns: ranking.limit_ns.unwrap_or(0), ..Options::default() };
    let reading = Reading::with_own(
        inputs,
        filter,
        options,
        &ranking.places.own.clone(),
        |_| Ok(()),
        |poll| _ = ranking.add(&poll),
    )?;
    Ok(Side { observed: reading.observe(ranking.finish()), reading })
}

pub fn run(Arguments { old, new, destination, own, debug }: Arguments) -> Result<()> {
    let read = |path: &PathBuf| {
        let side = side(&Inputs::one(path, &debug), &Filter::default(), Ranking::new(&own))?;
        ensure!(
            side.reading.coverage.saw_polls(),
            "{}: no polls were seen, so there is nothing to compare",
            path.display()
        );
        Ok(side)
    };
    let mut diff = Diff::new(&read(&old)?, &read(&new)?);
    diff.header.insert(0, format!("Old: {}. New: {}.", old.display(), new.display()));
    destination.write(&diff, |out| page::write_diff(out, &diff), |out| terminal::write_diff(out, &diff))
}
