//! Reads JFR 2.0 and 2.1 recordings, as async-profiler and the JDK write them, one chunk at a time.
//!
//! ```no_run
//! let mut reader = asprof_jfr::Reader::new(std::fs::File::open("profile.jfr")?);
//! while let Some(chunk) = reader.next_chunk()? {
//!     for event in chunk.user_events() {
//!         let event = event?;
//!         println!("{} on thread {} at {}", event.name, event.thread_id, chunk.unix_ns(event.ticks));
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Types and fields are found by name in each chunk's metadata. No input makes the reader panic or loop, and memory
//! grows only with bytes that are really there.
//!
//! | limit | |
//! |---|---|
//! | a chunk | 1 GiB |
//! | its metadata | 16 MiB, nested 16 deep, with 1,024 fields a type |
//! | its constants | 8,388,608 |
//! | damaged stretches in one input | 64 |
//! | bytes searched for the next chunk after damage | 64 MiB |
//! | a name; a stack | cut at 16 KiB; cut at 65,536 frames |

#![forbid(unsafe_code)]

mod buffer;
mod chunk;
mod constants;
mod cursor;
mod error;
mod events;
mod header;
mod metadata;
mod reader;
mod stacks;
mod thread_state;

pub use chunk::Chunk;
pub use error::{Error, ErrorKind};
pub use events::{Allocation, Sample, UserEvent};
pub use reader::Reader;
pub use stacks::{Frame, Stack, StackId, Stacks};
pub use thread_state::ThreadState;
