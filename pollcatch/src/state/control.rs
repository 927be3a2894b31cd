//! How the program tells a `Catcher`'s threads to flush and to stop, and learns that they have.

use crate::hot_path::{SETTINGS, slots};
use crate::sync::lock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

/// Answered, with whether the file is whole, once every poll that ended before it has reached every sink.
pub(crate) type SyncRequest = mpsc::Sender<bool>;

/// What the program has asked of the watchdog. The other threads follow the watchdog.
#[derive(Debug, Default)]
pub(crate) struct Control {
    is_stopping: AtomicBool,
    syncs: Mutex<Vec<SyncRequest>>,
}

impl Control {
    pub(crate) fn stop(&self) {
        self.is_stopping.store(true, Release);
        SETTINGS.set_catching(false);
        slots::sample_every(Duration::ZERO);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Acquire)
    }

    pub(crate) fn request_sync(&self, done: SyncRequest) {
        lock(&self.syncs).push(done);
        SETTINGS.wake();
    }

    pub(crate) fn take_syncs(&self) -> Vec<SyncRequest> {
        std::mem::take(&mut *lock(&self.syncs))
    }
}

/// Says that a thread is at work. An exit handler can wait on it, where it could not join the thread.
#[derive(Clone, Debug, Default)]
pub(crate) struct Flag(Arc<AtomicBool>);

impl Flag {
    pub(crate) fn set(&self, is_at_work: bool) {
        self.0.store(is_at_work, Release);
    }

    pub(crate) fn wait_until_clear(&self, limit: Duration) {
        let start = Instant::now();
        while self.0.load(Acquire) && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}
