//! Warnings, which go to `tracing` if something there listens, and otherwise to stderr.

use std::fmt::Arguments;
use std::io::Write;

#[cold]
pub(crate) fn warn(message: Arguments<'_>) {
    #[cfg(feature = "tracing")]
    {
        let log = || tracing::enabled!(tracing::Level::WARN).then(|| tracing::warn!("{message}"));
        if let Ok(Some(())) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(log)) {
            return;
        }
    }
    // Unlike `eprintln!`, this cannot panic.
    let _ = writeln!(std::io::stderr(), "pollcatch: {message}");
}

/// Warns the first time that this place is reached.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
        static WARNED: AtomicBool = AtomicBool::new(false);
        if !WARNED.load(Relaxed) && !WARNED.swap(true, Relaxed) {
            $crate::warn::warn(format_args!($($message)*));
        }
    }};
}

pub(crate) use warn_once;
