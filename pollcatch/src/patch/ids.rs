//! What the Tokio that we were built with says of the calling thread.

/// `Id` has no accessor, but it hashes as its number.
#[cfg(feature = "tokio")]
#[inline]
pub(crate) fn id_number(id: tokio::task::Id) -> u64 {
    struct Capture(u64);

    impl std::hash::Hasher for Capture {
        fn write(&mut self, _: &[u8]) {}

        fn write_u64(&mut self, number: u64) {
            self.0 = number;
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut capture = Capture(0);
    std::hash::Hash::hash(&id, &mut capture);
    capture.0
}

/// The count of workers, if the calling thread is one of a multi-thread runtime's, and 0 if it is in `block_on`.
///
/// It is called between polls. `None` if the thread runs no runtime of the Tokio that we were built with.
#[cfg(feature = "tokio")]
pub(super) fn workers() -> Option<u32> {
    let handle = tokio::runtime::Handle::try_current().ok()?;
    // A worker's loop is itself a task, and so has an id.
    let is_worker = handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread && current_id() != 0;
    Some(if is_worker { handle.metrics().num_workers() as u32 } else { 0 })
}

#[cfg(not(feature = "tokio"))]
pub(super) fn workers() -> Option<u32> {
    None
}

/// The id of the Tokio task that this thread is polling, or 0.
#[inline]
pub(crate) fn current_id() -> u64 {
    #[cfg(feature = "tokio")]
    return tokio::task::try_id().map_or(0, id_number);
    #[cfg(not(feature = "tokio"))]
    0
}
