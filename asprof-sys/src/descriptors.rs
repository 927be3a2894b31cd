//! Descriptors that are kept open for long. A program may close them all, as daemons do, and then reuse their numbers.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The kernel gives out the lowest free number, so one this high is not reused between a check and a write. It still
/// fits the table of 256 that a process soon has.
const HIGH: RawFd = 200;

/// A number that tells apart the files that a descriptor can stand for. `None` if it is closed. Safe in a signal handler.
pub(crate) fn identity(fd: RawFd) -> Option<u64> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call fails on a closed descriptor, and otherwise fills `status`.
    let status = unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    #[allow(clippy::unnecessary_cast)]
    Some((status.st_dev as u64).rotate_left(40) ^ status.st_ino as u64)
}

/// A copy of the descriptor with a high number, if the process's limit leaves one.
pub(crate) fn raised(fd: RawFd) -> Option<RawFd> {
    // SAFETY: the call touches no memory.
    Some(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, HIGH) }).filter(|&high| high >= 0)
}

/// A file that is closed only if its descriptor still stands for it.
#[derive(Debug)]
pub struct Kept {
    file: ManuallyDrop<File>,
    identity: Option<u64>,
    serial: u64,
}

/// By descriptor, the last `Kept` that had it. A file that is opened again can get its old number again.
static OWNERS: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

impl Kept {
    /// Moves the file to a high descriptor.
    pub fn new(file: File) -> Kept {
        // SAFETY: the copy is new, so nothing else owns it.
        let file = raised(file.as_raw_fd()).map_or(file, |high| unsafe { File::from_raw_fd(high) });
        crate::library_files::disown(file.as_raw_fd());
        let serial = OWNERS.get(file.as_raw_fd() as usize).map_or(0, |owner| owner.fetch_add(1, Relaxed) + 1);
        Kept { identity: identity(file.as_raw_fd()), file: ManuallyDrop::new(file), serial }
    }

    /// Check this before anything that would change the file, or trust what it holds.
    pub fn is_ours(&self) -> bool {
        let fd = self.file.as_raw_fd();
        identity(fd) == self.identity && OWNERS.get(fd as usize).is_none_or(|owner| owner.load(Relaxed) == self.serial)
    }
}

impl Deref for Kept {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}
