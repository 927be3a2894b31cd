//! What a stack's names say: where the poll begins, whether it is excused, and which function to look at.

use pollcatch_format::WaitKind;
use pollcatch_stacks::symbols::{
    Owner, closure_depth, crate_name, file_crate, function, is_nameless, is_system, name, owner,
};
use pollcatch_stacks::{Frame, Stack};
use pollcatch_tokio_abi::names;
use std::sync::Arc;

/// Whether no Rust function in the stack has a name, as in a stripped binary.
pub fn is_stripped(stack: &[Arc<Frame>]) -> bool {
    stack.iter().any(|frame| owner(frame, &[]) == Owner::Unnamed)
        && !stack.iter().any(|frame| frame.symbol.contains("::") && !is_system(frame))
}

/// The frames inside the innermost task poll. Those outside it are the scheduler's, and whoever started that.
pub fn inside_poll(stack: &Stack) -> &[Arc<Frame>] {
    /// Our hook in a task vtable, by each name that it has in a recording.
    const HOOKS: [&str; 2] = ["pollcatch::patch::system::task_hooks::poll", "pollcatch::tasks::stand_in::poll"];
    let starts_poll = |frame: &Arc<Frame>| {
        names::starts_poll(&frame.symbol) || HOOKS.iter().any(|hook| frame.symbol.starts_with(hook))
    };
    &stack[..*stack.memo().poll_depth.get_or_init(|| stack.iter().position(starts_poll).unwrap_or(stack.len()))]
}

/// Whether the thread is a worker that has nothing to do.
pub fn is_parked(stack: &[Arc<Frame>]) -> bool {
    stack.iter().any(|frame| names::is_parking(&frame.symbol))
}

/// Whether the thread is one of the blocking pool's, and has no job.
pub fn is_idle_in_pool(stack: &Stack) -> bool {
    inside_poll(stack).len() == stack.len() && stack.iter().any(|frame| frame.symbol.contains(names::POOL))
}

/// Whether the stack is inside `allow_blocking`, and whether inside `block_in_place`.
///
/// Only frames inside the poll count: a worker started by `block_in_place` has that name at the base of every stack.
pub fn excuses(stack: &Stack) -> [bool; 2] {
    let has = |family: &str, names: &[&str]| {
        inside_poll(stack).iter().any(|frame| {
            // Generic arguments may name any function.
            let path = frame.symbol.split('<').next().unwrap_or_default().trim_end_matches(':');
            path.starts_with(family) && path.rsplit("::").next().is_some_and(|last| names.contains(&last))
        })
    };
    let find = || [has("pollcatch::", &["allow_blocking"]), has("tokio::", &names::BLOCK_IN_PLACE)];
    *stack.memo().excuses.get_or_init(find)
}

/// What a thread that sleeps on a futex is waiting for. `None` if its frames do not say.
pub fn futex_kind(stack: &Stack) -> Option<WaitKind> {
    const SIGNS: [(WaitKind, &str); 4] = [
        (WaitKind::Thread, "rayon JoinHandle JoinInner Thread::join scoped::scope pthread_join block_on"),
        (WaitKind::Channel, "mpsc:: mpmc:: crossbeam_channel flume:: blocking_recv"),
        (WaitKind::Condvar, "Condvar condvar Barrier pthread_cond"),
        (WaitKind::Lock, "Mutex RwLock mutex rwlock ::once"),
    ];
    let kind = |frame: &Arc<Frame>| {
        // Generic arguments may name anything.
        let path = function(&frame.symbol);
        SIGNS.iter().position(|(_, signs)| signs.split(' ').any(|sign| path.contains(sign)))
    };
    let is_called = |frame: &&Arc<Frame>| {
        !matches!(owner(frame, &[]), Owner::Own | Owner::Derived)
            && !frame.symbol.trim_start_matches('<').starts_with("pollcatch::")
    };
    // Each is built from those after it, so the outermost says most.
    let outermost = || inside_poll(stack).iter().take_while(is_called).filter_map(kind).last();
    stack.memo().futex_kind.get_or_init(outermost).map(|index| SIGNS[index].0)
}

/// Whether a function that the user named, by its path or the end of it, is inside the poll. A path also covers
/// everything under it, so a module or a crate can be named.
pub fn passes_through(stack: &Stack, name: &str) -> bool {
    let name = function(name.trim().trim_end_matches("()"));
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let matches = |path: &str| {
        path.match_indices(&name)
            .any(|(start, _)| !path[..start].ends_with(in_name) && !path[start + name.len()..].starts_with(in_name))
    };
    !name.is_empty()
        && inside_poll(stack).iter().any(|frame| matches(&function(&frame.symbol)) || frame.to_string() == name)
}

/// The function to look at first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Culprit {
    /// The innermost function of the program's own. Without one, the call into a library or the system.
    pub function: String,
    /// Whether `function` is the program's own.
    pub is_own: bool,
    /// The function of an unfamiliar crate that it called, which may be the program's too.
    pub callee: Option<String>,
    /// What tells apart code that has no name of its own, such as two `async` blocks in one function.
    pub variant: String,
}

/// Finds the function to look at first, and its place in the stack.
pub fn culprit(stack: &Stack, own: &[String]) -> Option<(usize, Culprit)> {
    let frames = inside_poll(stack);
    let owners: Vec<Owner<'_>> = frames.iter().map(|frame| owner(frame, own)).collect();
    // Without lines, the program's crates are those named like it, and the outermost unfamiliar one.
    let outermost = owners.iter().rev().find(|owner| matches!(owner, Owner::Own | Owner::Unfamiliar(_)));
    let is_own = |(frame, owner): (&Arc<Frame>, &Owner<'_>)| match owner {
        Owner::Unfamiliar(name) => Some(owner) == outermost || name.starts_with(&(file_crate(frame) + "_")),
        owner => *owner == Owner::Own,
    };
    let name_at = |index: usize| name(&frames[index]);
    let derived = || owners.iter().rposition(|owner| *owner == Owner::Derived);
    if let Some(index) = frames.iter().zip(&owners).position(is_own).or_else(derived) {
        let frame = &frames[index];
        let callee = owners[..index].iter().rposition(|owner| matches!(owner, Owner::Unfamiliar(_))).map(name_at);
        let variant = match index.checked_sub(1) {
            _ if frame.symbol.starts_with('{') => frame.place().unwrap_or_default(),
            Some(called)
                if closure_depth(&frame.symbol) > 1 && is_system(&frames[0]) && frames[called].file.is_some() =>
            {
                super::explain::calls(&frames[..index]).into_iter().next().unwrap_or_default()
            }
            _ => String::new(),
        };
        return Some((index, Culprit { function: name_at(index), is_own: true, callee, variant }));
    }
    // The program's function was inlined, or has no name.
    let is_call = |frame: &Arc<Frame>| {
        !is_nameless(frame) && (is_system(frame) || frame.symbol.trim_start_matches('<').starts_with("std::"))
    };
    let innermost_calls = || frames.iter().take_while(|frame| is_call(frame) || is_system(frame)).count();
    // A crate that polls is an adapter around the one that does the work.
    let polls =
        |frame: &Arc<Frame>| function(&frame.symbol).rsplit("::").next().is_some_and(|last| last.starts_with("poll"));
    let work = frames.iter().position(polls).unwrap_or(frames.len());
    let is_library = |owner: &Owner<'_>| *owner == Owner::Library;
    let library = owners[..work].iter().rposition(is_library).or_else(|| owners.iter().position(is_library));
    let index = library.or_else(|| frames[..innermost_calls()].iter().rposition(is_call));
    // `Option::filter` says nothing of what ran. Its caller in Tokio or a framework does.
    let is_telling = |frame: &Arc<Frame>| {
        !is_nameless(frame)
            && !["core", "alloc", "std", "pollcatch"].contains(&crate_name(&frame.symbol).unwrap_or("core"))
    };
    let is_helper =
        |&index: &usize| ["std::thread::local", "std::panic"].iter().any(|start| frames[index].symbol.contains(start));
    let index = index.filter(|index| !is_helper(index)).or_else(|| frames.iter().position(is_telling));
    let index = index.or_else(|| frames.first().filter(|frame| !is_nameless(frame)).map(|_| 0))?;
    Some((index, Culprit { function: name_at(index), is_own: false, callee: None, variant: String::new() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(symbols: &[&str]) -> Stack {
        let frame = |symbol: &&str| match symbol.strip_prefix("libc:") {
            Some(symbol) => Frame::new("libc.so.6", symbol),
            None => Frame::new("my-app", symbol),
        };
        symbols.iter().map(|symbol| Arc::new(frame(symbol))).collect()
    }

    fn blame(symbols: &[&str]) -> (String, Option<String>) {
        let (_, culprit) = culprit(&stack(symbols), &[]).unwrap();
        (culprit.function, culprit.callee)
    }

    const POLL: &str = "tokio::runtime::task::raw::poll";

    #[test]
    fn the_programs_innermost_function_leads() {
        let sleep = [
            "libc:clock_nanosleep",
            "std::thread::sleep",
            "my_app::load",
            "my_app::run::{{closure}}",
            POLL,
            "my_app::main",
        ];
        assert_eq!(blame(&sleep), ("my_app::load".into(), None));
        let json = [
            "serde_json::read::next",
            "my_app::_::<impl serde::Deserialize for my_app::X>::deserialize",
            "my_app::import",
            POLL,
        ];
        assert_eq!(blame(&json), ("my_app::import".into(), None));
        let unfamiliar = ["zork::inner", "zork::hash", "handlers::login::{{closure}}", "axum::serve", POLL];
        assert_eq!(blame(&unfamiliar), ("handlers::login".into(), Some("zork::hash".into())));
    }

    #[test]
    fn without_a_function_of_the_programs_the_call_leads() {
        let read = [
            "libc:read",
            "std::io::default_read_to_end",
            "std::fs::read::inner",
            "axum::handler::call",
            POLL,
            "my_app::main",
        ];
        assert_eq!(blame(&read).0, "std::fs::read::inner");
        assert_eq!(
            blame(&["serde_json::read::next", "serde_json::de::from_slice", "axum::Json", POLL]).0,
            "serde_json::de::from_slice"
        );
        assert!(is_stripped(&stack(&["libc:clock_nanosleep", "/srv/my-app", "/srv/my-app"])));
    }

    #[test]
    fn the_library_that_works_leads_and_not_its_adapter() {
        let body = "<http_body_util::UnsyncBoxBody<D,E> as http_body::Body>::poll_frame";
        assert_eq!(
            blame(&["brotli::enc::hq", "brotli::enc::compress", body, "hyper::run", POLL]).0,
            "brotli::enc::compress"
        );
    }

    #[test]
    fn a_futex_is_known_by_the_outermost_call_and_never_by_generic_arguments() {
        let kind = |symbols: &[&str]| futex_kind(&stack(&[symbols, &["my_app::f", "tokio::block_on", POLL]].concat()));
        assert_eq!(
            kind(&["std::thread::park", "<std::sync::mpsc::Receiver<Mutex<u8>>>::recv"]),
            Some(WaitKind::Channel)
        );
        assert_eq!(kind(&["<std::sync::Mutex<(u8, std::sync::Condvar)>>::lock"]), Some(WaitKind::Lock));
        assert_eq!(kind(&["std::sync::Condvar::wait", "rayon_core::latch::wait"]), Some(WaitKind::Thread));
        assert_eq!(kind(&["std::sync::Condvar::wait"]), Some(WaitKind::Condvar));
        assert_eq!(kind(&["std::thread::park"]), None);
    }

    #[test]
    fn only_block_in_place_inside_the_poll_excuses() {
        let inside = "tokio::runtime::scheduler::multi_thread::worker::block_in_place";
        assert_eq!(excuses(&stack(&["my_app::f", inside, POLL])), [false, true]);
        assert_eq!(excuses(&stack(&["my_app::f", &format!("{inside}::<my_app::f, ()>"), POLL])), [false, true]);
        assert_eq!(excuses(&stack(&["my_app::f", POLL, inside])), [false; 2]);
        assert_eq!(excuses(&stack(&["my_app::block_in_place", &format!("core::call<{inside}>"), POLL])), [false; 2]);
    }

    #[test]
    fn allowed_names_match_whole_segments() {
        let stack = stack(&["<my_app::db::Pool<T>>::load_config::{{closure}}", POLL, "my_app::main"]);
        for name in ["load_config", "Pool::load_config", "my_app::db", " load_config() "] {
            assert!(passes_through(&stack, name), "{name}");
        }
        for name in ["load", "config", "main", ""] {
            assert!(!passes_through(&stack, name), "{name}");
        }
    }
}
