//! The part of pprof's `profile.proto` that `export` writes.

use super::export;
use asprof_jfr::Frame;
use flate2::{Compression, write::GzEncoder};
use foldhash::HashMap;
use pollcatch_report::text::printable;
use prost::Message;
use std::io::{self, Write};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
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
struct Sample {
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
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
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

pub fn write(out: &mut dyn Write, source: &export::Profile) -> io::Result<()> {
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

    let mut ids: HashMap<&Frame, u64> = HashMap::default();
    for ((stack, label), amount) in &source.amounts {
        let mut location_id = Vec::new();
        for frame in stack.iter() {
            location_id.push(*ids.entry(frame).or_insert_with(|| {
                let id = profile.function.len() as u64 + 1;
                profile.function.push(Function { id, name: string(frame.symbol()), filename: string(frame.library()) });
                profile.location.push(Location { id, line: vec![Line { function_id: id }] });
                id
            }));
        }
        let label = label.iter().map(|label| ValueType { name: string("label"), value: string(label) }).collect();
        profile.sample.push(Sample { location_id, value: vec![i64::try_from(*amount).unwrap_or(i64::MAX)], label });
    }
    let mut gzip = GzEncoder::new(out, Compression::default());
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.finish().map(drop)
}
