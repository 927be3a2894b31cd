//! Joins a recording's polls, stacks and samples into one model. Only the decoder needs it.
//!
//! This crate is a part of pollcatch, and has no stable API.

#![deny(unsafe_code)]
#![doc(hidden)]

mod analysis;
mod batches;
mod clock;
mod futures;
mod journal;
mod side_file;
mod timeline;
mod walks;

pub use analysis::{Analysis, Findings, Options};
pub use futures::{FutureRow, FutureTable};
pub use side_file::SideFile;
