use crate::support::*;
use std::process::Command;

pub fn assert_children_are_named(scene: &Scene) {
    let (report, tasks) = (scene.report(), scene.json("tasks .").remove(0));
    for (mark, count) in
        [("is stuck in join_all", 31), ("is stuck in buffer_unordered", 6), ("is stuck in a Shared", 1)]
    {
        let wait = at(&report["waits"], mark);
        assert!(wait["finding"] == "stuck" && wait["kind"] == "lock" && wait["count"] == count, "{wait}");
        assert_eq!(at(&tasks["parked"], mark)["count"], count);
    }
    scene.decode("check . --max-wait 1s").says(3, &["FAILED", "31 tasks"]);
}

#[test]
fn each_child_of_a_futures_unordered_has_its_own_line() {
    assert_children_are_named(&record("children"));
}

#[test]
fn where_children_are_hidden_no_command_gives_the_all_clear() {
    let (program, old) = (env!("CARGO_BIN_EXE_cases"), record("children"));
    let new = record_with(Command::new("sh").args(["-c", "strip $0 -o app && ./app children && rm app", program]));
    new.ran.says(0, &[]);
    let with_names = |command: &str| new.decode(&format!("{command} --debug {program}"));
    with_names("report .").says(0, &["were not seen"]);
    with_names("check . --max-wait 1s").says(1, &["cannot vouch", "were not seen"]);
    let diff = with_names(&format!("diff {} .", old.dir.path().display()));
    assert!(!diff.says(0, &["were not seen"]).out.contains("gone"), "{}", diff.out);
    record("children fixed").decode(&format!("diff {} .", old.dir.path().display())).says(0, &["Waits: 3"]);
}

#[test]
fn a_wait_keeps_its_start_however_often_it_is_polled() {
    let report = record("heartbeat").report();
    for mark in ["is stuck beside a heartbeat", "is stuck and polled twice"] {
        let wait = at(&report["waits"], mark);
        assert!(wait["finding"] == "stuck" && wait["count"] == 1 && millis(&wait["max_ns"]) > 1500, "{wait}");
    }
    assert_eq!(report["waits"].as_array().unwrap().len(), 2, "{}", report["waits"]);
}

#[test]
fn a_task_that_is_caught_in_a_heartbeat_is_still_stuck() {
    let report = record("never_parks").report();
    assert_eq!(at(&report["waits"], "is stuck beside a heartbeat")["finding"], "stuck");
}

#[test]
fn a_select_of_sixteen_is_ordinary() {
    let scene = record("branches");
    scene.decode("check . --max-wait 1s").says(0, &["ok"]);
    let tasks = scene.json("tasks .").remove(0);
    let is_in_select =
        |row: &&serde_json::Value| row["kind"] == "message" && row["certain"] == true && row["count"] == 1;
    assert!(tasks["parked"].as_array().unwrap().iter().any(|row| is_in_select(&row)), "{tasks}");
    assert_eq!(tasks["notes"], serde_json::json!([]));
}

#[test]
fn a_recursion_leaves_room_for_the_deadlock_after_it() {
    let report = record("recursion").report();
    assert_eq!(at(&report["waits"], "is stuck after a recursion")["finding"], "stuck");
    assert!(!report["alerts"].to_string().contains("distinct stacks"), "{}", report["alerts"]);
}

#[test]
fn the_memory_of_a_burst_is_given_back() {
    // An index of lines, which is kept for a while, would count too.
    record_with(program().arg("burst").env("POLLCATCH_LINES", "off")).ran.says(0, &[]);
}
