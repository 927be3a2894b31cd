//! Tells a call that a signal has interrupted, and that the thread has taken up again, from a new call at the same place.
//!
//! The kernel saves a thread's registers below its stack pointer to run a handler. They stay there afterwards, above
//! whatever the handler has left.

use super::{arch, memory};
use crate::capture::Call;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Room for the largest set of vector registers, and for a handler's first frames.
const DEPTH: usize = 16 << 10;

impl Call {
    /// `None` if no signal is known to have interrupted this call, or an earlier one here. Otherwise a number that
    /// changes with each further signal, unless its handler leaves the very same bytes.
    pub(crate) fn interruption(&self) -> Option<u64> {
        // A timed wait goes on under this number after a signal that has no handler, such as SIGSTOP.
        if self.number == libc::SYS_restart_syscall {
            return Some(crate::clock::now().0);
        }
        let below: [u8; DEPTH] = memory::read_array(self.sp.checked_sub(DEPTH as u64)?)?;
        let words: &[[u8; 8]] = below.as_chunks().0;
        let word = |index: usize| u64::from_ne_bytes(words[index]);
        // Either the kernel has stepped back to make the call again, or the call has failed.
        let is_saved_sp = |&index: &usize| {
            let (result, pc) = (word(index - arch::SAVED_RESULT_TO_SP) as i64, word(index + 1));
            let is_restarted = pc.wrapping_add(arch::SYSTEM_CALL.len() as u64) == self.pc;
            word(index) == self.sp && (is_restarted || (pc == self.pc && result == -i64::from(libc::EINTR)))
        };
        let saved = (arch::SAVED_RESULT_TO_SP..words.len() - 1).rfind(is_saved_sp)?;
        let mut hasher = DefaultHasher::new();
        words[..saved].hash(&mut hasher);
        Some(hasher.finish())
    }
}
