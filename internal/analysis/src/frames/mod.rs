//! What the names in a stack say: whose function to show, and what it was calling.

mod culprit;
mod explain;
mod pick;

pub use culprit::{
    Culprit, culprit, excuses, futex_kind, inside_poll, is_idle_in_pool, is_parked, is_stripped, passes_through,
};
pub use explain::{
    LineKind, StackLine, async_caller, calls, folded, folded_lines, system_call, waits_in_allocator, with_place,
};
pub use pick::stack_to_show;
