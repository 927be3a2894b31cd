//! Reads the futures and the guards that we know. Each function gives `None` if a field is missing or cannot be read.

use super::sites::Wanted;
use crate::model::Detail;
use crate::value::Value;
use pollcatch_analysis::waits::AwaitKind;
use pollcatch_tokio_abi::layout::{COMPLETE, JOIN_WAKER};
use pollcatch_tokio_abi::types::{self as tokio, Guard, Role};

/// As in `&Arc<Mutex<T>>`.
const MAX_POINTERS_TO_LOCK: usize = 2;

/// What one value waits for, if it is polled.
pub(super) struct Waiting {
    pub(super) wanted: Wanted,
    pub(super) resource: u64,
    pub(super) detail: Detail,
}

/// What one value holds. The fields are as in a `Hold`.
pub(super) struct Holding {
    pub(super) kind: AwaitKind,
    pub(super) what: &'static str,
    pub(super) guard: Option<Guard>,
    pub(super) resource: u64,
    pub(super) amount: u64,
    pub(super) out: Option<u64>,
}

#[derive(Default)]
pub(super) struct AwaitedPrimitive {
    pub(super) waits: Option<Waiting>,
    pub(super) holds: Option<Holding>,
    /// A socket's resource, and its descriptor.
    pub(super) descriptor: Option<(u64, i32)>,
}

fn waits_if(is_waiting: bool, wanted: (AwaitKind, &'static str), resource: u64, detail: Detail) -> AwaitedPrimitive {
    AwaitedPrimitive {
        waits: is_waiting.then_some(Waiting { wanted: Some(wanted), resource, detail }),
        ..AwaitedPrimitive::default()
    }
}

fn holds(kind: AwaitKind, what: &'static str, resource: u64, out: Option<u64>) -> AwaitedPrimitive {
    AwaitedPrimitive {
        holds: Some(Holding { kind, what, guard: None, resource, amount: 1, out }),
        ..AwaitedPrimitive::default()
    }
}

fn semaphore_in<'a>(value: &Value<'a>) -> Option<Value<'a>> {
    let lock = ["s", "ll_sem", "semaphore"].iter().find_map(|name| value.field(name)).unwrap_or(value.clone());
    lock.find(|inner| inner.of.role == Some(Role::Semaphore))
}

fn acquire(value: &Value<'_>) -> Option<AwaitedPrimitive> {
    let is_real =
        value.field("semaphore")?.pointee().is_some_and(|semaphore| value.memory.word(semaphore.address).is_some());
    if value.field("queued")?.number()? != 1 || !is_real {
        return Some(AwaitedPrimitive::default());
    }
    let (wanted, lacking) = (value.field("num_permits")?.number()?, value.field("node")?.field("state")?.number()?);
    let detail = Detail::Permits { wanted: wanted as u32, given: wanted.saturating_sub(lacking) as u32 };
    let resource = value.field("semaphore")?.number()?;
    Some(AwaitedPrimitive { waits: Some(Waiting { wanted: None, resource, detail }), ..AwaitedPrimitive::default() })
}

fn guard(value: &Value<'_>, guard: Guard) -> Option<AwaitedPrimitive> {
    let pointer = ["s", "lock", "sem"].iter().find_map(|name| value.field(name))?;
    // The lock of a guard that has been dropped may have been freed.
    let Some(semaphore) = pointer.pointee().and_then(|lock| semaphore_in(&lock)) else {
        return Some(AwaitedPrimitive::default());
    };
    let Some(free) = semaphore.field("permits")?.number().map(|bits| bits >> tokio::PERMIT_SHIFT) else {
        return Some(AwaitedPrimitive::default());
    };
    let (what, amount, total) = match guard {
        Guard::Mutex => ("a tokio Mutex", 1, Some(1)),
        Guard::Read => ("a tokio RwLock, to read", 1, Some(tokio::MAX_READS)),
        Guard::Write => {
            let all = value.field("permits_acquired")?.number()?;
            ("a tokio RwLock, to write", all, Some(all))
        }
        Guard::Permit => ("a permit of a tokio Semaphore", value.field("permits")?.number()?, None),
    };
    let out = total.map(|total: u64| total.saturating_sub(free));
    let holding = Holding { kind: guard.kind(), what, guard: Some(guard), resource: semaphore.address, amount, out };
    Some(AwaitedPrimitive { holds: (amount > 0).then_some(holding), ..AwaitedPrimitive::default() })
}

/// The guard of the `Mutex` that a variable leads to, if the word at `address` points to that lock.
pub(super) fn guard_of(variable: &Value<'_>, address: u64) -> Option<AwaitedPrimitive> {
    let mut reached = std::iter::successors(variable.pointee(), Value::pointee).take(MAX_POINTERS_TO_LOCK);
    let lock = reached.find(|value| value.of.path == tokio::MUTEX)?;
    if variable.memory.word(address)? != lock.address {
        return None;
    }
    let semaphore = semaphore_in(&lock)?;
    let is_free = semaphore.field("permits")?.number()? >> tokio::PERMIT_SHIFT > 0;
    let mut primitive = holds(AwaitKind::Lock, "a tokio Mutex", semaphore.address, Some(u64::from(!is_free)));
    primitive.holds.as_mut()?.guard = Some(Guard::Mutex);
    Some(primitive)
}

fn oneshot(value: &Value<'_>, role: Role) -> Option<AwaitedPrimitive> {
    let Some(inner) = value.field("inner")?.pointee() else { return Some(AwaitedPrimitive::default()) };
    let state = inner.field("state")?.number().unwrap_or(tokio::ONESHOT_IS_OVER);
    let is_open = state & tokio::ONESHOT_IS_OVER == 0;
    Some(if role == Role::OneshotSender {
        holds(AwaitKind::Message, "the sender of a oneshot", inner.address, Some(is_open.into()))
    } else {
        let is_waiting = is_open && state & tokio::ONESHOT_HAS_WAKER != 0;
        waits_if(
            is_waiting,
            (AwaitKind::Message, "the answer on a oneshot"),
            inner.address,
            Detail::Senders { count: 1 },
        )
    })
}

fn channel(value: &Value<'_>, role: Role) -> Option<AwaitedPrimitive> {
    let Some(channel) = value.field("inner")?.pointee() else { return Some(AwaitedPrimitive::default()) };
    let senders = channel.field("tx_count")?.number().unwrap_or(0);
    if role == Role::ChannelSender {
        return Some(holds(AwaitKind::Message, "a sender of a channel", channel.address, Some(senders)));
    }
    let detail = Detail::Senders { count: senders as u32 };
    let waits =
        waits_if(channel.field("rx_waker")?.has_waker(), (AwaitKind::Message, "a message"), channel.address, detail)
            .waits;
    // An unbounded channel has no semaphore.
    let room = semaphore_in(&channel)
        .map(|semaphore| holds(AwaitKind::Room, "the receiver of a channel", semaphore.address, Some(1)));
    Some(AwaitedPrimitive { waits, ..room.unwrap_or_default() })
}

fn sleep(value: &Value<'_>) -> Option<AwaitedPrimitive> {
    let deadline = value.find_field("deadline")?;
    let (seconds, nanos) = (deadline.find_field("tv_sec")?.number()?, deadline.find_field("tv_nsec")?.number()?);
    let detail = Detail::Deadline { nanos: seconds.saturating_mul(1_000_000_000).saturating_add(nanos) };
    Some(waits_if(value.has_waker(), (AwaitKind::Timer, "a timer"), 0, detail))
}

fn socket(value: &Value<'_>) -> Option<AwaitedPrimitive> {
    let Some(shared) = value.field("registration")?.field("shared")?.pointee() else {
        return Some(AwaitedPrimitive::default());
    };
    let descriptor = value.field("io")?.find_field("fd").and_then(|fd| fd.number());
    let waits = waits_if(shared.field("waiters")?.has_waker(), (AwaitKind::Io, "I/O"), shared.address, Detail::None);
    Some(AwaitedPrimitive { descriptor: descriptor.map(|fd| (shared.address, fd as i32)), ..waits })
}

pub(super) fn read(value: &Value<'_>, role: Role) -> Option<AwaitedPrimitive> {
    match role {
        Role::Acquire => acquire(value),
        Role::Guard(kind) => guard(value, kind),
        Role::OneshotSender | Role::OneshotReceiver => oneshot(value, role),
        Role::ChannelSender | Role::ChannelReceiver => channel(value, role),
        Role::JoinHandle => {
            let task = value.field("raw")?.number()?;
            let is_waiting = value.memory.word(task).is_some_and(|state| state & (JOIN_WAKER | COMPLETE) == JOIN_WAKER);
            Some(waits_if(is_waiting, (AwaitKind::Task, "another task"), task, Detail::None))
        }
        Role::JoinSet => Some(waits_if(
            value.find_field("length")?.number()? > 0,
            (AwaitKind::Task, "a task of a JoinSet"),
            0,
            Detail::None,
        )),
        Role::Sleep => sleep(value),
        Role::Notified => Some(waits_if(value.has_waker(), (AwaitKind::Message, "a notification"), 0, Detail::None)),
        Role::Socket => socket(value),
        Role::Readiness => Some(waits_if(
            value.has_waker(),
            (AwaitKind::Io, "I/O"),
            value.field("scheduled_io")?.number()?,
            Detail::None,
        )),
        Role::Semaphore | Role::BlockingJob => Some(AwaitedPrimitive::default()),
    }
}

/// What to call the lock, if the type with this path is the guard of one that blocks a thread.
pub(super) fn blocking_lock(path: &str) -> Option<&'static str> {
    let family = path.split("::").next().filter(|_| path.ends_with("Guard") || path.ends_with("GuardDetached"))?;
    match family {
        "std" if path.contains("::mutex::") => Some("a std Mutex"),
        "std" if path.contains("::rwlock::") => Some("a std RwLock"),
        "lock_api" => Some("a lock of parking_lot or DashMap"),
        "dashmap" => Some("a shard of a DashMap"),
        _ => None,
    }
}

/// Each of those locks has a word that is zero while it is free.
pub(super) fn blocking_guard(value: &Value<'_>, what: &'static str) -> Option<AwaitedPrimitive> {
    let pointer = ["lock", "inner_lock", "mutex", "rwlock", "raw"].iter().find_map(|name| value.field(name))?;
    let Some(lock) = pointer.pointee() else { return Some(AwaitedPrimitive::default()) };
    let word = ["futex", "state"]
        .iter()
        .find_map(|name| lock.field("inner").or(lock.field("raw")).unwrap_or(lock.clone()).find_field(name))?;
    let out = if word.number().unwrap_or(0) == 0 {
        Some(0)
    } else if value.of.path.contains("Read") {
        None
    } else {
        Some(1)
    };
    Some(holds(AwaitKind::Lock, what, word.address, out))
}
