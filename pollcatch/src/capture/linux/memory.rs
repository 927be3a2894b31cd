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
