//! What an await waits for, by the names in its stack. Tokio's own futures are listed in `pollcatch-tokio-abi`.

use pollcatch_format::Joins;
use pollcatch_stacks::symbols::{self, Owner};
use pollcatch_stacks::{Frame, Stack};
use pollcatch_tokio_abi::names::{self, AwaitKind, Primitive, primitive};
use std::sync::Arc;

/// Other crates' futures. These are tried before Tokio's, since some are built on Tokio's.
const FOREIGN: [Primitive; 8] = [
    primitive(&["h2::", "poll_capacity"], AwaitKind::Room, "room in an HTTP/2 window"),
    primitive(&["futures_util::lock::mutex"], AwaitKind::Lock, "a futures Mutex"),
    primitive(&["async_lock::semaphore"], AwaitKind::Permit, "a permit"),
    primitive(&["async_lock::barrier"], AwaitKind::Message, "a barrier"),
    primitive(&["async_lock::"], AwaitKind::Lock, "a lock"),
    primitive(&["futures_channel::mpsc::", "Sender"], AwaitKind::Room, "room in a full channel"),
    primitive(&["flume::", "SendFut"], AwaitKind::Room, "room in a full channel"),
    primitive(&["async_channel::Send"], AwaitKind::Room, "room in a full channel"),
];

/// Pools and limits that are built on Tokio's semaphore or its `Notify`. Their own timers and sockets are other waits.
const POOLS: [Primitive; 4] = [
    primitive(&["bb8::"], AwaitKind::Permit, "a connection of a bb8 pool"),
    primitive(&["deadpool::"], AwaitKind::Permit, "an object of a deadpool"),
    primitive(&["sqlx_core::pool::"], AwaitKind::Permit, "a connection of a sqlx pool"),
    primitive(&["tower::limit::"], AwaitKind::Permit, "a permit of a tower limit"),
];

/// These are tried last.
const FOREIGN_CHANNELS: [Primitive; 3] = [
    primitive(&["_channel::"], AwaitKind::Message, "a message"),
    primitive(&["flume::"], AwaitKind::Message, "a message"),
    primitive(&["kanal::", "Receive"], AwaitKind::Message, "a message"),
];

/// Other crates' futures that drop their waker when they are dropped.
const DROP_THEIR_WAKER: [&str; 6] =
    ["event_listener::", "async_lock::", "async_channel::", "futures_util::lock::mutex", "flume::", "kanal::"];

/// The crates whose frames can lie between the program's own code and a channel that it reads itself.
const CHANNEL_CRATES: [&str; 9] = [
    "tokio::",
    "tokio_util::",
    "tokio_stream::",
    "futures",
    "flume::",
    "kanal::",
    "async_channel::",
    "event_listener",
    "pollcatch::",
];
/// A message that is the answer to something.
const REPLIES: [&str; 2] = ["oneshot::", "barrier::"];

/// A future that polls other futures with wakers of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parent {
    /// Its children are watched, if the program has symbols.
    Watchable,
    /// It is `measure` or `profile`. The future inside is always watched, and stands for the task.
    Ours,
    Opaque,
}

const PARENTS: [(&str, Parent, &str); 6] = [
    ("futures_unordered::FuturesUnordered", Parent::Watchable, "the futures of a FuturesUnordered"),
    ("future::shared::", Parent::Watchable, "a Shared future"),
    ("pollcatch::measure::", Parent::Ours, "a measured future"),
    ("futures_buffered::", Parent::Opaque, "the futures of futures-buffered"),
    ("futures_concurrency::", Parent::Opaque, "the futures of futures-concurrency"),
    ("async_executor::", Parent::Opaque, "the tasks of async-executor"),
];

/// What the innermost future of an await is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Awaited {
    pub kind: AwaitKind,
    /// The words after "waiting for".
    pub words: &'static str,
    /// Whether it is known to drop its waker when it is dropped.
    pub drops_its_waker: bool,
    pub parent: Option<Parent>,
    /// Whether it is the timer of a `timeout`.
    pub is_deadline: bool,
    /// Whether it is one of Tokio's locks, permits or channels, and the names do not say which.
    pub is_untold: bool,
    /// Whether a task waits there for its next piece of work, as at an `accept` or an interval's `tick`.
    pub is_for_work: bool,
    /// Whether it waits for a connection that it has opened.
    pub is_connect: bool,
}

impl Default for Awaited {
    fn default() -> Awaited {
        Awaited {
            kind: AwaitKind::Other,
            words: "a wake",
            drops_its_waker: false,
            parent: None,
            is_deadline: false,
            is_untold: false,
            is_for_work: false,
            is_connect: false,
        }
    }
}

/// Whether the function only passes a waker along.
fn is_plumbing(path: &str) -> bool {
    let path = path.trim_start_matches(['<', '&']);
    ["core::", "alloc::", "std::", "pollcatch::patch::", "pollcatch::tasks::"]
        .iter()
        .any(|start| path.starts_with(start))
        || path.contains("atomic_waker")
        || path.contains("diatomic_waker")
}

fn is_channel_crate(path: &str) -> bool {
    let path = path.trim_start_matches(['<', '&']);
    !path.contains("::") || CHANNEL_CRATES.iter().any(|start| path.starts_with(start))
}

impl Awaited {
    /// Of the await with this stack.
    pub fn of(stack: &Stack, joins: Joins) -> Awaited {
        let known = |kind: AwaitKind, words: &'static str| Awaited { kind, words, ..Awaited::default() };
        match joins {
            Joins::Task => known(AwaitKind::Task, "another task"),
            Joins::Job => known(AwaitKind::Blocking, "a blocking job"),
            Joins::QueuedJob => known(AwaitKind::Blocking, "a thread of the blocking pool"),
            Joins::Unseen => known(AwaitKind::Other, "nothing that was seen"),
            Joins::Unwakeable => known(AwaitKind::Other, "a wake that cannot come"),
            Joins::Nothing => Awaited::by_names(stack),
        }
    }

    fn by_names(stack: &Stack) -> Awaited {
        // Only the innermost future waits. What lies further out may be a `timeout`, or a closure that holds a lock.
        let inner = stack.iter().take_while(|frame| symbols::owner(frame, &[]) != Owner::Own);
        let paths: Vec<String> = inner.map(|frame| symbols::function(&frame.symbol)).collect();
        let has = |part: &str| paths.iter().any(|path| path.contains(part));

        // A child's stack passes through its parent too, but only a parent's own await begins there.
        let cloner = paths.iter().find(|path| !is_plumbing(path)).map_or("", String::as_str);
        if let Some(&(_, parent, words)) = PARENTS.iter().find(|(part, ..)| cloner.contains(part)) {
            return Awaited { words, parent: Some(parent), ..Awaited::default() };
        }

        let semaphores: &[Primitive] = if has(names::SEMAPHORE) { &names::SEMAPHORE_USERS } else { &[] };
        let pools: &[Primitive] = if has(names::SEMAPHORE) || has(names::NOTIFY) { &POOLS } else { &[] };
        let tables = [&[names::YIELD][..], &FOREIGN, pools, semaphores, &names::OTHER_PRIMITIVES, &FOREIGN_CHANNELS];
        let fits =
            |primitive: &&Primitive| paths.iter().any(|path| primitive.parts.iter().all(|part| path.contains(part)));
        let Some(found) = tables.into_iter().flatten().find(fits) else { return Awaited::default() };
        let drops_its_waker =
            *found == names::YIELD || names::DROP_THEIR_WAKER.into_iter().chain(DROP_THEIR_WAKER).any(has);
        let frames = &stack[..paths.len()];
        // Without lines, an inlined future between the two would not show.
        let is_tail_call =
            |pair: &[Arc<Frame>]| pair[1].file.is_some() && names::jumps_to_deadline(&pair[1].symbol, &pair[0].symbol);
        let is_deadline = found.kind == AwaitKind::Timer
            && (frames.iter().any(|frame| names::polls_deadline(&frame.symbol)) || frames.windows(2).any(is_tail_call));
        // A client library gets its replies through channels too, and those are no wait for work.
        let is_bare = paths.iter().all(|path| is_plumbing(path) || is_channel_crate(path));
        let is_channel = found.kind == AwaitKind::Message && is_bare && !REPLIES.into_iter().any(has);
        let is_for_work = is_channel || names::WAITS_FOR_WORK.into_iter().any(has);
        let is_untold = *found == names::UNTOLD;
        Awaited {
            kind: found.kind,
            words: found.words,
            drops_its_waker,
            parent: None,
            is_deadline,
            is_untold,
            is_for_work,
            is_connect: names::CONNECTS.into_iter().any(has),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::Frame;

    fn awaited(symbols: &[&str]) -> Awaited {
        Awaited::of(&symbols.iter().map(|symbol| Frame::new("app", symbol).into()).collect(), Joins::Nothing)
    }

    const ACQUIRE: &str = "<tokio::sync::batch_semaphore::Acquire as core::future::Future>::poll";
    const UNORDERED: &str = "<futures_util::stream::futures_unordered::FuturesUnordered<F> as Stream>::poll_next";

    #[test]
    fn the_innermost_future_gives_the_kind() {
        assert_eq!(awaited(&[ACQUIRE, "tokio::sync::mutex::Mutex<T>::lock", "app::f"]).kind, AwaitKind::Lock);
        assert_eq!(awaited(&[ACQUIRE, "app::f", "tokio::sync::mutex::Mutex<T>::lock"]).words, names::UNTOLD.words);
        assert_eq!(awaited(&["flume::async::RecvFut<T>::poll_inner", "app::f"]).kind, AwaitKind::Message);
        assert_eq!(awaited(&["async_lock::barrier::BarrierWaitInner::poll", "app::f"]).kind, AwaitKind::Message);
    }

    #[test]
    fn a_child_is_not_taken_for_its_parent() {
        let register = "futures_core::task::__internal::atomic_waker::AtomicWaker::register";
        assert_eq!(awaited(&[register, UNORDERED, "app::f"]).parent, Some(Parent::Watchable));
        assert_eq!(awaited(&[ACQUIRE, UNORDERED, "app::f"]).parent, None);
    }
}
