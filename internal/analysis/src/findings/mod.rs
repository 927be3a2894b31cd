//! The one list of findings. `rank` makes and orders it, and `words` says each in English.
//!
//! Every output takes this list. To add a kind of finding, add a variant to [`Finding`], and make it in [`rank()`]. The
//! compiler points to every other place that needs it.

mod finding;
mod rank;
pub mod words;

pub use finding::{BusyRuntime, Finding, LackOfCpu, SlowAwait, Slowness};
pub use rank::{Observed, rank};
