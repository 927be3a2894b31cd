//! The calling thread's own stack. It is unwound once, and from then on known by comparing its return addresses in place.

use super::{arch, running};
use std::ffi::{c_int, c_void};

/// The most frames that are kept, and compared.
const MAX_FRAMES: usize = 256;

/// The part of the calling thread's stack from the function that made this up to some outer frame.
#[derive(Clone, Copy)]
pub(crate) struct Frames {
    origin: usize,
    depth: usize,
    /// It is of one thread.
    _local: std::marker::PhantomData<*const ()>,
}

/// The return addresses in some frames, the innermost first, each after its offset from their origin.
pub(crate) struct Shape {
    depth: usize,
    returns: Box<[(usize, u64)]>,
    pub(crate) is_whole: bool,
}

impl Frames {
    /// `None` unless both this frame and `base` are on the thread's own stack, and not a coroutine's.
    #[inline(always)]
    pub(crate) fn up_to(base: usize) -> Option<Frames> {
        let (origin, stack) = (crate::os::stack_position() & !7, running::own_stack()?);
        let is_inside = stack.start <= origin as u64 && origin < base && (base as u64) < stack.end;
        is_inside.then(|| Frames { origin, depth: base - origin, _local: std::marker::PhantomData })
    }

    #[inline(always)]
    pub(crate) fn depth(self) -> usize {
        self.depth
    }

    /// `offset` must be a multiple of 8 that is less than the depth.
    #[inline(always)]
    fn word(self, offset: usize) -> u64 {
        // SAFETY: the word is aligned, and in this thread's stack between two addresses that have been in use.
        unsafe { ((self.origin + offset) as *const u64).read_volatile() }
    }

    /// Each return address fixes where the next one is, so no word is read that is not one.
    #[inline(always)]
    pub(crate) fn have(self, shape: &Shape) -> bool {
        self.depth == shape.depth && shape.returns.iter().all(|&(offset, word)| self.word(offset) == word)
    }

    /// It must be called from the function that made these frames.
    #[cold]
    pub(crate) fn unwind(self) -> Shape {
        struct Walk {
            frames: Frames,
            /// Where the last frame began, from the origin.
            floor: usize,
            returns: Vec<(usize, u64)>,
            is_whole: bool,
        }

        unsafe extern "C" {
            fn _Unwind_Backtrace(
                visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
                walk: *mut c_void,
            ) -> c_int;
            fn _Unwind_GetIP(context: *mut c_void) -> usize;
            fn _Unwind_GetCFA(context: *mut c_void) -> usize;
        }

        unsafe extern "C" fn visit(context: *mut c_void, walk: *mut c_void) -> c_int {
            const GO_ON: c_int = 0;
            const STOP: c_int = 5;
            // SAFETY: the unwinder passes a valid context, and `walk` is the value below, borrowed for the call.
            let (walk, returns_to, sp) =
                unsafe { (&mut *walk.cast::<Walk>(), _Unwind_GetIP(context) as u64, _Unwind_GetCFA(context)) };
            let Some(top) = sp.checked_sub(walk.frames.origin).filter(|&top| top > 0) else { return GO_ON };
            walk.is_whole = top > walk.frames.depth;
            if walk.is_whole || walk.returns.len() >= MAX_FRAMES {
                return STOP;
            }
            // The callee saved it at or near the top of its frame, by architecture.
            let mut offsets =
                (std::mem::replace(&mut walk.floor, top).div_ceil(8)..top / 8).rev().map(|index| index * 8);
            let found = offsets.find(|&offset| arch::code_address(walk.frames.word(offset)) == returns_to);
            walk.returns.extend(found.map(|offset| (offset, walk.frames.word(offset))));
            if found.is_some() { GO_ON } else { STOP }
        }

        let mut walk = Walk { frames: self, floor: 0, returns: Vec::new(), is_whole: false };
        // SAFETY: `visit` takes the pointer for what it is, and does not unwind.
        unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
        Shape { depth: self.depth, returns: walk.returns.into(), is_whole: walk.is_whole }
    }
}

impl Shape {
    /// An address inside each call, the innermost first.
    pub(crate) fn calls(&self) -> impl Iterator<Item = u64> {
        self.returns.iter().map(|&(_, word)| arch::code_address(word).wrapping_sub(1))
    }
}
