//! Shows the model as text.

use crate::model::{CauseJson, Change, Diff, Report};
use anstyle::{AnsiColor, Style};
use pollcatch_report::sum;
use pollcatch_report::text::{Nanos, counted, printable};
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

fn heading(cause: &CauseJson) -> String {
    cause.place.as_ref().map_or(cause.title.clone(), |place| format!("{}  {place}", cause.title))
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

pub fn write_report(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    report.alerts.iter().try_for_each(|alert| line(out, 0, ALERT, alert))?;
    report.header.iter().try_for_each(|text| line(out, 0, PLAIN, text))?;
    report.verdict.iter().try_for_each(|verdict| line(out, 0, HEADING, verdict))?;
    write_findings(out, report, top)?;
    if let Some(busy) = &report.busy {
        section(out, std::slice::from_ref(&busy.headline))?;
        let total = sum(busy.places.iter().map(|place| place.total_ns));
        for place in busy.places.iter().take(MAX_PLACES).filter(|place| place.total_ns >= total / 50) {
            let text = format!(
                "{:>3.0}% {}, by {}",
                share(place.total_ns, total),
                heading(place),
                counted(place.samples, "sample")
            );
            line(out, 4, PLAIN, &text)?;
        }
        line(out, 4, PLAIN, &format!("fix: {}", busy.advice))?;
    }
    if !report.excused_places.is_empty() {
        let place = |place: &CauseJson| {
            format!(
                "{}: {} in {}, longest {}",
                heading(place),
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

/// The stuck threads, the causes and the lack of CPU. Of the last two, the one that took more comes first.
pub fn write_findings(out: &mut dyn Write, report: &Report, top: usize) -> io::Result<()> {
    if !report.stuck.is_empty() {
        section(out, &["Stuck when the recording ended:".into()])?;
        for stuck in &report.stuck {
            stuck.text.iter().enumerate().try_for_each(|(index, text)| {
                if index == 0 { line(out, 4, CULPRIT, text) } else { line(out, 6, PLAIN, text) }
            })?;
        }
    }
    let first_ns = report.causes.first().map_or(0, |cause| cause.total_ns);
    let (before, after): (Vec<_>, Vec<_>) = report.lack_of_cpu.iter().partition(|lack| lack.total_ns > first_ns);
    before.iter().try_for_each(|lack| section(out, &lack.text))?;
    for (index, cause) in report.causes.iter().take(top).enumerate() {
        write!(out, "\n{HEADING}{:>2}.{HEADING:#}", index + 1)?;
        write_cause(out, cause, report.total_ns)?;
    }
    if let Some(rest @ [_, ..]) = report.causes.get(top..) {
        let time = Nanos(sum(rest.iter().map(|cause| cause.total_ns)));
        writeln!(out, "\n{} took {time}; pass --top to see more.", counted(rest.len() as u64, "other cause"))?;
    }
    after.iter().try_for_each(|lack| section(out, &lack.text))
}

fn write_cause(out: &mut dyn Write, cause: &CauseJson, total_ns: u64) -> io::Result<()> {
    line(out, 1, CULPRIT, &heading(cause))?;
    cause.source.iter().try_for_each(|source| line(out, 4, DIM, &format!("| {source}")))?;
    let [time, p50, p99, max] = [cause.total_ns, cause.p50_ns, cause.p99_ns, cause.max_ns].map(Nanos);
    let (at_least, polls) = (if cause.unfinished > 0 { "at least " } else { "" }, counted(cause.count, "poll"));
    write!(
        out,
        "    {HEADING}{at_least}{time}{HEADING:#} ({:.0}%) in {polls}, {}",
        share(cause.total_ns, total_ns),
        cause.state
    )?;
    if cause.unfinished == cause.count {
        writeln!(out)?
    } else {
        writeln!(out, "; p50 {p50}, p99 {p99}, longest {at_least}{max}")?
    }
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
    line(out, 0, HEADING, &diff.verdict)?;
    for cause in &diff.causes {
        let style = match cause.change {
            Change::New | Change::Worse => CULPRIT,
            Change::Gone | Change::Better => AnsiColor::Green.on_default().bold(),
            Change::Same => DIM,
        };
        write!(out, "\n{style}{:<6}{style:#}", cause.word())?;
        line(out, 1, PLAIN, format!("{}  {}", cause.title, cause.place.as_deref().unwrap_or_default()).trim_end())?;
        let [old, new] =
            [&cause.old, &cause.new].map(|figures| figures.as_ref().map_or("none".into(), ToString::to_string));
        let too_few = if cause.undecided { "; too little to tell" } else { "" };
        line(out, 7, PLAIN, &format!("was {old}; now {new}{too_few}"))?;
    }
    Ok(())
}
