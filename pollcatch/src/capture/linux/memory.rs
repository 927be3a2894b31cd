//! Copies of this process's memory, and the registers that go with a copy of a stack.

/// A value that is not known is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Registers {
    pub(super) pc: u64,
    pub(super) sp: u64,
    pub(super) fp: Option<u64>,
    /// aarch64's link register.
    pub(super) lr: Option<u64>,
}

/// A copy of a stack, from the address `base` up.
#[derive(Clone, Copy)]
pub(super) struct Copied<'a> {
    pub(super) base: u64,
    pub(super) bytes: &'a [u8],
}

impl Copied<'_> {
    pub(super) fn word(&self, address: u64) -> Option<u64> {
        let rest = self.bytes.get(usize::try_from(address.checked_sub(self.base)?).ok()?..)?;
        rest.first_chunk().copied().map(u64::from_ne_bytes)
    }
}

/// Copies as much as is mapped, and returns how much that was. The kernel does the reading, so nothing can fault.
///
/// It is safe in a signal handler, but sets `errno`.
pub(super) fn read(address: u64, into: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: into.len() };
    // SAFETY: the kernel checks the source, and writes only `into`.
    let copied =
        unsafe { libc::syscall(libc::SYS_process_vm_readv, libc::getpid(), &local, 1usize, &remote, 1usize, 0usize) };
    copied.max(0) as usize
}

pub(super) fn read_array<const N: usize>(address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (read(address, &mut bytes) == N).then_some(bytes)
}
