//! The internals that `pollcatch` and `pollcatch-decoder` share: the event payloads, the join of polls with samples,
//! and their grouping by cause.
//!
//! This crate has no stable API. Programs should use `pollcatch`, `asprof-jfr`, or the decoder's JSON.

#![forbid(unsafe_code)]
#![doc(hidden)]

mod analysis;
mod causes;
mod clock;
mod coverage;
mod futures;
pub mod payload;
mod poll;
mod side_file;
pub mod symbols;
pub mod text;
mod timeline;
mod wire;

pub use analysis::{Analysis, Findings, Options};
pub use causes::{Cause, Percentiles, rank};
pub use coverage::Coverage;
pub use futures::{FutureRow, FutureTable};
pub use poll::{Activity, Poll, PollSample, Source};
pub use side_file::SideFile;
