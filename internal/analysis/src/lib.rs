//! Long polls and snapshots go in, and one ranked list of findings comes out.
//!
//! This crate is a part of pollcatch, and has no stable API.

#![deny(unsafe_code)]
#![doc(hidden)]

mod blame;
pub mod causes;
mod coverage;
pub mod findings;
pub mod frames;
mod occurrences;
mod tally;
pub mod text;
pub mod waits;

pub use blame::{Blame, PollExt, Unheld, Verdict, blame};
pub use coverage::Coverage;
pub use occurrences::{Occurrence, Occurrences};
pub use tally::{Lengths, Percentiles, Tally, scale, sum};
