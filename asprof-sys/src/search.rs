//! Finds the library, and resolves its functions.

use crate::{Library, LoadError};
use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};
use std::error::Error;
use std::ffi::{CStr, CString, OsString, c_int};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use tempfile::TempDir;

const FILE_NAME: &str = "libasyncProfiler.so";

#[cfg(feature = "bundled")]
static BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bundled.so"));
#[cfg(not(feature = "bundled"))]
static BUNDLED: &[u8] = &[];

pub(crate) struct Found {
    pub(crate) library: &'static Library,
    /// It was already mapped.
    pub(crate) shared: bool,
    _unpacked: Option<TempDir>,
}

impl From<&'static Library> for Found {
    fn from(library: &'static Library) -> Found {
        Found { library, shared: false, _unpacked: None }
    }
}

#[derive(Clone)]
pub(crate) struct Places {
    /// The value of `ASPROF_LIB`, or why there is none.
    named: Result<OsString, &'static str>,
    library_path: OsString,
}

static KEPT_PLACES: OnceLock<Places> = OnceLock::new();

/// Reads now the variables that say where the library is and where it is unpacked, for all later loads.
pub fn keep_environment() {
    KEPT_PLACES.get_or_init(Places::from_environment);
    let _ = tempfile::env::override_temp_dir(&std::env::temp_dir());
}

impl Places {
    pub(crate) fn of_this_process() -> Places {
        KEPT_PLACES.get().cloned().unwrap_or_else(Places::from_environment)
    }

    fn from_environment() -> Places {
        // SAFETY: `getauxval` has no preconditions.
        let named = if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
            Err("ignored, because the process is set-uid")
        } else {
            std::env::var_os("ASPROF_LIB").filter(|path| !path.is_empty()).ok_or("not set")
        };
        Places { named, library_path: std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default() }
    }

    pub(crate) fn search(&self) -> Result<Found, LoadError> {
        if let Some(library) = mapped()? {
            return Ok(Found { shared: true, ..library.into() });
        }
        let named = match self.open_named() {
            Ok(library) => return Ok(library.into()),
            Err(reason) => reason,
        };
        let found = open_bundled()
            .or_else(|bundled| self.open_from_system().map(Found::from).map_err(|system| (bundled, system)));
        if found.is_ok() && self.named.is_ok() {
            let _ = writeln!(io::stderr(), "asprof: using another async-profiler, because ASPROF_LIB failed: {named}");
        }
        found.map_err(|(bundled, system)| {
            let fix = if cfg!(target_feature = "crt-static") {
                "A statically linked program cannot load it: link dynamically, as the *-linux-gnu targets do"
            } else {
                "Enable the `bundled` feature, or set ASPROF_LIB to the path of libasyncProfiler.so"
            };
            LoadError(format!(
                "cannot load async-profiler. Tried:\n  a copy already in the process: none\n  ASPROF_LIB: {named}\n  \
                 the bundled copy: {bundled}\n  the system's search path (LD_LIBRARY_PATH, ld.so.cache): {system}\n{fix}"
            ))
        })
    }

    fn open_named(&self) -> Result<&'static Library, String> {
        let path = self.named.as_ref().map_err(|&reason| reason)?;
        // Without a slash, the loader would search for the name.
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        if path.exists() && !path.is_file() {
            return Err(format!("{} is not a file", path.display()));
        }
        open(&path)
    }

    fn open_from_system(&self) -> Result<&'static Library, String> {
        // The loader reads an empty or relative entry from the working directory.
        let in_working_directory = |dir: PathBuf| dir.is_relative() && dir.join(FILE_NAME).exists();
        if !self.library_path.is_empty() && std::env::split_paths(&self.library_path).any(in_working_directory) {
            return Err("not searched, because LD_LIBRARY_PATH leads to a copy under the working directory".into());
        }
        open(Path::new(FILE_NAME))
    }
}

/// A real file comes first. From a memfd the library cannot find its own code, so its stack walker loses its
/// protection against faults.
fn open_bundled() -> Result<Found, String> {
    if BUNDLED.is_empty() {
        return Err("none in this build".into());
    }
    let mut reasons = String::new();
    for parent in [tempfile::env::temp_dir(), "/dev/shm".into()] {
        match open_unpacked(&parent) {
            Ok(found) => return Ok(found),
            Err(reason) => reasons += &format!("in {}: {reason}; ", parent.display()),
        }
    }
    open_from_memory().map(Found::from).map_err(|reason| format!("{reasons}in memory: {reason}"))
}

fn open_unpacked(parent: &Path) -> Result<Found, Box<dyn Error>> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let dir = tempfile::Builder::new().prefix("asprof-").permissions(private).tempdir_in(parent)?;
    let path = dir.path().join(FILE_NAME);
    fs::write(&path, BUNDLED)?;
    let library = open(&path)?;
    Ok(Found { _unpacked: Some(dir), ..library.into() })
}

fn open_from_memory() -> Result<&'static Library, Box<dyn Error>> {
    // SAFETY: the name is a C string. A raw call, because glibc before 2.27 has no wrapper.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"libasyncProfiler.so".as_ptr(), libc::MFD_CLOEXEC) };
    if fd < 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(fd as c_int) };
    file.write_all(BUNDLED)?;
    let library = open(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))?;
    // The loader now knows the library by this name, so the number must never name another file.
    std::mem::forget(file);
    Ok(library)
}

fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: this runs the library's constructors. The path is ours or the operator's, like that of any library
    // that the program links.
    let handle = unsafe { Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| format!("cannot open: {}", error.source().unwrap_or(&error)))?;
    resolve(handle).map_err(|symbol| {
        format!("{} lacks the symbol {symbol}: it is not async-profiler 3.0 or newer", path.display())
    })
}

/// Keeps the library loaded for good, or names the required symbol that it lacks.
fn resolve(handle: Handle) -> Result<&'static Library, &'static str> {
    /// # Safety
    /// `T` must be the function's type.
    unsafe fn function<T: Copy>(handle: &Handle, name: &'static str) -> Result<T, &'static str> {
        // SAFETY: the caller vouches for `T`.
        unsafe { handle.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| name)
    }

    // SAFETY: each field has its function's type in asprof.h, as the workspace's ABI tests check. The pointers
    // outlive the handle because it is never closed.
    let library = unsafe {
        Library {
            init: function(&handle, "asprof_init")?,
            error_str: function(&handle, "asprof_error_str")?,
            execute: function(&handle, "asprof_execute")?,
            get_thread_local_data: function(&handle, "asprof_get_thread_local_data").ok(),
            register_jfr_event: function(&handle, "asprof_register_jfr_event").ok(),
            emit_jfr_event: function(&handle, "asprof_emit_jfr_event").ok(),
        }
    };
    std::mem::forget(handle);
    Ok(Box::leak(Box::new(library)))
}

/// A copy that is already in the process, under any name. This opens no file.
pub(crate) fn mapped() -> Result<Option<&'static Library>, LoadError> {
    for name in mapped_names() {
        let Some(handle) = reopen(&name) else { continue };
        match resolve(handle) {
            Ok(library) => return Ok(Some(library)),
            Err(symbol) if name.to_bytes().ends_with(FILE_NAME.as_bytes()) => {
                return Err(LoadError(format!(
                    "{} is already in this process but lacks the symbol {symbol}, and two copies of async-profiler \
                     break each other. Replace it with version 4.1 or newer",
                    name.to_string_lossy()
                )));
            }
            Err(_) => {}
        }
    }
    Ok(None)
}

fn mapped_names() -> Vec<CString> {
    crate::objects::all().into_iter().map(|object| object.path).filter(|path| !path.is_empty()).collect()
}

fn reopen(name: &CStr) -> Option<Handle> {
    let flags = RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: with RTLD_NOLOAD nothing is loaded or run. Not `dlopen`, which an initialised library hooks to read
    // symbols from disk.
    #[cfg(target_env = "gnu")]
    let raw = unsafe { libc::dlmopen(libc::LM_ID_BASE, name.as_ptr(), flags) };
    // SAFETY: with RTLD_NOLOAD nothing is loaded or run.
    #[cfg(not(target_env = "gnu"))]
    let raw = unsafe { libc::dlopen(name.as_ptr(), flags) };
    // SAFETY: the handle is ours to close.
    (!raw.is_null()).then(|| unsafe { Handle::from_raw(raw) })
}
