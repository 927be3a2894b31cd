//! What a task's own memory says of it.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TaskStatus {
    Parked,
    /// It waits for a worker.
    Woken,
    Running,
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskState {
    pub(crate) status: TaskStatus,
    /// The address of the function that polls its type of future, or 0.
    pub(crate) function: u64,
    /// Whether only its runtime still refers to it, so that nothing can wake or abort it.
    pub(crate) is_unreachable: bool,
}
