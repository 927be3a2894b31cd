//! What a program's constant data shows that it is linked with. Every build holds these texts, even a stripped one.

use memchr::memmem;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// The minor versions of Tokio 1 whose layout has been read and tested.
const TESTED: RangeInclusive<u32> = 38..=55;

/// The text, which must not stand as such in our own code, where it would be found too.
fn unreversed<const N: usize>(text: &[u8; N]) -> [u8; N] {
    let mut text = *std::hint::black_box(text);
    text.reverse();
    text
}

/// It allocates nothing, so it may run under the loader's lock.
pub fn has_text<const N: usize>(bytes: &[u8], reversed: &[u8; N]) -> bool {
    memmem::find(bytes, &unreversed(reversed)).is_some()
}

/// Whether it can spawn Tokio tasks. This panic message comes with each type of task.
pub fn has_tokio(bytes: &[u8]) -> bool {
    has_text(bytes, b"noitelpmoc retfa dellop eldnaHnioJ")
}

/// Whether it can start a `Catcher`.
pub fn has_pollcatch(bytes: &[u8]) -> bool {
    has_text(bytes, b"hctaw-hctacllop")
}

/// Tokio's versions, from the paths in its panic messages, such as `tokio-1.47.1/src/runtime/task/core.rs`.
pub fn tokio_versions(bytes: &[u8]) -> BTreeSet<String> {
    let version = |at: usize| {
        let name = bytes[..at].rsplit(|&byte| byte == b'/' || !byte.is_ascii_graphic()).next()?;
        let version = str::from_utf8(name).ok()?.rsplit_once("tokio-")?.1;
        version.starts_with(|c: char| c.is_ascii_digit()).then(|| version.to_string())
    };
    memmem::find_iter(bytes, &unreversed(b"/ksat/emitnur/crs/")).filter_map(version).collect()
}

/// Whether the file has the symbols of the functions in a task vtable.
pub fn has_task_symbols(file: &[u8]) -> bool {
    has_text(file, b"tuptuo_daer_yrt51war3ksat4")
}

/// Whether none of these is an older Tokio, whose tasks are known to differ.
pub fn may_be_newer(versions: &BTreeSet<String>) -> bool {
    versions.iter().all(|version| minor(version).is_some_and(|minor| minor >= *TESTED.start()))
}

fn minor(version: &str) -> Option<u32> {
    version.strip_prefix("1.")?.split('.').next()?.parse().ok()
}

/// Fails, with a clause that says why, unless these versions vouch for the layout of the program's tasks.
pub fn check_versions(versions: &BTreeSet<String>) -> Result<(), String> {
    let is_tested = |version: &String| minor(version).is_some_and(|minor| TESTED.contains(&minor));
    let (first, last, has_tested) = (TESTED.start(), TESTED.end(), versions.iter().any(is_tested));
    match versions.iter().find(|version| !is_tested(version) && (version.starts_with("1.") || !has_tested)) {
        Some(version) => Err(format!("its Tokio, {version}, is not among the tested versions, 1.{first} to 1.{last}")),
        None if has_tested => Ok(()),
        None => Err(format!("it does not say which Tokio it has, and only 1.{first} to 1.{last} were tested")),
    }
}
