//! The subcommands, and the reading of polls that most of them share.

pub mod check;
pub mod events;
pub mod export;
pub mod futures;
mod html;
pub mod longpolls;
pub mod nativemem;
mod pprof;
pub mod report;

use crate::cli::Inputs;
use crate::filter::Filter;
use crate::input::{self, Gaps};
use crate::output;
use anyhow::Result;
use pollcatch_report::text::Nanos;
use pollcatch_report::{Analysis, Findings, Options, symbols};
use std::time::Duration;

const STRIPPED: &str = "function names are missing, because the program's binary was stripped or could not be read; \
                        build it with `strip = \"debuginfo\"` or `strip = false`";

/// The selected polls, and all that is known of what they leave out.
pub struct Polls {
    pub findings: Findings,
    pub gaps: Gaps,
    /// How many polls the filters dropped.
    pub left_out: usize,
    min_ns: u64,
    filtered: bool,
}

impl Polls {
    /// Reads them, and warns of anything that is missing.
    pub fn read(inputs: &Inputs, filter: &Filter, options: Options) -> Result<Polls> {
        filter.validate();
        let min_ns = options.min_ns;
        let mut analysis = Analysis::new(options);
        let mut gaps = input::read(inputs, |chunk| Ok(analysis.add_chunk(chunk)?))?;
        let mut findings = analysis.finish();
        let left_out = findings.polls.extract_if(.., |poll| !filter.keeps_poll(poll)).count();
        findings.loose_samples.retain(|sample| filter.keeps_poll(sample));

        let mut warnings = findings.coverage.losses();
        if findings
            .polls
            .iter()
            .filter_map(|poll| poll.samples.first())
            .any(|sample| symbols::is_stripped(&sample.stack))
        {
            warnings.push(STRIPPED.into());
        }
        warnings.iter().for_each(|warning| output::say("warning", warning));
        gaps.warnings.append(&mut warnings);
        Ok(Polls { findings, gaps, left_out, min_ns, filtered: filter.is_set() })
    }

    /// What to say if there are none. It never claims that none were long unless polls were seen.
    pub fn none_found(&self) -> Option<String> {
        let coverage = &self.findings.coverage;
        let least = Nanos(self.min_ns.max(coverage.threshold_ns.unwrap_or(0)));
        let kind = if coverage.caught_any() { "poll" } else { "recorded poll" };
        let scope = if self.filtered { " that the filters select" } else { "" };
        coverage.saw_polls().then(|| format!("No {kind}{scope} took {least} or more."))
    }

    /// For a command whose output cannot say why it is empty.
    pub fn explain_emptiness(&self) {
        let level = if self.findings.coverage.saw_polls() { "note" } else { "warning" };
        self.none_found()
            .into_iter()
            .chain(self.findings.coverage.summary())
            .for_each(|line| output::say(level, &line));
    }
}

pub fn duration(inputs: &Inputs) -> Result<()> {
    let mut total = Duration::ZERO;
    input::read(inputs, |chunk| {
        total = total.saturating_add(chunk.duration());
        Ok(())
    })?;
    output::print(|out| writeln!(out, "{}", (total.as_nanos() as f64 / 1e3).round() / 1e6))
}
