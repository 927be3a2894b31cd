//! A core file, from the kernel or from `gcore`.

use super::memory::Memory;
use super::parts::{Architecture, InspectedThread, MappedFile, Target, ThreadRegisters};
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The key of the entry point in the auxiliary vector.
const AT_ENTRY: u64 = 9;
/// In a thread's status, the index of the word with its id, and of its first register.
const ID_WORD: usize = 4;
const FIRST_REGISTER: usize = 14;
/// Where the status has each register, in the order of DWARF's numbers. On aarch64 the two orders are the same.
const X86_64_ORDER: [usize; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];
/// More than this much of notes is damage.
const MAX_NOTES_LEN: u64 = 256 << 20;

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

fn thread(status: &[u8], architecture: Architecture) -> Option<InspectedThread> {
    let words = words(status);
    let register = |index: usize| words.get(FIRST_REGISTER + index).copied();
    let (pc, argument, all) = match architecture {
        Architecture::X86_64 => {
            (register(16)?, register(14), std::array::from_fn(|number| register(*X86_64_ORDER.get(number)?)))
        }
        Architecture::Aarch64 => (register(32)?, register(0), std::array::from_fn(register)),
    };
    let registers = ThreadRegisters { pc, sp: all[architecture.sp()]?, all };
    Some(InspectedThread { id: *words.get(ID_WORD)? as u32, name: String::new(), registers: Some(registers), argument })
}

/// The note has a count and the size of a page, then each mapping's start, end and offset, and then their paths.
fn mapped_files(note: &[u8]) -> Option<Vec<MappedFile>> {
    let words = words(note);
    let len = usize::try_from(*words.first()?).ok()?.checked_mul(3)?;
    let mappings = words.get(2..)?.get(..len)?.chunks(3);
    let mut files = Vec::new();
    for (mapping, path) in
        mappings.zip(note[8 * (2 + len)..].split(|&byte| byte == 0)).filter(|(mapping, _)| mapping[2] == 0)
    {
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path));
        files.push(MappedFile { start: mapping[0], path: path.into(), aliases: Vec::new() });
    }
    Some(files)
}

pub(super) fn open(path: &Path) -> Result<Target, String> {
    // Opening a pipe could hang.
    let metadata = path.metadata().map_err(|error| format!("{error}; give a process's id, or a core file"))?;
    let not_core = || {
        "it is not the core file of a 64-bit Linux process; give a process's id, or make a core with `gcore`"
            .to_string()
    };
    if !metadata.is_file() {
        return Err(not_core());
    }
    let file = File::open(path).map_err(|error| error.to_string())?;
    let data = ReadCache::new(&file);
    let header = FileHeader64::<LE>::parse(&data)
        .ok()
        .filter(|header| header.e_type(LE) == elf::ET_CORE)
        .ok_or_else(not_core)?;
    let architecture = match header.e_machine(LE) {
        elf::EM_X86_64 => Architecture::X86_64,
        elf::EM_AARCH64 => Architecture::Aarch64,
        _ => return Err("it is of a machine that is neither x86-64 nor aarch64".into()),
    };
    let (mut segments, mut heap, mut files, mut threads) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut entry, mut is_cut, mut budget) = (0, false, metadata.len());
    for segment in
        header.program_headers(LE, &data).map_err(|_| "it is cut short or damaged, before its list of segments")?
    {
        let (offset, full_len) = segment.file_range(LE);
        // Segments do not overlap, so together they are no longer than the file.
        let len = full_len.min(metadata.len().saturating_sub(offset)).min(budget);
        budget -= len;
        is_cut |= len < full_len;
        if segment.p_type(LE) == elf::PT_LOAD && len > 0 {
            let addresses = segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(len);
            if segment.p_flags(LE) & elf::PF_W != 0 {
                heap.push(addresses.clone());
            }
            segments.push((addresses, offset));
        }
        let Some(Ok(Some(mut notes))) = (len == full_len && len <= MAX_NOTES_LEN).then(|| segment.notes(LE, &data))
        else {
            continue;
        };
        while let Ok(Some(note)) = notes.next() {
            match note.n_type(LE) {
                _ if note.name() != elf::ELF_NOTE_CORE => {}
                elf::NT_PRSTATUS => threads.extend(thread(note.desc(), architecture)),
                elf::NT_FILE => files.extend(mapped_files(note.desc()).unwrap_or_default()),
                elf::NT_AUXV => {
                    entry =
                        words(note.desc()).chunks_exact(2).find(|pair| pair[0] == AT_ENTRY).map_or(0, |pair| pair[1])
                }
                _ => {}
            }
        }
    }
    let mut notes = Vec::new();
    if files.is_empty() {
        let cause = if is_cut { "is cut short, and so has" } else { "has" };
        return Err(format!("it {cause} no list of the files that were mapped; make another with `gcore`"));
    } else if is_cut {
        notes.push("The core file is cut short, so tasks may be missing.".into());
    }
    drop(data);
    Ok(Target {
        architecture,
        memory: Memory::new(file, segments),
        heap,
        files,
        entry,
        threads,
        process_id: None,
        notes,
    })
}
