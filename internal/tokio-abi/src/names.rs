//! The names of Tokio's private functions, and what each says of a stack that has it.

/// What an await waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum AwaitKind {
    Lock,
    Permit,
    /// Room in a full channel.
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
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["lock", "permit", "room", "message", "task", "blocking", "timer", "io", "other"][self as usize]
    }

    /// Whether tasks queue for it. Any other wait is idle, however long.
    pub fn is_contended(self) -> bool {
        matches!(self, AwaitKind::Lock | AwaitKind::Permit | AwaitKind::Room)
    }
}

/// A future that can be known by the names in an await's stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Primitive {
    /// One frame's path has all of these.
    pub parts: &'static [&'static str],
    pub kind: AwaitKind,
    /// The words after "waiting for".
    pub words: &'static str,
}

/// A row of a table of primitives.
pub const fn primitive(parts: &'static [&'static str], kind: AwaitKind, words: &'static str) -> Primitive {
    Primitive { parts, kind, words }
}

/// Tokio's locks, permits and bounded channels are all built on this module.
pub const SEMAPHORE: &str = "tokio::sync::batch_semaphore::";

pub const NOTIFY: &str = "tokio::sync::notify::";

/// What the semaphore is a part of. These count only in a stack that has [`SEMAPHORE`]. The first that fits is right.
pub const SEMAPHORE_USERS: [Primitive; 8] = [
    primitive(&["tokio::sync::mutex::"], AwaitKind::Lock, "a tokio Mutex"),
    primitive(&["tokio::sync::rwlock::", "::write"], AwaitKind::Lock, "a tokio RwLock, to write"),
    primitive(&["tokio::sync::rwlock::", "::read"], AwaitKind::Lock, "a tokio RwLock, to read"),
    primitive(&["tokio::sync::rwlock::"], AwaitKind::Lock, "a tokio RwLock"),
    primitive(&["tokio::sync::once_cell::", "init"], AwaitKind::Lock, "a tokio OnceCell that another task is filling"),
    primitive(&["tokio::sync::mpsc::bounded::"], AwaitKind::Room, "room in a full channel"),
    primitive(&["tokio::sync::semaphore::"], AwaitKind::Permit, "a permit of a tokio Semaphore"),
    UNTOLD,
];

/// Without lines, the functions that tell the semaphore's users apart are inlined.
pub const UNTOLD: Primitive = primitive(&[SEMAPHORE], AwaitKind::Permit, "a tokio lock, a permit or room in a channel");

/// The functions in which a task waits for its next piece of work.
pub const WAITS_FOR_WORK: [&str; 5] =
    ["Listener::accept", "Listener::poll_accept", "tokio::time::interval::", "tokio::signal::", "tokio::task::local::"];

/// The functions in which a task waits for a connection that it has opened.
pub const CONNECTS: [&str; 2] =
    ["tokio::net::tcp::stream::TcpStream::connect", "tokio::net::unix::stream::UnixStream::connect"];

/// A task that yields, or has used up its budget, leaves its waker with the scheduler.
pub const YIELD: Primitive = primitive(&["tokio::runtime::", "::defer"], AwaitKind::Other, "its next turn");

/// Tokio's other futures. The first that fits is right.
pub const OTHER_PRIMITIVES: [Primitive; 13] = [
    primitive(&["tokio::sync::mutex::", "::blocking_lock"], AwaitKind::Lock, "a tokio Mutex, in `blocking_lock`"),
    primitive(&["tokio::sync::rwlock::", "::blocking_read"], AwaitKind::Lock, "a tokio RwLock, in `blocking_read`"),
    primitive(&["tokio::sync::rwlock::", "::blocking_write"], AwaitKind::Lock, "a tokio RwLock, in `blocking_write`"),
    primitive(&["tokio::sync::mpsc::chan::Rx"], AwaitKind::Message, "a message"),
    primitive(&["tokio::sync::mpsc::", "::recv"], AwaitKind::Message, "a message"),
    primitive(&["tokio::sync::notify::"], AwaitKind::Message, "a notification"),
    primitive(&["tokio::runtime::io::"], AwaitKind::Io, "I/O"),
    primitive(&["tokio::io::util::mem::"], AwaitKind::Io, "I/O"),
    primitive(&["tokio::time::sleep::"], AwaitKind::Timer, "a timer"),
    primitive(&["tokio::runtime::time"], AwaitKind::Timer, "a timer"),
    primitive(&["tokio::task::local::"], AwaitKind::Task, "the tasks of a LocalSet"),
    primitive(&["tokio::util::idle_notified_set::"], AwaitKind::Task, "a task of a JoinSet"),
    primitive(&["tokio::sync::", "::poll"], AwaitKind::Message, "a message"),
];

/// The futures that drop their waker when they are dropped. Any other can leave its waker behind, as a channel's
/// `recv` does when it loses a `select!`.
pub const DROP_THEIR_WAKER: [&str; 5] = [
    SEMAPHORE,
    "tokio::sync::notify::",
    "tokio::sync::broadcast::",
    "tokio::time::sleep::",
    "tokio::runtime::io::scheduled_io::Readiness",
];

/// Whether the function with this symbol is one in which `block_on` sleeps. A method's v0 symbol starts with a bracket.
pub fn parks_block_on(symbol: &str) -> bool {
    symbol.trim_start_matches('<').starts_with("tokio::runtime::park::")
}

/// The threads of the blocking pool run in this module.
pub const POOL: &str = "tokio::runtime::blocking::pool::";

/// The future of `timeout`, which can drop the future inside it.
pub const TIMEOUT: &str = "tokio::time::timeout::Timeout";

/// Whether the function with this symbol is where `timeout` polls its own timer.
pub fn polls_deadline(symbol: &str) -> bool {
    let path = symbol.trim_start_matches('<');
    path.starts_with("tokio::time::timeout::") && (path.contains("poll_delay") || path.ends_with('}'))
}

/// Whether these two frames show the same, in a build where a tail call has removed that function's frame.
pub fn jumps_to_deadline(caller: &str, callee: &str) -> bool {
    caller.trim_start_matches('<').starts_with(TIMEOUT) && callee.starts_with("<tokio::time::sleep::Sleep as")
}

/// What a function does with a waker that it clones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloner {
    /// It is `Waker::clone` itself, so its caller decides.
    Forwarder,
    /// It keeps the clone where only Tokio can reach it. If `will_wake` is false, it only replaces the clone.
    Keeper,
    /// The same, for a future that stays in one queue wherever it is polled from.
    Semaphore,
    /// It hands the clone to the scheduler, which soon wakes it once.
    Yield,
}

/// The mangled symbol of each cloner has one of these words.
pub const CLONER_WORDS: [&str; 12] = [
    "batch_semaphore",
    "atomic_waker",
    "notify",
    "scheduled_io",
    "poll_ready",
    "Sleep",
    "poll_elapsed",
    "recv_ref",
    "pop_notified",
    "SimplexStream",
    "defer",
    "Waker",
];

/// What the function with this path is, if it is known to clone wakers. The path has no generic arguments.
///
/// None of these calls a future of the program's, so no other code can be inlined into it. That is why the list does not
/// say `tokio::`: anyone's future can be inlined into `Timeout::poll`. `oneshot` is left out, because its cloner is so
/// small that the compiler can merge it with a function of another crate's.
pub fn cloner(path: &str) -> Option<Cloner> {
    const KEEPERS: [&str; 11] = [
        "tokio::sync::task::atomic_waker::",
        "&core::task::wake::Waker as tokio::sync::task::atomic_waker::",
        "tokio::sync::notify::",
        "tokio::sync::broadcast::Receiver::recv_ref",
        "tokio::runtime::io::scheduled_io::",
        "tokio::runtime::io::registration::Registration::poll_ready",
        "tokio::time::sleep::Sleep",
        "tokio::runtime::time::entry::",
        "tokio::runtime::time_alt::entry::",
        "tokio::util::idle_notified_set::IdleNotifiedSet::pop_notified",
        "tokio::io::util::mem::SimplexStream",
    ];
    const YIELDS: [&str; 2] = ["tokio::runtime::scheduler::defer::Defer::defer", "tokio::runtime::context::defer"];
    let path = path.trim_start_matches('<');
    // The program can give a type of Tokio's a trait of its own, and such a function is named after the type.
    let of_trait = path.split_once(" as ").map(|(_, name)| name);
    if of_trait.is_some_and(|name| !["core::", "tokio::"].iter().any(|start| name.starts_with(start))) {
        None
    } else if path.starts_with("core::task::wake::Waker as core::clone::Clone>") {
        Some(Cloner::Forwarder)
    } else if path.starts_with(SEMAPHORE) {
        Some(Cloner::Semaphore)
    } else if KEEPERS.iter().any(|start| path.starts_with(start)) {
        Some(Cloner::Keeper)
    } else if YIELDS.contains(&path) {
        Some(Cloner::Yield)
    } else {
        None
    }
}

/// The function that a task vtable's `poll` points to. Its first generic argument is the task's future.
pub const RAW_POLL: &str = "tokio::runtime::task::raw::poll";

fn in_runtime<'a>(symbol: &'a str, module: &str) -> Option<&'a str> {
    symbol.trim_start_matches('<').strip_prefix("tokio::runtime::")?.strip_prefix(module)
}

/// Whether a frame with this symbol is the scheduler's, just outside a task's poll.
pub fn starts_poll(symbol: &str) -> bool {
    let Some(rest) = in_runtime(symbol, "task::") else { return false };
    // A `JoinHandle` calls into the harness too, of the task that it awaits.
    rest.starts_with("raw::poll") || (rest.starts_with("harness::") && !rest.contains("_read_output"))
}

/// Whether a frame with this symbol is that of a worker which has nothing to do.
pub fn is_parking(symbol: &str) -> bool {
    // Generic arguments may name any function.
    let scheduler = in_runtime(symbol, "scheduler::").and_then(|rest| rest.split('<').next());
    scheduler.is_some_and(|path| path.contains("::park"))
        || in_runtime(symbol, "io::driver::").is_some_and(|rest| rest.contains("::turn"))
}

/// The last names of the functions that are on the stack during `block_in_place`.
pub const BLOCK_IN_PLACE: [&str; 2] = ["block_in_place", "exit_runtime"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_functions_that_run_no_code_of_the_programs_are_cloners() {
        let acquire = "<tokio::sync::batch_semaphore::Acquire as core::future::future::Future>::poll";
        assert_eq!(cloner(acquire), Some(Cloner::Semaphore));
        assert_eq!(cloner("tokio::sync::task::atomic_waker::AtomicWaker::register_by_ref"), Some(Cloner::Keeper));
        for path in [
            "<tokio::time::timeout::Timeout as core::future::future::Future>::poll",
            "tokio::runtime::io::registration::Registration::poll_io",
            "futures_core::task::__internal::atomic_waker::AtomicWaker::register",
            "<app::Wrapper as tokio::sync::notify::Trait>::poll",
        ] {
            assert_eq!(cloner(path), None, "{path}");
        }
    }
}
