//! The functions that the loader calls.

use std::arch::naked_asm;
use std::panic::catch_unwind;

// SAFETY: the loader calls each function in this section once, before `main`. This one takes no arguments and never unwinds.
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    let _ = catch_unwind(pollcatch::__preloaded);
}

/// Every shared library calls this hook of gprof's before its constructors, if any object defines it. So we learn of a
/// library with no wrapper around `dlopen`, which would change where that function searches.
// SAFETY: the name is only ever called so, with no arguments. The code passes its return address on, in a tail call.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn __gmon_start__() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rdi, [rsp]", "jmp {}", sym on_library);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("hint 34 // bti c", "mov x0, x30", "b {}", sym on_library);
}

unsafe extern "C" fn on_library(caller: u64) {
    // SAFETY: the caller is the `_init` of an object, which the loader is running on this thread.
    let _ = catch_unwind(|| unsafe { pollcatch::__library_loaded(caller) });
}
