//! The calling thread's own stack, inside a call of a waker.
//!
//! That call can come with little stack left, and under any of the program's locks. So the unwinding runs on a spare
//! stack, by tables that were found at the start, and takes no lock of the loader's.

use super::modules::{self, SectionBytes};
use super::{arch, running};
use crate::os;
use framehop::{FrameAddress, Unwinder as _};
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};

/// The most frames that are unwound. The stack of a deeper recursion is cut.
const MAX_FRAMES: usize = 1024;
/// Ample for the unwinder and the allocator in a debug build. Only the pages that are used take memory.
const SPARE_STACK_LEN: usize = 256 << 10;
/// At least a page, on any kernel.
const GUARD_LEN: usize = 64 << 10;

/// The unwind tables of the code that runs in a task's poll, and where that code is.
static TABLES: OnceLock<(arch::Unwinder<SectionBytes>, Vec<Range<u64>>)> = OnceLock::new();

/// Finds the unwind tables of our own code, and of the object that has this address. Neither may ever be unloaded.
pub(crate) fn prepare_own_unwinding(program_code: u64) {
    TABLES.get_or_init(|| {
        let (mut unwinder, mut code) = (arch::Unwinder::new(), Vec::<Range<u64>>::new());
        for address in [program_code, prepare_own_unwinding as *const () as u64] {
            if code.iter().all(|known| !known.contains(&address))
                && let Some(module) = modules::load(address)
                && let Some(tables) = module.for_framehop()
            {
                unwinder.add_module(tables);
                code.push(module.code);
            }
        }
        (unwinder, code)
    });
}

/// The part of the calling thread's stack from one frame out to another.
#[derive(Clone, Copy)]
pub(crate) struct OwnStack {
    origin: usize,
    depth: usize,
    /// It is of one thread.
    _local: std::marker::PhantomData<*const ()>,
}

/// The return addresses in a stack, the innermost first, each after its offset from the stack's origin.
pub(crate) struct StackShape {
    depth: usize,
    returns: Box<[(usize, u64)]>,
}

impl OwnStack {
    /// Both addresses must be in frames that are still open. `None` unless they are on the thread's own stack, and not on
    /// a coroutine's.
    #[inline(always)]
    pub(crate) fn between(addresses: Range<usize>) -> Option<OwnStack> {
        let (origin, bounds) = (addresses.start & !7, running::own_stack()?);
        let is_inside = bounds.start <= origin as u64 && origin < addresses.end && (addresses.end as u64) < bounds.end;
        is_inside.then(|| OwnStack { origin, depth: addresses.end - origin, _local: std::marker::PhantomData })
    }

    #[inline(always)]
    pub(crate) fn depth(self) -> usize {
        self.depth
    }

    /// Each return address fixes where the next one is, so no word is read that is not one.
    #[inline(always)]
    pub(crate) fn has_shape(self, shape: &StackShape) -> bool {
        // SAFETY: each offset is aligned and under the shape's depth, so the word lies between two open frames.
        let word = |offset: usize| unsafe { ((self.origin + offset) as *const u64).read_volatile() };
        self.depth == shape.depth && shape.returns.iter().all(|&(offset, expected)| word(offset) == expected)
    }
}

/// It is given the caller's program counter, stack pointer and frame pointer.
type Work<'a> = &'a mut dyn FnMut(u64, u64, u64);

/// Runs `work` on another stack. A panic ends `work`, and goes no further.
///
/// # Safety
///
/// `top` must be the end of a spare stack that nothing else uses until this returns.
#[inline(always)]
unsafe fn on_spare_stack(top: usize, mut work: Work<'_>) {
    unsafe extern "C" fn enter(work: *mut c_void, pc: u64, sp: u64, fp: u64) {
        // SAFETY: the pointer is to `work` below, which is borrowed for the call.
        let work = unsafe { &mut *work.cast::<Work<'_>>() };
        let _ = catch_unwind(AssertUnwindSafe(|| work(pc, sp, fp)));
    }

    // SAFETY: the caller vouches for the stack, and `enter` does not unwind.
    unsafe { arch::call_on_stack((&raw mut work).cast(), enter, top) };
}

/// The result of unwinding, in buffers that are kept for the next time.
pub(crate) struct Walk {
    /// An address inside each call, the innermost first.
    pub(crate) calls: Vec<u64>,
    pub(crate) is_whole: bool,
    /// For the caller's own use.
    pub(crate) scratch: Vec<(u64, usize)>,
    depth: usize,
    returns: Vec<(usize, u64)>,
    cache: arch::Cache,
    spare_stack_top: usize,
}

impl Walk {
    fn new() -> Option<Box<Walk>> {
        let pages = os::map_zeros(GUARD_LEN + SPARE_STACK_LEN)?;
        // SAFETY: the pages are new, and nothing uses the first of them.
        unsafe { libc::mprotect(pages.as_ptr().cast(), GUARD_LEN, libc::PROT_NONE) };
        let spare_stack_top = pages.as_ptr().expose_provenance() + GUARD_LEN + SPARE_STACK_LEN;
        let mut walk = None;
        // The unwinder's cache is built on the stack, and is large.
        let mut build = |_, _, _| {
            let (calls, scratch, returns) = Default::default();
            let cache = arch::Cache::new();
            walk = Some(Box::new(Walk { calls, is_whole: false, scratch, depth: 0, returns, cache, spare_stack_top }));
        };
        // SAFETY: the stack has just been mapped, so nothing else uses it.
        unsafe { on_spare_stack(spare_stack_top, &mut build) };
        walk
    }

    pub(crate) fn shape(&self) -> StackShape {
        StackShape { depth: self.depth, returns: self.returns.as_slice().into() }
    }

    /// `pc`, `sp` and `fp` are of a frame inside the stack's origin, which has just made a call.
    fn unwind(&mut self, stack: OwnStack, mut pc: u64, sp: u64, fp: u64) {
        self.calls.clear();
        self.returns.clear();
        self.depth = stack.depth;
        self.is_whole = false;
        let (Some((unwinder, code)), Some(bounds)) = (TABLES.get(), running::own_stack()) else { return };
        let (origin, end) = (stack.origin as u64, (stack.origin + stack.depth) as u64);
        let mut registers = arch::to_framehop(&super::memory::Registers { pc, sp, fp: Some(fp), lr: None }, fp);
        while self.calls.len() < MAX_FRAMES && code.iter().any(|code| code.contains(&pc)) {
            // One step reads a return address and a frame pointer.
            let mut words = [(0, 0); 2];
            let mut read = |address: u64| {
                if address < sp || address >= bounds.end - 7 || !address.is_multiple_of(8) {
                    return Err(());
                }
                // SAFETY: the word is aligned, and in the part of this thread's stack that is in use.
                let word = unsafe { (address as *const u64).read_volatile() };
                words = [(address, word), words[0]];
                Ok(word)
            };
            let Some(address) = FrameAddress::from_return_address(pc) else { return };
            let Ok(Some(caller)) = unwinder.unwind_frame(address, &mut registers, &mut self.cache, &mut read) else {
                return;
            };
            pc = arch::code_address(caller);
            let (callers_sp, _) = arch::from_framehop(&registers);
            if callers_sp > end {
                self.is_whole = true;
                return;
            }
            if callers_sp > origin {
                let is_return =
                    |&(address, word): &(u64, u64)| (origin..end).contains(&address) && arch::code_address(word) == pc;
                let Some((address, word)) = words.into_iter().find(is_return) else { return };
                self.returns.push(((address - origin) as usize, word));
                self.calls.push(pc.wrapping_sub(1));
            }
        }
    }
}

/// Unwinds one thread's own stack. Only that thread uses it.
#[derive(Default)]
pub(crate) struct Walker(Mutex<Option<Box<Walk>>>);

impl Walker {
    /// Called as the thread's first poll begins, so that a waker call has nothing to map.
    pub(crate) fn prepare(&self) {
        let mut walk = crate::sync::lock(&self.0);
        if walk.is_none() {
            *walk = Walk::new();
        }
    }

    /// Unwinds the stack and calls `visit`, both on the spare stack. `None` if that cannot be had.
    #[inline(always)]
    pub(crate) fn walk<T>(&self, stack: OwnStack, visit: impl FnOnce(&mut Walk) -> T) -> Option<T> {
        // This fails only if the allocator uses a waker in the middle of a walk.
        let mut guard = self.0.try_lock().ok()?;
        let walk = guard.as_deref_mut()?;
        let (top, mut visit, mut result) = (walk.spare_stack_top, Some(visit), None);
        let mut work = |pc, sp, fp| {
            walk.unwind(stack, pc, sp, fp);
            result = visit.take().map(|visit| visit(walk));
        };
        // SAFETY: the spare stack is mapped for good, and the lock gives it to this call alone.
        unsafe { on_spare_stack(top, &mut work) };
        result
    }
}
