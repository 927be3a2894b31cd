use crate::support::*;
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A scene without pollcatch, which is killed when this is dropped.
struct Running {
    child: Child,
    dir: tempfile::TempDir,
    said: String,
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Running {
    fn start(program: impl AsRef<Path>, scene: &str) -> Running {
        let (dir, mut said) = (tempfile::tempdir().unwrap(), String::new());
        let mut command = Command::new(program.as_ref());
        // Under Yama's default, only a parent could read it otherwise.
        let let_anyone_read = || {
            // SAFETY: the call touches no memory.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
            Ok(())
        };
        // SAFETY: the closure makes one system call, which is safe after a fork.
        unsafe { command.pre_exec(let_anyone_read) };
        let mut child = command.arg(scene).current_dir(&dir).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut said).unwrap();
        Running { child, dir, said }
    }

    fn dump(&self, options: &str) -> Ran {
        decode(self.dir.path(), format!("dump {} {options}", self.child.id()).trim())
    }

    /// Returns the name of the core file.
    fn core(&self) -> String {
        let made = Command::new("gcore").arg(self.child.id().to_string()).current_dir(&self.dir).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        format!("core.{}", self.child.id())
    }
}

fn parsed(ran: &Ran) -> Value {
    serde_json::from_str(&ran.says(0, &[]).out).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn task_at<'a>(dump: &'a Value, mark: &str) -> &'a Value {
    let is_there = |task: &&Value| list(&task["awaits"]).iter().any(|wait| is_at(wait, mark));
    list(&dump["tasks"]).iter().find(is_there).unwrap_or_else(|| panic!("no task is at {mark:?}"))
}

fn assert_every_hang_is_proven(dump: &Value) {
    let texts: Vec<&Value> = list(&dump["findings"]).iter().map(|finding| &finding["text"]).collect();
    let found = |kind: &str, mark: &str| -> Vec<&Value> {
        let is_it = |finding: &&Value| {
            finding["finding"] == kind && list(&finding["places"]).iter().any(|place| is_at(place, mark))
        };
        list(&dump["findings"]).iter().filter(is_it).collect()
    };
    for (kind, mark, findings, tasks) in [
        ("deadlock", "takes the second lock", 1, 2),
        ("deadlock", "takes a second permit", 2, 1),
        ("deadlock", "awaits the other's answer", 1, 2),
        ("deadlock", "fills the channel", 1, 2),
        ("unpolled", "keeps a future unpolled", 1, 1),
        ("held", "has a way out", 1, 2),
        ("held", "holds a lock over a read", 1, 1),
        ("unwakeable", "has no waker", 1, 1),
    ] {
        let all = found(kind, mark);
        assert!(all.len() == findings && list(&all[0]["places"]).len() == tasks, "{kind} at {mark:?}: {texts:#?}");
    }
    assert_eq!((texts.len(), &dump["notes"]), (9, &serde_json::json!([])), "{texts:#?}");
    assert!(is_at(&found("deadlock", "takes the second lock")[0]["behind"][0], "waits behind a deadlock"));
    assert!(found("held", "has a way out")[0]["text"].to_string().contains("has a way out"));

    let hold = &task_at(dump, "holds a lock over a read")["holds"][0];
    assert!(hold["variable"] == "entry" && hold["kind"] == "lock" && hold["certain"] == true, "{hold}");
    assert_eq!(task_at(dump, "holds nothing")["holds"], serde_json::json!([]));
    assert_eq!(task_at(dump, "is the body of main")["id"], Value::Null);
    assert_eq!(list(&dump["tasks"]).len(), 17, "a task that has ended is not listed");
}

#[test]
fn a_dump_proves_each_hang() {
    let running = Running::start(plain(), "hung");
    let dump = parsed(&running.dump("--json"));
    assert_every_hang_is_proven(&dump);
    assert_eq!(
        task_at(&dump, "holds a lock over a read")["awaits"][0]["peer"],
        format!("the peer {}", running.said.trim())
    );
    assert!((3_000_000..3_600_000).contains(&millis(&task_at(&dump, "holds nothing")["awaits"][0]["left_ns"])));
    running.dump("").says(
        0,
        &[
            "Deadlock: 2 tasks wait for each other.",
            "holds a tokio Mutex in the variable `left`",
            "Behind them: 1 task at",
        ],
    );
}

#[test]
#[ignore = "needs gcore"]
fn a_core_proves_each_hang() {
    let running = Running::start(plain(), "hung");
    assert_every_hang_is_proven(&parsed(&decode(running.dir.path(), &format!("dump {} --json", running.core()))));
}

#[test]
fn a_stripped_and_replaced_program_needs_its_own_debug_file() {
    let dir = tempfile::tempdir().unwrap();
    let stripped = dir.path().join("app");
    assert!(Command::new("strip").arg(plain()).arg("-o").arg(&stripped).status().unwrap().success());
    let running = Running::start(&stripped, "hung");
    std::fs::remove_file(&stripped).unwrap();
    std::fs::write(&stripped, "another release").unwrap();
    running.dump("").says(0, &["16 tasks", "debug = true", "Unwakeable"]);
    assert_every_hang_is_proven(&parsed(&running.dump(&format!("--json --debug {}", plain()))));
    running.dump(&format!("--debug {}", env!("CARGO_BIN_EXE_cases"))).says(1, &["another build"]);
}

#[test]
fn a_dump_and_a_recording_agree_on_where_tasks_wait() {
    let running = Running::start(program().get_program(), "hung");
    let dump = parsed(&running.dump("--json"));
    let places = |awaits: Vec<&Value>| -> std::collections::BTreeSet<String> {
        let is_in_scene = |wait: &&Value| {
            wait["file"].as_str().is_some_and(|file| file.ends_with("hung.rs")) && wait["kind"] != "other"
        };
        awaits.into_iter().filter(is_in_scene).map(|wait| format!("{} {}", wait["line"], wait["kind"])).collect()
    };
    let tasks = list(&dump["tasks"]).iter().filter(|task| !task["id"].is_null());
    let dumped = places(tasks.flat_map(|task| list(&task["awaits"])).collect());
    assert!(dumped.len() >= 10, "{dumped:?}");
    eventually(|| {
        let ran = decode(running.dir.path(), "tasks . --json");
        ran.status == Some(0) && places(list(&parsed(&ran)["parked"]).iter().collect()).is_superset(&dumped)
    });
}

#[test]
fn a_healthy_program_under_load_has_no_finding() {
    let running = Running::start(plain(), "bustling");
    for _ in 0..std::env::var("TEST_DUMPS").map_or(5, |count| count.parse().unwrap()) {
        let dump = parsed(&running.dump("--json"));
        assert!(dump["findings"] == serde_json::json!([]) && list(&dump["tasks"]).len() >= 23, "{}", dump["findings"]);
    }
}

#[test]
#[ignore = "needs gcore"]
fn a_damaged_core_gives_a_partial_answer_or_a_clear_error() {
    let running = Running::start(plain(), "hung");
    let (dir, whole) = (running.dir.path(), running.core());
    let (whole, mut random) = (std::fs::read(dir.join(whole)).unwrap(), fastrand::Rng::with_seed(7));
    let words: Vec<usize> = (0..whole.len() - 8).step_by(8).filter(|&at| whole[at..at + 8] != [0; 8]).collect();
    for damage in [200, 2000, 20_000] {
        let mut bytes = whole.clone();
        for _ in 0..damage {
            // One word of the memory in the place of another makes pointers that are valid, and lists that loop.
            let (from, to) = (words[random.usize(..words.len())], words[random.usize(..words.len())]);
            bytes.copy_within(from..from + 8, to);
        }
        std::fs::write(dir.join("damaged"), bytes).unwrap();
        let ran = decode(dir, "dump damaged");
        assert!(
            (ran.status == Some(0) && ran.out.contains(" task"))
                || (ran.status == Some(1) && ran.err.contains("damaged: it")),
            "{ran:?}"
        );
    }
    std::fs::write(dir.join("cut"), &whole[..whole.len() / 2]).unwrap();
    assert!(format!("{:?}", decode(dir, "dump cut")).contains("cut short"));
    decode(dir, &format!("dump {}", plain())).says(1, &["not the core file"]);
    decode(dir, "dump 4194304").says(1, &["there is no process 4194304"]);
}
