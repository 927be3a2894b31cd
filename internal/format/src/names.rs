//! The texts, modules, frames and stacks that poll records name by number. Each file defines those that it uses.

use super::wire::{Reader, Writer, pack};
use foldhash::HashMap;
use pollcatch_stacks::{Address, Frame, Module, Stack};
use std::sync::Arc;

const TEXT: u8 = 0;
const MODULE: u8 = 1;
const LOCATION: u8 = 2;
const NODE: u8 = 3;
/// The most functions kept at one address, so that its entry fits an event.
const MAX_INLINED: usize = 100;
const MAX_FRAMES: usize = 4096;
/// A writer that knows more than this starts afresh, which bounds its memory.
const MAX_KNOWN: usize = 50_000;

/// Numbers things, and queues the definitions that the file lacks. The number 0 means none.
#[derive(Debug, Default)]
pub struct NamesWriter {
    last: u64,
    texts: HashMap<Arc<str>, u64>,
    modules: HashMap<Arc<Module>, u64>,
    locations: HashMap<Box<[Arc<Frame>]>, u64>,
    nodes: HashMap<(u64, u64), u64>,
    stacks: HashMap<Stack, u64>,
    entries: Vec<Vec<u8>>,
}

impl NamesWriter {
    /// Has everything defined again at its next use, under a new number.
    pub fn forget(&mut self) {
        *self = NamesWriter { last: self.last, ..NamesWriter::default() };
    }

    /// The payloads of the definitions made since the last call.
    pub fn take(&mut self, run: u64) -> Vec<Vec<u8>> {
        let payloads = pack(&run.to_le_bytes(), std::mem::take(&mut self.entries));
        if self.texts.len() + self.nodes.len() > MAX_KNOWN {
            self.forget();
        } else if self.stacks.len() > MAX_KNOWN / 100 {
            self.stacks.clear();
        }
        payloads
    }

    fn define(&mut self, kind: u8, fields: impl FnOnce(Writer) -> Writer) -> u64 {
        self.last += 1;
        self.entries.push(fields(Writer::default().u8(kind).ints(&[self.last])).0);
        self.last
    }

    pub(super) fn text(&mut self, text: Option<&str>) -> u64 {
        let Some(text) = text.filter(|text| !text.is_empty()) else { return 0 };
        self.texts.get(text).copied().unwrap_or_else(|| {
            let number = self.define(TEXT, |out| out.text(text));
            *self.texts.entry(text.into()).or_insert(number)
        })
    }

    fn module(&mut self, module: &Arc<Module>) -> u64 {
        self.modules.get(module).copied().unwrap_or_else(|| {
            let texts = [&module.path, &module.build_id, &module.root].map(|text| self.text(Some(text)));
            let number = self.define(MODULE, |out| out.ints(&texts).ints(&[module.is_program.into()]));
            *self.modules.entry(Arc::clone(module)).or_insert(number)
        })
    }

    /// `frames` are the functions at one address, the innermost first.
    fn location(&mut self, frames: &[Arc<Frame>]) -> u64 {
        self.locations.get(frames).copied().unwrap_or_else(|| {
            let address = frames.first().and_then(|frame| frame.address.as_ref());
            let mut ints = address.map_or(vec![0, 0], |address| vec![self.module(&address.module), address.offset]);
            let kept = &frames[frames.len().saturating_sub(MAX_INLINED)..];
            ints.push(kept.len() as u64);
            for frame in kept {
                ints.extend([self.text(Some(&frame.symbol)), self.text(frame.file.as_deref()), frame.line.into()]);
            }
            let number = self.define(LOCATION, |out| out.ints(&ints));
            *self.locations.entry(frames.into()).or_insert(number)
        })
    }

    pub(super) fn stack(&mut self, stack: &Stack) -> u64 {
        self.stacks.get(stack).copied().unwrap_or_else(|| {
            let number = stack.by_address().rev().fold(0, |caller, frames| {
                let key = (caller, self.location(frames));
                self.nodes.get(&key).copied().unwrap_or_else(|| {
                    let number = self.define(NODE, |out| out.ints(&[key.0, key.1]));
                    *self.nodes.entry(key).or_insert(number)
                })
            });
            *self.stacks.entry(stack.clone()).or_insert(number)
        })
    }
}

#[derive(Debug)]
enum NameEntry {
    Text(Arc<str>),
    Module([u64; 4]),
    Location([u64; 2], Vec<[u64; 3]>),
    Node([u64; 2]),
}

/// The definitions read so far, by run and number. They may come in any order.
#[derive(Debug, Default)]
pub struct Names {
    entries: HashMap<(u64, u64), NameEntry>,
    locations: HashMap<(u64, u64), Vec<Arc<Frame>>>,
    stacks: HashMap<(u64, u64), Stack>,
    /// How many frames have been handed out, and bytes read. Shared nodes let a small file stand for a vast one.
    frames_made: usize,
    bytes_read: usize,
    /// How often something that a record names was not defined.
    pub missing: u64,
}

impl Names {
    pub const NAME: &str = "pollcatch.NamesV1";

    /// `None` if the bytes are malformed.
    pub fn add(&mut self, bytes: &[u8]) -> Option<()> {
        self.bytes_read += bytes.len();
        let input = &mut Reader(bytes);
        let run = input.u64()?;
        while let Some(kind) = input.u8() {
            let number = input.int()?;
            let entry = match kind {
                TEXT => NameEntry::Text(input.text()?.into()),
                MODULE => NameEntry::Module(input.ints()?),
                LOCATION => NameEntry::Location(input.ints()?, input.list(Reader::ints)?),
                NODE => NameEntry::Node(input.ints().filter(|&[caller, _]| caller < number)?),
                _ => return None,
            };
            self.entries.entry((run, number)).or_insert(entry);
        }
        Some(())
    }

    pub(super) fn text(&mut self, run: u64, number: u64) -> Option<Arc<str>> {
        match self.entries.get(&(run, number)) {
            Some(NameEntry::Text(text)) => Some(Arc::clone(text)),
            _ => {
                self.missing += u64::from(number != 0);
                None
            }
        }
    }

    fn module(&mut self, run: u64, number: u64) -> Option<Arc<Module>> {
        let &NameEntry::Module([path, build_id, root, flags]) = self.entries.get(&(run, number))? else { return None };
        let [path, build_id, root] = [path, build_id, root].map(|text| self.text(run, text).unwrap_or_default());
        Some(Arc::new(Module { path, build_id, root, is_program: flags & 1 != 0 }))
    }

    fn location(&mut self, run: u64, number: u64) -> Option<&[Arc<Frame>]> {
        if !self.locations.contains_key(&(run, number)) {
            let NameEntry::Location([module, offset], functions) = self.entries.get(&(run, number))? else {
                return None;
            };
            let (module, offset, functions) = (*module, *offset, functions.clone());
            let address = self.module(run, module).map(|module| Address { module, offset });
            let function = |[symbol, file, line]: [u64; 3]| {
                (self.text(run, symbol).unwrap_or_default(), self.text(run, file), line as u32)
            };
            let frames = Frame::at(address, functions.into_iter().map(function).collect());
            self.locations.insert((run, number), frames);
        }
        self.locations.get(&(run, number)).map(Vec::as_slice)
    }

    /// A stack whose outer part is not defined is cut there.
    pub(super) fn stack(&mut self, run: u64, number: u64) -> Stack {
        if let Some(stack) = self.stacks.get(&(run, number)) {
            return stack.clone();
        }
        let room = MAX_FRAMES.min((self.bytes_read * 256 + (16 << 20)).saturating_sub(self.frames_made));
        let (mut frames, mut node) = (Vec::new(), number);
        for _ in 0..room {
            let Some(&NameEntry::Node([caller, location])) = self.entries.get(&(run, node)) else { break };
            let Some(found) = self.location(run, location).filter(|_| frames.len() < room) else { break };
            frames.extend_from_slice(found);
            node = caller;
        }
        if node != 0 {
            self.missing += u64::from(frames.len() < MAX_FRAMES);
            frames.push(Arc::new(Frame::cut()));
        }
        self.frames_made += frames.len();
        self.stacks.entry((run, number)).or_insert(frames.into_iter().collect()).clone()
    }

    /// Frees the stacks that have been built, once there are many.
    pub fn sweep(&mut self) {
        if self.stacks.len() > 4096 {
            self.frames_made = self.frames_made.saturating_sub(self.stacks.drain().map(|(_, stack)| stack.len()).sum());
        }
    }
}
