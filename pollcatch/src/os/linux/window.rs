//! A window onto a file, which any thread can write to with no descriptor, and which no change to the file makes fault.

use super::memory::MEMORY_FILE;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// It shows this much of the start of a file.
pub(crate) const WINDOW_LEN: u64 = 1 << 20;

/// The window's address, or 0. Once it has one, that stays mapped to some file for good.
static ADDRESS: AtomicU64 = AtomicU64::new(0);

/// Points the window at this file. Returns whether that worked. One thread at a time calls it.
pub(crate) fn show(file: &File) -> bool {
    let (address, fd) = (ADDRESS.load(Acquire), std::os::fd::AsRawFd::as_raw_fd(file));
    let flags = libc::MAP_SHARED | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: the mapping is new, or takes the place of the window's last. No reference ever leads into it.
    unsafe {
        let mapped = libc::mmap(address as _, WINDOW_LEN as usize, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0);
        ADDRESS.store(if mapped == libc::MAP_FAILED { 0 } else { mapped as u64 }, Release);
        mapped != libc::MAP_FAILED && libc::madvise(mapped, WINDOW_LEN as usize, libc::MADV_DONTFORK) == 0
    }
}

/// Lets go of the file, so that deleting it frees its space.
pub(crate) fn hide() {
    let (address, flags) = (ADDRESS.load(Acquire), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: as in `show`.
    if address != 0 && unsafe { libc::mmap(address as _, WINDOW_LEN as usize, 0, flags, -1, 0) } == libc::MAP_FAILED {
        ADDRESS.store(0, Release);
    }
}

/// Returns whether it was all written. The kernel does the copying, so a file that has been cut short is only an error.
pub(crate) fn write(offset: u64, bytes: &[u8]) -> bool {
    let address = ADDRESS.load(Acquire);
    let from = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let to = libc::iovec { iov_base: address.wrapping_add(offset) as _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and writes inside the window. The pointer is this thread's `errno`.
    let copy = || unsafe {
        let errno = *libc::__errno_location();
        let copied = libc::syscall(libc::SYS_process_vm_writev, libc::getpid(), &from, 1usize, &to, 1usize, 0usize);
        let is_refused = copied < 0 && *libc::__errno_location() != libc::EFAULT;
        let through_file = || File::options().write(true).open(MEMORY_FILE)?.write_all_at(bytes, to.iov_base as u64);
        let is_written = if is_refused { through_file().is_ok() } else { copied == bytes.len() as libc::c_long };
        *libc::__errno_location() = errno;
        is_written
    };
    address != 0 && offset.saturating_add(bytes.len() as u64) <= WINDOW_LEN && copy()
}
