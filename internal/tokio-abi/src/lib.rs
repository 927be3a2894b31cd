//! All that pollcatch assumes of Tokio and that Tokio does not promise. `patch` in the crate `pollcatch` does the checks.
//!
//! | assumption | where | in a program built with pollcatch | under `run` |
//! |---|---|---|---|
//! | a task's header: its state, its vtable and its owner | [`layout`] | checked on a task of our own | by Tokio's version |
//! | a task vtable's shape, and its offsets | [`layout`] | checked on a task of our own | by the version, and the shape |
//! | the order of a task vtable's functions | [`layout`] | checked by calling them | by the version |
//! | a waker's data is its task's header | [`layout`] | checked on a task of our own | checked on a fake task |
//! | the order of the waker vtable's functions | [`layout`] | checked on a fake task | checked on a fake task |
//! | where a blocking job keeps its closure | [`layout`] | checked on a job of our own | by the version |
//! | a worker's closure leads to its scheduler | [`layout`] | unchecked | unchecked |
//! | the texts that every build holds | [`linked`] | unchecked | unchecked |
//! | the names of Tokio's functions | [`names`] | unchecked | unchecked |
//! | the names of Tokio's types and their fields | [`types`] | only `dump` reads them | |
//!
//! `dump` finds each field by its name, and says so when one is missing.
//!
//! No write depends on an unchecked row, and the tests run each on every supported version. If a worker's closure
//! changes, `block_in_place` is excused only by its name. If a name changes, an await loses its kind or its certainty.
//!
//! This crate is a part of pollcatch, and has no stable API.

#![forbid(unsafe_code)]
#![doc(hidden)]

pub mod layout;
pub mod linked;
pub mod names;
pub mod types;
