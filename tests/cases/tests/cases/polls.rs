use crate::support::*;

/// Each poll that the scene confessed is listed once, under its task, and spans no other.
pub fn assert_listed_as_confessed(scene: &Scene) {
    let (polls, confessed) =
        (scene.json("longpolls ."), scene.ran.out.lines().map(|line| line.split_once(' ').unwrap()));
    let confessed: Vec<(u64, u64)> =
        confessed.map(|(task, least)| (task.parse().unwrap(), least.parse().unwrap())).collect();
    assert_eq!(confessed.len(), 24);
    for &(task, least) in &confessed {
        // Any other poll of the task can be long only for lack of a CPU.
        let is_it = |poll: &&serde_json::Value| {
            poll["task_id"] == task && (poll["duration_ns"].as_u64().unwrap() + 50_000) / 1_000_000 >= least
        };
        let (listed, expected) =
            (polls.iter().filter(is_it).count(), confessed.iter().filter(|other| other.0 == task).count());
        assert!(listed == expected || (expected > 1 && listed == expected + 1), "task {task}: {listed} of {expected}");
    }
    assert!(
        polls.iter().all(|poll| !poll["task_id"].is_null() || poll["label"] == "main"),
        "a blocking job is no poll"
    );
}

#[test]
fn end_to_end_every_poll_is_listed_once_with_its_task() {
    let scene = record("everywhere");
    assert_listed_as_confessed(&scene);
    scene.decode("check . --max 100ms").says(3, &["FAILED"]);
    assert_eq!(scene.report()["coverage"]["partial"], false);
}

#[test]
fn each_has_its_line() {
    let polls = record("everywhere").json("longpolls . 100ms");
    for mark in ["blocks and then spawns", "blocks straight afterwards", "blocks a local set", "computes"] {
        let (file, line) = marked(mark);
        let is_there = |poll: &serde_json::Value| poll["samples"].to_string().contains(&format!("{file}:{line}\""));
        assert!(polls.iter().any(is_there), "{mark}");
    }
}

#[test]
fn a_slow_drop_names_its_type() {
    record("slow_drop").decode("report .").says(0, &["drop_in_place<alloc::collections::linked_list::LinkedList"]);
}

#[test]
fn short_turns_pass_and_one_slip_fails() {
    record("turns").decode("check . --max 15ms --allow-descheduled").says(0, &["ok"]);
    record("turns slip").decode("check . --max 15ms").says(3, &["FAILED"]);
}

#[test]
fn block_in_place_is_excused_with_no_names_and_workers_are_counted() {
    let scene = record("in_place");
    let polls = scene.json("longpolls . 390ms");
    assert!(polls[0]["excused"] == true && polls[1..].iter().all(|poll| poll["excused"] == false), "{polls:?}");
    let report = scene.report();
    assert!(millis(&at(&report["causes"], "holds every worker")["all_workers_held_ns"]) > 150);
    assert_eq!(report["coverage"]["workers_watched"], 2);
}

#[test]
fn a_runtime_that_has_become_busy_fails_the_baseline() {
    let (old, new) = (record("in_a_row"), record("restless"));
    let gate = format!("check . --max 5s --baseline {}", old.dir.path().display());
    new.decode(&gate).says(3, &["FAILED: The runtime was busy", "Busy time: 1 new"]);
}

#[test]
fn a_worker_that_never_rests_is_busy_at_its_line() {
    let report = record("restless").report();
    assert!(
        is_at(&report["busy"]["places"][0], "computes") && millis(&report["busy"]["total_ns"]) > 100,
        "{}",
        report["busy"]
    );
}

#[test]
fn with_tasks_switched_off_nothing_passes() {
    let scene = record_with(program().arg("turns").env("POLLCATCH_TASKS", "off"));
    assert_not_covered(&scene, "POLLCATCH_TASKS=off");
}

#[test]
#[ignore = "needs a TEST_PROGRAM that was built with -Zrandomize-layout"]
fn a_shuffled_layout_is_refused_and_the_program_runs_on() {
    let scene = record("everywhere");
    assert_eq!(scene.ran.out.lines().count(), 24);
    assert_not_covered(&scene, "a layout that we do not know");
}

fn assert_not_covered(scene: &Scene, reason: &str) {
    let said = ["Tasks are not covered", reason];
    scene.ran.says(0, &said);
    scene.decode("report .").says(0, &said);
    scene.decode("check . --max 10s").says(1, &said);
    assert!(scene.json("longpolls .").iter().all(|poll| poll["task_id"].is_null()));
}

#[test]
#[ignore = "needs a TEST_PROGRAM with packed debug information, and no .dwp beside it"]
fn a_missing_package_is_named() {
    let scene = record("frozen");
    scene.ran.says(0, &[".dwp file is missing"]);
    let report: Ran = decoder().args(["report", "."]).current_dir(&scene.dir).output().unwrap().into();
    assert!(!report.says(0, &[".dwp file is missing"]).out.contains("first: tokio"), "{}", report.out);
    at(&scene.report()["causes"], "leaves the driver unpolled");
}
