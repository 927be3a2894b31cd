//! One entry of the ranked list, in words.

use pollcatch_analysis::Occurrence;
use pollcatch_analysis::findings::words::{Setting, Wording};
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
    /// Up to 64, the longest first.
    occurrences: Vec<OccurrenceJson>,
}

#[derive(Clone, Debug, Serialize)]
struct OccurrenceJson {
    /// `None` if all the recordings are of one process.
    process: Option<String>,
    start_unix_ns: i64,
    duration_ns: u64,
}

fn index_in<T>(all: &[T], item: &T) -> Option<usize> {
    all.iter().position(|other| std::ptr::eq(other, item))
}

impl FindingJson {
    pub fn new(
        finding: &Finding<'_>,
        setting: &Setting<'_>,
        observed: &Observed,
        source: Option<String>,
    ) -> FindingJson {
        let index = match finding {
            Finding::LongPolls(cause) => index_in(&observed.polls.causes, cause),
            Finding::Waits(evidence) => index_in(&observed.waits, evidence),
            Finding::SlowAwait(slow) => index_in(&observed.awaits, slow.total),
            Finding::Redial(total) => index_in(&observed.awaits, total),
            Finding::Proven(_) | Finding::Unpolled(_) | Finding::Busy(_) | Finding::LackOfCpu(_) => None,
        };
        let Wording { headline, figures, details, stack, advice, .. } = finding.wording(setting);
        let (kind, id, alarm) = (finding.key(), finding.id(), finding.is_alarm());
        let occurrence = |it: &Occurrence| OccurrenceJson {
            process: setting.coverage.process_name(it.run),
            start_unix_ns: it.end_unix_ns.saturating_sub_unsigned(it.length_ns),
            duration_ns: it.length_ns,
        };
        let occurrences = finding.seen().longest.iter().map(occurrence).collect();
        FindingJson { kind, index, id, alarm, headline, source, figures, details, stack, advice, occurrences }
    }
}
