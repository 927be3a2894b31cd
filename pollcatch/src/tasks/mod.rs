//! All that knows of Tokio, and the only code that writes to its private data. ARCHITECTURE.md says what we trust.
//!
//! Every poll of every task is a call through a table of functions. `layout` says what such a table looks like, `probe`
//! checks that on tasks of our own, `tables` finds them all, and `stand_in` has the functions that go in them.
//! Every use of a task's waker goes through one more table, which `waker` stands in.

#[cfg(has_tables)]
mod copies;
#[cfg(feature = "tokio")]
mod hooks;
#[cfg(has_tables)]
mod layout;
#[cfg(all(has_tables, feature = "tokio"))]
mod probe;
#[cfg(has_tables)]
mod stand_in;
#[cfg(has_tables)]
mod tables;
#[cfg(has_tables)]
mod waker;
#[cfg(has_tables)]
mod waker_table;

#[cfg(has_tables)]
pub(crate) use copies::{Unreached, program_has};
#[cfg(feature = "tokio")]
pub use hooks::{instrument, spawn};
#[cfg(has_tables)]
pub(crate) use layout::is_worker_of;
#[cfg(has_tables)]
pub(crate) use stand_in::states;

use crate::environment::switch;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

/// Why the tables are not stood in, if they are not. Wakers outlive any `Catcher`, so this is decided once.
static STANDING: OnceLock<Result<(), String>> = OnceLock::new();
/// Whether `instrument` has put Tokio's own poll hooks on a runtime.
pub(crate) static HAS_HOOKS: AtomicBool = AtomicBool::new(false);
/// Whether we were loaded into a program that was built without us, whose Tokio is then not ours.
pub(crate) static IS_PRELOADED: AtomicBool = AtomicBool::new(false);

/// Stands in the tables, unless that has been tried. The error is a clause that says why nothing was written.
pub(crate) fn stand_in() -> Result<(), &'static str> {
    let attempt = || match switch("POLLCATCH_TASKS", true) {
        true => tables::take_over(),
        false => Err("POLLCATCH_TASKS=off is set".into()),
    };
    STANDING.get_or_init(attempt).as_ref().map(drop).map_err(String::as_str)
}

/// Stands in the wakers' table too, unless that has been tried. The error says why awaits cannot be watched.
pub(crate) fn watch_wakers() -> Result<(), String> {
    static WATCHING: OnceLock<Result<(), String>> = OnceLock::new();
    stand_in()?;
    switch("POLLCATCH_AWAITS", true).then_some(()).ok_or("POLLCATCH_AWAITS=off is set")?;
    WATCHING.get_or_init(tables::take_over_wakers).clone()
}

/// The id of the Tokio task that this thread is polling, or 0.
#[inline]
pub(crate) fn current_id() -> u64 {
    #[cfg(feature = "tokio")]
    return tokio::task::try_id().map_or(0, hooks::number);
    #[cfg(not(feature = "tokio"))]
    0
}

/// No `Catcher` can start on the other targets, so none of this is reached.
#[cfg(not(has_tables))]
mod tables {
    pub(super) fn take_over() -> Result<(), String> {
        Err("this platform is not supported".into())
    }

    pub(super) fn take_over_wakers() -> Result<(), String> {
        take_over()
    }

    pub(crate) fn states(_: &[u64]) -> Vec<Option<crate::awaits::TaskState>> {
        Vec::new()
    }

    pub(crate) fn is_worker_of(_: u64, _: u64) -> bool {
        false
    }

    #[derive(Default)]
    pub(crate) struct Unreached(Vec<String>);

    impl Unreached {
        pub(crate) fn find(&mut self) -> &[String] {
            &self.0
        }
    }
}

#[cfg(not(has_tables))]
pub(crate) use tables::{Unreached, is_worker_of, states};
