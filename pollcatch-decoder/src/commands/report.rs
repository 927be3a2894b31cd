//! `report`: the causes of long polls, ranked.

use super::{Polls, html};
use crate::cli::Selection;
use crate::input;
use crate::output::{self, counted};
use anstyle::{AnsiColor, Style};
use anyhow::Result;
use pollcatch_report::text::{Nanos, printable};
use pollcatch_report::{Cause, Options, rank, symbols};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

const HEADING: Style = Style::new().bold();
const CULPRIT: Style = AnsiColor::Red.on_default().bold();
const DIM: Style = Style::new().dimmed();
const MAX_STACK_LINES: usize = 10;
const INLINED: &str = "Where a library's function leads, yours may have been inlined. To keep its name, add \
                       `-C symbol-mangling-version=v0` to RUSTFLAGS, or mark a plain `fn` with `#[inline(never)]`.";
const UNSAMPLED: &str = "A poll has no stack if no sample landed in it, as when every core is held or the process is \
                         paused. Its length is still true.";

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long, conflicts_with = "html")]
    json: bool,
    /// Write one self-contained page, with a timeline and a flame graph; the default for a file named *.html
    #[arg(long)]
    html: bool,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many causes to show as text
    #[arg(long, default_value_t = 10, value_name = "N")]
    top: usize,
    /// Count this crate as the program's own, so that its functions lead; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let inputs = &mut arguments.selection.inputs;
    let is_page = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "html");
    arguments.html |= arguments.output.as_ref().is_some_and(is_page);
    if arguments.html && arguments.output.is_none() {
        // `--html report.html` can mean nothing else.
        let page = inputs.files.iter().position(is_page);
        arguments.output = page.map(|index| inputs.files.remove(index));
    }
    let options = Options { min_ns: input::nanos(inputs.take_min()), ..Options::default() };
    let polls = Polls::read(inputs, &arguments.selection.filter, options)?;
    let causes = rank(&polls.findings.polls, &arguments.own);
    let (file, text) =
        (arguments.output.as_deref(), |out: &mut dyn Write| write_text(out, &polls, &causes, arguments.top));
    if arguments.json {
        output::save(file, |out| output::json_line(out, &to_json(&polls, &causes)))
    } else if arguments.html {
        output::save(file, |out| html::write(out, &polls, &causes, to_json(&polls, &causes)))
    } else if file.is_some() {
        let mut plain = anstream::StripStream::new(Vec::new());
        text(&mut plain)?;
        output::save(file, |out| out.write_all(&plain.into_inner()))
    } else {
        output::print_styled(text)
    }
}

/// A location in a dependency, from its crate's folder on.
fn short_location(location: &str) -> &str {
    location.split_once("/registry/src/").and_then(|(_, rest)| rest.split_once('/')).map_or(location, |(_, rest)| rest)
}

/// Without a function of the program's own, the label or spawn location that its polls share is the best lead.
fn title(cause: &Cause) -> String {
    let site = cause
        .labels
        .first()
        .or(cause.spawned_at.first())
        .filter(|_| cause.culprit.as_ref().is_none_or(|culprit| !culprit.is_own));
    let function = match &cause.culprit {
        Some(culprit) => {
            culprit.callee.iter().fold(culprit.function.clone(), |title, callee| format!("{title}, calling {callee}"))
        }
        None if cause.stack.is_some() => "(no function names)".into(),
        None => "(no stack)".into(),
    };
    site.iter().fold(function, |title, (site, _)| format!("{title}, in {}", short_location(site)))
}

fn folded_stack(cause: &Cause) -> Vec<String> {
    cause.stack.as_ref().map(|(stack, place)| symbols::folded(stack, *place)).unwrap_or_default()
}

fn total_ns(causes: &[Cause]) -> u64 {
    causes.iter().fold(0, |sum, cause| sum.saturating_add(cause.lengths.total))
}

fn activity(cause: &Cause) -> String {
    let percent = |nanos: u64| (nanos as f64 * 100.0 / cause.lengths.total.max(1) as f64).round();
    match &cause.activities[..] {
        [(activity, nanos), ..] if percent(*nanos) >= 95.0 => activity.to_string(),
        mixed => mixed
            .iter()
            .map(|&(activity, nanos)| format!("{:.0}% {activity}", percent(nanos)))
            .collect::<Vec<_>>()
            .join(", "),
    }
}

/// The calls that each took a tenth or more, if the one stack that is shown would hide any.
fn calls(cause: &Cause) -> Option<String> {
    let total: f64 = cause.calls.iter().map(|&(_, nanos)| nanos as f64).sum();
    let share = |(called, nanos): &(Option<String>, u64)| {
        let percent = *nanos as f64 * 100.0 / total;
        (percent >= 10.0).then(|| format!("{percent:.0}% in {}", called.as_deref().unwrap_or("its own code")))
    };
    let shares: Vec<String> = cause.calls.iter().filter_map(share).collect();
    (shares.len() > 1).then(|| shares.join(", "))
}

/// The line that sums up the findings, unless no polls were seen.
fn verdict(polls: &Polls, causes: &[Cause]) -> Option<String> {
    let all = &polls.findings.polls;
    let excused = match all.iter().filter(|poll| poll.excused).count() {
        0 => String::new(),
        count => format!(" Left out as excused: {}.", counted(count, "poll")),
    };
    let ranked = causes.iter().map(|cause| cause.polls.len()).sum();
    match ranked {
        0 if all.is_empty() => polls.none_found(),
        0 => Some(format!("No poll is to blame.{excused}")),
        _ => Some(format!(
            "{} took {}, with {}.{excused}",
            counted(ranked, "long poll"),
            Nanos(total_ns(causes)),
            counted(causes.len(), "cause")
        )),
    }
}

fn write_text(out: &mut dyn Write, polls: &Polls, causes: &[Cause], top: usize) -> io::Result<()> {
    let coverage = &polls.findings.coverage;
    if let Some((start, end)) = coverage.period {
        let time = |unix_ns: i64| output::utc(unix_ns, 0).replace('T', " ").replace('Z', "");
        writeln!(out, "From {} to {} UTC, {} recorded.", time(start), time(end), Nanos(coverage.recorded_ns))?;
    }
    coverage.summary().iter().chain(&coverage.losses()).try_for_each(|line| writeln!(out, "{line}"))?;
    verdict(polls, causes).map_or(Ok(()), |verdict| writeln!(out, "{HEADING}{verdict}{HEADING:#}"))?;
    write_causes(out, polls, causes, top)?;
    advice(&causes[..top.min(causes.len())]).try_for_each(|line| writeln!(out, "\n{DIM}{line}{DIM:#}"))
}

/// What to do about causes that name no function of the program's. A stripped binary has a warning of its own.
fn advice(causes: &[Cause]) -> impl Iterator<Item = &'static str> {
    let is_inlined = |cause: &Cause| {
        cause.culprit.as_ref().is_some_and(|culprit| !culprit.is_own)
            && cause.stack.as_ref().is_some_and(|(stack, _)| !symbols::is_stripped(stack))
    };
    let inlined = causes.iter().any(is_inlined).then_some(INLINED);
    inlined.into_iter().chain(causes.iter().any(|cause| cause.stack.is_none()).then_some(UNSAMPLED))
}

pub fn write_causes(out: &mut dyn Write, polls: &Polls, causes: &[Cause], top: usize) -> io::Result<()> {
    let total = total_ns(causes).max(1) as f64;
    for (index, cause) in causes.iter().take(top).enumerate() {
        let [sum, p50, p99, max] =
            [cause.lengths.total, cause.lengths.p50, cause.lengths.p99, cause.lengths.max].map(Nanos);
        writeln!(out, "\n{HEADING}{:>2}.{HEADING:#} {CULPRIT}{}{CULPRIT:#}", index + 1, printable(&title(cause)))?;
        let (share, count) = (sum.0 as f64 * 100.0 / total, counted(cause.polls.len(), "poll"));
        writeln!(
            out,
            "    {HEADING}{sum}{HEADING:#} ({share:.0}%) in {count}, {}; p50 {p50}, p99 {p99}, longest {max}",
            activity(cause)
        )?;
        if let stuck @ 1.. = unfinished(polls, cause) {
            writeln!(
                out,
                "    {CULPRIT}{} unfinished{CULPRIT:#}: still running when the recording ended",
                counted(stuck, "poll")
            )?;
        }
        calls(cause).map_or(Ok(()), |calls| writeln!(out, "    {}", printable(&calls)))?;
        for (heading, sites) in [("labelled", &cause.labels), ("spawned at", &cause.spawned_at)] {
            let mut listed: Vec<String> = sites
                .iter()
                .take(3)
                .map(|(site, count)| format!("{} ({count})", printable(short_location(site))))
                .collect();
            listed.extend((sites.len() > 3).then(|| format!("and {} more", sites.len() - 3)));
            if !listed.is_empty() {
                writeln!(out, "    {heading} {}", listed.join(", "))?;
            }
        }
        let mut lines = folded_stack(cause);
        if lines.len() > MAX_STACK_LINES {
            let cut = format!("from ({} more lines; see --json)", lines.len() - MAX_STACK_LINES + 1);
            lines.splice(MAX_STACK_LINES - 2..lines.len() - 1, [cut]);
        }
        for line in lines {
            let style = if line.starts_with("from (") { DIM } else { Style::new() };
            writeln!(out, "      {style}{}{style:#}", printable(&line))?;
        }
    }
    match causes.get(top..) {
        Some(rest @ [_, ..]) => writeln!(
            out,
            "\n{} took {}; pass --top to see more.",
            counted(rest.len(), "other cause"),
            Nanos(total_ns(rest))
        ),
        _ => Ok(()),
    }
}

fn unfinished(polls: &Polls, cause: &Cause) -> usize {
    cause.polls.iter().filter(|&&index| !polls.findings.polls[index].finished).count()
}

fn to_json(polls: &Polls, causes: &[Cause]) -> Value {
    let coverage = &polls.findings.coverage;
    let (start, end) = coverage.period.unwrap_or_default();
    let sites = |sites: &[(Arc<str>, u64)]| {
        sites.iter().map(|(name, count)| json!({"name": &**name, "count": count})).collect::<Vec<_>>()
    };
    let cause = |cause: &Cause| {
        json!({
            "title": title(cause),
            "function": cause.culprit.as_ref().map(|culprit| &culprit.function),
            "count": cause.polls.len(),
            "unfinished": unfinished(polls, cause),
            "total_ns": cause.lengths.total,
            "p50_ns": cause.lengths.p50,
            "p99_ns": cause.lengths.p99,
            "max_ns": cause.lengths.max,
            "activity": cause.activities.first().map(|(activity, _)| activity.key()),
            "activity_ns": cause.activities.iter().map(|&(activity, nanos)| (activity.key().to_string(), Value::from(nanos))).collect::<serde_json::Map<_, _>>(),
            "labels": sites(&cause.labels),
            "spawned_at": sites(&cause.spawned_at),
            "calls": cause.calls.iter().map(|(called, nanos)| json!({"function": called, "ns": nanos})).collect::<Vec<_>>(),
            "folded_stack": folded_stack(cause),
            "frames": cause.stack.as_ref().map(|(stack, _)| output::frames(stack)).unwrap_or_default(),
        })
    };
    json!({
        "period": {
            "start": output::utc(start, 3),
            "end": output::utc(end, 3),
            "start_unix_ns": start,
            "end_unix_ns": end,
            "recorded_ns": coverage.recorded_ns,
        },
        "coverage": {
            "summary": coverage.summary(),
            "polls_seen": coverage.threshold_ns.map(|_| coverage.polls_seen.total()),
            "threshold_ns": coverage.threshold_ns,
            "sampled_polls": coverage.sampled_polls,
            "sampled_only": coverage.sampled_polls > 0 && !coverage.caught_any(),
            "wrapped_only": coverage.wrapped_only(),
            "lost": coverage.lost(),
        },
        "verdict": verdict(polls, causes),
        "long_polls": causes.iter().map(|cause| cause.polls.len()).sum::<usize>(),
        "excused": polls.findings.polls.iter().filter(|poll| poll.excused).count(),
        "total_ns": total_ns(causes),
        "causes": causes.iter().map(cause).collect::<Vec<_>>(),
        "warnings": polls.gaps.warnings,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use asprof_jfr::Frame;
    use pollcatch_report::{Poll, PollSample};

    fn advice_on(symbols: &[&str]) -> Vec<&'static str> {
        let frame = |symbol: &&str| Arc::new(Frame::new(if *symbol == "read" { "libc.so.6" } else { "app" }, symbol));
        let sample = PollSample { unix_ns: 5, count: 1, state: None, stack: symbols.iter().map(frame).collect() };
        let samples = if symbols.is_empty() { vec![] } else { vec![sample] };
        advice(&rank(&[Poll { duration_ns: 10, samples, ..Poll::default() }], &[])).collect()
    }

    #[test]
    fn advice_is_given_only_where_it_would_help() {
        assert_eq!(advice_on(&["read", "std::fs::read::inner", "axum::handler::call"]), [INLINED]);
        assert_eq!(advice_on(&[]), [UNSAMPLED]);
        assert!(advice_on(&["read", "std::fs::read::inner", "app::load"]).is_empty());
        assert!(advice_on(&["read", "/srv/app", "/srv/app"]).is_empty());
    }
}
