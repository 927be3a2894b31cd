//! Where tasks wait, as the program itself is told of it.

use super::running::running;
use crate::hot_path::records::Record;
use crate::hot_path::take_limits;
use crate::namer::Namer;
use crate::snapshots::{self, RawSnapshot};
use pollcatch_analysis::waits::Listing;
use std::fmt;

/// Where every task waits, at one moment. It displays as a list, with the stuck and the most crowded lines first.
///
/// ```text
/// 91 of 92 tasks parked.
///
/// 89 tasks at shop::related  src/cache.rs:12, waiting for up to 1.37 s for a tokio Mutex
///     from shop::item  src/main.rs:40
/// ```
#[derive(Clone, Debug)]
pub struct Tasks(Result<Listing, String>);

/// Takes a snapshot of where every task waits, under a running [`Catcher`](crate::Catcher).
///
/// ```
/// eprintln!("{}", pollcatch::tasks());
/// ```
///
/// Any thread may call it, with or without a runtime, even while every worker is blocked. No task is polled or woken,
/// and no worker is paused. It blocks while it looks up lines that are new, so call it from a task with `spawn_blocking`.
pub fn tasks() -> Tasks {
    tasks_of(|_| true)
}

/// Only of the tasks whose records are `wanted`.
pub(crate) fn tasks_of(wanted: impl Fn(&Record) -> bool) -> Tasks {
    let Some(handle) = running() else { return Tasks(Err("no Catcher is running".into())) };
    let run = &handle.run;
    if let Some(reason) = &run.no_awaits {
        return Tasks(Err(reason.clone()));
    }
    let mut snapshot = snapshots::named(&RawSnapshot::take(run.started, wanted), run, &mut Namer::new(run.has_lines));
    snapshot.limits = take_limits(false);
    Tasks(Ok(Listing::new([&snapshot], &[])))
}

impl Tasks {
    /// How many tasks are parked, or `None` if awaits are not watched.
    pub fn parked(&self) -> Option<u64> {
        self.0.as_ref().ok().map(|listing| listing.parked)
    }
}

impl fmt::Display for Tasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(listing) => listing.fmt(f),
            Err(reason) => write!(f, "Awaits are not watched, because {reason}."),
        }
    }
}
