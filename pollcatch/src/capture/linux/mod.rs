//! The capture on Linux, for x86-64 and aarch64.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod memory;
mod modules;
mod own;
mod reader;
mod running;
pub(crate) mod sampling;
#[cfg(test)]
mod tests;
mod unwind;
mod waits;

pub(crate) use modules::describe;
pub(crate) use own::{OwnStack, StackShape, Walker, prepare_own_unwinding};
pub(crate) use reader::{ThreadReader, cpu_time, threads};
pub(crate) use running::{Guest, SampleBuffer, Timer};
pub(crate) use waits::has_epoll;
