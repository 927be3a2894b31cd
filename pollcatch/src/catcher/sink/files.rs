//! Hands each finished file to the user's callback and to the uploader, on a thread of its own.

use crate::catcher::shared::Shared;
use crate::warn::shielded;
use crate::{Error, lock};
use asprof::FinishedFile;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

pub(in crate::catcher) type OnFile = Box<dyn FnMut(&Path) + Send>;

/// The budget spares a file until the callback has had it, so this bounds what a stuck callback can keep on the disk.
const MAX_WAITING: usize = 16;

pub(in crate::catcher) struct Files {
    shared: Arc<Shared>,
    channel: SyncSender<FinishedFile>,
}

impl Files {
    pub(in crate::catcher) fn start(
        shared: &Arc<Shared>,
        mut callbacks: Vec<OnFile>,
    ) -> Result<(Files, JoinHandle<()>), Error> {
        let (channel, files) = mpsc::sync_channel::<FinishedFile>(MAX_WAITING);
        let deliver =
            move |file: FinishedFile| callbacks.iter_mut().for_each(|callback| shielded(|| callback(file.path())));
        let thread = shared.spawn("pollcatch-files", move || files.into_iter().for_each(deliver))?;
        Ok((Files { shared: Arc::clone(shared), channel }, thread))
    }

    pub(super) fn offer(&self, file: FinishedFile) {
        lock(&self.shared.counters).files_dropped += u64::from(self.channel.try_send(file).is_err());
    }
}
