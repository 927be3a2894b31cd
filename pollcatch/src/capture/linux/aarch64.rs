//! aarch64: its registers, and the little of its machine code that finding a frame record takes.

use super::memory::Registers;
use super::modules::{copy, word};
use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64};
use std::ops::Range;

pub(super) use framehop::aarch64::{CacheAarch64 as Cache, UnwinderAarch64 as Unwinder};

pub(super) const SP: gimli::Register = gimli::AArch64::SP;
pub(super) const FP: gimli::Register = gimli::AArch64::X29;
pub(super) const RA: gimli::Register = gimli::AArch64::X30;
pub(super) const RED_ZONE: u64 = 0;
/// `svc #0`.
pub(super) const SYSTEM_CALL: [u8; 4] = [0x01, 0x00, 0x00, 0xd4];
/// The bits above these may hold a pointer's signature.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

pub(super) fn registers(context: &libc::ucontext_t) -> Registers {
    let saved = &context.uc_mcontext;
    Registers { pc: saved.pc, sp: saved.sp, fp: Some(saved.regs[29]), lr: Some(saved.regs[30]) }
}

pub(super) fn to_framehop(registers: &Registers, fp: u64) -> UnwindRegsAarch64 {
    UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask(ADDRESS_BITS), registers.lr.unwrap_or(0), registers.sp, fp)
}

/// The stack pointer and the frame pointer.
pub(super) fn from_framehop(registers: &UnwindRegsAarch64) -> (u64, u64) {
    (registers.sp(), registers.fp())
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
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov x9, x1",
        "mov sp, x2",
        "mov x1, x30",
        "add x2, x29, #16",
        "ldr x3, [x29]",
        "blr x9",
        "mov sp, x29",
        ".cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}

pub(super) fn code_address(word: u64) -> u64 {
    word & ADDRESS_BITS
}

fn instructions(range: &Range<u64>) -> Vec<u32> {
    let code = copy(range.start, range.end.saturating_sub(range.start).min(1 << 20));
    code.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect()
}

/// `bl`, or `blr` with or without a signature.
fn is_call(instruction: u32) -> bool {
    instruction >> 26 == 0b100101 || instruction & 0xfeff_f000 == 0xd63f_0000
}

/// `None` if no call instruction ends at this address. Otherwise what it calls, or 0 if that is in a register.
pub(super) fn call_before(address: u64) -> Option<u64> {
    let at = address.checked_sub(4).filter(|at| at % 4 == 0)?;
    let call = *instructions(&(at..address)).first().filter(|&&instruction| is_call(instruction))?;
    Some(if call >> 26 == 0b100101 { destination(at, call) } else { 0 })
}

/// Of a `b` or a `bl`.
fn destination(at: u64, branch: u32) -> u64 {
    at.wrapping_add_signed(i64::from((branch << 6) as i32 >> 4))
}

/// Each place in the function that may be a jump out of it, and where that leads.
pub(super) fn jumps(function: &Range<u64>) -> Vec<(u64, u64)> {
    let numbered = (function.start..).step_by(4).zip(instructions(function));
    numbered.filter(|&(_, branch)| branch >> 26 == 0b000101).map(|(at, branch)| (at, destination(at, branch))).collect()
}

/// Follows a PLT entry: `adrp x16, PAGE; ldr x17, [x16, OFFSET]`, perhaps after `bti c`.
pub(super) fn through_stub(target: u64) -> u64 {
    let code = instructions(&(target..target.saturating_add(12)));
    match code.strip_prefix(&[0xd503_245f]).unwrap_or(&code) {
        &[page, load, ..] if page & 0x9f00_001f == 0x9000_0010 && load & 0xffc0_03ff == 0xf940_0211 => {
            let pages = i64::from((page << 8) as i32 >> 13) << 2 | i64::from(page >> 29 & 3);
            word((target & !0xfff).wrapping_add_signed(pages << 12) + u64::from(load >> 10 & 0xfff) * 8)
                .unwrap_or(target)
        }
        _ => target,
    }
}

/// How far above the stack pointer a function's frame record is, once its prologue has run.
///
/// The range has one value if the prologue fixes it, and none if the function makes no record.
pub(super) fn frame_offsets(function: &Range<u64>, _: u64, _: u64, _: u64) -> Range<u64> {
    let code = instructions(function);
    let immediate = |instruction: u32| u64::from(instruction >> 10 & 0xfff) << (12 * (instruction >> 22 & 1));
    // add x29, sp, N
    let Some(set) = code.iter().position(|instruction| instruction & 0xff80_03ff == 0x9100_03fd) else { return 0..0 };
    let is_branch = |instruction: u32| instruction & 0x1c00_0000 == 0x1400_0000 && instruction >> 24 != 0xd5;
    let prologue = code[set + 1..].iter().take(32).take_while(|&&instruction| !is_branch(instruction));
    // sub sp, sp, N
    let lowers_sp = |instruction: &&u32| **instruction & 0xff80_03ff == 0xd100_03ff;
    let lowered: Vec<u64> = prologue.filter(lowers_sp).map(|&instruction| immediate(instruction)).collect();
    // The stack pointer is set from another register, as for `alloca`, alignment or a loop of probes.
    let grows = |&instruction: &u32| {
        let from = instruction >> 5 & 31;
        instruction & 31 == 31
            && (instruction & 0xffe0_0000 == 0xcb20_0000
                || instruction & 0xff80_0000 == 0x9200_0000
                || (instruction & 0xff80_0000 == 0x9100_0000 && from != 31 && from != 29))
    };
    let has_loop = code[set + 1..].iter().take(8).any(|instruction| instruction & 0xffe0_ffff == 0xeb20_63ff);
    let is_fixed =
        !code.iter().any(grows) && !has_loop && code[set..].iter().filter(lowers_sp).count() == lowered.len();
    let least = immediate(code[set]) + lowered.iter().sum::<u64>();
    least..least + 1 + if is_fixed { 0 } else { 1 << 20 }
}

/// The return address of each call that the function makes once it has its frame record.
pub(super) fn call_sites(function: &Range<u64>) -> Vec<u64> {
    let numbered = (function.start + 4..).step_by(4).zip(instructions(function));
    let body = numbered.skip_while(|(_, instruction)| instruction & 0xff80_03ff != 0x9100_03fd);
    body.filter(|&(_, instruction)| is_call(instruction)).map(|(next, _)| next).collect()
}
