//! Finds the copies of Tokio in the process, by texts that every build of it holds, even a stripped one.

use super::vtables::{is_patched, texts};
use asprof_sys::objects::{self, Object};
use pollcatch_tokio_abi::linked;
use std::collections::{BTreeSet, HashSet};
use std::ffi::CString;
use std::ops::Range;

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

pub(crate) fn program_has(test: impl Fn(&[u8]) -> bool) -> bool {
    // SAFETY: the program is never unloaded.
    objects::program().is_some_and(|program| unsafe { text_bytes(&program) }.any(test))
}

/// The Tokios in the program, or in the object that holds this code. Any other object has none.
pub(super) fn versions(object: &Object) -> BTreeSet<String> {
    let stays = object.is_program || object.holds(versions as *const () as u64);
    if !stays {
        return BTreeSet::new();
    }
    // SAFETY: neither of those can be unloaded while this runs.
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
    // Our own object holds a Tokio only for the sake of the program's, and `hook_tasks` speaks for that.
    let is_ours =
        object.holds(unreached as *const () as u64) || object.path.to_string_lossy().contains("/libpollcatch");
    Some(if !is_ours && has_tokio(object)? { vec![name()] } else { Vec::new() })
}
