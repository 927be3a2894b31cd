//! Where tasks wait, and which of those waits are findings. The service and the decoder both use it.

mod finding;
mod growth;
mod listing;
mod place;
mod snapshot;
mod totals;

pub use finding::{Finding, FindingKind, Other, Role};
pub use listing::{Listing, ParkedAt};
pub use place::{AwaitKind, Place};
pub use snapshot::{Await, Joins, Limit, Parked, STUCK_NS, Snapshot, Taken, Waited};
pub use totals::{Episode, Queue, Waits};
