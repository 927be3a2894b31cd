//! Which of a task's noted awaits it is really at.
//!
//! The process knows which wakers are alive. But a future can leave its waker behind, as a channel's `recv` does when it
//! loses a `select!`. The names and lines in the stacks settle most of those cases, and the rest are called uncertain.

use super::kind::Awaited;
use pollcatch_format::{Await, Parked};
use pollcatch_stacks::symbols::{self, Owner};
use pollcatch_stacks::{Frame, Stack};
use pollcatch_tokio_abi::names::{self, AwaitKind};
use std::sync::Arc;

/// An await that may still be waiting.
#[derive(Clone, Copy, Debug)]
pub struct LiveAwait<'a> {
    pub at: &'a Await,
    pub is_certain: bool,
}

fn is_async_body(frame: &Frame) -> bool {
    symbols::closure_depth(&frame.symbol) > 0 || frame.symbol.starts_with("{async")
}

/// How many of their outermost frames two stacks have in common.
pub(super) fn shared_frames(one: &Stack, other: &Stack) -> usize {
    one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| (&a.symbol, a.line) == (&b.symbol, b.line)).count()
}

/// Whether one task cannot be at both awaits.
///
/// An `async` body is suspended at one line only. So two stacks exclude each other if they part at different lines of one
/// body. The branches of `select!` and `join!` part inside a `poll_fn` instead.
pub(super) fn excludes(one: &Stack, other: &Stack) -> bool {
    // A recursive stack has been folded, which can hide where two stacks part.
    if one.is_cut() || other.is_cut() {
        return false;
    }
    let shared = shared_frames(one, other);
    let Some((a, b)) = one.iter().rev().zip(other.iter().rev()).nth(shared) else { return false };
    let caller = one.iter().rev().take(shared).next_back();
    let is_in_poll_fn = caller.is_some_and(|caller| symbols::function(&caller.symbol).contains("poll_fn"));
    a.symbol == b.symbol && a.line != 0 && b.line != 0 && is_async_body(a) && !is_in_poll_fn
}

/// How many of the futures around an await could have finished without it, as `select!` and `timeout` can.
fn combinators(stack: &Stack) -> usize {
    const BY_NAME: [&str; 5] = [names::TIMEOUT, "future::select", "future::join", "future::try_join", "stream::select"];
    let is_future = |frame: &Arc<Frame>| is_async_body(frame) || frame.symbol.contains("Future>::poll");
    let mut count = 0;
    for (index, frame) in stack.iter().enumerate().skip(1) {
        let path = symbols::function(&frame.symbol);
        // A parent gives each child a waker of its own, so nothing further out can leave that waker behind.
        if path.contains("futures_unordered::") || path.contains("future::shared::") {
            break;
        }
        let (closure, inner) = (&stack[index - 1], &stack[..index - 1]);
        // The macros are built on `poll_fn`. So are many futures that wait by themselves, but those poll no other future.
        let is_macro = path.contains("poll_fn::PollFn")
            && !symbols::function(&closure.symbol).starts_with("tokio::")
            && inner.iter().any(is_future);
        let is_named = path.ends_with("::poll") && BY_NAME.iter().any(|name| path.contains(name));
        count += usize::from(is_macro || is_named);
    }
    count
}

fn has_own_lines(stack: &Stack) -> bool {
    stack.iter().any(|frame| frame.line > 0 && symbols::owner(frame, &[]) == Owner::Own)
}

/// Whether an await whose waker is alive could have ended all the same.
fn may_have_left_its_waker(at: &Await, is_last: bool, is_alone: bool) -> bool {
    let awaited = Awaited::of(&at.stack, at.joins);
    if awaited.drops_its_waker {
        return false;
    }
    if !has_own_lines(&at.stack) {
        return !is_last;
    }
    match combinators(&at.stack) {
        0 => false,
        // A future that we do not know may register its waker and then be ready.
        1 => is_alone || awaited.kind == AwaitKind::Other,
        _ => true,
    }
}

/// Whether it is only unknown which of several futures at one line still waits. A live waker shows that one does.
fn is_one_line_either_way(live: &[LiveAwait<'_>]) -> bool {
    let line_of = |live: &LiveAwait<'_>| {
        let own = live.at.stack.iter().find(|frame| frame.line > 0 && symbols::owner(frame, &[]) == Owner::Own)?;
        let is_proof = !live.is_certain && Awaited::of(&live.at.stack, live.at.joins).drops_its_waker;
        is_proof.then(|| (own.symbol.clone(), own.line))
    };
    let [first, others @ ..] = live else { return false };
    let Some(line) = line_of(first) else { return false };
    !others.is_empty() && others.iter().all(|other| line_of(other).as_ref() == Some(&line))
}

/// The awaits that these tasks may be at.
pub fn live_awaits(parked: &Parked) -> Vec<LiveAwait<'_>> {
    let all = &parked.awaits;
    let mut live: Vec<LiveAwait<'_>> = Vec::new();
    // From the newest back, since an await that is certain rules out the older ones that it excludes.
    for (index, at) in all.iter().enumerate().rev() {
        let rivals = || live.iter().filter(|newer| excludes(&at.stack, &newer.at.stack));
        if rivals().any(|newer| newer.is_certain) {
            continue;
        }
        let is_sibling = |other: &&Await| !other.stack.is_cut() && !excludes(&at.stack, &other.stack);
        let is_alone = at.stack.is_cut() || all.iter().filter(is_sibling).count() == 1;
        let is_left = may_have_left_its_waker(at, index + 1 == all.len(), is_alone);
        let is_certain = at.is_certain && !is_left && rivals().next().is_none();
        live.push(LiveAwait { at, is_certain });
    }
    if is_one_line_either_way(&live) {
        return vec![LiveAwait { at: live[0].at, is_certain: true }];
    }
    live.reverse();
    live
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECV: &str = "tokio::sync::mpsc::bounded::Receiver<T>::recv::{{closure}}";
    const SLEEP: &str = "<tokio::time::sleep::Sleep as core::future::Future>::poll";

    fn frame(symbol: &str, line: u32) -> Arc<Frame> {
        let file = if symbol.starts_with("app") { "src/main.rs" } else { "/rustc/1/library/core/src/lib.rs" };
        Frame { file: Some(file.into()), line, ..Frame::new("app", symbol) }.into()
    }

    /// An await at this line of one body, inside this many macros.
    fn at(leaf: &str, line: u32, macros: usize) -> Await {
        let mut frames = vec![frame(leaf, 1)];
        for _ in 0..macros {
            frames.push(frame("app::f::{{closure}}::{{closure}}", 700));
            frames.push(frame("<core::future::poll_fn::PollFn<F> as core::future::Future>::poll", 1));
        }
        frames.push(frame("app::f::{{closure}}", line));
        Await { stack: frames.into_iter().collect(), is_certain: true, ..Await::default() }
    }

    fn certainties(awaits: Vec<Await>) -> Vec<bool> {
        live_awaits(&Parked { awaits, ..Parked::default() }).iter().map(|live| live.is_certain).collect()
    }

    #[test]
    fn a_branch_that_lost_is_dropped_once_the_task_is_at_another_line() {
        assert_eq!(certainties(vec![at(RECV, 10, 1), at(SLEEP, 10, 1)]), [true, true]);
        assert_eq!(certainties(vec![at(RECV, 10, 1), at(SLEEP, 20, 0)]), [true]);
    }

    #[test]
    fn a_poll_fn_of_tokios_own_is_no_macro_in_either_mangling() {
        for closure in [RECV, "<tokio::sync::mpsc::bounded::Receiver<()>>::recv::{closure#0}"] {
            let symbols = [RECV, closure, "<core::future::poll_fn::PollFn<F> as core::future::Future>::poll"];
            assert_eq!(combinators(&symbols.into_iter().map(|symbol| frame(symbol, 1)).collect()), 0, "{closure}");
        }
    }

    #[test]
    fn an_await_that_may_have_ended_rules_out_nothing() {
        let doubted = Await { is_certain: false, ..at(SLEEP, 20, 0) };
        assert_eq!(certainties(vec![at(RECV, 10, 0), doubted]), [false, false]);
    }

    #[test]
    fn a_waker_that_can_be_left_behind_is_uncertain_without_a_sibling_or_when_nested() {
        assert_eq!(certainties(vec![at(RECV, 10, 0)]), [true]);
        assert_eq!(certainties(vec![at(RECV, 10, 1)]), [false]);
        assert_eq!(certainties(vec![at(RECV, 10, 2), at(SLEEP, 10, 2)]), [false, true]);
    }
}
