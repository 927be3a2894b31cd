//! What the names in an await's stack say: the line to show, and the kind of thing that it waits for.

use super::snapshot::{Await, Joins, Parked};
use crate::stack::{Frame, Stack};
use crate::symbols::{self, Owner};
use crate::text::short_path;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum AwaitKind {
    Lock,
    Permit,
    /// In a full channel.
    Room,
    Message,
    Task,
    Blocking,
    Timer,
    Io,
    #[default]
    Other,
}

impl AwaitKind {
    /// The words for a wait that may be any of the three kinds that are contended.
    pub const UNTOLD: &str = "a tokio lock, a permit or room in a channel";

    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["lock", "permit", "room", "message", "task", "blocking", "timer", "io", "other"][self as usize]
    }

    /// Whether tasks take turns for it. Any other wait is idle, however long.
    pub fn is_contended(self) -> bool {
        matches!(self, AwaitKind::Lock | AwaitKind::Permit | AwaitKind::Room)
    }
}

/// The first row of which some frame has every part gives the kind, and the words after "for".
const KINDS: [(&[&str], AwaitKind, &str); 27] = [
    // A task that yields, or has used up its budget, leaves its waker with the scheduler.
    (&["tokio::runtime::", "::defer"], AwaitKind::Other, "its next turn"),
    (&["tokio::sync::mutex::"], AwaitKind::Lock, "a tokio Mutex"),
    (&["tokio::sync::rwlock::", "::write"], AwaitKind::Lock, "a tokio RwLock, to write"),
    (&["tokio::sync::rwlock::", "::read"], AwaitKind::Lock, "a tokio RwLock, to read"),
    (&["tokio::sync::rwlock::"], AwaitKind::Lock, "a tokio RwLock"),
    (&["tokio::sync::once_cell::", "init"], AwaitKind::Lock, "a tokio OnceCell that another task is filling"),
    (&["futures_util::lock::mutex"], AwaitKind::Lock, "a futures Mutex"),
    (&["async_lock::semaphore"], AwaitKind::Permit, "a permit"),
    (&["async_lock::"], AwaitKind::Lock, "a lock"),
    (&["tokio::sync::mpsc::chan::Rx"], AwaitKind::Message, "a message"),
    (&["tokio::sync::mpsc::", "::recv"], AwaitKind::Message, "a message"),
    (&["tokio::sync::notify::"], AwaitKind::Message, "a notification"),
    (&["tokio::sync::mpsc::bounded::"], AwaitKind::Room, "room in a full channel"),
    (&["futures_channel::mpsc::", "Sender"], AwaitKind::Room, "room in a full channel"),
    (&["flume::", "Send"], AwaitKind::Room, "room in a full channel"),
    (&["async_channel::Send"], AwaitKind::Room, "room in a full channel"),
    (&["tokio::sync::semaphore::"], AwaitKind::Permit, "a permit of a tokio Semaphore"),
    // Without lines, the functions that tell these apart are inlined.
    (&["tokio::sync::batch_semaphore::"], AwaitKind::Permit, AwaitKind::UNTOLD),
    (&["tokio::runtime::io::"], AwaitKind::Io, "I/O"),
    (&["tokio::io::util::mem::"], AwaitKind::Io, "I/O"),
    (&["tokio::time::sleep::"], AwaitKind::Timer, "a timer"),
    (&["tokio::runtime::time"], AwaitKind::Timer, "a timer"),
    (&["tokio::task::local::"], AwaitKind::Task, "the tasks of a LocalSet"),
    (&["tokio::util::idle_notified_set::"], AwaitKind::Task, "a task of a JoinSet"),
    (&["futures_unordered::"], AwaitKind::Other, "the futures of a FuturesUnordered, whose own awaits are not seen"),
    (&["tokio::sync::", "::poll"], AwaitKind::Message, "a message"),
    (&["_channel::"], AwaitKind::Message, "a message"),
];

/// A function and its line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub function: String,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub is_own: bool,
}

impl Place {
    /// The innermost frame of the program's own or, without one, of the library that waits. Then its index.
    pub fn of(stack: &Stack, own: &[String]) -> (Place, Option<usize>) {
        let culprit = symbols::culprit(stack, own).filter(|(_, culprit)| culprit.is_own).map(|(index, _)| index);
        let outside = |crates: &[&str]| {
            let is_outside = |name: &str| !crates.iter().any(|family| name.starts_with(family));
            let path = |frame: &Frame| symbols::function(&frame.symbol).trim_start_matches(['<', '&']).to_string();
            stack.iter().position(|frame| frame.symbol.contains("::") && is_outside(&path(frame)))
        };
        let plumbing = ["pollcatch", "core::", "std::", "alloc::", "tokio::", "futures"];
        // A task can be one of Tokio's own futures, such as a `Sleep`.
        let spawned = || symbols::inside_poll(stack).iter().rposition(|frame| frame.symbol.ends_with("Future>::poll"));
        let index = culprit.or_else(|| outside(&plumbing)).or_else(spawned).or_else(|| outside(&plumbing[..4]));
        let Some(frame) = index.map(|index| &stack[index]) else {
            let function = if stack.is_empty() { "(no stack)" } else { "(no function names)" };
            return (Place { function: function.into(), ..Place::default() }, None);
        };
        let (file, line) = frame.file.clone().filter(|_| frame.line > 0).map(|file| (file, frame.line)).unzip();
        (Place { function: symbols::name(frame), file, line, is_own: culprit.is_some() }, index)
    }

    /// `file:line`, as an editor opens it.
    pub fn location(&self) -> Option<String> {
        self.file.as_ref().zip(self.line).map(|(file, line)| format!("{}:{line}", short_path(file)))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        self.location().map_or(Ok(()), |location| write!(f, "  {location}"))
    }
}

impl AwaitKind {
    /// What an await waits for, and the same in words.
    pub fn of(stack: &Stack, joins: Joins) -> (AwaitKind, &'static str) {
        // Only the innermost future waits. What lies further out may be a `timeout`, or a closure that holds a lock.
        let is_own = |frame: &&Arc<Frame>| symbols::owner(frame, &[]) == Owner::Own;
        let inner = stack.iter().take_while(|frame| !is_own(frame)).map(|frame| symbols::function(&frame.symbol));
        let paths: Vec<String> = inner.collect();
        let first_with = |parts: &[&str]| paths.iter().position(|path| parts.iter().all(|part| path.contains(part)));
        // A semaphore is part of many things, which the frames just outside it tell apart. Nothing else is.
        let has_semaphore = first_with(&["tokio::sync::batch_semaphore::"]).is_some();
        let fits = |&&(parts, kind, _): &&(&[&str], AwaitKind, &str)| {
            let needs_semaphore = kind.is_contended() && parts[0].starts_with("tokio::");
            first_with(parts).is_some() && (has_semaphore || !needs_semaphore)
        };
        match joins {
            Joins::Task => (AwaitKind::Task, "another task"),
            Joins::Job => (AwaitKind::Blocking, "a blocking job"),
            Joins::QueuedJob => (AwaitKind::Blocking, "a thread of the blocking pool"),
            Joins::Unseen => (AwaitKind::Other, "nothing that was seen"),
            Joins::Nothing => {
                KINDS.iter().find(fits).map_or((AwaitKind::Other, "a wake"), |&(_, kind, words)| (kind, words))
            }
        }
    }
}

/// Whether the task went on from the first await to the second, as opposed to waiting at both.
///
/// A channel can keep the waker of a `select!` branch that has lost. An `async` body is suspended at one line only, so if
/// two stacks part at different lines of one, the earlier is over. `select!` and `join!` part inside a `poll_fn`.
fn is_left_for(earlier: &Stack, later: &Stack) -> bool {
    let same = |(a, b): &(&Arc<Frame>, &Arc<Frame>)| (&a.symbol, a.line) == (&b.symbol, b.line);
    let shared = earlier.iter().rev().zip(later.iter().rev()).take_while(same).count();
    let Some((a, b)) = earlier.iter().rev().zip(later.iter().rev()).nth(shared) else { return false };
    let in_poll_fn =
        earlier.iter().rev().take(shared).next_back().is_some_and(|caller| caller.symbol.contains("poll_fn"));
    let is_body = symbols::closure_depth(&a.symbol) > 0 || a.symbol.starts_with("{async");
    a.symbol == b.symbol && a.line != 0 && b.line != 0 && is_body && !in_poll_fn
}

impl Parked {
    /// The awaits that the tasks are really at.
    pub fn live_awaits(&self) -> impl Iterator<Item = &Await> {
        let is_live = |&(index, at): &(usize, &Await)| {
            !self.awaits[index + 1..].iter().any(|later| is_left_for(&at.stack, &later.stack))
        };
        self.awaits.iter().enumerate().filter(is_live).map(|(_, at)| at)
    }
}
