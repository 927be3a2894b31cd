//! Finds every task table of the program, and puts our functions in them.

use super::layout::{POLL, SHUTDOWN, TABLE_LEN, TRY_READ_OUTPUT, is_table};
use super::{copies, stand_in};
use asprof_sys::objects::{self, Object, Writable};
use pollcatch_report::linked;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// An address in the object whose tables are stood in, or 0.
static REACHED: AtomicU64 = AtomicU64::new(0);

/// The address of the wakers' table, if a task of our own has shown it.
static WAKERS: AtomicU64 = AtomicU64::new(0);

pub(super) fn is_reached(object: &Object) -> bool {
    object.holds(REACHED.load(Relaxed))
}

/// The places in an object where constants that hold addresses may be.
fn places(object: &Object) -> Vec<Range<u64>> {
    let mut places: Vec<Range<u64>> = object.segments(libc::PT_GNU_RELRO, 0).collect();
    if places.is_empty() {
        places.extend(object.segments(libc::PT_LOAD, libc::PF_R | libc::PF_W));
    }
    // A program that is not position-independent needs no relocation, so it keeps them among its other constants.
    if object.bias == 0 {
        places.extend(copies::texts(object));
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

/// The object's task tables.
///
/// # Safety
///
/// The object must stay loaded meanwhile.
unsafe fn find(object: &Object) -> Vec<u64> {
    // SAFETY: the caller's promise.
    unsafe { scan(object, TABLE_LEN, |word, is_code| is_table(word, is_code) && !is_inside_function(word(POLL))) }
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
            .map_err(|error| format!("the system refused a write to Tokio's tables ({error})"))?;
        let swap =
            |&(address, value): &(u64, u64)| (address, AtomicU64::from_ptr(address as *mut u64).swap(value, SeqCst));
        Ok(words.iter().map(swap).collect())
    }
}

/// Stands in the tables, and steps out again unless `confirm` then passes.
///
/// # Safety
///
/// They must be task tables with the layout that we know, in an object that is never unloaded. With `has_locations`,
/// they must have spawn locations of this compiler's.
unsafe fn enter(
    tables: &[u64],
    has_locations: bool,
    confirm: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    // SAFETY: the caller's promise. Each stand-in can find its original before it is put in a table.
    unsafe {
        stand_in::remember(tables, has_locations);
        let functions = [POLL, TRY_READ_OUTPUT, SHUTDOWN].into_iter().zip(stand_in::functions());
        let words = functions
            .flat_map(|(place, function)| tables.iter().map(move |table| (table + 8 * place as u64, function)));
        let before = replace(&words.collect::<Vec<_>>())?;
        confirm().inspect_err(|_| _ = replace(&before))?;
    }
    REACHED.store(tables.first().copied().unwrap_or(0), Relaxed);
    Ok(())
}

pub(super) fn take_over() -> Result<(), String> {
    #[cfg(feature = "tokio")]
    if !super::IS_PRELOADED.load(Relaxed) {
        return by_probe();
    }
    by_version()
}

/// Stands in the wakers' table too. The task tables must have been taken over.
pub(super) fn take_over_wakers() -> Result<(), String> {
    let reached = Some(REACHED.load(Relaxed)).filter(|&table| table != 0).ok_or("the program has no Tokio tasks")?;
    let table = Some(WAKERS.load(Relaxed)).filter(|&table| table != 0).or_else(super::waker_table::find);
    let table = table.ok_or("Tokio's waker table could not be found with certainty, as in some stripped programs")?;
    let is_beside = objects::holding(reached).is_some_and(|object| object.holds(table));
    (is_beside && super::waker::is_in_order())
        .then_some(())
        .ok_or("this build's wakers have a layout that we do not know")?;
    // SAFETY: the table is Tokio's, in the object whose task tables are stood in, and its order has just been checked.
    unsafe { super::waker::stand_in(table) }
}

/// For the Tokio that we were built with, whose layout can be checked.
#[cfg(feature = "tokio")]
fn by_probe() -> Result<(), String> {
    let work = || {
        let (prober, ours) = (super::probe::Prober::new()?, objects::holding(take_over as *const () as u64));
        // SAFETY: loading async-profiler has made sure that the object with this code is never unloaded.
        let tables = ours.map(|ours| unsafe { find(&ours) }).unwrap_or_default();
        WAKERS.store(prober.check(&tables)?, Relaxed);
        // SAFETY: the layout has just been checked, spawn locations included if this build has them.
        unsafe { enter(&tables, cfg!(tokio_unstable), || prober.confirm()) }
    };
    let thread = asprof::spawn_without_signals("pollcatch-probe", work).map_err(|error| error.to_string())?;
    thread.join().unwrap_or_else(|_| Err("the check of Tokio's layout panicked".into()))
}

/// For a program whose Tokio we cannot spawn on. Its version has to vouch for its layout.
fn by_version() -> Result<(), String> {
    let Some(program) = objects::program().filter(|_| copies::program_has(linked::has_tokio)) else { return Ok(()) };
    linked::check_versions(&copies::versions(&program))?;
    // SAFETY: the program is never unloaded.
    let tables = Some(unsafe { find(&program) });
    let tables = tables.filter(|tables| !tables.is_empty()).ok_or("no task table has the shape that we know")?;
    // SAFETY: they are in the program, and have the shape that each tested version has with its fields in order.
    unsafe { enter(&tables, false, || Ok(())) }
}
