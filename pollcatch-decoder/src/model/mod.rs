//! What the decoder has found, as the JSON has it. The terminal, the page and `top` show these too.

mod awaits;
mod cause;
mod diff;
#[cfg(target_os = "linux")]
pub mod dump;
mod finding;
mod report;
mod waits;

pub use awaits::{AwaitJson, ProfileJson};
pub use cause::{CauseJson, HolderJson, SpanJson};
pub use diff::{Change, Compared, Diff, Side};
pub use finding::FindingJson;
pub use report::Report;
pub use waits::{ParkedJson, PlaceJson};
