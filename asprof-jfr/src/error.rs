//! The crate's one error type.

use std::borrow::Cow;

/// A part of the input that could not be read.
#[derive(Clone, Debug, thiserror::Error)]
#[error("at byte {}: {}", .0.offset, .0.message)]
pub struct Error(Box<Details>);

/// Boxed, since every event comes in a `Result`.
#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    offset: u64,
    message: Cow<'static, str>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Reading failed.
    Io,
    /// The input is empty, or does not start as a recording of a known version does.
    NotJfr,
    /// A chunk was never finished, and nothing in it can be named.
    Unfinished,
    /// Bytes after a chunk are not a chunk.
    StrayBytes,
    /// A chunk or an event breaks the format.
    Damaged,
    /// The input is beyond one of the [limits](crate).
    Limit,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, offset: u64, message: impl Into<Cow<'static, str>>) -> Error {
        Error(Box::new(Details { kind, offset, message: message.into() }))
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Where in the input the trouble starts.
    pub fn offset(&self) -> u64 {
        self.0.offset
    }
}

/// An [`Error`] that does not know its offset yet. It is small, since every field's decoder returns one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Damaged(&'static &'static str),
    Limit(&'static &'static str),
}

impl Fault {
    pub(crate) fn at(self, offset: u64, part: &str) -> Error {
        match self {
            Fault::Damaged(why) => Error::new(ErrorKind::Damaged, offset, format!("{part} is damaged: {why}")),
            Fault::Limit(why) => Error::new(ErrorKind::Limit, offset, format!("{part} is over a limit: {why}")),
        }
    }
}

pub(crate) type Decoded<T> = Result<T, Fault>;
