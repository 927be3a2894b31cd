//! From the files that the user names to polls, snapshots and samples.

pub mod filter;
pub mod input;
pub mod reading;
pub mod samples;
pub mod sources;
mod unpack;
