//! What a frame's name says: whose code it is, and whether it excuses a poll.

use asprof_jfr::Frame;
use std::sync::Arc;

/// Crates that carry a program's code rather than do its work. A name also covers `NAME_*`.
const RUNTIME: &[&str] = &[
    "std",
    "core",
    "alloc",
    "test",
    "hashbrown",
    "__rustc",
    "compiler_builtins",
    "tokio",
    "mio",
    "socket2",
    "futures",
    "pin_project",
    "async_executor",
    "async_task",
    "async_std",
    "async_io",
    "smol",
    "pollcatch",
    "asprof",
    "tracing",
    "hyper",
    "h2",
    "axum",
    "tower",
    "tonic",
    "actix",
    "warp",
    "rocket",
    "parking_lot",
    "lock_api",
    "crossbeam",
    "once_cell",
];

/// Well-known crates that do a program's work. They are never taken for the program's own.
const LIBRARIES: &[&str] = &[
    "serde",
    "simd_json",
    "prost",
    "bincode",
    "toml",
    "csv",
    "regex",
    "aho_corasick",
    "memchr",
    "itoa",
    "ryu",
    "zmij",
    "bytes",
    "http",
    "httparse",
    "indexmap",
    "smallvec",
    "rand",
    "rustls",
    "ring",
    "aws_lc",
    "openssl",
    "argon2",
    "bcrypt",
    "scrypt",
    "pbkdf2",
    "password_hash",
    "blake2",
    "blake3",
    "sha1",
    "sha2",
    "digest",
    "hmac",
    "flate2",
    "miniz_oxide",
    "zstd",
    "brotli",
    "reqwest",
    "ureq",
    "sqlx",
    "diesel",
    "rusqlite",
    "postgres",
    "redis",
    "rayon",
    "image",
    "log",
    "env_logger",
];

const PRIMITIVES: &[&str] = &["str", "u8", "u16", "u32", "u64", "usize", "i32", "i64", "f32", "f64", "char", "bool"];

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    /// The system, the standard library, an executor or a server framework.
    Runtime,
    /// A well-known crate, C code, or code from a derive macro.
    Library,
    /// Any other crate.
    Crate(&'a str),
}

/// Whether the frame has an address or a file where its function's name should be.
pub fn is_nameless(frame: &Frame) -> bool {
    let symbol = frame.symbol();
    symbol.is_empty()
        || symbol.starts_with(['/', '['])
        || symbol.starts_with("0x")
        || symbol.trim_matches(['<', '>']) == "unknown"
}

fn is_system(frame: &Frame) -> bool {
    let name = if frame.symbol().starts_with('/') {
        frame.symbol().rsplit('/').next().unwrap_or_default()
    } else {
        frame.library()
    };
    ["libc.", "libc-", "libpthread", "libm.", "libgcc", "ld-", "libasyncProfiler", "[", "kernel"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// Whether no Rust function in the stack has a name, as in a stripped binary.
pub fn is_stripped(stack: &[Arc<Frame>]) -> bool {
    stack.iter().any(|frame| is_nameless(frame) && !is_system(frame))
        && !stack.iter().any(|frame| frame.symbol().contains("::") && !is_system(frame))
}

/// The crate of the first path in `app::f`, `<app::T as Trait>::f` or `<&T as app::Trait>::f`.
fn crate_name(symbol: &str) -> Option<&str> {
    let before = &symbol[..symbol.find("::")?];
    let name = before.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next()?;
    (!name.is_empty() && !PRIMITIVES.contains(&name)).then_some(name)
}

/// The name of the program or library that holds the frame, as a crate would spell it.
fn file_crate(frame: &Frame) -> String {
    let name = frame.library().split(['.', ' ']).next().unwrap_or_default();
    // Cargo adds a hash to a test's name.
    let unhashed = name.rsplit_once('-').filter(|(_, hash)| hash.len() == 16).map_or(name, |(name, _)| name);
    unhashed.replace('-', "_")
}

/// Whether `name` is `family` or `family_*`.
fn is_in_family(name: &str, family: &str) -> bool {
    name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
}

/// Whose code the frame is.
pub fn owner(frame: &Frame) -> Owner<'_> {
    let symbol = frame.symbol();
    match crate_name(symbol) {
        _ if is_system(frame) || is_nameless(frame) => Owner::Runtime,
        None if symbol.starts_with(['_', '<']) || symbol == "main" || frame.library().is_empty() => Owner::Runtime,
        None => Owner::Library,
        Some(_) if symbol.contains("::_::") => Owner::Library,
        Some(name) if !RUNTIME.contains(&name) && name == file_crate(frame) => Owner::Crate(name),
        Some(name) if RUNTIME.iter().any(|family| is_in_family(name, family)) => Owner::Runtime,
        Some(name) if LIBRARIES.iter().any(|family| is_in_family(name, family)) => Owner::Library,
        Some(name) => Owner::Crate(name),
    }
}

/// The function's path, without generic arguments, closures or the brackets around a plain type.
pub fn function(symbol: &str) -> String {
    let mut path = String::with_capacity(symbol.len());
    // For each open bracket, whether it holds arguments, and not the type that starts a path.
    let (mut brackets, mut hidden): (Vec<bool>, usize) = (Vec::new(), 0);
    let mut previous = ' ';
    for (index, c) in symbol.char_indices() {
        let was_hidden = hidden > 0;
        if c == '<' {
            let arguments = (previous.is_alphanumeric() || previous == '_' || previous == ':')
                && !symbol[index..].starts_with("<impl ");
            brackets.push(arguments);
            hidden += usize::from(arguments);
            if arguments && !was_hidden && path.ends_with("::") {
                path.truncate(path.len() - 2);
            }
        } else if c == '>' && previous != '-' {
            hidden -= usize::from(brackets.pop() == Some(true));
        }
        if !was_hidden && hidden == 0 {
            path.push(c);
        }
        previous = c;
    }
    let is_plain = |segment: &&str| !segment.starts_with("{{closure") && !segment.starts_with("{closure");
    let end = path.len()
        - path
            .rsplit("::")
            .take_while(|segment| !is_plain(segment))
            .map(|segment| segment.len() + 2)
            .sum::<usize>()
            .min(path.len());
    let path = path.get(..end).unwrap_or(&path);
    match path.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        Some((own_type, rest)) if !own_type.contains([' ', '<']) => format!("{own_type}{rest}"),
        _ => path.into(),
    }
}

/// The frames inside the innermost task poll. Those outside it are the scheduler's, and whoever started that.
pub fn inside_poll(stack: &[Arc<Frame>]) -> &[Arc<Frame>] {
    let starts_poll = |frame: &Arc<Frame>| {
        let path = frame.symbol().trim_start_matches('<');
        path.strip_prefix("tokio::runtime::task::")
            .is_some_and(|rest| rest.starts_with("raw::poll") || rest.starts_with("harness::"))
    };
    &stack[..stack.iter().position(starts_poll).unwrap_or(stack.len())]
}

/// Why time in a stack holds up no other task, or is allowed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// `pollcatch::allow_blocking`.
    AllowBlocking,
    /// Tokio's `block_in_place`.
    BlockInPlace,
}

/// The excuse that a stack gives away, if any.
///
/// Only frames inside the poll count: a worker started by `block_in_place` has that name at the base of every stack.
pub fn excuse(stack: &[Arc<Frame>]) -> Option<Excuse> {
    inside_poll(stack).iter().find_map(|frame| {
        // Generic arguments may name any function.
        let path = frame.symbol().split('<').next().unwrap_or_default().trim_end_matches(':');
        match (path.split("::").next()?, path.rsplit("::").next()?) {
            ("pollcatch", "allow_blocking") => Some(Excuse::AllowBlocking),
            ("tokio", "block_in_place" | "exit_runtime") => Some(Excuse::BlockInPlace),
            _ => None,
        }
    })
}

/// Whether a function that the user named, by its path or the end of it, is inside the poll. A path also covers
/// everything under it, so a module or a crate can be named.
pub fn passes_through(stack: &[Arc<Frame>], name: &str) -> bool {
    let name = function(name.trim().trim_end_matches("()"));
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let matches = |path: &str| {
        path.match_indices(&name)
            .any(|(start, _)| !path[..start].ends_with(in_name) && !path[start + name.len()..].starts_with(in_name))
    };
    !name.is_empty()
        && inside_poll(stack).iter().any(|frame| matches(&function(frame.symbol())) || frame.to_string() == name)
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
}

/// Finds the function to look at first, and its place in the stack.
///
/// The program's own crates are `own`, those named like its executable, and the outermost unfamiliar one in the poll.
pub fn culprit(stack: &[Arc<Frame>], own: &[String]) -> Option<(usize, Culprit)> {
    let frames = inside_poll(stack);
    let owners: Vec<Owner<'_>> = frames.iter().map(|frame| owner(frame)).collect();
    let outermost = owners.iter().rev().find(|owner| matches!(owner, Owner::Crate(_)));
    let is_own = |(frame, owner): (&Arc<Frame>, &Owner<'_>)| match owner {
        Owner::Crate(name) if Some(owner) == outermost || is_in_family(name, &file_crate(frame)) => true,
        _ => crate_name(frame.symbol()).is_some_and(|name| own.iter().any(|own| own.replace('-', "_") == name)),
    };
    let name = |index: usize| function(frames[index].symbol());
    if let Some(index) = frames.iter().zip(&owners).position(is_own) {
        let callee = owners[..index].iter().rposition(|owner| matches!(owner, Owner::Crate(_))).map(name);
        return Some((index, Culprit { function: name(index), is_own: true, callee }));
    }
    // The program's function was inlined, or has no name.
    let is_call = |frame: &Arc<Frame>| {
        !is_nameless(frame) && (is_system(frame) || frame.symbol().trim_start_matches('<').starts_with("std::"))
    };
    let innermost_calls = || frames.iter().take_while(|frame| is_call(frame) || is_system(frame)).count();
    let library = owners.iter().rposition(|owner| *owner == Owner::Library);
    let index = library.or_else(|| frames[..innermost_calls()].iter().rposition(is_call));
    let index = index.or_else(|| frames.first().filter(|frame| !is_nameless(frame)).map(|_| 0))?;
    Some((index, Culprit { function: name(index), is_own: false, callee: None }))
}

/// The frame's function, or whatever stands in its place.
pub(crate) fn name(frame: &Frame) -> String {
    if is_nameless(frame) { frame.to_string() } else { function(frame.symbol()) }
}

/// A stack as a person reads it: the culprit, its callers outwards, and last what it was calling.
///
/// Each run of the runtime's frames becomes one line. Without a culprit, the innermost frames are shown as they are.
pub fn folded(stack: &[Arc<Frame>], culprit: Option<usize>) -> Vec<String> {
    let Some(place) = culprit else { return stack.iter().take(3).map(|frame| frame.to_string()).collect() };
    let mut lines = vec![name(&stack[place])];
    for run in stack[place + 1..].chunk_by(|a, b| owner(a) == Owner::Runtime && owner(b) == Owner::Runtime) {
        lines.push(match (owner(&run[0]), run.len()) {
            (Owner::Runtime, 1) => "from (1 runtime frame)".into(),
            (Owner::Runtime, count) => format!("from ({count} runtime frames)"),
            _ => format!("from {}", name(&run[0])),
        });
    }
    lines.dedup();
    match &stack[..place] {
        [] => {}
        [called] => lines.push(format!("while in {}", name(called))),
        [innermost, .., called] => lines.push(format!("while in {}, at {}", name(called), name(innermost))),
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(symbols: &[&str]) -> Vec<Arc<Frame>> {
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
    fn names_lose_generics_and_closures_in_both_manglings() {
        assert_eq!(function("app::f::{{closure}}::{{closure}}"), "app::f");
        assert_eq!(function("app::f::<fn() -> u8, app::T<u8>>::{closure#0}"), "app::f");
        assert_eq!(function("<app::Cache<K,V>>::get"), "app::Cache::get");
        assert_eq!(function("<app::Job<T> as core::future::Future>::poll"), "<app::Job as core::future::Future>::poll");
    }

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
    fn only_block_in_place_inside_the_poll_excuses() {
        let inside = "tokio::runtime::scheduler::multi_thread::worker::block_in_place";
        assert_eq!(excuse(&stack(&["my_app::f", inside, POLL])), Some(Excuse::BlockInPlace));
        assert_eq!(
            excuse(&stack(&["my_app::f", &format!("{inside}::<my_app::f, ()>"), POLL])),
            Some(Excuse::BlockInPlace)
        );
        assert_eq!(excuse(&stack(&["my_app::f", POLL, inside])), None);
        assert_eq!(excuse(&stack(&["my_app::block_in_place", &format!("core::call<{inside}>"), POLL])), None);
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
