//! What a recording holds, and how each payload is encoded. `docs/formats.md` gives the layouts, which never change.
//!
//! This crate is a part of pollcatch, and has no stable API.

#![deny(unsafe_code)]
#![doc(hidden)]

mod awaits;
mod coverage;
mod dump;
mod future;
mod interval;
mod journal;
mod legacy;
mod names;
mod poll;
mod record;
mod snapshot;
pub mod wire;

pub use awaits::AwaitsV2;
pub use coverage::{CoverageV3, Gap, PollCounts, ProcessV1, Seen};
pub use dump::{DumpV1, Proven};
pub use future::{FuturePollV1, FutureV1, Outcome};
pub use interval::Interval;
pub use journal::{EndedPoll, JournalV2, Logged, LoggedKind, SnapshotDraft};
pub use legacy::{PollV1, PollV2};
pub use names::{Names, NamesWriter};
pub use poll::{Activity, Holder, Poll, PollSample, Shortage, Source, Span, Victim, Wait, WaitKind};
pub use record::PollV4;
pub use snapshot::{
    Await, EndedAwaits, Histogram, Joins, Limit, Parked, RequestAwait, RequestCounts, RequestState, STUCK_NS,
    SlowRequest, Snapshot, Taken, WaitEnd, Waited,
};
pub use wire::prefix;
