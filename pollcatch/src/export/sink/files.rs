//! Hands each finished file to the user's callback and to the uploader, on a thread of its own.

use crate::state::SharedCounters;
use crate::state::threads;
use crate::warn::shielded;
use asprof::{Error, FinishedFile};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

pub(crate) type OnFile = Box<dyn FnMut(&Path) + Send>;

/// The budget spares a file until the callback has had it, so this bounds what a stuck callback can keep on the disk.
const MAX_WAITING: usize = 16;

pub(crate) struct Files {
    counters: SharedCounters,
    channel: SyncSender<FinishedFile>,
}

impl Files {
    pub(crate) fn start(
        counters: &SharedCounters,
        mut callbacks: Vec<OnFile>,
    ) -> Result<(Files, JoinHandle<()>), Error> {
        let (channel, files) = mpsc::sync_channel::<FinishedFile>(MAX_WAITING);
        let thread = threads::spawn("pollcatch-files", move || {
            for file in files {
                for callback in &mut callbacks {
                    shielded(|| callback(file.path()));
                }
            }
        })?;
        Ok((Files { counters: counters.clone(), channel }, thread))
    }

    pub(super) fn offer(&self, file: FinishedFile) {
        self.counters.lock().files_dropped += u64::from(self.channel.try_send(file).is_err());
    }
}
