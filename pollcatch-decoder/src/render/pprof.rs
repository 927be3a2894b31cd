//! The part of pprof's `profile.proto` that `export` writes.

use crate::read::samples;
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use pollcatch_analysis::text::printable;
use pollcatch_stacks::{Frame, Module};
use prost::Message;
use std::io::{self, Write};
use std::sync::Arc;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<PprofSample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    memory_start: u64,
    #[prost(uint64, tag = "3")]
    memory_limit: u64,
    #[prost(int64, tag = "5")]
    filename: i64,
    #[prost(int64, tag = "6")]
    build_id: i64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

/// Two indexes into the string table: a type and its unit. A label's key and text have the same layout.
#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    value: i64,
}

#[derive(Message)]
struct PprofSample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<ValueType>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}

pub fn write(out: &mut dyn Write, source: &samples::StackProfile) -> io::Result<()> {
    let (start, end) = source.period;
    let mut profile = Profile { time_nanos: start, duration_nanos: end.saturating_sub(start), ..Profile::default() };
    let mut strings: HashMap<String, i64> = HashMap::default();
    let mut string = |text: &str| {
        *strings.entry(text.into()).or_insert_with(|| {
            profile.string_table.push(printable(text).into());
            profile.string_table.len() as i64 - 1
        })
    };
    string("");
    let (name, unit) = if source.counts { ("samples", "count") } else { ("long_polls", "nanoseconds") };
    profile.sample_type.push(ValueType { name: string(name), value: string(unit) });

    (profile.period_type, profile.period) = (Some(ValueType { name: string(name), value: string(unit) }), 1);

    let mut locations: HashMap<&[Arc<Frame>], u64> = HashMap::default();
    let mut functions: HashMap<(i64, i64), u64> = HashMap::default();
    let mut modules: HashMap<&Module, u64> = HashMap::default();
    // pprof takes the first mapping for the program's.
    let addresses =
        source.amounts.iter().flat_map(|((stack, _), _)| stack.iter()).filter_map(|frame| frame.address.as_ref());
    for module in
        addresses.clone().filter(|address| address.module.is_program).chain(addresses).map(|address| &*address.module)
    {
        modules.entry(module).or_insert_with(|| {
            // Each gets a made-up range of addresses, since a recording has offsets only.
            let (id, filename, build_id) =
                (profile.mapping.len() as u64 + 1, string(&module.path), string(&module.build_id));
            profile.mapping.push(Mapping {
                id,
                memory_start: id << 32,
                memory_limit: (id + 1) << 32,
                filename,
                build_id,
                has_functions: true,
            });
            id
        });
    }
    for ((stack, label), amount) in &source.amounts {
        let mut location_id = Vec::new();
        for frames in stack.by_address() {
            location_id.push(*locations.entry(frames).or_insert_with(|| {
                let line = |frame: &Arc<Frame>| {
                    let (name, filename) =
                        (string(&frame.symbol_or_address()), string(frame.file.as_ref().unwrap_or(&frame.library)));
                    let function_id = *functions.entry((name, filename)).or_insert_with(|| {
                        profile.function.push(Function { id: profile.function.len() as u64 + 1, name, filename });
                        profile.function.len() as u64
                    });
                    Line { function_id, line: frame.line.into() }
                };
                let placed =
                    frames[0].address.as_ref().map(|address| (modules[&*address.module], address.offset & 0xffff_ffff));
                let ((mapping_id, offset), id) = (placed.unwrap_or_default(), profile.location.len() as u64 + 1);
                profile.location.push(Location {
                    id,
                    mapping_id,
                    address: mapping_id << 32 | offset,
                    line: frames.iter().map(line).collect(),
                });
                id
            }));
        }
        let label = label.iter().map(|label| ValueType { name: string("label"), value: string(label) }).collect();
        profile.sample.push(PprofSample {
            location_id,
            value: vec![i64::try_from(*amount).unwrap_or(i64::MAX)],
            label,
        });
    }
    let mut gzip = GzEncoder::new(out, Compression::default());
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.finish().map(drop)
}
