//! Where tasks wait, and which of those waits are findings. The service and the decoder both use it.

mod finding;
mod growth;
mod kind;
mod listing;
mod live;
mod place;
mod totals;

pub use finding::{Finding, FindingKind, Other, Role};
pub use kind::{Awaited, Parent};
pub use listing::{Listing, ParkedAt};
pub use place::Place;
pub use pollcatch_tokio_abi::names::AwaitKind;
pub use totals::{Episode, Queue, Waits};
