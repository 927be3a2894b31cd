//! The part of Perfetto's trace format that `export` writes: tracks, slices and instants.

use crate::output::payload_text;
use crate::read::filter::Filter;
use crate::read::input;
use crate::read::reading::Reading;
use crate::read::sources::Inputs;
use anyhow::Result;
use asprof_jfr::Chunk;
use pollcatch_analysis::causes::Places;
use pollcatch_analysis::findings::words;
use pollcatch_analysis::text::printable;
use pollcatch_analysis::waits::Episode;
use pollcatch_analysis::{PollExt, Verdict, frames, sum};
use pollcatch_format::{Poll, Source};
use pollcatch_read::Options;
use pollcatch_stacks::symbols;
use prost::Message;
use std::collections::BTreeMap;

const SLICE_BEGIN: i32 = 1;
const SLICE_END: i32 = 2;
const INSTANT: i32 = 3;

#[derive(Message)]
struct PerfettoTrace {
    #[prost(message, repeated, tag = "1")]
    packet: Vec<TracePacket>,
}

#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = "11")]
    track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    track_descriptor: Option<TrackDescriptor>,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, optional, tag = "5")]
    parent_uuid: Option<u64>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    debug_annotations: Vec<DebugAnnotation>,
    #[prost(int32, tag = "9")]
    r#type: i32,
    #[prost(uint64, tag = "11")]
    track_uuid: u64,
    #[prost(string, repeated, tag = "22")]
    categories: Vec<String>,
    #[prost(string, optional, tag = "23")]
    name: Option<String>,
}

#[derive(Message)]
struct DebugAnnotation {
    #[prost(string, tag = "6")]
    string_value: String,
    #[prost(string, tag = "10")]
    name: String,
}

/// A slice, or without an end an instant.
struct Item {
    start: i64,
    end: Option<i64>,
    name: String,
    notes: Vec<(&'static str, Option<String>)>,
}

/// A `Catcher`'s run or 0, and a thread of it or 0. Processes on different hosts can have the same thread ids.
type Track = (u64, u64);
/// By track and category.
type Items = BTreeMap<(Track, &'static str), Vec<Item>>;

fn add_poll(items: &mut Items, names: &mut BTreeMap<Track, String>, poll: &Poll, places: &mut Places) {
    let (blame, stack) = (poll.blame(), poll.stack());
    let frame = stack.as_ref().and_then(|stack| places.frame(stack));
    let name = match (blame.verdict, frame.as_deref().map(symbols::name)) {
        (Verdict::Starved, _) => "(lack of CPU)".into(),
        (Verdict::Excused, name) => format!("{} (excused)", name.as_deref().unwrap_or("(no stack)")),
        (_, name) => name.unwrap_or("(no stack)".into()),
    };
    let notes = vec![
        ("line", frame.and_then(|frame| frame.place())),
        ("activity", Some(poll.activity.to_string())),
        ("label", poll.label.as_deref().map(Into::into)),
        (
            "delayed tasks",
            (!poll.victims.is_empty()).then(|| sum(poll.victims.iter().map(|victim| victim.tasks)).to_string()),
        ),
        ("I/O driver", pollcatch_analysis::text::explain_driver(poll.driver_unpolled_ns)),
        ("unfinished", (!poll.finished).then(|| "true".into())),
        ("stack", stack.map(|stack| frames::folded(&stack, places.index(&stack), &[]).join(" | "))),
    ];
    names.extend(poll.thread_name.iter().map(|name| ((poll.run, poll.thread_id), name.to_string())));
    let (start, end) = (poll.start_unix_ns, Some(poll.end_unix_ns()));
    items.entry(((poll.run, poll.thread_id), "long polls")).or_default().push(Item { start, end, name, notes });
    if !poll.spans.is_empty() {
        let during = Item { start, end, name: words::of_spans(&poll.spans), notes: Vec::new() };
        items.entry(((poll.run, poll.thread_id), "tracing spans")).or_default().push(during);
    }
}

fn add_events(
    items: &mut Items,
    names: &mut BTreeMap<Track, String>,
    chunk: &Chunk<'_>,
    run: u64,
    filter: &Filter,
) -> Result<()> {
    for event in chunk.user_events() {
        let event = event?;
        let is_ours = event.name.starts_with("pollcatch.") || event.name.starts_with("tokio.Pollcatch");
        if is_ours || !filter.keeps_event(chunk, event.ticks, event.thread_id) {
            continue;
        }
        let (at, notes) = (chunk.unix_ns(event.ticks), vec![("payload", Some(payload_text(event.data)))]);
        let start = at.saturating_sub_unsigned(event.span.map_or(0, input::nanos));
        names.extend(chunk.thread_name(event.thread_id).map(|name| ((run, event.thread_id), name.to_string())));
        let category = if event.span.is_some() { "spans" } else { "events" };
        items.entry(((run, event.thread_id), category)).or_default().push(Item {
            start,
            end: event.span.map(|_| at),
            name: event.name.into(),
            notes,
        });
    }
    Ok(())
}

/// The longest wait at each line between two snapshots, and the waits that had not ended.
fn add_waits(items: &mut Items, reading: &Reading) {
    for Episode { run, place, what, end_unix_ns, length_ns } in reading.waits.episodes() {
        let (start, notes) = (
            end_unix_ns.saturating_sub_unsigned(length_ns),
            vec![("line", place.location()), ("waited for", Some(what.into()))],
        );
        items.entry(((run, 0), "waits")).or_default().push(Item {
            start,
            end: Some(end_unix_ns),
            name: place.function,
            notes,
        });
    }
}

/// The bytes of the trace. Times are nanoseconds since the epoch.
pub fn read(inputs: &Inputs, filter: &Filter, options: Options) -> Result<Vec<u8>> {
    let (mut items, mut names, mut events, mut event_names) =
        (Items::new(), BTreeMap::new(), Items::new(), BTreeMap::new());
    let mut places = Places::default();
    let poll = |poll: Poll| {
        if poll.source != Source::Busy {
            add_poll(&mut items, &mut names, &poll, &mut places);
        }
    };
    let reading = Reading::of(
        inputs,
        filter,
        options,
        |(chunk, coverage)| add_events(&mut events, &mut event_names, chunk, coverage.current_run, filter),
        poll,
    )?;
    items.append(&mut events);
    add_waits(&mut items, &reading);
    event_names.append(&mut names);
    if items.is_empty() {
        reading.explain_emptiness();
    }

    let packet = TracePacket { trusted_packet_sequence_id: 1, ..TracePacket::default() };
    let (mut trace, mut threads, mut tracks) = (PerfettoTrace::default(), BTreeMap::new(), 0);
    let mut track = |trace: &mut PerfettoTrace, name: String, parent_uuid: Option<u64>| {
        tracks += 1;
        let track_descriptor = Some(TrackDescriptor { uuid: tracks, name: printable(&name).into(), parent_uuid });
        trace.packet.push(TracePacket { track_descriptor, track_event: None, ..packet });
        tracks
    };
    for ((thread, category), mut items) in items {
        let process = reading.coverage.processes.get(&thread.0).filter(|_| reading.coverage.processes.len() > 1);
        let process = process.map(|process| format!(", of process {} on {}", process.process_id, process.host));
        let name = match thread.1 {
            0 => "tasks".to_string(),
            id => format!("{} {id}", event_names.get(&thread).map_or("thread", |name| name)),
        } + &process.unwrap_or_default();
        let parent = *threads.entry(thread).or_insert_with(|| track(&mut trace, name, None));
        items.sort_by_key(|item| item.start);
        // Slices on one track must nest, so those that overlap get a track each. These are their ids and last ends.
        let mut lanes: Vec<(u64, i64)> = Vec::new();
        for Item { start, end, name, notes } in items {
            let lane = lanes.iter().position(|&(_, last)| last <= start).unwrap_or_else(|| {
                lanes.push((track(&mut trace, category.into(), Some(parent)), start));
                lanes.len() - 1
            });
            lanes[lane].1 = end.unwrap_or(start);
            let note = |(name, text): (&str, Option<String>)| {
                Some(DebugAnnotation { name: name.into(), string_value: printable(&text?).into() })
            };
            let first = TrackEvent {
                debug_annotations: notes.into_iter().filter_map(note).collect(),
                r#type: if end.is_some() { SLICE_BEGIN } else { INSTANT },
                track_uuid: lanes[lane].0,
                categories: vec![category.into()],
                name: Some(printable(&name).into()),
            };
            let last = end
                .map(|end| (end, TrackEvent { r#type: SLICE_END, track_uuid: lanes[lane].0, ..TrackEvent::default() }));
            for (at, event) in [(start, first)].into_iter().chain(last) {
                trace.packet.push(TracePacket {
                    timestamp: Some(at.max(0) as u64),
                    track_event: Some(event),
                    track_descriptor: None,
                    ..packet
                });
            }
        }
    }
    Ok(trace.encode_to_vec())
}
