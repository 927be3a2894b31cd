//! What a capture yields.

use crate::clock::Ticks;
use crate::sync::lock;
use pollcatch_stacks::Module;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// One frame, as offsets in a module. Module 0 is code in no file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub(crate) module: u32,
    pub(crate) offset: u32,
    /// Where its function starts.
    pub(crate) function: u32,
}

impl Step {
    pub(crate) fn is_in_same_function(&self, other: &Step) -> bool {
        (self.module, self.function) == (other.module, other.function)
    }
}

/// A stack that has no names yet. The default one, which is empty, stands for a stack that could not be taken.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Trace {
    /// From the innermost outwards.
    pub(crate) steps: Arc<[Step]>,
    /// Whether it reaches the thread's outermost frame.
    pub(crate) whole: bool,
}

impl Trace {
    /// How many outer frames two whole stacks share, and the first frames in which they differ.
    pub(crate) fn divergence<'a>(&'a self, other: &'a Trace) -> Option<(usize, &'a Step, &'a Step)> {
        let pairs = self.steps.iter().rev().zip(other.steps.iter().rev()).enumerate();
        pairs.filter(|_| self.whole && other.whole).find(|(_, (a, b))| a != b).map(|(depth, (a, b))| (depth, a, b))
    }
}

/// Every module seen, so that a `Step` can name one by number even after it is unloaded.
static MODULES: Mutex<Vec<Arc<Module>>> = Mutex::new(Vec::new());

pub(crate) fn module(number: u32) -> Option<Arc<Module>> {
    lock(&MODULES).get(number.checked_sub(1)? as usize).cloned()
}

pub(super) fn number_module(module: Module) -> u32 {
    let mut modules = lock(&MODULES);
    let index = modules.iter().position(|known| **known == module).unwrap_or_else(|| {
        modules.push(module.into());
        modules.len() - 1
    });
    index as u32 + 1
}

/// Where the kernel says that a blocked thread is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    /// The system call, or -1 outside one.
    pub(crate) number: i64,
    pub(crate) arguments: [u64; 6],
    pub(crate) sp: u64,
    pub(crate) pc: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// On a CPU, or ready to be.
    Running,
    /// `None` if this process may not see where.
    Blocked(Option<Call>),
}

/// What a thread noted when its signal came.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hit {
    pub(crate) thread: u32,
    pub(crate) at: Ticks,
    pub(crate) cpu: Duration,
    /// Its CPU time since its last sample, even if that found the buffer full. It is no more than the kernel's ticks
    /// saw, since a thread that shares its core can run between ticks for a long time, which says nothing of where.
    pub(crate) gap: Duration,
    /// Whether a system call had just returned, and so may have held the signal back. Known only after a long gap.
    pub(crate) follows_call: bool,
    /// Whether the signal was sent by hand, to a thread that was blocked.
    pub(crate) was_blocked: bool,
    /// From the function that the buffer's owner gave.
    pub(crate) tag: [u64; 4],
}
