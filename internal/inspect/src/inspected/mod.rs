//! A process or a core file: its memory, the files that it has mapped, and its threads.

mod core_file;
mod memory;
mod parts;
mod process;

pub(crate) use memory::Memory;
pub(crate) use parts::{Architecture, InspectedThread, Target, ThreadRegisters};
pub(crate) use process::describe_socket;

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub enum DumpSource {
    Process(u32),
    Core(PathBuf),
}

impl DumpSource {
    pub(crate) fn open(&self) -> Result<Target, String> {
        match self {
            DumpSource::Process(id) => process::open(*id),
            DumpSource::Core(path) => core_file::open(path).map_err(|problem| format!("{}: {problem}", path.display())),
        }
    }
}
