//! Unwinds a thread's stack from outside.
//!
//! framehop restores only the stack and frame pointers. The future in `block_on` is often known only by another register,
//! so this follows the unwind tables' rule for each.

use crate::inspected::{Architecture, Memory, Target, ThreadRegisters};
use crate::objects::Objects;
use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext, UnwindSection};

const MAX_FRAMES: usize = 512;
/// How far up the stack a frame pointer is looked for, when the kernel has not shown it.
const MAX_FRAME_LEN: u64 = 64 << 10;
/// The most that an aarch64 function saves from its frame record up: x19 to x30, and d8 to d15.
const MAX_SAVED_LEN: u64 = 160;
/// The bits of an address that are no signature.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

/// One object's unwind tables.
struct UnwindTables {
    code: std::ops::Range<u64>,
    bases: BaseAddresses,
    header: Vec<u8>,
    frames: Vec<u8>,
}

enum Unwound {
    Caller(Box<ThreadRegisters>),
    End,
    NeedsFramePointer,
    NeedsLinkRegister,
}

pub(crate) struct StackUnwinder<'a> {
    tables: Vec<UnwindTables>,
    context: UnwindContext<usize>,
    architecture: Architecture,
    memory: &'a Memory,
}

impl<'a> StackUnwinder<'a> {
    pub(crate) fn new(target: &'a Target, objects: &Objects) -> StackUnwinder<'a> {
        let mut tables = Vec::new();
        for object in &objects.0 {
            let Some(image) = object.image.as_ref().or(object.names()) else { continue };
            let Some(((header_at, header), (frames_at, frames))) =
                image.section(".eh_frame_hdr").zip(image.section(".eh_frame"))
            else {
                continue;
            };
            let bases = BaseAddresses::default().set_eh_frame_hdr(header_at.start.wrapping_add(object.bias));
            tables.push(UnwindTables {
                code: object.code.clone(),
                bases: bases.set_eh_frame(frames_at.start.wrapping_add(object.bias)),
                header,
                frames,
            });
        }
        StackUnwinder {
            tables,
            context: UnwindContext::new(),
            architecture: target.architecture,
            memory: &target.memory,
        }
    }

    fn step(&mut self, frame: &ThreadRegisters) -> Option<Unwound> {
        let UnwindTables { bases, header, frames, .. } =
            self.tables.iter().find(|tables| tables.code.contains(&frame.pc))?;
        let (header, mut frames) =
            (EhFrameHdr::new(header, LittleEndian).parse(bases, 8).ok()?, EhFrame::new(frames, LittleEndian));
        if self.architecture == Architecture::Aarch64 {
            frames.set_vendor(gimli::Vendor::AArch64);
        }
        let Ok(entry) = header.table()?.fde_for_address(&frames, bases, frame.pc, EhFrame::cie_from_offset) else {
            return self.is_thread_start(frame).then_some(Unwound::End);
        };
        let row = entry.unwind_info_for_address(&frames, bases, &mut self.context, frame.pc).ok()?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let Some(base) = *frame.all.get(usize::from(register.0))? else { return Some(Unwound::NeedsFramePointer) };
        let sp = base.checked_add_signed(offset).filter(|&sp| sp >= frame.sp)?;

        let saved = |number: usize| match row.register(gimli::Register(number as u16)) {
            Some(RegisterRule::Offset(offset)) => self.memory.word(sp.wrapping_add_signed(offset)),
            None | Some(RegisterRule::SameValue) => *frame.all.get(number)?,
            _ => None,
        };
        let mut all =
            std::array::from_fn(|number| if self.architecture.is_preserved(number) { saved(number) } else { None });
        all[self.architecture.sp()] = Some(sp);
        let link = entry.cie().return_address_register();
        match row.register(link) {
            Some(RegisterRule::Undefined) => return Some(Unwound::End),
            None | Some(RegisterRule::SameValue) if saved(link.0.into()).is_none() => {
                return Some(Unwound::NeedsLinkRegister);
            }
            _ => {}
        }
        // One less than the return address is inside the call.
        let pc = (saved(link.0.into())? & ADDRESS_BITS).checked_sub(1)?;
        Some(Unwound::Caller(ThreadRegisters { pc, sp, all }.into()))
    }

    /// Under pollcatch a thread starts in async-profiler's code, which on aarch64 has frame records and no unwind tables.
    /// Only the C library's record lies beyond that code's own.
    fn is_thread_start(&self, frame: &ThreadRegisters) -> bool {
        let (Architecture::Aarch64, Some(fp)) = (self.architecture, frame.all[self.architecture.fp()]) else {
            return false;
        };
        let callers_record = self.memory.word(fp).filter(|&record| record > fp);
        callers_record.and_then(|record| self.memory.word(record)) == Some(0)
    }

    /// Adds callers to the last frame until there are no more. Returns why it stopped, if that is known.
    fn follow(&mut self, frames: &mut Vec<ThreadRegisters>) -> Option<Unwound> {
        while frames.len() < MAX_FRAMES {
            match self.step(frames.last()?)? {
                Unwound::Caller(caller) => frames.push(*caller),
                end => return Some(end),
            }
        }
        None
    }

    /// Each frame's registers, the innermost first. Returns too whether the stack is whole.
    pub(crate) fn unwind(&mut self, mut first: ThreadRegisters) -> (Vec<ThreadRegisters>, bool) {
        first.all[self.architecture.sp()] = Some(first.sp);
        let mut frames = vec![first];
        let is_whole = match self.follow(&mut frames) {
            Some(Unwound::End) => true,
            Some(Unwound::NeedsFramePointer) => self.find_frame_pointer(&mut frames),
            Some(Unwound::NeedsLinkRegister) if frames.len() == 1 => self.find_frame_record(&mut frames),
            _ => false,
        };
        (frames, is_whole)
    }

    /// Adds callers to the last frame if they lead to the stack's end, and returns whether they do.
    fn follow_to_end(&mut self, frames: &mut Vec<ThreadRegisters>) -> bool {
        let len = frames.len();
        let is_whole = matches!(self.follow(frames), Some(Unwound::End)) && frames.len() > len + 1;
        if !is_whole {
            frames.truncate(len);
        }
        is_whole
    }

    /// The last frame's frame pointer is the lowest address from which the rest of the stack unwinds to its end.
    fn find_frame_pointer(&mut self, frames: &mut Vec<ThreadRegisters>) -> bool {
        let last = frames.len() - 1;
        let sp = frames[last].sp;
        for fp in (sp..sp.saturating_add(MAX_FRAME_LEN)).step_by(8) {
            frames[last].all[self.architecture.fp()] = Some(fp);
            if self.follow_to_end(frames) {
                return true;
            }
        }
        false
    }

    /// On aarch64 a leaf such as `syscall` keeps its return address in a register that the kernel does not show.
    ///
    /// So its caller is left out. The stack goes on from that caller's frame record, which is the lowest that leads to the end.
    fn find_frame_record(&mut self, frames: &mut Vec<ThreadRegisters>) -> bool {
        let leaf_sp = frames[0].sp;
        for record in (leaf_sp..leaf_sp.saturating_add(MAX_FRAME_LEN)).step_by(8) {
            let (Some(fp), Some(link)) = (self.memory.word(record), self.memory.word(record.saturating_add(8))) else {
                break;
            };
            for saved_len in (16..=MAX_SAVED_LEN).step_by(8) {
                let sp = record.saturating_add(saved_len);
                let mut caller = ThreadRegisters { pc: (link & ADDRESS_BITS).saturating_sub(1), sp, all: [None; 32] };
                caller.all[self.architecture.sp()] = Some(sp);
                caller.all[self.architecture.fp()] = Some(fp);
                frames.push(caller);
                if self.follow_to_end(frames) {
                    return true;
                }
                frames.pop();
            }
        }
        false
    }
}
