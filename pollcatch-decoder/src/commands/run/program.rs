//! Refuses a program that the library cannot be loaded into, or whose tasks it could not time.

use anyhow::{Context, Result, bail};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use pollcatch_tokio_abi::linked;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const INSTEAD: &str = "Build it with `#[pollcatch::main]` instead";

/// The file that a shell would run.
fn resolve(name: &OsStr) -> Result<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let can_run = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    let hint = if Path::new(name).is_file() { format!("; write ./{}", name.display()) } else { String::new() };
    let found = std::env::split_paths(&folders).map(|folder| folder.join(name)).find(can_run);
    found.with_context(|| format!("no program named {} is in PATH{hint}", name.display()))
}

/// A script, or a file that only the kernel may read, is left for the processes themselves to judge.
pub(super) fn check(name: &OsStr, any_tokio: bool) -> Result<()> {
    let path = resolve(name)?;
    let name = name.display();
    let file = path.metadata().with_context(|| format!("cannot run {name}"))?;
    let has_capabilities = rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64]).is_ok();
    if file.is_file() && (file.mode() & 0o6000 != 0 || has_capabilities) {
        bail!(
            "{name} is setuid, setgid or has capabilities, so the loader would ignore our library. Run a plain copy of it"
        );
    }
    let bytes = if file.is_file() { std::fs::read(&path).unwrap_or_default() } else { Vec::new() };
    if !bytes.starts_with(&object::elf::ELFMAG) {
        return Ok(());
    }
    let machine = if cfg!(target_arch = "aarch64") { object::elf::EM_AARCH64 } else { object::elf::EM_X86_64 };
    let elf = ElfFile64::<object::Endianness>::parse(&*bytes).ok();
    let Some(elf) = elf.filter(|elf| elf.elf_header().e_machine(elf.endian()) == machine) else {
        bail!(
            "{name} is damaged, or is for another architecture than this decoder's, {}. Run it on its own, with a decoder built there",
            std::env::consts::ARCH
        );
    };
    match elf.elf_program_headers().iter().find_map(|header| header.interpreter(elf.endian(), &*bytes).ok()?) {
        None => {
            bail!("{name} is statically linked, so no library can be loaded into it. Build it for a *-linux-gnu target")
        }
        Some(loader) if String::from_utf8_lossy(loader).contains("musl") != cfg!(target_env = "musl") => {
            bail!("{name} uses another C library than this decoder. Build it for a *-linux-gnu target")
        }
        Some(_) if any_tokio || !linked::has_tokio(&bytes) || linked::has_pollcatch(&bytes) => Ok(()),
        // The library then checks the order of each vtable by its symbols.
        Some(_) if linked::has_task_symbols(&bytes) && linked::may_be_newer(&linked::tokio_versions(&bytes)) => Ok(()),
        // rustup has a Tokio, and only hands over to the real Cargo.
        Some(_) if path.file_name().is_some_and(|name| name == "cargo") => Ok(()),
        Some(_) => linked::check_versions(&linked::tokio_versions(&bytes))
            .or_else(|reason| bail!("{name} cannot be recorded, because {reason}. {INSTEAD}, or with a tested Tokio, or keep its symbols, or pass --any-tokio")),
    }
}
