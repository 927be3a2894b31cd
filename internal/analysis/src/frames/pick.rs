//! The one rule that picks which of several stacks to show.

use crate::tally::Tally;
use pollcatch_stacks::{Stack, symbols};

/// The heaviest stack, through the heaviest line, of the heaviest function.
///
/// A function that computes has many stacks, and each of those may be lighter than one stray stack of another function.
/// `ranked` has the heaviest stack first. `culprit` gives the index of a stack's frame that is at fault.
pub fn stack_to_show(ranked: &[(Stack, u64)], mut culprit: impl FnMut(&Stack) -> Option<usize>) -> Option<Stack> {
    let (heaviest, _) = ranked.first()?;
    // Of async-profiler's own samples, the older decoders showed the heaviest stack. Scripts compare with that.
    if ranked.len() < 3 || heaviest.iter().all(|frame| frame.address.is_none()) {
        return Some(heaviest.clone());
    }
    let mut candidates = Vec::new();
    for (stack, nanos) in ranked {
        let frame = culprit(stack).map(|index| &stack[index]);
        candidates.push((frame.map(|frame| symbols::name(frame)), frame.map(|frame| frame.line), stack, *nanos));
    }
    let function = candidates.iter().map(|(function, .., nanos)| (function.clone(), *nanos));
    let function = function.collect::<Tally<_>>().heaviest()?;
    candidates.retain(|(other, ..)| *other == function);
    let line = candidates.iter().map(|&(_, line, _, nanos)| (line, nanos)).collect::<Tally<_>>().heaviest()?;
    candidates.into_iter().find(|&(_, other, ..)| other == line).map(|(_, _, stack, _)| stack.clone())
}
