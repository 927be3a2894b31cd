//! The state of a sampled thread.

/// What a sampled thread was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ThreadState {
    /// Running, or waiting for a CPU.
    Running,
    /// Waiting for something else.
    Sleeping,
}

impl ThreadState {
    pub(crate) fn named(name: &str) -> ThreadState {
        match name {
            // async-profiler gives CPU samples the default state.
            "STATE_RUNNABLE" | "STATE_DEFAULT" => ThreadState::Running,
            _ => ThreadState::Sleeping,
        }
    }
}
