//! `dump`: what every task of a process or a core file waits for.

use crate::model::dump::DumpJson;
use crate::output;
use crate::render::terminal;
use anyhow::Result;
use pollcatch_inspect::DumpSource;
use pollcatch_inspect::words::DumpText;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// A running process's id, or a core file; write ./NAME for a file whose name is a number
    #[arg(value_name = "PID|CORE")]
    source: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Take types and lines from this binary, debug file or folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    debug: Vec<PathBuf>,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
}

pub fn run(Arguments { source, json, debug, own }: Arguments) -> Result<()> {
    let source = match source.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(id) => DumpSource::Process(id),
        None => DumpSource::Core(source),
    };
    let dump = pollcatch_inspect::dump(&source, &debug, &own).map_err(anyhow::Error::msg)?;
    if json {
        return output::print(|out| output::json_line(out, &DumpJson::new(&dump)));
    }
    output::print_styled(|out| terminal::write_dump(out, &DumpText::new(&dump, &own)))
}
