//! Joins a recording's polls, stacks and samples into one model.

mod analysis;
mod batches;
mod clock;
mod coverage;
mod futures;
mod journal;
mod side_file;
mod timeline;
mod walks;

pub use analysis::{Analysis, Findings, Options};
pub use coverage::Coverage;
pub use futures::{FutureRow, FutureTable};
pub use side_file::SideFile;
