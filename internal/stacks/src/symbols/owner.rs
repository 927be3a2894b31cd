//! Whose code a frame is. Its source path says; in a build without lines, its crate's name has to.

use super::names::{crate_name, is_nameless};
use crate::Frame;

/// Crates that carry a program's code rather than do its work.
const RUNTIME: &str = "std core alloc test hashbrown __rustc compiler_builtins std_detect tokio tokio_util tokio_stream \
    tokio_rustls mio socket2 futures futures_core futures_util futures_task futures_executor futures_channel \
    futures_lite pin_project pin_project_lite async_executor async_task async_std async_io smol pollcatch asprof tracing \
    asprof_sys pollcatch_preload pollcatch_report pollcatch_format pollcatch_tokio_abi mimalloc libmimalloc_sys tikv_jemallocator tikv_jemalloc_sys \
    jemallocator snmalloc_rs http_body http_body_util async_compression compression_codecs compression_core \
    tracing_core tracing_subscriber tracing_futures hyper hyper_util h2 axum axum_core tower tower_http tower_service \
    tonic actix actix_rt actix_web actix_http actix_server actix_service actix_utils warp rocket parking_lot \
    parking_lot_core lock_api crossbeam crossbeam_utils crossbeam_channel crossbeam_deque crossbeam_epoch once_cell";

/// Well-known crates that do a program's work. They are never taken for the program's own.
const LIBRARIES: &str = "serde serde_core serde_json serde_yaml serde_path_to_error simd_json prost bincode toml \
    toml_edit csv csv_core regex regex_automata regex_syntax aho_corasick memchr itoa ryu zmij bytes http \
    httparse indexmap smallvec rand rand_core rand_chacha rustls ring aws_lc_rs aws_lc_sys openssl \
    openssl_sys native_tls argon2 bcrypt blowfish scrypt pbkdf2 password_hash blake2 blake3 sha1 sha2 digest hmac flate2 \
    miniz_oxide zstd zstd_safe brotli reqwest ureq ureq_proto sqlx sqlx_core sqlx_postgres sqlx_sqlite diesel rusqlite \
    postgres tokio_postgres redis rayon rayon_core image log env_logger";

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    /// The system, the standard library, an executor or a server framework.
    Runtime,
    /// A dependency, or a shared library.
    Library,
    /// The program's own, by its source path or by `--own`.
    Own,
    /// Written into the program by a derive macro.
    Derived,
    /// A crate that is on no list, in a build without lines.
    Unfamiliar(&'a str),
    /// Code in a file whose names were stripped.
    Unnamed,
}

/// Whether the frame is in the C library, the loader, the kernel or async-profiler.
pub fn is_system(frame: &Frame) -> bool {
    if frame.address.as_ref().is_some_and(|address| address.module.is_program) {
        return false;
    }
    let name = match frame.symbol.strip_prefix('/') {
        Some(path) => path.rsplit('/').next().unwrap_or_default(),
        None => &frame.library,
    };
    let stem = name.split_once(".so").map_or("", |(stem, _)| stem);
    let stem = stem.split_once('-').map_or(stem, |(stem, _)| stem);
    is_listed("libc libpthread libm libdl librt libgcc_s ld linux libasyncProfiler", stem)
        || name.starts_with('[')
        || name == "kernel"
}

/// The name of the program or library that holds the frame, as a crate would spell it.
pub fn file_crate(frame: &Frame) -> String {
    let name = frame.library.split(['.', ' ']).next().unwrap_or_default();
    // Cargo adds a hash to a test's name.
    let unhashed = name.rsplit_once('-').filter(|(_, hash)| hash.len() == 16).map_or(name, |(name, _)| name);
    unhashed.replace('-', "_")
}

/// For a source file that is not the program's own: its crate, and its path inside that.
pub(super) fn foreign_crate(file: &str) -> Option<(String, &str)> {
    let after = |marker: &str| {
        let start = file.match_indices(marker).find(|&(at, _)| at == 0 || file[..at].ends_with('/'))?.0;
        Some(&file[start + marker.len()..])
    };
    let skip = |rest: Option<&'_ str>| rest.and_then(|rest| Some(rest.find('/')? + 1));
    let below = |marker: &str| after(marker).and_then(|rest| Some(&rest[skip(Some(rest))?..]));
    // `NAME-1.2.3/src/`, which is what a remapped path keeps.
    let versioned = || {
        let folder_end = file.find("/src/")?;
        let start = file[..folder_end].rfind('/').map_or(0, |slash| slash + 1);
        without_version(&file[start..folder_end]).map(|_| &file[start..])
    };
    let standard = after("library/").filter(|_| file.starts_with("/rustc/") || after("rustlib/src/").is_some());
    let standard = standard.or(file
        .strip_prefix("library/")
        .filter(|rest| ["std/", "core/", "alloc/"].iter().any(|name| rest.starts_with(name))));
    let ours = || {
        ["pollcatch/src/", "asprof/src/", "asprof-sys/src/", "pollcatch-preload/src/"]
            .into_iter()
            .find_map(|ours| file.get(file.len() - after(ours)?.len() - ours.len()..))
    };
    let path = standard.or(after("rust/deps/")).or(below("registry/src/")).or(after("git/checkouts/"));
    let (folder, rest) = path.or(after("vendor/")).or_else(versioned).or_else(ours)?.split_once('/')?;
    Some((without_version(folder).unwrap_or(folder).replace('-', "_"), rest))
}

/// `name`, of `name-1.2.3`.
fn without_version(folder: &str) -> Option<&str> {
    let is_version =
        |text: &str| text.splitn(3, '.').filter(|part| part.starts_with(|c: char| c.is_ascii_digit())).count() == 3;
    folder.match_indices('-').find(|&(at, _)| is_version(&folder[at + 1..])).map(|(at, _)| &folder[..at])
}

/// Whether the frame's path or its name puts it in the crate that the user has named so.
pub fn is_in_crate(frame: &Frame, name: &str) -> bool {
    let name = name.trim().replace('-', "_");
    crate_name(&frame.symbol) == Some(&name)
        || frame.file.as_deref().and_then(foreign_crate).is_some_and(|(found, _)| found == name)
}

/// `#[global_allocator]` writes these functions, and gives them its own line.
fn is_allocator_shim(symbol: &str) -> bool {
    let last = symbol.rsplit("::").next().unwrap_or_default();
    ["__rust_", "__rg_", "__rdl_"]
        .iter()
        .any(|start| last.strip_prefix(start).is_some_and(|rest| rest.contains("alloc")))
        || symbol.contains("GlobalAlloc>::")
}

/// Whose code the frame is. `own` names crates that count as the program's, wherever their source is.
pub fn owner<'a>(frame: &'a Frame, own: &[String]) -> Owner<'a> {
    let (symbol, by_name) = (&*frame.symbol, crate_name(&frame.symbol));
    let is_named_own = |name: &str| own.iter().any(|own| own.trim().replace('-', "_") == name);
    let own_kind = if symbol.contains("::_::") { Owner::Derived } else { Owner::Own };
    let foreign = |name: &str| if is_listed(RUNTIME, name) { Owner::Runtime } else { Owner::Library };
    if is_system(frame) || frame.is_cut() || is_allocator_shim(symbol) || frame.library.starts_with("libpollcatch") {
        return Owner::Runtime;
    }
    if is_nameless(frame) {
        return Owner::Unnamed;
    }
    if let Some(file) = &frame.file {
        return match foreign_crate(file) {
            // A program that was installed from a registry.
            Some((name, _)) if is_named_own(&name) || name == file_crate(frame) => own_kind,
            Some((name, _)) => foreign(&name),
            None if file.starts_with("/rustc/") => Owner::Runtime,
            None if by_name.is_some_and(is_named_own) => own_kind,
            // A C library's source, or a header.
            None if !file.ends_with(".rs") && file.starts_with(['/', '.']) => Owner::Library,
            // The entry point that the compiler writes.
            None if symbol == "main" && frame.line == 0 => Owner::Runtime,
            None => own_kind,
        };
    }
    match by_name {
        None if symbol.starts_with(['_', '<']) || symbol == "main" || frame.library.is_empty() => Owner::Runtime,
        None => Owner::Library,
        Some(name) if is_listed(RUNTIME, name) && !is_named_own(name) => Owner::Runtime,
        Some(_) if own_kind == Owner::Derived => Owner::Library,
        Some(name) if is_named_own(name) || name == file_crate(frame) => Owner::Own,
        Some(name) if is_listed(LIBRARIES, name) => Owner::Library,
        Some(name) => Owner::Unfamiliar(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn source_paths_say_whose_code_it_is() {
        let cases = [
            ("src/main.rs", Owner::Own),
            ("crates/serde-helpers/src/lib.rs", Owner::Own),
            ("/build/shop-1.2.3/crates/api/src/lib.rs", Owner::Own),
            ("/home/a/.cargo/registry/src/host-1949/my-app-0.4.0/src/main.rs", Owner::Own),
            ("/home/a/.cargo/registry/src/host-1949/zork-0.1.0-rc.1/src/lib.rs", Owner::Library),
            (".cargo/registry/src/host-1949/tokio-1.55.0/src/lib.rs", Owner::Runtime),
            ("/home/a/.cargo/git/checkouts/zork-12ab/9f/src/lib.rs", Owner::Library),
            ("vendor/zork/src/lib.rs", Owner::Library),
            ("/remapped/zork-2.0.1/src/lib.rs", Owner::Library),
            ("/rustc/5980/library/std/src/thread/mod.rs", Owner::Runtime),
            ("library/std/src/fs.rs", Owner::Runtime),
            ("library/src/books.rs", Owner::Own),
            ("/rust/deps/hashbrown-0.16.1/src/raw.rs", Owner::Runtime),
            ("/checkout/pollcatch/src/wrap.rs", Owner::Runtime),
        ];
        for (file, expected) in cases {
            let frame = Frame { file: Some(file.into()), line: 1, ..Frame::new("my-app", "x::f") };
            assert_eq!(owner(&frame, &[]), expected, "{file}");
        }
        let frame = Frame { file: Some("vendor/zork-core/src/lib.rs".into()), ..Frame::new("app", "f") };
        assert_eq!(owner(&frame, &["zork-core".into()]), Owner::Own);
        for (symbol, file) in [("__rustc::__rust_alloc", "src/main.rs"), ("x::dlopen", "/a/asprof-sys/src/shims.rs")] {
            assert_eq!(owner(&Frame { file: Some(file.into()), ..Frame::new("app", symbol) }, &[]), Owner::Runtime);
        }
    }

    #[test]
    fn without_lines_names_match_exactly() {
        assert_eq!(owner(&Frame::new("kernel-api", "kernel_api::f"), &[]), Owner::Own);
        assert_eq!(owner(&Frame::new("libc-tool", "libc_tool::f"), &[]), Owner::Own);
        assert_eq!(owner(&Frame::new("app", "tower_defence::f"), &[]), Owner::Unfamiliar("tower_defence"));
        assert_eq!(owner(&Frame::new("libc-2.17.so", "read"), &[]), Owner::Runtime);
        assert_eq!(owner(&Frame::new("app", ""), &[]), Owner::Unnamed);
    }
}
