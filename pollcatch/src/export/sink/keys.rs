//! The events that a `Catcher` writes.

use asprof::{Error, EventKey, Profiler};
use pollcatch_format::{AwaitsV2, CoverageV3, DumpV1, JournalV2, Names, PollV4, ProcessV1, Seen};

pub(super) struct EventKeys {
    pub(super) poll: EventKey,
    pub(super) names: EventKey,
    pub(super) coverage: EventKey,
    pub(super) process: EventKey,
    pub(super) seen: EventKey,
    pub(super) awaits: EventKey,
    pub(super) journal: EventKey,
    pub(super) dump: EventKey,
}

impl EventKeys {
    pub(super) fn register(profiler: Profiler) -> Result<EventKeys, Error> {
        Ok(EventKeys {
            poll: profiler.register_event(PollV4::NAME)?,
            names: profiler.register_event(Names::NAME)?,
            coverage: profiler.register_event(CoverageV3::NAME)?,
            process: profiler.register_event(ProcessV1::NAME)?,
            seen: profiler.register_event(Seen::NAME)?,
            awaits: profiler.register_event(AwaitsV2::NAME)?,
            journal: profiler.register_event(JournalV2::NAME)?,
            dump: profiler.register_event(DumpV1::NAME)?,
        })
    }
}
