//! The decoder, run as users run it.
//!
//! `tests/recordings` holds a file of each format version, made by the `make_fixture` example. They never change.
//! `poll-v4.jfr.gz` also has these scenes of `cases`, recorded in the same way: `victims`, `lock_queue`, `hangs kill`
//! and `dies kill`.
#![cfg(unix)]

#[cfg(target_os = "linux")]
mod changes;
mod commands;
mod current;
mod files;
mod hostile;
mod read_everything;
mod shared;
mod support;
