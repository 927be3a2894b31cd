//! Stand-ins for the C functions through which the library would touch its host.

use crate::descriptors::identity;
use crate::imports::Imports;
use crate::locks::FORKED;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

/// The C library's `strtok` keeps one position for the whole process.
unsafe extern "C" fn strtok(text: *mut c_char, separators: *const c_char) -> *mut c_char {
    thread_local!(static POSITION: Cell<*mut c_char> = const { Cell::new(ptr::null_mut()) });
    // SAFETY: the caller keeps to `strtok`'s terms, which with a position of this thread's own are `strtok_r`'s.
    POSITION.with(|position| unsafe { libc::strtok_r(text, separators, position.as_ptr()) })
}

type ExitHandler = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" {
    fn __cxa_atexit(handler: ExitHandler, argument: *mut c_void, object: *mut c_void) -> c_int;
}

/// In a forked child, the library's exit handler would finish the parent's file and disable its perf events, or spin on
/// a lock whose holder was not copied.
unsafe extern "C" fn at_exit(handler: ExitHandler, argument: *mut c_void, object: *mut c_void) -> c_int {
    unsafe extern "C" fn unless_forked(call: *mut c_void) {
        // SAFETY: the pointer is the one that is boxed below, and the call is the one that the library asked for.
        unsafe {
            let (handler, argument) = *call.cast::<(ExitHandler, *mut c_void)>();
            if !FORKED.load(Relaxed) {
                handler(argument);
            }
        }
    }
    // SAFETY: the caller keeps to `__cxa_atexit`'s terms.
    unsafe { __cxa_atexit(unless_forked, Box::into_raw(Box::new((handler, argument))).cast(), object) }
}

/// Called before the library's first command. Returns whether its exit handlers will stay out of a forked child.
pub(crate) fn confine(library: &Imports) -> bool {
    crate::library_files::confine(library);
    // SAFETY: each has the type and the meaning of the function that it replaces.
    unsafe {
        library.redirect(c"strtok", strtok as *const () as usize);
        library.redirect(c"__cxa_atexit", at_exit as *const () as usize).is_some()
    }
}

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// The loader's `dlopen`, and the library's hook for it.
static DLOPENS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Whether a recording is running that takes no samples.
static IS_BLIND: AtomicBool = AtomicBool::new(false);
/// How many objects had been loaded when the library was last told.
static LOADS_TOLD: AtomicU64 = AtomicU64::new(0);

/// Says whether the recording holds only events. The library is then spared reading each new library's symbols.
pub fn set_events_only(is_so: bool) {
    IS_BLIND.store(is_so, Relaxed);
    if !is_so {
        tell_hook();
    }
}

/// Has the library read and hook the objects that are new.
fn tell_hook() {
    /// One thread at a time, so that no page is closed while the library writes to it.
    static TELLING: Mutex<()> = Mutex::new(());
    let [real, hook] = DLOPENS.each_ref().map(|function| function.load(Acquire));
    // In a forked child the hook's lock may be held for good, and during exit its tables are freed.
    if hook == 0 || hook == real || crate::locks::closed().is_some() {
        return;
    }
    // A constructor can call `dlopen` under the loader's lock, which the hook takes. So no thread may wait here.
    let Ok(_telling) = TELLING.try_lock() else { return };
    loop {
        let loads = crate::objects::changes().loads;
        if LOADS_TOLD.swap(loads, Relaxed) == loads {
            return;
        }
        // SAFETY: the hook has this type. Opening the C library again only makes it read the symbols of whatever is new.
        unsafe {
            std::mem::transmute::<usize, Dlopen>(hook)(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
        };
        undo_side_effects();
    }
}

/// Called whenever the library has hooked objects. Each gets the loader's own `dlopen` back, and its pages are closed.
///
/// Through the library's hook, an object's `dlopen` would not search that object's RUNPATH.
pub(crate) fn undo_side_effects() {
    let [real, hook] = DLOPENS.each_ref().map(|function| function.load(Acquire));
    if hook != 0 && hook != real && !crate::SHARED.load(Relaxed) {
        for object in crate::objects::all() {
            let Some(imports) = Imports::of(&object) else { continue };
            // SAFETY: the object is held loaded, and this allocates nothing. `real` is the loader's `dlopen`.
            unsafe { object.while_loaded(|| imports.restore(c"dlopen", hook, real)) };
        }
    }
    crate::relro::close();
}

/// Called with each command, before the library gets it.
pub fn before_command(command: &CStr) {
    crate::relro::before_command(command);
    // A library's own `dlopen` passes us by.
    if !IS_BLIND.load(Relaxed) {
        tell_hook();
    }
}

/// Has the object's own calls of `exit` call this first, before any exit handler. A process has one such callback.
///
/// # Safety
///
/// The object must stay loaded meanwhile.
pub unsafe fn call_before_exit(object: &crate::objects::Object, callback: fn()) {
    type Exit = extern "C" fn(c_int) -> !;
    static CALLS: OnceLock<(fn(), Exit)> = OnceLock::new();
    extern "C" fn exit(status: c_int) -> ! {
        let (callback, real_exit) = CALLS.wait();
        callback();
        real_exit(status)
    }
    // SAFETY: the name is a C string, and that function has this type. Our own import would not do: in a program that is
    // not position-independent, it can lead through the slot that is redirected here.
    let real_exit =
        unsafe { std::mem::transmute::<*mut c_void, Option<Exit>>(libc::dlsym(libc::RTLD_NEXT, c"exit".as_ptr())) };
    if let Some((imports, real_exit)) = Imports::of(object).zip(real_exit) {
        CALLS.get_or_init(|| (callback, real_exit));
        // SAFETY: it has the type and the meaning of the function that it replaces.
        unsafe { imports.redirect(c"exit", exit as *const () as usize) };
    }
}

/// The loader searches the RUNPATH of whoever calls it, and the library's hook would make that the library. So the call
/// is made from here, in the program, and the hook is told afterwards.
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: that is the loader's function, and the caller keeps to its terms.
    let handle = unsafe { std::mem::transmute::<usize, Dlopen>(DLOPENS[0].load(Acquire))(name, flags) };
    if !handle.is_null() && !IS_BLIND.load(Relaxed) {
        tell_hook();
    }
    handle
}

/// The identity of stderr's file, when the library was loaded.
static STDERR: AtomicU64 = AtomicU64::new(0);

/// Says once that the child of a fork records nothing. It makes only calls that are safe after a fork.
pub(crate) fn warn_of_daemon() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    const MESSAGE: &str = "asprof: the program is becoming a daemon, and nothing is recorded after a fork; \
                           start the recording after it\n";
    // A daemon may have opened a file of its own in stderr's place.
    let is_stderr = identity(libc::STDERR_FILENO) == Some(STDERR.load(Relaxed));
    if crate::RECORDING.load(Relaxed) && is_stderr && !WARNED.swap(true, Relaxed) {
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
    STDERR.store(identity(libc::STDERR_FILENO).unwrap_or(0), Relaxed);
    let Some(program) = Imports::holding(protect_program as *const () as usize).filter(|_| cfg!(target_env = "gnu"))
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
        // If this code is in a shared library, only the program itself can call with the program's RUNPATH.
        let host = crate::objects::program().and_then(|first| first.segments(libc::PT_LOAD, 0).next());
        let host =
            host.and_then(|segment| Imports::holding(segment.start as usize)).filter(|_| !program.path.is_empty());
        if let Some(host) = host.as_ref().filter(|_| real_dlopen != 0) {
            host.redirect(c"dlopen", real_dlopen);
        }
        if real_daemon != 0 {
            DAEMON.store(real_daemon, Release);
            for object in host.iter().chain([&program]) {
                object.redirect(c"daemon", daemon as *const () as usize);
            }
        }
    }
}
