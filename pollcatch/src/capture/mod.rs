//! One stack of one thread, taken without disturbing it. Nothing here knows of polls.
//!
//! A blocked thread is read from outside, through `/proc`. A running thread is sampled by a timer on its own CPU clock,
//! whose signal the kernel raises only on the way back to user code, so that it cuts no system call short.

#![cfg_attr(not(supported), allow(dead_code))]

#[cfg_attr(supported, path = "linux/mod.rs")]
#[cfg_attr(not(supported), path = "unsupported.rs")]
mod system;
mod trace;

pub(crate) use system::*;
pub(crate) use trace::{Call, Hit, State, Step, Trace, module};
