//! Addresses to functions and lines, and what those say of a stack.

mod culprit;
mod debug_files;
#[allow(unsafe_code)]
mod dwarf;
mod explain;
#[allow(unsafe_code)]
mod image;
mod lines;
mod names;
mod owner;

pub(crate) use culprit::inside_poll;
pub use culprit::{Culprit, culprit, excuses, futex_kind, is_parked, is_stripped, passes_through};
pub use debug_files::{DebugFiles, open_with_debug_file};
pub use dwarf::Access;
pub use explain::{async_caller, calls, folded, system_call, waits_in_allocator, with_place};
pub use image::{Image, hex, package_of};
pub use names::{closure_depth, function, is_nameless, name};
pub use owner::{Owner, is_in_crate, is_system, owner};
