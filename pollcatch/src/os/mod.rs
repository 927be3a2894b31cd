//! Calls into the OS, and the cell that lets one thread read another's references.

mod shared;
#[cfg_attr(not(target_os = "linux"), path = "thread_unsupported.rs")]
mod thread;
pub(crate) mod window;
mod zeroed;

pub(crate) use shared::*;
pub(crate) use thread::*;
pub(crate) use zeroed::*;

/// What a thread has used so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) cpu_ns: u64,
    /// How often it has gone to sleep, and how often its core has been taken from it.
    pub(crate) sleeps: u64,
    pub(crate) preemptions: u64,
}

/// `None` unless all of it is mapped.
#[cfg(has_tables)]
pub(crate) fn read_array<const N: usize>(address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (read(address, &mut bytes) == N).then_some(bytes)
}

#[cfg(unix)]
pub(crate) fn read_clock(clock: libc::clockid_t) -> Option<u64> {
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: the call fails on a clock that does not exist, and otherwise fills `time`.
    let time = unsafe { (libc::clock_gettime(clock, time.as_mut_ptr()) == 0).then(|| time.assume_init()) }?;
    Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Writes to stderr without its lock, which a forked child may have inherited from a thread that it lacks.
#[cfg_attr(not(unix), allow(unused_variables))]
pub(crate) fn write_unlocked(text: &str) {
    #[cfg(unix)]
    // SAFETY: the text has that length.
    let _ = unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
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

/// An address in the caller's frame.
#[inline(always)]
pub(crate) fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    (&raw const marker).addr()
}

/// The memory that the process's limits still allow it to take, in bytes. `None` if it has no such limit.
pub(crate) fn spare_memory() -> Option<u64> {
    /// Each thread of ours can have the allocator reserve far more addresses than it uses.
    const ADDRESSES_A_BYTE: u64 = 4;
    let [limits, status] = ["limits", "status"].map(|name| std::fs::read_to_string(format!("/proc/self/{name}")));
    let number = |text: &std::io::Result<String>, name: &str| -> Option<u64> {
        text.as_ref().ok()?.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    let spare = |limit: &str, used: &str| Some(number(&limits, limit)?.saturating_sub(number(&status, used)? << 10));
    let addresses = spare("Max address space", "VmSize:").map(|bytes| bytes / ADDRESSES_A_BYTE);
    spare("Max data size", "VmData:").into_iter().chain(addresses).min()
}

pub(crate) fn unix_ns() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}
