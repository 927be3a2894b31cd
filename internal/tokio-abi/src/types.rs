//! The private types that `dump` reads, by their paths in debug information. Each role lists the fields that it needs.

use crate::names::AwaitKind;

/// A task's vtable begins with this function. The task itself is the type below, with the same arguments.
pub const POLL: (&str, &str) = ("tokio::runtime::task::raw", "poll");
pub const CELL: (&str, &str) = ("tokio::runtime::task::core", "Cell");
/// A blocking job whose closure is in this module is a worker's loop.
pub const WORKER: &str = "multi_thread::worker";

/// The bits of a `oneshot`'s state.
pub const ONESHOT_HAS_WAKER: u64 = 1;
pub const ONESHOT_IS_OVER: u64 = 2 | 4;
/// A semaphore's count of permits is shifted by this many bits.
pub const PERMIT_SHIFT: u32 = 1;
pub const MUTEX: &str = "tokio::sync::mutex::Mutex";
/// The permits of an `RwLock`, unless it was made with a limit on readers.
pub const MAX_READS: u64 = (u32::MAX >> 3) as u64;

/// What a guard holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    Mutex,
    Read,
    Write,
    Permit,
}

impl Guard {
    pub fn kind(self) -> AwaitKind {
        if self == Guard::Permit { AwaitKind::Permit } else { AwaitKind::Lock }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `permits`
    Semaphore,
    /// `semaphore`, `queued`, `num_permits` and `node.state`
    Acquire,
    /// `s`, `lock` or `sem`, which leads to a semaphore
    Guard(Guard),
    /// `inner`, which leads to `state`
    OneshotSender,
    OneshotReceiver,
    /// `inner`, which leads to `tx_count`, `rx_waker` and `semaphore`
    ChannelSender,
    ChannelReceiver,
    /// `raw`
    JoinHandle,
    JoinSet,
    /// `deadline`, and a waker
    Sleep,
    /// It holds a waker while it waits.
    Notified,
    /// `io`, and `registration.shared`, which leads to `waiters`
    Socket,
    /// `scheduled_io`, and a waker
    Readiness,
    /// `func`
    BlockingJob,
}

/// The role of the type with this path.
pub fn role(path: &str) -> Option<Role> {
    let (module, name) = path.strip_prefix("tokio::")?.rsplit_once("::")?;
    Some(match (module, name) {
        ("sync::batch_semaphore", "Semaphore") => Role::Semaphore,
        ("sync::batch_semaphore", "Acquire") => Role::Acquire,
        ("sync::mutex", _) if name.ends_with("Guard") => Role::Guard(Guard::Mutex),
        _ if module.starts_with("sync::rwlock::") && name.ends_with("ReadGuard") => Role::Guard(Guard::Read),
        _ if module.starts_with("sync::rwlock::") && name.ends_with("WriteGuard") => Role::Guard(Guard::Write),
        ("sync::semaphore", _) if name.ends_with("Permit") => Role::Guard(Guard::Permit),
        ("sync::oneshot", "Sender") => Role::OneshotSender,
        ("sync::oneshot", "Receiver") => Role::OneshotReceiver,
        ("sync::mpsc::chan", "Tx") => Role::ChannelSender,
        ("sync::mpsc::chan", "Rx") => Role::ChannelReceiver,
        ("runtime::task::join", "JoinHandle") => Role::JoinHandle,
        ("task::join_set", "JoinSet") => Role::JoinSet,
        ("time::sleep", "Sleep") => Role::Sleep,
        ("sync::notify", "Notified" | "OwnedNotified") | ("sync::broadcast", "Recv") => Role::Notified,
        ("io::poll_evented", "PollEvented") => Role::Socket,
        ("runtime::io::scheduled_io", "Readiness") => Role::Readiness,
        ("runtime::blocking::task", "BlockingTask") => Role::BlockingJob,
        _ => return None,
    })
}
