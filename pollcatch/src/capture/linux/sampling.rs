//! The signal that samples running threads, and whether this kernel can send it harmlessly.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

/// 0 until one is chosen.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static HANDLER: AtomicUsize = AtomicUsize::new(0);

pub(super) fn signal() -> Option<c_int> {
    Some(SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
}

fn handler(signal: c_int) -> usize {
    // SAFETY: a null action only queries, and a zeroed `sigaction` is valid.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// Installs the handler, unless it is in place, on a signal that the program does not use.
///
/// SIGURG comes first because a process ignores it by default. So one that is pending across an `exec`, or that comes
/// after the program has reset its handlers, does no harm.
pub(super) fn install(on_signal: unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut libc::c_void)) {
    let handler_code = on_signal as usize;
    if signal().is_some() && is_intact() {
        return;
    }
    let candidates = [libc::SIGURG].into_iter().chain(libc::SIGRTMIN() + 8..libc::SIGRTMAX() - 4);
    // Each thread's timer keeps the signal that it was made with, so the choice is made once.
    let mut candidates = candidates.filter(|&candidate| signal().is_none_or(|chosen| chosen == candidate));
    let free = candidates.find(|&signal| [libc::SIG_DFL, libc::SIG_IGN].contains(&handler(signal)));
    // SAFETY: the handler has the type that SA_SIGINFO calls for, and makes only async-signal-safe calls. It blocks
    // other signals, whose handlers might not fit on the alternate stack.
    let installed = free.filter(|&signal| unsafe {
        let mut action: libc::sigaction = zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler_code, libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK);
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(signal, &action, ptr::null_mut()) == 0
    });
    HANDLER.store(handler_code, Relaxed);
    if let Some(signal) = installed {
        SIGNAL.store(signal, Relaxed);
    }
}

/// Whether the handler is still ours.
pub(crate) fn is_intact() -> bool {
    signal().is_some_and(|signal| handler(signal) == HANDLER.load(Relaxed))
}

/// Whether the kernel raises a CPU timer's signal on the way back to user code, and not in the middle of a call.
///
/// That is `CONFIG_POSIX_CPU_TIMERS_TASK_WORK`, which is on wherever the architecture has it.
pub(crate) fn has_harmless_timers() -> bool {
    // SAFETY: `uname` writes C strings, and the zeroed buffer holds empty ones if it fails.
    let release = unsafe {
        let mut name: libc::utsname = zeroed();
        libc::uname(&mut name);
        std::ffi::CStr::from_ptr(name.release.as_ptr()).to_string_lossy().into_owned()
    };
    let version: Vec<u32> = release.split(['.', '-']).take(2).map_while(|part| part.parse().ok()).collect();
    version >= vec![5, if cfg!(target_arch = "x86_64") { 10 } else { 18 }]
}

/// The kernel's tick. A CPU timer fires no more often.
pub(crate) fn tick() -> Duration {
    // SAFETY: a zeroed `timespec` is valid, and the call writes only that.
    unsafe {
        let mut resolution: libc::timespec = zeroed();
        libc::clock_getres(libc::CLOCK_MONOTONIC_COARSE, &mut resolution);
        Duration::from_nanos(resolution.tv_nsec as u64)
    }
}
