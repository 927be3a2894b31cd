//! Finds Tokio's waker table in a program where we have no task of our own to ask.

use super::tables::scan;
use asprof_sys::objects;
use pollcatch_report::symbols::{Access, Image};
use std::path::Path;

/// The most bytes of the waker's `clone` that are searched. Optimised, it has about 40.
const CLONE_LEN: usize = 64;

/// `None` unless there is just one answer.
pub(super) fn find() -> Option<u64> {
    let named = || {
        Image::open(Path::new("/proc/self/exe"), Access::InPlace).ok()?.only_object(&[
            "tokio",
            "runtime",
            "task",
            "waker",
            "WAKER_VTABLE",
        ])
    };
    let (offset, program) = (named(), objects::program()?);
    // SAFETY: the program is never unloaded.
    let mut tables = unsafe { scan(&program, 4, |word, is_code| (0..4).all(|place| is_code(word(place)))) };
    tables.retain(|&table| offset.map_or_else(|| clones_a_task(table), |offset| program.bias + offset == table));
    tables.first().copied().filter(|_| tables.len() == 1)
}

/// Whether the table's first function adds one to a task's count, which is 64 in its state, and returns this very table.
fn clones_a_task(table: u64) -> bool {
    let (mut word, mut code) = ([0; 8], [0; CLONE_LEN]);
    crate::os::read(table, &mut word);
    let clone = u64::from_ne_bytes(word);
    crate::os::read(clone, &mut code);
    // mov eax, 64 or push 64, then lock xadd [rdi], REGISTER
    let is_counting = |at: usize| {
        let has_64 = code[..at].windows(2).any(|bytes| matches!(bytes, [0xb8..=0xbf | 0x6a, 64]));
        matches!(code[at..], [0xf0, 0x48, 0x0f, 0xc1, operands, ..] if operands & 0xc7 == 0x07) && has_64
    };
    // lea REGISTER, [rip + OFFSET]
    let names_table = |at: usize| match code[at..] {
        [0x48, 0x8d, operands, a, b, c, d, ..] if operands & 0xc7 == 0x05 => {
            (clone + at as u64 + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()) == table
        }
        _ => false,
    };
    cfg!(target_arch = "x86_64") && (0..code.len().min(16)).any(is_counting) && (0..code.len()).any(names_table)
}
