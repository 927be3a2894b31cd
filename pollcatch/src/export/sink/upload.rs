//! Uploads finished files to an object store that the user built. A slow or dead store holds up only this thread.

use super::files::OnFile;
use crate::state::threads;
use crate::state::{Flag, SharedCounters};
use crate::warn::warn;
use asprof::{Error, ErrorKind};
use object_store::{ObjectStore, PutOptions};
use pollcatch_analysis::text::printable;
use pollcatch_format::ProcessV1;
use std::collections::VecDeque;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::{Instant, timeout, timeout_at};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// For each request. A store's own client usually allows 30 s.
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// A larger file goes in parts of this size, the least that S3 takes, so that a slow link can finish each in time.
const PART_LEN: u64 = 5 << 20;
/// A file that the store refuses this often, for lack of rights, is left for the next process.
const MAX_REFUSALS: u32 = 3;
const MAX_WAITING: usize = 4096;
/// A hidden file with this ending says that the file which it names is yet to be sent, and holds its folder in the store.
const UNSENT: &str = ".unsent";

/// It waits on the disk, where the budget may delete it.
struct WaitingFile {
    file: PathBuf,
    folder: String,
    refusals: u32,
}

impl WaitingFile {
    fn marker(&self) -> PathBuf {
        self.file.with_file_name(format!(".{}{UNSENT}", self.file.file_name().unwrap_or_default().display()))
    }

    /// The files that earlier processes left beside this live one.
    fn left_beside(live: &Path) -> VecDeque<WaitingFile> {
        let (stem, entries) = (live.file_stem().unwrap_or_default(), fs::read_dir(live.with_file_name(".")));
        let left = |entry: fs::DirEntry| {
            let name = entry.file_name().to_str()?.strip_prefix('.')?.strip_suffix(UNSENT)?.to_string();
            if !name.starts_with(&format!("{}.", stem.display())) {
                return None;
            }
            let waiting = WaitingFile {
                file: live.with_file_name(name),
                folder: fs::read_to_string(entry.path()).ok()?,
                refusals: 0,
            };
            // The start has just given that one another name, under which it is queued again.
            (waiting.file != live || fs::remove_file(entry.path()).is_err())
                .then_some(waiting)
                .filter(|left| left.file != live)
        };
        entries.into_iter().flatten().flatten().filter_map(left).take(MAX_WAITING).collect()
    }
}

struct Uploader {
    counters: SharedCounters,
    is_uploading: Flag,
    store: Arc<dyn ObjectStore>,
    waiting: VecDeque<WaitingFile>,
    is_failing: bool,
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.is_uploading.set(false);
    }
}

/// Each file goes to `PREFIX/HOST/PROCESS-RUN/NAME`. Returns the callback that queues one.
pub(crate) fn start(
    counters: &SharedCounters,
    is_uploading: Flag,
    (store, prefix): (Arc<dyn ObjectStore>, String),
    process: &ProcessV1,
    live: &Path,
) -> Result<(OnFile, JoinHandle<()>), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("pollcatch-send").build();
    let runtime = runtime
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start the uploader: {cause}")).caused_by(cause))?;
    let folder = format!("{prefix}/{}/{}-{:016x}", process.host.replace('/', "_"), process.process_id, process.run);
    is_uploading.set(true);
    let uploader = Uploader {
        counters: counters.clone(),
        is_uploading,
        store,
        waiting: WaitingFile::left_beside(live),
        is_failing: false,
    };
    let (queue, files) = mpsc::unbounded_channel();
    // A runtime may not be dropped inside another, where a failed start would drop it.
    let runtime = std::mem::ManuallyDrop::new(runtime);
    // It is driven all the time, since a store that the service shares may have left connections on it.
    let work = move || std::mem::ManuallyDrop::into_inner(runtime).block_on(uploader.run(files));
    let enqueue = move |file: &Path| {
        let waiting = WaitingFile { file: file.into(), folder: folder.clone(), refusals: 0 };
        let _ = fs::write(waiting.marker(), &waiting.folder);
        let _ = queue.send(waiting);
    };
    Ok((Box::new(enqueue), threads::spawn("pollcatch-send", work)?))
}

impl Uploader {
    async fn run(mut self, mut files: UnboundedReceiver<WaitingFile>) {
        let (mut retry, mut not_before) = (FIRST_RETRY, Instant::now());
        loop {
            self.counters.lock().files_waiting = self.waiting.len() as u64;
            let next = if self.waiting.is_empty() {
                Ok(files.recv().await)
            } else {
                timeout_at(not_before, files.recv()).await
            };
            match next {
                Ok(Some(file)) if self.waiting.len() < MAX_WAITING => self.waiting.push_back(file),
                Ok(Some(_)) => self.counters.lock().files_dropped += 1,
                Ok(None) => break,
                Err(_) if self.send_next().await => retry = FIRST_RETRY,
                Err(_) => (not_before, retry) = (Instant::now() + retry, (retry * 2).min(LAST_RETRY)),
            }
        }
        while !self.waiting.is_empty() && self.send_next().await {}
        self.counters.lock().files_waiting = self.waiting.len() as u64;
    }

    async fn send(&self, waiting: &WaitingFile) -> Result<(), Box<dyn std::error::Error>> {
        let name = waiting.file.file_name().unwrap_or_default().to_string_lossy();
        let location: object_store::path::Path = waiting.folder.split('/').chain([&*name]).collect();
        let file = fs::File::open(&waiting.file)?;
        let next_part = || {
            let mut part = Vec::new();
            (&file).take(PART_LEN).read_to_end(&mut part).map(|_| part)
        };
        if file.metadata()?.len() <= PART_LEN {
            timeout(TIME_LIMIT, self.store.put_opts(&location, next_part()?.into(), PutOptions::default())).await??;
            return Ok(());
        }
        let mut upload = timeout(TIME_LIMIT, self.store.put_multipart_opts(&location, Default::default())).await??;
        let parts = async {
            while let Some(part) = Some(next_part()?).filter(|part| !part.is_empty()) {
                timeout(TIME_LIMIT, upload.put_part(part.into())).await??;
            }
            Ok(timeout(TIME_LIMIT, upload.complete()).await?.map(drop)?)
        };
        let sent = parts.await;
        if sent.is_err() {
            let _ = timeout(TIME_LIMIT, upload.abort()).await;
        }
        sent
    }

    /// Returns whether to go straight on to the next.
    async fn send_next(&mut self) -> bool {
        let Some(mut waiting) = self.waiting.pop_front() else { return true };
        let failure = match self.send(&waiting).await {
            Err(failure) if waiting.file.try_exists().unwrap_or(true) => failure,
            sent => {
                let (_, mut counters) = (fs::remove_file(waiting.marker()), self.counters.lock());
                *if sent.is_ok() { &mut counters.files_uploaded } else { &mut counters.files_dropped } += 1;
                self.is_failing &= sent.is_err();
                return true;
            }
        };
        use object_store::Error::{PermissionDenied, Unauthenticated};
        waiting.refusals +=
            u32::from(matches!(failure.downcast_ref(), Some(PermissionDenied { .. } | Unauthenticated { .. })));
        let (file, failure) = (&waiting.file, failure.to_string());
        if !std::mem::replace(&mut self.is_failing, true) {
            warn(format_args!(
                "cannot upload {file:?}, so files wait on the disk and are tried again: {}",
                printable(&failure)
            ));
        }
        match waiting.refusals {
            // To the back, so that one file which the store refuses holds up no other.
            ..MAX_REFUSALS => self.waiting.push_back(waiting),
            _ => self.counters.lock().files_dropped += 1,
        }
        false
    }
}
