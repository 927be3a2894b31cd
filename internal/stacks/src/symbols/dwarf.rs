//! Maps a file, and finds the sections of its debug information.

use gimli::{DwarfSections, EndianReader, LittleEndian, SectionId};
use memmap2::Mmap;
use object::{Object, ObjectSection};
use std::borrow::Cow;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

/// The temporary folder may be in memory, where a copy counts against the service's limit.
const MAX_COPY: u64 = 128 << 20;

/// How a file's bytes are reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// For a file that the process runs from, or in a process that may crash if the file is overwritten.
    InPlace,
    /// Through a copy with no name, which nothing can overwrite.
    Copied,
}

/// The error says what is wrong with the file.
pub(super) fn map(path: &Path, access: Access) -> Result<Arc<Mmap>, String> {
    // Opening a pipe or a device could hang, or act on it.
    let metadata = std::fs::metadata(path).map_err(|error| error.to_string())?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    } else if access == Access::Copied && metadata.len() > MAX_COPY {
        return Err("it is too large to copy".into());
    }
    let open = || {
        let mut file = File::open(path)?;
        if access == Access::Copied {
            let mut copy = tempfile::tempfile()?;
            std::io::copy(&mut file, &mut copy)?;
            file = copy;
        }
        // SAFETY: nothing can change a copy. The kernel refuses writes to a running program, and a process whose
        // system library is rewritten in place is lost already. The decoder maps files on the same terms as a debugger.
        unsafe { Mmap::map(&file) }
    };
    open().map(Arc::new).map_err(|error| error.to_string())
}

#[derive(Clone, Debug)]
pub enum Bytes {
    Mapped(Arc<Mmap>),
    Unpacked(Arc<[u8]>),
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Bytes::Mapped(map) => map,
            Bytes::Unpacked(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes are behind an `Arc`, so they stay in place when this is moved or cloned.
unsafe impl gimli::StableDeref for Bytes {}
// SAFETY: as above.
unsafe impl gimli::CloneStableDeref for Bytes {}

pub type Section = EndianReader<LittleEndian, Bytes>;
pub type Dwarf = gimli::Dwarf<Section>;

/// One unit of debug information. If that was split, `lines` is its skeleton, which has the table of source files.
#[derive(Debug)]
pub struct DebugUnit {
    pub dwarf: Arc<Dwarf>,
    pub unit: gimli::Unit<Section>,
    pub lines: Option<(Arc<Dwarf>, gimli::Unit<Section>)>,
}

pub(super) fn section(map: &Arc<Mmap>, name: Option<&str>) -> Result<Section, gimli::Error> {
    let elf = object::File::parse(&map[..]).map_err(|_| gimli::Error::Io)?;
    let found = name.and_then(|name| elf.section_by_name(name));
    let bytes = found.map_or(Ok(Cow::default()), |found| found.uncompressed_data()).map_err(|_| gimli::Error::Io)?;
    Ok(match bytes {
        Cow::Borrowed(bytes @ [_, ..]) => {
            let start = bytes.as_ptr().addr() - map.as_ptr().addr();
            Section::new(Bytes::Mapped(Arc::clone(map)), LittleEndian).range(start..start + bytes.len())
        }
        bytes => Section::new(Bytes::Unpacked(bytes.into()), LittleEndian),
    })
}

pub(super) fn load(map: &Arc<Mmap>) -> Result<DwarfSections<Section>, gimli::Error> {
    DwarfSections::load(|id: SectionId| section(map, Some(id.name())))
}
