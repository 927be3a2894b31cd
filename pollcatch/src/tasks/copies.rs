//! Finds the copies of Tokio in the process, by texts that every build of it holds, even a stripped one.

use asprof_sys::objects::{self, Object};
use memchr::memmem;
use std::collections::{BTreeSet, HashSet};
use std::ffi::CString;
use std::ops::RangeInclusive;

/// The minor versions of Tokio 1 whose layout has been read and tested.
pub(super) const TESTED: RangeInclusive<u32> = 38..=55;

/// The text, which must not stand as such in our own code, where it would be found too.
fn unreversed(text: &[u8]) -> Vec<u8> {
    std::hint::black_box(text).iter().rev().copied().collect()
}

/// The places in an object where text may be. Code is left out if the linker has kept it apart.
pub(super) fn texts<'a>(object: &'a Object<'_>) -> impl Iterator<Item = (u64, &'a [u8])> {
    let is_code = |start: u64| object.segments(libc::PT_LOAD, libc::PF_X).any(|code| code.start == start);
    let is_apart = object.constants().any(|(start, _)| !is_code(start));
    object.constants().filter(move |&(start, _)| !is_apart || !is_code(start))
}

pub(super) fn has_text(object: &Object<'_>, reversed: &[u8]) -> bool {
    let text = unreversed(reversed);
    texts(object).any(|(_, bytes)| memmem::find(bytes, &text).is_some())
}

/// Whether the object can spawn Tokio tasks. This panic message comes with each type of task.
pub(super) fn has_tokio(object: &Object<'_>) -> bool {
    has_text(object, b"noitelpmoc retfa dellop eldnaHnioJ")
}

/// Tokio's versions, from the paths in its panic messages, such as `tokio-1.47.1/src/runtime/task/core.rs`.
pub(super) fn versions(object: &Object<'_>) -> BTreeSet<String> {
    let folder = unreversed(b"/ksat/emitnur/crs/");
    let version = |before: &[u8]| {
        let name = before.rsplit(|&byte| byte == b'/' || !byte.is_ascii_graphic()).next()?;
        let version = str::from_utf8(name).ok()?.rsplit_once("tokio-")?.1;
        version.starts_with(|c: char| c.is_ascii_digit()).then(|| version.to_string())
    };
    let found = texts(object).flat_map(|(_, bytes)| memmem::find_iter(bytes, &folder).map(|at| &bytes[..at]));
    found.filter_map(version).collect()
}

pub(super) fn is_tested(version: &str) -> bool {
    let minor = version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
    minor.is_some_and(|minor| TESTED.contains(&minor))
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
    let is_ours = object.holds(unreached as *const () as u64);
    (!is_ours && has_tokio(object)).then(name).into_iter().collect()
}
