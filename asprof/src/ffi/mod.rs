//! Every call into C. Nothing outside this module is unsafe.

mod counter;
#[cfg_attr(not(target_os = "linux"), path = "os_unsupported.rs")]
pub(crate) mod os;

pub use counter::SampleMark;
pub(crate) use counter::restart_counters;

use crate::error::UPGRADE;
use crate::{Error, ErrorKind};
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The most bytes in a custom event.
pub const MAX_EVENT_LEN: usize = asprof_sys::ASPROF_MAX_JFR_EVENT_LENGTH as usize;

#[cold]
pub(crate) fn too_long() -> Error {
    Error::invalid("an event holds at most 2048 bytes, of which a span takes 8; shorten or split the payload")
}

/// Proof that the library is mapped. It may not be initialised, which counters and events do not need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Library(&'static asprof_sys::Library);

/// What the command under way has written. The writer callback has no user data to carry it.
static OUTPUT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

fn output() -> MutexGuard<'static, Vec<u8>> {
    OUTPUT.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn collect_output(bytes: *const c_char, len: usize) {
    if !bytes.is_null() {
        // SAFETY: the library passes `len` readable bytes, which are copied before returning.
        output().extend_from_slice(unsafe { std::slice::from_raw_parts(bytes.cast::<u8>(), len) });
    }
}

impl Library {
    pub(crate) fn load() -> Result<Library, Error> {
        let library =
            asprof_sys::load().map_err(|error| Error::new(ErrorKind::NotLoaded, error.to_string()).caused_by(error))?;
        counter::prepare();
        Ok(Library(library))
    }

    /// The library, if it was loaded or was mapped before the first call.
    #[inline]
    pub(crate) fn current() -> Option<Library> {
        asprof_sys::current().map(Library)
    }

    /// Whether the signal has no handler but the library's.
    pub(crate) fn may_take(self, signal: i32) -> bool {
        os::is_signal_free(self.0.execute as usize, signal)
    }

    /// Some commands crash the library. Callers pass only what `Options` and `Command` have checked, or what the
    /// caller of `execute_unchecked` vouches for.
    pub(crate) fn execute(self, _commands: &asprof_sys::CommandLock, command: &str) -> Result<String, Error> {
        let command = CString::new(command).map_err(|_| Error::invalid("a command cannot hold a NUL byte"))?;
        #[cfg(target_os = "linux")]
        asprof_sys::before_command(&command);
        // SAFETY: the guard serialises commands, this one is a checked C string, and the callback only copies.
        let status = unsafe { (self.0.execute)(command.as_ptr(), Some(collect_output)) };
        let text = std::mem::take(&mut *output());
        self.check(status)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    pub(crate) fn register(self, name: &CStr) -> Result<i32, Error> {
        let (Some(register), Some(_)) = (self.0.register_jfr_event, self.0.emit_jfr_event) else {
            return Err(no_user_events());
        };
        let _registry = asprof_sys::RegistryLock::take()?;
        // SAFETY: the name is a C string, which the library copies. The guard keeps exit from freeing its table.
        match unsafe { register(name.as_ptr()) } {
            ..0 => Err(Error::new(ErrorKind::Library, format!("async-profiler could not register the event {name:?}"))),
            key => Ok(key),
        }
    }

    #[inline]
    pub(crate) fn emit(self, key: i32, data: &[u8]) -> Result<(), Error> {
        if data.len() > MAX_EVENT_LEN {
            return Err(too_long());
        }
        if asprof_sys::closed() == Some(asprof_sys::Closed::Forked) {
            return Err(asprof_sys::Closed::Forked.into());
        }
        let emit = self.0.emit_jfr_event.ok_or_else(no_user_events)?;
        // SAFETY: the library accepts any key, reads only `data`, and allows this call from any thread at any time.
        self.check(counter::uncounted(self, || unsafe { emit(key, data.as_ptr(), data.len()) }))
    }

    #[inline]
    fn check(self, status: asprof_sys::asprof_error_t) -> Result<(), Error> {
        if status.is_null() { Ok(()) } else { Err(self.describe(status)) }
    }

    #[cold]
    fn describe(self, status: asprof_sys::asprof_error_t) -> Error {
        // SAFETY: `status` came from the library, which returns null or a C string. It is copied at once.
        let text = unsafe { (self.0.error_str)(status).as_ref().map(|text| CStr::from_ptr(text).to_string_lossy()) };
        Error::new(ErrorKind::Library, format!("async-profiler: {}", text.as_deref().unwrap_or("unknown error")))
    }
}

#[cold]
fn no_user_events() -> Error {
    Error::new(ErrorKind::Unsupported, format!("user events need async-profiler 4.1 or newer; {UPGRADE}"))
}
