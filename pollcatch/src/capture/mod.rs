//! One stack of one thread, taken without disturbing it. Nothing here knows of polls.
//!
//! A blocked thread is read from outside, through `/proc`. A running thread is sampled by a timer on its own CPU clock,
//! whose signal the kernel raises only on the way back to user code, so that it cuts no system call short.

mod trace;

pub(crate) use trace::{Call, Hit, State, Step, Trace, module};

#[cfg(has_tables)]
#[path = "linux/mod.rs"]
mod system;
#[cfg(not(has_tables))]
#[path = "unsupported.rs"]
mod system;

#[cfg(has_tables)]
pub(crate) use system::describe;
pub(crate) use system::{Frames, Guest, Mailbox, Reader, Shape, Timer, cpu_time, has_epoll, sampling, threads};
