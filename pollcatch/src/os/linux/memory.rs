//! Maps this process's memory, and reads it with no risk of a fault.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};

/// New pages of zeros, which take memory only once they are written.
pub(crate) fn map_zeros(len: usize) -> Option<NonNull<u8>> {
    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new.
    let pages = unsafe { libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0) };
    if pages == libc::MAP_FAILED {
        return None;
    }
    // SAFETY: the advice changes no byte. With huge pages, one write would make two megabytes resident.
    unsafe { libc::madvise(pages, len, libc::MADV_NOHUGEPAGE) };
    NonNull::new(pages.cast())
}

/// # Safety
///
/// They must be pages from [`map_zeros`] that nothing uses.
pub(crate) unsafe fn unmap(pages: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(pages.as_ptr().cast(), len) };
}

/// Gives back the whole pages in this range. They read as zeros afterwards.
///
/// # Safety
///
/// They must be pages from [`map_zeros`], whose values may turn to zeros at any moment.
pub(crate) unsafe fn zero_pages(start: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (first, end) = (start.next_multiple_of(page), (start + len) / page * page);
        if first < end {
            libc::madvise(first as *mut libc::c_void, end - first, libc::MADV_DONTNEED);
        }
    }
}

/// Copies as much of this process's memory as is mapped, and returns how much that was. The kernel does the reading, so
/// nothing can fault.
///
/// It is safe in a signal handler, but sets `errno`.
pub(crate) fn read(address: u64, into: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: into.len() };
    // SAFETY: the kernel checks the source, and writes only `into`.
    let copied =
        unsafe { libc::syscall(libc::SYS_process_vm_readv, libc::getpid(), &local, 1usize, &remote, 1usize, 0usize) };
    copied.max(0) as usize
}

/// The same for up to 1,024 addresses, in a few calls. `None` for one that is not mapped.
pub(crate) fn read_each<const N: usize>(addresses: &[u64]) -> Vec<Option<[u64; N]>> {
    let piece = |&address: &u64| libc::iovec { iov_base: address as *mut libc::c_void, iov_len: 8 * N };
    let (remote, mut words): (Vec<libc::iovec>, _) =
        (addresses.iter().map(piece).collect(), vec![[0u64; N]; addresses.len()]);
    let mut found = Vec::with_capacity(addresses.len());
    while let Some(rest @ [_, ..]) = remote.get(found.len()..) {
        let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: 8 * N * rest.len() };
        // SAFETY: the kernel checks the sources, and writes only `words`, which has room for them all.
        let copied = unsafe {
            libc::syscall(libc::SYS_process_vm_readv, libc::getpid(), &local, 1usize, rest.as_ptr(), rest.len(), 0usize)
        };
        // It stops at the first that is not mapped.
        found.extend(words[..copied.max(0) as usize / (8 * N)].iter().copied().map(Some));
        if found.len() < addresses.len() {
            found.push(None);
        }
    }
    found
}

/// `None` unless all of it is mapped.
pub(crate) fn read_array<const N: usize>(address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (read(address, &mut bytes) == N).then_some(bytes)
}

/// The process's memory as a file, for where a seccomp filter refuses `process_vm_readv` or `process_vm_writev`.
pub(super) const MEMORY_FILE: &str = "/proc/self/mem";

/// As [`read_array`], even under such a filter. It is not for a signal handler.
pub(crate) fn read_array_somehow<const N: usize>(address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let is_refused = || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT);
    match read(address, &mut bytes) {
        0 if is_refused() => File::open(MEMORY_FILE).ok()?.read_exact_at(&mut bytes, address).ok().map(|()| bytes),
        len => (len == N).then_some(bytes),
    }
}

/// Reads a word that may be padding, which Rust code may not read.
///
/// # Safety
///
/// The word must be aligned, and inside a live allocation.
#[inline(always)]
pub(crate) unsafe fn peek(address: usize) -> usize {
    let word: usize;
    // SAFETY: the caller's promise. An aligned load is atomic, and gives some value whatever the memory holds.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("ldr {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly, preserves_flags));
    }
    word
}
