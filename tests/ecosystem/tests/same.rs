//! The program prints the same with pollcatch as without.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

/// What the program prints, and whether its awaits were watched and named.
fn run(command: &mut Command) -> (String, bool) {
    let dir = tempfile::tempdir().unwrap();
    let output = command.current_dir(&dir).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    let report = Command::new(decoder()).args(["report", ".", "--json"]).current_dir(&dir).output().unwrap();
    let were_awaits_watched = String::from_utf8_lossy(&report.stdout).contains(r#""awaits_watched":true"#);
    (String::from_utf8(output.stdout).unwrap(), were_awaits_watched)
}

/// `TEST_DECODER` names it, if this is a build of its own.
fn decoder() -> std::path::PathBuf {
    let beside = Path::new(env!("CARGO_BIN_EXE_ecosystem")).with_file_name("pollcatch-decoder");
    let path = std::env::var_os("TEST_DECODER").map_or(beside, Into::into);
    assert!(path.exists(), "build the decoder first: cargo build -p pollcatch-decoder");
    path
}

#[test]
fn every_task_is_polled_as_often_and_gives_the_same_result() {
    let (linked, plain) = (env!("CARGO_BIN_EXE_ecosystem"), env!("CARGO_BIN_EXE_plain-ecosystem"));
    let dir = tempfile::tempdir().unwrap();
    let stripped = |program: &str, name: &str| {
        let path = dir.path().join(name);
        assert!(Command::new("strip").arg(program).arg("-o").arg(&path).status().unwrap().success());
        path
    };
    let under_run = |program: &Path| run(Command::new(decoder()).args(["run", "--"]).arg(program));

    let (off, _) = run(Command::new(linked).env("POLLCATCH", "off"));
    assert!(off.lines().count() == 14 && off.contains("HTTP/2: [0, 100, 100000]"), "{off}");
    assert_eq!(run(&mut Command::new(linked)), (off.clone(), true));
    assert_eq!(run(&mut Command::new(stripped(linked, "linked"))).0, off);

    let (alone, _) = run(&mut Command::new(plain));
    assert_eq!(alone.lines().count(), 14);
    assert_eq!(under_run(Path::new(plain)), (alone.clone(), true));
    assert_eq!(under_run(&stripped(plain, "plain")).0, alone);
}
