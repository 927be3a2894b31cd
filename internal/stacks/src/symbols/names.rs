//! Reads and shortens the names of functions.

use crate::Frame;

const PRIMITIVES: &[&str] = &["str", "u8", "u16", "u32", "u64", "usize", "i32", "i64", "f32", "f64", "char", "bool"];

/// The standard library's private modules, each with the one that users know its items by.
const PRIVATE: [(&str, &str); 7] = [
    ("std::thread::functions::", "std::thread::"),
    ("std::thread::join_handle::", "std::thread::"),
    ("std::thread::scoped::", "std::thread::"),
    ("std::sync::poison::mutex::", "std::sync::"),
    ("std::sync::poison::rwlock::", "std::sync::"),
    ("std::sync::poison::condvar::", "std::sync::"),
    ("std::net::tcp::", "std::net::"),
];

/// Whether the frame has an address or a file where its function's name should be.
pub fn is_nameless(frame: &Frame) -> bool {
    let symbol = &*frame.symbol;
    symbol.is_empty()
        || symbol.starts_with(['/', '['])
        || symbol.starts_with("0x")
        || symbol.trim_matches(['<', '>']) == "unknown"
}

/// The crate of the first path in `app::f`, `<app::T as Trait>::f` or `<&T as app::Trait>::f`.
pub fn crate_name(symbol: &str) -> Option<&str> {
    let before = &symbol[..symbol.find("::")?];
    let name = before.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next()?;
    (!name.is_empty() && !PRIMITIVES.contains(&name)).then_some(name)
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
            let arguments = (previous.is_alphanumeric() || ['_', ':', '}'].contains(&previous))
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
    let is_plain = |segment: &&str| !is_closure(segment);
    let end = path.len()
        - path
            .rsplit("::")
            .take_while(|segment| !is_plain(segment))
            .map(|segment| segment.len() + 2)
            .sum::<usize>()
            .min(path.len());
    let path = path.get(..end).filter(|path| !path.is_empty()).unwrap_or(&path);
    match path.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        Some((own_type, rest)) if !own_type.contains([' ', '<']) => format!("{own_type}{rest}"),
        _ => path.into(),
    }
}

/// The future in `poll<FUTURE, SCHEDULER>`, without the box or the wrappers that it was spawned in.
pub(super) fn future_of(poll: &str) -> Option<String> {
    const WRAPPERS: [&str; 4] =
        ["core::pin::Pin", "alloc::boxed::Box", "tracing::instrument::Instrumented", "pollcatch::wrap::CatchPolls"];
    let mut rest = poll.split_once('<')?.1;
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| rest.strip_prefix(wrapper)?.strip_prefix('<')) {
        rest = inner;
    }
    Some(
        rest.trim_start_matches(['(', '<'])
            .trim_start_matches("dyn ")
            .split(['<', '>', ','])
            .next()?
            .trim_end_matches(':')
            .into(),
    )
}

fn is_closure(segment: &str) -> bool {
    ["{{closure", "{closure", "{async_"].iter().any(|start| segment.starts_with(start))
}

/// How many closures or `async` bodies deep in its function the symbol is.
pub fn closure_depth(symbol: &str) -> usize {
    symbol.rsplit("::").take_while(|segment| is_closure(segment)).count()
}

/// The frame's function as a person reads it, or whatever stands in its place.
pub fn name(frame: &Frame) -> String {
    if is_nameless(frame) {
        return frame.to_string();
    }
    // What is dropped is the whole answer. Rust 1.97 has renamed the function.
    if let Some((_, dropped)) = ["drop_in_place", "drop_glue"]
        .iter()
        .find_map(|name| frame.symbol.split_once(name))
        .filter(|(start, _)| !start.contains('<'))
    {
        return format!("drop_in_place{}", dropped.trim_start_matches(':'));
    }
    let mut path = function(&frame.symbol);
    if let Some((private, public)) = PRIVATE.iter().find(|(private, _)| path.starts_with(private)) {
        path.replace_range(..private.len(), public);
    }
    // A derive macro's `app::_::<impl serde::Deserialize for app::Order>::deserialize`.
    let derived = path.split_once("::_::<impl ").and_then(|(_, rest)| rest.split_once(" for ")?.1.split_once(">::"));
    match derived.filter(|(_, method)| !method.contains(' ')) {
        Some((own_type, method)) => format!("{own_type}::{method}"),
        None => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_generics_and_closures_in_both_manglings() {
        let name = |symbol| name(&Frame::new("app", symbol));
        assert_eq!(name("app::f::{{closure}}::{{closure}}"), "app::f");
        assert_eq!(name("app::f::<fn() -> u8, app::T<u8>>::{closure#0}"), "app::f");
        assert_eq!(name("<app::Cache<K,V>>::get"), "app::Cache::get");
        assert_eq!(name("<app::Job<T> as core::future::Future>::poll"), "<app::Job as core::future::Future>::poll");
        assert_eq!(name("{async_fn#0}"), "{async_fn#0}");
        assert_eq!(name("core::ptr::drop_in_place<tokio::fs::File>"), "drop_in_place<tokio::fs::File>");
        assert_eq!(name("core::ptr::drop_in_place::<tokio::fs::File>"), "drop_in_place<tokio::fs::File>");
        assert_eq!(name("app::_::<impl serde::Deserialize for app::Order>::deserialize"), "app::Order::deserialize");
    }
}
