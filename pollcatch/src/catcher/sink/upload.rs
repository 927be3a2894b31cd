//! Uploads finished files to an object store that the user built. A slow or dead store holds up only this thread.

use super::files::OnFile;
use crate::catcher::shared::Shared;
use crate::warn::warn;
use crate::{Error, ErrorKind, lock};
use object_store::{ObjectStore, PutOptions};
use pollcatch_report::format::ProcessV1;
use pollcatch_report::text::printable;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
const TIME_LIMIT: Duration = Duration::from_secs(120);
const MAX_WAITING: usize = 4096;

struct Uploader {
    shared: Arc<Shared>,
    store: Arc<dyn ObjectStore>,
    folder: object_store::path::Path,
    /// The files wait on the disk, where the budget may delete them.
    waiting: VecDeque<PathBuf>,
    is_failing: bool,
}

/// Each file goes to `PREFIX/HOST/PROCESS-RUN/NAME`. Returns the callback that queues one.
pub(in crate::catcher) fn start(
    shared: &Arc<Shared>,
    store: Arc<dyn ObjectStore>,
    prefix: &str,
    process: &ProcessV1,
) -> Result<(OnFile, JoinHandle<()>), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("pollcatch-send").build();
    let runtime = runtime
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start the uploader: {cause}")).caused_by(cause))?;
    let run = format!("{}-{:016x}", process.process_id, process.run);
    let folder = prefix.split('/').chain([&*process.host, &run]).collect();
    let uploader = Uploader { shared: Arc::clone(shared), store, folder, waiting: VecDeque::new(), is_failing: false };
    let (queue, files) = mpsc::channel();
    // A runtime may not be dropped inside another, where a failed start would drop it.
    let runtime = std::mem::ManuallyDrop::new(runtime);
    let thread =
        shared.spawn("pollcatch-send", move || uploader.run(&files, &std::mem::ManuallyDrop::into_inner(runtime)))?;
    Ok((Box::new(move |file: &Path| _ = queue.send(file.to_path_buf())), thread))
}

impl Uploader {
    fn run(mut self, files: &Receiver<PathBuf>, runtime: &tokio::runtime::Runtime) {
        let (mut retry, mut not_before) = (FIRST_RETRY, Instant::now());
        loop {
            let wait = if self.waiting.is_empty() {
                Duration::MAX
            } else {
                not_before.saturating_duration_since(Instant::now())
            };
            match files.recv_timeout(wait) {
                Ok(file) if self.waiting.len() < MAX_WAITING => self.waiting.push_back(file),
                Ok(_) => lock(&self.shared.counters).files_dropped += 1,
                Err(RecvTimeoutError::Timeout) if self.send_next(runtime) => retry = FIRST_RETRY,
                Err(RecvTimeoutError::Timeout) => {
                    (not_before, retry) = (Instant::now() + retry, (retry * 2).min(LAST_RETRY))
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        while !self.waiting.is_empty() && self.send_next(runtime) {}
        lock(&self.shared.counters).files_dropped += self.waiting.len() as u64;
    }

    /// Returns whether to go straight on to the next.
    fn send_next(&mut self, runtime: &tokio::runtime::Runtime) -> bool {
        let Some(file) = self.waiting.pop_front() else { return true };
        let Ok(bytes) = std::fs::read(&file) else {
            lock(&self.shared.counters).files_dropped += 1;
            return true;
        };
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let location = self.folder.parts().chain([(*name).into()]).collect();
        let put = async {
            tokio::time::timeout(TIME_LIMIT, self.store.put_opts(&location, bytes.into(), PutOptions::default())).await
        };
        let failure = runtime
            .block_on(put)
            .map_or_else(|late| Some(late.to_string()), |put| put.err().map(|error| error.to_string()));
        let was_failing = std::mem::replace(&mut self.is_failing, failure.is_some());
        match failure {
            None => lock(&self.shared.counters).files_uploaded += 1,
            Some(failure) => {
                if !was_failing {
                    warn(format_args!(
                        "cannot upload {file:?}, so files wait on the disk and are tried again: {}",
                        printable(&failure)
                    ));
                }
                // To the back, so that one file which the store refuses holds up no other.
                self.waiting.push_back(file);
            }
        }
        !self.is_failing
    }
}
