//! The settings that are one of a few choices.

/// What drives CPU samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuEngine {
    /// A CPU timer for each thread (`ctimer`). It needs no privileges, and is no finer than the kernel's tick.
    #[default]
    ThreadTimer,
    /// One timer for the process (`itimer`). It takes SIGPROF, and shares samples unevenly between threads.
    ProcessTimer,
    /// Perf events (`cpu-clock`), which are finer and show kernel frames, but may need privileges.
    PerfEvents,
    /// Perf events where they are permitted and safe, otherwise [`ThreadTimer`](Self::ThreadTimer).
    Auto,
}

/// How native stacks are walked. The default is [`Vm`](Self::Vm), or [`Dwarf`](Self::Dwarf) before 4.1 and for a
/// library that was loaded from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StackWalk {
    /// By unwind tables, to the full [depth](crate::Config::stack_depth). Needs 4.1.
    Vm,
    /// By unwind tables, keeping the innermost 128 frames.
    Dwarf,
    /// By frame pointers. Code built without them gives one frame.
    FramePointers,
    /// Not at all.
    Off,
}

/// The clock that stamps a recording's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// The CPU's timestamp counter if its rate is constant, otherwise the monotonic clock.
    #[default]
    Counter,
    /// `CLOCK_MONOTONIC`.
    Monotonic,
}

/// The least severe of the library's messages that is written to stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogLevel {
    /// Everything.
    Trace,
    /// Each thread's start and end, among others.
    Debug,
    /// Notes.
    Info,
    /// Warnings.
    #[default]
    Warn,
    /// Errors.
    Error,
    /// Nothing.
    Off,
}
