//! Addresses to functions and lines.

mod debug_files;
#[allow(unsafe_code)]
mod dwarf;
#[allow(unsafe_code)]
mod image;
mod lines;
mod names;
mod owner;

pub use debug_files::{DebugFiles, open_with_debug_file};
pub use dwarf::{Access, DebugUnit, Section};
pub use image::{Image, hex, package_of};
pub use names::{closure_depth, crate_name, function, is_nameless, name};
pub use owner::{Owner, file_crate, is_in_crate, is_system, owner};
