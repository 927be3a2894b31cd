//! Finds a module's debug information by its build id, and names frames with it after the fact.

use super::dwarf::Access;
use super::image::{Image, package_of};
use super::owner::is_system;
use crate::{Address, Frame, Module, Stack};
use foldhash::HashMap;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";
const MAX_DEPTH: usize = 6;
/// More than this is taken for a compression bomb.
const MAX_UNPACKED: u64 = 4 << 30;

/// `image` if it has lines. Otherwise a file of the same build that has, from the usual places, or else `image` again.
pub fn open_with_debug_file(image: Option<Image>, module: &Module, access: Access) -> Option<Image> {
    if image.as_ref().is_some_and(|image| image.has_lines) {
        return image;
    }
    let folder = Path::new(&*module.path).parent().unwrap_or(Path::new(""));
    let mirror = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
    let link = image.as_ref().and_then(|image| image.debug_link.as_ref()?.file_name());
    let linked =
        link.into_iter().flat_map(|name| [folder.join(name), folder.join(".debug").join(name), mirror.join(name)]);
    let by_id = module
        .build_id
        .split_at_checked(2)
        .map(|(start, rest)| format!("{SYSTEM_FOLDER}/.build-id/{start}/{rest}.debug"));
    let candidates: Vec<PathBuf> = linked.chain(by_id.map(PathBuf::from)).collect();
    let fits = |found: &Image| found.has_lines && !found.build_id.is_empty() && *found.build_id == *module.build_id;
    candidates.iter().filter_map(|path| Image::open(path, access).ok()).find(fits).or(image)
}

/// The files that a user gave, and those found in the usual places.
#[derive(Debug, Default)]
pub struct DebugFiles {
    /// Each with its build id, whether it has lines, and whether the user named this very file.
    given: Vec<(PathBuf, String, bool, bool)>,
    /// The `.dwp` files among those given, which have no build id.
    packages: Vec<PathBuf>,
    images: HashMap<Arc<Module>, Option<(Image, Arc<Module>)>>,
    stacks: HashMap<Stack, Stack>,
    /// The modules that had frames without lines, and whether a file was found for each.
    programs: BTreeSet<(Arc<Module>, bool)>,
    builds_seen: BTreeSet<Arc<str>>,
    problems: Vec<String>,
}

impl DebugFiles {
    /// Each path is a binary, a debug file or a folder of them.
    pub fn new(paths: &[PathBuf]) -> DebugFiles {
        let mut files = DebugFiles::default();
        for path in paths {
            let known = files.given.len() + files.packages.len();
            files.add(path, 0);
            if path.is_dir() && files.given.len() + files.packages.len() == known {
                files.problems.push(format!("--debug {}: the folder holds no program or debug file", path.display()));
            }
        }
        files
    }

    fn add(&mut self, path: &Path, depth: usize) {
        match std::fs::read_dir(path) {
            Ok(entries) if depth < MAX_DEPTH => {
                for entry in entries.flatten() {
                    self.add(&entry.path(), depth + 1);
                }
            }
            Ok(_) => {}
            Err(_) if path.is_file() && path.extension().is_some_and(|end| end == "dwp") => {
                self.packages.push(path.into())
            }
            Err(_) => match Image::open(path, Access::InPlace) {
                Ok(image) => self.given.push((image.path, image.build_id, image.has_lines, depth == 0)),
                Err(problem) if depth == 0 => self.problems.push(format!("--debug {}: {problem}", path.display())),
                Err(_) => {}
            },
        }
    }

    /// A file that was given and has this build id. One with lines comes first.
    pub fn given_for(&self, build_id: &str) -> Option<&Path> {
        let fitting = self.given.iter().filter(|(_, given, ..)| given == build_id);
        fitting.max_by_key(|(_, _, has_lines, _)| *has_lines).map(|(path, ..)| path.as_path())
    }

    fn find(&mut self, module: &Arc<Module>) -> Option<(Image, Arc<Module>)> {
        let id = Some(&*module.build_id).filter(|id| !id.is_empty())?;
        let given = self.given_for(id).map(PathBuf::from);
        let path = given.as_deref().unwrap_or(Path::new(&*module.path));
        let image = Image::open(path, Access::InPlace).ok().filter(|image| image.build_id == id);
        let beside = Module { path: path.to_string_lossy().into(), ..Module::clone(module) };
        let mut image =
            open_with_debug_file(image, &beside, Access::InPlace).filter(|image| image.packed_len < MAX_UNPACKED)?;
        image.packages.0.extend(self.packages.iter().cloned().chain([package_of(Path::new(&*module.path))]));
        if let Some(damage) = image.damage() {
            self.problems.push(format!("{}: {damage}", image.path.display()));
        } else if given.is_some() && !image.has_lines {
            let fix = "give the file from before it was stripped, or set `debug = \"limited\"` and `strip = false` in \
                       [profile.release] and record again";
            self.problems.push(format!("--debug {}: it has no debug information; {fix}", image.path.display()));
        }
        let module = Module { root: Arc::clone(image.root()), ..Module::clone(module) };
        Some((image, module.into()))
    }

    /// `frames` are the functions at one address.
    fn improved(&mut self, frames: &[Arc<Frame>]) -> Option<Vec<Arc<Frame>>> {
        let frame = frames.last()?;
        let Address { module, offset } = frame.address.as_ref()?;
        self.builds_seen.insert(Arc::clone(&module.build_id));
        let is_given = || self.given.iter().any(|(_, id, ..)| **id == *module.build_id);
        // A module has a root if its process has read its lines, so reading them again would add nothing.
        if frame.file.is_some() || ((is_system(frame) || !module.root.is_empty()) && !is_given()) {
            return None;
        }
        if !self.images.contains_key(module) {
            let (was_given, found) = (is_given(), self.find(module));
            // The stripped program itself may be at hand, which is no help.
            let is_found = was_given || found.as_ref().is_some_and(|(image, _)| image.has_lines);
            self.programs.extend(module.is_program.then(|| (Arc::clone(module), is_found)));
            self.images.insert(Arc::clone(module), found);
        }
        let (image, module) = self.images.get(module)?.as_ref()?;
        let functions = Some(image.functions(*offset, true)).filter(|functions| !functions.is_empty())?;
        Some(Frame::at(Some(Address { module: Arc::clone(module), offset: *offset }), functions))
    }

    pub fn name_stacks<'a>(&mut self, stacks: impl Iterator<Item = &'a mut Stack>) {
        if self.stacks.len() > 4096 {
            self.stacks.clear();
        }
        for stack in stacks {
            *stack = self.stacks.get(stack).cloned().unwrap_or_else(|| {
                let frames =
                    stack.by_address().flat_map(|frames| self.improved(frames).unwrap_or_else(|| frames.into()));
                let named = Some(frames.collect::<Stack>()).filter(|named| named != stack).unwrap_or(stack.clone());
                self.stacks.entry(stack.clone()).or_insert(named).clone()
            });
        }
    }

    /// What was wrong with the files, once every poll has been named.
    pub fn problems(mut self) -> Vec<String> {
        let or_none = |id: &str| if id.is_empty() { "none".to_string() } else { id.into() };
        for (program, _) in self.programs.iter().filter(|(_, found)| !found) {
            let (name, wanted) = (program.name(), or_none(&program.build_id));
            let fix = match &*program.build_id {
                "" => "link with `-C link-arg=-Wl,--build-id`, so that the two can be matched",
                _ => "give the file of the build that was recorded",
            };
            let unused = self.given.iter().filter(|(_, id, ..)| id.is_empty() || !self.builds_seen.contains(&**id));
            let is_meant = |(path, _, _, named): &&(PathBuf, String, bool, bool)| {
                *named || path.file_stem().is_some_and(|stem| stem == name)
            };
            let refusals: Vec<String> = (unused.filter(is_meant))
                .map(|(path, id, ..)| {
                    let (path, id) = (path.display(), or_none(id));
                    format!(
                        "--debug {path} is refused: its build id is {id}, but the recorded {name} has {wanted}; {fix}"
                    )
                })
                .collect();
            if refusals.is_empty() && !self.given.is_empty() {
                self.problems
                    .push(format!("--debug: no file has the build id of the recorded {name}, {wanted}; {fix}"));
            }
            self.problems.extend(refusals);
        }
        self.problems
    }
}
