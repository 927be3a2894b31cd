//! The names of `thread.rs`, for targets without the library. No `Catcher` can start there, so none is reached.

use super::Usage;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Thread {
    pub(crate) id: u32,
}

impl Thread {
    pub(crate) fn current() -> Thread {
        Thread { id: 0 }
    }

    pub(crate) fn name(&self) -> String {
        String::new()
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        None
    }
}

pub(crate) fn own_usage() -> Usage {
    Usage { cpu_ns: super::thread_cpu_ns(), sleeps: None, asleep: None }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Sampler {}

impl Sampler {
    pub(crate) fn new(_: i32) -> Option<Sampler> {
        None
    }

    pub(crate) fn sample(&self, _: &Thread) -> bool {
        match *self {}
    }
}

pub(crate) fn wake_promptly() {}

pub(crate) fn at_exit(_: extern "C" fn()) {}
