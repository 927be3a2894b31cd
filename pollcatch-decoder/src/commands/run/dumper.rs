//! Dumps a recorded process when it seems to hang, and keeps what that proves in its recording.

use crate::commands::follow::Follower;
use pollcatch_format::{DumpV1, Proven, STUCK_NS};
use pollcatch_inspect::{DumpSource, Hang, Proof, words};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

/// After each look comes a rest this many times as long as its work took, and at least this long.
const REST_RATIO: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_millis(300);
/// A dump that has findings sleeps for this long while it checks them, which is no work.
const RECHECK_TIME: Duration = Duration::from_secs(1);
/// The blank pages lie within this many bytes of a file's start.
const FIRST_CHUNK_LEN: usize = 256 << 10;

/// Dumps the process, and writes the worst findings over the blank pages of its file.
///
/// Any failure costs only those findings, as when the program has no debug types or may not be traced.
pub(super) fn dump_into(file: &Path, process_id: u32, debug: &[PathBuf]) -> Option<()> {
    let dump = pollcatch_inspect::dump(&DumpSource::Process(process_id), debug, &[]).ok()?;
    // What was proved before stands if the process has ended meanwhile.
    std::fs::read_link(format!("/proc/{process_id}/exe")).ok()?;
    let unix_ns = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_nanos() as i64;
    let proven = |proof: &Proof| {
        let (place, is_final) = (proof.at_fault[0].place(&dump.tasks), matches!(proof.hang, Hang::Deadlock));
        let (file, line) = (place.file.as_deref().unwrap_or_default().into(), place.line.unwrap_or(0));
        Proven { run: 0, unix_ns, is_final, function: place.function, file, line, text: words::of_proof(proof, &dump) }
    };
    // A task that only waits for ever, as at `pending()`, may be meant to.
    let mut findings = dump.proofs.iter().filter(|proof| proof.hang != Hang::Unwakeable).map(proven);
    let (file, mut start) = (File::options().read(true).write(true).open(file).ok()?, vec![0; FIRST_CHUNK_LEN]);
    let len = file.read_at(&mut start, 0).ok()?;
    let pages =
        memchr::memmem::find_iter(&start[..len], DumpV1::MAGIC).filter(|offset| offset + DumpV1::PAGE_LEN <= len);
    for offset in pages.take(DumpV1::PAGES) {
        file.write_all_at(&DumpV1::encode(findings.next().as_ref()), offset as u64).ok()?;
    }
    Some(())
}

/// The lines at which a recording has long waits that a dump could explain.
fn suspects(follower: &mut Follower) -> BTreeSet<String> {
    let report = follower.refresh();
    let stuck = report.stuck.iter().filter(|poll| poll.duration_ns >= STUCK_NS).map(|poll| poll.thread_id.to_string());
    report
        .parked
        .iter()
        .filter(|parked| parked.is_suspect)
        .map(|parked| parked.place.to_string())
        .chain(stuck)
        .collect()
}

/// Never returns. `live_files` gives the file that each running process is writing.
pub(super) fn watch(live_files: impl Fn() -> BTreeMap<u32, PathBuf>, debug: &[PathBuf]) {
    let mut followed: BTreeMap<u32, (Follower, BTreeSet<String>)> = BTreeMap::new();
    loop {
        let (began, files, mut slept) = (Instant::now(), live_files(), Duration::ZERO);
        followed.retain(|process_id, _| files.contains_key(process_id));
        for (process_id, file) in files {
            if !followed.contains_key(&process_id)
                && let Ok(follower) = Follower::open(&file, debug, &[])
            {
                followed.insert(process_id, (follower, BTreeSet::new()));
            }
            let Some((follower, known)) = followed.get_mut(&process_id) else { continue };
            let now = suspects(follower);
            if !now.is_subset(known) {
                dump_into(&file, process_id, debug);
                slept += RECHECK_TIME;
            }
            *known = now;
        }
        std::thread::sleep((began.elapsed().saturating_sub(slept) * REST_RATIO).max(SHORTEST_REST));
    }
}
