//! The Rust declarations against the C compiler's reading of the header.

use asprof_sys::*;
use std::ffi::{c_char, c_int};

#[link(name = "abi_probe", kind = "static")]
unsafe extern "C" {
    safe static abi_probe: [usize; 7];
}

#[test]
fn layouts_and_constants_match_the_header() {
    let rust = [
        size_of::<asprof_thread_local_data>(),
        align_of::<asprof_thread_local_data>(),
        std::mem::offset_of!(asprof_thread_local_data, sample_counter),
        size_of::<asprof_jfr_event_key>(),
        size_of::<asprof_error_t>(),
        size_of::<asprof_writer_t>(),
        ASPROF_MAX_JFR_EVENT_LENGTH as usize,
    ];
    assert_eq!(rust, abi_probe);
}

/// The same signatures that `abi_probe.c` asserts of the header. This compiles only if Rust's agree.
#[allow(dead_code, reason = "older compilers miss its use in an unnamed constant")]
type Signatures = (
    Option<unsafe extern "C" fn()>,
    Option<unsafe extern "C" fn(*const c_char) -> *const c_char>,
    Option<unsafe extern "C" fn(*const c_char, Option<unsafe extern "C" fn(*const c_char, usize)>) -> *const c_char>,
    Option<unsafe extern "C" fn() -> *mut asprof_thread_local_data>,
    Option<unsafe extern "C" fn(*const c_char) -> c_int>,
    Option<unsafe extern "C" fn(c_int, *const u8, usize) -> *const c_char>,
);

const _: fn(&Library) -> Signatures = |library| {
    let required: (asprof_init_t, asprof_error_str_t, asprof_execute_t) =
        (Some(library.init), Some(library.error_str), Some(library.execute));
    (
        required.0,
        required.1,
        required.2,
        library.get_thread_local_data,
        library.register_jfr_event,
        library.emit_jfr_event,
    )
};
