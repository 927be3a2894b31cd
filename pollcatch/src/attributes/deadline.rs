//! Fails a test that has not ended in time. It uses no Tokio timer, since the test's clock may be paused.

use crate::sync::lock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

/// A test that has been told to fail gets this long to unwind. It cannot if one of its threads is blocked.
const GRACE: Duration = Duration::from_secs(5);
/// The status with which a test binary says that a test has failed.
const FAILED: i32 = 101;

#[derive(Default)]
struct DeadlineState {
    waker: Option<Waker>,
    message: Option<String>,
}

/// Dropping it calls the deadline off.
pub(crate) struct Deadline {
    state: Arc<Mutex<DeadlineState>>,
    _running: Sender<()>,
}

impl Deadline {
    /// `describe` makes the message, on another thread, before the test is disturbed.
    pub(crate) fn start(timeout: Duration, describe: impl FnOnce() -> String + Send + 'static) -> Deadline {
        let (state, (running, ended)) = (Arc::new(Mutex::new(DeadlineState::default())), mpsc::channel());
        let its = Arc::clone(&state);
        std::thread::spawn(move || {
            let is_late = |limit| ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
            if !is_late(timeout) {
                return;
            }
            let message = describe();
            lock(&its).message = Some(message.clone());
            if let Some(waker) = lock(&its).waker.take() {
                waker.wake();
            }
            if is_late(GRACE) {
                crate::warn::warn(format_args!(
                    "{message}\nA thread of the test is blocked, so no other test can be run."
                ));
                std::process::exit(FAILED);
            }
        });
        Deadline { state, _running: running }
    }

    /// Called before each poll of the test's body. It panics once the time is up.
    pub(crate) fn check(&self, waker: &Waker) {
        let mut state = lock(&self.state);
        // The waker of `block_on` stays the same.
        state.waker.get_or_insert_with(|| waker.clone());
        if let Some(message) = state.message.take() {
            drop(state);
            panic!("{message}");
        }
    }
}
