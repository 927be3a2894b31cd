//! Follows a recording while it is written, and reports on its last minute.

use crate::model::Report;
use crate::read::reading::Reading;
use anyhow::{Context, Result, ensure};
use asprof_jfr::{Chunk, Reader};
use pollcatch_analysis::PollExt;
use pollcatch_analysis::causes::Ranking;
use pollcatch_analysis::findings;
use pollcatch_analysis::waits::Waits;
use pollcatch_format::Snapshot;
use pollcatch_read::{Analysis, Options};
use pollcatch_stacks::symbols::DebugFiles;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const WINDOW_NS: i64 = 60_000_000_000;

pub(super) struct Follower {
    path: PathBuf,
    file: File,
    /// The file's first chunk, known by its start, and the end of the last whole chunk that has been read.
    first: Option<i64>,
    read_to: u64,
    analysis: Analysis,
    debug: DebugFiles,
    /// Those of the last minute, and the one before them.
    snapshots: Vec<Snapshot>,
    own: Vec<String>,
}

fn with_first_chunk<T>(mut file: &File, read: impl FnOnce(&Chunk<'_>) -> T) -> Option<T> {
    /// It holds the journal, and little else.
    const MAX_LEN: u64 = 1 << 20;
    file.rewind().ok()?;
    Reader::new(file.take(MAX_LEN)).next_chunk().ok()?.filter(Chunk::is_finished).map(|chunk| read(&chunk))
}

impl Follower {
    pub(super) fn open(path: &Path, debug: &[PathBuf], own: &[String]) -> Result<Follower> {
        let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(metadata.is_file(), "{} is not a file; name the live one, such as pollcatch.jfr", path.display());
        let (file, mut start) =
            (File::open(path).with_context(|| format!("cannot read {}", path.display()))?, Vec::new());
        (&file).take(4).read_to_end(&mut start)?;
        ensure!(b"FLR\0".starts_with(&start), "{} is not a live recording; `report` reads archives", path.display());
        let (analysis, debug) = (Analysis::new(Options::default()), DebugFiles::new(debug));
        Ok(Follower {
            path: path.into(),
            file,
            first: None,
            read_to: 0,
            analysis,
            debug,
            snapshots: Vec::new(),
            own: own.into(),
        })
    }

    fn read_new_chunks(&mut self) {
        let start = self.file.seek(SeekFrom::Start(self.read_to)).unwrap_or(0);
        let mut reader = Reader::new(&self.file);
        // An error at the end is a chunk that is still being written, and the reader passes over one in the middle.
        while let Some(chunk) = reader.next_chunk().transpose() {
            let Some(chunk) = chunk.ok().filter(Chunk::is_finished) else { continue };
            self.read_to = start + chunk.offset() + chunk.size() as u64;
            let _ = self.analysis.add_chunk(&chunk);
            self.snapshots.extend(self.analysis.take_snapshots());
            let since = chunk.start_unix_ns().saturating_sub(WINDOW_NS);
            let old = self.snapshots.partition_point(|snapshot| snapshot.unix_ns < since);
            self.snapshots.drain(..old.saturating_sub(1));
        }
        with_first_chunk(&self.file, |chunk| self.analysis.reread_journal(chunk));
    }

    /// The report's period is the minute up to the last sign of life.
    pub(super) fn refresh(&mut self) -> Report {
        self.read_new_chunks();
        // After a rotation or a restart, another recording is at the path.
        let at_path = File::open(&self.path)
            .ok()
            .and_then(|file| Some((with_first_chunk(&file, |chunk| chunk.start_unix_ns())?, file)));
        if let Some((first, file)) =
            at_path.filter(|&(first, _)| self.first.replace(first).is_some_and(|known| known != first))
        {
            (self.file, self.first, self.read_to) = (file, Some(first), 0);
            self.read_new_chunks();
        }
        let flushed = self.analysis.coverage().period.map_or(0, |(_, end)| end);
        let recent = self.analysis.recent(flushed.saturating_sub(WINDOW_NS));
        let end = recent.coverage.period.map_or(0, |(_, end)| end);
        let since = end.saturating_sub(WINDOW_NS);

        let (mut ranking, mut waits, mut kept) = (Ranking::new(&self.own), Waits::new(&self.own), 0);
        for mut poll in
            recent.polls.into_iter().chain(recent.busy).filter(|poll| !poll.finished || poll.end_unix_ns() >= since)
        {
            self.debug.name_stacks(poll.stacks_mut());
            poll.settle();
            ranking.add(&poll);
            kept += 1;
        }
        let run = recent.coverage.current_run;
        for mut snapshot in
            self.snapshots.iter().cloned().chain(recent.snapshots).filter(|snapshot| snapshot.run == run)
        {
            if snapshot.unix_ns < since {
                snapshot.forget_the_past();
            }
            self.debug.name_stacks(snapshot.stacks_mut());
            waits.add(snapshot);
        }
        let reading = Reading::of_period(recent.coverage, waits, kept, (since, end));
        let observed = reading.observe(ranking.finish());
        Report::new(&reading, &observed, &findings::rank(&observed, &reading.coverage), Vec::new())
    }
}
