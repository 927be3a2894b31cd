//! A report as the rows that `top` lists.

use crate::model::{AwaitJson, FindingJson, Report};

/// The rows of awaits, which come last. `awaits` lists them all.
const MAX_AWAITS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RowKind {
    Stuck,
    Finding,
    Requests,
    Parked,
    Await,
}

#[derive(Clone, Debug)]
pub(super) struct TopRow {
    pub(super) kind: RowKind,
    /// The same from one report to the next.
    pub(super) id: String,
    pub(super) line: String,
    /// What opening it shows.
    pub(super) details: Vec<String>,
}

fn finding(finding: &FindingJson) -> TopRow {
    let line = match &finding.figures {
        Some(figures) => format!("{}: {figures}", finding.headline),
        None => finding.headline.clone(),
    };
    let stack = finding.stack.iter().map(ToString::to_string);
    let details =
        finding.details.iter().cloned().chain(stack).chain(finding.advice.map(|advice| format!("fix: {advice}")));
    TopRow { kind: RowKind::Finding, id: finding.id.clone(), line, details: details.collect() }
}

fn waiting(total: &AwaitJson) -> TopRow {
    let details = total.text[1..].iter().cloned().chain([String::new()]).chain(total.frames.iter().cloned()).collect();
    TopRow { kind: RowKind::Await, id: format!("{} {}", total.id, total.place), line: total.text[0].clone(), details }
}

pub(super) fn of(report: &Report) -> Vec<TopRow> {
    let row = |kind: RowKind, id: String, text: &[String]| TopRow {
        kind,
        id,
        line: text[0].clone(),
        details: text[1..].into(),
    };
    // A poll that is merely under way is among the causes.
    let stuck = report.stuck.iter().filter(|stuck| stuck.duration_ns >= pollcatch_format::STUCK_NS).map(|stuck| {
        let line = format!("stuck: {}", stuck.text[..stuck.text.len().min(2)].join(", in "));
        TopRow { line, ..row(RowKind::Stuck, format!("thread {}", stuck.thread_id), &stuck.text) }
    });
    let requests = report.profile.requests.iter().map(|label| TopRow {
        kind: RowKind::Requests,
        id: format!("label {}", label.label),
        line: label.headline.clone(),
        details: label.slowest.iter().flat_map(|request| request.text.clone()).collect(),
    });
    let awaits = report.profile.awaits.iter().filter(|total| total.own).take(MAX_AWAITS).map(waiting);
    let parked = report.parked.iter().map(|parked| {
        let details = parked
            .frames
            .iter()
            .zip(&parked.lines)
            .map(|(frame, line)| format!("{frame}  {}", line.as_deref().unwrap_or_default()));
        let parked_row = row(RowKind::Parked, parked.frames.concat() + &parked.place.to_string(), &parked.text);
        TopRow {
            details: parked_row.details.iter().cloned().chain([String::new()]).chain(details).collect(),
            ..parked_row
        }
    });
    stuck.chain(report.findings.iter().map(finding)).chain(requests).chain(parked).chain(awaits).collect()
}
