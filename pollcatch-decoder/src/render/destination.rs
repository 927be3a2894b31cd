//! Where a report or a diff goes, and whether as text, JSON or a page.

use crate::output;
use anyhow::Result;
use serde::Serialize;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Destination {
    /// Print one JSON object; the default for a file named *.json
    #[arg(long, conflicts_with = "html")]
    json: bool,
    /// Write one self-contained page; the default for a file named *.html
    #[arg(long)]
    html: bool,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn ends_in(file: &Path, ending: &str) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(ending))
}

fn names_page(file: &Path) -> bool {
    ends_in(file, "html") || ends_in(file, "htm")
}

impl Destination {
    pub fn is_page(&self) -> bool {
        self.html || !self.json && self.output.as_deref().is_some_and(names_page)
    }

    /// Takes the page's name from among the inputs, since `--html report.html` can mean nothing else.
    pub fn claim_page(&mut self, inputs: &mut Vec<PathBuf>) {
        if self.html && self.output.is_none() {
            self.output = inputs.iter().position(|file| names_page(file)).map(|index| inputs.remove(index));
        }
    }

    pub fn write(
        &self,
        json: &impl Serialize,
        page: impl FnOnce(&mut dyn Write) -> io::Result<()>,
        text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        match self.output.as_deref() {
            file if self.json || !self.html && file.is_some_and(|file| ends_in(file, "json")) => {
                output::save(file, |out| output::json_line(out, json))
            }
            file if self.is_page() => output::save(file, page),
            file => output::save_styled(file, text),
        }
    }
}
