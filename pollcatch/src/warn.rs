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

/// Runs the user's code, which must not take ours down with it.
pub(crate) fn shielded(call: impl FnOnce()) {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
        warn_once!("a callback panicked; it will be called again");
        // Dropping the payload can panic as well.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
