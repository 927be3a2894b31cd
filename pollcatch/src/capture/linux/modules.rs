//! The program and its libraries, as the loader has mapped them.
//!
//! A library can be unloaded at any time. So its memory is read only inside `dl_iterate_phdr`, which holds the lock
//! that unloading takes.

use crate::capture::trace::number_module;
use pollcatch_report::Module;
use pollcatch_report::symbols::hex;
use std::ffi::{CStr, c_int, c_void};
use std::ops::{Deref, Range};
use std::sync::Arc;

/// One object, for as long as the loader's lock is held.
struct Mapped<'a>(&'a libc::dl_phdr_info);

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

/// Visits each object until `visit` gives an answer. The program comes first.
fn find_mapped<T>(mut visit: impl FnMut(&Mapped<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Mapped<'_>) -> bool;

    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the closure below, borrowed for the call.
        unsafe { (*visit.cast::<Visit<'_>>())(&Mapped(&*info)).into() }
    }

    let mut answer = None;
    let mut until_answered: Visit<'_> = &mut |mapped| {
        answer = visit(mapped);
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

impl Mapped<'_> {
    fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<u64>> {
        // SAFETY: the loader's description has that many headers.
        let headers = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        let wanted = headers.iter().filter(move |header| header.p_type == kind && header.p_flags & flags == flags);
        wanted
            .map(|header| (self.0.dlpi_addr.wrapping_add(header.p_vaddr), header.p_memsz))
            .map(|(start, len)| start..start + len)
    }

    /// The addresses from this one to the end of its readable segment.
    fn readable_from(&self, address: u64) -> Option<Range<u64>> {
        self.segments(libc::PT_LOAD, libc::PF_R)
            .find(|segment| segment.contains(&address))
            .map(|segment| address..segment.end)
    }

    /// Up to `len` bytes.
    fn copy(&self, address: u64, len: u64) -> Option<Vec<u8>> {
        let range = self.readable_from(address)?;
        let mut bytes = vec![0; len.min(range.end - address) as usize];
        // SAFETY: the source is mapped and readable while the lock is held. A slot that the loader binds meanwhile may
        // be torn, which only fails a check.
        unsafe { libc::memcpy(bytes.as_mut_ptr().cast(), address as *const c_void, bytes.len()) };
        Some(bytes)
    }

    fn build_id(&self) -> Option<String> {
        self.segments(libc::PT_NOTE, 0).find_map(|notes| {
            let notes = self.copy(notes.start, notes.end - notes.start)?;
            // A note is its name's size, its own size, its type, and its name.
            let at = notes.windows(8).position(|window| window == b"\x03\0\0\0GNU\0")?;
            let len = u32::from_ne_bytes(*notes.get(at.checked_sub(4)?..)?.first_chunk()?);
            notes.get(at + 8..)?.get(..len as usize).map(hex)
        })
    }

    fn describe(&self, is_program: bool) -> Module {
        // SAFETY: the name is null or a C string.
        let name = unsafe { self.0.dlpi_name.as_ref().map(|name| CStr::from_ptr(name).to_string_lossy()) };
        let path = match std::fs::read_link("/proc/self/exe").ok().filter(|_| is_program) {
            Some(path) => path.to_string_lossy().trim_end_matches(" (deleted)").into(),
            None => name.unwrap_or_default().as_ref().into(),
        };
        Module { path, build_id: self.build_id().unwrap_or_default().into(), is_program, root: Arc::default() }
    }

    /// The bytes from `address` to the end of its segment, or to `end`.
    fn table(&self, address: u64, end: u64, is_program: bool) -> Option<Table> {
        let len = self.readable_from(address)?.end.min(end).checked_sub(address)?;
        let is_constant = !self.segments(libc::PT_LOAD, libc::PF_W).any(|segment| segment.contains(&address));
        let bytes = if is_program && is_constant {
            // SAFETY: the program is never unloaded, and this segment is never written.
            Bytes::Mapped(unsafe { std::slice::from_raw_parts(address as *const u8, len as usize) })
        } else {
            Bytes::Copied(self.copy(address, self.records_len(address, len))?.into())
        };
        Some(Table { address, bytes })
    }

    /// How far a run of records, each after its length, goes. It spares copying the constants that follow a table.
    fn records_len(&self, start: u64, most: u64) -> u64 {
        if self.segments(libc::PT_GNU_EH_FRAME, 0).any(|header| header.start == start) {
            return most;
        }
        let mut len = 0;
        while len + 4 <= most {
            // SAFETY: these four bytes lie in the readable segment that `most` was cut to.
            match unsafe { ((start + len) as *const u32).read_unaligned() } {
                0 => return len + 4,
                record => len += 4 + u64::from(record),
            }
        }
        most
    }
}

#[derive(Clone)]
pub(super) enum Bytes {
    Mapped(&'static [u8]),
    Copied(Arc<[u8]>),
}

impl Default for Bytes {
    fn default() -> Bytes {
        Bytes::Mapped(&[])
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Bytes::Mapped(bytes) => bytes,
            Bytes::Copied(bytes) => bytes,
        }
    }
}

pub(super) struct Table {
    pub(super) address: u64,
    pub(super) bytes: Bytes,
}

/// A module's code, and how to unwind through it.
pub(super) struct Loaded {
    pub(super) number: u32,
    pub(super) bias: u64,
    pub(super) code: Range<u64>,
    /// `.eh_frame_hdr` and `.eh_frame`.
    pub(super) tables: Option<(Table, Table)>,
}

/// The module with code at this address.
pub(super) fn load(address: u64) -> Option<Loaded> {
    let mut index = 0;
    let (module, bias, code, tables) = find_mapped(|mapped| {
        index += 1;
        let code = mapped.segments(libc::PT_LOAD, libc::PF_X).find(|segment| segment.contains(&address))?;
        let tables = || {
            let header = mapped.segments(libc::PT_GNU_EH_FRAME, 0).next()?;
            let header = mapped.table(header.start, header.end, index == 1)?;
            let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(header.address);
            let frames =
                gimli::EhFrameHdr::new(&header.bytes, gimli::NativeEndian).parse(&bases, 8).ok()?.eh_frame_ptr();
            Some((header, mapped.table(frames.direct().ok()?, u64::MAX, index == 1)?))
        };
        Some((mapped.describe(index == 1), mapped.0.dlpi_addr, code, tables()))
    })?;
    Some(Loaded { number: number_module(module), bias, code, tables })
}

pub(super) fn program() -> Option<u32> {
    find_mapped(|mapped| Some(mapped.describe(true))).map(number_module)
}

/// Up to `len` bytes of some module's code or data.
pub(super) fn copy(address: u64, len: u64) -> Vec<u8> {
    find_mapped(|mapped| mapped.copy(address, len)).unwrap_or_default()
}

pub(super) fn word(address: u64) -> Option<u64> {
    copy(address, 8).try_into().ok().map(u64::from_ne_bytes)
}

/// Changes when a library is unloaded.
pub(super) fn generation() -> u64 {
    find_mapped(|mapped| Some(mapped.0.dlpi_subs)).unwrap_or(0)
}
