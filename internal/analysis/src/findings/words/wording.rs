//! The parts that every finding's text has.

use crate::coverage::Coverage;
use crate::frames::StackLine;
use crate::tally::Lengths;
use crate::text::Nanos;

/// What a wording needs to know beside the finding.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    /// More crates that count as the program's own.
    pub own: &'a [String],
    pub coverage: &'a Coverage,
    /// The time of all the long polls.
    pub long_poll_ns: u64,
    pub period_ns: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Wording {
    pub headline: String,
    /// The main figures, if the headline lacks them.
    pub figures: Option<String>,
    pub details: Vec<String>,
    pub stack: Vec<StackLine>,
    /// What it cost, in sentences that can stand under "Change first".
    pub cost: Vec<String>,
    /// `None` where no fix is known.
    pub advice: Option<&'static str>,
}

/// "p50 1.00 ms, p99 2.00 ms, longest 3.00 ms"
pub(super) fn spread(lengths: &Lengths) -> String {
    let found = lengths.percentiles().unwrap_or_default();
    format!("p50 {}, p99 {}, longest {}", Nanos(found.p50), Nanos(found.p99), Nanos(found.max))
}
