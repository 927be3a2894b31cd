//! The usual fix for each kind of cause.

use crate::blame::Unheld;
use crate::causes::Cause;
use pollcatch_format::{Activity, WaitKind};

/// What a build needs for lines.
pub const DEBUG_SETTING: &str = "[profile.release]\ndebug = \"limited\"";

/// One line on what is usually done about it.
pub(super) fn advice(cause: &Cause) -> &'static str {
    // Only what the culprit called counts, and generic arguments may name anything.
    let called = cause.stack.iter().flat_map(|(stack, index)| &stack[..index.map_or(stack.len(), |index| index + 1)]);
    let called: Vec<String> = called.map(|frame| pollcatch_stacks::symbols::function(&frame.symbol)).collect();
    let passes = |name: &str| called.iter().any(|function| function.contains(name));
    if cause.unfinished > 0 && passes("block_in_place") {
        return "This `block_in_place` never returned. Nothing else in its task runs meanwhile, so await the future in its place.";
    }
    if cause.keeps_waiting.is_some() {
        return "Do this work outside the lock: take what it needs, drop the guard, and lock again to store the result.";
    }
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
    let call = cause.stack.as_ref().and_then(|(stack, _)| crate::frames::system_call(stack));
    match wait.kind {
        // These never wait for a peer.
        _ if call.as_deref() == Some("socket") || (call.as_deref() == Some("accept4") && passes("tokio::net")) => {
            "The kernel was growing the table of descriptors. Grow it before any thread starts, by `dup2` to a high number."
        }
        WaitKind::Sleep => "Use `tokio::time::sleep(..).await`.",
        WaitKind::Lock => match cause.unheld {
            Some(Unheld::ReadTwice | Unheld::Itself) => {
                "Look up this stack for a guard of the same lock. Pass that guard down, or drop it before locking again."
            }
            Some(Unheld::AcrossAwait) => "Drop the lock's guard before any `await`, and before locking it again.",
            None if passes("tokio::sync::") && passes("blocking_") => {
                "Await the lock, in place of its `blocking_` call."
            }
            None if passes("tokio::") => {
                "The lock is inside Tokio, and many threads wanted it at once. No fix is known."
            }
            None => "Make its holder do the slow work outside the lock. An async lock would only hide the wait.",
        },
        WaitKind::Channel | WaitKind::Condvar | WaitKind::Thread
            if (passes("tokio::sync::") && passes("blocking_")) || passes("block_on") =>
        {
            "Await it, in place of blocking on it."
        }
        WaitKind::Channel => "Await a `tokio::sync` channel, or move the wait to `spawn_blocking`.",
        WaitKind::Condvar => "Await a `tokio::sync::Notify`, or move the wait to `spawn_blocking`.",
        WaitKind::Thread if passes("rayon") => {
            "Start the work with `rayon::spawn`, and await its result on a `oneshot`."
        }
        WaitKind::Thread => "Run the work with `spawn_blocking`, and await that.",
        _ if passes("std::process::") => "Use `tokio::process::Command`.",
        WaitKind::Child => "Use `tokio::process::Command`.",
        WaitKind::Socket => "Use an async client, or move the call to `spawn_blocking`.",
        WaitKind::File => "Use `tokio::fs`, or move the call to `spawn_blocking`.",
        WaitKind::Pipe if wait.target.as_ref().is_some_and(|name| !name.starts_with('/')) => {
            "Write from a thread of its own, as `tracing-appender` does."
        }
        WaitKind::Pipe => "Use Tokio's pipes, or move the call to `spawn_blocking`.",
        WaitKind::PageFault => "The memory was not resident. Touch a mapped file inside `spawn_blocking`.",
        WaitKind::Other => "Move the call to `spawn_blocking`, or make it before the runtime starts.",
    }
}
