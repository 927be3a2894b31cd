//! Finds the copies of Tokio in the process, by texts that every build of it holds, even a stripped one.

use super::vtables::{is_patched, texts};
use asprof_sys::objects::{self, Object};
use pollcatch_tokio_abi::linked;
use std::collections::{BTreeSet, HashSet};
use std::ffi::CString;
use std::ops::Range;
use std::sync::OnceLock;

/// # Safety
///
/// The object must stay loaded while the bytes are used.
unsafe fn text_bytes(object: &Object) -> impl Iterator<Item = &[u8]> {
    // SAFETY: each segment is mapped and readable, by the caller's promise, and is not writable.
    texts(object).map(|Range { start, end }| unsafe { std::slice::from_raw_parts(start as _, (end - start) as usize) })
}

/// `None` if the object has been unloaded.
fn has_tokio(object: &Object) -> Option<bool> {
    // SAFETY: it is held loaded, and the search allocates nothing.
    unsafe { object.while_loaded(|| text_bytes(object).any(linked::has_tokio)) }
}

/// The object whose Tokio we patch, if that is a library. It is pinned.
static CHOSEN_LIBRARY: OnceLock<Object> = OnceLock::new();

/// An object that has a Tokio, and that is never unloaded.
pub(crate) struct TokioCopy(Object);

impl TokioCopy {
    pub(crate) fn in_program() -> Option<TokioCopy> {
        objects::program().map(TokioCopy).filter(|copy| copy.has(linked::has_tokio))
    }

    /// Of the library that holds this address. If it has a Tokio and `is_wanted` agrees, this pins it.
    ///
    /// # Safety
    ///
    /// The loader must be running that library's constructors on this thread.
    pub(crate) unsafe fn in_library(address: u64, is_wanted: impl FnOnce() -> bool) -> Option<TokioCopy> {
        let object = objects::holding(address).filter(|object| !object.is_program && !is_ours(object))?;
        // Rust's standard library calls this and few others do, which spares reading the constants of most libraries.
        // SAFETY: a library is not unloaded during its constructors.
        let is_rust = unsafe { asprof_sys::calls(&object, c"__cxa_thread_atexit_impl") };
        (is_rust && has_tokio(&object)? && is_wanted() && object.pin()).then_some(TokioCopy(object))
    }

    pub(crate) fn has(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        // SAFETY: the object is never unloaded.
        unsafe { text_bytes(&self.0) }.any(test)
    }

    pub(crate) fn name(&self) -> String {
        crate::capture::describe(&self.0).name().into()
    }

    /// Makes it the one that [`chosen`] gives.
    pub(crate) fn choose(&self) {
        if !self.0.is_program {
            CHOSEN_LIBRARY.get_or_init(|| self.0.clone());
        }
    }

    /// Has its calls of `exit`, and the program's, call this first.
    pub(crate) fn call_before_exit(&self, callback: fn()) {
        for object in objects::program().iter().chain([&self.0]) {
            // SAFETY: neither is ever unloaded.
            unsafe { asprof_sys::call_before_exit(object, callback) };
        }
    }
}

/// The object to patch where we have no Tokio of our own. It is never unloaded.
pub(super) fn chosen() -> Option<Object> {
    CHOSEN_LIBRARY.get().cloned().or_else(|| Some(TokioCopy::in_program()?.0))
}

/// Our own object holds a Tokio only for the sake of the program's.
fn is_ours(object: &Object) -> bool {
    object.holds(is_ours as *const () as u64) || object.path.to_string_lossy().contains("/libpollcatch")
}

/// The Tokios in the program, the chosen library, or the object that holds this code. Any other object has none.
pub(super) fn versions(object: &Object) -> BTreeSet<String> {
    let is_chosen = CHOSEN_LIBRARY.get().is_some_and(|chosen| chosen.bias == object.bias);
    if !(object.is_program || is_chosen || object.holds(versions as *const () as u64)) {
        return BTreeSet::new();
    }
    // SAFETY: none of those can be unloaded while this runs.
    unsafe { text_bytes(object) }.flat_map(linked::tokio_versions).collect()
}

/// Looks for Tokios whose vtables we do not patch.
#[derive(Default)]
pub(crate) struct Unreached {
    loads: u64,
    /// The objects that have been searched, by path. A program can load one again and again.
    searched: HashSet<CString>,
    found: Vec<String>,
}

impl Unreached {
    /// Names each that has been in the process at some call. It is quick unless a library is new.
    pub(crate) fn find(&mut self) -> &[String] {
        let loads = objects::changes().loads;
        if std::mem::replace(&mut self.loads, loads) != loads {
            for object in objects::all() {
                if !self.searched.contains(&object.path)
                    && let Some(found) = unreached(&object)
                {
                    self.found.extend(found);
                    self.searched.insert(object.path);
                }
            }
        }
        &self.found
    }
}

/// `None` if the object has been unloaded.
fn unreached(object: &Object) -> Option<Vec<String>> {
    let name = || crate::capture::describe(object).name().to_string();
    if is_patched(object) {
        // Tokio 0.2 can be linked beside Tokio 1, and has other vtables.
        let versions = versions(object);
        let others = versions.iter().filter(|version| versions.len() > 1 && !version.starts_with("1."));
        return Some(others.map(|version| format!("Tokio {version} in {}", name())).collect());
    }
    Some(if !is_ours(object) && has_tokio(object)? { vec![name()] } else { Vec::new() })
}
