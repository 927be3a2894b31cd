//! The tables that have been full since the last snapshot.

use pollcatch_format::Limit;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

static REACHED: AtomicU8 = AtomicU8::new(0);

#[cold]
pub(crate) fn reached(limit: Limit) {
    if REACHED.load(Relaxed) & 1 << limit as u8 == 0 {
        REACHED.fetch_or(1 << limit as u8, Relaxed);
    }
}

/// With `clear`, they are not given again until they are reached again.
pub(crate) fn take_limits(clear: bool) -> Vec<Limit> {
    let bits = if clear { REACHED.swap(0, Relaxed) } else { REACHED.load(Relaxed) };
    Limit::ALL.into_iter().filter(|&limit| bits & 1 << limit as u8 != 0).collect()
}
