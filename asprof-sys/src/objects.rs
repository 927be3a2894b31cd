//! The program and its libraries, as the loader has mapped them.
//!
//! A library can be unloaded at any time, so its memory is read inside `dl_iterate_phdr`, which holds the lock that
//! unloading takes. Nothing is allocated or freed in there. An allocator that takes stacks, as heaptrack's does, takes
//! that lock inside one of its own, and would deadlock.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;

/// Where an object was when it was listed.
#[derive(Clone, Debug)]
pub struct Object {
    /// What was added to each address in its file.
    pub bias: u64,
    /// Empty for the program.
    pub path: CString,
    /// Whether it is the program, which is never unloaded.
    pub is_program: bool,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq)]
struct Segment {
    kind: u32,
    flags: u32,
    addresses: Range<u64>,
}

/// An object in the loader's list, for as long as its lock is held.
struct Entry<'a> {
    bias: u64,
    path: &'a CStr,
    is_program: bool,
    changes: Changes,
    headers: &'a [Header],
}

/// How many objects the process has loaded and unloaded so far.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Changes {
    pub loads: u64,
    pub unloads: u64,
}

#[cfg(target_pointer_width = "64")]
type Header = libc::Elf64_Phdr;
#[cfg(not(target_pointer_width = "64"))]
type Header = libc::Elf32_Phdr;

/// Read during each walk, and written during a fork, so that no child starts with the loader's lock held.
static mut WALKS: libc::pthread_rwlock_t = libc::PTHREAD_RWLOCK_INITIALIZER;

/// A walk can be waiting, through the loader's lock, for an allocator that the forking thread has locked already.
const FORK_PATIENCE_SECONDS: u64 = 1;

thread_local!(static HAS_STOPPED_WALKS: Cell<bool> = const { Cell::new(false) });

extern "C" fn before_fork() {
    unsafe extern "C" {
        fn pthread_rwlock_timedwrlock(lock: *mut libc::pthread_rwlock_t, deadline: *const libc::timespec) -> c_int;
    }
    // SAFETY: a zeroed time is valid. The lock is initialised, and is touched only through these calls.
    unsafe {
        let mut deadline: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_REALTIME, &mut deadline);
        deadline.tv_sec = (deadline.tv_sec as u64 + FORK_PATIENCE_SECONDS) as _;
        HAS_STOPPED_WALKS.set(pthread_rwlock_timedwrlock(&raw mut WALKS, &deadline) == 0);
    }
}

extern "C" fn in_parent() {
    if HAS_STOPPED_WALKS.get() {
        // SAFETY: `before_fork` locked it on this thread.
        unsafe { libc::pthread_rwlock_unlock(&raw mut WALKS) };
    }
}

extern "C" fn in_child() {
    // SAFETY: the child has no other thread.
    unsafe { WALKS = libc::PTHREAD_RWLOCK_INITIALIZER };
}

/// Runs `work`, which may take the loader's lock, while other threads wait to fork.
///
/// # Safety
///
/// `work` must not fork.
pub unsafe fn without_forks<T>(work: impl FnOnce() -> T) -> Option<T> {
    struct Unlock;
    impl Drop for Unlock {
        fn drop(&mut self) {
            // SAFETY: this thread has locked it.
            unsafe { libc::pthread_rwlock_unlock(&raw mut WALKS) };
        }
    }
    static WATCH_FORKS: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handlers only take and free the lock, which is initialised.
    let _unlock = unsafe {
        WATCH_FORKS.call_once(|| _ = libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)));
        (libc::pthread_rwlock_rdlock(&raw mut WALKS) == 0).then(|| Unlock)?
    };
    Some(work())
}

/// Visits each object until `visit` gives an answer. The program comes first. `visit` must not allocate, panic or fork.
fn walk<T>(mut visit: impl FnMut(&Entry<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(Entry<'_>) -> bool;

    #[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many headers and a name that is null or a C string.
        // `visit` is the closure below, borrowed for the call.
        unsafe {
            let info = &*info;
            let entry = Entry {
                bias: info.dlpi_addr as u64,
                path: if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) },
                is_program: false,
                changes: Changes { loads: info.dlpi_adds as u64, unloads: info.dlpi_subs as u64 },
                headers: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            };
            (*visit.cast::<Visit<'_>>())(entry).into()
        }
    }

    let (mut answer, mut is_first) = (None, true);
    let mut until_answered: Visit<'_> = &mut |entry| {
        answer = visit(&Entry { is_program: std::mem::take(&mut is_first), ..entry });
        answer.is_some()
    };
    // SAFETY: `each` takes the pointer for what it is, and `visit` does not fork.
    unsafe { without_forks(|| libc::dl_iterate_phdr(Some(each), (&raw mut until_answered).cast())) };
    answer
}

impl Entry<'_> {
    #[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
    fn segments(&self) -> impl Iterator<Item = Segment> {
        self.headers.iter().map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as u64);
            Segment { kind: header.p_type, flags: header.p_flags, addresses: start..start + header.p_memsz as u64 }
        })
    }

    fn loaded_at(&self, address: u64) -> Option<Segment> {
        self.segments().find(|segment| segment.kind == libc::PT_LOAD && segment.addresses.contains(&address))
    }
}

/// The objects that are wanted. They are copied into room that is made beforehand, so this walks at least twice.
fn list(is_wanted: impl Fn(&Entry<'_>) -> bool) -> Vec<Object> {
    let (mut objects, mut paths, mut segments) = (Vec::new(), Vec::new(), Vec::new());
    loop {
        let mut needed = [0; 3];
        let room = [objects.capacity(), paths.capacity(), segments.capacity()];
        let fits = |needed: [usize; 3]| needed.iter().zip(room).all(|(needed, room)| *needed <= room);
        walk(|entry| {
            let path = is_wanted(entry).then(|| entry.path.to_bytes_with_nul())?;
            let [_, path_at, segments_at] = needed;
            needed = [needed[0] + 1, path_at + path.len(), segments_at + entry.headers.len()];
            if fits(needed) {
                objects.push((entry.bias, entry.is_program, path_at, segments_at..needed[2]));
                paths.extend_from_slice(path);
                segments.extend(entry.segments());
            }
            None::<()>
        });
        if fits(needed) {
            let object = |(bias, is_program, path_at, range): (u64, bool, usize, Range<usize>)| {
                let path = CStr::from_bytes_until_nul(&paths[path_at..]).unwrap_or_default().into();
                Object { bias, path, is_program, segments: segments[range].to_vec() }
            };
            return objects.into_iter().map(object).collect();
        }
        let [for_objects, for_paths, for_segments] = needed.map(|needed| 2 * needed);
        (objects, paths, segments) =
            (Vec::with_capacity(for_objects), Vec::with_capacity(for_paths), Vec::with_capacity(for_segments));
    }
}

/// Every object. The program comes first.
pub fn all() -> Vec<Object> {
    list(|_| true)
}

/// The program's own object.
pub fn program() -> Option<Object> {
    list(|entry| entry.is_program).pop()
}

/// The object that this address is in.
pub fn holding(address: u64) -> Option<Object> {
    list(|entry| entry.loaded_at(address).is_some()).pop()
}

/// The loader's counts.
pub fn changes() -> Changes {
    walk(|entry| Some(entry.changes)).unwrap_or_default()
}

impl Object {
    /// The addresses of its segments of this type that have all these flags.
    pub fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<u64>> {
        let wanted = self.segments.iter().filter(move |segment| segment.kind == kind && segment.flags & flags == flags);
        wanted.map(|segment| segment.addresses.clone())
    }

    /// Whether this address is in it.
    pub fn holds(&self, address: u64) -> bool {
        self.segments(libc::PT_LOAD, 0).any(|segment| segment.contains(&address))
    }

    /// Its segments that are readable and never written.
    pub fn constants(&self) -> impl Iterator<Item = Range<u64>> {
        let is_constant =
            |segment: &Range<u64>| !self.segments(libc::PT_LOAD, libc::PF_W).any(|other| other == *segment);
        self.segments(libc::PT_LOAD, libc::PF_R).filter(is_constant)
    }

    /// Keeps it loaded for the life of the process. Returns whether that worked.
    ///
    /// The loader must have begun to run its constructors, or this would run them out of turn.
    pub fn pin(&self) -> bool {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the path is a C string, and RTLD_NOLOAD loads nothing.
        self.is_program || !unsafe { libc::dlopen(self.path.as_ptr(), flags) }.is_null()
    }

    /// Runs `work` with its segments mapped, unless it has been unloaded.
    ///
    /// # Safety
    ///
    /// `work` must not allocate, panic or fork.
    pub unsafe fn while_loaded<T>(&self, mut work: impl FnMut() -> T) -> Option<T> {
        walk(|entry| (*entry.path == *self.path && entry.segments().eq(self.segments.iter().cloned())).then(&mut work))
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
        for (pages, protection) in &self.0 {
            // SAFETY: the pages get back the rights that they had.
            let _ = unsafe { protect(pages, *protection) };
        }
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
