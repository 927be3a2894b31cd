//! `run`, on the scenes as they are built without pollcatch.

use crate::support::*;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

pub fn command(options: &str) -> Command {
    let mut command = decoder();
    command.arg("run").args(options.split_whitespace()).arg("--").env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// In the script, `$0` is the plain program and `$1` the one with pollcatch.
fn run_script(options: &str, script: &str) -> Scene {
    record_with(command(options).args(["sh", "-c", script, &plain(), env!("CARGO_BIN_EXE_cases")]))
}

#[test]
fn plain_polls_are_listed_once_and_the_report_stays_off_stdout() {
    let scene = record_with(command("").args([&plain(), "everywhere"]));
    let (file, line) = marked("blocks and then spawns");
    scene.ran.says(0, &[&format!("{file}:{line}")]);
    crate::polls::assert_listed_as_confessed(&scene);
}

#[test]
fn plain_hangs_are_named_and_a_kill_is_passed_on() {
    let scene = record_with(command("").args([&plain(), "hangs", "kill"]));
    assert!(scene.ran.status.is_none() && scene.ran.err.contains("Change first"), "{:?}", scene.ran);
    crate::waits::assert_hangs_are_named(&scene);
}

#[test]
fn a_program_that_hangs_is_dumped_and_the_proof_outlives_it() {
    let (dir, mut process_id) = (tempfile::tempdir().unwrap(), String::new());
    let mut run = command("");
    run.args([&plain(), "crossed"]).current_dir(&dir).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = run.spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut process_id).unwrap();
    eventually(|| decode(dir.path(), "report . --json").out.contains(r#""kind":"proof""#));
    assert!(Command::new("sh").args(["-c", "kill -9 $0", process_id.trim()]).status().unwrap().success());

    let scene = Scene { ran: child.wait_with_output().unwrap().into(), dir };
    assert!(is_at(&scene.report()["first"], "crosses the other transfer"), "{}", scene.ran.err);
    scene.decode("check . --max 1h").says(3, &["FAILED", "eadlock"]);
}

fn plugin() -> std::path::PathBuf {
    let plugin = std::path::Path::new(env!("CARGO_BIN_EXE_cases")).with_file_name("examples/libplugin.so");
    assert!(plugin.exists(), "build the plugin first: cargo build -p cases --example plugin");
    plugin
}

#[test]
fn an_exit_waits_for_our_start_whichever_thread_and_object_makes_it() {
    let dir = tempfile::tempdir().unwrap();
    let host = compile(&dir, "hasty_host.c", &["-fno-pic", "-no-pie", "-ldl", "-pthread"].map(String::from));
    for ending in [&["run_one_task"][..], &["run_one_task", "exit"], &["exit_in_first_task"]] {
        record_with(command("").arg(&host).arg(plugin()).args(ending)).ran.says(7, &["recorded to"]);
    }
}

#[test]
fn a_library_that_starts_before_the_c_library_costs_no_settings() {
    let dir = tempfile::tempdir().unwrap();
    let script = "echo 'int leaf(void) { return 1; }' | cc -xc - -shared -fPIC -Wl,--as-needed -o libleaf.so
        echo 'int leaf(void); int stem(void) { return leaf(); }' |
            cc -xc - -shared -fPIC -L. -lleaf -Wl,-rpath,$PWD -o libstem.so";
    assert!(Command::new("sh").args(["-ec", script]).current_dir(&dir).status().unwrap().success());
    let mut run = command("-o chosen.jfr");
    let scene = record_with(run.args([&plain(), "small_stacks"]).env("LD_PRELOAD", dir.path().join("libstem.so")));
    scene.ran.says(0, &["recorded to", "chosen.jfr"]);
    assert!(!scene.dir.path().join("pollcatch.jfr").exists());
}

#[test]
fn a_tokio_in_a_shared_library_is_recorded_and_dumped() {
    let (dir, mut process_id) = (tempfile::tempdir().unwrap(), String::new());
    let mut run = command("");
    run.arg(compile(&dir, "plugin_host.c", &["-ldl".into()])).arg(plugin()).current_dir(&dir);
    let mut child = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut process_id).unwrap();
    eventually(|| decode(dir.path(), "report . --json").out.contains(r#""kind":"proof""#));

    let scene = Scene { ran: child.wait_with_output().unwrap().into(), dir };
    let report = scene.report();
    scene.ran.says(0, &["Deadlock"]);
    assert!(
        is_at(&report["first"], "locks twice in the plugin") && report["coverage"]["partial"] == false,
        "{}",
        scene.ran.err
    );
    assert_eq!(at(&report["waits"], "locks twice in the plugin")["finding"], "stuck");
    at(&report["causes"], "blocks in the plugin");
}

#[test]
fn plain_waits_of_a_stripped_program_get_their_lines_from_its_debug_file() {
    let dir = tempfile::tempdir().unwrap();
    let stripped = dir.path().join("app");
    assert!(Command::new("strip").arg(plain()).arg("-o").arg(&stripped).status().unwrap().success());
    let scene = record_with(command(&format!("--debug {}", plain())).arg(stripped).arg("lock_queue"));
    let (file, line) = marked("queues for the prices");
    scene.ran.says(0, &["queued for one another", &format!("{file}:{line}")]);
}

#[test]
fn plain_workers_are_known_and_the_body_of_main_is_said_to_be_untimed() {
    let frozen = record_with(command("").args([&plain(), "frozen"]));
    frozen.ran.says(0, &["I/O driver", "`block_on` on these threads: main."]);
    assert_eq!(frozen.report()["coverage"]["workers_watched"], 2);
    let polls = record_with(command("").args([&plain(), "in_place"])).json("longpolls . 390ms");
    assert_eq!(polls[0]["excused"], true);
}

#[test]
fn plain_waits_are_counted() {
    crate::time::assert_planted_waits_are_counted(&record_with(command("").args([&plain(), "planted"])));
}

#[test]
fn plain_children_are_named() {
    crate::wakers::assert_children_are_named(&record_with(command("").args([&plain(), "children"])));
}

#[test]
fn plain_workers_need_next_to_no_stack_for_a_first_clone() {
    record_with(command("").args([&plain(), "small_stacks"])).ran.says(0, &["has ended", "recorded to"]);
}

#[test]
fn tasks_do_not_wait_for_our_start_and_a_kill_before_it_is_told_as_that() {
    let (dir, mut command) = (tempfile::tempdir().unwrap(), command(""));
    let library = compile(&dir, "stalled_library.c", &["-shared".into(), "-fPIC".into()]);
    command.args([&plain(), "serves"]).env("ASPROF_LIB", library).current_dir(&dir);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
    writeln!(input, "this").unwrap();
    assert_eq!(output.lines().take(2).map(Result::unwrap).collect::<Vec<_>>(), ["ready", "done this"]);
    // SAFETY: the call touches no memory, and the process is our child.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    let ran = Ran::from(child.wait_with_output().unwrap());
    assert!(ran.err.contains("before a recording had started") && !ran.err.contains("no Tokio"), "{ran:?}");
}

#[test]
fn the_program_stops_goes_on_and_dies_with_us() {
    let (dir, mut command) = (tempfile::tempdir().unwrap(), command(""));
    command.args(["sh", "-c", "echo $$; exec $0 serves", &plain()]).current_dir(&dir).process_group(0);
    // SAFETY: the call is safe after a fork. A test that runs in the background can inherit an ignored SIGTSTP.
    unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGTSTP, libc::SIG_DFL))) };
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (_input, mut lines) =
        (child.stdin.take(), BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap));
    let (ours, program) = (child.id().to_string(), lines.next().unwrap());
    assert_eq!(lines.next().unwrap(), "ready");
    let state = |process: &str| {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.chars().next()
    };
    // SAFETY: the call touches no memory, and the process is our child.
    let send = |signal: i32| unsafe { libc::kill(ours.parse().unwrap(), signal) };
    send(libc::SIGTSTP);
    eventually(|| [state(&ours), state(&program)] == [Some('T'); 2]);
    send(libc::SIGCONT);
    eventually(|| ![state(&ours), state(&program)].contains(&Some('T')));
    send(libc::SIGKILL);
    child.wait().unwrap();
    eventually(|| matches!(state(&program), None | Some('Z')));
}

#[test]
fn it_ends_though_it_was_started_with_sigchld_blocked() {
    let mut command = command("");
    // SAFETY: the calls are safe after a fork, and a zeroed set is valid.
    unsafe {
        command.pre_exec(|| {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, libc::SIGCHLD);
            Ok(_ = libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))
        })
    };
    record_with(command.args([&plain(), "victims"])).ran.says(0, &["Change first"]);
}

#[test]
fn the_program_keeps_its_input_its_status_and_its_signals() {
    for signal in [None, Some((libc::SIGTERM, 1)), Some((libc::SIGINT, -1))] {
        let (dir, mut command) = (tempfile::tempdir().unwrap(), command(""));
        command.args([&plain(), "serves"]).current_dir(&dir).process_group(0);
        // SAFETY: the call is safe after a fork. A test that runs in the background inherits an ignored SIGINT.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        // The program does not wait for our start.
        eventually(|| decode(dir.path(), "report pollcatch.jfr").status == Some(0));
        writeln!(input, "this").unwrap();
        assert_eq!(output.lines().take(2).map(Result::unwrap).collect::<Vec<_>>(), ["ready", "done this"]);
        // SAFETY: the call touches no memory, and the process or group is our child's.
        signal.map(|(signal, sign)| unsafe { libc::kill(child.id() as i32 * sign, signal) });
        let input = signal.map(|_| input);
        let ended = child.wait_with_output().unwrap();
        assert_eq!(ended.status.signal(), signal.map(|(signal, _)| signal));
        assert_eq!(ended.status.code(), input.is_none().then_some(7));
        assert!(String::from_utf8_lossy(&ended.stderr).contains("long poll"), "{ended:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn it_works_as_the_first_process_of_a_container() {
    let mut contained = Command::new("unshare");
    contained.args(["--pid", "--fork", "--mount-proc"]).arg(decoder().get_program());
    contained.args(["run", "--", &plain(), "hangs", "kill"]).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    let scene = record_with(&mut contained);
    scene.ran.says(128 + libc::SIGKILL, &["Change first"]);
    crate::waits::assert_hangs_are_named(&scene);
}

#[test]
fn a_hangup_reaches_the_program_when_we_lead_the_session() {
    let (dir, mut command) = (tempfile::tempdir().unwrap(), command(""));
    let terminal = std::fs::File::options().read(true).write(true).open("/dev/ptmx").unwrap();
    let fd = terminal.as_raw_fd();
    // SAFETY: the calls are safe after a fork, and `fd` is open until the exec.
    unsafe {
        command.pre_exec(move || {
            libc::ioctl(fd, libc::TIOCSPTLCK, &0);
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            libc::setsid();
            match libc::ioctl(libc::ioctl(fd, libc::TIOCGPTPEER, libc::O_RDWR), libc::TIOCSCTTY, 0) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        })
    };
    command.args([&plain(), "serves"]).current_dir(&dir);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "ready");
    drop(terminal);
    eventually(|| child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGHUP));
}

#[test]
fn each_process_of_a_script_is_recorded_once_and_a_daemon_too() {
    let scene = run_script("", "$0 victims & $1 victims; wait; $0 daemon");
    scene.ran.says(0, &[]);
    eventually(|| scene.report()["processes"].as_array().unwrap().len() == 3);
    eventually(|| scene.json("longpolls . 149ms").len() >= 7);
    let report = scene.report();
    assert!(at(&report["causes"], "computes")["count"] == 3 && report["coverage"]["partial"] == false, "{report}");
}

#[test]
fn a_program_without_tokio_gets_nothing_and_is_no_pass() {
    let scene = run_script(
        "--max 20ms",
        "grep -E 'Threads|SigCgt' /proc/self/status; LD_PRELOAD= grep -E 'Threads|SigCgt' /proc/self/status",
    );
    let lines: Vec<&str> = scene.ran.says(1, &["no Tokio task was seen"]).out.lines().collect();
    assert!(lines.len() == 4 && lines[..2] == lines[2..], "{lines:?}");
    assert_eq!(scene.dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn max_is_a_gate_and_the_programs_failure_outranks_it() {
    run_script("--max 100ms", "$0 frozen").ran.says(3, &["FAILED"]);
    run_script("--max 1h", "$0 frozen").ran.says(0, &["ok"]);
    run_script("--max 1h", "$0 frozen; exit 9").ran.says(9, &["ok"]);
}

/// Changes the first digit of Tokio's minor version, wherever the program says it.
fn claim_tokio(program: &mut [u8], digit: u8) {
    for at in 0..program.len() - 9 {
        if program[at..].starts_with(b"tokio-1.") {
            program[at + 8] = digit;
        }
    }
}

#[test]
fn a_newer_tokio_is_recorded_if_its_symbols_or_the_user_vouch_for_it() {
    let (dir, mut bytes) = (tempfile::tempdir().unwrap(), std::fs::read(env!("CARGO_BIN_EXE_plain")).unwrap());
    let app = dir.path().join("app");
    claim_tokio(&mut bytes, b'9');
    std::fs::write(&app, bytes).unwrap();
    std::fs::set_permissions(&app, PermissionsExt::from_mode(0o755)).unwrap();
    let is_recorded = |scene: Scene| assert_eq!(scene.report()["coverage"]["workers_watched"], 2);

    is_recorded(record_with(command("").arg(&app).arg("frozen")));
    assert!(Command::new("strip").arg(&app).status().unwrap().success());
    record_with(command("").arg(&app).arg("frozen")).ran.says(1, &["not among the tested versions", "--any-tokio"]);
    is_recorded(record_with(command("--any-tokio").arg(&app).arg("frozen")));
}

#[test]
fn what_cannot_be_recorded_is_refused_before_it_runs() {
    let (dir, bytes) = (tempfile::tempdir().unwrap(), std::fs::read(env!("CARGO_BIN_EXE_plain")).unwrap());
    let refused = |change: &dyn Fn(&mut [u8]), mode: u32, words: &str| {
        let (path, mut bytes) = (dir.path().join("app"), bytes.clone());
        change(&mut bytes);
        std::fs::write(&path, bytes).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        record_with(command("").arg(path).arg("frozen")).ran.says(1, &[words]);
    };
    refused(&|_| {}, 0o4755, "setuid");
    refused(&|bytes| bytes[18] = 243, 0o755, "another architecture");
    let without_loader = |bytes: &mut [u8]| {
        for header in bytes[64..64 + 56 * 4].chunks_mut(56).filter(|header| header[0] == 3) {
            header[0] = 0;
        }
    };
    refused(&without_loader, 0o755, "statically linked");
    refused(&|bytes| claim_tokio(bytes, b'1'), 0o755, "not among the tested versions");
    record_with(command("").arg("no-such-program")).ran.says(1, &["no program named"]);
}

#[test]
fn setup_prints_an_environment_that_needs_no_wrapper() {
    let script = "set -a; eval \"$($0 run --setup lib -o 'my app.jfr')\"; exec $1 frozen";
    let scene = record_with(Command::new("sh").args(["-c", script]).arg(decoder().get_program()).arg(plain()));
    at(&scene.report()["causes"], "leaves the driver unpolled");
    assert!(scene.dir.path().join("my app.jfr").exists());
}
