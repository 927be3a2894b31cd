//! Follows a task's future down to what it awaits, and through its variables to what it holds.
//!
//! rustc describes an `async` body as an enum with a variant for each await. That variant has the await's line, the local
//! variables, and `__awaitee`, the future that is awaited. Whatever is reached through `__awaitee` is being polled.

mod primitives;
mod sites;
mod walker;

pub(crate) use walker::{Tree, TreeWalker};
