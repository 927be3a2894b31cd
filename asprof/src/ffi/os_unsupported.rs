//! The names of `os.rs`, for targets without the library. No `Library` can exist there, so none is reached.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::path::Path;

pub(crate) const SIGPROF: i32 = 0;
pub(crate) const SIGVTALRM: i32 = 0;

pub(crate) struct ThreadExitKey;

impl ThreadExitKey {
    pub(crate) const fn new(_: extern "C" fn(*mut c_void)) -> ThreadExitKey {
        ThreadExitKey
    }

    pub(crate) fn create(&self) {}

    pub(crate) fn arm(&self) -> bool {
        false
    }
}

pub(crate) fn failed_writes() -> u64 {
    0
}

pub(crate) fn lend_sigtrap() {}

pub(crate) fn recovers_from_faults() -> bool {
    false
}

pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub(crate) fn try_lock(_: &File) -> bool {
    false
}

pub(crate) fn unlock(_: &File) {}

pub(crate) fn usable_signals() -> Vec<i32> {
    Vec::new()
}

pub(crate) fn is_signal_free(_: usize, _: i32) -> bool {
    false
}

pub(crate) fn with_sigio<T>(command: impl FnOnce() -> T) -> T {
    command()
}

pub(crate) fn kernel_release() -> String {
    String::new()
}

pub(crate) fn open_for_output(_: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn read_at(_: &File, _: &mut [u8], _: u64) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn plain_name(_: &File) -> String {
    String::new()
}

pub(crate) fn other_descriptors(_: &File) -> Vec<i32> {
    Vec::new()
}

pub(crate) fn is_same_file(_: io::Result<std::fs::Metadata>, _: &File) -> bool {
    false
}

pub(crate) fn set_events_only(_: bool) {}

pub(crate) fn new_file_options() -> std::fs::OpenOptions {
    File::options()
}

#[derive(Debug)]
pub(crate) struct Kept(File);

impl Kept {
    pub(crate) fn new(file: File) -> Kept {
        Kept(file)
    }

    pub(crate) fn is_ours(&self) -> bool {
        true
    }
}

impl std::ops::Deref for Kept {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

pub(crate) fn is_linked(_: &File) -> bool {
    false
}

pub(crate) fn is_any_thread_awake(_: &str) -> bool {
    false
}

pub(crate) fn with_thread_name<T>(_: &str, work: impl FnOnce() -> T) -> T {
    work()
}
