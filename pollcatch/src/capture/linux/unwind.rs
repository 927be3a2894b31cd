//! Walks a copy of a stack by the unwind tables. A wrong frame is worse than a cut stack, so it guesses nothing that it
//! cannot check.
//!
//! framehop takes each step. Where a table has no answer it would fall back on the frame pointer, so the table is
//! consulted here first.

use super::arch;
use super::memory::{Copied, Registers};
use super::modules::{self, Loaded, SectionBytes};
use crate::capture::{Step, Trace};
use framehop::{FrameAddress, Unwinder as _};
use gimli::{CfaRule, EvaluationResult, RegisterRule, UnwindSection};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

const MAX_FRAMES: usize = 512;
const MAX_CACHED: usize = 16_384;
/// The most places tried for a frame record.
const MAX_CANDIDATES: usize = 8;
/// Stands for a frame pointer that is not known. No stack is there, and sums with it do not overflow.
const UNKNOWN: u64 = 0x7ead << 48;

/// How to find a frame's base.
#[derive(Clone)]
enum Base {
    Sp,
    Fp,
    /// A DWARF expression, which framehop cannot follow if it reads memory. Assembly in crypto libraries has these.
    Expression(Arc<[u8]>, gimli::Encoding),
    /// There is no caller.
    Outermost,
    Unusable,
}

/// What the unwind table says of one address.
#[derive(Clone)]
struct UnwindRow {
    step: Step,
    function: Range<u64>,
    base: Base,
    /// Where the return address and the caller's frame pointer are, from the base.
    saved_ra: Option<i64>,
    saved_fp: Option<i64>,
    /// See `arch::frame_offsets`.
    framed_from: u64,
    pushes: u64,
}

/// Why a walk stopped.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Outermost,
    /// The copy ends, or the limit on frames is reached.
    OutOfRoom,
    Lost,
}

#[derive(Default)]
pub(super) struct Unwinder {
    framehop: arch::Unwinder<SectionBytes>,
    cache: arch::Cache,
    modules: Vec<Loaded>,
    generation: u64,
    rows: HashMap<u64, UnwindRow, foldhash::fast::FixedState>,
    offsets: HashMap<u64, Range<u64>, foldhash::fast::FixedState>,
    calls: HashMap<u64, Option<u64>, foldhash::fast::FixedState>,
    /// By a function's module and start, and its caller's frame.
    jumps: HashMap<(u32, u32, Step), Option<Step>, foldhash::fast::FixedState>,
}

impl Unwinder {
    /// `after_call` says that the program counter follows a system call, and so may belong to the next line.
    pub(super) fn unwind(&mut self, registers: Registers, stack: Copied<'_>, after_call: bool) -> Trace {
        let generation = modules::generation();
        if generation != self.generation || self.rows.len() + self.calls.len() + self.jumps.len() > MAX_CACHED {
            *self = Unwinder { generation, ..Unwinder::default() };
        }
        let mut steps = Vec::with_capacity(64);
        let end = self.walk(registers, true, stack, &mut steps);
        for step in steps.iter_mut().take(after_call.into()) {
            step.offset = step.offset.saturating_sub(1);
        }
        for index in (1..steps.len()).rev() {
            let key = (steps[index - 1].module, steps[index - 1].function, steps[index]);
            let jump = self.jumps.get(&key).copied().unwrap_or_else(|| {
                let jump = self.find_jump(steps[index - 1], steps[index]);
                *self.jumps.entry(key).or_insert(jump)
            });
            if let Some(jump) = jump {
                steps.insert(index, jump);
            }
        }
        Trace { steps: steps.into(), whole: end == End::Outermost }
    }

    pub(super) fn step_at(&mut self, address: u64) -> Step {
        self.row(address).step
    }

    /// A function whose last act is a call can jump there instead, and so leave no frame. It is the function that the
    /// caller called, if that is not the callee and has a jump to it.
    fn find_jump(&mut self, callee: Step, caller: Step) -> Option<Step> {
        let bias = |step: Step| self.modules.iter().find(|module| module.number == step.module).map(|found| found.bias);
        let (entry, returns_to) = (
            bias(callee)?.wrapping_add(callee.function.into()),
            bias(caller)?.wrapping_add(u64::from(caller.offset) + 1),
        );
        let called = arch::call_before(returns_to).filter(|&called| called != entry && called != 0)?;
        let function = self.row(called).function;
        // The PLT has one table entry for all of its stubs.
        let is_stub = function.end - function.start > 16 && arch::through_stub(called) != called;
        if function.start != called || is_stub {
            return None;
        }
        let leads_there = |&(_, to): &(u64, u64)| {
            to == entry || (!function.contains(&to) && self.module(to).is_some() && arch::through_stub(to) == entry)
        };
        let jumps: Vec<(u64, u64)> = arch::jumps(&function).into_iter().filter(leads_there).collect();
        // With several jumps to choose from, the function is known but the line is not.
        let (at, _) = *jumps.first()?;
        Some(self.row(if jumps.len() == 1 { at } else { called }).step)
    }

    /// `is_leaf` is false if the program counter is a return address.
    fn walk(&mut self, mut registers: Registers, mut is_leaf: bool, stack: Copied<'_>, steps: &mut Vec<Step>) -> End {
        while steps.len() < MAX_FRAMES {
            let row = self.row(registers.pc.wrapping_sub((!is_leaf).into()));
            // A return address that leads to no code may be no return address.
            if !is_leaf && row.step.module == 0 {
                return End::Lost;
            }
            steps.push(row.step);
            let has_frame = row.saved_ra.is_some();
            let caller = match row.base {
                Base::Outermost => return End::Outermost,
                Base::Unusable if is_leaf && row.function.is_empty() => {
                    return self.leave_stub(registers, stack, steps);
                }
                Base::Unusable if row.function.is_empty() && is_thread_start(&registers, stack) => {
                    return End::Outermost;
                }
                Base::Unusable => return End::Lost,
                Base::Fp if registers.fp.is_none() => return self.find_frame(&row, registers, is_leaf, stack, steps),
                _ if !has_frame && !is_leaf => return End::Lost,
                _ if !has_frame && registers.lr.is_none() => return self.find_caller(&row, registers, stack, steps),
                Base::Expression(ref code, encoding) => step_by_expression(&row, code, encoding, &registers, stack),
                Base::Sp | Base::Fp => self.step(&registers, is_leaf, stack),
            };
            match caller {
                Ok(caller) if caller.sp > registers.sp || (is_leaf && caller.sp == registers.sp) => registers = caller,
                Ok(_) => return End::Lost,
                Err(end) => return end,
            }
            is_leaf = false;
        }
        End::OutOfRoom
    }

    fn step(&mut self, registers: &Registers, is_leaf: bool, stack: Copied<'_>) -> Result<Registers, End> {
        // framehop adds to these unchecked.
        if registers.sp >= UNKNOWN
            || registers.sp < 16
            || registers.fp.is_some_and(|fp| fp > UNKNOWN) && self.uses_fp(registers, is_leaf)
        {
            return Err(End::Lost);
        }
        let address = match is_leaf {
            true => FrameAddress::from_instruction_pointer(registers.pc),
            false => FrameAddress::from_return_address(registers.pc).ok_or(End::Lost)?,
        };
        let (mut state, mut missed) = (arch::to_framehop(registers, registers.fp.unwrap_or(UNKNOWN)), None);
        let mut read = |address: u64| stack.word(address).ok_or_else(|| missed = Some(address));
        let stepped = self.framehop.unwind_frame(address, &mut state, &mut self.cache, &mut read);
        match (stepped, missed) {
            // After a failed read, framehop may have fallen back on a rule that is only a guess. It keeps that rule.
            (_, Some(address)) if address > registers.sp => {
                self.cache = arch::Cache::default();
                Err(if address - registers.sp < 64 << 20 { End::OutOfRoom } else { End::Lost })
            }
            (Ok(Some(pc)), _) => {
                let (sp, fp) = arch::from_framehop(&state);
                Ok(Registers { pc: arch::code_address(pc), sp, fp: (fp != UNKNOWN).then_some(fp), lr: None })
            }
            // There, a saved frame pointer of zero ends the chain, and framehop stops a frame early.
            (Ok(None), None)
                if cfg!(target_arch = "aarch64") && registers.fp.and_then(|fp| stack.word(fp)) == Some(0) =>
            {
                Err(End::Outermost)
            }
            _ => Err(End::Lost),
        }
    }

    fn uses_fp(&mut self, registers: &Registers, is_leaf: bool) -> bool {
        matches!(self.row(registers.pc.wrapping_sub((!is_leaf).into())).base, Base::Fp)
    }

    fn call_before(&mut self, address: u64) -> Option<u64> {
        let address = arch::code_address(address);
        // Most words on a stack are not in any code, and are not worth remembering.
        self.module(address)?;
        *self.calls.entry(address).or_insert_with(|| callee_before(address))
    }

    /// The frames from these registers on, if they lead to the thread's outermost frame or out of the copy.
    fn try_walk(&mut self, registers: Registers, is_leaf: bool, stack: Copied<'_>) -> Option<(Vec<Step>, End)> {
        let mut steps = Vec::new();
        let end = self.walk(registers, is_leaf, stack, &mut steps);
        (end != End::Lost).then_some((steps, end))
    }

    /// Code without a table, such as a PLT entry or the middle of `clone`, mostly has no frame of its own.
    fn leave_stub(&mut self, registers: Registers, stack: Copied<'_>, steps: &mut Vec<Step>) -> End {
        let on_stack =
            || Some((stack.word(registers.sp).filter(|_| arch::RED_ZONE > 0)?, registers.sp.checked_add(8)?));
        let caller = registers
            .lr
            .map(|lr| (lr, registers.sp))
            .or_else(on_stack)
            .filter(|&(pc, _)| self.call_before(pc).is_some());
        let caller = caller.map(|(pc, sp)| Registers { pc: arch::code_address(pc), sp, fp: None, lr: None });
        let Some((outer, End::Outermost)) = caller.and_then(|caller| self.try_walk(caller, false, stack)) else {
            return End::Lost;
        };
        steps.extend(outer);
        End::Outermost
    }

    /// The kernel does not give a blocked thread's frame pointer, so it is worked out from the function's prologue.
    ///
    /// If that does not fix it, the frame record is the one whose return address follows a call of this very function.
    /// A stale record can pass either test, so the walk is cut unless just one does.
    fn find_frame(
        &mut self,
        row: &UnwindRow,
        registers: Registers,
        is_leaf: bool,
        stack: Copied<'_>,
        steps: &mut Vec<Step>,
    ) -> End {
        let find = || arch::frame_offsets(&row.function, row.framed_from, row.pushes, registers.pc);
        let offsets = self.offsets.entry(registers.pc).or_insert_with(find).clone();
        let (mut proven, mut possible) = (Vec::new(), Vec::new());
        let is_narrow = offsets.end - offsets.start <= 256;
        for offset in (offsets.start..offsets.end + 256).step_by(8) {
            let fp = registers.sp.saturating_add(offset);
            let Some(returns_to) = stack.word(fp.saturating_add(8)) else { break };
            match self.call_before(returns_to) {
                Some(target) if target == row.function.start => proven.push(fp),
                Some(_) if is_narrow && offsets.contains(&offset) => possible.push(fp),
                _ => {}
            }
            if proven.len() > MAX_CANDIDATES
                || (offsets.end - offsets.start == 1 && proven.first() == Some(&fp) && offset == offsets.start)
            {
                break;
            }
        }
        let mut walks = proven.into_iter().chain(possible).take(2 * MAX_CANDIDATES).filter_map(|fp| {
            let caller = self.step(&Registers { fp: Some(fp), ..registers }, is_leaf, stack).ok()?;
            // Its saved frame pointer is known, so this walk searches no further.
            self.try_walk(Registers { fp: caller.fp.or(Some(0)), ..caller }, false, stack)
        });
        let (Some((outer, end)), None) = (walks.next(), walks.next()) else { return End::Lost };
        steps.extend(outer);
        end
    }

    /// On aarch64 a leaf such as `syscall` keeps its return address in a register that the kernel does not give.
    ///
    /// Its caller is the function whose frame record lies just where that function's prologue would have put it.
    fn find_caller(&mut self, leaf: &UnwindRow, registers: Registers, stack: Copied<'_>, steps: &mut Vec<Step>) -> End {
        let Ok(Registers { sp, .. }) = self.step(&Registers { lr: Some(1), ..registers }, true, stack) else {
            return End::Lost;
        };
        let mut walks = (0..4096).step_by(8).filter_map(|offset| {
            let target = self.call_before(stack.word(sp.checked_add(offset + 8)?)?)?;
            let has_its_record_here =
                |function: &Range<u64>| arch::frame_offsets(function, 0, 0, 0) == (offset..offset + 1);
            let function = self.function_and_its_jumps(target).into_iter().find(has_its_record_here)?;
            let sites = arch::call_sites(&function);
            let calling =
                |wanted: u64| sites.iter().copied().filter(|&site| callee_before(site) == Some(wanted)).collect();
            let calls: Vec<u64> = Some(calling(leaf.function.start))
                .filter(|calls: &Vec<u64>| !calls.is_empty())
                .unwrap_or_else(|| calling(0));
            let (mut outer, end) =
                self.try_walk(Registers { pc: *calls.first()?, sp, fp: Some(sp + offset), lr: None }, false, stack)?;
            // With several calls to choose from, the function is known but the line is not.
            for step in outer.iter_mut().take((calls.len() > 1).into()) {
                step.offset = step.function;
            }
            Some((outer, end))
        });
        let (Some((outer, end)), None) = (walks.next(), walks.next()) else { return End::Lost };
        steps.extend(outer);
        end
    }

    /// The function that starts at this address, if any, and then those that it may end in a jump to.
    fn function_and_its_jumps(&mut self, start: u64) -> Vec<Range<u64>> {
        let mut function_at =
            |start: u64| Some(self.row(start).function).filter(|found| found.start == start && start != 0);
        let Some(function) = function_at(start) else { return Vec::new() };
        let mut functions = vec![function.clone()];
        for (_, to) in arch::jumps(&function) {
            if !function.contains(&to) {
                functions.extend(function_at(to));
            }
        }
        functions
    }

    fn module(&mut self, address: u64) -> Option<&Loaded> {
        if !self.modules.iter().any(|module| module.code.contains(&address)) {
            let module = modules::load(address)?;
            if let Some(tables) = module.for_framehop() {
                self.framehop.add_module(tables);
            }
            self.modules.push(module);
        }
        self.modules.iter().find(|module| module.code.contains(&address))
    }

    fn row(&mut self, address: u64) -> UnwindRow {
        if let Some(row) = self.rows.get(&address) {
            return row.clone();
        }
        let module = self.module(address);
        let offset = module.map_or(0, |module| address.wrapping_sub(module.bias) as u32);
        let step = Step { module: module.map_or(0, |module| module.number), offset, function: offset };
        let unknown = UnwindRow {
            step,
            function: 0..0,
            base: Base::Unusable,
            saved_ra: None,
            saved_fp: None,
            framed_from: 0,
            pushes: 0,
        };
        // Code in no module is not remembered, since a library may yet be loaded there.
        let Some(module) = module else { return unknown };
        let row = read_row(module, address, step).unwrap_or(unknown);
        self.rows.entry(address).or_insert(row).clone()
    }
}

/// Whether only one frame record lies beyond this frame's own. That one is the C library's, which starts a thread.
///
/// Every new thread starts in async-profiler's code, which on aarch64 has frame records and no unwind tables.
fn is_thread_start(registers: &Registers, stack: Copied<'_>) -> bool {
    let callers_record = registers.fp.and_then(|fp| stack.word(fp).filter(|&record| record > fp));
    cfg!(target_arch = "aarch64") && callers_record.and_then(|record| stack.word(record)) == Some(0)
}

/// What the call that ends at this address reaches, as `arch::call_before` gives it but through the PLT.
fn callee_before(address: u64) -> Option<u64> {
    arch::call_before(address).map(arch::through_stub)
}

fn read_row(module: &Loaded, address: u64, step: Step) -> Option<UnwindRow> {
    let (header, frames) = module.tables.as_ref()?;
    let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(header.address).set_eh_frame(frames.address);
    let section = gimli::EhFrame::new(&frames.bytes, gimli::NativeEndian);
    let header = gimli::EhFrameHdr::new(&header.bytes, gimli::NativeEndian).parse(&bases, 8).ok()?;
    let entry = header.table()?.fde_for_address(&section, &bases, address, gimli::EhFrame::cie_from_offset).ok()?;
    let (mut context, mut framed_from) = (gimli::UnwindContext::new(), None);
    let mut rows = entry.rows(&section, &bases, &mut context).ok()?;
    loop {
        let row = rows.next_row().ok()??;
        if matches!(row.cfa(), CfaRule::RegisterAndOffset { register: arch::FP, .. }) {
            framed_from.get_or_insert(row.start_address());
        }
        if !row.contains(address) {
            continue;
        }
        let saved = |register| match row.register(register) {
            Some(RegisterRule::Offset(offset)) => Some(offset),
            _ => None,
        };
        let base = match (row.register(arch::RA), row.cfa()) {
            (Some(RegisterRule::Undefined), _) => Base::Outermost,
            _ if entry.is_signal_trampoline() => Base::Unusable,
            (Some(rule), _) if !matches!(rule, RegisterRule::Offset(_) | RegisterRule::SameValue) => Base::Unusable,
            (_, CfaRule::RegisterAndOffset { register: arch::SP, .. }) => Base::Sp,
            (_, CfaRule::RegisterAndOffset { register: arch::FP, .. }) => Base::Fp,
            (_, CfaRule::Expression(code)) => {
                Base::Expression(code.get(&section).ok()?.0.slice().into(), entry.cie().encoding())
            }
            _ => Base::Unusable,
        };
        let is_pushed = |(register, rule): &&(_, _)| {
            matches!(rule, RegisterRule::Offset(_)) && ![arch::FP, arch::RA].contains(register)
        };
        return Some(UnwindRow {
            step: Step { function: entry.initial_address().wrapping_sub(module.bias) as u32, ..step },
            function: entry.initial_address()..entry.end_address(),
            base,
            saved_ra: saved(arch::RA),
            saved_fp: saved(arch::FP),
            framed_from: framed_from.unwrap_or(0),
            pushes: row.registers().filter(is_pushed).count() as u64,
        });
    }
}

fn step_by_expression(
    row: &UnwindRow,
    code: &[u8],
    encoding: gimli::Encoding,
    registers: &Registers,
    stack: Copied<'_>,
) -> Result<Registers, End> {
    let caller = || {
        let mut evaluation = gimli::Expression(gimli::EndianSlice::new(code, gimli::NativeEndian)).evaluation(encoding);
        evaluation.set_max_iterations(64);
        let mut state = evaluation.evaluate().ok()?;
        let base = loop {
            let known = gimli::Value::Generic;
            state = match state {
                EvaluationResult::Complete => match evaluation.as_result().first()?.location {
                    gimli::Location::Address { address } => break address,
                    _ => return None,
                },
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(known(stack.word(address)?))
                }
                EvaluationResult::RequiresRegister { register: arch::SP, .. } => {
                    evaluation.resume_with_register(known(registers.sp))
                }
                EvaluationResult::RequiresRegister { register: arch::FP, .. } => {
                    evaluation.resume_with_register(known(registers.fp?))
                }
                EvaluationResult::RequiresRegister { register: arch::RA, .. } => {
                    evaluation.resume_with_register(known(registers.pc))
                }
                _ => return None,
            }
            .ok()?;
        };
        let saved = |offset: i64| stack.word(base.checked_add_signed(offset)?);
        Some(Registers {
            pc: arch::code_address(saved(row.saved_ra?)?),
            sp: base,
            fp: row.saved_fp.and_then(saved),
            lr: None,
        })
    };
    caller().ok_or(End::Lost)
}
