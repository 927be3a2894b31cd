//! Raw bindings to the C API of [async-profiler], and the one copy of that library that a process may hold.
//!
//! Most programs want the safe `asprof` crate. This one holds what every version of that crate must share: finding
//! and initialising the library, the locks around it, and the guards for `fork` and `exit`.
//!
//! # Features
//!
//! - `bundled` embeds a pinned release of async-profiler, which is the work of its authors and is licensed under
//!   Apache-2.0. A program built with this feature redistributes it.
//! - `bindgen` generates the types at build time, from the header that `ASPROF_HEADER` names or else from ours.
//!
//! [async-profiler]: https://github.com/async-profiler/async-profiler

#[allow(missing_docs, non_camel_case_types)]
mod bindings {
    #[cfg(feature = "bindgen")]
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
    #[cfg(not(feature = "bindgen"))]
    include!("bindings.rs");
}
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod descriptors;
#[cfg(target_os = "linux")]
mod imports;
#[cfg(target_os = "linux")]
mod library_files;
#[cfg(target_os = "linux")]
mod lifecycle;
mod locks;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod objects;
#[cfg(target_os = "linux")]
mod relro;
#[cfg(target_os = "linux")]
mod search;
#[cfg(target_os = "linux")]
mod shims;
#[cfg(target_os = "linux")]
mod signals;

pub use bindings::*;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use imports::calls;
#[cfg(target_os = "linux")]
pub use library_files::failed_writes;
#[cfg(target_os = "linux")]
pub use lifecycle::recovers_from_faults;
pub use locks::{Closed, CommandLock, RegistryLock, closed};
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use search::keep_environment;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use shims::{before_command, call_before_exit, set_events_only};
#[cfg(target_os = "linux")]
pub use signals::{lend_sigtrap, without_signals};

use std::ffi::c_char;
use std::fmt;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

/// The library's functions. It is never unloaded, so they stay valid.
#[derive(Debug)]
#[non_exhaustive]
pub struct Library {
    /// `asprof_init`. [`load`] has called it.
    pub init: unsafe extern "C" fn(),
    /// `asprof_error_str`.
    pub error_str: unsafe extern "C" fn(asprof_error_t) -> *const c_char,
    /// `asprof_execute`. It is not thread-safe: hold a [`CommandLock`].
    pub execute: unsafe extern "C" fn(*const c_char, asprof_writer_t) -> asprof_error_t,
    /// `asprof_get_thread_local_data`, from 4.0.
    pub get_thread_local_data: asprof_get_thread_local_data_t,
    /// `asprof_register_jfr_event`, from 4.1. It must not race with process exit: hold a [`RegistryLock`].
    pub register_jfr_event: asprof_register_jfr_event_t,
    /// `asprof_emit_jfr_event`, from 4.1.
    pub emit_jfr_event: asprof_emit_jfr_event_t,
}

/// Why [`load`] failed. It lists each place that was tried, and the fix.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

const UNSEARCHED: *mut Library = ptr::dangling_mut();

/// [`UNSEARCHED`], null for "none", or a leaked `Library`.
static CURRENT: AtomicPtr<Library> =
    AtomicPtr::new(if cfg!(target_os = "linux") { UNSEARCHED } else { ptr::null_mut() });

static RECORDING: AtomicBool = AtomicBool::new(false);
/// The library was mapped by someone else, who may record without our knowledge.
static SHARED: AtomicBool = AtomicBool::new(false);

/// Whether a recording is running, or may be because someone else loaded the library.
#[inline]
pub fn is_recording() -> bool {
    current().is_some() && (RECORDING.load(Ordering::Relaxed) || SHARED.load(Ordering::Relaxed))
}

/// Finds and initialises the library, once. A failure can be retried.
///
/// The places, in order: a copy already mapped in the process; the file that `ASPROF_LIB` names, unless the process
/// is set-uid; the bundled copy; the system's search path.
///
/// Initialising is permanent. The library chains SIGSEGV, takes SIGIO unless the program handles it, and hooks
/// `pthread_create`, `pthread_exit` and `dlopen`. It is kept from the program's SIGTRAP, `strtok` and `errno`.
///
/// # Errors
///
/// If no copy could be loaded. The message lists each place that was tried.
pub fn load() -> Result<&'static Library, LoadError> {
    #[cfg(target_os = "linux")]
    return lifecycle::load();
    #[cfg(not(target_os = "linux"))]
    Err(LoadError(format!("async-profiler is supported on Linux only, not on {}", std::env::consts::OS)))
}

/// The library, if [`load`] has succeeded or a copy was mapped before the first call of this function.
///
/// That copy may not be initialised. This opens no file, and after its first call costs a load and a branch. In a
/// forked child it returns `None`.
#[inline]
pub fn current() -> Option<&'static Library> {
    let library = CURRENT.load(Ordering::Acquire);
    if library.is_null() {
        return None;
    }
    #[cfg(target_os = "linux")]
    if library == UNSEARCHED {
        return lifecycle::adopt();
    }
    // SAFETY: any other value came from `Box::leak`, and was published with release ordering.
    Some(unsafe { &*library })
}
