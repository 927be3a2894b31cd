//! What a process and a core file have in common.

use super::memory::Memory;
use std::ops::Range;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    /// The numbers that DWARF gives the stack pointer and the frame pointer.
    pub(crate) fn sp(self) -> usize {
        if self == Architecture::X86_64 { 7 } else { 31 }
    }

    pub(crate) fn fp(self) -> usize {
        if self == Architecture::X86_64 { 6 } else { 29 }
    }

    /// Whether a call leaves this register as it was.
    pub(crate) fn is_preserved(self, register: usize) -> bool {
        if self == Architecture::X86_64 { matches!(register, 3 | 6 | 12..=15) } else { (19..=29).contains(&register) }
    }
}

/// The kernel shows only the program counter and the stack pointer of a thread that is not stopped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ThreadRegisters {
    pub(crate) pc: u64,
    pub(crate) sp: u64,
    /// By the numbers that DWARF gives them.
    pub(crate) all: [Option<u64>; 32],
}

#[derive(Clone, Debug)]
pub(crate) struct InspectedThread {
    pub(crate) id: u32,
    pub(crate) name: String,
    /// `None` for one that is on a CPU.
    pub(crate) registers: Option<ThreadRegisters>,
    /// The first argument of the system call that it is blocked in. For a futex, that is the lock's address.
    pub(crate) argument: Option<u64>,
}

/// Where the start of a file is mapped.
#[derive(Clone, Debug)]
pub(crate) struct MappedFile {
    pub(crate) start: u64,
    pub(crate) path: PathBuf,
    /// Other paths that may reach the same file, as when it is in a container or has been replaced.
    pub(crate) aliases: Vec<PathBuf>,
}

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) architecture: Architecture,
    pub(crate) memory: Memory,
    /// The memory that is writable and in use.
    pub(crate) heap: Vec<Range<u64>>,
    pub(crate) files: Vec<MappedFile>,
    /// The address of the program's entry point.
    pub(crate) entry: u64,
    pub(crate) threads: Vec<InspectedThread>,
    /// `None` for a core file.
    pub(crate) process_id: Option<u32>,
    pub(crate) notes: Vec<String>,
}
