//! The locks around the calls that are not thread-safe, which close when the process exits or forks.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) static COMMANDS: Mutex<()> = Mutex::new(());
/// Apart from `COMMANDS`, so that registering an event never waits for a flush.
pub(crate) static REGISTRY: Mutex<()> = Mutex::new(());
pub(crate) static EXITING: AtomicBool = AtomicBool::new(false);
pub(crate) static FORKED: AtomicBool = AtomicBool::new(false);

/// Why the library can no longer be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Closed {
    /// The process is running its exit handlers.
    Exiting,
    /// This is a forked child. The library's threads, locks and file belong to the parent.
    Forked,
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Closed::Exiting => "the process is exiting, and the profiler with it",
            Closed::Forked => {
                "the profiler cannot be used in a forked child, because it belongs to the parent; load it after the fork"
            }
        })
    }
}

impl std::error::Error for Closed {}

type Guard = MutexGuard<'static, ()>;

/// The lock to hold around `asprof_execute`, which is not thread-safe. Process exit waits for it.
#[derive(Debug)]
pub struct CommandLock {
    _held: Guard,
}

impl CommandLock {
    /// Waits for the lock.
    ///
    /// # Errors
    ///
    /// If the process is exiting, or is a forked child.
    pub fn take() -> Result<CommandLock, Closed> {
        lock(&COMMANDS).map(|held| CommandLock { _held: held })
    }

    /// Notes whether a recording is running, for [`is_recording`](crate::is_recording) and for a forked child.
    ///
    /// Such a child then skips the library's exit handler, which would finish the parent's file.
    pub fn set_recording(&self, recording: bool) {
        crate::RECORDING.store(recording, Ordering::Relaxed);
    }
}

/// The lock to hold around `asprof_register_jfr_event`, whose table is freed at exit. Process exit waits for it.
#[derive(Debug)]
pub struct RegistryLock {
    _held: Guard,
}

impl RegistryLock {
    /// Waits for the lock.
    ///
    /// # Errors
    ///
    /// If the process is exiting, or is a forked child.
    pub fn take() -> Result<RegistryLock, Closed> {
        lock(&REGISTRY).map(|held| RegistryLock { _held: held })
    }
}

/// Whether, and why, the library can no longer be called.
#[inline]
pub fn closed() -> Option<Closed> {
    if FORKED.load(Ordering::Relaxed) {
        Some(Closed::Forked)
    } else {
        EXITING.load(Ordering::Relaxed).then_some(Closed::Exiting)
    }
}

fn lock(mutex: &'static Mutex<()>) -> Result<Guard, Closed> {
    // Checked first as well: in a forked child, the lock's holder may no longer exist.
    closed().map_or(Ok(()), Err)?;
    let held = mutex.lock().unwrap_or_else(PoisonError::into_inner);
    closed().map_or(Ok(held), Err)
}
