//! Reads every whole chunk of the inputs once, and says what could not be used.

use crate::output::{self, WriteError};
use crate::read::sources::Inputs;
use crate::read::unpack::{self, Unpacker};
use anyhow::{Context, Result, anyhow, bail, ensure};
use asprof_jfr::{Chunk, ErrorKind, Reader, UserEvent};
use foldhash::HashMap;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pollcatch_analysis::text::parse_duration;
use pollcatch_format::JournalV2;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_WARNINGS: usize = 100;
const MAX_DEPTH: usize = 16;

/// What reading left out.
#[derive(Debug, Default)]
pub struct InputGaps {
    pub warnings: Vec<String>,
    /// Whether something that was once written whole could not be read. An unfinished tail is not that.
    pub damaged: bool,
    unlisted: u64,
}

impl InputGaps {
    fn add(&mut self, name: &str, problem: impl std::fmt::Display, damaged: bool) {
        self.damaged |= damaged;
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(format!("{name}: {problem}"));
        } else {
            self.unlisted += 1;
        }
    }
}

/// A folder stands for the recordings under it, in order of name, which for rotated files is that of time.
fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") {
        ensure!(!io::stdin().is_terminal(), "standard input is a terminal; pipe a recording to it, or name a file");
        return Ok(vec![path.into()]);
    }
    let is_duration = path.to_str().is_some_and(|text| parse_duration(text).is_ok());
    let hint = if is_duration { " (a least length goes after the files, in a command that takes one)" } else { "" };
    if !fs::metadata(path).with_context(|| format!("cannot read {}{hint}", path.display()))?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    search(path, 0, &mut files)?;
    ensure!(!files.is_empty(), "{} holds no recordings", path.display());
    files.sort();
    Ok(files)
}

/// Recordings are known by their content. Links, hidden folders and caches such as
/// Cargo's `target` are not entered.
fn search(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let entries: Vec<PathBuf> = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    for path in entries {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let looks_readable = || File::open(&path).is_ok_and(unpack::looks_readable);
        if name.starts_with('.') {
            continue;
        } else if path.is_file() && (name.ends_with(".jfr") || name.ends_with(".jfr.gz") || looks_readable()) {
            files.push(path);
        } else if path.is_dir() && !path.is_symlink() && depth < MAX_DEPTH && !path.join("CACHEDIR.TAG").exists() {
            search(&path, depth + 1, files)?;
        }
    }
    Ok(())
}

fn regular_len(path: &Path) -> Option<u64> {
    fs::metadata(path)
        .ok()
        .filter(|metadata| metadata.is_file() && path != Path::new("-"))
        .map(|metadata| metadata.len())
}

/// It draws only on a terminal, and not for input that is read in a moment.
fn progress_bar(files: &[PathBuf]) -> ProgressBar {
    let (bar, template) = match files.iter().map(|file| regular_len(file)).sum::<Option<u64>>() {
        Some(total) if total < 8 << 20 => return ProgressBar::hidden(),
        Some(total) => (ProgressBar::new(total), "reading {wide_bar} {bytes} of {total_bytes}"),
        None => (ProgressBar::no_length(), "reading {bytes}"),
    };
    bar.with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

struct FolderWalk<'a> {
    visit: &'a mut dyn FnMut(&Chunk<'_>) -> Result<()>,
    gaps: InputGaps,
    /// Whether each chunk read, known by its start, was finished.
    seen: HashMap<(i64, i64), bool>,
    chunks: u64,
}

impl FolderWalk<'_> {
    fn stream(&mut self, name: &str, input: &mut dyn Read) -> Result<()> {
        let mut reader = Reader::new(input);
        let (mut repeats, mut has_journal) = (0, false);
        loop {
            match reader.next_chunk() {
                Ok(None) => break,
                Ok(Some(chunk)) if self.is_repeat(&chunk) => repeats += 1,
                Ok(Some(chunk)) => {
                    let is_page = |event: UserEvent<'_>| JournalV2::is_page(event.name);
                    has_journal |=
                        chunk.offset() == 0 && chunk.size() < 1 << 20 && chunk.user_events().flatten().any(is_page);
                    self.chunk(name, &chunk, has_journal)?;
                }
                // The journal makes up for the tail of a file that is live, or whose process was killed.
                Err(error) if has_journal && error.kind() == ErrorKind::Unfinished => {}
                Err(error) => {
                    self.gaps.add(name, &error, !matches!(error.kind(), ErrorKind::Unfinished | ErrorKind::StrayBytes))
                }
            }
        }
        if repeats > 0 {
            self.gaps.add(name, format_args!("{repeats} of its chunks had been read already, and count once"), false);
        }
        Ok(())
    }

    fn is_repeat(&mut self, chunk: &Chunk<'_>) -> bool {
        self.chunks += 1;
        let key = (chunk.start_unix_ns(), chunk.start_ticks());
        let repeat = self.seen.get(&key).is_some_and(|&finished| finished || !chunk.is_finished());
        *self.seen.entry(key).or_default() |= chunk.is_finished();
        repeat
    }

    fn chunk(&mut self, name: &str, chunk: &Chunk<'_>, has_journal: bool) -> Result<()> {
        if !chunk.is_finished() && !has_journal {
            let offset = chunk.offset();
            let problem = "the last chunk is unfinished, which is normal while the program runs or after a kill; its last few seconds may be missing";
            self.gaps.add(name, format_args!("at byte {offset}: {problem}"), false);
        }
        match (self.visit)(chunk) {
            Err(error) if error.is::<asprof_jfr::Error>() => self.gaps.add(name, error, true),
            result => result?,
        }
        Ok(())
    }
}

/// Gives `visit` each chunk. An `asprof_jfr::Error` from it becomes a warning. It fails if nothing could be read.
pub fn read(inputs: &Inputs, mut visit: impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<InputGaps> {
    walk(inputs, true, &mut visit)
}

/// The same, for a command that prints as it reads. On a terminal, its output is the sign of progress.
pub fn read_printing(inputs: &Inputs, mut visit: impl FnMut(&Chunk<'_>) -> Result<()>) -> Result<InputGaps> {
    walk(inputs, !io::stdout().is_terminal(), &mut visit)
}

fn walk(inputs: &Inputs, show_progress: bool, visit: &mut dyn FnMut(&Chunk<'_>) -> Result<()>) -> Result<InputGaps> {
    let files = inputs.files.iter().map(|path| expand(path)).collect::<Result<Vec<_>>>()?.concat();
    let bar = if show_progress { progress_bar(&files) } else { ProgressBar::hidden() };
    let progress = |len: u64| bar.inc(len);
    let mut walk = FolderWalk { visit, gaps: InputGaps::default(), seen: HashMap::default(), chunks: 0 };
    for path in &files {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let (chunks_before, warnings_before) = (walk.chunks, walk.gaps.warnings.len());
        let (len, visit) = (regular_len(path), &mut |name: &str, input: &mut dyn Read| walk.stream(name, input));
        let unpacker = Unpacker::new(&progress, len);
        let result = match (is_stdin, len) {
            (true, _) => unpacker.stream(&name, io::stdin().lock(), visit),
            (_, Some(_)) => File::open(path).map_err(Into::into).and_then(|file| unpacker.file(&name, file, visit)),
            (_, None) => File::open(path).map_err(Into::into).and_then(|pipe| unpacker.stream(&name, pipe, visit)),
        };
        match result {
            Err(error) if error.is::<WriteError>() => return Err(error),
            Err(error) => walk.gaps.add(&name, format_args!("{error:#}"), true),
            Ok(()) if walk.chunks == chunks_before && walk.gaps.warnings.len() == warnings_before => {
                walk.gaps.add(&name, "it holds no recording", true);
            }
            Ok(()) => walk.gaps.damaged |= walk.chunks == chunks_before,
        }
    }
    bar.finish_and_clear();

    let FolderWalk { mut gaps, seen, .. } = walk;
    if gaps.unlisted > 0 {
        gaps.warnings.push(format!("{} more stretches of the input could not be used", gaps.unlisted));
    }
    let fatal = seen
        .is_empty()
        .then(|| gaps.warnings.pop().map_or(anyhow!("the input holds no recording"), |last| anyhow!(last)));
    for warning in &gaps.warnings {
        output::say("warning", warning);
    }
    match fatal {
        Some(error) => bail!(error),
        None => Ok(gaps),
    }
}

pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
