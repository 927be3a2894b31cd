//! Linux's view of this process's threads.

use super::{Usage, read_clock, thread_cpu_ns};
use std::mem::MaybeUninit;
use std::ptr;

/// A thread of this process. It is harmless to use after the thread has exited.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thread {
    pub(crate) id: u32,
    name: [u8; 16],
    cpu_clock: libc::clockid_t,
}

impl Thread {
    /// Asks the kernel, since `std::thread::current` can panic during thread exit.
    pub(crate) fn current() -> Thread {
        let (mut name, mut cpu_clock) = ([0u8; 16], -1);
        // SAFETY: a thread's name has at most 16 bytes, and `cpu_clock` is writable.
        let id = unsafe {
            libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
            libc::pthread_getcpuclockid(libc::pthread_self(), &mut cpu_clock);
            libc::syscall(libc::SYS_gettid)
        };
        Thread { id: id as u32, name, cpu_clock }
    }

    pub(crate) fn name(&self) -> String {
        String::from_utf8_lossy(self.name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }

    /// For another thread to call: it reads `/proc`.
    pub(crate) fn usage(&self) -> Option<Usage> {
        let status = std::fs::read(format!("/proc/self/task/{}/status", self.id)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some(Usage {
            cpu_ns: read_clock(self.cpu_clock)?,
            sleeps: field("voluntary_ctxt_switches:").and_then(|count| count.parse().ok()),
            asleep: field("State:").map(|state| state.starts_with(['S', 'D'])),
        })
    }
}

/// The calling thread's usage, without opening a file.
pub(crate) fn own_usage() -> Usage {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the call fills `usage` when it succeeds.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) };
    Usage { cpu_ns: thread_cpu_ns(), sleeps: usage.map(|usage| usage.ru_nvcsw as u64), asleep: Some(false) }
}

/// A signal, and the handler that it had when this was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    signal: i32,
    handler: usize,
}

fn handler(signal: i32) -> Option<usize> {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a null action only queries, and a zeroed `sigaction` is valid.
    let handler = unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init_ref().sa_sigaction
    };
    (handler != libc::SIG_DFL && handler != libc::SIG_IGN).then_some(handler)
}

impl Sampler {
    /// `None` if the signal has no handler, so that it would kill the process.
    pub(crate) fn new(signal: i32) -> Option<Sampler> {
        Some(Sampler { signal, handler: handler(signal)? })
    }

    /// Signals the thread, unless the program has since changed the handler.
    pub(crate) fn sample(&self, thread: &Thread) -> bool {
        let unchanged = handler(self.signal) == Some(self.handler);
        if unchanged {
            // SAFETY: the signal has the library's handler, and can reach only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.id, self.signal) };
        }
        unchanged
    }
}

/// Asks the scheduler to wake this thread on time. From Linux 6.12 a short slice lets it cut in on busy workers,
/// with no privilege and no larger share of the CPU. Older kernels ignore it.
pub(crate) fn wake_promptly() {
    const KEEP_POLICY: u64 = 0x08;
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
