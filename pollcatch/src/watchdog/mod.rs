//! One thread, which samples the polls that are open and collects those that have ended.
//!
//! It works in `rounds`. The `tracker` decides whom to sample and accounts for each poll's time; it is pure, so its tests
//! step a made-up clock. The `sampler` takes the stacks, and `holders` searches for the holder of a lock. A long poll then
//! waits in the `outbox` until its `victims` have run, and goes on to `export`.

mod holders;
mod outbox;
mod rounds;
mod sampler;
mod tracker;
mod victims;

pub(crate) use holders::SuspectedHolder;
pub(crate) use rounds::{CaughtPoll, Outlet, Watchdog, WatchdogMessage};
pub(crate) use tracker::{Caught, Division, SampleEntry};
pub(crate) use victims::Charges;
