//! One entry of the ranked list, in words.

use pollcatch_analysis::findings::words::Wording;
use pollcatch_analysis::findings::{Finding, Observed};
use pollcatch_analysis::frames::StackLine;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct FindingJson {
    kind: &'static str,
    /// Its place in the report's `causes`, `waits` or `awaits`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    pub id: String,
    pub alarm: bool,
    pub headline: String,
    /// The text of the line at fault, if the file is at hand.
    #[serde(skip)]
    pub source: Option<String>,
    pub figures: Option<String>,
    pub details: Vec<String>,
    #[serde(skip)]
    pub stack: Vec<StackLine>,
    pub advice: Option<&'static str>,
}

fn index_in<T>(all: &[T], item: &T) -> Option<usize> {
    all.iter().position(|other| std::ptr::eq(other, item))
}

impl FindingJson {
    pub fn new(finding: &Finding<'_>, wording: Wording, observed: &Observed, source: Option<String>) -> FindingJson {
        let index = match finding {
            Finding::LongPolls(cause) => index_in(&observed.polls.causes, cause),
            Finding::Waits(evidence) => index_in(&observed.waits, evidence),
            Finding::SlowAwait(slow) => index_in(&observed.awaits, slow.total),
            Finding::Proven(_) | Finding::Unpolled(_) | Finding::Busy(_) | Finding::LackOfCpu(_) => None,
        };
        let Wording { headline, figures, details, stack, advice, .. } = wording;
        let (kind, id, alarm) = (finding.key(), finding.id(), finding.is_alarm());
        FindingJson { kind, index, id, alarm, headline, source, figures, details, stack, advice }
    }
}
