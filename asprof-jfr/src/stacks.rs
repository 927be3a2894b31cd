//! Stack traces, decoded on demand.

use crate::Error;
use crate::constants::{Constants, TextCache};
use crate::cursor::Cursor;
use crate::error::Fault;
use foldhash::HashMap;
use std::fmt;
use std::sync::Arc;

const MAX_FRAMES: usize = 1 << 16;

/// A function. It displays as `library.symbol`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frame {
    library: Arc<str>,
    symbol: Arc<str>,
}

impl Frame {
    /// A frame with these names.
    pub fn new(library: &str, symbol: &str) -> Frame {
        Frame { library: library.into(), symbol: symbol.into() }
    }

    /// The file name of the library or executable, or a Java class. It may be empty.
    pub fn library(&self) -> &str {
        &self.library
    }

    /// The demangled name of the function.
    pub fn symbol(&self) -> &str {
        &self.symbol
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.library.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{}", self.library, self.symbol)
    }
}

/// Frames, from the innermost outwards.
pub type Stack = Arc<[Arc<Frame>]>;

/// Names a stack within one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackId(pub(crate) u64);

/// Decodes one chunk's stacks, each once. See [`Chunk::stacks`](crate::Chunk::stacks).
#[derive(Debug)]
pub struct Stacks<'a> {
    constants: &'a Constants,
    offset: u64,
    class: Option<usize>,
    texts: TextCache,
    frames: HashMap<u64, Arc<Frame>>,
    stacks: HashMap<StackId, Stack>,
    /// How many more bytes of names may be handed out. Shared names let a small file stand for a vast one.
    allowance: usize,
}

impl<'a> Stacks<'a> {
    pub(crate) fn new(constants: &'a Constants, offset: u64) -> Stacks<'a> {
        Stacks {
            constants,
            offset,
            class: constants.metadata.find("jdk.types.StackTrace"),
            texts: TextCache::default(),
            frames: HashMap::default(),
            stacks: HashMap::default(),
            allowance: constants.len().saturating_mul(1024).saturating_add(16 << 20),
        }
    }

    /// The stack with this id, which is empty if the chunk lacks it.
    pub fn get(&mut self, id: StackId) -> Result<Stack, Error> {
        if let Some(stack) = self.stacks.get(&id) {
            return Ok(Arc::clone(stack));
        }
        let Some((class, trace)) = self.class.and_then(|class| Some((class, self.constants.get(class, id.0)?))) else {
            return Ok(Stack::default());
        };
        let frames = self.decode(class, trace).unwrap_or_default();
        let names =
            frames.iter().fold(0usize, |sum, frame| sum.saturating_add(frame.library.len() + frame.symbol.len()));
        let too_large = Fault::Limit(&"its stacks' names are over 1,024 times the size of its constants");
        self.allowance = self.allowance.checked_sub(names).ok_or_else(|| too_large.at(self.offset, "the chunk"))?;
        Ok(Arc::clone(self.stacks.entry(id).or_insert(frames.into())))
    }

    fn decode(&mut self, class: usize, trace: Cursor<'_>) -> Option<Vec<Arc<Frame>>> {
        let metadata = &self.constants.metadata;
        let (frames, mut input) =
            metadata.field(class, trace, "frames").filter(|(frames, _)| frames.array && !frames.pooled)?;
        let count = input.count().ok()?.min(MAX_FRAMES);
        let frame = |_| {
            let (method, mut key) = metadata.field(frames.class, input, "method")?;
            metadata.skip_value(frames.shape, frames.class, &mut input, 0).ok()?;
            Some(self.frame(method.class, key.int().ok()?))
        };
        (0..count).map(frame).collect()
    }

    fn frame(&mut self, class: usize, key: u64) -> Arc<Frame> {
        let Stacks { constants, texts, frames, .. } = self;
        Arc::clone(frames.entry(key).or_insert_with(|| {
            let mut text = |field: &str| constants.field_text(class, constants.get(class, key)?, field, texts, 0);
            Arc::new(Frame {
                library: text("type").unwrap_or_default(),
                symbol: text("name").unwrap_or("<unknown>".into()),
            })
        }))
    }
}
