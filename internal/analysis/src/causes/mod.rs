//! Groups long polls by the place in the program that they sat in.

mod cause;
mod held;
mod places;
mod ranking;

pub use cause::{Cause, Delays, HolderTally};
pub use places::{CauseKey, Part, Places};
pub use ranking::{Ranking, Starvation, Summary, rank};
