//! The library's life in the process: init, fork and exit.

use crate::imports::Imports;
use crate::locks::{COMMANDS, CommandLock, EXITING, FORKED, REGISTRY};
use crate::search::{self, Places};
use crate::{CURRENT, Library, LoadError, RECORDING, SHARED, UNSEARCHED, relro, shims, signals};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

static INITIALISED: AtomicBool = AtomicBool::new(false);
static RECOVERS_FROM_FAULTS: AtomicBool = AtomicBool::new(false);
static GUARDS_EXIT: AtomicBool = AtomicBool::new(false);
static SKIP_LIBRARY_EXIT: AtomicBool = AtomicBool::new(false);

pub(crate) fn load() -> Result<&'static Library, LoadError> {
    if INITIALISED.load(Acquire)
        && let Some(library) = published()
    {
        return Ok(library);
    }
    watch_forks();
    let _commands = CommandLock::take().map_err(|closed| LoadError(closed.to_string()))?;
    let library = match published() {
        Some(library) if INITIALISED.load(Relaxed) => return Ok(library),
        Some(library) => initialise(library),
        None => {
            let found = signals::without_signals(|| Places::of_this_process().search())?;
            SHARED.store(found.shared, Relaxed);
            // `found` keeps an unpacked bundled copy on disk until init has read its symbols.
            initialise(found.library)
        }
    };
    publish(library);
    INITIALISED.store(true, Release);
    Ok(library)
}

/// Looks once for a copy that is already mapped.
#[cold]
pub(crate) fn adopt() -> Option<&'static Library> {
    watch_forks();
    // If another thread is loading or looking, a later call will see its result.
    let _commands = COMMANDS.try_lock().ok()?;
    if CURRENT.load(Acquire) == UNSEARCHED {
        match search::mapped() {
            Ok(Some(library)) => {
                SHARED.store(true, Relaxed);
                publish(library);
            }
            _ => CURRENT.store(ptr::null_mut(), Release),
        }
    }
    published()
}

fn published() -> Option<&'static Library> {
    if CURRENT.load(Acquire) == UNSEARCHED { None } else { crate::current() }
}

fn publish(library: &'static Library) {
    // Handlers will point into this code, so a plugin that holds it must never be unloaded.
    if let Some(own) = crate::objects::holding(publish as *const () as u64) {
        own.pin();
    }
    // Exit handlers run last first, so this one precedes those that the library has registered so far.
    register_exit_handler();
    CURRENT.store(ptr::from_ref(library).cast_mut(), Release);
}

/// The caller holds the command lock.
fn initialise(library: &'static Library) -> &'static Library {
    let object = Imports::holding(library.execute as usize);
    // If someone else has initialised it, its exit handler is already registered.
    GUARDS_EXIT.store(object.as_ref().is_some_and(shims::confine) && !SHARED.load(Relaxed), Relaxed);
    // Whoever else loaded it may have tracers running, and so keeps the pages open.
    if let Some(object) = object.as_ref().filter(|_| !SHARED.load(Relaxed)) {
        relro::watch(object);
    }
    // An exit during `init` must wait for it, before the library's destructors run.
    register_exit_handler();
    // SAFETY: the lock serialises `execute` and `init`, the command is a C string, and the writer may be null.
    signals::around_init(object.as_ref(), || unsafe {
        // Any command sets where the library logs, which is stdout until then.
        (library.execute)(c"version,log=stderr,loglevel=warn".as_ptr(), None);
        (library.init)();
    });
    shims::protect_program();
    shims::undo_side_effects();
    // The library finds its own code by its path, and skips these.
    let is_findable = |object: Imports| !object.path.contains(':') && !object.path.starts_with("/proc/");
    RECOVERS_FROM_FAULTS.store(object.is_some_and(is_findable), Relaxed);
    library
}

/// Whether the loaded library survives a bad read in its `cstack=vm` stack walker.
///
/// It does not if it was loaded from memory, or from a path with a `:` in it.
pub fn recovers_from_faults() -> bool {
    RECOVERS_FROM_FAULTS.load(Relaxed)
}

/// A child that forks again, instead of running another program, is on its way to being a daemon.
extern "C" fn before_fork() {
    if FORKED.load(Relaxed) {
        shims::warn_of_daemon();
    }
}

fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the handlers make only async-signal-safe calls.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_forked_child)) };
    }
}

fn is_held(mutex: &Mutex<()>) -> bool {
    matches!(mutex.try_lock(), Err(TryLockError::WouldBlock))
}

extern "C" fn in_forked_child() {
    let in_command = is_held(&COMMANDS);
    if published().is_none() && !in_command {
        // Nothing was loaded, so the child may load its own.
        return;
    }
    FORKED.store(true, Relaxed);
    CURRENT.store(ptr::null_mut(), Relaxed);
    let may_be_recording = in_command || RECORDING.load(Relaxed) || SHARED.load(Relaxed);
    if INITIALISED.load(Relaxed) && may_be_recording && !GUARDS_EXIT.load(Relaxed) {
        SKIP_LIBRARY_EXIT.store(true, Relaxed);
    }
}

/// Refuses new calls, and waits for those under way.
extern "C" fn close_locks() {
    if FORKED.load(Relaxed) {
        return;
    }
    EXITING.store(true, SeqCst);
    // Bounded, because a signal handler may have called `exit` on the thread that holds a lock.
    let deadline = Instant::now() + Duration::from_secs(10);
    for lock in [&COMMANDS, &REGISTRY] {
        while is_held(lock) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

#[cfg(target_env = "gnu")]
fn register_exit_handler() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        static __dso_handle: *mut c_void;
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        fn __cxa_finalize(object: *mut c_void);
    }

    extern "C" fn handler(status: c_int, _: *mut c_void) {
        close_locks();
        if SKIP_LIBRARY_EXIT.load(Relaxed) {
            // A handler cannot be unregistered, so do the rest of `exit` here: this program's handlers, then stdio.
            // SAFETY: the C runtime defines `__dso_handle` for `__cxa_finalize`, which runs each handler once. It is
            // null in a program that is not position-independent, where it would select the library's handler too.
            unsafe {
                if !__dso_handle.is_null() {
                    __cxa_finalize(__dso_handle);
                }
                libc::fflush(ptr::null_mut());
                libc::_exit(status);
            }
        }
    }

    // SAFETY: the handler has the signature that `on_exit` calls, and does not unwind.
    unsafe { on_exit(handler, ptr::null_mut()) };
}

/// Only glibc tells a handler the exit status, so elsewhere a forked child cannot skip the library's handler.
#[cfg(not(target_env = "gnu"))]
fn register_exit_handler() {
    // SAFETY: the handler has the signature that `atexit` calls, and does not unwind.
    unsafe { libc::atexit(close_locks) };
}
