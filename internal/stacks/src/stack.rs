//! Frames and stacks, whoever took them.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, OnceLock};

/// A program or a shared library. A text that is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Module {
    pub path: Arc<str>,
    /// In hexadecimal.
    pub build_id: Arc<str>,
    /// The folder that it was built in, which relative source paths start from.
    pub root: Arc<str>,
    pub is_program: bool,
}

impl Module {
    /// Its file's name.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// A place in a module's code, as its file numbers it. For a caller it lies inside the call instruction.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub module: Arc<Module>,
    pub offset: u64,
}

/// A function's name, its file and the line.
pub type Function = (Arc<str>, Option<Arc<str>>, u32);

/// A function, inlined or not. It displays as `library.symbol`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frame {
    /// The file name of the library or program.
    pub library: Arc<str>,
    /// The demangled name, or empty.
    pub symbol: Arc<str>,
    pub file: Option<Arc<str>>,
    /// 0 if it is not known.
    pub line: u32,
    /// Whether it shares its address with the next frame, its caller.
    pub inlined: bool,
    /// `None` in a stack that async-profiler took.
    pub address: Option<Address>,
}

const CUT: &str = "[stack cut]";

impl Frame {
    pub fn new(library: &str, symbol: &str) -> Frame {
        Frame { library: library.into(), symbol: symbol.into(), ..Frame::default() }
    }

    /// What ends a stack whose outer frames could not be found.
    pub fn cut() -> Frame {
        Frame::new("", CUT)
    }

    /// The frames of the functions at one address, the innermost first. Without any, one that has no name.
    pub fn at(address: Option<Address>, mut functions: Vec<Function>) -> Vec<Arc<Frame>> {
        functions.extend(functions.is_empty().then(Function::default));
        let library: Arc<str> = address.as_ref().map_or("", |address| address.module.name()).into();
        let last = functions.len() - 1;
        let frame = |(index, (symbol, file, line)): (usize, Function)| {
            let (library, address) = (Arc::clone(&library), address.clone());
            Arc::new(Frame { library, symbol, file, line, inlined: index < last, address })
        };
        functions.into_iter().enumerate().map(frame).collect()
    }

    pub fn is_cut(&self) -> bool {
        *self.symbol == *CUT
    }

    /// Its name, or else its module and offset.
    pub fn symbol_or_address(&self) -> std::borrow::Cow<'_, str> {
        if self.symbol.is_empty() { self.to_string().into() } else { (*self.symbol).into() }
    }

    /// `file:line`.
    pub fn place(&self) -> Option<String> {
        self.file.as_ref().filter(|_| self.line > 0).map(|file| format!("{file}:{}", self.line))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.library.is_empty() { "" } else { "." };
        match &self.address {
            Some(address) if self.symbol.is_empty() => write!(f, "{}{dot}{:#x}", self.library, address.offset),
            None if self.symbol.is_empty() && self.library.is_empty() => f.write_str("[unknown]"),
            _ => write!(f, "{}{dot}{}", self.library, self.symbol),
        }
    }
}

/// Answers that the analysis has worked out from a stack's names. They are kept here, since that is slow and stacks recur.
#[derive(Debug, Default)]
pub struct Memo {
    /// How many frames are inside the innermost poll.
    pub poll_depth: OnceLock<usize>,
    /// Whether it is inside `allow_blocking`, and inside `block_in_place`.
    pub excuses: OnceLock<[bool; 2]>,
    /// Which of the analysis's kinds of futex it waits on.
    pub futex_kind: OnceLock<Option<usize>>,
}

#[derive(Debug)]
struct Frames {
    hash: u64,
    frames: Box<[Arc<Frame>]>,
    memo: Memo,
}

/// Frames, from the innermost outwards. It is cheap to clone and to hash.
#[derive(Clone, Debug)]
pub struct Stack(Arc<Frames>);

impl Stack {
    /// Whether it ends before the thread's outermost frame.
    pub fn is_cut(&self) -> bool {
        self.last().is_some_and(|frame| frame.is_cut())
    }

    /// The frames at each address.
    pub fn by_address(&self) -> impl DoubleEndedIterator<Item = &[Arc<Frame>]> {
        self.split_inclusive(|frame| !frame.inlined)
    }

    pub fn memo(&self) -> &Memo {
        &self.0.memo
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Default for Stack {
    fn default() -> Stack {
        static EMPTY: LazyLock<Stack> = LazyLock::new(|| Stack::from_iter([]));
        EMPTY.clone()
    }
}

impl FromIterator<Arc<Frame>> for Stack {
    fn from_iter<I: IntoIterator<Item = Arc<Frame>>>(frames: I) -> Stack {
        let frames: Box<[Arc<Frame>]> = frames.into_iter().collect();
        let mut hasher = foldhash::fast::FixedState::default().build_hasher();
        for frame in &frames {
            // Each process unpacks async-profiler to a path of its own, so many stacks differ in nothing else.
            match &frame.address {
                Some(address) => (address.offset, &address.module.path, &address.module.build_id).hash(&mut hasher),
                None => (&frame.symbol, &frame.library).hash(&mut hasher),
            }
        }
        Stack(Arc::new(Frames { hash: hasher.finish(), frames, memo: Memo::default() }))
    }
}

impl From<&asprof_jfr::Stack> for Stack {
    fn from(stack: &asprof_jfr::Stack) -> Stack {
        stack.iter().map(|frame| Arc::new(Frame::new(frame.library(), frame.symbol()))).collect()
    }
}

impl std::ops::Deref for Stack {
    type Target = [Arc<Frame>];

    fn deref(&self) -> &[Arc<Frame>] {
        &self.0.frames
    }
}

impl PartialEq for Stack {
    fn eq(&self, other: &Stack) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.hash == other.0.hash && **self == **other)
    }
}

impl Eq for Stack {}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

impl PartialOrd for Stack {
    fn partial_cmp(&self, other: &Stack) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Stack {
    fn cmp(&self, other: &Stack) -> std::cmp::Ordering {
        (**self).cmp(&**other)
    }
}
