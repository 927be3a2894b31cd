//! Closes the import tables that the library opens.
//!
//! To hook an object's imports, the library makes their pages writable, and leaves them so. That undoes RELRO for the whole
//! process. It writes each object's hooks once, so the pages can be closed again. Only its `nativemem` and `nativelock`
//! tracers write there later, and it believes that the pages are still open.

use crate::imports::Imports;
use crate::objects;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// The library hooks no more objects than this.
const MAX_OBJECTS: usize = 2048;

/// The start and the end of each run of pages that the library has opened. A fault handler reads them.
static OPENED: [[AtomicUsize; 2]; MAX_OBJECTS] = [const { [const { AtomicUsize::new(0) }; 2] }; MAX_OBJECTS];
static OPENED_COUNT: AtomicUsize = AtomicUsize::new(0);
/// How many of those have been closed.
static CLOSED_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether a tracer has been asked for. It may write at any `dlopen` from then on, so the pages stay open.
static IS_TRACING: AtomicBool = AtomicBool::new(false);

/// How many objects had been unloaded when the first of the runs that are still open was opened.
static UNLOADS: AtomicU64 = AtomicU64::new(0);

fn unloads() -> u64 {
    unsafe extern "C" fn first(object: *mut libc::dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the pointer is to `count` below.
        unsafe { *count.cast::<u64>() = (*object).dlpi_subs };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback writes only to `count`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

unsafe extern "C" fn mprotect(start: *mut c_void, len: usize, rights: c_int) -> c_int {
    if OPENED_COUNT.load(Relaxed) == CLOSED_COUNT.load(Relaxed) {
        UNLOADS.store(unloads(), Relaxed);
    }
    if rights == libc::PROT_READ | libc::PROT_WRITE
        && let Some([first, end]) = OPENED.get(OPENED_COUNT.fetch_add(1, Relaxed))
    {
        first.store(start.addr(), Relaxed);
        end.store(start.addr() + len, Release);
    }
    // SAFETY: the caller keeps to `mprotect`'s terms.
    unsafe { libc::mprotect(start, len, rights) }
}

/// Notes from now on which pages the library opens.
pub(crate) fn watch(library: &Imports) {
    // SAFETY: it has the type and the meaning of the function that it replaces.
    unsafe { library.redirect(c"mprotect", mprotect as *const () as usize) };
}

fn opened(from: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let all = OPENED.iter().take(OPENED_COUNT.load(Relaxed)).skip(from);
    all.map(|[first, end]| (end.load(Acquire), first.load(Relaxed))).map(|(end, first)| first..end)
}

/// Gives these rights to the pages of the objects' RELRO segments that the library has opened, from this run on.
fn protect(from: usize, rights: c_int) {
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    for object in objects::all() {
        for relro in object.segments(libc::PT_GNU_RELRO, 0) {
            // The loader rounds both ends down.
            let (first, end) = (relro.start as usize / page * page, relro.end as usize / page * page);
            for pages in opened(from).map(|pages| pages.start.max(first)..pages.end.min(end)) {
                if !pages.is_empty() {
                    // After an unload, these may be the pages of a new object, which the loader is still relocating.
                    let is_safe = || rights & libc::PROT_WRITE != 0 || unloads() == UNLOADS.load(Relaxed);
                    // SAFETY: the object is held loaded, and the calls allocate nothing. The pages get the rights that the
                    // loader gave them, or more.
                    unsafe {
                        object.while_loaded(|| {
                            is_safe() && libc::mprotect(pages.start as *mut c_void, pages.len(), rights) == 0
                        })
                    };
                }
            }
        }
    }
}

/// Closes the pages that the library has opened since the last call. The library must not be hooking an object meanwhile.
pub(crate) fn close() {
    let count = OPENED_COUNT.load(Relaxed);
    let closed = CLOSED_COUNT.swap(count, Relaxed);
    if closed < count && !IS_TRACING.load(Relaxed) {
        protect(closed, libc::PROT_READ);
    }
}

/// Opens the pages again, for good, if this command may start a tracer.
pub(crate) fn before_command(command: &CStr) {
    let is_tracer = |item: &[u8]| {
        let value = item.strip_prefix(b"event=").unwrap_or(item);
        value == b"all" || value.starts_with(b"nativemem") || value.starts_with(b"nativelock")
    };
    if command.to_bytes().split(|&byte| byte == b',').any(is_tracer) && !IS_TRACING.swap(true, Relaxed) {
        protect(0, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// For a fault in the library's code. Opens the pages if it is a write to some that we closed, and returns whether it was.
///
/// That happens if other code in the process calls the library itself, and starts a tracer.
pub(crate) fn reopen_after_fault(address: usize) -> bool {
    let Some(pages) = opened(0).find(|pages| pages.contains(&address)) else { return false };
    IS_TRACING.store(true, Relaxed);
    // SAFETY: the library itself gave these pages these rights.
    unsafe { libc::mprotect(pages.start as *mut c_void, pages.len(), libc::PROT_READ | libc::PROT_WRITE) == 0 }
}
