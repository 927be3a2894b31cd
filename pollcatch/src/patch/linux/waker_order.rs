//! Proves the order of a waker vtable's functions, by calling Tokio's on a fake task.
//!
//! The compiler may reorder a `RawWakerVTable`'s fields, and under `run` it was not our compiler that built the program.

use pollcatch_tokio_abi::layout::{NOTIFIED, REF_ONE, RUNNING, STATE};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Zeros, with a task's size and alignment. Its vtable is a pointer to more of its own zeros.
#[repr(C, align(128))]
struct FakeTask([AtomicU64; 64]);

/// Whether the vtable's functions are `clone`, `wake`, `wake_by_ref` and `drop`, in that order.
///
/// # Safety
///
/// It must be the waker vtable of the tasks of a Tokio whose layout we know.
pub(super) unsafe fn is_in_order(vtable: u64) -> bool {
    // A task that is running, and has references to spare, is neither scheduled nor freed. Only its state changes.
    const BEFORE: u64 = 8 * REF_ONE + RUNNING;
    let expected = [BEFORE + REF_ONE, (BEFORE | NOTIFIED) - REF_ONE, BEFORE | NOTIFIED, BEFORE - REF_ONE];
    let task = FakeTask([const { AtomicU64::new(0) }; 64]);
    let state = &task.0[STATE as usize / 8];
    let zeros = task.0[32..].as_ptr().expose_provenance() as u64;
    task.0[pollcatch_tokio_abi::layout::VTABLE as usize / 8].store(zeros, SeqCst);
    expected.into_iter().enumerate().all(|(index, after)| {
        state.store(BEFORE, SeqCst);
        // SAFETY: by the caller's promise, each function takes a pointer to a header and touches only what a header has.
        // `clone` returns two words in registers, which may be ignored.
        unsafe { (vtable as *const unsafe fn(*const FakeTask)).add(index).read_volatile()(&task) };
        state.load(SeqCst) == after
    })
}
