//! The line to show for an await.

use crate::frames;
use crate::text::short_path;
use pollcatch_stacks::{Stack, symbols};
use std::fmt;
use std::sync::Arc;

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
        let culprit = frames::culprit(stack, own).filter(|(_, culprit)| culprit.is_own).map(|(index, _)| index);
        let outside = |crates: &[&str]| {
            let is_outside = |name: &str| !crates.iter().any(|family| format!("{name}::").starts_with(family));
            stack.iter().position(|frame| symbols::crate_name(&frame.symbol).is_some_and(is_outside))
        };
        let plumbing = ["pollcatch", "core::", "std::", "alloc::", "tokio::", "futures"];
        // A task can be one of Tokio's own futures, such as a `Sleep`.
        let spawned = || frames::inside_poll(stack).iter().rposition(|frame| frame.symbol.ends_with("Future>::poll"));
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
