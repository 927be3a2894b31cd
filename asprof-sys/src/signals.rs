//! Keeps the host's signals from our threads, and the library's from the host.

use crate::imports::Imports;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

/// A thread's own faults must reach their handlers: the kernel kills a process that has them blocked.
const FAULTS: [c_int; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Runs `work` with every signal but faults blocked, so that the threads which it starts take none of the program's.
///
/// A SIGXFSZ or SIGPIPE that its own writes raise is dropped, which leaves those writes to fail with an error.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the sets are valid when zeroed, and these calls are safe in a signal handler too.
            unsafe {
                let (errno, mut pending) = (*libc::__errno_location(), zeroed());
                libc::sigpending(&mut pending);
                for signal in [libc::SIGXFSZ, libc::SIGPIPE] {
                    if libc::sigismember(&pending, signal) == 1 && libc::sigismember(&self.0, signal) == 0 {
                        let mut only = zeroed();
                        libc::sigaddset(&mut only, signal);
                        libc::sigtimedwait(&only, ptr::null_mut(), &zeroed());
                    }
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut());
                *libc::__errno_location() = errno;
            }
        }
    }

    // SAFETY: the sets are valid when zeroed.
    let _restore = unsafe {
        let (mut all, mut old) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        for &fault in FAULTS.iter() {
            let _ = libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut old);
        Restore(old)
    };
    work()
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: a null action only queries, and a zeroed `sigaction` is valid.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// `action` is one that the kernel gave for this signal, perhaps with another handler of the same type.
fn set_action(signal: c_int, action: &libc::sigaction) {
    // SAFETY: such an action is valid, and its handler is never unloaded.
    unsafe { libc::sigaction(signal, action, ptr::null_mut()) };
}

/// The library's handlers for SIGTRAP and SIGSEGV, and where its code is.
static TRAP_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();
static FAULT_HANDLER: OnceLock<(usize, Range<usize>)> = OnceLock::new();

/// Runs the library's `init`, and undoes what that does to the host's handlers.
pub(crate) fn around_init(library: Option<&Imports>, init: impl FnOnce()) {
    let (sigio, trap) = (action(libc::SIGIO), action(libc::SIGTRAP));
    init();
    // The library needs SIGIO only to interrupt a sleep, which the program's own handler does as well.
    if ![libc::SIG_DFL, libc::SIG_IGN].contains(&sigio.sa_sigaction) {
        set_action(libc::SIGIO, &sigio);
    }
    TRAP_HANDLER.get_or_init(|| action(libc::SIGTRAP));
    set_action(libc::SIGTRAP, &trap);

    let mut fault = action(libc::SIGSEGV);
    if let Some(library) = library.filter(|library| library.code.contains(&fault.sa_sigaction)) {
        FAULT_HANDLER.get_or_init(|| (fault.sa_sigaction, library.code.clone()));
        fault.sa_sigaction = on_fault as Handler as usize;
        set_action(libc::SIGSEGV, &fault);
    }
}

/// Gives SIGTRAP to the library for good. Only its options `begin` and `end` need that.
pub fn lend_sigtrap() {
    if let Some(handler) = &TRAP_HANDLER.get() {
        set_action(libc::SIGTRAP, handler);
    }
}

/// The fault of a page that is mapped, but lacks the right.
const SEGV_ACCERR: c_int = 2;

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

thread_local!(static ALTERNATE_STACK: Cell<Option<libc::stack_t>> = const { Cell::new(None) });

/// Called on the alternate stack, by a handler that then returns. The kernel refuses while the stack pointer is there,
/// and on x86-64 it checks the handler's even as it restores the context. So the call borrows the interrupted one.
#[cfg(target_arch = "x86_64")]
fn disable_alternate_stack(context: &libc::ucontext_t) -> bool {
    let (off, result): (_, i64);
    off = libc::stack_t { ss_flags: libc::SS_DISABLE, ..context.uc_stack };
    // SAFETY: nothing is written through the borrowed pointer, since no signal is taken until the handler's return
    // restores the mask. The call reads only `off`.
    unsafe {
        let mut all = zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        std::arch::asm!(
            "xchg rsp, r8", "syscall", "xchg rsp, r8",
            inout("r8") context.uc_mcontext.gregs[libc::REG_RSP as usize] => _,
            inout("rax") libc::SYS_sigaltstack => result,
            in("rdi") &raw const off, in("rsi") 0usize, out("rcx") _, out("r11") _,
        );
    }
    result == 0
}

/// The kernel does it, as it restores the context.
#[cfg(not(target_arch = "x86_64"))]
fn disable_alternate_stack(_: &libc::ucontext_t) -> bool {
    true
}

/// The library's stack walker reads memory unguarded, and recovers only if its handler runs on the stack that faulted.
/// Rust runs that handler on the alternate stack. So a fault in the library's code is made to recur without one.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some((handler, code)) = FAULT_HANDLER.get() else { return };
    // SAFETY: the kernel passes a valid context, which it reads back when the handler returns. A stack that is put
    // back is the one that this thread had an instant ago. `handler` was installed with SA_SIGINFO.
    unsafe {
        let saved = context.cast::<libc::ucontext_t>();
        #[cfg(target_arch = "x86_64")]
        let pc = (*saved).uc_mcontext.gregs[libc::REG_RIP as usize] as usize;
        #[cfg(target_arch = "aarch64")]
        let pc = (*saved).uc_mcontext.pc as usize;
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let pc = 0;
        if code.contains(&pc) && (*info).si_code > 0 {
            if (*info).si_code == SEGV_ACCERR && crate::relro::reopen_after_fault((*info).si_addr().addr()) {
                return;
            }
            let stack = (*saved).uc_stack;
            let is_on_it = (&raw const stack).addr().wrapping_sub(stack.ss_sp.addr()) < stack.ss_size;
            if is_on_it && disable_alternate_stack(&*saved) {
                ALTERNATE_STACK.set(Some(libc::stack_t { ss_flags: 0, ..stack }));
                (*saved).uc_stack.ss_flags = libc::SS_DISABLE;
                return;
            }
            if let Some(stack) = ALTERNATE_STACK.take() {
                libc::sigaltstack(&stack, ptr::null_mut());
                (*saved).uc_stack = stack;
            }
        }
        std::mem::transmute::<usize, Handler>(*handler)(signal, info, context);
    }
}
