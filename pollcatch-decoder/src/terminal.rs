//! Shows the model as text.

use crate::model::{Busy, CauseJson, Change, Diff, Item, Report};
use anstyle::{AnsiColor, Style};
use pollcatch_analysis::sum;
use pollcatch_analysis::text::{Nanos, counted, printable};
use std::io::{self, Write};

const PLAIN: Style = Style::new();
const HEADING: Style = Style::new().bold();
const CULPRIT: Style = AnsiColor::Red.on_default().bold();
const ALERT: Style = AnsiColor::Yellow.on_default().bold();
const DIM: Style = Style::new().dimmed();
const MAX_STACK_LINES: usize = 10;
/// How many places are shown of the busy time and of the excused time.
const MAX_PLACES: usize = 5;

fn line(out: &mut dyn Write, indent: usize, style: Style, text: &str) -> io::Result<()> {
    writeln!(out, "{:indent$}{style}{}{style:#}", "", printable(text))
}

/// A headline and the lines under it, after a blank line.
fn section(out: &mut dyn Write, text: &[String]) -> io::Result<()> {
    writeln!(out)?;
    text.iter()
        .enumerate()
        .try_for_each(|(index, text)| if index == 0 { line(out, 0, HEADING, text) } else { line(out, 4, PLAIN, text) })
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

pub fn write_report(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    report.alerts.iter().try_for_each(|alert| line(out, 0, ALERT, alert))?;
    for (index, text) in report.lead.iter().enumerate() {
        if index == 0 { line(out, 0, CULPRIT, text) } else { line(out, 4, PLAIN, text) }?;
    }
    if !report.lead.is_empty() {
        writeln!(out)?;
    }
    report.header.iter().try_for_each(|text| line(out, 0, PLAIN, text))?;
    report.verdict.iter().try_for_each(|verdict| line(out, 0, HEADING, verdict))?;
    write_findings(out, report, top)?;
    let parked = report.parked.iter().take(MAX_PLACES).map(|parked| parked.text[0].clone());
    if !report.parked.is_empty() && report.waits.iter().any(|wait| wait.alarm) {
        let headline = "Where most tasks were parked in the end; `tasks` lists them all:".to_string();
        section(out, &[headline].into_iter().chain(parked).collect::<Vec<_>>())?;
    }
    if !report.excused_places.is_empty() {
        let place = |place: &CauseJson| {
            format!(
                "{}: {} in {}, longest {}",
                place.heading(),
                Nanos(place.total_ns),
                counted(place.count, "poll"),
                Nanos(place.max_ns)
            )
        };
        let headline =
            "Excused, by `allow_blocking` or `block_in_place`. The task itself is still held up:".to_string();
        section(
            out,
            &[headline].into_iter().chain(report.excused_places.iter().take(top).map(place)).collect::<Vec<_>>(),
        )?;
    }
    if !report.hottest.is_empty() {
        section(out, &["The hottest functions, by the share of samples in their own code:".into()])?;
        for hot in report.hottest.iter().take(top) {
            line(
                out,
                4,
                PLAIN,
                &format!(
                    "{:>5.1}% {}  ({}, and {} with its calls)",
                    hot.share, hot.function, hot.self_samples, hot.total_samples
                ),
            )?;
        }
    }
    for note in &report.notes {
        writeln!(out)?;
        note.lines().try_for_each(|text| line(out, 0, DIM, text))?;
    }
    Ok(())
}

/// The stuck threads, and then the findings in their order.
pub fn write_findings(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    if !report.stuck.is_empty() {
        section(out, &["Stuck when the recording ended:".into()])?;
        for stuck in &report.stuck {
            stuck.text.iter().enumerate().try_for_each(|(index, text)| {
                if index == 0 { line(out, 4, CULPRIT, text) } else { line(out, 6, PLAIN, text) }
            })?;
        }
    }
    for (index, item) in report.findings.iter().take(top).enumerate() {
        write!(out, "\n{HEADING}{:>2}.{HEADING:#}", index + 1)?;
        match *item {
            Item::Cause(index) => write_cause(out, &report.causes[index], report.total_ns)?,
            Item::Wait(index) => {
                let wait = &report.waits[index];
                line(out, 1, if wait.alarm { CULPRIT } else { PLAIN }, &wait.headline)?;
                wait.details.iter().try_for_each(|detail| line(out, 4, PLAIN, detail))?;
                line(out, 4, PLAIN, &format!("fix: {}", wait.advice))?;
            }
            Item::Busy => report.busy.iter().try_for_each(|busy| write_busy(out, busy))?,
            Item::LackOfCpu => {
                for (index, text) in report.lack_of_cpu.iter().flat_map(|lack| lack.text.iter().enumerate()) {
                    if index == 0 { line(out, 1, HEADING, text) } else { line(out, 4, PLAIN, text) }?;
                }
            }
        }
    }
    match report.findings.len().saturating_sub(top) {
        0 => Ok(()),
        rest => writeln!(out, "\n{} not shown; pass --top to see more.", counted(rest as u64, "other finding")),
    }
}

fn write_busy(out: &mut dyn Write, busy: &Busy) -> io::Result<()> {
    line(out, 1, HEADING, &busy.headline)?;
    let total = sum(busy.places.iter().map(|place| place.total_ns));
    for place in busy.places.iter().take(MAX_PLACES).filter(|place| place.total_ns >= total / 50) {
        let samples = counted(place.samples, "sample");
        line(out, 4, PLAIN, &format!("{:>3.0}% {}, by {samples}", share(place.total_ns, total), place.heading()))?;
        let call = place.folded_stack.last().filter(|call| call.starts_with("while in") && place.total_ns >= total / 4);
        call.iter().try_for_each(|call| line(out, 9, PLAIN, call))?;
    }
    line(out, 4, PLAIN, &format!("fix: {}", busy.advice))
}

fn write_cause(out: &mut dyn Write, cause: &CauseJson, total_ns: u64) -> io::Result<()> {
    line(out, 1, CULPRIT, &cause.heading())?;
    cause.source.iter().try_for_each(|source| line(out, 4, DIM, &format!("| {source}")))?;
    let (time, rest) = cause.figures.split_once(" in ").unwrap_or_default();
    writeln!(out, "    {HEADING}{time}{HEADING:#} ({:.0}%) in {rest}", share(cause.total_ns, total_ns))?;
    cause.details.iter().try_for_each(|detail| line(out, 4, PLAIN, detail))?;
    let mut stack = cause.folded_stack.clone();
    if stack.len() > MAX_STACK_LINES {
        let cut = format!("from ({} more lines; see --json)", stack.len() - MAX_STACK_LINES + 1);
        stack.splice(MAX_STACK_LINES - 2..stack.len() - 1, [cut]);
    }
    stack.iter().try_for_each(|text| line(out, 6, if text.starts_with("from (") { DIM } else { PLAIN }, text))?;
    line(out, 4, PLAIN, &format!("fix: {}", cause.advice))
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff) -> io::Result<()> {
    diff.alerts.iter().try_for_each(|alert| line(out, 0, ALERT, alert))?;
    diff.header.iter().try_for_each(|text| line(out, 0, PLAIN, text))?;
    line(out, 0, HEADING, &diff.verdict)?;
    for cause in diff.causes.iter().chain(&diff.waits) {
        let style = match cause.change {
            Change::New | Change::Worse | Change::Moved => CULPRIT,
            Change::Gone | Change::Better => AnsiColor::Green.on_default().bold(),
            Change::Same => DIM,
        };
        write!(out, "\n{style}{:<6}{style:#}", cause.word())?;
        line(out, 1, PLAIN, format!("{}  {}", cause.title, cause.place.as_deref().unwrap_or_default()).trim_end())?;
        let [old, new] =
            [&cause.old, &cause.new].map(|figures| figures.as_ref().map_or("none".into(), ToString::to_string));
        let note = cause.note.as_ref().map(|note| format!("; {note}"));
        line(out, 7, PLAIN, &format!("was {old}; now {new}{}", note.unwrap_or_default()))?;
    }
    Ok(())
}
