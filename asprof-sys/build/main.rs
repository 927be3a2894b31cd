//! Generates the bindings (feature `bindgen`) and fetches the library to embed (feature `bundled`).

#[cfg(feature = "bundled")]
mod bundle;

fn main() {
    println!("cargo::rerun-if-changed=build");
    #[cfg(feature = "bindgen")]
    generate_bindings();
    #[cfg(feature = "bundled")]
    embed_library();
}

/// A variable that is set and not empty. A change to it reruns this script.
#[cfg(any(feature = "bindgen", feature = "bundled"))]
fn var(name: &str) -> Option<std::ffi::OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var_os(name).filter(|value| !value.is_empty())
}

#[cfg(any(feature = "bindgen", feature = "bundled"))]
fn out_dir() -> std::path::PathBuf {
    std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR").into()
}

#[cfg(feature = "bindgen")]
fn generate_bindings() {
    let header = var("ASPROF_HEADER").unwrap_or_else(|| "vendor/asprof.h".into());
    let header = header.to_string_lossy();
    println!("cargo::rerun-if-changed={header}");
    bindgen::builder()
        .header(&*header)
        .allowlist_type("asprof_.*")
        .allowlist_var("ASPROF_MAX_.*")
        .disable_header_comment()
        .generate_comments(false)
        .layout_tests(false)
        .use_core()
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()
        .unwrap_or_else(|error| panic!("bindgen cannot read {header}: {error}. Check ASPROF_HEADER."))
        .write_to_file(out_dir().join("bindings.rs"))
        .expect("OUT_DIR is writable");
}

#[cfg(feature = "bundled")]
fn embed_library() {
    use std::path::PathBuf;

    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    let platform = match (&*target("OS"), &*target("ARCH")) {
        ("linux", "x86_64") => Some(bundle::X64),
        ("linux", "aarch64") => Some(bundle::ARM64),
        _ => None,
    };
    // docs.rs has no network and runs nothing, and the makers publish no build for other targets.
    let bytes = match platform.filter(|_| var("DOCS_RS").is_none()) {
        None => Ok(Vec::new()),
        Some(platform) => {
            let own_file = var("ASPROF_BUNDLE").map(PathBuf::from);
            if let Some(file) = &own_file {
                println!("cargo::rerun-if-changed={}", file.display());
            }
            let user_cache = || {
                // A build script runs in the crate's source folder, so an empty or relative path would write there.
                let folder = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
                Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("asprof"))
            };
            let cache = var("ASPROF_CACHE").map(PathBuf::from);
            if let Some(cache) = cache.as_ref().filter(|cache| cache.is_relative()) {
                return println!(
                    "cargo::error=ASPROF_CACHE={} is a relative path. Give an absolute one.",
                    cache.display()
                );
            }
            let sources = bundle::Sources {
                own_file,
                cache: cache.or_else(user_cache),
                mvn: "mvn".into(),
                releases_url: var("ASPROF_RELEASES_URL")
                    .map_or(bundle::RELEASES_URL.into(), |url| url.to_string_lossy().into_owned()),
                offline: is_offline(),
                scratch: out_dir().join("download"),
            };
            sources.fetch(&bundle::Release::pinned(include_str!("../vendor/checksums.txt"), platform))
        }
    };
    let file = out_dir().join("bundled.so");
    println!("cargo::metadata=bundled={}", file.display());
    match bytes {
        Ok(bytes) => std::fs::write(file, bytes).expect("OUT_DIR is writable"),
        Err(message) => {
            for line in message.lines() {
                println!("cargo::error={line}");
            }
        }
    }
}

/// Cargo does not pass `--offline` on to build scripts, so its command line is read as well.
#[cfg(feature = "bundled")]
fn is_offline() -> bool {
    #[cfg(unix)]
    let cargo = std::fs::read(format!("/proc/{}/cmdline", std::os::unix::process::parent_id())).unwrap_or_default();
    #[cfg(not(unix))]
    let cargo: Vec<u8> = Vec::new();
    std::env::var_os("CARGO_NET_OFFLINE").is_some_and(|value| value == "true")
        || cargo.split(|&byte| byte == 0).any(|arg| arg == b"--offline" || arg == b"--frozen")
}
