//! The command line.

use crate::commands::{check, events, export, futures, longpolls, nativemem, report};
use crate::filter::Filter;
use clap::error::ErrorKind;
use clap::{Args, Parser, Subcommand};
use pollcatch_report::text::parse_duration;
use std::path::PathBuf;
use std::time::Duration;

const ABOUT: &str = "\
Names the functions that block a Tokio runtime, from JFR recordings.

Examples:
  pollcatch-decoder report recordings/                      what to fix first
  pollcatch-decoder report app.jfr --html -o report.html    the same, as a page
  pollcatch-decoder longpolls app.jfr 50ms                  each poll of 50 ms or more
  pollcatch-decoder check app.jfr --max 20ms                a gate for CI

Exit status: 0 done, 1 error, 2 usage, 3 a check that failed.";

#[derive(Debug, Parser)]
#[command(version, about = ABOUT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Rank the causes of long polls by the time lost to each
    Report(report::Arguments),
    /// List each long poll with its stack
    Longpolls(longpolls::Arguments),
    /// Fail, with status 3, if any poll was too long
    Check(check::Arguments),
    /// Write the time inside long polls as folded stacks or pprof
    Export(export::Arguments),
    /// Tabulate profiled futures by label
    Futures(futures::Arguments),
    /// List custom events
    Events(events::Arguments),
    /// List native allocations or frees
    Nativemem(nativemem::Arguments),
    /// Print the seconds recorded
    Duration(Inputs),
}

#[derive(Debug, Args)]
pub struct Inputs {
    /// Recordings: files (plain, gzip or zip), folders, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Accepted for older scripts; archives are known by their content
    #[arg(long)]
    zip: bool,
}

/// The polls that a command is about.
#[derive(Debug, Args)]
#[command(mut_arg("files", |files| files.help(FILES_AND_MIN)))]
pub struct Selection {
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub filter: Filter,
}

const FILES_AND_MIN: &str = "Recordings: files (plain, gzip or zip), folders, or - for standard input. A last argument \
                             such as 5ms is the least length of a poll";

pub fn usage_error(message: impl std::fmt::Display) -> ! {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

impl Inputs {
    /// Takes the last argument as MIN, if it is a duration and no such file exists.
    pub fn take_min(&mut self) -> Duration {
        let word = |index: usize| self.files.get(index).filter(|path| !path.exists()).and_then(|path| path.to_str());
        let is_numeric = |text: &&str| text.trim_start().starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let last = self.files.len().saturating_sub(1);
        // Unquoted, `5 ms` is two arguments.
        let number = last.checked_sub(1).and_then(word).filter(|number| number.parse::<f64>().is_ok());
        let (text, words) = match (number, word(last)) {
            (Some(number), Some(unit)) => (format!("{number} {unit}"), 2),
            (None, Some(text)) if is_numeric(&text) => (text.into(), 1),
            _ => return Duration::ZERO,
        };
        let min = match parse_duration(&text) {
            Ok(min) => min,
            // A missing file gets its own error later.
            Err(_) if ["/", ".jfr", ".gz", ".zip"].iter().any(|sign| text.contains(sign)) => return Duration::ZERO,
            Err(problem) => usage_error(problem),
        };
        self.files.truncate(self.files.len() - words);
        if self.files.is_empty() {
            usage_error("name a recording before the duration, or - for standard input");
        }
        min
    }
}
