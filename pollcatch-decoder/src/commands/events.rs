//! `events`: custom events.

use crate::cli::Inputs;
use crate::filter::Filter;
use crate::{input, output};
use anyhow::Result;
use asprof_jfr::{Chunk, UserEvent};
use pollcatch_report::text::{Nanos, is_active, printable};
use serde_json::json;
use std::collections::BTreeSet;
use std::io::{self, Write};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Only events with this name; may be repeated
    #[arg(long, value_name = "NAME")]
    name: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(Arguments { name: names, json, inputs, filter }: Arguments) -> Result<()> {
    filter.validate();
    let (mut listed, mut other_names) = (0, BTreeSet::new());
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
        output::print(|out| events.iter().try_for_each(|event| write_event(out, chunk, event, json)))?;
        Ok(read?)
    })?;
    match (listed, Vec::from_iter(other_names).join(", ")) {
        (0, others) if others.is_empty() => output::say("note", "The recording holds no custom events."),
        (0, others) => output::say("note", &format!("No event matches. The recording has: {others}")),
        _ => {}
    }
    Ok(())
}

fn write_event(out: &mut dyn Write, chunk: &Chunk<'_>, event: &UserEvent<'_>, json: bool) -> io::Result<()> {
    let (unix_ns, span_ns) = (chunk.unix_ns(event.ticks), event.span.map(input::nanos));
    let hex = || {
        event
            .data
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .filter_map(|digit| char::from_digit(digit.into(), 16))
            .collect::<String>()
    };
    let (text, thread_name) = (str::from_utf8(event.data).ok(), chunk.thread_name(event.thread_id).map(|name| &**name));
    if json {
        let event = json!({
            "name": event.name,
            "unix_ns": unix_ns,
            "thread_id": event.thread_id,
            "thread_name": thread_name,
            "span_ns": span_ns,
            "payload_hex": hex(),
            "payload_text": text,
        });
        return output::json_line(out, &event);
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
    match text.filter(|text| !text.contains(|c: char| is_active(c) && !c.is_whitespace())) {
        Some(text) => writeln!(out, " \"{}\"", printable(text)),
        None => writeln!(out, " 0x{}", hex()),
    }
}
