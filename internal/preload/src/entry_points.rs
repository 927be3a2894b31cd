//! The functions that the loader calls.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{UnwindSafe, catch_unwind};

// SAFETY: the loader calls each function in this section once, before `main`. This one takes no arguments and never unwinds.
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    enter(pollcatch::__preloaded);
}

/// Our first allocation can make the program's allocator load a library, whose constructors then come here too.
fn enter(work: impl FnOnce() + UnwindSafe) {
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    if !IS_INSIDE.replace(true) {
        let _ = catch_unwind(work);
        IS_INSIDE.set(false);
    }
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
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // A library that does not need the C library can start before that has set this. Such a library has no Tokio.
    // SAFETY: the word is aligned and always mapped, and the read follows no pointer.
    if unsafe { (&raw const environ).read_volatile() }.is_null() {
        return;
    }
    // SAFETY: the caller is the `_init` of an object, which the loader is running on this thread.
    enter(|| unsafe { pollcatch::__library_loaded(caller) });
}
