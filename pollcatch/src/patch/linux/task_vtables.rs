//! Finds every task vtable of the program, and puts our hooks in them.

use super::vtables::{PATCHED_OBJECT, open, replace, scan};
use super::{copies, task_hooks};
use crate::environment;
use asprof_sys::objects::{self, Object};
use pollcatch_tokio_abi::layout::{self, FUNCTIONS, POLL, SHUTDOWN, TRY_READ_OUTPUT, VTABLE_LEN, is_task_vtable};
use pollcatch_tokio_abi::linked;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The address of the tasks' waker vtable, if a task of our own has shown it.
pub(super) static WAKER_VTABLE: AtomicU64 = AtomicU64::new(0);

/// A jump table holds addresses of code too, but they lead into the middle of a function.
fn is_inside_function(address: u64) -> bool {
    unsafe extern "C" {
        fn _Unwind_FindEnclosingFunction(after: *mut c_void) -> *mut c_void;
    }
    // SAFETY: it only looks the address up in the unwind tables. Before GCC 12, it takes the loader's lock for that.
    let start =
        unsafe { objects::without_forks(|| _Unwind_FindEnclosingFunction((address + 1) as *mut c_void) as u64) };
    start.is_some_and(|start| start != 0 && start != address)
}

/// The object's task vtables.
///
/// # Safety
///
/// The object must stay loaded meanwhile.
unsafe fn find(object: &Object) -> Vec<u64> {
    // SAFETY: the caller's promise.
    unsafe {
        scan(object, VTABLE_LEN, |word, is_code| is_task_vtable(word, is_code) && !is_inside_function(word(POLL)))
    }
}

/// Patches the vtables, and puts them back as they were unless `confirm` then passes.
///
/// # Safety
///
/// They must be task vtables with the layout that we know, in an object that is never unloaded. With `has_locations`,
/// they must have spawn locations of this compiler's.
unsafe fn patch(
    vtables: &[u64],
    has_locations: bool,
    confirm: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    let mut words = Vec::new();
    for (index, hook) in task_hooks::hooks() {
        words.extend(vtables.iter().map(|vtable| (vtable + 8 * index as u64, hook)));
    }
    // SAFETY: the caller's promise. Each hook can find its original before it is put in a vtable.
    unsafe {
        task_hooks::remember(vtables, has_locations);
        let before = replace(&words)?;
        if let Err(reason) = confirm() {
            let _ = replace(&before);
            return Err(reason);
        }
    }
    PATCHED_OBJECT.store(vtables.first().copied().unwrap_or(0), Relaxed);
    Ok(())
}

pub(in crate::patch) fn patch_task_vtables() -> Result<(), String> {
    #[cfg(feature = "tokio")]
    if !task_hooks::is_preloaded() {
        return by_probe();
    }
    by_inspection()
}

/// For the Tokio that we were built with, whose layout can be checked.
#[cfg(feature = "tokio")]
fn by_probe() -> Result<(), String> {
    let work = || {
        let prober = super::probe::Prober::new()?;
        let ours = objects::holding(by_probe as *const () as u64);
        // SAFETY: loading async-profiler has made sure that the object with this code is never unloaded.
        let vtables = ours.map(|ours| unsafe { find(&ours) }).unwrap_or_default();
        WAKER_VTABLE.store(prober.check(&vtables)?, Relaxed);
        // SAFETY: the layout has just been checked, spawn locations included if this build has them.
        unsafe { patch(&vtables, cfg!(tokio_unstable), || prober.confirm()) }
    };
    let thread = asprof::spawn_without_signals("pollcatch-probe", work).map_err(|error| error.to_string())?;
    thread.join().unwrap_or_else(|_| Err("the check of Tokio's layout panicked".into()))
}

/// Whether the object's symbols show one of these vtables to be in order, and none to be out of order.
///
/// # Safety
///
/// Each must be the address of a task vtable's worth of readable words.
unsafe fn is_order_proved(vtables: &[u64], object: &Object) -> bool {
    let Some(image) = open(object) else { return false };
    let functions = image.find_functions(&["3raw"], layout::index_of);
    let indexes: HashMap<u64, usize> =
        functions.iter().map(|(range, index)| (object.bias + range.start, *index)).collect();
    let mut is_proved = false;
    for &vtable in vtables {
        // SAFETY: the caller's promise.
        let words = unsafe { (vtable as *const [u64; FUNCTIONS]).read_volatile() };
        let named = words.map(|word| indexes.get(&word).copied());
        if named.iter().enumerate().any(|(index, named)| named.is_some_and(|named| named != index)) {
            return false;
        }
        is_proved |= [POLL, TRY_READ_OUTPUT, SHUTDOWN].iter().all(|&index| named[index].is_some());
    }
    is_proved
}

/// For a program whose Tokio we cannot spawn on. Its version, its symbols or the user have to vouch for its layout.
fn by_inspection() -> Result<(), String> {
    let Some(object) = copies::chosen() else { return Ok(()) };
    // SAFETY: that object is never unloaded.
    let vtables = unsafe { find(&object) };
    let versions = copies::versions(&object);
    if let Err(reason) = linked::check_versions(&versions) {
        // SAFETY: `find` gave the vtables.
        let is_proved = linked::may_be_newer(&versions) && unsafe { is_order_proved(&vtables, &object) };
        if !is_proved && !environment::switch("POLLCATCH_ANY_TOKIO", false) {
            return Err(reason);
        }
    }
    if vtables.is_empty() {
        return Err("no task vtable has the shape that we know".into());
    }
    // SAFETY: they are in that object, have the shape of task vtables, and their order has just been vouched for.
    unsafe { patch(&vtables, false, || Ok(())) }
}
