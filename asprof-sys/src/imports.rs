//! Points a loaded object's calls of a C function at another function.

use crate::objects::{self, Writable};
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
/// The relocations that fill a slot with a function's address: `GLOB_DAT` and `JUMP_SLOT`.
const SLOT_TYPES: &[u64] = if cfg!(target_arch = "x86_64") {
    &[6, 7]
} else if cfg!(target_arch = "aarch64") {
    &[1025, 1026]
} else {
    &[]
};

/// Whether the object calls the C function with this name.
///
/// # Safety
///
/// The object must stay loaded meanwhile.
pub unsafe fn calls(object: &objects::Object, name: &CStr) -> bool {
    Imports::of(object).is_some_and(|imports| imports.slots(name).next().is_some())
}

/// The imports of a program or library in this process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Imports {
    bias: usize,
    dynamic: usize,
    /// The segment that it was found by.
    pub(crate) code: Range<usize>,
    pub(crate) path: String,
}

impl Imports {
    /// The object that holds this function. The caller keeps it loaded for as long as it uses the result.
    pub(crate) fn holding(function: usize) -> Option<Imports> {
        let object = objects::holding(function as u64)?;
        let code = object.segments(libc::PT_LOAD, 0).find(|segment| segment.contains(&(function as u64)))?;
        Some(Imports { code: code.start as usize..code.end as usize, ..Imports::of(&object)? })
    }

    /// The caller keeps the object loaded for as long as it uses the result.
    pub(crate) fn of(object: &objects::Object) -> Option<Imports> {
        let dynamic = object.segments(libc::PT_DYNAMIC, 0).next()?.start as usize;
        Some(Imports { bias: object.bias as usize, dynamic, code: 0..0, path: object.path.to_string_lossy().into() })
    }

    fn entry(&self, tag: u64) -> Option<usize> {
        // SAFETY: the dynamic section is pairs of words up to one whose tag is 0, and the object is still loaded.
        let entries = (0..).map(|index| unsafe { *(self.dynamic as *const [u64; 2]).add(index) });
        entries.take_while(|&[tag, _]| tag != 0).find(|&[found, _]| found == tag).map(|[_, value]| value as usize)
    }

    /// glibc adds the bias to these entries as it loads, and other loaders do not.
    fn table(&self, tag: u64) -> Option<usize> {
        self.entry(tag).map(|address| if address < self.bias { address + self.bias } else { address })
    }

    /// The addresses of the slots through which the object calls `name`. It allocates nothing.
    fn slots(&self, name: &CStr) -> impl Iterator<Item = usize> {
        let relocations = |(table, size): (u64, u64)| {
            // SAFETY: on both architectures a relocation is three words, and the loader has read this table so.
            Some(unsafe { std::slice::from_raw_parts(self.table(table)? as *const [u64; 3], self.entry(size)? / 24) })
        };
        let tables = self.table(DT_SYMTAB).zip(self.table(DT_STRTAB));
        let is_wanted = move |&&[_, info, _]: &&[u64; 3]| {
            // SAFETY: such a relocation names a symbol of 24 bytes, which starts with the offset of its name.
            let has_name = |(symbols, strings): (usize, usize)| unsafe {
                let name_offset = *((symbols + 24 * (info >> 32) as usize) as *const u32);
                CStr::from_ptr((strings + name_offset as usize) as *const c_char) == name
            };
            SLOT_TYPES.contains(&(info & 0xffff_ffff)) && tables.is_some_and(has_name)
        };
        let known = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter().filter(|_| !SLOT_TYPES.is_empty());
        known.filter_map(relocations).flatten().filter(is_wanted).map(|&[offset, ..]| self.bias + offset as usize)
    }

    /// Redirects the object's calls of `name`. Returns what they called before, or `None` if it makes none.
    ///
    /// # Safety
    ///
    /// `replacement` must be a function of the same type, which may take its place for the rest of the process.
    pub(crate) unsafe fn redirect(&self, name: &CStr, replacement: usize) -> Option<usize> {
        let mut earlier = None;
        for slot in self.slots(name) {
            // SAFETY: the slot is an aligned word of the object's data, which others only read.
            unsafe {
                if let Ok(_writable) = Writable::at(&[slot as u64]) {
                    earlier = Some(AtomicUsize::from_ptr(slot as *mut usize).swap(replacement, Ordering::SeqCst));
                }
            }
        }
        earlier
    }

    /// Puts `real` in each slot for `name` that holds `hook`. It allocates nothing.
    ///
    /// # Safety
    ///
    /// `real` must be the function `name`. The page of such a slot is left writable.
    pub(crate) unsafe fn restore(&self, name: &CStr, hook: usize, real: usize) {
        for slot in self.slots(name) {
            // SAFETY: the slot is an aligned word of the object's data. It is written only if it holds the hook.
            unsafe {
                let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
                let open =
                    || libc::mprotect((slot / page * page) as *mut _, page, libc::PROT_READ | libc::PROT_WRITE) == 0;
                if (slot as *const usize).read_volatile() == hook && open() {
                    AtomicUsize::from_ptr(slot as *mut usize).store(real, Ordering::SeqCst);
                }
            }
        }
    }
}
