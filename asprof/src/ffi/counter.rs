//! The thread's sample counter, read through a cached pointer.
//!
//! The library frees a thread's counter in the destructor of a pthread key, so the cache must be emptied first. Two
//! guards do that. A Rust thread-local's destructor, which glibc runs before any key's, covers every thread that
//! reads its counter before exiting. A key of ours, created right after the library's, covers a thread whose first
//! read is made from some key's destructor. Where the C library does not promise that order, nothing is cached.

use super::{Library, os};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

/// A value that changes when its thread is sampled during a JFR recording. Only equality has a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleMark(u64);

/// A cache from an earlier epoch is stale. Epoch 0 is never current.
static EPOCH: AtomicU64 = AtomicU64::new(1);

struct Cache {
    /// `counter` is valid whenever this is not 0.
    epoch: Cell<u64>,
    counter: Cell<*mut u64>,
    /// What the counter has moved by for reasons other than samples.
    offset: Cell<u64>,
    exiting: Cell<bool>,
}

struct EmptyOnExit;

impl Drop for EmptyOnExit {
    fn drop(&mut self) {
        empty_cache();
    }
}

thread_local! {
    static CACHE: Cache = const {
        Cache { epoch: Cell::new(0), counter: Cell::new(ptr::null_mut()), offset: Cell::new(0), exiting: Cell::new(false) }
    };
    static EMPTY_ON_EXIT: EmptyOnExit = const { EmptyOnExit };
}

fn empty_cache() {
    CACHE.with(|cache| {
        cache.epoch.set(0);
        cache.exiting.set(true);
    });
}

static EXIT_KEY: os::ThreadExitKey = os::ThreadExitKey::new(on_key_destroyed);

extern "C" fn on_key_destroyed(_: *mut std::ffi::c_void) {
    empty_cache();
}

/// Creates our key. Called right after loading, so that no other key falls between the library's and ours.
pub(super) fn prepare() {
    EXIT_KEY.create();
}

/// Makes each thread zero its counter at its next read.
///
/// From 4.5 the counter holds the latest timestamp seen, so it would freeze on a switch to a slower clock.
pub(crate) fn restart_counters() {
    EPOCH.fetch_add(1, Ordering::Relaxed);
}

/// It uses `try_with`, which cannot fail here, because `with` is not marked inline.
#[inline(always)]
fn cached_counter() -> Option<u64> {
    let (epoch, counter) = CACHE.try_with(|cache| (cache.epoch.get(), cache.counter.get())).ok()?;
    // SAFETY: the epoch is not 0, so the block has not been freed (see the module's comment). Only this thread and
    // its signal handlers write it.
    (epoch == EPOCH.load(Ordering::Relaxed)).then(|| unsafe { counter.read_volatile() })
}

#[inline(always)]
fn mark(raw: u64) -> Option<SampleMark> {
    CACHE.try_with(|cache| SampleMark(raw.wrapping_sub(cache.offset.get()))).ok()
}

impl SampleMark {
    /// This thread's mark, as [`Profiler::sample_mark`](crate::Profiler::sample_mark) gives it. It never loads the
    /// library, and is `None` without it. After a thread's first call, it reads only that thread's own memory.
    ///
    /// ```
    /// asprof::Profiler::load()?;
    /// let before = asprof::SampleMark::current();
    /// let was_sampled = asprof::SampleMark::current() != before;
    /// # assert!(before.is_some() && !was_sampled);
    /// # Ok::<(), asprof::Error>(())
    /// ```
    #[inline(always)]
    pub fn current() -> Option<SampleMark> {
        mark(Library::current()?.raw_counter()?)
    }
}

impl Library {
    #[inline]
    fn raw_counter(self) -> Option<u64> {
        cached_counter().or_else(|| self.refill_cache())
    }

    #[cold]
    fn refill_cache(self) -> Option<u64> {
        let get = self.0.get_thread_local_data?;
        // SAFETY: the call has no preconditions. It is made twice because, before 4.6, a sample that lands inside
        // the first can leave the block that it returns unregistered.
        let block = unsafe {
            get();
            get()
        };
        if block.is_null() {
            return None;
        }
        // SAFETY: the block is this thread's, and lives at least until the caller returns.
        let (counter, mut raw) =
            unsafe { (&raw mut (*block).sample_counter, (&raw const (*block).sample_counter).read_volatile()) };
        CACHE.with(|cache| {
            if cache.epoch.get() != 0 {
                // SAFETY: as above.
                unsafe { counter.write_volatile(0) };
                cache.offset.set(cache.offset.get().wrapping_sub(std::mem::take(&mut raw)));
            }
            if !cache.exiting.get() && EXIT_KEY.arm() && EMPTY_ON_EXIT.try_with(|_| ()).is_ok() {
                cache.counter.set(counter);
                cache.epoch.set(EPOCH.load(Ordering::Relaxed));
            }
        });
        Some(raw)
    }
}

/// Runs `emit`, and keeps it from looking like a sample. Up to 4.4, each of a thread's own events bumps its counter.
#[inline]
pub(super) fn uncounted<T>(library: Library, emit: impl FnOnce() -> T) -> T {
    let before = library.raw_counter();
    let result = emit();
    if let (Some(before), Some(after)) = (before, library.raw_counter())
        // A larger step is a timestamp, from a version that counts samples only.
        && (1..16).contains(&after.wrapping_sub(before))
    {
        CACHE.with(|cache| cache.offset.set(cache.offset.get().wrapping_add(1)));
    }
    result
}
