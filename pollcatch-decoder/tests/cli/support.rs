use serde_json::Value;
use std::io::{Cursor, Write};
use std::process::{Command, Stdio};

pub const V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/pollcatch-v1.jfr");
pub const V2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/poll-v2.jfr");
pub const V3: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/poll-v3.jfr");
pub const AWAITS_V2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/awaits-v2.jfr.gz");
pub const DUMP_V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/dump-v1.jfr.gz");
pub const JOURNAL_V2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/journal-v2.jfr.gz");
pub const V4: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/poll-v4.jfr.gz");

/// Records `work` with a real `Catcher`. A process has one at a time.
#[cfg(target_os = "linux")]
pub fn record(catcher: pollcatch::CatcherBuilder, work: impl FnOnce()) {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let catcher = catcher.start().unwrap();
    work();
    catcher.stop().unwrap();
}

pub fn decoder(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pollcatch-decoder"));
    command.args(arguments).env_remove("CLICOLOR_FORCE").stdin(Stdio::null());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { status: output.status.code().expect("no signal"), out: text(&output.stdout), err: text(&output.stderr) }
}

pub fn run(arguments: &[&str]) -> Ran {
    finish(&mut decoder(arguments))
}

/// Runs with these bytes as the file `input` in an empty folder, and as standard input.
pub fn run_on(bytes: &[u8], arguments: &[&str]) -> Ran {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("input"), bytes).unwrap();
    finish(decoder(arguments).current_dir(&dir).stdin(std::fs::File::open(dir.path().join("input")).unwrap()))
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Checks the status, and that the two outputs together hold each part.
    #[track_caller]
    pub fn says(&self, status: i32, parts: &[&str]) -> &Ran {
        assert!(
            self.status == status && parts.iter().all(|part| self.out.contains(part) || self.err.contains(part)),
            "{parts:?} in {self:#?}"
        );
        self
    }
}

pub fn micros(poll: &Value) -> u64 {
    poll["duration_ns"].as_u64().unwrap() / 1000
}

pub fn sits_in(poll: &Value, function: &str) -> bool {
    poll["samples"].to_string().contains(function)
}

pub fn read(path: &str) -> Vec<u8> {
    std::fs::read(path).unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zip(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// As async-profiler-agent uploads it.
pub fn agent_zip(recording: &[u8]) -> Vec<u8> {
    zip(&[("metadata.json", b"{}"), ("async_profiler_dump_0.jfr", recording)])
}

/// A field of the header of the chunk that the bytes start with.
pub fn header_field(bytes: &[u8], offset: usize) -> u64 {
    u64::from_be_bytes(bytes[offset..offset + 8].try_into().unwrap())
}

pub fn first_chunk_len(bytes: &[u8]) -> usize {
    header_field(bytes, 8) as usize
}
