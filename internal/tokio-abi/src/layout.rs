//! What a Tokio task and its vtables look like in memory. It is the same from Tokio 1.38 on.
//!
//! A task starts with a header. The header points to a vtable, of which there is one for each type of future and
//! scheduler. A task vtable is seven functions, and then the offsets of the task's other parts.

use std::ops::Range;

/// The indexes in a task vtable of the functions that we hook.
pub const POLL: usize = 0;
pub const TRY_READ_OUTPUT: usize = 3;
pub const SHUTDOWN: usize = 6;
/// The place in a task vtable of the function with this path, if it is one of those three.
pub fn index_of(path: &str) -> Option<usize> {
    match path.strip_prefix("tokio::runtime::task::raw::")? {
        "poll" => Some(POLL),
        "try_read_output" => Some(TRY_READ_OUTPUT),
        "shutdown" => Some(SHUTDOWN),
        _ => None,
    }
}

/// How many functions a task vtable starts with.
pub const FUNCTIONS: usize = 7;
/// The indexes of the offsets that follow. The last is there only with `--cfg tokio_unstable`.
pub const TRAILER_OFFSET: usize = 7;
pub const SCHEDULER_OFFSET: usize = 8;
pub const ID_OFFSET: usize = 9;
pub const LOCATION_OFFSET: usize = 10;
/// The words that every task vtable has.
pub const VTABLE_LEN: usize = 10;

/// The bits of a task's state. The rest of that word counts references, in steps of `REF_ONE`.
pub const RUNNING: u64 = 1;
pub const COMPLETE: u64 = 2;
pub const NOTIFIED: u64 = 4;
pub const JOIN_INTEREST: u64 = 8;
pub const JOIN_WAKER: u64 = 16;
pub const REF_ONE: u64 = 64;

/// The offsets of a header's fields. A blocking job has no owner.
pub const STATE: u64 = 0;
pub const QUEUE_NEXT: u64 = 8;
pub const VTABLE: u64 = 16;
pub const OWNER: u64 = 24;
/// A task is aligned to this.
pub const TASK_ALIGNMENT: u64 = 128;

/// A header has from four to eight words, by Tokio's version and features.
const HEADER_LEN: Range<u64> = 32..65;
/// A scheduler is a pointer or, for a blocking job, a few.
const MAX_SCHEDULER_LEN: u64 = 64;
/// No future is aligned to more, or is larger.
const MAX_ALIGNMENT: u64 = 1 << 16;
const MAX_TASK_LEN: u64 = 1 << 31;

/// The symbol of the one waker vtable that all tasks share.
pub const WAKER_VTABLE: [&str; 5] = ["tokio", "runtime", "task", "waker", "WAKER_VTABLE"];

/// Where a worker keeps its scheduler: in one of three words, after the two counts of its `Arc`.
///
/// A worker's loop is a blocking job, whose closure holds only that `Arc`.
pub const WORKER_FIELDS: u64 = 16;
pub const WORKER_FIELDS_LEN: usize = 24;

/// The offset in a blocking job of its closure. That follows the id, any spawn location, and a word for the job's stage.
pub fn closure_offset(id_offset: u32, location_offset: u32) -> u32 {
    id_offset.max(location_offset) + 16
}

/// Whether these words have the shape of a task vtable: addresses of code, then three offsets that fit a task.
#[inline]
pub fn is_task_vtable(word: impl Fn(usize) -> u64, is_code: impl Fn(u64) -> bool) -> bool {
    // The scheduler follows the header, at the future's alignment.
    let scheduler = word(SCHEDULER_OFFSET);
    let is_padded = scheduler.is_power_of_two() && (HEADER_LEN.end..=MAX_ALIGNMENT).contains(&scheduler);
    if !HEADER_LEN.contains(&scheduler) && !is_padded {
        return false;
    }
    let (trailer, id) = (word(TRAILER_OFFSET), word(ID_OFFSET));
    // In a program that is not position-independent, addresses are small numbers too. There, the next `dyn` vtable's
    // destructor, size and alignment could pass for the three offsets.
    (scheduler..=scheduler + MAX_SCHEDULER_LEN).contains(&id)
        && (id + 16..MAX_TASK_LEN).contains(&trailer)
        && !is_code(trailer)
        && (scheduler | trailer | id).is_multiple_of(8)
        && (0..FUNCTIONS).all(|index| is_code(word(index)))
}

/// Whether this x86-64 code, which is at `address`, adds a reference to a task and returns a waker with this vtable.
///
/// It finds the waker vtable's `clone` in a stripped program.
pub fn clones_a_task(code: &[u8], address: u64, vtable: u64) -> bool {
    /// The count is raised within this many bytes of the start.
    const PROLOGUE_LEN: usize = 16;
    // mov eax, 64 or push 64, then lock xadd [rdi], REGISTER
    let is_counting = |at: usize| {
        let has_64 = code[..at].windows(2).any(|bytes| matches!(bytes, [0xb8..=0xbf | 0x6a, 64]));
        matches!(code[at..], [0xf0, 0x48, 0x0f, 0xc1, operands, ..] if operands & 0xc7 == 0x07) && has_64
    };
    // lea REGISTER, [rip + OFFSET]
    let names_vtable = |at: usize| match code[at..] {
        [0x48, 0x8d, operands, a, b, c, d, ..] if operands & 0xc7 == 0x05 => {
            (address + at as u64 + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()) == vtable
        }
        _ => false,
    };
    (0..code.len().min(PROLOGUE_LEN)).any(is_counting) && (0..code.len()).any(names_vtable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_seven_functions_and_three_fitting_offsets_are_a_vtable() {
        let check = |words: [u64; 10]| is_task_vtable(|index| words[index], |word| word >= 0x1000_0000_0000);
        let with = |offsets: [u64; 3]| std::array::from_fn(|at| if at < 7 { 1 << 46 } else { offsets[at - 7] });
        for offsets in [[88, 32, 40], [1088, 40, 56], [8192, 4096, 4104], [88, 32, 32]] {
            assert!(check(with(offsets)), "{offsets:?}");
        }
        for offsets in [[0, 32, 40], [32, 88, 40], [88, 40, 32], [88, 36, 44], [400, 72, 80], [400, 32, 200], [0; 3]] {
            assert!(!check(with(offsets)), "{offsets:?}");
        }
        let mut shuffled = with([88, 32, 40]);
        shuffled.swap(3, 7);
        assert!(!check(shuffled));
    }

    #[test]
    fn two_dyn_vtables_at_low_addresses_are_not_one() {
        let method = 0x40_1000;
        let (destructor, size, alignment) = (0x40_2000, 64, 64);
        let words = [method, method, method, method, method, method, method, destructor, size, alignment];
        assert!(!is_task_vtable(|index| words[index], |word| (0x40_0000..0x50_0000).contains(&word)));
    }
}
