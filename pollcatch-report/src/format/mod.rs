//! The payloads of pollcatch's user events. `docs/formats.md` gives their layouts, which never change.

mod awaits;
mod coverage;
mod future;
mod interval;
mod journal;
mod legacy;
mod names;
mod record;
pub(crate) mod wire;

pub use awaits::AwaitsV1;
pub use coverage::{CoverageV3, Gap, PollCounts, ProcessV1, Seen};
pub use future::{FuturePollV1, FutureV1, Outcome};
pub use interval::Interval;
pub use journal::{EndedPoll, JournalV1, Logged, LoggedKind};
pub use legacy::{PollV1, PollV2};
pub use names::{Names, NamesWriter};
pub use record::PollV4;
