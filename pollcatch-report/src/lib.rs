//! The internals that `pollcatch` and `pollcatch-decoder` share: the event payloads, the join of a recording's events
//! into polls, the naming of their frames, and the blame.
//!
//! This crate has no stable API. Programs should use `pollcatch`, `asprof-jfr`, or the decoder's JSON.

#![deny(unsafe_code)]
#![doc(hidden)]

mod blame;
pub mod causes;
pub mod format;
mod join;
pub mod linked;
mod poll;
mod stack;
pub mod symbols;
mod tally;
pub mod text;
pub mod waits;

pub use blame::{Blame, Verdict, blame};
pub use join::{Analysis, Coverage, Findings, FutureRow, FutureTable, Options, SideFile};
pub use poll::{Activity, Holder, Poll, PollSample, Shortage, Source, Span, Unheld, Victim, Wait, WaitKind};
pub use stack::{Address, Frame, Function, Module, Stack};
pub use tally::{Lengths, Percentiles, Tally, scale, sum};
