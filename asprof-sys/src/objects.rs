//! The program and its libraries, as the loader has mapped them.
//!
//! A library can be unloaded at any time. So an [`Object`] lives only inside `dl_iterate_phdr`, which holds the lock
//! that unloading takes.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

/// One object, for as long as the loader's lock is held.
#[derive(Debug)]
pub struct Object<'a> {
    /// What was added to each address in its file.
    pub bias: u64,
    /// Empty for the program.
    pub path: &'a CStr,
    /// Whether it is the program, which is never unloaded.
    pub is_program: bool,
    /// How many objects the process has loaded so far.
    pub loads: u64,
    /// How many it has unloaded.
    pub unloads: u64,
    headers: &'a [Header],
}

#[cfg(target_pointer_width = "64")]
type Header = libc::Elf64_Phdr;
#[cfg(not(target_pointer_width = "64"))]
type Header = libc::Elf32_Phdr;

/// Read during each walk, and written during a fork, so that no child starts with the loader's lock held.
static mut WALKS: libc::pthread_rwlock_t = libc::PTHREAD_RWLOCK_INITIALIZER;

extern "C" fn before_fork() {
    // SAFETY: the lock is initialised, and is touched only through these calls.
    unsafe { libc::pthread_rwlock_wrlock(&raw mut WALKS) };
}

extern "C" fn in_parent() {
    // SAFETY: `before_fork` locked it on this thread.
    unsafe { libc::pthread_rwlock_unlock(&raw mut WALKS) };
}

extern "C" fn in_child() {
    // SAFETY: the child has no other thread.
    unsafe { WALKS = libc::PTHREAD_RWLOCK_INITIALIZER };
}

/// Visits each object until `visit` gives an answer. The program comes first. `visit` must not panic or fork.
pub fn find<T>(mut visit: impl FnMut(&Object<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(Object<'_>) -> bool;

    #[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many headers and a name that is null or a C string.
        // `visit` is the closure below, borrowed for the call.
        unsafe {
            let info = &*info;
            let object = Object {
                bias: info.dlpi_addr as u64,
                path: if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) },
                is_program: false,
                loads: info.dlpi_adds as u64,
                unloads: info.dlpi_subs as u64,
                headers: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            };
            (*visit.cast::<Visit<'_>>())(object).into()
        }
    }

    let (mut answer, mut is_first) = (None, true);
    let mut until_answered: Visit<'_> = &mut |object| {
        answer = visit(&Object { is_program: std::mem::take(&mut is_first), ..object });
        answer.is_some()
    };
    static WATCH_FORKS: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handlers only take and free the lock, which is initialised. `each` takes the pointer for what it is.
    unsafe {
        WATCH_FORKS.call_once(|| _ = libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)));
        (libc::pthread_rwlock_rdlock(&raw mut WALKS) == 0).then_some(())?;
        libc::dl_iterate_phdr(Some(each), (&raw mut until_answered).cast());
        libc::pthread_rwlock_unlock(&raw mut WALKS);
    }
    answer
}

impl Object<'_> {
    /// The addresses of its segments of this type that have all these flags.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
    pub fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<u64>> {
        let wanted = self.headers.iter().filter(move |header| header.p_type == kind && header.p_flags & flags == flags);
        wanted
            .map(|header| (self.bias.wrapping_add(header.p_vaddr as u64), header.p_memsz as u64))
            .map(|(start, len)| start..start + len)
    }

    /// Whether this address is in it.
    pub fn holds(&self, address: u64) -> bool {
        self.segments(libc::PT_LOAD, 0).any(|segment| segment.contains(&address))
    }

    /// Its segments that are readable and never written, each with its address.
    pub fn constants(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let is_constant =
            |segment: &Range<u64>| !self.segments(libc::PT_LOAD, libc::PF_W).any(|other| other == *segment);
        self.segments(libc::PT_LOAD, libc::PF_R).filter(is_constant).map(|Range { start, end }| {
            // SAFETY: the segment is mapped and readable while the loader's lock is held, and is not writable.
            (start, unsafe { std::slice::from_raw_parts(start as *const u8, (end - start) as usize) })
        })
    }
}

/// Pages that are writable until this is dropped, and then have the protection that they had.
#[derive(Debug)]
pub struct Writable(Vec<(Range<u64>, c_int)>);

impl Writable {
    /// Makes the pages of all these addresses writable, or of none.
    ///
    /// # Errors
    ///
    /// If `/proc/self/maps` cannot be read or lacks an address, or if the kernel refuses.
    ///
    /// # Safety
    ///
    /// The pages must stay mapped while the result lives.
    pub unsafe fn at(addresses: &[u64]) -> std::io::Result<Writable> {
        // Only the kernel knows: async-profiler opens pages that an object's headers say are read-only.
        let maps = std::fs::read("/proc/self/maps")?;
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let (mut opened, mut found) = (Writable(Vec::new()), 0);
        for (mapping, protection) in String::from_utf8_lossy(&maps).lines().filter_map(mapping) {
            let inside = || addresses.iter().filter(|address| mapping.contains(address));
            found += inside().count();
            let Some((first, last)) = inside().min().zip(inside().max()) else { continue };
            let pages = first / page * page..(last / page + 1) * page;
            if protection & libc::PROT_WRITE == 0 {
                // SAFETY: the pages lose no right.
                unsafe { protect(&pages, protection | libc::PROT_WRITE) }?;
                opened.0.push((pages, protection));
            }
        }
        if found >= addresses.len() { Ok(opened) } else { Err(std::io::ErrorKind::NotFound.into()) }
    }
}

impl Drop for Writable {
    fn drop(&mut self) {
        // SAFETY: the pages get back the rights that they had.
        self.0.iter().for_each(|(pages, protection)| _ = unsafe { protect(pages, *protection) });
    }
}

/// From a line of `/proc/self/maps`.
fn mapping(line: &str) -> Option<(Range<u64>, c_int)> {
    let (addresses, rights) = line.split_once(' ')?;
    let (start, end) = addresses.split_once('-')?;
    let granted = rights.bytes().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
    let protection = granted.filter(|&(letter, _)| letter != b'-').map(|(_, right)| right).sum();
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, protection))
}

/// # Safety
///
/// The pages must keep every right that something relies on.
unsafe fn protect(pages: &Range<u64>, protection: c_int) -> std::io::Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::mprotect(pages.start as *mut c_void, (pages.end - pages.start) as usize, protection) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}
