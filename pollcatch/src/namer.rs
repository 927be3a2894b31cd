//! Gives a trace its functions and lines. Each address is looked up once.

use crate::capture::{self, Step, ThreadReader, Trace};
use crate::hot_path::sites::Site;
use crate::os;
use crate::warn::warn;
use pollcatch_analysis::text::printable;
use pollcatch_stacks::symbols::{self, Access, Image};
use pollcatch_stacks::{Address, Frame, Module, Stack};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

/// Compressed debug information is unpacked into private memory, so more than this is left for the decoder.
const MAX_UNPACKED: u64 = 16 << 20;
/// Under a limit on memory, lines are read only if this much is spare beyond twice the file's size.
const LEAST_SPARE_MEMORY: u64 = 64 << 20;
const MAX_ADDRESSES: usize = 16_384;
const MAX_STACKS: usize = 256;

/// A module, with its file if that could be read. The module has a root if its lines are read.
type Opened = (Option<Image>, Arc<Module>);

#[derive(Default)]
pub(crate) struct Namer {
    has_lines: bool,
    /// By the module's number.
    images: HashMap<u32, Opened>,
    frames: HashMap<(u32, u32), Vec<Arc<Frame>>>,
    stacks: HashMap<Trace, Stack>,
    was_used: bool,
    reader: Option<ThreadReader>,
    /// The program's file, opened while there were descriptors to spare.
    program: Option<Image>,
}

/// The running program's own file, whatever has since been put at its path.
fn open_program() -> Option<Image> {
    Image::open(Path::new("/proc/self/exe"), Access::InPlace).ok()
}

impl Namer {
    pub(crate) fn new(has_lines: bool) -> Namer {
        Namer { has_lines, program: open_program(), ..Namer::default() }
    }

    /// `None` if it is worth trying again, because the process has no descriptor to spare.
    fn open(&mut self, module: &Module) -> Option<Opened> {
        let (path, has_descriptors) = (Path::new(&*module.path), || std::fs::File::open("/").is_ok());
        let image = match module.is_program {
            true if self.program.as_ref().is_some_and(|image| image.has_lines) => self.program.take(),
            _ if !has_descriptors() => return None,
            true => symbols::open_with_debug_file(self.program.take().or_else(open_program), module, Access::Copied),
            false if ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|system| path.starts_with(system)) => {
                Image::open(path, Access::InPlace).ok()
            }
            // A plugin can be unloaded, and then overwritten.
            false => Image::open(path, Access::Copied).ok(),
        };
        let mut image = image.filter(|image| *image.build_id == *module.build_id);
        if let Some(image) = &mut image {
            image.packages = (vec![symbols::package_of(path)], Access::Copied);
        }
        let has_room = |image: &Image| {
            let is_spare = os::spare_memory().is_none_or(|spare| spare > LEAST_SPARE_MEMORY + 2 * image.size());
            is_spare && image.packed_len <= MAX_UNPACKED
        };
        let with_lines = image.as_ref().filter(|image| self.has_lines && image.has_lines && has_room(image));
        let damage = with_lines.and_then(Image::damage);
        if let Some(damage) = damage {
            warn(format_args!("{} has no lines: {damage}", printable(module.name())));
        }
        let root = with_lines.filter(|_| damage.is_none()).map(|image| match image.root() {
            root if root.is_empty() => "/".into(),
            root => Arc::clone(root),
        });
        Some((image, Arc::new(Module { root: root.unwrap_or_default(), ..module.clone() })))
    }

    /// The error has the bare address, for a module that cannot be opened just now.
    fn look_up(&mut self, step: &Step) -> Result<Vec<Arc<Frame>>, Vec<Arc<Frame>>> {
        let offset = step.offset.into();
        if !self.images.contains_key(&step.module) {
            let Some(module) = capture::module(step.module) else { return Ok(Frame::at(None, Vec::new())) };
            let opened = self.open(&module).ok_or_else(|| Frame::at(Some(Address { module, offset }), Vec::new()))?;
            self.images.insert(step.module, opened);
        }
        let (image, module) = &self.images[&step.module];
        let functions = image.as_ref().map(|image| image.functions(offset, !module.root.is_empty()));
        Ok(Frame::at(Some(Address { module: Arc::clone(module), offset }), functions.unwrap_or_default()))
    }

    pub(crate) fn stack(&mut self, trace: &Trace) -> Stack {
        if let Some(stack) = self.stacks.get(trace) {
            return stack.clone();
        }
        if self.stacks.len() >= MAX_STACKS {
            self.stacks.clear();
        }
        if self.frames.len() >= MAX_ADDRESSES {
            self.frames.clear();
        }
        // In order of address, which spares building an index of lines twice.
        let (mut steps, mut bare, known) = (trace.steps.iter().collect::<Vec<_>>(), HashMap::new(), self.frames.len());
        let key = |step: &Step| (step.module, step.offset);
        steps.sort_unstable_by_key(|step| key(step));
        for step in steps {
            if !self.frames.contains_key(&key(step)) {
                match self.look_up(step) {
                    Ok(found) => self.frames.insert(key(step), found),
                    Err(address) => bare.insert(key(step), address),
                };
            }
        }
        let found = trace.steps.iter().filter_map(|step| self.frames.get(&key(step)).or(bare.get(&key(step))));
        let mut frames: Vec<Arc<Frame>> = found.flatten().cloned().collect();
        if self.frames.len() > known {
            self.was_used = true;
            for item in self.images.values().filter_map(|(image, _)| image.as_ref()) {
                Image::drop_pages(item);
            }
        }
        if !trace.whole && !frames.is_empty() {
            frames.push(Arc::new(Frame::cut()));
        }
        let stack: Stack = frames.into_iter().collect();
        if bare.is_empty() {
            self.stacks.insert(trace.clone(), stack.clone());
        }
        stack
    }

    fn addresses(&mut self, addresses: impl Iterator<Item = u64>, whole: bool) -> Stack {
        let trace = self.reader.get_or_insert_with(|| ThreadReader::new(0)).trace(addresses, whole);
        self.stack(&trace)
    }

    /// The stack of an await, from the waker's `clone` out to the task's poll. Each is looked up once in a process.
    pub(crate) fn site(&mut self, site: Site) -> Stack {
        let Some(known) = site.stack() else { return Stack::default() };
        known.named.get().cloned().unwrap_or_else(|| {
            let stack = self.addresses(known.calls.iter().copied(), known.is_whole);
            known.named.get_or_init(|| stack).clone()
        })
    }

    /// The function that starts at this address, which may be 0 for none.
    pub(crate) fn function(&mut self, start: u64) -> Stack {
        self.addresses((start != 0).then_some(start).into_iter(), true)
    }

    /// Frees the indexes of lines if no address has been new since the last call.
    pub(crate) fn rest(&mut self) {
        if !std::mem::take(&mut self.was_used) {
            for item in self.images.values_mut().filter_map(|(image, _)| image.as_mut()) {
                Image::forget_lines(item);
            }
        }
    }
}
