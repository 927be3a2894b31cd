//! Runs each scene as a user would, and reads what the decoder says of it.
//!
//! `TEST_PROGRAM` names another build of the scenes, `TEST_PLAIN` one without pollcatch, `TEST_DEBUG` its debug file if it is stripped, and `TEST_RUNNER` a
//! program to run it under.
#![cfg(target_os = "linux")]

mod dump;
mod figures;
mod filters;
mod hosts;
mod locks;
mod polls;
mod progress;
mod run;
mod support;
mod time;
mod top;
mod waits;
mod wakers;
