//! Linux's view of this process's threads.

use crate::os::clocks::thread_cpu_ns;
use crate::os::usage::Usage;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// A thread of this process. It is harmless to use after the thread has exited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Thread {
    pub(crate) id: u32,
    name: [u8; 16],
}

impl Thread {
    /// Asks the kernel, since `std::thread::current` can panic during thread exit.
    pub(crate) fn current() -> Thread {
        let mut name = [0u8; 16];
        // SAFETY: a thread's name has at most 16 bytes.
        let id = unsafe {
            libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
            libc::syscall(libc::SYS_gettid)
        };
        Thread { id: id as u32, name }
    }

    pub(crate) fn name(&self) -> String {
        String::from_utf8_lossy(self.name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }
}

/// The name of another thread. It is empty if that one has exited.
pub(crate) fn thread_name(thread: u32) -> String {
    let name = std::fs::read(format!("/proc/self/task/{thread}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}

/// The time for which a thread has run or has waited for a core, and how often it has been put on one.
pub(crate) fn scheduling(thread: u32) -> Option<(Duration, u64)> {
    let line = std::fs::read_to_string(format!("/proc/self/task/{thread}/schedstat")).ok()?;
    let mut numbers = line.split_whitespace().map_while(|number| number.parse::<u64>().ok());
    Some((Duration::from_nanos(numbers.next()? + numbers.next()?), numbers.next()?))
}

/// How many of a thread's page faults have had to wait for a disk.
pub(crate) fn major_faults(thread: u32) -> Option<u64> {
    /// Its place among the fields of `stat` that follow the thread's name.
    const MAJFLT: usize = 9;
    let stat = std::fs::read(format!("/proc/self/task/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(')')?.1.split_whitespace().nth(MAJFLT)?.parse().ok()
}

/// How many CPUs the process may run on.
pub(crate) fn cores() -> u64 {
    // SAFETY: a zeroed set is valid, and the call gets its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set);
        libc::CPU_COUNT(&set) as u64
    }
}

/// The calling thread's usage, without opening a file.
pub(crate) fn own_usage() -> Usage {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the call fills `usage` when it succeeds.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) };
    let (sleeps, preemptions) = usage.map_or((0, 0), |usage| (usage.ru_nvcsw as u64, usage.ru_nivcsw as u64));
    Usage { cpu_ns: thread_cpu_ns(), sleeps, preemptions }
}

/// Asks the scheduler to wake this thread on time. From Linux 6.12 a short slice lets it cut in on busy workers,
/// with no privilege and no larger share of the CPU. Older kernels ignore it.
///
/// A system-call filter may kill a process for this call, and cannot be asked beforehand, so under any it is left out.
pub(crate) fn wake_promptly() {
    const KEEP_POLICY: u64 = 0x08;
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    if !status.lines().any(|line| line == "Seccomp:\t0") {
        return;
    }
    // SAFETY: a zeroed `sched_attr` is valid, and both calls get its size. Failure changes nothing.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>() as u32;
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            (attributes.size, attributes.sched_flags, attributes.sched_runtime) = (size, KEEP_POLICY, 100_000);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler has the type that `atexit` calls, and cannot unwind.
    unsafe { libc::atexit(handler) };
}

/// Sleeps until `word` is no longer `value` and [`futex_wake`] is called, or for at most `limit`.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32, limit: Option<Duration>) {
    let limit = limit.map(|limit| libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ });
    let (operation, limit) =
        (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref));
    // SAFETY: the word is valid, and the limit is valid or null.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, limit) };
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1) };
}

/// Has the child of each later fork call `handler`, which must be safe in a signal handler.
pub(crate) fn after_fork(handler: extern "C" fn()) {
    // SAFETY: the handler has the type that is called, and cannot unwind.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Writes to stderr without its lock, which a forked child may have inherited from a thread that it lacks.
pub(crate) fn write_unlocked(text: &str) {
    // SAFETY: the text has that length.
    let _ = unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
}
