//! What a thread has used.

/// What a thread has used so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) cpu_ns: u64,
    /// How often it has gone to sleep, and how often its core has been taken from it.
    pub(crate) sleeps: u64,
    pub(crate) preemptions: u64,
}
