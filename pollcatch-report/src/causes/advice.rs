//! The usual fix for each kind of cause.

use super::cause::Cause;
use crate::poll::{Activity, WaitKind};

/// What a build needs for lines.
pub const DEBUG_SETTING: &str = "[profile.release]\ndebug = \"limited\"";

/// One line on what is usually done about it.
pub fn advice(cause: &Cause) -> &'static str {
    let passes =
        |name: &str| cause.stack.iter().any(|(stack, _)| stack.iter().any(|frame| frame.symbol.contains(name)));
    let Some(wait) = cause.waits.heaviest().filter(|_| cause.activities.heaviest() == Some(Activity::Blocked)) else {
        return match cause.activities.heaviest() {
            Some(Activity::OnCpu) if passes("std::fs::") || passes("std::sys::fs::") => {
                "File calls hold the worker even when they need no disk. Use `tokio::fs`, or `spawn_blocking`."
            }
            Some(Activity::OnCpu) => "Move the work to `spawn_blocking`, or yield between pieces of it.",
            Some(Activity::Blocked) => "Use the async form of the call, or move it to `spawn_blocking`.",
            _ => "Too little of it was seen to say why it was long.",
        };
    };
    let call = cause.stack.as_ref().and_then(|(stack, _)| crate::symbols::system_call(stack));
    match wait.kind {
        // These never wait for a peer.
        _ if call.as_deref() == Some("socket") || (call.as_deref() == Some("accept4") && passes("tokio::net")) => {
            "The kernel was growing the table of descriptors. Grow it before any thread starts, by `dup2` to a high number."
        }
        WaitKind::Sleep => "Use `tokio::time::sleep(..).await`.",
        WaitKind::Lock if cause.unheld > 0 && (passes("Mutex") || passes("RwLock")) => {
            "No thread seems to hold the lock, so its guard may be held across an `await`. Drop the guard first."
        }
        WaitKind::Lock
            if passes("mpsc") || passes("mpmc") || passes("Condvar") || passes("JoinHandle") || passes("block_on") =>
        {
            "It waits for another thread. Await a `tokio::sync` channel, or move the wait to `spawn_blocking`."
        }
        WaitKind::Lock => "Do the slow work outside the lock, or use a `tokio::sync` lock.",
        _ if passes("std::process::") => "Use `tokio::process::Command`.",
        WaitKind::Child => "Use `tokio::process::Command`.",
        WaitKind::Socket => "Use an async client, or move the call to `spawn_blocking`.",
        WaitKind::File => "Use `tokio::fs`, or move the call to `spawn_blocking`.",
        WaitKind::Pipe if wait.target.is_some() => "Write from a thread of its own, as `tracing-appender` does.",
        WaitKind::Pipe => "Use Tokio's pipes, or move the call to `spawn_blocking`.",
        WaitKind::PageFault => "The memory was not resident. Touch a mapped file inside `spawn_blocking`.",
        WaitKind::Other => "Move the call to `spawn_blocking`, or make it before the runtime starts.",
    }
}
