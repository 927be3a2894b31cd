//! Gives a trace its functions and lines. Each address is looked up once.

use crate::awaits::sites::Site;
use crate::capture::{self, Reader, Step, Trace};
use pollcatch_report::symbols::{self, Image};
use pollcatch_report::{Address, Frame, Module, Stack};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

/// Compressed debug information is unpacked into private memory, so more than this is left for the decoder.
const MAX_UNPACKED: u64 = 16 << 20;
const MAX_ADDRESSES: usize = 16_384;
const MAX_STACKS: usize = 256;

/// A module, with its file if that could be read.
type Opened = (Option<Image>, Arc<Module>);

#[derive(Default)]
pub(super) struct Namer {
    has_lines: bool,
    /// By the module's number.
    images: HashMap<u32, Option<Opened>>,
    frames: HashMap<(u32, u32), Vec<Arc<Frame>>>,
    stacks: HashMap<Trace, Stack>,
    was_used: bool,
    reader: Option<Reader>,
}

/// The module's file, unless another has taken its place.
fn open(module: &Module) -> Option<Image> {
    let (path, running) = (Path::new(&*module.path), Path::new("/proc/self/exe"));
    // Its own path is better if it still leads there, since split debug information is found beside that.
    let path =
        if module.is_program && std::fs::read_link(running).ok().as_deref() != Some(path) { running } else { path };
    Image::open(path).ok().filter(|image| *image.build_id == *module.build_id)
}

impl Namer {
    pub(super) fn new(has_lines: bool) -> Namer {
        Namer { has_lines, ..Namer::default() }
    }

    fn image(&mut self, number: u32) -> Option<&(Option<Image>, Arc<Module>)> {
        let load = || {
            let module = capture::module(number)?;
            let image =
                if module.is_program { symbols::open_with_debug_file(open(&module), &module) } else { open(&module) };
            let with_lines =
                image.as_ref().filter(|image| self.has_lines && image.has_lines && image.packed_len <= MAX_UNPACKED);
            let root = with_lines.map(|image| Arc::clone(image.root())).unwrap_or_default();
            Some((image, Arc::new(Module { root, ..Module::clone(&module) })))
        };
        self.images.entry(number).or_insert_with(load).as_ref()
    }

    fn look_up(&mut self, step: &Step) -> Vec<Arc<Frame>> {
        let has_lines = self.has_lines;
        let Some((image, module)) = self.image(step.module) else { return Frame::at(None, Vec::new()) };
        let functions = image
            .as_ref()
            .map(|image| image.functions(step.offset.into(), has_lines && image.packed_len <= MAX_UNPACKED));
        Frame::at(
            Some(Address { module: Arc::clone(module), offset: step.offset.into() }),
            functions.unwrap_or_default(),
        )
    }

    pub(super) fn stack(&mut self, trace: &Trace) -> Stack {
        if let Some(stack) = self.stacks.get(trace) {
            return stack.clone();
        }
        if self.stacks.len() >= MAX_STACKS {
            self.stacks.clear();
        }
        if self.frames.len() >= MAX_ADDRESSES {
            self.frames.clear();
        }
        let mut frames = Vec::new();
        for step in trace.steps.iter() {
            if !self.frames.contains_key(&(step.module, step.offset)) {
                let found = self.look_up(step);
                self.frames.insert((step.module, step.offset), found);
                self.was_used = true;
            }
            frames.extend_from_slice(&self.frames[&(step.module, step.offset)]);
        }
        frames.extend((!trace.whole && !frames.is_empty()).then(|| Arc::new(Frame::cut())));
        self.stacks.entry(trace.clone()).or_insert(frames.into_iter().collect()).clone()
    }

    fn addresses(&mut self, addresses: impl Iterator<Item = u64>, whole: bool) -> Stack {
        let trace = self.reader.get_or_insert_with(|| Reader::new(0)).trace(addresses, whole);
        self.stack(&trace)
    }

    /// The stack of an await, from the waker's `clone` out to the task's poll. Each is looked up once in a process.
    pub(super) fn site(&mut self, site: Site) -> Stack {
        let Some(known) = site.known() else { return Stack::default() };
        known.named.get().cloned().unwrap_or_else(|| {
            let stack = self.addresses(known.shape.calls(), known.shape.is_whole);
            known.named.get_or_init(|| stack).clone()
        })
    }

    /// The function that starts at this address, which may be 0 for none.
    pub(super) fn function(&mut self, start: u64) -> Stack {
        self.addresses((start != 0).then_some(start).into_iter(), true)
    }

    /// Frees the indexes of lines if no address has been new since the last call.
    pub(super) fn rest(&mut self) {
        if !std::mem::take(&mut self.was_used) {
            self.images.values_mut().flatten().filter_map(|(image, _)| image.as_mut()).for_each(Image::forget_lines);
        }
    }
}
