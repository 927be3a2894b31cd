//! What the decoder has found, as types. The terminal, the JSON and the page all show these.

mod cause;
mod change;
mod report;

pub use cause::{CauseJson, HolderJson, SpanJson};
pub use change::{Change, Diff, Side};
pub use report::{Hot, Report};
