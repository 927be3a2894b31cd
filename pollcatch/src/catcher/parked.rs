//! Where tasks wait, as the program itself is told of it.

use super::census;
use super::namer::Namer;
use super::running::running;
use crate::awaits;
use pollcatch_report::text::printable;
use pollcatch_report::waits::{Finding, Listing};
use std::fmt;
use std::time::Duration;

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

/// Only of the runtimes with these numbers. A root future's is 0.
pub(crate) fn tasks_of(wanted: impl Fn(u64) -> bool) -> Tasks {
    let Some(shared) = running() else { return Tasks(Err("no Catcher is running".into())) };
    if let Some(reason) = &shared.no_awaits {
        return Tasks(Err(reason.clone()));
    }
    let mut snapshot = census::named(&census::take(&shared, wanted), &shared, &mut Namer::new(shared.has_lines));
    snapshot.limits = awaits::take_limits(false);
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

/// Tasks that are stuck, that queue, that wait for the blocking pool, or that leak. It displays as the report does.
#[derive(Clone, Debug)]
pub struct WaitFinding(pub(super) Finding);

impl WaitFinding {
    /// `stuck`, `queue`, `pool` or `leak`.
    pub fn finding(&self) -> &'static str {
        self.0.finding.key()
    }

    /// What the tasks wait for, such as `lock`, `permit`, `room` or `blocking`.
    pub fn kind(&self) -> &'static str {
        self.0.at.kind.key()
    }

    /// The innermost function of the program's own.
    pub fn function(&self) -> &str {
        &self.0.at.place.function
    }

    /// The source file of [`function`](Self::function).
    pub fn file(&self) -> Option<&str> {
        self.0.at.place.file.as_deref()
    }

    /// The line in [`file`](Self::file).
    pub fn line(&self) -> Option<u32> {
        self.0.at.place.line
    }

    /// How many tasks are stuck or have leaked, or how many waits there have been.
    pub fn count(&self) -> u64 {
        self.0.count
    }

    /// The longest wait.
    pub fn longest(&self) -> Duration {
        Duration::from_nanos(self.0.max_ns)
    }

    /// The `id` that it has in `pollcatch-decoder report --json`.
    pub fn id(&self) -> String {
        self.0.id()
    }
}

impl fmt::Display for WaitFinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.headline))?;
        self.0.details.iter().try_for_each(|detail| write!(f, "\n    {}", printable(detail)))?;
        write!(f, "\n    fix: {}", self.0.advice)
    }
}
