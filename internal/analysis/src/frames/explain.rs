//! Picks from a stack the few frames that explain it.

use crate::text::{counted, short_path};
use pollcatch_stacks::Frame;
use pollcatch_stacks::symbols::{Owner, closure_depth, crate_name, function, is_nameless, is_system, name, owner};
use std::sync::Arc;

/// Functions that only pass a call along.
const PLUMBING: [&str; 16] = [
    "core::ops::",
    "core::option::",
    "core::result::",
    "core::iter::",
    "core::future::",
    "core::pin::",
    "core::mem::",
    "core::panic",
    "core::cell::",
    "std::panic",
    "std::thread::local::",
    "std::sys::",
    "std::os::",
    "pollcatch::",
    "tokio::runtime::context::",
    "tokio::task::coop::",
];

/// Words in a function's name that say why it takes long.
const TELLING: &str = "lock park wait sleep recv join connect accept sync flush write read resolve lookup block";

fn is_plumbing(frame: &Frame) -> bool {
    let path = frame.symbol.trim_start_matches(['<', '&']);
    let via_trait =
        || path.split_once(" as ").is_some_and(|(_, name)| PLUMBING[..5].iter().any(|start| name.starts_with(start)));
    is_nameless(frame) || path == "syscall" || PLUMBING.iter().any(|start| path.starts_with(start)) || via_trait()
}

/// What the innermost of the program's functions was calling: the call that it made, then those that say the most.
///
/// `frames` are those inside that function, the innermost first.
pub fn calls(frames: &[Arc<Frame>]) -> Vec<String> {
    let named: Vec<&Arc<Frame>> = frames.iter().rev().filter(|frame| !is_plumbing(frame)).collect();
    let last_word = |frame: &Frame| function(&frame.symbol).rsplit("::").next().unwrap_or_default().to_string();
    let (mut calls, mut words): (Vec<String>, Vec<String>) = (Vec::new(), Vec::new());
    for (index, frame) in named.iter().enumerate() {
        let (word, is_rust) = (last_word(frame), frame.symbol.contains("::"));
        let is_telling = word.split('_').any(|part| TELLING.split(' ').any(|telling| telling == part));
        // Of nested drops, those of the standard library's containers say nothing.
        let is_drop = ["drop_in_place", "drop_glue"].contains(&word.as_str())
            && !["<core::", "<alloc::"].iter().any(|std| frame.symbol.contains(std));
        if index == 0 || (is_rust && (is_drop || (is_telling && !words.contains(&word)))) {
            calls.push(name(frame));
            words.push(word);
        }
    }
    if calls.len() > 4 {
        calls.drain(2..calls.len() - 2);
    }
    // The two are one function in the standard library's machine code, which has the second's name.
    let merged = calls.iter_mut().filter(|call| *call == "std::net::udp::UdpSocket::recv");
    for call in merged {
        *call = "std::net::TcpStream::read or UdpSocket::recv".into();
    }
    calls.extend(system_call(frames));
    calls.dedup();
    calls
}

/// The outermost of the C library's functions at the top of the stack. It is the one with a manual page.
pub fn system_call(stack: &[Arc<Frame>]) -> Option<String> {
    stack
        .iter()
        .filter(|frame| !is_plumbing(frame))
        .take_while(|frame| is_system(frame))
        .last()
        .map(|frame| name(frame))
}

/// Whether the stack ends inside the C library's allocator.
pub fn waits_in_allocator(stack: &[Arc<Frame>]) -> bool {
    system_call(stack).is_some_and(|call| ["free", "alloc", "memalign"].iter().any(|end| call.ends_with(end)))
}

/// A function's name, and its line if that is known.
pub fn with_place(frame: &Frame) -> String {
    frame.place().map_or_else(|| name(frame), |place| format!("{}  {}", name(frame), short_path(&place)))
}

/// Where the program's code last stops awaiting and starts calling, which is where a call can be moved to another thread.
///
/// That is its innermost `async` body, or a callback that a library's future runs. Such a body is named like a closure,
/// but is called by a `poll` function or by another body.
pub fn async_caller<'a>(stack: &'a [Arc<Frame>], own: &[String]) -> Option<&'a Frame> {
    let (mut is_polled, mut in_library_future, mut found) = (false, false, None);
    for frame in stack.iter().rev() {
        let is_body = is_polled && closure_depth(&frame.symbol) > 0;
        is_polled = is_body || function(&frame.symbol).rsplit("::").next().is_some_and(|last| last.starts_with("poll"));
        if owner(frame, own) != Owner::Own {
            in_library_future |= is_polled;
        } else if std::mem::take(&mut in_library_future) || is_body {
            found = Some(&**frame);
        }
    }
    found
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LineKind {
    Frame,
    /// It stands for frames that are left out.
    Hidden,
    /// It says what the culprit was calling.
    Call,
}

/// One line of a folded stack. It displays as its text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StackLine {
    pub kind: LineKind,
    pub text: String,
}

impl std::fmt::Display for StackLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// The text of [`folded_lines`].
pub fn folded(stack: &[Arc<Frame>], culprit: Option<usize>, own: &[String]) -> Vec<String> {
    folded_lines(stack, culprit, own).into_iter().map(|line| line.text).collect()
}

/// One line of a folded stack.
#[derive(PartialEq)]
enum Row {
    Shown(String),
    /// Frames that are not the program's: whose each is.
    Hidden(Vec<&'static str>),
    Cut,
}

impl Row {
    fn into_line(self) -> StackLine {
        match self {
            Row::Shown(text) => StackLine { kind: LineKind::Frame, text },
            Row::Cut => StackLine { kind: LineKind::Hidden, text: "from (the stack is cut here)".into() },
            Row::Hidden(owners) => {
                let most_telling = ["unnamed", "library", "runtime"].into_iter().find(|owner| owners.contains(owner));
                let frames = counted(owners.len() as u64, &format!("{} frame", most_telling.unwrap_or("std")));
                StackLine { kind: LineKind::Hidden, text: format!("from ({frames})") }
            }
        }
    }
}

fn push_hidden(rows: &mut Vec<Row>, owners: Vec<&'static str>) {
    match rows.last_mut() {
        Some(Row::Hidden(known)) => known.extend(owners),
        _ => rows.push(Row::Hidden(owners)),
    }
}

/// A closure has the name and the line of the function that handed it over, so only the outer of the two is kept.
fn push_shown(rows: &mut Vec<Row>, text: String) {
    let row = Row::Shown(text);
    match &mut rows[..] {
        [.., last] if *last == row => return,
        [.., closure, Row::Hidden(between)] if *closure == row => {
            let between = std::mem::take(between);
            rows.truncate(rows.len() - 2);
            push_hidden(rows, between);
        }
        _ => {}
    }
    rows.push(row);
}

/// A stack as a person reads it: the culprit, its callers outwards, and last what it was calling.
///
/// Each run of frames that are not the program's becomes one line. Without a culprit, the innermost frames are shown.
pub fn folded_lines(stack: &[Arc<Frame>], culprit: Option<usize>, own: &[String]) -> Vec<StackLine> {
    let line = |kind: LineKind, text: String| StackLine { kind, text };
    let Some(place) = culprit else {
        return stack.iter().take(3).map(|frame| line(LineKind::Frame, frame.to_string())).collect();
    };
    let hidden_as = |frame: &Frame| match owner(frame, own) {
        _ if frame.is_cut() => None,
        Owner::Runtime if matches!(crate_name(&frame.symbol), Some("std" | "core" | "alloc")) => Some("std"),
        Owner::Runtime => Some("runtime"),
        Owner::Unnamed => Some("unnamed"),
        Owner::Library if frame.file.is_some() => Some("library"),
        _ => None,
    };
    let mut rows = vec![Row::Shown(with_place(&stack[place]))];
    for frame in &stack[place + 1..] {
        match hidden_as(frame) {
            Some(kind) => push_hidden(&mut rows, vec![kind]),
            None if frame.is_cut() => {
                rows.pop_if(|row| matches!(row, Row::Hidden(_)));
                rows.push(Row::Cut);
            }
            None => push_shown(&mut rows, format!("from {}", with_place(frame))),
        }
    }
    let mut lines: Vec<StackLine> = rows.into_iter().map(Row::into_line).collect();
    if let Some((called, inner)) = calls(&stack[..place]).split_first() {
        let text = inner.iter().fold(format!("while in {called}"), |text, inner| format!("{text}, at {inner}"));
        lines.push(line(LineKind::Call, text));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls_of(symbols: &[&str]) -> Vec<String> {
        let library = |symbol: &str| if symbol.contains("::") { "app" } else { "libc.so.6" };
        calls(&symbols.iter().rev().map(|symbol| Arc::new(Frame::new(library(symbol), symbol))).collect::<Vec<_>>())
    }

    fn stack_of(symbols: &[(&str, u32)]) -> Vec<Arc<Frame>> {
        let frame = |&(symbol, line): &(&str, u32)| {
            let file = if symbol.starts_with("app") { "src/main.rs" } else { "/rustc/1/library/core/src/lib.rs" };
            Arc::new(Frame { file: Some(file.into()), line, ..Frame::new("app", symbol) })
        };
        symbols.iter().map(frame).collect()
    }

    #[test]
    fn folded_frames_on_both_sides_of_a_closure_are_one_row() {
        let stack = stack_of(&[("app::work", 1), ("core::a", 1), ("app::f", 5), ("core::b", 1), ("app::f", 5)]);
        let lines: Vec<String> = folded_lines(&stack, Some(0), &[]).into_iter().map(|line| line.text).collect();
        assert_eq!(lines, ["app::work  src/main.rs:1", "from (2 std frames)", "from app::f  src/main.rs:5"]);
    }

    #[test]
    fn a_body_that_only_awaits_a_librarys_future_has_no_call_to_move() {
        for future in ["<core::future::Map<F> as core::future::Future>::poll", "core::serve::{{closure}}"] {
            let stack = stack_of(&[
                ("app::row", 3),
                ("app::listing", 9),
                ("core::ops::function::Fn::call", 1),
                (future, 1),
                ("app::middleware::{{closure}}", 20),
                ("<core::pin::Pin<P> as core::future::Future>::poll", 1),
            ]);
            assert_eq!(async_caller(&stack, &[]), Some(&*stack[1]), "under {future}");
        }
    }

    #[test]
    fn a_closure_is_not_taken_for_the_async_function_that_made_it() {
        let symbols = [
            ("app::compare", 3),
            ("app::list::{{closure}}::{{closure}}", 9),
            ("core::slice::sort", 1),
            ("app::list::{{closure}}", 9),
            ("app::handle::{{closure}}", 20),
            ("<core::pin::Pin<P> as core::future::Future>::poll", 1),
        ];
        let stack = stack_of(&symbols);
        assert_eq!(async_caller(&stack, &[]), Some(&*stack[3]));
        assert_eq!(folded(&stack, Some(0), &[])[1..3], ["from (1 std frame)", "from app::list  src/main.rs:9"]);
    }

    #[test]
    fn the_calls_that_explain_are_kept_and_the_plumbing_is_not() {
        let executor =
            ["futures_executor::run", "std::thread::local::LocalKey<T>::with", "std::thread::park", "syscall"];
        assert_eq!(calls_of(&executor), ["futures_executor::run", "std::thread::park"]);
        let print = [
            "std::io::stdio::_print",
            "core::fmt::write",
            "std::io::Stdout::write_all",
            "std::sys::fd::write",
            "write",
        ];
        assert_eq!(
            calls_of(&print),
            ["std::io::stdio::_print", "core::fmt::write", "std::io::Stdout::write_all", "write"]
        );
        let lock = ["lock_api::RwLock<R,T>::write", "parking_lot::RawRwLock::lock_exclusive_slow", "syscall"];
        assert_eq!(calls_of(&lock), ["lock_api::RwLock::write", "parking_lot::RawRwLock::lock_exclusive_slow"]);
        let drop = [
            "core::mem::drop",
            "core::ptr::drop_in_place<tokio::fs::File>",
            "core::ptr::drop_in_place<alloc::sync::Arc<F>>",
            "close",
        ];
        assert_eq!(calls_of(&drop), ["drop_in_place<tokio::fs::File>", "close"]);
    }
}
