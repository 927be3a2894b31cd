//! A running process, through `/proc`. Nothing here stops it, signals it or attaches to it.

use super::memory::Memory;
use super::parts::{Architecture, InspectedThread, MappedFile, Target, ThreadRegisters};
use procfs::process::{FDTarget, MMPermissions, MMapPath, MemoryPageFlags, PageInfo, Process, Syscall};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The key of the entry point in the auxiliary vector.
const AT_ENTRY: u64 = 9;
/// How many pages are asked about at once.
const PAGES_AT_ONCE: u64 = 1 << 16;

fn explain(id: u32, error: &std::io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => format!("there is no process {id}"),
        ErrorKind::PermissionDenied => format!(
            "reading process {id} needs the right to trace it. Run this as root, or as the same user with CAP_SYS_PTRACE \
             (in a container, `--cap-add SYS_PTRACE`), or set kernel.yama.ptrace_scope to 0"
        ),
        _ => format!("process {id} cannot be read: {error}"),
    }
}

/// The parts of these addresses that have been written. To read any other page would make the kernel map it.
fn in_use(process: &Process, addresses: Range<u64>) -> Vec<Range<u64>> {
    let Ok(mut page_map) = process.pagemap() else { return vec![addresses] };
    let (page_len, mut runs) = (procfs::page_size(), Vec::<Range<u64>>::new());
    let pages = addresses.start / page_len..addresses.end / page_len;
    for first in pages.clone().step_by(PAGES_AT_ONCE as usize) {
        let end = pages.end.min(first + PAGES_AT_ONCE);
        let Ok(infos) = page_map.get_range_info(first as usize..end as usize) else { return vec![addresses] };
        for (page, info) in (first..).zip(infos) {
            if matches!(info, PageInfo::MemoryPage(flags) if !flags.contains(MemoryPageFlags::PRESENT)) {
                continue;
            }
            match runs.last_mut().filter(|run| run.end == page * page_len) {
                Some(run) => run.end += page_len,
                None => runs.push(page * page_len..(page + 1) * page_len),
            }
        }
    }
    runs
}

fn threads(process: &Process) -> Vec<InspectedThread> {
    let mut threads = Vec::new();
    for task in process.tasks().into_iter().flatten().flatten() {
        let (mut registers, mut argument) = (None, None);
        if let Ok(Syscall::Blocked { argument_registers, stack_pointer, program_counter, .. }) = task.syscall() {
            registers = Some(ThreadRegisters { pc: program_counter, sp: stack_pointer, all: [None; 32] });
            argument = Some(argument_registers[0]);
        }
        let name = task.stat().map(|stat| stat.comm).unwrap_or_default();
        threads.push(InspectedThread { id: task.tid as u32, name, registers, argument });
    }
    threads
}

pub(super) fn open(id: u32) -> Result<Target, String> {
    let folder = PathBuf::from(format!("/proc/{id}"));
    let file = std::fs::File::open(folder.join("mem")).map_err(|error| explain(id, &error))?;
    let gone = |_| format!("process {id} has ended");
    let process = Process::new_with_root(folder.clone()).map_err(gone)?;
    let (mut heap, mut files) = (Vec::new(), Vec::new());
    for map in process.maps().map_err(gone)? {
        let (start, end) = map.address;
        if let MMapPath::Path(path) = &map.pathname {
            // To read a device's memory can act on the device.
            if map.offset == 0 && !path.starts_with("/dev") {
                let path = Path::new(
                    path.to_str()
                        .and_then(|path| path.strip_suffix(" (deleted)"))
                        .map_or(path.as_os_str(), AsRef::as_ref),
                );
                let in_its_root = folder.join("root").join(path.strip_prefix("/").unwrap_or(path));
                let aliases =
                    vec![folder.join(format!("map_files/{start:x}-{end:x}")), in_its_root, folder.join("exe")];
                files.push(MappedFile { start, path: path.into(), aliases });
            }
        } else if map.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE) {
            heap.extend(in_use(&process, start..end));
        }
    }
    if files.is_empty() {
        return Err(format!("process {id} has ended, or is a thread of the kernel's"));
    }
    Ok(Target {
        architecture: if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 },
        memory: Memory::new(file, vec![(0..i64::MAX as u64, 0)]),
        heap,
        files,
        entry: process.auxv().ok().and_then(|vector| vector.get(&AT_ENTRY).copied()).unwrap_or(0),
        threads: threads(&process),
        process_id: Some(id),
        notes: Vec::new(),
    })
}

/// Returns a function that says what a descriptor of this process is connected to.
pub(crate) fn describe_socket(id: u32) -> impl Fn(i32) -> Option<String> {
    let process = Process::new(id as i32).ok();
    let sockets = process.iter().flat_map(|process| [process.tcp(), process.tcp6()]).flatten().flatten();
    let sockets: foldhash::HashMap<u64, _> = sockets.map(|socket| (socket.inode, socket)).collect();
    move |descriptor| {
        let FDTarget::Socket(inode) = process.as_ref()?.fd_from_fd(descriptor).ok()?.target else { return None };
        let socket = sockets.get(&inode)?;
        Some(match socket.remote_address.port() {
            0 => format!("a connection to {}", socket.local_address),
            _ => format!("the peer {}", socket.remote_address),
        })
    }
}
