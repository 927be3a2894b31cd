pub const ASPROF_MAX_JFR_EVENT_LENGTH: u32 = 2048;
pub type asprof_error_t = *const ::core::ffi::c_char;
pub type asprof_writer_t = ::core::option::Option<
    unsafe extern "C" fn(buf: *const ::core::ffi::c_char, size: usize),
>;
pub type asprof_init_t = ::core::option::Option<unsafe extern "C" fn()>;
pub type asprof_error_str_t = ::core::option::Option<
    unsafe extern "C" fn(err: asprof_error_t) -> *const ::core::ffi::c_char,
>;
pub type asprof_execute_t = ::core::option::Option<
    unsafe extern "C" fn(
        command: *const ::core::ffi::c_char,
        output_callback: asprof_writer_t,
    ) -> asprof_error_t,
>;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct asprof_thread_local_data {
    pub sample_counter: u64,
}
pub type asprof_get_thread_local_data_t = ::core::option::Option<
    unsafe extern "C" fn() -> *mut asprof_thread_local_data,
>;
pub type asprof_jfr_event_key = ::core::ffi::c_int;
pub type asprof_register_jfr_event_t = ::core::option::Option<
    unsafe extern "C" fn(name: *const ::core::ffi::c_char) -> asprof_jfr_event_key,
>;
pub type asprof_emit_jfr_event_t = ::core::option::Option<
    unsafe extern "C" fn(
        type_: asprof_jfr_event_key,
        data: *const u8,
        len: usize,
    ) -> asprof_error_t,
>;
