//! A report as the rows that `top` lists.

use crate::model::{CauseJson, Item, Report};
use pollcatch_analysis::text::Nanos;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Stuck,
    Finding,
    Parked,
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) kind: Kind,
    /// The same from one report to the next.
    pub(super) id: String,
    pub(super) line: String,
    /// What opening it shows.
    pub(super) details: Vec<String>,
}

fn cause(cause: &CauseJson) -> Row {
    let line = format!("{}: {}", cause.heading(), cause.figures);
    let details = cause.details.iter().chain(&cause.folded_stack).cloned().chain([format!("fix: {}", cause.advice)]);
    Row { kind: Kind::Finding, id: cause.id.clone(), line, details: details.collect() }
}

pub(super) fn of(report: &Report) -> Vec<Row> {
    let row =
        |kind: Kind, id: String, text: &[String]| Row { kind, id, line: text[0].clone(), details: text[1..].into() };
    // A poll that is merely under way is among the causes.
    let stuck = report.stuck.iter().filter(|stuck| stuck.duration_ns >= pollcatch_format::STUCK_NS).map(|stuck| {
        let line = format!("stuck: {}", stuck.text[..stuck.text.len().min(2)].join(", in "));
        Row { line, ..row(Kind::Stuck, format!("thread {}", stuck.thread_id), &stuck.text) }
    });
    let finding = |item: &Item| match *item {
        Item::Cause(index) => Some(cause(&report.causes[index])),
        Item::Wait(index) => {
            let wait = &report.waits[index];
            let details = wait.details.iter().cloned().chain([format!("fix: {}", wait.advice)]).collect();
            Some(Row { kind: Kind::Finding, id: wait.id.clone(), line: wait.headline.clone(), details })
        }
        Item::Busy => report.busy.as_ref().map(|busy| {
            let places = busy.places.iter().map(|place| format!("{} in {}", Nanos(place.total_ns), place.heading()));
            Row { kind: Kind::Finding, id: "busy".into(), line: busy.headline.clone(), details: places.collect() }
        }),
        Item::LackOfCpu => report.lack_of_cpu.as_ref().map(|lack| row(Kind::Finding, "lack of CPU".into(), &lack.text)),
    };
    let parked = report.parked.iter().map(|parked| {
        let details = parked
            .frames
            .iter()
            .zip(&parked.lines)
            .map(|(frame, line)| format!("{frame}  {}", line.as_deref().unwrap_or_default()));
        let parked_row = row(Kind::Parked, parked.frames.concat() + &parked.place.to_string(), &parked.text);
        Row {
            details: parked_row.details.iter().cloned().chain([String::new()]).chain(details).collect(),
            ..parked_row
        }
    });
    stuck.chain(report.findings.iter().filter_map(finding)).chain(parked).collect()
}
