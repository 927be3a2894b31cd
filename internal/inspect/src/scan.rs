//! Finds the tasks in memory. A task is aligned, and its header points to a task vtable.

use crate::inspected::{Memory, Target};
use crate::model::TaskPhase;
use crate::objects::Objects;
use foldhash::HashMap;
use pollcatch_tokio_abi::layout::{self, COMPLETE, JOIN_INTEREST, NOTIFIED, REF_ONE, RUNNING, TASK_ALIGNMENT};

/// How much memory is read at once.
const CHUNK_LEN: usize = 1 << 20;
/// No task has more references. An allocator's own pointer, in a task that has been freed, reads as more.
const MAX_REFERENCES: u64 = 1 << 24;
/// Runtimes and tasks are numbered from 1, so a larger number is a pointer in something that is no task.
const MAX_ID: u64 = 1 << 44;
/// The most addresses of which it is remembered whether they are vtables.
const MAX_VTABLES: usize = 1 << 20;
/// A task is built on a stack and then moved, so copies of it are left in the frames this near to a stack pointer.
const STACK_REACH: u64 = 256 << 10;

/// What a vtable says of its tasks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FoundVtable {
    pub(crate) poll: u64,
    pub(crate) id_offset: u64,
}

/// The header of a task that has not ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LiveHeader {
    pub(crate) state: TaskPhase,
    /// A blocking job has none.
    pub(crate) has_owner: bool,
    /// The references that are not its owner's or its `JoinHandle`'s.
    pub(crate) wakers: u32,
    pub(crate) vtable: u64,
}

impl LiveHeader {
    pub(crate) fn read(memory: &Memory, task: u64) -> Option<LiveHeader> {
        let word = |offset: u64| memory.word(task.checked_add(offset)?);
        let bits = word(layout::STATE)?;
        if bits & COMPLETE != 0 || !(1..MAX_REFERENCES).contains(&(bits / REF_ONE)) {
            return None;
        }
        let state = if bits & RUNNING != 0 {
            TaskPhase::Running
        } else if bits & NOTIFIED != 0 {
            TaskPhase::Queued
        } else {
            TaskPhase::Parked
        };
        // An allocator keeps its own links in the first two words of a task that has been freed.
        let next = word(layout::QUEUE_NEXT)?;
        let is_linked = bits & NOTIFIED != 0 && next.is_multiple_of(TASK_ALIGNMENT) && memory.word(next).is_some();
        if next != 0 && !is_linked {
            return None;
        }
        let owner = word(layout::OWNER).filter(|&owner| owner < MAX_ID)?;
        let wakers = (bits / REF_ONE).saturating_sub(1 + u64::from(bits & JOIN_INTEREST != 0)) as u32;
        Some(LiveHeader { state, has_owner: owner != 0, wakers, vtable: word(layout::VTABLE)? })
    }
}

fn read_vtable(memory: &Memory, objects: &Objects, address: u64) -> Option<FoundVtable> {
    let object = objects.holding(address)?;
    let word = |index: usize| memory.word(address.wrapping_add(8 * index as u64)).unwrap_or(0);
    if !layout::is_task_vtable(word, |word| objects.holding(word).is_some_and(|object| object.code.contains(&word))) {
        return None;
    }
    // If pollcatch runs in the process, the vtable has our hook, and only the file still has Tokio's function.
    let in_file = object.image.as_ref().and_then(|image| image.pointer_at(address.wrapping_sub(object.bias)));
    let poll = in_file.map(|offset| offset.wrapping_add(object.bias)).filter(|poll| object.code.contains(poll));
    Some(FoundVtable { poll: poll.unwrap_or(word(layout::POLL)), id_offset: word(layout::ID_OFFSET) })
}

/// Calls `visit` for each task, with its address.
pub(crate) fn for_each_task(target: &Target, objects: &Objects, mut visit: impl FnMut(u64, LiveHeader, FoundVtable)) {
    let (mut chunk, mut vtables) = (vec![0; CHUNK_LEN], HashMap::<u64, Option<FoundVtable>>::default());
    let stacks: Vec<u64> = target.threads.iter().filter_map(|thread| Some(thread.registers?.sp)).collect();
    // The kernel can join a stack to the heap above it. Types tell a task there from a copy.
    let is_typed = |vtable: FoundVtable| {
        objects.holding(vtable.poll).and_then(|object| object.types()?.of_task(vtable.poll)).is_some()
    };
    for region in &target.heap {
        let is_on_stack = |task: u64| stacks.iter().any(|sp| region.contains(sp) && sp.abs_diff(task) < STACK_REACH);
        let Some(first) = region.start.checked_next_multiple_of(TASK_ALIGNMENT) else { continue };
        for start in (first..region.end).step_by(CHUNK_LEN) {
            let len = target.memory.read_uncached(start, &mut chunk[..CHUNK_LEN.min((region.end - start) as usize)]);
            for (index, bytes) in chunk[..len].as_chunks::<{ TASK_ALIGNMENT as usize }>().0.iter().enumerate() {
                let address = u64::from_le_bytes(bytes.as_chunks::<8>().0[layout::VTABLE as usize / 8]);
                if !address.is_multiple_of(8) || objects.holding(address).is_none() {
                    continue;
                }
                if vtables.len() >= MAX_VTABLES {
                    vtables.clear();
                }
                let Some(vtable) =
                    *vtables.entry(address).or_insert_with(|| read_vtable(&target.memory, objects, address))
                else {
                    continue;
                };
                let task = start + index as u64 * TASK_ALIGNMENT;
                if let Some(header) = LiveHeader::read(&target.memory, task).filter(|header| header.vtable == address)
                    && (!is_on_stack(task) || (header.has_owner && is_typed(vtable)))
                    && target
                        .memory
                        .word(task.wrapping_add(vtable.id_offset))
                        .is_some_and(|id| (1..MAX_ID).contains(&id))
                {
                    visit(task, header, vtable);
                }
            }
        }
    }
}
