//! `events`: custom events.

use crate::output;
use crate::read::filter::Filter;
use crate::read::input;
use crate::read::sources::Inputs;
use anyhow::Result;
use asprof_jfr::{Chunk, UserEvent};
use pollcatch_analysis::Lengths;
use pollcatch_analysis::text::{Nanos, printable};
use pollcatch_stacks::symbols;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Only events with this name; may be repeated
    #[arg(long, value_name = "NAME")]
    name: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print only the sums of spans by name, which otherwise follow the list in text
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(Arguments { name: names, json, summary, inputs, filter }: Arguments) -> Result<()> {
    filter.validate();
    let (mut listed, mut other_names) = (0, BTreeSet::new());
    let mut spans: BTreeMap<String, Lengths> = BTreeMap::new();
    input::read_printing(&inputs, |chunk| {
        let mut events = Vec::new();
        let read = chunk.user_events().try_for_each(|event| {
            let event = event?;
            if (names.is_empty() || names.iter().any(|name| name == event.name))
                && filter.keeps_event(chunk, event.ticks, event.thread_id)
            {
                events.push(event);
            } else if other_names.len() < 20 && !other_names.contains(event.name) {
                other_names.insert(event.name.to_string());
            }
            Ok::<(), asprof_jfr::Error>(())
        });
        events.sort_by_key(|event| event.ticks);
        listed += events.len();
        for (name, length) in events.iter().filter_map(|event| Some((event.name, event.span?))) {
            spans.entry(name.into()).or_default().add(input::nanos(length));
        }
        output::print(|out| {
            for event in events.iter().filter(|_| !summary) {
                write_event(out, chunk, event, json)?;
            }
            Ok(())
        })?;
        Ok(read?)
    })?;
    match (listed, Vec::from_iter(other_names).join(", ")) {
        (0, others) if others.is_empty() => output::say("note", "The recording holds no custom events."),
        (0, others) => output::say("note", &format!("No event matches. The recording has: {others}")),
        _ if summary && spans.is_empty() => output::say("note", "None of the events is a span."),
        _ => {}
    }
    output::print(|out| if summary || !json { write_sums(out, &spans, json) } else { Ok(()) })
}

#[derive(Serialize)]
struct SpanSum<'a> {
    name: &'a str,
    count: u64,
    total_ns: u64,
    p50_ns: u64,
    p99_ns: u64,
    max_ns: u64,
}

fn write_sums(out: &mut dyn Write, spans: &BTreeMap<String, Lengths>, json: bool) -> io::Result<()> {
    if !json && !spans.is_empty() {
        writeln!(out, "\n{:>10}{:>10}{:>10}{:>10}{:>10}  span", "count", "total", "p50", "p99", "longest")?;
    }
    for (name, lengths) in spans {
        let (count, sums) = (lengths.count, lengths.percentiles().unwrap_or_default());
        if json {
            let sum =
                SpanSum { name, count, total_ns: sums.total, p50_ns: sums.p50, p99_ns: sums.p99, max_ns: sums.max };
            output::json_line(out, &sum)?;
        } else {
            let [total, p50, p99, max] = [sums.total, sums.p50, sums.p99, sums.max].map(Nanos);
            writeln!(out, "{count:>10}{total:>10}{p50:>10}{p99:>10}{max:>10}  {}", printable(name))?;
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct EventJson<'a> {
    name: &'a str,
    unix_ns: i64,
    thread_id: u64,
    thread_name: Option<&'a str>,
    span_ns: Option<u64>,
    payload_hex: String,
    payload_text: Option<&'a str>,
}

fn write_event(out: &mut dyn Write, chunk: &Chunk<'_>, event: &UserEvent<'_>, json: bool) -> io::Result<()> {
    let (unix_ns, span_ns) = (chunk.unix_ns(event.ticks), event.span.map(input::nanos));
    let (text, thread_name) = (str::from_utf8(event.data).ok(), chunk.thread_name(event.thread_id).map(|name| &**name));
    if json {
        let (name, thread_id, payload_hex) = (event.name, event.thread_id, symbols::hex(event.data));
        return output::json_line(
            out,
            &EventJson { name, unix_ns, thread_id, thread_name, span_ns, payload_hex, payload_text: text },
        );
    }
    write!(
        out,
        "{} thread {} ({}) {}",
        output::utc(unix_ns, 6),
        event.thread_id,
        printable(thread_name.unwrap_or("?")),
        printable(event.name)
    )?;
    span_ns.map_or(Ok(()), |nanos| write!(out, " took {}", Nanos(nanos)))?;
    writeln!(out, " {}", output::payload_text(event.data))
}
