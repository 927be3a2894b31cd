//! `longpolls`: one entry a poll.

use crate::model::{HolderJson, SpanJson};
use crate::output;
use crate::read::input;
use crate::read::reading::Reading;
use crate::read::sources::Selection;
use anyhow::{Context, Result};
use asprof_jfr::ThreadState;
use pollcatch_analysis::causes::Places;
use pollcatch_analysis::findings::words;
use pollcatch_analysis::text::{Nanos, printable};
use pollcatch_analysis::{PollExt, frames};
use pollcatch_format::{Poll, PollSample, Source};
use pollcatch_read::{Options, SideFile};
use serde::Serialize;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// How many frames to show; JSON always has them all
    #[arg(long, default_value_t = 5, value_name = "N")]
    stack_depth: usize,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Also list the samples that fall in no recorded poll, except those of parked workers
    #[arg(long)]
    include_non_pollcatch: bool,
    /// Take polls from the original pollcatch's performance.pr as well
    #[arg(long, value_name = "FILE")]
    pr_file: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let min_ns = input::nanos(arguments.selection.inputs.take_min());
    let side_file = arguments.pr_file.as_deref().map(read_side_file).transpose()?.unwrap_or_default();
    let side_polls = side_file.count() as u64;
    let options = Options { min_ns, keep_loose_samples: arguments.include_non_pollcatch, side_file };
    let (mut polls, mut places) = (Vec::new(), Places::default());
    let keep = |poll: Poll| polls.extend((poll.source != Source::Busy).then_some(poll));
    let reading = Reading::of(&arguments.selection.inputs, &arguments.selection.filter, options, |_| Ok(()), keep)?;
    let coverage = &reading.coverage;
    if let outside @ 1.. = side_polls.saturating_sub(coverage.side_polls) {
        output::say(
            "warning",
            &format!("{outside} polls of the side file fall outside the recording, and were left out"),
        );
    }

    let is_parked = |sample: &PollSample| frames::is_parked(&sample.stack);
    let loose = reading.loose_samples.iter().filter(|loose| !loose.samples.iter().any(is_parked));
    let mut entries: Vec<(&Poll, bool)> =
        polls.iter().map(|poll| (poll, true)).chain(loose.map(|loose| (loose, false))).collect();
    entries.sort_by_key(|(entry, _)| (entry.start_unix_ns, entry.thread_id));
    output::print(|out| {
        for &(entry, is_poll) in &entries {
            if arguments.json {
                output::json_line(out, &to_json(entry, is_poll, &mut places))?;
            } else {
                write_entry(out, entry, is_poll, arguments.stack_depth, &mut places)?;
            }
        }
        // The older decoders' recordings keep the older decoders' output.
        let footer = !arguments.json && !polls.is_empty() && coverage.caught_any();
        for line in coverage.summary().iter().filter(|_| footer) {
            writeln!(out, "{line}")?;
        }
        Ok(())
    })?;
    if polls.is_empty() {
        reading.explain_emptiness();
    } else if arguments.json {
        for line in coverage.blind_spots().iter() {
            output::say("note", line);
        }
    }
    Ok(())
}

fn read_side_file(path: &Path) -> Result<SideFile> {
    const MAX_LEN: u64 = 1 << 30;
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, MAX_LEN), &mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let (side_file, stopped_at) = SideFile::parse(&bytes);
    match stopped_at {
        Some(0) => anyhow::bail!("{}: at byte 0: this is not a performance.pr file", path.display()),
        Some(offset) => output::say(
            "warning",
            &format!("{}: at byte {offset}: the rest is not whole records, or is over 1 GiB", path.display()),
        ),
        None => {}
    }
    Ok(side_file)
}

fn write_entry(out: &mut dyn Write, poll: &Poll, is_poll: bool, depth: usize, places: &mut Places) -> io::Result<()> {
    write!(out, "[{:.6}] thread {} - ", poll.clock_seconds, poll.thread_id)?;
    if !is_poll {
        writeln!(out, "sample with no pollcatch information")?;
        return output::entry_stack(out, poll.samples.first().map(|sample| &sample.stack), depth);
    }
    writeln!(out, "poll of {}us", poll.duration_ns / 1000)?;
    let from_catcher = poll.is_caught();
    let stack = poll.stack();
    let details = [
        (!poll.finished).then(|| "unfinished, so at least that long".into()),
        poll.least_ns.filter(|_| poll.finished).map(|least| format!("estimated, and at least {}", Nanos(least))),
        poll.excused.then(|| "excused".into()),
        from_catcher.then(|| format!("{} at {}", poll.activity, output::utc(poll.start_unix_ns, 3))),
        poll.thread_name.as_ref().filter(|_| from_catcher).map(|name| format!("on {name}")),
        poll.task_id.map(|id| format!("task {id}")),
        poll.label.as_ref().map(|label| format!("labelled {label}")),
        poll.spawned_at.as_ref().map(|location| format!("spawned at {location}")),
        poll.wait().map(|wait| format!("waited {wait}")),
        (!poll.spans.is_empty()).then(|| format!("during {}", words::of_spans(&poll.spans))),
        stack.is_none().then(|| "no stack".into()),
    ];
    let details: Vec<String> = details.into_iter().flatten().collect();
    if !details.is_empty() {
        writeln!(out, "   {}", printable(&details.join(", ")))?;
    }
    // With inlined frames, the program's own is seldom among the first few.
    if let Some(frame) = stack.as_ref().and_then(|stack| places.frame(stack)).filter(|frame| frame.file.is_some()) {
        writeln!(out, "   in {}", printable(&frames::with_place(&frame)))?;
    }
    output::entry_stack(out, stack.as_ref(), depth)
}

#[derive(Serialize)]
struct SampleJson<'a> {
    count: u32,
    unix_ns: i64,
    state: Option<&'static str>,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
    weight_ns: u64,
    cut: bool,
    waited_on: Option<WaitedOnJson<'a>>,
}

#[derive(Serialize)]
struct WaitedOnJson<'a> {
    kind: &'static str,
    target: Option<&'a str>,
}

#[derive(Serialize)]
struct PollJson<'a> {
    thread_id: u64,
    start_unix_ns: i64,
    duration_ns: Option<u64>,
    finished: bool,
    excused: bool,
    label: Option<&'a str>,
    spawned_at: Option<&'a str>,
    thread_name: Option<&'a str>,
    process_id: Option<u32>,
    task_id: Option<u64>,
    activity: &'static str,
    source: &'static str,
    least_ns: Option<u64>,
    starved_ns: u64,
    spans: Vec<SpanJson>,
    holders: Vec<HolderJson>,
    samples: Vec<SampleJson<'a>>,
}

fn to_json<'a>(poll: &'a Poll, is_poll: bool, places: &mut Places) -> PollJson<'a> {
    let sample = |sample: &'a PollSample| SampleJson {
        count: sample.count,
        unix_ns: sample.unix_ns,
        state: sample.state.map(|state| if state == ThreadState::Sleeping { "sleeping" } else { "running" }),
        frames: output::frames(&sample.stack),
        lines: output::lines(&sample.stack),
        weight_ns: sample.weight_ns,
        cut: sample.stack.is_cut(),
        waited_on: sample
            .wait
            .as_ref()
            .map(|wait| WaitedOnJson { kind: wait.kind.key(), target: wait.target.as_deref() }),
    };
    PollJson {
        thread_id: poll.thread_id,
        start_unix_ns: poll.start_unix_ns,
        duration_ns: is_poll.then_some(poll.duration_ns),
        finished: poll.finished || !is_poll,
        excused: poll.excused,
        label: poll.label.as_deref(),
        spawned_at: poll.spawned_at.as_deref(),
        thread_name: poll.thread_name.as_deref(),
        process_id: poll.process_id,
        task_id: poll.task_id,
        activity: poll.activity.key(),
        source: match poll.source {
            _ if !is_poll => "sample",
            Source::Catcher => "catcher",
            Source::Watched | Source::Busy => "watched",
            Source::Sampled => "sampled",
            Source::SideFile => "side_file",
        },
        least_ns: poll.least_ns,
        starved_ns: poll.starved_ns,
        spans: poll.spans.iter().map(SpanJson::new).collect(),
        holders: poll.holders.iter().map(|holder| HolderJson::of(holder, places)).collect(),
        samples: poll
            .samples
            .iter()
            .filter(|sample| !sample.stack.is_empty() || sample.count > 0)
            .map(sample)
            .collect(),
    }
}
