//! What the decoder has found, as types. The terminal, the JSON and the page all show these.

mod cause;
mod change;
mod order;
mod report;
mod waits;

pub use cause::{CauseJson, HolderJson, SpanJson};
pub use change::{Change, Diff, Side};
pub use order::Item;
pub use report::{Busy, Hot, Report};
pub use waits::ParkedJson;
