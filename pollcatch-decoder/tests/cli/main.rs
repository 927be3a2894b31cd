//! The decoder, run as users run it.
//!
//! `tests/recordings` holds a file of each format version, made by the `make_fixture` example. They never change.
#![cfg(unix)]

mod commands;
mod files;
mod hostile;
mod page;
mod read_everything;
mod shared;
mod support;
