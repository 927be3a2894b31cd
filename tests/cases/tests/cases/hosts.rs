use crate::support::*;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

#[test]
fn the_last_poll_is_kept_however_the_process_ends() {
    for end in ["term", "abort", "kill"] {
        let scene = record_with(program().args(["dies", end]));
        assert_eq!(scene.ran.status, None);
        let polls = scene.json("longpolls . 900ms");
        assert!(
            polls.len() == 1 && polls[0]["finished"] == true && millis(&polls[0]["duration_ns"]) >= 949,
            "{polls:?}"
        );
        let checked = scene.decode("check . --max 100ms");
        assert!(!checked.says(3, &["FAILED"]).err.contains("warning"), "{}", checked.err);
    }
}

#[test]
fn a_poll_that_ends_with_its_process_has_its_line() {
    let scene = record_with(program().args(["dies", "kill", "warm"]));
    assert_eq!(at(&scene.report()["causes"], "is the last poll")["count"], 2);
}

#[test]
fn a_program_that_closes_every_descriptor_keeps_its_files_and_its_recording() {
    let scene = record("closes");
    assert_eq!(at(&scene.report()["causes"], "is the last poll")["count"], 2);
}

fn in_shell(script: &str) -> Scene {
    record_with(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_cases")]))
}

#[test]
fn lines_outlast_a_deploy_by_rename_and_a_lack_of_descriptors() {
    for script in ["cp $0 app && ./app mistreated deployed", "ulimit -n 300 && $0 mistreated"] {
        let scene = in_shell(script);
        scene.ran.says(0, &[]);
        at(&scene.report()["causes"], "is the last poll");
    }
}

#[test]
fn nothing_is_allocated_under_the_loaders_lock() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases/watchful_allocator.c");
    let script = "cc -shared -fPIC -o watch.so \"$0\" && LD_PRELOAD=$PWD/watch.so exec \"$@\" victims";
    let decoder = decoder().get_program().to_owned();
    let under_run = [decoder.to_str().unwrap(), "run", "--", env!("CARGO_BIN_EXE_plain")];
    for program in [&[env!("CARGO_BIN_EXE_cases")][..], &under_run] {
        let mut command = Command::new("sh");
        command.args(["-c", script, source]).args(program).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        let scene = record_with(&mut command);
        scene.ran.says(0, &[]);
        at(&scene.report()["causes"], "computes");
    }
}

#[test]
fn a_limit_on_memory_costs_only_the_recording() {
    for megabytes in [16, 32, 64] {
        in_shell(&format!("ulimit -d {} && $0 lock_queue", megabytes << 10)).ran.says(0, &["runs on", "ulimit -d"]);
    }
    in_shell("ulimit -d 1000000 && $0 lock_queue").decode("report .").says(0, &["queued"]);
}

#[test]
fn emptying_its_debug_file_or_its_recording_does_not_hurt_the_program() {
    let script = "objcopy --only-keep-debug $0 app.debug && objcopy -g --add-gnu-debuglink=app.debug $0 app && exec ./app serves";
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_cases")]).current_dir(&dir);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    output.next().unwrap().unwrap();
    let mut block = || (writeln!(input).unwrap(), output.next().unwrap().unwrap());
    block();
    eventually(|| decode(dir.path(), "report pollcatch.jfr").out.contains("hosts.rs:"));
    assert_eq!(fs::metadata(dir.path().join("pollcatch.jfr")).unwrap().permissions().mode() & 0o007, 0);
    let live = decode(dir.path(), "longpolls pollcatch.jfr");
    assert!(!live.out.contains('\x1b') && !live.err.contains("warning"), "{live:?}");
    for name in ["app.debug", "pollcatch.jfr"].iter() {
        fs::write(dir.path().join(name), "").unwrap();
    }
    block();
    drop(input);
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn a_folder_is_judged_by_its_files_contents() {
    let scene = record("victims");
    let script = "mkdir -p old/a && gzip <pollcatch.jfr >old/a/pollcatch.jfr.2.gz && echo text | gzip >old/app.log.gz";
    assert!(Command::new("sh").args(["-c", script]).current_dir(&scene.dir).status().unwrap().success());
    let checked = scene.decode("check old --max 100ms --allow nothing::here --own nowhere");
    assert!(
        !checked.says(3, &["--allow nothing::here matches no", "--own nowhere matches no"]).err.contains("app.log")
    );
    scene.decode("report old -o r.json").says(0, &[]);
    scene.decode("report old -o r.htm").says(0, &[]);
    let start = |name: &str| fs::read(scene.dir.path().join(name)).unwrap()[0];
    assert_eq!([start("r.json"), start("r.htm")], *b"{<");
    scene.decode("report old --since 2001-01-01 --until 2001-01-02").says(1, &["none of the recording"]);
    record_with(program().arg("victims").env("POLLCATCH_CLOCK", "sundial")).ran.says(0, &["sundial is ignored"]);
}

#[test]
#[ignore = "needs root"]
fn a_container_whose_disk_fills_keeps_the_polls_from_before() {
    let inside = "mount -t tmpfs -o size=1m none small && cd small && $0 fills_the_disk; cp *.jfr ..";
    let scene = in_shell(&format!("mkdir small && unshare --mount sh -c '{inside}' $0"));
    scene.ran.says(0, &["not reaching the file"]);
    assert_eq!(scene.json("longpolls . 290ms").len(), 1);
    assert!(!scene.decode("report .").says(0, &["1 long poll"]).out.contains("no Tokio task"));
}

#[test]
#[ignore = "needs the JDK"]
fn the_jdk_reads_the_whole_chunks_of_a_killed_process() {
    let scene = record_with(program().args(["dies", "kill", "warm"]));
    let jfr =
        |file: &str| Ran::from(Command::new("jfr").args(["summary", file]).current_dir(&scene.dir).output().unwrap());
    assert_ne!(jfr("pollcatch.jfr").status, Some(0));
    scene.decode("export pollcatch.jfr -o whole.jfr").says(0, &[]);
    jfr("whole.jfr").says(0, &["profiler.UserEvent"]);
    assert_eq!(at(&scene.json("report whole.jfr")[0]["causes"], "is the last poll")["count"], 2);
    scene.decode("export pollcatch.jfr -o pollcatch.jfr").says(1, &["would be lost"]);
    scene.decode("export pollcatch.jfr --format jfr --since 5m").says(2, &["copied whole"]);
}

#[test]
#[ignore = "needs root"]
fn two_containers_with_the_same_thread_ids_have_tracks_of_their_own() {
    let scene = in_shell("for name in a b; do mkdir $name; unshare -pf --mount-proc -w $name $0 victims; done");
    let polls = scene.json("longpolls . 149ms");
    assert!(polls.len() >= 2 && polls.iter().all(|poll| poll["thread_id"] == 1), "{polls:?}");
    scene.decode("export . --format perfetto -o trace").says(0, &[]);
    let trace = fs::read(scene.dir.path().join("trace")).unwrap();
    assert_eq!(String::from_utf8_lossy(&trace).matches("cases 1, of process 1 on").count(), 2);
}
