//! Shows the model as text.

use crate::model::{CauseJson, Change, Diff, FindingJson, ParkedJson, ProfileJson, Report};
use anstyle::{AnsiColor, Style};
use pollcatch_analysis::frames::{LineKind, StackLine};
use pollcatch_analysis::text::{Nanos, counted, printable};
use std::io::{self, Write};
use std::ops::Range;

const PLAIN: Style = Style::new();
const HEADING: Style = Style::new().bold();
const CULPRIT: Style = AnsiColor::Red.on_default().bold();
const ALERT: Style = AnsiColor::Yellow.on_default().bold();
const DIM: Style = Style::new().dimmed();
const MAX_STACK_LINES: usize = 10;
/// How many lines a report shows of where tasks were parked, and of where they waited.
const MAX_PLACES: usize = 5;

fn line(out: &mut dyn Write, indent: usize, style: Style, text: &str) -> io::Result<()> {
    writeln!(out, "{:indent$}{style}{}{style:#}", "", printable(text))
}

fn lines(
    out: &mut dyn Write,
    indent: usize,
    style: Style,
    texts: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    for text in texts {
        line(out, indent, style, text.as_ref())?;
    }
    Ok(())
}

/// A headline in this style, and the lines under it.
fn block(out: &mut dyn Write, indents: [usize; 2], style: Style, text: &[String]) -> io::Result<()> {
    lines(out, indents[0], style, text.iter().take(1))?;
    lines(out, indents[1], PLAIN, text.iter().skip(1))
}

fn heading(out: &mut dyn Write, text: &str) -> io::Result<()> {
    writeln!(out)?;
    line(out, 0, HEADING, text)
}

pub fn write_report(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    lines(out, 0, ALERT, &report.alerts)?;
    if !report.lead.is_empty() {
        block(out, [0, 4], CULPRIT, &report.lead)?;
        writeln!(out)?;
    }
    lines(out, 0, PLAIN, &report.header)?;
    lines(out, 0, HEADING, &report.verdict)?;
    write_findings(out, report, top)?;
    write_profile(out, &report.profile, top.min(MAX_PLACES), 1)?;
    if !report.parked.is_empty() && report.has_wait_alarm {
        heading(out, "Where most tasks were parked in the end; `tasks` lists them all:")?;
        lines(out, 4, PLAIN, report.parked.iter().take(MAX_PLACES).map(|parked| &parked.text[0]))?;
    }
    if !report.excused_places.is_empty() {
        heading(out, "Excused, by `allow_blocking` or `block_in_place`. The task itself is still held up:")?;
        for CauseJson { heading, total_ns, count, max_ns, .. } in report.excused_places.iter().take(top) {
            let text =
                format!("{heading}: {} in {}, longest {}", Nanos(*total_ns), counted(*count, "poll"), Nanos(*max_ns));
            line(out, 4, PLAIN, &text)?;
        }
    }
    if !report.hottest.is_empty() {
        heading(out, "The hottest functions, by the share of samples in their own code:")?;
        for hot in report.hottest.iter().take(top) {
            let text = format!(
                "{:>5.1}% {}  ({}, and {} with its calls)",
                hot.share, hot.function, hot.self_samples, hot.total_samples
            );
            line(out, 4, PLAIN, &text)?;
        }
    }
    for note in &report.notes {
        writeln!(out)?;
        lines(out, 0, DIM, note.lines())?;
    }
    Ok(())
}

pub fn write_parked(out: &mut dyn Write, notes: &[String], parked: &[ParkedJson]) -> io::Result<()> {
    lines(out, 0, PLAIN, notes)?;
    for row in parked {
        writeln!(out)?;
        block(out, [0, 4], PLAIN, &row.text)?;
    }
    Ok(())
}

/// The first `top` labels with the `slowest` of each, and then the first `top` awaits.
pub fn write_profile(out: &mut dyn Write, profile: &ProfileJson, top: usize, slowest: usize) -> io::Result<()> {
    for label in profile.requests.iter().take(top) {
        heading(out, &label.headline)?;
        for request in label.slowest.iter().take(slowest) {
            block(out, [4, 8], PLAIN, &request.text)?;
        }
    }
    if profile.requests.len() > top {
        writeln!(
            out,
            "\n{} not shown; see `awaits --top`.",
            counted((profile.requests.len() - top) as u64, "other label")
        )?;
    }
    let has_own = profile.awaits.iter().any(|total| total.own && total.total_ns > 0);
    let shown: Vec<_> =
        profile.awaits.iter().filter(|total| total.total_ns > 0 && total.own == has_own).take(top).collect();
    if !shown.is_empty() {
        heading(out, "Where tasks waited:")?;
        for total in &shown {
            block(out, [4, 8], HEADING, &total.text)?;
        }
        if profile.awaits.len() > shown.len() {
            let rest = counted((profile.awaits.len() - shown.len()) as u64, "other await");
            line(out, 4, DIM, &format!("{rest} not shown; `awaits --json` has them all."))?;
        }
    }
    Ok(())
}

/// The stuck threads, and then the findings in their order.
pub fn write_findings(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    if !report.stuck.is_empty() {
        heading(out, "Stuck when the recording ended:")?;
        for stuck in &report.stuck {
            block(out, [4, 6], CULPRIT, &stuck.text)?;
        }
    }
    for (number, finding) in (1..).zip(report.findings.iter().take(top)) {
        write!(out, "\n{HEADING}{number:>2}.{HEADING:#}")?;
        write_finding(out, finding)?;
    }
    match report.findings.len().saturating_sub(top) {
        0 => Ok(()),
        rest => writeln!(out, "\n{} not shown; pass --top to see more.", counted(rest as u64, "other finding")),
    }
}

/// The middle of a long stack, with any folded frames beside it, so that two marks never come in a row.
fn left_out(stack: &[StackLine]) -> Range<usize> {
    if stack.len() <= MAX_STACK_LINES {
        return 0..0;
    }
    let (start, end) = (MAX_STACK_LINES - 2, stack.len() - 1);
    let is_folded = |index: usize| usize::from(stack[index].kind == LineKind::Hidden);
    start - is_folded(start - 1)..end + is_folded(end)
}

fn write_finding(out: &mut dyn Write, finding: &FindingJson) -> io::Result<()> {
    line(out, 1, if finding.alarm { CULPRIT } else { HEADING }, &finding.headline)?;
    lines(out, 4, DIM, finding.source.iter().map(|source| format!("| {source}")))?;
    lines(out, 4, PLAIN, finding.figures.iter().chain(&finding.details))?;
    let left_out = left_out(&finding.stack);
    for (index, frame) in finding.stack.iter().enumerate() {
        if !left_out.contains(&index) {
            line(out, 6, if frame.kind == LineKind::Hidden { DIM } else { PLAIN }, &frame.text)?;
        } else if index == left_out.start {
            line(out, 6, DIM, &format!("from ({} more lines; see --json)", left_out.len()))?;
        }
    }
    lines(out, 4, PLAIN, finding.advice.map(|advice| format!("fix: {advice}")))
}

#[cfg(target_os = "linux")]
pub fn write_dump(out: &mut dyn Write, dump: &pollcatch_inspect::words::DumpText) -> io::Result<()> {
    for finding in &dump.findings {
        block(out, [0, 4], CULPRIT, finding)?;
        writeln!(out)?;
    }
    line(out, 0, HEADING, &dump.summary)?;
    lines(out, 0, ALERT, &dump.notes)?;
    for group in &dump.groups {
        writeln!(out)?;
        block(out, [0, 4], HEADING, group)?;
    }
    Ok(())
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff) -> io::Result<()> {
    lines(out, 0, ALERT, &diff.alerts)?;
    lines(out, 0, PLAIN, &diff.header)?;
    line(out, 0, HEADING, &diff.verdict)?;
    for cause in diff.all() {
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
