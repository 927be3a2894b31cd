//! Groups long polls by the place in the program that they sat in.

mod advice;
mod cause;
mod held;
mod places;
mod ranking;

pub use advice::{DEBUG_SETTING, advice};
pub use cause::{Cause, Delays, HolderTally};
pub use places::{Key, Part, Places};
pub use ranking::{Ranking, Starvation, Summary, rank};
