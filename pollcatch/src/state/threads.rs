//! pollcatch's own threads.

use crate::hot_path::polls;
use crate::os::Thread;
use crate::sync::lock;
use std::sync::Mutex;
use std::thread::JoinHandle;

static OURS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// The kernel's ids for those that are running.
pub(crate) fn ours() -> Vec<u32> {
    lock(&OURS).clone()
}

/// Starts a thread that takes none of the program's signals, and whose polls are not timed.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, asprof::Error> {
    asprof::spawn_without_signals(name, move || {
        let id = Thread::current().id;
        lock(&OURS).push(id);
        polls::ignore_this_thread();
        let result = work();
        lock(&OURS).retain(|&other| other != id);
        result
    })
}
