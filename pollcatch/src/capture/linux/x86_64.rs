//! x86-64: its registers, and the little of its machine code that finding a frame pointer takes.

use super::memory::Registers;
use super::modules::{copy, word};
use framehop::x86_64::UnwindRegsX86_64;
use std::ops::Range;

pub(super) use framehop::x86_64::{CacheX86_64 as Cache, UnwinderX86_64 as Unwinder};

pub(super) const SP: gimli::Register = gimli::X86_64::RSP;
pub(super) const FP: gimli::Register = gimli::X86_64::RBP;
pub(super) const RA: gimli::Register = gimli::X86_64::RA;
/// A function that calls no other may keep data this far below the stack pointer.
pub(super) const RED_ZONE: u64 = 128;
/// `syscall`.
pub(super) const SYSTEM_CALL: [u8; 2] = [0x0f, 0x05];

pub(super) fn registers(context: &libc::ucontext_t) -> Registers {
    let get = |index: libc::c_int| context.uc_mcontext.gregs[index as usize] as u64;
    Registers { pc: get(libc::REG_RIP), sp: get(libc::REG_RSP), fp: Some(get(libc::REG_RBP)), lr: None }
}

pub(super) fn to_framehop(registers: &Registers, fp: u64) -> UnwindRegsX86_64 {
    UnwindRegsX86_64::new(registers.pc, registers.sp, fp)
}

/// The stack pointer and the frame pointer.
pub(super) fn from_framehop(registers: &UnwindRegsX86_64) -> (u64, u64) {
    (registers.sp(), registers.bp())
}

/// Calls `work` on another stack, with `argument` and the caller's program counter, stack pointer and frame pointer.
///
/// # Safety
///
/// `top` must be the end of a stack that nothing else uses, aligned to 16 bytes. `work` must not unwind.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on_stack(
    argument: *mut std::ffi::c_void,
    work: unsafe extern "C" fn(*mut std::ffi::c_void, u64, u64, u64),
    top: usize,
) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rax, rsi",
        "mov rsp, rdx",
        "mov rsi, [rbp + 8]",
        "lea rdx, [rbp + 16]",
        "mov rcx, [rbp]",
        "call rax",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

pub(super) fn code_address(word: u64) -> u64 {
    word
}

fn relative(next: u64, offset: &[u8]) -> u64 {
    next.wrapping_add_signed(offset.first_chunk().map_or(0, |&offset| i32::from_le_bytes(offset)).into())
}

/// `None` if no call instruction ends at this address. Otherwise what it calls, or 0 if that is in a register.
pub(super) fn call_before(address: u64) -> Option<u64> {
    let code: [u8; 7] = copy(address.checked_sub(7)?, 7).try_into().ok()?;
    let is_indirect = |len: usize| code[7 - len] == 0xff && code[8 - len] & 0x38 == 0x10;
    match code {
        [_, 0xff, 0x15, ..] => Some(word(relative(address, &code[3..])).unwrap_or(0)),
        [_, _, 0xe8, ..] => Some(relative(address, &code[3..])),
        _ => [2, 3, 4, 6, 7].into_iter().any(is_indirect).then_some(0),
    }
}

/// Each place in the function that may be a jump out of it, and where that leads.
pub(super) fn jumps(function: &Range<u64>) -> Vec<(u64, u64)> {
    let body = copy(function.start, (function.end - function.start).min(1 << 16));
    let jump = |(index, at): (usize, u64)| match &body[index..] {
        [0xe9, offset @ ..] => Some((at, relative(at + 5, offset))),
        [0x0f, 0x80..=0x8f, offset @ ..] => Some((at, relative(at + 6, offset))),
        [0xff, 0x25, offset @ ..] => Some((at, word(relative(at + 6, offset))?)),
        _ => None,
    };
    (0..body.len()).zip(function.start..).filter_map(jump).collect()
}

/// Follows a PLT entry.
pub(super) fn through_stub(target: u64) -> u64 {
    let code = copy(target, 12);
    let rest = code.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&code);
    match rest.strip_prefix(&[0xf2]).unwrap_or(rest) {
        jump @ [0xff, 0x25, offset @ ..] => {
            word(relative(target + (code.len() - jump.len()) as u64 + 6, offset)).unwrap_or(target)
        }
        _ => target,
    }
}

/// How far above the stack pointer a function's frame pointer is, while it is at `pc`.
///
/// `framed_from` is where the unwind table starts to use the frame pointer, and `pushes` how many other registers it
/// says are saved. The range has one value if the prologue fixes it.
pub(super) fn frame_offsets(function: &Range<u64>, framed_from: u64, pushes: u64, pc: u64) -> Range<u64> {
    let body = copy(function.start, (function.end - function.start).min(1 << 20));
    let from = |address: u64| body.get(address.wrapping_sub(function.start) as usize..).unwrap_or_default();
    let int = |bytes: &[u8]| relative(0, bytes) & 0xffff_ffff;
    let (mut code, mut pushed, mut reserved, mut slack) = (from(framed_from), 0, 0, 0);
    loop {
        let len = match code {
            [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..] => {
                pushed += 1;
                1 + usize::from(code[0] == 0x41)
            }
            // sub rsp, N
            [0x48, 0x83, 0xec, size, ..] => (4, reserved += u64::from(*size)).0,
            [0x48, 0x81, 0xec, size @ ..] => (7, reserved += int(size)).0,
            // A loop that probes the stack down to r11, and one probe.
            [0x49, 0x89, 0xe3, 0x49, 0x81, 0xeb, size @ ..] if size.get(19..23) == Some(&[0x4c, 0x39, 0xdc, 0x75]) => {
                (30, reserved += int(size)).0
            }
            [0x48, 0xc7, 0x04, 0x24, 0, 0, 0, 0, ..] => 8,
            // and rsp, -N
            [0x48, 0x83, 0xe4, mask, ..] => (4, slack += 256 - u64::from(*mask)).0,
            // GCC puts moves between registers among the pushes.
            [0x40..=0x4f, 0x89, 0xc0..=0xff, ..] => 3,
            [0x89, 0xc0..=0xff, ..] => 2,
            _ => break,
        };
        code = code.get(len..).unwrap_or_default();
    }
    let moves_sp = |code: &[u8]| matches!(code, [0x48, 0x81 | 0x83, 0xec | 0xe4]);
    let is_unfinished = pushed < pushes || (reserved == 0 && code.windows(3).take(48).any(moves_sp));
    // `sub rsp, reg` or `mov rsp, reg`, as for `alloca`.
    let grows = |code: &[u8]| matches!(code, [0x48 | 0x4c, 0x29 | 0x89, operands] if operands & 0xc7 == 0xc4);
    if is_unfinished || body.windows(3).any(|code| grows(code) && code != [0x48, 0x89, 0xec]) {
        slack = 1 << 20;
    }
    // Arguments that were pushed for the call are popped after it. The epilogue looks the same, but frees `reserved`.
    let is_pop = |code: &[u8]| matches!(code, [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..]);
    let arguments = match from(pc) {
        [0x48, 0x83, 0xc4, size, next @ ..] if !is_pop(next) && *size < 0x80 => u64::from(*size),
        _ => 0,
    };
    let least = 8 * pushed + reserved + arguments;
    least..least + slack + 1
}

/// Every function here keeps its return address on the stack, so no caller has to be searched for.
pub(super) fn call_sites(_: &Range<u64>) -> Vec<u64> {
    Vec::new()
}
