//! Stand-ins for the C functions through which the library would touch its host.

use crate::imports::Object;
use crate::locks::FORKED;
use crate::signals::without_signals;
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

static FAILED_WRITES: AtomicU64 = AtomicU64::new(0);

/// How many of the library's writes to a file have failed or fallen short. The library itself ignores that.
pub fn failed_writes() -> u64 {
    FAILED_WRITES.load(Relaxed)
}

/// The C library's `strtok` keeps one position for the whole process.
unsafe extern "C" fn strtok(text: *mut c_char, separators: *const c_char) -> *mut c_char {
    thread_local!(static POSITION: Cell<*mut c_char> = const { Cell::new(ptr::null_mut()) });
    // SAFETY: the caller keeps to `strtok`'s terms, which with a position of this thread's own are `strtok_r`'s.
    POSITION.with(|position| unsafe { libc::strtok_r(text, separators, position.as_ptr()) })
}

/// The library writes from signal handlers too, so this leaves `errno` alone, and a size limit raises no signal.
fn guarded_write(fd: c_int, len: usize, write: impl FnOnce() -> isize) -> isize {
    // A forked child's malloc hooks and timers would go on writing the parent's file.
    if FORKED.load(Relaxed) && fd != libc::STDERR_FILENO {
        return len as isize;
    }
    // SAFETY: the pointer is this thread's `errno`.
    let errno = unsafe { *libc::__errno_location() };
    let written = without_signals(write);
    if written != len as isize && fd != libc::STDERR_FILENO {
        FAILED_WRITES.fetch_add(1, Relaxed);
    }
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    written
}

unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    // SAFETY: the caller keeps to `write`'s terms.
    guarded_write(fd, len, || unsafe { libc::write(fd, bytes, len) })
}

unsafe extern "C" fn pwrite(fd: c_int, bytes: *const c_void, len: usize, offset: libc::off_t) -> isize {
    // SAFETY: the caller keeps to `pwrite`'s terms.
    guarded_write(fd, len, || unsafe { libc::pwrite(fd, bytes, len, offset) })
}

/// Called before the library's first command.
pub(crate) fn confine(library: &Object) {
    // SAFETY: each has the type and the meaning of the function that it replaces.
    unsafe {
        library.redirect(c"strtok", strtok as *const () as usize);
        for name in [c"pwrite", c"pwrite64"] {
            library.redirect(name, pwrite as *const () as usize);
        }
        library.redirect(c"write", write as *const () as usize);
    }
}

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// The loader's `dlopen`, and the library's hook for it.
static DLOPENS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The loader searches the RUNPATH of whoever calls it, and the library's hook would make that the library. So the call
/// is made from here, in the program, and the hook is told afterwards.
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    let [real, hook] = DLOPENS.each_ref().map(|function| function.load(Acquire));
    // SAFETY: both are functions of this type, or `hook` is 0. The caller keeps to `dlopen`'s terms. The second call
    // only opens the C library again, which makes the hook read the symbols of whatever is new.
    unsafe {
        let handle = std::mem::transmute::<usize, Dlopen>(real)(name, flags);
        if !handle.is_null() && hook != 0 && hook != real {
            std::mem::transmute::<usize, Dlopen>(hook)(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
        handle
    }
}

/// Says once that the child of a fork records nothing. It makes only calls that are safe after a fork.
pub(crate) fn warn_of_daemon() {
    static WARNED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    const MESSAGE: &str = "asprof: the program is becoming a daemon, and nothing is recorded after a fork; \
                           start the recording after it\n";
    if crate::RECORDING.load(Relaxed) && !WARNED.swap(true, Relaxed) {
        // SAFETY: the text has that length.
        unsafe { libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len()) };
    }
}

/// `daemon` closes stderr, so the program is told first.
unsafe extern "C" fn daemon(keep_folder: c_int, keep_streams: c_int) -> c_int {
    warn_of_daemon();
    // SAFETY: it has no preconditions, and `protect_program` redirects only after finding it.
    unsafe {
        std::mem::transmute::<usize, extern "C" fn(c_int, c_int) -> c_int>(DAEMON.load(Acquire))(
            keep_folder,
            keep_streams,
        )
    }
}

static DAEMON: AtomicUsize = AtomicUsize::new(0);

/// Called after the library's `init` has hooked the object that this code is part of.
pub(crate) fn protect_program() {
    let Some(program) = Object::holding(protect_program as *const () as usize).filter(|_| cfg!(target_env = "gnu"))
    else {
        return;
    };
    // SAFETY: the names are C strings. Each replacement has the type and the meaning of its function, which is stored
    // before the replacement can be called. RTLD_NEXT skips this object, whose own entries would lead back here.
    unsafe {
        let [real_dlopen, real_daemon] =
            [c"dlopen", c"daemon"].map(|name| libc::dlsym(libc::RTLD_NEXT, name.as_ptr()).addr());
        if real_dlopen != 0 {
            DLOPENS[0].store(real_dlopen, Release);
            let earlier = program.redirect(c"dlopen", dlopen as Dlopen as usize);
            // A slot that the library did not hook may hold a stub that would bind it anew.
            DLOPENS[1].store(earlier.filter(|earlier| !program.code.contains(earlier)).unwrap_or(0), Release);
        }
        if real_daemon != 0 {
            DAEMON.store(real_daemon, Release);
            program.redirect(c"daemon", daemon as *const () as usize);
        }
    }
}
