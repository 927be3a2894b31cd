//! The debug information of one mapped file, with its split parts.

use addr2line::{Context, FrameIter, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DwarfPackage, EndianReader, LittleEndian, Reader, SectionId};
use memmap2::Mmap;
use object::{Object, ObjectSection};
use std::borrow::Cow;
use std::fs::File;
use std::path::{Path, PathBuf};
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
pub(super) enum Bytes {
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

pub(super) type Section = EndianReader<LittleEndian, Bytes>;
pub(super) type Dwarf = gimli::Dwarf<Section>;

fn section(map: &Arc<Mmap>, name: Option<&str>) -> Result<Section, gimli::Error> {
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

pub(super) fn load(map: &Arc<Mmap>) -> Result<Dwarf, gimli::Error> {
    Dwarf::load(|id: SectionId| section(map, Some(id.name())))
}

/// An index from addresses to functions and lines.
pub(super) struct Lines {
    context: Context<Section>,
    package: Option<DwarfPackage<Section>>,
    access: Access,
}

impl Lines {
    /// `packages` are the files that may be its `.dwp`. The error says why its lines cannot be trusted.
    pub(super) fn new(file: &Arc<Mmap>, packages: &[PathBuf], access: Access) -> Result<Lines, String> {
        let damaged = |error: gimli::Error| format!("its debug information is damaged ({error})");
        let dwarf = Arc::new(load(file).map_err(damaged)?);
        let context = Context::from_arc_dwarf(Arc::clone(&dwarf)).map_err(damaged)?;
        let mut lines = Lines { context, package: None, access };
        // The program's own code is linked first, after the C runtime's.
        let mut headers = dwarf.units();
        let mut units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok()).take(8);
        let Some((dwo_id, unit)) = units.find_map(|unit| Some((unit.dwo_id?, unit))) else { return Ok(lines) };
        let open = |path: &PathBuf| {
            let (file, empty) = (map(path, access).ok()?, section(file, None).ok()?);
            let package = DwarfPackage::load(|id: SectionId| section(&file, id.dwo_name()), empty).ok()?;
            package.cu_index.find(dwo_id.0).map(|_| package)
        };
        lines.package = packages.iter().find_map(open);
        let path = unit.dwo_name().ok().flatten().and_then(|name| dwarf.attr_string(&unit, name).ok());
        let first = SplitDwarfLoad { dwo_id, comp_dir: unit.comp_dir.clone(), path, parent: Arc::clone(&dwarf) };
        // Without its split part, a line of an inlined function would be given to the function around it.
        lines.split(&first).map(|_| lines).ok_or_else(|| {
            "it was built with `split-debuginfo`, and its .dwp file is missing; put that beside it, or give it to the \
             decoder with --debug"
                .into()
        })
    }

    fn split(&self, wanted: &SplitDwarfLoad<Section>) -> Option<Arc<Dwarf>> {
        if let Some(package) = &self.package {
            return package.find_cu(wanted.dwo_id, &wanted.parent).ok()?.map(Arc::new);
        }
        let parts = wanted.comp_dir.iter().chain(&wanted.path);
        let path: PathBuf = parts.filter_map(|part| Some(part.to_string_lossy().ok()?.into_owned())).collect();
        let file = map(&path, self.access).ok()?;
        let mut dwarf = Dwarf::load(|id: SectionId| section(&file, id.dwo_name())).ok()?;
        dwarf.make_dwo(&wanted.parent);
        (dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id == Some(wanted.dwo_id)).then(|| dwarf.into())
    }

    pub(super) fn frames(&self, offset: u64) -> Option<FrameIter<'_, Section>> {
        let mut lookup = self.context.find_frames(offset);
        loop {
            match lookup {
                LookupResult::Output(frames) => return frames.ok(),
                LookupResult::Load { load, continuation } => lookup = continuation.resume(self.split(&load)),
            }
        }
    }
}
