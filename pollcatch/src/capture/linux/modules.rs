//! What unwinding needs of the program and its libraries: their code, their tables and their names.

use crate::capture::trace::number_module;
use asprof_sys::objects::{self, Object};
use pollcatch_stacks::Module;
use pollcatch_stacks::symbols::hex;
use std::ffi::c_void;
use std::ops::{Deref, Range};
use std::sync::Arc;

/// How many bytes there are from this address to the end of its readable segment.
fn readable_len(object: &Object, address: u64) -> Option<u64> {
    Some(object.segments(libc::PT_LOAD, libc::PF_R).find(|segment| segment.contains(&address))?.end - address)
}

/// Up to `len` bytes.
fn copy_of(object: &Object, address: u64, len: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len.min(readable_len(object, address)?) as usize];
    // SAFETY: the source is mapped and readable while the object is loaded, and any bytes are valid. The copy is all that
    // runs under the loader's lock.
    unsafe { object.while_loaded(|| libc::memcpy(bytes.as_mut_ptr().cast(), address as *const c_void, bytes.len())) }?;
    Some(bytes)
}

fn build_id(object: &Object) -> Option<String> {
    object.segments(libc::PT_NOTE, 0).find_map(|notes| {
        let notes = copy_of(object, notes.start, notes.end - notes.start)?;
        // A note is its name's size, its own size, its type, and its name.
        let at = notes.windows(8).position(|window| window == b"\x03\0\0\0GNU\0")?;
        let len = u32::from_ne_bytes(*notes.get(at.checked_sub(4)?..)?.first_chunk()?);
        notes.get(at + 8..)?.get(..len as usize).map(hex)
    })
}

pub(crate) fn describe(object: &Object) -> Module {
    let path = match object.is_program.then(|| std::fs::read_link("/proc/self/exe").ok()).flatten() {
        Some(path) => path.to_string_lossy().trim_end_matches(" (deleted)").into(),
        None => object.path.to_string_lossy().as_ref().into(),
    };
    let build_id = build_id(object).unwrap_or_default().into();
    Module { path, build_id, is_program: object.is_program, root: Arc::default() }
}

/// The bytes from `address` to the end of its segment, or to `end`.
fn table(object: &Object, address: u64, end: u64) -> Option<ModuleTable> {
    let len = readable_len(object, address)?.min(end.checked_sub(address)?);
    let is_constant = !object.segments(libc::PT_LOAD, libc::PF_W).any(|segment| segment.contains(&address));
    let bytes = if object.is_program && is_constant {
        // SAFETY: the program is never unloaded, and this segment is never written.
        SectionBytes::Mapped(unsafe { std::slice::from_raw_parts(address as *const u8, len as usize) })
    } else {
        // SAFETY: `len` was cut to a readable segment, and the object is held loaded. `records_len` only reads.
        let len = unsafe { object.while_loaded(|| records_len(object, address, len)) }?;
        SectionBytes::Copied(copy_of(object, address, len)?.into())
    };
    Some(ModuleTable { address, bytes })
}

/// How far a run of records, each after its length, goes. It spares copying the constants that follow a table.
///
/// # Safety
///
/// `most` bytes from `start` must stay readable meanwhile.
unsafe fn records_len(object: &Object, start: u64, most: u64) -> u64 {
    if object.segments(libc::PT_GNU_EH_FRAME, 0).any(|header| header.start == start) {
        return most;
    }
    let mut len = 0;
    while len + 4 <= most {
        // SAFETY: these four bytes lie within `most`.
        match unsafe { ((start + len) as *const u32).read_unaligned() } {
            0 => return len + 4,
            record => len += 4 + u64::from(record),
        }
    }
    most
}

#[derive(Clone)]
pub(super) enum SectionBytes {
    Mapped(&'static [u8]),
    Copied(Arc<[u8]>),
}

impl Default for SectionBytes {
    fn default() -> SectionBytes {
        SectionBytes::Mapped(&[])
    }
}

impl Deref for SectionBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            SectionBytes::Mapped(bytes) => bytes,
            SectionBytes::Copied(bytes) => bytes,
        }
    }
}

pub(super) struct ModuleTable {
    pub(super) address: u64,
    pub(super) bytes: SectionBytes,
}

/// A module's code, and how to unwind through it.
pub(super) struct Loaded {
    pub(super) number: u32,
    pub(super) bias: u64,
    pub(super) code: Range<u64>,
    /// `.eh_frame_hdr` and `.eh_frame`.
    pub(super) tables: Option<(ModuleTable, ModuleTable)>,
}

impl Loaded {
    pub(super) fn for_framehop(&self) -> Option<framehop::Module<SectionBytes>> {
        let (header, frames) = self.tables.as_ref()?;
        let range = |table: &ModuleTable| {
            let start = table.address.wrapping_sub(self.bias);
            Some(start..start + table.bytes.len() as u64)
        };
        let sections = framehop::ExplicitModuleSectionInfo {
            eh_frame_hdr_svma: range(header),
            eh_frame_hdr: Some(header.bytes.clone()),
            eh_frame_svma: range(frames),
            eh_frame: Some(frames.bytes.clone()),
            ..Default::default()
        };
        Some(framehop::Module::new(String::new(), self.code.clone(), self.bias, sections))
    }
}

/// The module with code at this address.
pub(super) fn load(address: u64) -> Option<Loaded> {
    let object = &objects::holding(address)?;
    let code = object.segments(libc::PT_LOAD, libc::PF_X).find(|segment| segment.contains(&address))?;
    let tables = || {
        let header = object.segments(libc::PT_GNU_EH_FRAME, 0).next()?;
        let header = table(object, header.start, header.end)?;
        let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(header.address);
        let frames = gimli::EhFrameHdr::new(&header.bytes, gimli::NativeEndian).parse(&bases, 8).ok()?.eh_frame_ptr();
        Some((header, table(object, frames.direct().ok()?, u64::MAX)?))
    };
    Some(Loaded { number: number_module(describe(object)), bias: object.bias, code, tables: tables() })
}

pub(super) fn program() -> Option<u32> {
    objects::program().map(|object| number_module(describe(&object)))
}

/// Up to `len` bytes of some module's code or data.
pub(super) fn copy(address: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    let len = crate::os::read(address, &mut bytes);
    #[cfg(all(test, target_arch = "aarch64"))]
    let len = len.max(super::tests::read_under_qemu(address, &mut bytes));
    bytes.truncate(len);
    bytes
}

pub(super) fn word(address: u64) -> Option<u64> {
    copy(address, 8).try_into().ok().map(u64::from_ne_bytes)
}

/// Changes when a library is unloaded.
pub(super) fn generation() -> u64 {
    objects::changes().unloads
}
