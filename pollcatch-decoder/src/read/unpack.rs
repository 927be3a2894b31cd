//! Opens gzip and zip, known by their content.

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek};

const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: &[u8] = b"PK\x03\x04";
const EMPTY_ZIP: &[u8] = b"PK\x05\x06";
const JFR: &[u8] = b"FLR\0";

/// Recordings shrink 3 to 100 times. Beyond the first 64 MiB, more than this is taken for a bomb.
const MAX_RATIO: u64 = 400;
const FREE_BYTES: u64 = 64 << 20;
const MAX_NESTING: u32 = 2;
const MAX_ZIP_ENTRIES: usize = 65_535;
/// A zip must be read from its end, so one that arrives as a stream is first copied to a temporary file.
const MAX_SPOOLED_LEN: u64 = 4 << 30;

/// Gets each stream's name and bytes.
pub type Visit<'a> = dyn FnMut(&str, &mut dyn Read) -> Result<()> + 'a;

/// The first bytes, and the whole stream again.
fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    input.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}

fn is_known(start: &[u8]) -> bool {
    [JFR, GZIP, ZIP].iter().any(|magic| start.starts_with(magic))
}

/// Whether the file is a recording, or an archive that may hold one. A zip that is damaged may.
pub fn looks_readable(mut file: File) -> bool {
    let start = peek(&mut file).map(|(start, _)| start).unwrap_or_default();
    let starts_known = |input: &mut dyn Read| peek(input).is_ok_and(|(start, _)| is_known(&start));
    match file.rewind() {
        Ok(()) if start.starts_with(GZIP) => starts_known(&mut MultiGzDecoder::new(file)),
        Ok(()) if start == ZIP => zip::ZipArchive::new(io::BufReader::new(file)).map_or(true, |mut archive| {
            let entries = 0..archive.len().min(MAX_ZIP_ENTRIES);
            entries.into_iter().any(|index| archive.by_index(index).map_or(true, |mut entry| starts_known(&mut entry)))
        }),
        _ => start == JFR,
    }
}

/// Calls `count` with the length of each read, and fails if that does.
struct Counted<R, F>(R, F);

impl<R: Read, F: Fn(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        (self.1)(len as u64).map(|()| len)
    }
}

impl<R: Seek, F> Seek for Counted<R, F> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// Unpacks one file, keeping count of how far it has expanded through all its layers.
pub struct Unpacker<'a> {
    progress: &'a dyn Fn(u64),
    /// At most the file's size, since a zip's entries may share their bytes.
    packed: Cell<u64>,
    file_len: u64,
    unpacked: Cell<u64>,
}

impl<'a> Unpacker<'a> {
    pub fn new(progress: &'a dyn Fn(u64), file_len: Option<u64>) -> Unpacker<'a> {
        Unpacker { progress, packed: Cell::new(0), file_len: file_len.unwrap_or(u64::MAX), unpacked: Cell::new(0) }
    }

    fn packed<R>(&self, input: R) -> Counted<R, impl Fn(u64) -> io::Result<()>> {
        Counted(input, |len| {
            (self.progress)(len);
            self.packed.set((self.packed.get() + len).min(self.file_len));
            Ok(())
        })
    }

    fn unpacked<R>(&self, input: R) -> Counted<R, impl Fn(u64) -> io::Result<()>> {
        Counted(input, |len| {
            self.unpacked.set(self.unpacked.get() + len);
            match self.unpacked.get().saturating_sub(FREE_BYTES) / MAX_RATIO > self.packed.get() {
                true => Err(io::Error::other(
                    "over the limit for compressed input, 400 times its size; if you trust it, unpack it first",
                )),
                false => Ok(()),
            }
        })
    }

    /// `file` must be able to seek.
    pub fn file(&self, name: &str, mut file: File, visit: &mut Visit<'_>) -> Result<()> {
        let (start, _) = peek(&mut file)?;
        file.rewind()?;
        if start == ZIP { self.zip(name, self.packed(file), 1, visit) } else { self.stream(name, file, visit) }
    }

    pub fn stream(&self, name: &str, input: impl Read, visit: &mut Visit<'_>) -> Result<()> {
        self.layer(name, &mut self.packed(input), 0, visit)
    }

    fn layer(&self, name: &str, input: &mut dyn Read, depth: u32, visit: &mut Visit<'_>) -> Result<()> {
        let (start, mut input) = peek(input)?;
        if !start.starts_with(GZIP) && start != ZIP && start != EMPTY_ZIP {
            return visit(name, &mut input);
        }
        ensure!(depth < MAX_NESTING, "at byte 0: archives are nested more than {MAX_NESTING} deep; unpack it first");
        if start.starts_with(GZIP) {
            return self.layer(name, &mut self.unpacked(MultiGzDecoder::new(input)), depth + 1, visit);
        }
        let mut spool = tempfile::tempfile().context("cannot make a temporary file for the zip; set TMPDIR")?;
        let len = io::copy(&mut input.take(MAX_SPOOLED_LEN), &mut spool)?;
        ensure!(len < MAX_SPOOLED_LEN, "at byte {len}: a zip in a stream can have at most 4 GiB; give it as a file");
        self.zip(name, spool, depth + 1, visit)
    }

    fn zip(&self, name: &str, input: impl Read + Seek, depth: u32, visit: &mut Visit<'_>) -> Result<()> {
        let mut archive = zip::ZipArchive::new(io::BufReader::new(input)).context("the zip is damaged or cut short")?;
        ensure!(archive.len() <= MAX_ZIP_ENTRIES, "the zip has more than {MAX_ZIP_ENTRIES} entries; unpack it first");
        let (mut found, mut failure) = (false, None);
        for index in 0..archive.len() {
            let mut read_entry = || -> Result<()> {
                let entry = archive.by_index(index)?;
                let name = format!("{name}:{}", entry.name());
                let (start, mut entry) = peek(self.unpacked(entry))?;
                if is_known(&start) || (name.ends_with(".jfr") && !name.contains("__MACOSX/")) {
                    found = true;
                    self.layer(&name, &mut entry, depth, visit)?;
                }
                Ok(())
            };
            match read_entry() {
                Err(error) if error.is::<crate::output::WriteError>() => return Err(error),
                Err(error) => _ = failure.get_or_insert(error.context(format!("entry {}", index + 1))),
                Ok(()) => {}
            }
        }
        failure.map_or(Ok(()), Err)?;
        ensure!(found, "the zip holds no JFR recording");
        Ok(())
    }
}
