//! Writes results and messages. Text from a recording is escaped on its way out.

use anstream::AutoStream;
use anyhow::{Context, Result, ensure};
use pollcatch_analysis::text::{is_active, printable, short_path};
use pollcatch_stacks::Stack;
use serde::Serialize;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A failure to write the results. Unlike a failure to read, it ends the command.
#[derive(Debug)]
pub struct WriteError(pub io::Error);

impl std::fmt::Display for WriteError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot write the output: {}", self.0)
    }
}

impl std::error::Error for WriteError {}

/// Whether the reader of our output has gone, which is no failure.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<WriteError>().is_some_and(|error| error.0.kind() == io::ErrorKind::BrokenPipe)
}

pub fn usage_error(message: impl std::fmt::Display) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

pub fn say(level: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{level}: {}", printable(message));
}

/// Runs `write` on standard output, buffered.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    write_all(io::stdout().lock(), write)
}

/// The same, for text with colours, which are dropped unless a terminal wants them.
pub fn print_styled(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    match IS_STDOUT_TAKEN.load(Relaxed) {
        true => write_all(AutoStream::auto(io::stderr().lock()), write),
        false => write_all(AutoStream::auto(io::stdout().lock()), write),
    }
}

static IS_STDOUT_TAKEN: AtomicBool = AtomicBool::new(false);

/// Sends reports to standard error from now on, since standard output is another program's.
#[cfg(target_os = "linux")]
pub fn leave_stdout_alone() {
    IS_STDOUT_TAKEN.store(true, Relaxed);
}

/// The same, or to a file without the colours.
pub fn save_styled(path: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if path.is_none() {
        return print_styled(write);
    }
    let mut plain = anstream::StripStream::new(Vec::new());
    write(&mut plain)?;
    save(path, |out| out.write_all(&plain.into_inner()))
}

/// Writes to the file if one is named, and otherwise to standard output.
pub fn save(path: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let Some(path) = path.filter(|path| *path != Path::new("-")) else { return print(write) };
    let mut magic = [0; 4];
    let is_recording =
        path.is_file() && File::open(path).and_then(|mut old| old.read_exact(&mut magic)).is_ok() && &magic == b"FLR\0";
    let is_named_so = path.is_file()
        && path
            .file_name()
            .is_some_and(|name| [".jfr.gz", ".zip"].iter().any(|end| name.to_string_lossy().ends_with(end)));
    ensure!(
        !is_recording && !is_named_so,
        "{} is a recording, and would be lost; write to another file",
        path.display()
    );
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    write_all(file, write).with_context(|| path.display().to_string())
}

fn write_all(out: impl Write, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, out);
    Ok(write(&mut out).and_then(|()| out.flush()).map_err(WriteError)?)
}

/// Also escapes what JSON allows but a terminal would act on.
struct InertJson;

impl serde_json::ser::Formatter for InertJson {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if !fragment.contains(is_active) {
            return out.write_all(fragment.as_bytes());
        }
        for c in fragment.chars() {
            if is_active(c) { write!(out, "\\u{:04x}", u32::from(c)) } else { write!(out, "{c}") }?;
        }
        Ok(())
    }
}

pub fn json_line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, InertJson))?;
    writeln!(out)
}

pub fn frames(stack: &Stack) -> Vec<String> {
    stack.iter().map(ToString::to_string).collect()
}

pub fn lines(stack: &Stack) -> Vec<Option<String>> {
    stack.iter().map(|frame| frame.place()).collect()
}

/// A stack in the older decoders' shape, and the blank line that ends an entry.
pub fn entry_stack(out: &mut dyn Write, stack: Option<&Stack>, depth: usize) -> io::Result<()> {
    let frames = stack.map_or(&[][..], |stack| stack);
    for (index, frame) in frames.iter().take(depth).enumerate() {
        let place = frame.place().map(|place| format!("  {}", short_path(&place))).unwrap_or_default();
        writeln!(out, " - {:3}: {}", index + 1, printable(&format!("{frame}{place}")))?;
    }
    if frames.len() > depth {
        writeln!(out, " - {:3} more frame(s) (pass --stack-depth={} to show)", frames.len() - depth, frames.len())?;
    }
    writeln!(out)
}

/// RFC 3339, in UTC.
pub fn utc(unix_ns: i64, decimals: usize) -> String {
    jiff::Timestamp::from_nanosecond(unix_ns.into())
        .map_or_else(|_| unix_ns.to_string(), |time| format!("{time:.decimals$}"))
}

/// `2026-12-25 06:00:00`, in UTC.
pub fn date(unix_ns: i64) -> String {
    utc(unix_ns, 0).replace('T', " ").replace('Z', "")
}

/// In quotes if it is text, and otherwise in hexadecimal.
pub fn payload_text(data: &[u8]) -> String {
    match str::from_utf8(data)
        .ok()
        .filter(|text| !text.contains(|c: char| pollcatch_analysis::text::is_active(c) && !c.is_whitespace()))
    {
        Some(text) => format!("\"{}\"", printable(text)),
        None => format!("0x{}", pollcatch_stacks::symbols::hex(data)),
    }
}
