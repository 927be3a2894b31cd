//! The calls that need Linux.

mod memory;
mod thread;
pub(crate) mod window;

pub(crate) use memory::*;
pub(crate) use thread::*;
