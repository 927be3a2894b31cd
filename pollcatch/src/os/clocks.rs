//! The system's clocks. `measure` works on every platform, so each has these for real.

#[cfg(unix)]
pub(crate) fn read_clock(clock: libc::clockid_t) -> Option<u64> {
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: the call fails on a clock that does not exist, and otherwise fills `time`.
    let time = unsafe { (libc::clock_gettime(clock, time.as_mut_ptr()) == 0).then(|| time.assume_init()) }?;
    Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The clock of async-profiler's monotonic recordings.
#[cfg(unix)]
pub(crate) fn monotonic_ns() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC).unwrap_or(0)
}

#[cfg(not(unix))]
pub(crate) fn monotonic_ns() -> u64 {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed().as_nanos() as u64 + 1
}

/// The CPU time of the calling thread.
#[cfg(unix)]
#[inline]
pub(crate) fn thread_cpu_ns() -> u64 {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

#[cfg(windows)]
pub(crate) fn thread_cpu_ns() -> u64 {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetCurrentThread() -> isize;
        fn GetThreadTimes(thread: isize, created: *mut u64, exited: *mut u64, kernel: *mut u64, user: *mut u64) -> i32;
    }

    let [mut created, mut exited, mut kernel, mut user] = [0; 4];
    // SAFETY: each pointer is to 8 writable bytes, the size of a FILETIME.
    unsafe { GetThreadTimes(GetCurrentThread(), &mut created, &mut exited, &mut kernel, &mut user) };
    (kernel + user) * 100
}

/// Without an OS there is nothing to block on.
#[cfg(not(any(unix, windows)))]
pub(crate) fn thread_cpu_ns() -> u64 {
    monotonic_ns()
}

pub(crate) fn unix_ns() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}
