//! The build script's ways to the bundled library. Maven is a script of the test's, and the archive is served on
//! loopback; every build with the feature and a cold cache uses the real Maven.
#![cfg(target_os = "linux")]

#[path = "../build/bundle.rs"]
#[allow(dead_code)]
mod bundle;

use bundle::{ARM64, Release, Sources, X64, checksum};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

const LIBRARY: &[u8] = b"\x7fELF..............\x3e\0 the library";

fn release() -> Release {
    Release::pinned(
        &format!("# comment\n9.8 linux-x64 old\n9.9 linux-x64 {}\n9.9 linux-arm64 other", checksum(LIBRARY)),
        X64,
    )
}

fn sources(dir: &Path, releases_url: String) -> Sources {
    let mvn = dir.join("no-mvn");
    Sources {
        own_file: None,
        cache: Some(dir.join("cache")),
        mvn,
        releases_url,
        offline: false,
        scratch: dir.join("scratch"),
    }
}

/// Serves a release archive that holds `library`, and returns the URL of the releases.
fn serve(dir: &Path, library: &[u8]) -> String {
    let name = "async-profiler-9.9-linux-x64";
    fs::create_dir_all(dir.join(name).join("lib")).unwrap();
    fs::write(dir.join(name).join("lib/libasyncProfiler.so"), library).unwrap();
    let archive = Command::new("tar").args(["-cz", name]).current_dir(dir).output().unwrap().stdout;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/releases", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let request: Vec<String> =
                BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let found = request[0].starts_with(&format!("GET /releases/v9.9/{name}.tar.gz "));
            let (status, body) = if found { ("200 OK", &archive[..]) } else { ("404 Not Found", &[][..]) };
            write!(client, "HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            client.write_all(body).unwrap();
        }
    });
    url
}

#[test]
fn without_maven_the_archive_serves_and_then_the_cache_even_offline() {
    let dir = tempfile::tempdir().unwrap();
    let mut sources = sources(dir.path(), serve(dir.path(), LIBRARY));
    sources.offline = true;
    let error = sources.fetch(&release()).unwrap_err();
    assert!(
        ["the cache", "Maven: cannot run", "offline", "ASPROF_BUNDLE"].iter().all(|part| error.contains(part)),
        "{error}"
    );
    for offline in [false, true] {
        sources.offline = offline;
        assert_eq!(sources.fetch(&release()).unwrap(), LIBRARY);
    }

    let cached = dir.path().join("cache/9.9/linux-x64/libasyncProfiler.so");
    fs::write(&cached, "damaged").unwrap();
    assert!(sources.fetch(&release()).unwrap_err().contains("wrong checksum"));
    sources.offline = false;
    assert_eq!(sources.fetch(&release()).unwrap(), LIBRARY);
    assert_eq!(fs::read(cached).unwrap(), LIBRARY);
}

#[test]
fn a_wrong_checksum_or_a_missing_archive_fails_and_caches_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let url = serve(dir.path(), b"tampered");
    let error = sources(dir.path(), url.clone()).fetch(&release()).unwrap_err();
    assert!(error.contains(&checksum(b"tampered")) && error.contains(&checksum(LIBRARY)), "{error}");
    assert!(sources(dir.path(), url + "/moved").fetch(&release()).unwrap_err().contains("404"));
    assert!(!dir.path().join("cache").exists());
}

#[test]
fn maven_comes_before_the_archive() {
    let dir = tempfile::tempdir().unwrap();
    let sources = sources(dir.path(), serve(dir.path(), b"not this one"));
    fs::write(dir.path().join("library"), LIBRARY).unwrap();
    let script = "#!/bin/sh\necho \"$@\" | grep -q tools.profiler:async-profiler:9.9 && mkdir linux-x64 && cp ../library linux-x64/libasyncProfiler.so";
    // Written by another process: a descriptor of ours could be inherited, and keep the script from running.
    Command::new("sh")
        .args(["-c", "echo \"$0\" >\"$1\" && chmod +x \"$1\"", script])
        .arg(&sources.mvn)
        .status()
        .unwrap();
    assert_eq!(sources.fetch(&release()).unwrap(), LIBRARY);
}

#[test]
fn the_users_own_file_needs_no_checksum_but_must_fit_the_target() {
    let dir = tempfile::tempdir().unwrap();
    let (own, bytes) = (dir.path().join("own.so"), [LIBRARY, b", rebuilt"].concat());
    let sources = Sources { own_file: Some(own.clone()), ..sources(dir.path(), String::new()) };
    assert!(sources.fetch(&release()).unwrap_err().contains("ASPROF_BUNDLE="));
    fs::write(own, &bytes).unwrap();
    assert_eq!(sources.fetch(&release()).unwrap(), bytes);
    assert!(sources.fetch(&Release::pinned("9.9 linux-arm64 x", ARM64)).unwrap_err().contains("linux-arm64"));
}
