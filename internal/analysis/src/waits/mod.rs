//! Where tasks wait, and for how long. The service and the decoder both use it.

mod evidence;
mod growth;
mod kind;
mod listing;
mod live;
mod place;
mod profile;
mod requests;
mod servers;
mod stuck;
mod totals;
mod troubles;

pub use evidence::{Involved, Relation, Trouble, WaitEvidence};
pub use growth::Growth;
pub use kind::{Awaited, Parent};
pub use listing::{Listing, ParkedAt};
pub use place::Place;
pub use pollcatch_tokio_abi::names::AwaitKind;
pub use profile::{AwaitProfile, AwaitTotal, Interlude, Meanwhile, Unpolled};
pub use requests::{LabelTotal, RequestPart, Requests, SlowestRequest};
pub use stuck::FAR_LONGER;
pub use totals::{Episode, Queue, Waits};
