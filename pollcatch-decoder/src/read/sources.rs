//! The arguments that say what to read.

use crate::output::usage_error;
use crate::read::filter::Filter;
use clap::Args;
use pollcatch_analysis::text::parse_duration;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, Args)]
pub struct Inputs {
    /// Recordings: files (plain, gzip or zip), folders, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Name a stripped program's frames from this binary, debug file or folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    pub debug: Vec<PathBuf>,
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

impl Inputs {
    pub fn one(path: &std::path::Path, debug: &[PathBuf]) -> Inputs {
        Inputs { files: vec![path.into()], debug: debug.into(), zip: false }
    }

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
