//! The events that the reader decodes.

use crate::{StackId, ThreadState};
use std::time::Duration;

/// A `jdk.ExecutionSample` or a `profiler.WallClockSample`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// When it was taken, or when a batch starts. See [`Chunk::unix_ns`](crate::Chunk::unix_ns).
    pub ticks: i64,
    /// The kernel's id for the sampled thread.
    pub thread_id: u64,
    /// See [`Stacks::get`](crate::Stacks::get).
    pub stack: StackId,
    /// The thread's state, if the chunk names it.
    pub state: Option<ThreadState>,
    /// How many samples this stands for. A sleeping thread's come in batches.
    pub count: u32,
}

/// A custom event: a `profiler.UserEvent`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct UserEvent<'a> {
    /// When it was emitted, which is when a span ends. See [`Chunk::unix_ns`](crate::Chunk::unix_ns).
    pub ticks: i64,
    /// The kernel's id for the emitting thread. See [`Chunk::thread_name`](crate::Chunk::thread_name).
    pub thread_id: u64,
    /// The registered name, which is empty if the chunk lacks it.
    pub name: &'a str,
    /// The payload.
    pub data: &'a [u8],
    /// The length, if the event is one of `asprof`'s spans.
    pub span: Option<Duration>,
}

/// A `profiler.Malloc` or a `profiler.Free`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// When it happened. See [`Chunk::unix_ns`](crate::Chunk::unix_ns).
    pub ticks: i64,
    /// The kernel's id for the calling thread.
    pub thread_id: u64,
    /// See [`Stacks::get`](crate::Stacks::get).
    pub stack: StackId,
    /// The block's address.
    pub address: u64,
    /// The bytes allocated, or `None` for a free.
    pub size: Option<u64>,
}
