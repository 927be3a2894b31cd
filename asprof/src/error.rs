//! The crate's one error type.

use crate::Version;
use std::borrow::Cow;
use std::fmt::Display;
use std::io;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

/// A failure. Its message names the cause and, where there is one, the fix.
///
/// If another error led to it, [`source`](std::error::Error::source) gives that one.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    source: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The library could not be found, or has not been loaded.
    NotLoaded,
    /// The loaded version of the library lacks the feature.
    Unsupported,
    /// An argument is malformed or out of range.
    InvalidInput,
    /// The request could crash, hang or mislead the process.
    Refused,
    /// A process has one recording at a time, and one is running.
    AlreadyRunning,
    /// The recording is not running.
    NotRunning,
    /// A file could not be opened or was not written whole.
    Io,
    /// The process is exiting, or is a forked child.
    Closed,
    /// The library reported the failure.
    Library,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error of this class, for a crate that builds on this one.
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Error {
        Error { kind, message: message.into(), source: None }
    }

    /// The same error, with the one that led to it.
    #[must_use]
    pub fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error { source: Some(Arc::new(AssertUnwindSafe(Box::new(source)))), ..self }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Error {
        Error::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn refused(what: &str, reason: impl Display) -> Error {
        Error::new(ErrorKind::Refused, format!("`{}` is refused: {reason}", what.escape_debug()))
    }

    pub(crate) fn needs(what: &str, needed: Version, loaded: Version) -> Error {
        let message = format!("`{what}` needs async-profiler {needed} or newer, but {loaded} is loaded; {UPGRADE}");
        Error::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn io(action: &str, path: &Path, error: io::Error) -> Error {
        let fix = match error.kind() {
            io::ErrorKind::NotFound => "; create its folder first",
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => "; choose a writable folder",
            _ => "",
        };
        Error::new(ErrorKind::Io, format!("cannot {action} {path:?}: {error}{fix}")).caused_by(error)
    }
}

pub(crate) const UPGRADE: &str = "point ASPROF_LIB at a newer library, or unset it and enable the `bundled` feature";

impl From<asprof_sys::Closed> for Error {
    fn from(closed: asprof_sys::Closed) -> Error {
        Error::new(ErrorKind::Closed, closed.to_string()).caused_by(closed)
    }
}
