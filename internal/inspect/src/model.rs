//! A task, with what it awaits and what it holds.

use pollcatch_analysis::waits::{AwaitKind, Place};
use pollcatch_stacks::Stack;
use pollcatch_tokio_abi::types::Guard;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TaskPhase {
    #[default]
    Parked,
    /// It has been woken, and waits for a thread.
    Queued,
    /// Its future is changing, so it is not read.
    Running,
}

impl TaskPhase {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["parked", "queued", "running"][self as usize]
    }
}

/// A stack at which tasks wait. Each is made once, so two are equal if their addresses are.
#[derive(Debug, Default)]
pub struct AwaitSite {
    pub stack: Stack,
    pub place: Place,
    /// The program's own functions that led there, from the innermost out.
    pub callers: Vec<Place>,
    pub kind: AwaitKind,
    /// The words after "for".
    pub what: &'static str,
    /// For a future that is not polled: the variable that keeps it, and where that variable's function is.
    pub unpolled_in: Option<(Rc<str>, Place)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Detail {
    #[default]
    None,
    /// The permits that it wants, and how many of those it has been given.
    Permits { wanted: u32, given: u32 },
    /// On the monotonic clock.
    Deadline { nanos: u64 },
    /// How many senders its channel has.
    Senders { count: u32 },
}

#[derive(Clone, Debug)]
pub struct OpenAwait {
    pub site: Rc<AwaitSite>,
    /// The address of the lock, channel, task or socket, or 0.
    pub resource: u64,
    pub detail: Detail,
}

impl OpenAwait {
    pub fn is_polled(&self) -> bool {
        self.site.unpolled_in.is_none()
    }

    /// Whether it has been given its lock or its permits, and only needs a poll.
    pub fn is_granted(&self) -> bool {
        matches!(self.detail, Detail::Permits { wanted, given } if wanted == given)
    }
}

impl PartialEq for OpenAwait {
    fn eq(&self, other: &OpenAwait) -> bool {
        Rc::ptr_eq(&self.site, &other.site) && (self.resource, self.detail) == (other.resource, other.detail)
    }
}

/// A variable that holds something.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct HoldSite {
    /// The kind of the awaits that it can keep waiting.
    pub kind: AwaitKind,
    /// The words after "holds".
    pub what: &'static str,
    pub variable: Rc<str>,
    /// `None` unless it is a guard of Tokio's.
    pub guard: Option<Guard>,
}

#[derive(Clone, Debug)]
pub struct Hold {
    pub site: Rc<HoldSite>,
    pub resource: u64,
    /// Whether the resource's own count agrees. A variable that has been moved or dropped still looks like a holder.
    pub is_certain: bool,
    /// The address of the guard itself.
    pub(crate) address: u64,
    /// How many permits or senders it stands for, and how many of those the resource says are out. That may not be known.
    pub(crate) amount: u64,
    pub(crate) out: Option<u64>,
    /// Whether some variable of its function has been moved on one path and not on another.
    pub(crate) may_be_moved: bool,
}

#[derive(Clone, Debug, Default)]
pub struct TaskInfo {
    /// `None` for a future that was given to `block_on`.
    pub id: Option<u64>,
    pub state: TaskPhase,
    /// The name of its future.
    pub function: Rc<str>,
    pub is_blocking_job: bool,
    /// Tasks in one queue share theirs.
    pub awaits: Rc<[OpenAwait]>,
    pub holds: Box<[Hold]>,
    pub address: u64,
    /// The thread of a future in `block_on`.
    pub thread_id: Option<u32>,
    /// How many wakers and abort handles it has. `None` for a future in `block_on`.
    pub(crate) wakers: Option<u32>,
    /// Whether it may also wait for something that is not among its awaits.
    pub has_unknown_branch: bool,
}
