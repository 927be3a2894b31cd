//! The program and its libraries: where each is loaded, and the files that have its names and its types.

use crate::inspected::{Memory, Target};
use crate::types::Types;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use pollcatch_stacks::symbols::{self, Access, Image};
use pollcatch_stacks::{Address, Frame, Module};
use std::cell::OnceCell;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// A file's headers and its build id are in its first page, which even a core file has.
const HEAD_LEN: usize = 4096;
/// No process has loaded more.
const MAX_OBJECTS: usize = 4096;
/// How deep a folder that is given with `--debug` is searched.
const MAX_FOLDER_DEPTH: usize = 6;

pub(crate) struct LoadedObject {
    pub(crate) module: Arc<Module>,
    /// What is added to the file's own addresses.
    pub(crate) bias: u64,
    pub(crate) addresses: Range<u64>,
    pub(crate) code: Range<u64>,
    /// The file that was loaded, and the one with its debug information if that is another.
    pub(crate) image: Option<Image>,
    debug_image: Option<Image>,
    types: OnceCell<Option<Types>>,
}

struct Head {
    bias: u64,
    addresses: Range<u64>,
    code: Range<u64>,
    build_id: String,
}

fn read_head(memory: &Memory, start: u64) -> Option<Head> {
    let mut words = [0u64; HEAD_LEN / 8];
    memory.read(start, object::pod::bytes_of_slice_mut(&mut words))?;
    let bytes = object::pod::bytes_of_slice(&words);
    let segments = FileHeader64::<LE>::parse(bytes).ok()?.program_headers(LE, bytes).ok()?;
    let loaded = || segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
    let first = loaded().next()?;
    let bias = start.wrapping_sub(first.p_vaddr(LE).wrapping_sub(first.p_offset(LE)));
    let span = |flags: u32| {
        let chosen = || loaded().filter(move |segment| segment.p_flags(LE) & flags == flags);
        let end = chosen().map(|segment| segment.p_vaddr(LE).wrapping_add(segment.p_memsz(LE))).max()?;
        Some(chosen().next()?.p_vaddr(LE).wrapping_add(bias)..end.wrapping_add(bias))
    };
    let mut build_id = String::new();
    for mut notes in segments.iter().filter_map(|segment| segment.notes(LE, bytes).ok()?) {
        while let Ok(Some(note)) = notes.next() {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                build_id = symbols::hex(note.desc());
            }
        }
    }
    Some(Head { bias, addresses: span(0)?, code: span(elf::PF_X)?, build_id })
}

/// A file that was given with `--debug`, and whether the user named this very file.
type GivenFile = (PathBuf, bool);

fn add_given(path: PathBuf, depth: usize, given: &mut Vec<GivenFile>) {
    match std::fs::read_dir(&path) {
        Ok(entries) if depth < MAX_FOLDER_DEPTH => {
            for entry in entries.flatten() {
                add_given(entry.path(), depth + 1, given);
            }
        }
        Ok(_) => {}
        Err(_) => given.push((path, depth == 0)),
    }
}

pub(crate) struct Objects(pub(crate) Vec<LoadedObject>);

impl Objects {
    /// It fails if a file that the user named is of no build that is loaded.
    pub(crate) fn find(target: &Target, debug: &[PathBuf]) -> Result<Objects, String> {
        let mut given = Vec::new();
        for path in debug {
            add_given(path.clone(), 0, &mut given);
        }
        let (packages, given): (Vec<_>, Vec<_>) =
            given.into_iter().partition(|(path, _)| path.extension().is_some_and(|end| end == "dwp"));
        let mut unused = Vec::new();
        for (path, is_named) in given {
            match Image::open(&path, Access::InPlace) {
                Ok(image) => unused.push((image, is_named)),
                Err(problem) if is_named => return Err(format!("--debug {}: {problem}", path.display())),
                Err(_) => {}
            }
        }
        unused.sort_by_key(|(image, _)| !image.has_lines);

        let mut objects = Vec::new();
        for file in target.files.iter().take(MAX_OBJECTS) {
            let Some(Head { bias, addresses, code, build_id }) = read_head(&target.memory, file.start) else {
                continue;
            };
            let is_program = code.contains(&target.entry);
            let module = Module {
                path: file.path.to_string_lossy().into(),
                build_id: (*build_id).into(),
                root: "".into(),
                is_program,
            };
            let open = || {
                let mut paths = file.aliases.iter().chain([&file.path]);
                paths
                    .find_map(|path| Image::open(path, Access::InPlace).ok().filter(|image| image.build_id == build_id))
            };
            let is_its = |(image, _): &mut (Image, bool)| !build_id.is_empty() && image.build_id == build_id;
            let given: Vec<(Image, bool)> = unused.extract_if(.., is_its).collect();
            let mut debug_image = given.into_iter().next().map(|(image, _)| image);
            // The system's libraries have no tasks, and their lines would only crowd the stacks.
            if debug_image.is_none() && !symbols::is_system(&Frame::new(module.name(), "")) {
                debug_image = symbols::open_with_debug_file(open(), &module, Access::InPlace);
            }
            if let Some(image) = &mut debug_image {
                let beside = [&file.path].into_iter().chain(&file.aliases).map(|path| symbols::package_of(path));
                image.packages.0.extend(packages.iter().map(|(path, _)| path.clone()).chain(beside));
            }
            let (module, image) = (module.into(), open());
            objects.push(LoadedObject { module, bias, addresses, code, image, debug_image, types: OnceCell::new() });
        }
        if let Some((image, _)) = unused.iter().find(|(_, is_named)| *is_named) {
            return Err(format!(
                "--debug {}: it is of another build than the one that ran; give that build's file",
                image.path.display()
            ));
        }
        objects.sort_by_key(|object| object.addresses.start);
        Ok(Objects(objects))
    }

    pub(crate) fn holding(&self, address: u64) -> Option<&LoadedObject> {
        let before = &self.0[..self.0.partition_point(|object| object.addresses.start <= address)];
        before.last().filter(|object| object.addresses.contains(&address))
    }
}

impl LoadedObject {
    /// The file with its names.
    pub(crate) fn names(&self) -> Option<&Image> {
        self.debug_image.as_ref().or(self.image.as_ref())
    }

    /// They are indexed at the first call.
    pub(crate) fn types(&self) -> Option<&Types> {
        let index =
            || self.debug_image.as_ref().filter(|image| image.has_lines).map(|image| Types::new(image, self.bias));
        self.types.get_or_init(index).as_ref()
    }

    /// The functions at an address, the innermost first.
    pub(crate) fn frames(&self, address: u64) -> Vec<Arc<Frame>> {
        let offset = address.wrapping_sub(self.bias);
        let functions = self.names().map(|image| image.functions(offset, self.debug_image.is_some()));
        Frame::at(Some(Address { module: Arc::clone(&self.module), offset }), functions.unwrap_or_default())
    }
}
