//! Finds the future that a thread is in `block_on` for. It is no task, and lies on the thread's stack.

use crate::inspected::{Memory, ThreadRegisters};
use crate::objects::{LoadedObject, Objects};
use crate::tree::TreeWalker;
use crate::value::Value;

/// A larger frame is not searched. Tokio boxes a future of over 16 KiB.
const MAX_FRAME_LEN: u64 = 256 << 10;

/// `frames` are the thread's, the innermost first.
pub(crate) fn find<'a>(
    frames: &[ThreadRegisters],
    memory: &'a Memory,
    objects: &'a Objects,
) -> Option<(Value<'a>, &'a LoadedObject)> {
    let (mut walker, mut copies) = (TreeWalker::default(), Vec::new());
    for (frame, caller) in frames.iter().zip(frames.iter().skip(1)) {
        let Some(object) = objects.holding(frame.pc) else { continue };
        if !object.frames(frame.pc).iter().any(|frame| frame.symbol.contains("block_on")) {
            continue;
        }
        let Some(types) = object.types() else { continue };
        for (address, of) in types.block_on_variables(frame) {
            // The other variables are parts of the runtime.
            if of.name.contains("tokio::runtime::") && !of.name.contains("{async_") {
                continue;
            }
            let future = Value { memory, types, address: address.unwrap_or(0), of };
            let tree = walker.walk(&future, "");
            // A pointer to the future is never a stale copy of it.
            if tree.is_waiting || (tree.has_begun && future.of.async_function.is_none()) {
                return Some((future, object));
            }
            copies.push((frame.sp..caller.sp.min(frame.sp.saturating_add(MAX_FRAME_LEN)), future, object));
        }
    }
    // An optimised build can leave out where the pinned future is, and show only the copies from before its first poll.
    // It is then the one place in such a frame that holds a waiting future of that type.
    copies.dedup_by(|one, other| (&one.0, &one.1.of.name) == (&other.0, &other.1.of.name));
    for (frame, copy, object) in copies.into_iter().filter(|(_, copy, _)| copy.of.name.contains("{async_")) {
        let places = frame.step_by(8).map(|address| copy.at(address, &copy.of));
        let mut waiting = places.filter(|future| walker.walk(future, "").is_waiting);
        if let (Some(only), None) = (waiting.next(), waiting.next()) {
            return Some((only, object));
        }
    }
    None
}
