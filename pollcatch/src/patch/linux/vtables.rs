//! Searches an object's constants for vtables, and writes to them.

use crate::{capture, environment};
use asprof_sys::objects::{Object, Writable};
use pollcatch_stacks::symbols::{Access, DebugFiles, Image};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// An address in the object whose task vtables are patched, or 0.
pub(super) static PATCHED_OBJECT: AtomicU64 = AtomicU64::new(0);

pub(super) fn is_patched(object: &Object) -> bool {
    object.holds(PATCHED_OBJECT.load(Relaxed))
}

/// The places in an object where text may be. Code is left out if the linker has kept it apart.
pub(super) fn texts(object: &Object) -> impl Iterator<Item = Range<u64>> {
    let is_code = |place: &Range<u64>| object.segments(libc::PT_LOAD, libc::PF_X).any(|code| code == *place);
    let is_apart = object.constants().any(|place| !is_code(&place));
    object.constants().filter(move |place| !is_apart || !is_code(place))
}

/// The places in an object where constants that hold addresses may be.
fn places(object: &Object) -> Vec<Range<u64>> {
    let mut places: Vec<Range<u64>> = object.segments(libc::PT_GNU_RELRO, 0).collect();
    if places.is_empty() {
        places.extend(object.segments(libc::PT_LOAD, libc::PF_R | libc::PF_W));
    }
    // A program that is not position-independent needs no relocation, so it keeps them among its other constants.
    if object.bias == 0 {
        places.extend(texts(object));
    }
    // A linker may round the first kind up past the end of its segment.
    let readable = || object.segments(libc::PT_LOAD, libc::PF_R);
    let within = |place: &Range<u64>, segment: Range<u64>| place.start.max(segment.start)..place.end.min(segment.end);
    places
        .iter()
        .flat_map(|place| readable().map(|segment| within(place, segment)))
        .filter(|part| !part.is_empty())
        .collect()
}

/// The addresses in the object at which `len` words pass the test. That gets the words, and which addresses are code.
///
/// # Safety
///
/// The object must stay loaded meanwhile.
pub(super) unsafe fn scan(
    object: &Object,
    len: usize,
    test: impl Fn(&dyn Fn(usize) -> u64, &dyn Fn(u64) -> bool) -> bool,
) -> Vec<u64> {
    let code: Vec<Range<u64>> = object.segments(libc::PT_LOAD, libc::PF_X).collect();
    let is_code = |address: u64| code.iter().any(|segment| segment.contains(&address));
    let starts = |place: Range<u64>| {
        (place.start.next_multiple_of(8)..(place.end + 1).saturating_sub(8 * len as u64)).step_by(8)
    };
    let passes = |&start: &u64| {
        // SAFETY: the word is aligned, and in a readable segment of an object that stays loaded.
        let word = |index: usize| unsafe { (start as *const u64).add(index.min(len - 1)).read_volatile() };
        is_code(word(0)) && test(&word, &is_code)
    };
    places(object).into_iter().flat_map(starts).filter(passes).collect()
}

/// Puts each value at its address, or none if any page is refused. Returns the same for what was there before.
///
/// # Safety
///
/// Each address must hold a pointer to a function, in an object that is never unloaded. Its value must be a function
/// that can take that one's place at any moment.
pub(super) unsafe fn replace(words: &[(u64, u64)]) -> Result<Vec<(u64, u64)>, String> {
    let addresses: Vec<u64> = words.iter().map(|&(address, _)| address).collect();
    // SAFETY: the caller's promise. Each write is one aligned word, so other threads may be calling through it.
    unsafe {
        let _writable = Writable::at(&addresses)
            .map_err(|error| format!("the system refused a write to Tokio's vtables ({error})"))?;
        let swap =
            |&(address, value): &(u64, u64)| (address, AtomicU64::from_ptr(address as *mut u64).swap(value, SeqCst));
        Ok(words.iter().map(swap).collect())
    }
}

/// The file with the object's symbols: its own or, if that is stripped, one that `POLLCATCH_DEBUG` names.
pub(super) fn open(object: &Object) -> Option<Image> {
    let own = open_own_file(object);
    let Some(paths) =
        environment::variable("POLLCATCH_DEBUG").filter(|_| !own.as_ref().is_some_and(Image::has_symbols))
    else {
        return own;
    };
    let files = DebugFiles::new(&std::env::split_paths(&paths).collect::<Vec<_>>());
    let build_id = capture::describe(object).build_id;
    let given = files.given_for(&build_id).filter(|_| !build_id.is_empty());
    given.and_then(|path| Image::open(path, Access::Copied).ok()).filter(|image| *image.build_id == *build_id).or(own)
}

/// `None` if the file has been replaced by another build's.
fn open_own_file(object: &Object) -> Option<Image> {
    let image = if object.is_program {
        Image::open(Path::new("/proc/self/exe"), Access::InPlace)
    } else {
        Image::open(Path::new(OsStr::from_bytes(object.path.to_bytes())), Access::Copied)
    };
    let build_id = capture::describe(object).build_id;
    // Without a build id, only the kernel's own link can vouch for the file. With `ld.so PROGRAM`, that leads to the loader.
    let is_vouched = |image: &Image| *image.build_id == *build_id && (object.is_program || !build_id.is_empty());
    image.ok().filter(is_vouched)
}
