//! Finds the copies of Tokio in the process, by texts that every build of it holds, even a stripped one.

use asprof_sys::objects::{self, Object};
use pollcatch_report::linked;
use std::collections::{BTreeSet, HashSet};
use std::ffi::CString;

/// The places in an object where text may be. Code is left out if the linker has kept it apart.
pub(super) fn texts<'a>(object: &'a Object<'_>) -> impl Iterator<Item = (u64, &'a [u8])> {
    let is_code = |start: u64| object.segments(libc::PT_LOAD, libc::PF_X).any(|code| code.start == start);
    let is_apart = object.constants().any(|(start, _)| !is_code(start));
    object.constants().filter(move |&(start, _)| !is_apart || !is_code(start))
}

pub(super) fn has_tokio(object: &Object<'_>) -> bool {
    texts(object).any(|(_, bytes)| linked::has_tokio(bytes))
}

pub(crate) fn program_has(test: impl Fn(&[u8]) -> bool) -> bool {
    objects::find(|program| Some(texts(program).any(|(_, bytes)| test(bytes)))) == Some(true)
}

pub(super) fn versions(object: &Object<'_>) -> BTreeSet<String> {
    texts(object).flat_map(|(_, bytes)| linked::tokio_versions(bytes)).collect()
}

/// Looks for Tokios whose tables we do not stand in.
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
        let loads = objects::find(|object| Some(object.loads)).unwrap_or(0);
        if std::mem::replace(&mut self.loads, loads) != loads {
            // One at a time, so that the loader's lock is not held for long.
            while let Some(found) =
                objects::find(|object| self.searched.insert(object.path.into()).then(|| unreached(object)))
            {
                self.found.extend(found);
            }
        }
        &self.found
    }
}

fn unreached(object: &Object<'_>) -> Vec<String> {
    let name = || crate::capture::describe(object).name().to_string();
    if super::tables::is_reached(object) {
        // Tokio 0.2 can be linked beside Tokio 1, and has other tables.
        let versions = versions(object);
        let others = versions.iter().filter(|version| versions.len() > 1 && !version.starts_with("1."));
        return others.map(|version| format!("Tokio {version} in {}", name())).collect();
    }
    // Our own object holds a Tokio only for the sake of the program's, and `tasks::stand_in` speaks for that.
    let is_ours =
        object.holds(unreached as *const () as u64) || object.path.to_string_lossy().contains("/libpollcatch");
    (!is_ours && has_tokio(object)).then(name).into_iter().collect()
}
