//! Linux calls: signals, descriptors and thread exit.

use std::ffi::{CStr, c_int, c_void};
use std::fs::{self, File, OpenOptions};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

pub(crate) use asprof_sys::descriptors::Kept;
pub(crate) use asprof_sys::{failed_writes, lend_sigtrap, recovers_from_faults, set_events_only, without_signals};
pub(crate) use libc::{SIGPROF, SIGVTALRM};

/// A pthread key whose only use is its destructor.
pub(crate) struct ThreadExitKey {
    key: OnceLock<Option<libc::pthread_key_t>>,
    destructor: extern "C" fn(*mut c_void),
}

impl ThreadExitKey {
    pub(crate) const fn new(destructor: extern "C" fn(*mut c_void)) -> ThreadExitKey {
        ThreadExitKey { key: OnceLock::new(), destructor }
    }

    /// `None` unless Rust's thread-local destructors run before keys' destructors, as on glibc from 2.18.
    pub(crate) fn create(&self) -> Option<libc::pthread_key_t> {
        *self.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: the name is a C string, `key` is writable, and the destructor ignores its argument.
            let created = unsafe {
                !libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_thread_atexit_impl".as_ptr()).is_null()
                    && libc::pthread_key_create(&mut key, Some(self.destructor)) == 0
            };
            created.then_some(key)
        })
    }

    /// Has the destructor run when this thread exits.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the key is never deleted, and its value is never read.
        self.create().is_some_and(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) == 0 })
    }
}

/// The signals that can be caught and that no fault, terminal or child process raises, most suitable first.
pub(crate) fn usable_signals() -> Vec<i32> {
    let real_time = (libc::SIGRTMIN()..=libc::SIGRTMAX()).rev();
    [SIGPROF, SIGVTALRM, libc::SIGSTKFLT, libc::SIGPWR]
        .into_iter()
        .chain(real_time)
        .chain([libc::SIGUSR1, libc::SIGUSR2])
        .collect()
}

fn handler(signal: i32) -> Option<usize> {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a null action only queries, and a zeroed `sigaction` is valid.
    unsafe {
        (libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0).then(|| action.assume_init_ref().sa_sigaction)
    }
}

fn object_at(address: usize) -> Option<*mut c_void> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` accepts any address without reading it, and a zeroed `Dl_info` is valid.
    unsafe {
        (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0).then(|| info.assume_init_ref().dli_fbase)
    }
}

/// Whether the signal has no handler but that of the library, which has code at this address.
pub(crate) fn is_signal_free(library_code: usize, signal: i32) -> bool {
    match handler(signal) {
        None => false,
        Some(libc::SIG_DFL | libc::SIG_IGN) => true,
        Some(address) => object_at(address) == object_at(library_code),
    }
}

/// Runs a command that may start or stop the wall-clock sampler.
///
/// A stop wakes the sampler with SIGIO. That kills the process if the handler is gone, and leaves the stop waiting
/// for a whole interval if the signal is ignored, or blocked in the mask that the sampler inherited.
pub(crate) fn with_sigio<T>(command: impl FnOnce() -> T) -> T {
    extern "C" fn wake(_: c_int) {}

    let mut sigio = MaybeUninit::<libc::sigset_t>::zeroed();
    let mut old_mask = MaybeUninit::<libc::sigset_t>::zeroed();
    // SAFETY: the handler does nothing and replaces none, and the sets are valid when zeroed.
    unsafe {
        if let Some(libc::SIG_DFL | libc::SIG_IGN) = handler(libc::SIGIO) {
            libc::signal(libc::SIGIO, wake as extern "C" fn(c_int) as usize);
        }
        libc::sigaddset(sigio.as_mut_ptr(), libc::SIGIO);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, sigio.as_ptr(), old_mask.as_mut_ptr());
    }
    let result = command();
    // SAFETY: the call above filled `old_mask`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, old_mask.as_ptr(), ptr::null_mut()) };
    result
}

pub(crate) fn kernel_release() -> String {
    let mut name = MaybeUninit::<libc::utsname>::zeroed();
    // SAFETY: `uname` writes C strings, and the zeroed buffer holds empty ones if it fails.
    unsafe {
        libc::uname(name.as_mut_ptr());
        CStr::from_ptr(name.assume_init_ref().release.as_ptr()).to_string_lossy().into_owned()
    }
}

/// A recording holds paths and peers, so only its owner and their group may read it.
pub(crate) fn new_file_options() -> OpenOptions {
    OpenOptions::new().write(true).mode(0o640).clone()
}

/// Opens without truncating, and without waiting if the path is a FIFO or a device.
pub(crate) fn open_for_output(path: &Path) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    new_file_options().read(true).create(true).truncate(false).custom_flags(flags).open(path)
}

pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buffer, offset)
}

/// A name for the open file that holds no character with a meaning in a command.
pub(crate) fn plain_name(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// This process's other descriptors for the file.
pub(crate) fn other_descriptors(file: &File) -> Vec<i32> {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let wanted = file.metadata().map(identity).ok();
    let name = fs::read_link(plain_name(file)).ok();
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    entries
        // Names first: a `stat` of every open file could wait on a dead network mount.
        .filter(|link| fs::read_link(link).ok() == name && fs::metadata(link).map(identity).ok() == wanted)
        .filter_map(|link| link.file_name()?.to_str()?.parse().ok())
        .filter(|&fd| fd != file.as_raw_fd())
        .collect()
}

/// Takes the file's advisory lock without waiting. A file system that has none grants it.
pub(crate) fn try_lock(file: &File) -> bool {
    // SAFETY: `flock` touches no memory.
    let locked = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) == 0 };
    locked || io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock
}

/// Closing is not enough while a child that is about to run another program shares the descriptor.
pub(crate) fn unlock(file: &File) {
    // SAFETY: `flock` touches no memory.
    unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_UN) };
}

pub(crate) fn is_same_file(a: io::Result<fs::Metadata>, b: &File) -> bool {
    matches!((a, b.metadata()), (Ok(a), Ok(b)) if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}

pub(crate) fn is_linked(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

/// Runs `work` with this thread renamed, so that the threads which it starts inherit that name.
pub(crate) fn with_thread_name<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let (mut old, mut new) = ([0u8; 16], [0u8; 16]);
    for (place, byte) in new[..15].iter_mut().zip(name.bytes()) {
        *place = byte;
    }
    // SAFETY: a thread's name has 16 bytes with its NUL, as both buffers do.
    unsafe {
        libc::prctl(libc::PR_GET_NAME, old.as_mut_ptr());
        libc::prctl(libc::PR_SET_NAME, new.as_ptr());
    }
    let result = work();
    // SAFETY: as above.
    unsafe { libc::prctl(libc::PR_SET_NAME, old.as_ptr()) };
    result
}

pub(crate) fn is_any_thread_awake(name: &str) -> bool {
    let is_awake =
        |stat: String| stat.split_once(&format!(" ({name}) ")).is_some_and(|(_, rest)| !rest.starts_with('S'));
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok()).any(is_awake)
}
