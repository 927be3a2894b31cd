//! Finds Tokio's waker table in a program where we have no task of our own to ask.

use super::tables::scan;
use asprof_sys::objects::{self, Object};
use pollcatch_report::symbols::{Access, Image};
use std::path::Path;

/// The most bytes of the waker's `clone` that are searched. Optimised, it has about 40.
const CLONE_LEN: u64 = 64;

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
    let offset = named();
    objects::find(|program| {
        let all_code =
            |word: &dyn Fn(usize) -> u64, is_code: &dyn Fn(u64) -> bool| (0..4).all(|place| is_code(word(place)));
        let mut tables = scan(program, 4, all_code);
        tables.retain(|&table| {
            offset.map_or_else(|| clones_a_task(program, table), |offset| program.bias + offset == table)
        });
        Some(tables.first().copied().filter(|_| tables.len() == 1))
    })?
}

/// Whether the table's first function adds one to a task's count, which is 64 in its state, and returns this very table.
fn clones_a_task(program: &Object<'_>, table: u64) -> bool {
    // SAFETY: the scan has just read that word, and the loader's lock is still held.
    let clone = unsafe { (table as *const u64).read_volatile() };
    let from_clone = |(start, bytes): (u64, &'_ [u8])| {
        Some(
            bytes
                .get(usize::try_from(clone.checked_sub(start)?).ok()?..)?
                .iter()
                .take(CLONE_LEN as usize)
                .copied()
                .collect(),
        )
    };
    let Some(code): Option<Vec<u8>> = program.constants().find_map(from_clone) else { return false };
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
