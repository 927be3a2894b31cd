//! The shared library that this program carries, and where it is put for the loader to find.

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

static BYTES: &[u8] = pollcatch_macros::shared_library!(pollcatch_preload);

/// Puts it in the folder under this name, without disturbing a process that has an earlier one loaded.
pub(super) fn write(folder: &Path, name: &str) -> Result<PathBuf> {
    ensure!(
        !BYTES.is_empty(),
        "this decoder was built without the library; install it with Cargo, for a *-linux-gnu target"
    );
    let path = std::path::absolute(folder)?.join(name);
    let is_plain = !path.to_string_lossy().contains([' ', ':', '$', '\n']);
    ensure!(
        is_plain,
        "LD_PRELOAD cannot name {}, which has a space, a colon or a $; choose another folder",
        path.display()
    );
    let put = || -> Result<()> {
        std::fs::create_dir_all(folder)?;
        let can_run = !rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        ensure!(can_run, "its file system is mounted `noexec`; choose another folder");
        if std::fs::read(&path).is_ok_and(|known| known == BYTES) {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(BYTES)?;
        file.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
        Ok(file.persist(&path).map(drop)?)
    };
    put().with_context(|| format!("cannot write {}", path.display())).map(|()| path)
}

/// The user's cache comes first, since a daemon's children will look for the library after `run` has ended.
pub(super) fn unpack(scratch: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(BYTES);
    let name = format!("libpollcatch-{:016x}.so", hasher.finish());
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|cache| cache.is_absolute());
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let cached = cache.and_then(|cache| write(&cache.join("pollcatch"), &name).ok());
    cached.map_or_else(|| write(scratch, &name).context("set XDG_CACHE_HOME to a folder that can hold a library"), Ok)
}
