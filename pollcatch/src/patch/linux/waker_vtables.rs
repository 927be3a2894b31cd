//! Finds the waker vtables, and puts our hooks in them.

use super::task_vtables::WAKER_VTABLE;
use super::vtables::{PATCHED_OBJECT, open, replace, scan};
use super::waker_hooks::{self, MAX_PATCHED, PATCHED, Patched, Wakee, WakerVtable};
use super::waker_order::is_in_order;
use crate::hot_path::sites::CLONERS;
use crate::sync::lock;
use crate::{capture, os};
use asprof_sys::objects::{self, Object};
use pollcatch_stacks::symbols::Image;
use pollcatch_tokio_abi::{layout, names};
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{RawWakerVTable, Waker};

/// The functions of the waker that futures-rs makes of an `Arc`, in the order of a vtable.
const ARC_WAKER: [&str; 4] = ["clone_arc_raw", "wake_arc_raw", "wake_by_ref_arc_raw", "drop_arc_raw"];
/// The modules that have such functions: that of `FuturesUnordered`, and the one that `Shared` and older versions use.
const ARC_WAKER_MODULES: [&str; 2] =
    ["futures_util::stream::futures_unordered::task::waker_ref::", "futures_task::waker::"];
/// The indexes that are kept for the vtables of `block_on`, which are met later.
const RESERVED_FOR_ROOTS: usize = 8;

/// How many of `PATCHED` are in use. It is locked while a vtable is patched.
static PATCHED_COUNT: Mutex<usize> = Mutex::new(0);

/// # Safety
///
/// It must be a waker vtable, in order.
unsafe fn read(vtable: u64) -> WakerVtable {
    // SAFETY: the caller's promise.
    unsafe { (vtable as *const WakerVtable).read_volatile() }
}

/// Patches those that are not patched already, using no index from `limit` on. Returns whether there was room for all.
///
/// # Safety
///
/// Each must be a waker vtable with this wakee, in order, in an object that is never unloaded.
unsafe fn patch(vtables: &[u64], wakee: Wakee, limit: usize) -> Result<bool, String> {
    let mut count = lock(&PATCHED_COUNT);
    let (mut writes, mut has_room) = (Vec::new(), true);
    for &vtable in vtables {
        // SAFETY: the caller's promise.
        let original = unsafe { read(vtable) };
        if (0..*count).any(|index| waker_hooks::hooks(index).words() == original.words()) {
            continue;
        }
        // The compiler can make several copies of one vtable.
        let is_copy = |known: &Patched| known.original.words() == original.words();
        let known = PATCHED[..*count].iter().position(|known| known.get().is_some_and(is_copy));
        if known.is_none() && *count >= limit {
            has_room = false;
            continue;
        }
        let index = known.unwrap_or(*count);
        if known.is_none() {
            PATCHED[index].get_or_init(|| Patched { original, wakee, has_arc_count: false.into() });
            *count += 1;
        }
        // `clone` goes last, so that no clone is counted whose drop is not.
        let hooks = waker_hooks::hooks(index).words().into_iter().enumerate().rev();
        writes.extend(hooks.map(|(place, hook)| (vtable + 8 * place as u64, hook)));
    }
    if !writes.is_empty() {
        // SAFETY: the caller's promise. Each hook does all that its original does, and that is stored already.
        unsafe { replace(&writes) }?;
    }
    Ok(has_room)
}

/// The tasks' waker vtable, in a program where we have no task of our own to ask. `None` unless just one of these fits.
fn find_tasks_vtable(candidates: &[u64], object: &Object, image: Option<&Image>) -> Option<u64> {
    /// Optimised, the waker's `clone` has about 40 bytes.
    const CLONE_LEN: usize = 64;
    let named = image.and_then(|image| image.only_object(&layout::WAKER_VTABLE));
    let fits = |&&vtable: &&u64| {
        if let Some(offset) = named {
            return object.bias + offset == vtable;
        }
        let clone = u64::from_ne_bytes(os::read_array_somehow(vtable).unwrap_or_default());
        let code = os::read_array_somehow::<CLONE_LEN>(clone);
        cfg!(target_arch = "x86_64") && code.is_some_and(|code| layout::clones_a_task(&code, clone, vtable))
    };
    match candidates.iter().filter(fits).collect::<Vec<_>>()[..] {
        [&vtable] => Some(vtable),
        _ => None,
    }
}

/// The vtables of which all four functions have the names of futures-rs's, and whether that accounts for each `wake`.
///
/// # Safety
///
/// Each candidate must be four readable words.
unsafe fn find_childrens_vtables(candidates: &[u64], object: &Object, image: &Image) -> (Vec<u64>, bool) {
    let place_in_vtable = |path: &str| {
        let name = ARC_WAKER_MODULES.iter().find_map(|module| path.strip_prefix(module))?;
        ARC_WAKER.iter().position(|known| *known == name)
    };
    let functions = image.find_functions(&["_arc_raw"], place_in_vtable);
    let places: HashMap<u64, usize> =
        functions.iter().map(|(range, place)| (object.bias + range.start, *place)).collect();
    let (mut vtables, mut is_complete) = (Vec::new(), true);
    for &candidate in candidates {
        // SAFETY: the caller's promise.
        let words = unsafe { (candidate as *const [u64; 4]).read_volatile() };
        let is_named = |place: usize| places.get(&words[place]) == Some(&place);
        if (0..ARC_WAKER.len()).all(is_named) {
            vtables.push(candidate);
        } else if is_named(1) && is_named(2) {
            is_complete = false;
        }
    }
    (vtables, is_complete)
}

/// The task vtables must have been patched. Returns whether the children of every `FuturesUnordered` are watched.
pub(in crate::patch) fn patch_waker_vtables() -> Result<bool, String> {
    let patched = PATCHED_OBJECT.load(Relaxed);
    let object = objects::holding(patched).ok_or("the program has no Tokio tasks")?;
    let image = open(&object);
    // SAFETY: an object whose task vtables are patched is never unloaded.
    let candidates = unsafe { scan(&object, 4, |word, is_code| (0..4).all(|place| is_code(word(place)))) };
    let probed = Some(WAKER_VTABLE.load(Relaxed)).filter(|&vtable| vtable != 0);
    let tasks = probed.or_else(|| find_tasks_vtable(&candidates, &object, image.as_ref()));
    let tasks = tasks
        .ok_or("Tokio's waker could not be found with certainty in this stripped program; record with `run --debug`")?;
    // SAFETY: it is the vtable of the tasks whose own vtables have passed their checks.
    if !object.holds(tasks) || !unsafe { is_in_order(tasks) } {
        return Err("this build's wakers have a layout that we do not know".into());
    }

    let cloners =
        image.as_ref().map(|image| image.find_functions(&names::CLONER_WORDS, names::cloner)).unwrap_or_default();
    let loaded =
        |(range, cloner): (std::ops::Range<u64>, _)| (object.bias + range.start..object.bias + range.end, cloner);
    CLONERS.get_or_init(|| cloners.into_iter().map(loaded).collect());
    // SAFETY: the order of this vtable has just been proved, and all of an object's waker vtables are of one type. The
    // names of a child's functions say what its data is. `scan` gave the candidates.
    unsafe {
        capture::prepare_own_unwinding(read(tasks).words()[0]);
        patch(&[tasks], Wakee::Task, MAX_PATCHED)?;
        let Some(image) = image.filter(Image::has_symbols) else { return Ok(false) };
        let (children, is_complete) = find_childrens_vtables(&candidates, &object, &image);
        Ok(patch(&children, Wakee::Child, MAX_PATCHED - RESERVED_FOR_ROOTS) == Ok(true) && is_complete)
    }
}

/// Patches the vtable of this waker and that of its clones, which can be another copy. Returns whether both are patched.
fn hook_like(waker: &Waker, wakee: Wakee) -> bool {
    let address = |vtable: &RawWakerVTable| std::ptr::from_ref(vtable).expose_provenance() as u64;
    // Until the tasks' vtable has been patched, no vtable's order is known.
    if PATCHED[0].get().is_none() {
        return false;
    }
    let vtables = [address(waker.vtable()), address(waker.clone().vtable())];
    let object = objects::holding(PATCHED_OBJECT.load(Relaxed));
    // SAFETY: they are waker vtables, in the object whose order has been proved and that is never unloaded. The callers
    // know what the data is.
    object.is_some_and(|object| vtables.iter().all(|&vtable| object.holds(vtable)))
        && unsafe { patch(&vtables, wakee, MAX_PATCHED) } == Ok(true)
}

/// Watches the waker that `block_on` gave to its future. Returns that future's key, unless its awaits cannot be watched.
#[cfg(feature = "tokio")]
pub(crate) fn hook_root(waker: &Waker) -> Option<crate::hot_path::records::TaskKey> {
    if !hook_like(waker, Wakee::Root) {
        return None;
    }
    crate::hot_path::records::TaskKey::root(waker.data().addr() as u64)
}

/// Watches the wakers of one type of ours. They must be made with `Waker::from` of an `Arc`. Returns whether that worked.
pub(crate) fn hook_own_child(waker: &Waker) -> bool {
    hook_like(waker, Wakee::Child)
}
