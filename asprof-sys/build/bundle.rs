//! Finds the bytes of `libasyncProfiler.so` for the `bundled` feature.
//!
//! Unpacking and downloading are left to `mvn`, `curl` or `wget`, and `tar`, so that a service's build compiles no
//! archive or TLS code for this.

use sha2::{Digest, Sha256};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const RELEASES_URL: &str = "https://github.com/async-profiler/async-profiler/releases/download";
const FILE_NAME: &str = "libasyncProfiler.so";

/// A target that the makers build for.
#[derive(Clone, Copy)]
pub struct Platform {
    name: &'static str,
    elf_machine: u16,
}

pub const X64: Platform = Platform { name: "linux-x64", elf_machine: 62 };
pub const ARM64: Platform = Platform { name: "linux-arm64", elf_machine: 183 };

pub struct Release {
    version: String,
    platform: Platform,
    sha256: String,
}

impl Release {
    /// The last release for `platform` in a table of "version platform checksum" lines.
    pub fn pinned(checksums: &str, platform: Platform) -> Release {
        checksums
            .lines()
            .rev()
            .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [version, name, sha256] if name == platform.name => {
                    Some(Release { version: version.into(), platform, sha256: sha256.into() })
                }
                _ => None,
            })
            .expect("checksums.txt lists every platform")
    }
}

pub struct Sources {
    pub own_file: Option<PathBuf>,
    pub cache: Option<PathBuf>,
    pub mvn: PathBuf,
    pub releases_url: String,
    pub offline: bool,
    pub scratch: PathBuf,
}

type Route = fn(&Sources, &Release) -> Result<PathBuf, String>;

impl Sources {
    /// Tries the user's file, the cache, Maven and the release archive, in that order.
    pub fn fetch(&self, release: &Release) -> Result<Vec<u8>, String> {
        if let Some(file) = &self.own_file {
            return read_own_file(file, release.platform);
        }
        let Release { version, platform, sha256 } = release;
        let cached = self.cache.as_ref().map(|dir| dir.join(version).join(platform.name).join(FILE_NAME));
        let mut tried = String::new();
        if let Some(path) = &cached {
            match fs::read(path) {
                Ok(bytes) if checksum(&bytes) == *sha256 => return Ok(bytes),
                Ok(_) => tried += &format!("\n  the cache: {} has a wrong checksum", path.display()),
                Err(error) => tried += &format!("\n  the cache: {}: {error}", path.display()),
            }
        }

        let routes: [(&str, Route); 2] = [("Maven", Self::via_maven), ("the release archive", Self::via_archive)];
        for (source, route) in routes {
            let _ = fs::remove_dir_all(&self.scratch);
            fs::create_dir_all(&self.scratch).map_err(|error| format!("{}: {error}", self.scratch.display()))?;
            match route(self, release).and_then(|path| fs::read(path).map_err(|error| error.to_string())) {
                Ok(bytes) if checksum(&bytes) == *sha256 => {
                    if let Some(path) = &cached {
                        // A read-only home only costs the next build a download.
                        let _ = store(path, &bytes);
                    }
                    return Ok(bytes);
                }
                Ok(bytes) => {
                    return Err(format!(
                        "async-profiler {version} from {source} has a wrong checksum: SHA-256 {}, expected {sha256}.\n\
                         It was not used. Check your mirror, or set ASPROF_BUNDLE to a {FILE_NAME} that you trust.",
                        checksum(&bytes)
                    ));
                }
                Err(reason) => tried += &format!("\n  {source}: {reason}"),
            }
        }
        Err(format!(
            "the `bundled` feature could not get async-profiler {version} for {}. Tried:{tried}\n\
             Build once online with mvn, curl or wget installed, or set ASPROF_BUNDLE to the path of a {FILE_NAME}.",
            platform.name
        ))
    }

    fn via_maven(&self, release: &Release) -> Result<PathBuf, String> {
        let mut mvn = Command::new(&self.mvn);
        mvn.args(["--quiet", "--batch-mode", "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:unpack"])
            .arg(format!("-Dartifact=tools.profiler:async-profiler:{}", release.version))
            .arg(format!("-DoutputDirectory={}", self.scratch.display()))
            .args(["-Daether.connector.connectTimeout=15000", "-Daether.connector.requestTimeout=15000"])
            .args(["-Dmaven.wagon.rto=15000", "-Dmaven.wagon.http.retryHandler.count=0"])
            .args(self.offline.then_some("--offline"));
        self.run(&mut mvn)?;
        Ok(self.scratch.join(release.platform.name).join(FILE_NAME))
    }

    fn via_archive(&self, release: &Release) -> Result<PathBuf, String> {
        if self.offline {
            return Err("not tried, because the build is offline".into());
        }
        let name = format!("async-profiler-{}-{}", release.version, release.platform.name);
        let url = format!("{}/v{}/{name}.tar.gz", self.releases_url.trim_end_matches('/'), release.version);
        // A network that drops packets must fail in seconds, so each tool tries once and gives up on silence.
        let curl = ["-fsSL", "--connect-timeout", "15", "--speed-time", "15", "-o", "release.tar.gz", "--", &url];
        let wget = ["-nv", "-T", "15", "-t", "1", "-O", "release.tar.gz", "--", &url];
        self.run(Command::new("curl").args(curl)).or_else(|first| {
            self.run(Command::new("wget").args(wget)).map_err(|second| format!("{url}: {first}; {second}"))
        })?;
        let member = format!("{name}/lib/{FILE_NAME}");
        self.run(Command::new("tar").args(["-xzf", "release.tar.gz", &member]))?;
        Ok(self.scratch.join(member))
    }

    fn run(&self, command: &mut Command) -> Result<(), String> {
        let program = command.get_program().to_string_lossy().into_owned();
        let output = command
            .current_dir(&self.scratch)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| format!("cannot run {program}: {error}"))?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        let first_line = said.lines().find(|line| line.contains(' ')).unwrap_or_default();
        Err(format!("{program} failed ({}): {first_line}", output.status))
    }
}

fn read_own_file(file: &Path, platform: Platform) -> Result<Vec<u8>, String> {
    let fix = format!("Set it to the absolute path of a {FILE_NAME} for {}.", platform.name);
    let bytes = fs::read(file).map_err(|error| format!("ASPROF_BUNDLE={}: {error}. {fix}", file.display()))?;
    if !bytes.starts_with(b"\x7fELF") || bytes.get(18..20) != Some(&platform.elf_machine.to_le_bytes()) {
        return Err(format!("ASPROF_BUNDLE={} is not a library for this target. {fix}", file.display()));
    }
    Ok(bytes)
}

/// Writes by rename, since parallel builds share the cache.
fn store(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let partial = path.with_extension(std::process::id().to_string());
    fs::write(&partial, bytes)?;
    fs::rename(partial, path)
}

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
