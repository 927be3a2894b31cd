//! The names of `linux/`, for targets where no stack can be taken.

use super::{Call, Hit, State, Trace};
use pollcatch_format::{Wait, WaitKind};
use pollcatch_stacks::Module;
use std::sync::Arc;
use std::time::Duration;

pub(crate) fn cpu_time(_: u32) -> Option<Duration> {
    None
}

pub(crate) fn has_epoll() -> bool {
    false
}

pub(crate) fn threads() -> Vec<u32> {
    Vec::new()
}

pub(crate) mod sampling {
    pub(crate) fn is_intact() -> bool {
        true
    }

    pub(crate) fn has_harmless_timers() -> bool {
        false
    }

    pub(crate) fn tick() -> std::time::Duration {
        std::time::Duration::ZERO
    }
}

#[derive(Default)]
pub(crate) struct SampleBuffer;

impl SampleBuffer {
    pub(crate) fn prepare() {}

    pub(crate) fn attach(&'static self, _: fn() -> [u64; 4]) -> Option<Timer> {
        None
    }

    pub(crate) fn detach(&self) {}

    pub(crate) fn stack_top(&self) -> Option<u64> {
        None
    }

    pub(crate) fn signal(&self, _: u32, _: bool) {}
}

pub(crate) enum Timer {}

impl Timer {
    pub(crate) fn set(&self, _: Duration) {}
}

pub(crate) enum Guest {}

impl Guest {
    pub(crate) fn invite(_: u32) -> Option<Guest> {
        None
    }

    pub(crate) fn buffer(&self) -> &'static SampleBuffer {
        match *self {}
    }
}

#[derive(Clone, Copy)]
pub(crate) enum OwnStack {}

pub(crate) enum StackShape {}

impl OwnStack {
    pub(crate) fn between(_: std::ops::Range<usize>) -> Option<OwnStack> {
        None
    }

    pub(crate) fn depth(self) -> usize {
        match self {}
    }

    pub(crate) fn has_shape(self, _: &StackShape) -> bool {
        match self {}
    }
}

pub(crate) struct Walk {
    pub(crate) calls: Vec<u64>,
    pub(crate) is_whole: bool,
    pub(crate) scratch: Vec<(u64, usize)>,
}

impl Walk {
    pub(crate) fn shape(&self) -> StackShape {
        unreachable!("no walk is ever made")
    }
}

#[derive(Default)]
pub(crate) struct Walker(());

impl Walker {
    pub(crate) fn prepare(&self) {}

    pub(crate) fn walk<T>(&self, stack: OwnStack, _: impl FnOnce(&mut Walk) -> T) -> Option<T> {
        match stack {}
    }
}

pub(crate) struct ThreadReader;

impl ThreadReader {
    pub(crate) fn new(_: usize) -> ThreadReader {
        ThreadReader
    }

    pub(crate) fn program(&mut self) -> Option<Arc<Module>> {
        None
    }

    pub(crate) fn can_see_blocked(&mut self) -> bool {
        false
    }

    pub(crate) fn state(&mut self, _: u32) -> Option<State> {
        None
    }

    pub(crate) fn stack(&mut self, _: u32, _: &Call, _: Option<u64>, _: bool) -> Option<(Trace, Wait)> {
        None
    }

    pub(crate) fn collect(
        &mut self,
        _: &SampleBuffer,
        _: impl FnMut(&Hit) -> bool,
        _: impl FnMut(Hit, Trace, &ThreadReader),
    ) {
    }

    pub(crate) fn trace(&mut self, _: impl Iterator<Item = u64>, _: bool) -> Trace {
        Trace::default()
    }

    pub(crate) fn last_stack_has(&self, _: &[u64]) -> bool {
        false
    }
}

impl Call {
    pub(crate) fn kind(&self) -> WaitKind {
        WaitKind::Other
    }

    pub(crate) fn futex(&self) -> Option<u64> {
        None
    }

    pub(crate) fn is_endless_wait(&self) -> bool {
        false
    }

    pub(crate) fn is_epoll(&self) -> bool {
        false
    }

    pub(crate) fn mutex_owner(&self) -> Option<u32> {
        None
    }
}
