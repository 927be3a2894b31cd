//! Stand-ins for the C functions through which the library uses files. They keep it off its host's descriptors.

use crate::descriptors::{identity, raised};
use crate::imports::Imports;
use crate::locks::FORKED;
use crate::signals::without_signals;
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

static FAILED_WRITES: AtomicU64 = AtomicU64::new(0);

/// The descriptors that the library has opened for writing, each with its file's identity. 0 marks a free place.
static OPENED: [(AtomicI32, AtomicU64); 8] = [const { (AtomicI32::new(0), AtomicU64::new(0)) }; 8];
/// Whether the program has ever closed one of those.
static WAS_ROBBED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The file that the library is reading on this thread. It closes each before it goes on.
    static READING: Cell<c_int> = const { Cell::new(-1) };
}

/// How many of the library's writes to a file have failed or fallen short. The library itself ignores that.
pub fn failed_writes() -> u64 {
    FAILED_WRITES.load(Relaxed)
}

fn opened(fd: c_int) -> Option<&'static (AtomicI32, AtomicU64)> {
    OPENED.iter().find(|(number, _)| fd > 0 && number.load(Acquire) == fd)
}

/// Notes that this number has been given out again, even if it is for the same file.
pub(crate) fn disown(fd: c_int) {
    if let Some((_, known)) = &opened(fd) {
        known.store(0, Relaxed);
    }
}

fn is_stolen(fd: c_int) -> bool {
    let is_stolen = opened(fd).is_some_and(|(_, known)| identity(fd) != Some(known.load(Relaxed)));
    WAS_ROBBED.fetch_or(is_stolen, Relaxed);
    is_stolen
}

/// On both architectures, a function of fixed arguments can stand in for one with a list of integers.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::c_uint) -> c_int {
    // SAFETY: the caller keeps to `open`'s terms, and each descriptor is still ours when it is closed.
    unsafe {
        let mut fd = libc::open(path, flags | libc::O_CLOEXEC, mode);
        let is_for_reading = flags & libc::O_ACCMODE == libc::O_RDONLY;
        if let Some(high) = (!is_for_reading).then(|| raised(fd)).flatten() {
            let _ = libc::close(std::mem::replace(&mut fd, high));
        }
        // The library may still hold this number for a file that the program has closed, and would confuse the two.
        while opened(fd).is_some() {
            disown(fd);
            let next = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, fd + 1);
            libc::close(std::mem::replace(&mut fd, next));
        }
        if fd < 0 || is_for_reading {
            READING.set(fd);
            return fd;
        }
        // Only commands open files for writing, and those run one at a time.
        if let Some((number, known)) = OPENED.iter().find(|(free, _)| free.load(Acquire) == 0) {
            known.store(identity(fd).unwrap_or(0), Relaxed);
            number.store(fd, Release);
        }
        fd
    }
}

/// Whether the descriptor is a perf event's, which is the other kind that the library keeps.
fn is_perf_event(fd: c_int) -> bool {
    const PERF_EVENT_IOC_ID: u32 = 0x8008_2407;
    let mut id = 0u64;
    // SAFETY: only a perf event knows this request, and it writes 8 bytes.
    unsafe { libc::ioctl(fd, PERF_EVENT_IOC_ID as _, &raw mut id) == 0 }
}

fn is_from_proc(fd: c_int) -> bool {
    let mut status = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the call fails on a closed descriptor, and otherwise fills `status`.
    unsafe { libc::fstatfs(fd, status.as_mut_ptr()) == 0 && status.assume_init().f_type == libc::PROC_SUPER_MAGIC as _ }
}

unsafe extern "C" fn close(fd: c_int) -> c_int {
    for (number, _) in OPENED.iter() {
        let _ = is_stolen(number.load(Acquire));
    }
    let is_its_own = match opened(fd) {
        Some((number, _)) => (!is_stolen(fd), number.store(0, Release)).0,
        None => READING.replace(-1) == fd || !WAS_ROBBED.load(Relaxed) || is_perf_event(fd) || is_from_proc(fd),
    };
    // SAFETY: the descriptor is the library's to close.
    if is_its_own { unsafe { libc::close(fd) } } else { 0 }
}

/// The library writes from signal handlers too, so this leaves `errno` alone, and a size limit raises no signal.
fn guarded_write(fd: c_int, len: usize, write: impl FnOnce() -> isize) -> isize {
    // A forked child's malloc hooks and timers would go on writing the parent's file.
    if FORKED.load(Relaxed) && fd != libc::STDERR_FILENO {
        return len as isize;
    }
    // SAFETY: the pointer is this thread's `errno`.
    let errno = unsafe { *libc::__errno_location() };
    let written = if is_stolen(fd) { -1 } else { without_signals(write) };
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

extern "C" fn lseek(fd: c_int, offset: libc::off_t, whence: c_int) -> libc::off_t {
    // SAFETY: the call touches no memory.
    if is_stolen(fd) { -1 } else { unsafe { libc::lseek(fd, offset, whence) } }
}

/// Called before the library's first command.
pub(crate) fn confine(library: &Imports) {
    let stand_ins = [
        ([c"open", c"open64"], open as *const ()),
        ([c"close"; 2], close as *const ()),
        ([c"write"; 2], write as *const ()),
        ([c"pwrite", c"pwrite64"], pwrite as *const ()),
        ([c"lseek", c"lseek64"], lseek as *const ()),
    ];
    for (names, function) in stand_ins {
        for name in names {
            // SAFETY: each has the type and the meaning of the function that it replaces.
            let _ = unsafe { library.redirect(name, function as usize) };
        }
    }
}
