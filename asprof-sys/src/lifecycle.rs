//! The library's life in the process: init, fork and exit.

use crate::locks::{COMMANDS, EXITING, FORKED, REGISTRY};
use crate::search::{self, Places};
use crate::{CURRENT, Guard, Library, LoadError, UNSEARCHED, lock_commands};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

static INITIALISED: AtomicBool = AtomicBool::new(false);
/// The library was mapped by someone else, who may record without our knowledge.
static SHARED: AtomicBool = AtomicBool::new(false);
static RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDING_FD: AtomicI32 = AtomicI32::new(-1);
static RECORDING_INODE: AtomicU64 = AtomicU64::new(0);
static SKIP_LIBRARY_EXIT: AtomicBool = AtomicBool::new(false);

pub(crate) fn load() -> Result<&'static Library, LoadError> {
    if INITIALISED.load(Acquire)
        && let Some(library) = published()
    {
        return Ok(library);
    }
    watch_forks();
    let _commands = lock_commands().map_err(|closed| LoadError(closed.to_string()))?;
    let library = match published() {
        Some(library) if INITIALISED.load(Relaxed) => return Ok(library),
        Some(library) => initialise(library),
        None => {
            let found = Places::of_this_process().search()?;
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
    // Exit handlers run last first, so this one precedes those that the library has registered so far.
    register_exit_handler();
    CURRENT.store(ptr::from_ref(library).cast_mut(), Release);
}

/// The caller holds the command lock.
fn initialise(library: &'static Library) -> &'static Library {
    let mut sigio = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: the lock serialises `execute` and `init`, the command is a C string, and the writer may be null.
    // `sigio` is zeroed, which is a valid `sigaction`, and only a disposition that the kernel gave is put back.
    unsafe {
        // Any command sets where the library logs, which is stdout until then.
        (library.execute)(c"version,log=stderr,loglevel=warn".as_ptr(), None);
        libc::sigaction(libc::SIGIO, ptr::null(), sigio.as_mut_ptr());
        (library.init)();
        // The library needs SIGIO only to interrupt a sleep, which the program's own handler does as well.
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&sigio.assume_init_ref().sa_sigaction) {
            libc::sigaction(libc::SIGIO, sigio.as_ptr(), ptr::null_mut());
        }
    }
    library
}

/// Notes that a recording has started, and the descriptor that the library writes it to, if any.
///
/// A forked child then loses that descriptor and skips the library's exit handler. That handler would finish the
/// parent's file and disable its perf events, or spin on a lock whose holder was not copied.
pub fn recording_started(_commands: &Guard, descriptor: Option<RawFd>) {
    RECORDING_INODE.store(descriptor.and_then(inode).unwrap_or(0), Relaxed);
    RECORDING_FD.store(descriptor.unwrap_or(-1), Relaxed);
    RECORDING.store(true, Relaxed);
}

/// Undoes [`recording_started`].
pub fn recording_stopped(_commands: &Guard) {
    RECORDING_FD.store(-1, Relaxed);
    RECORDING.store(false, Relaxed);
}

fn inode(fd: RawFd) -> Option<u64> {
    let mut stat = MaybeUninit::<libc::stat64>::uninit();
    // SAFETY: `fstat` accepts any descriptor, and fills the buffer when it succeeds.
    unsafe { (libc::fstat64(fd, stat.as_mut_ptr()) == 0).then(|| stat.assume_init_ref().st_ino) }
}

fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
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
    if INITIALISED.load(Relaxed) && (in_command || RECORDING.load(Relaxed) || SHARED.load(Relaxed)) {
        SKIP_LIBRARY_EXIT.store(true, Relaxed);
    }
    // The library's malloc hooks and new threads' timers go on writing in the child.
    let fd = RECORDING_FD.swap(-1, Relaxed);
    if inode(fd) == Some(RECORDING_INODE.load(Relaxed)) {
        // SAFETY: `fd` is the library's descriptor, as its inode confirms. It stays open, on another file.
        unsafe {
            let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
            libc::dup3(null, fd, libc::O_CLOEXEC);
            libc::close(null);
        }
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
