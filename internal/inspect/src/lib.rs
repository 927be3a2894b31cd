//! Reads the Tokio tasks in another process's memory, or in a core file, by the program's debug types.
//!
//! It only reads, and it trusts nothing that it reads. This crate is a part of pollcatch, and has no stable API.
//!
//! `inspected` reads memory, and `objects` finds the files that are loaded. `scan` finds the tasks, `tree` follows each one's
//! future by its `types`, `holders` checks who has what, and `proofs` finds the hangs. `dump` runs those steps.

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]
#![doc(hidden)]

mod dump;
mod holders;
mod inspected;
mod model;
mod objects;
mod proofs;
mod roots;
mod scan;
mod tree;
mod types;
mod unwind;
mod value;
pub mod words;

pub use dump::{Dump, ThreadStack, dump};
pub use inspected::DumpSource;
pub use model::{AwaitSite, Detail, Hold, HoldSite, OpenAwait, TaskInfo, TaskPhase};
pub use proofs::{Hang, Link, Proof};
