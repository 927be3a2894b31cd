use crate::support::*;
use serde_json::Value;

pub fn assert_hangs_are_named(scene: &Scene) {
    let (report, tasks) = (scene.report(), scene.json("tasks .").remove(0));
    let stuck = [
        ("queues behind its own future", "lock"),
        ("waits for room to ask", "room"),
        ("waits for room to answer", "room"),
        ("waits for a free place", "permit"),
    ];
    for (mark, kind) in stuck {
        let wait = at(&report["waits"], mark);
        assert!(wait["finding"] == "stuck" && wait["kind"] == kind && millis(&wait["max_ns"]) >= 1000, "{wait}");
    }
    assert_eq!(report["waits"].as_array().unwrap().len(), stuck.len(), "an idle wait is no finding");
    assert!(stuck.iter().any(|(mark, _)| is_at(&report["first"], mark)), "{}", report["first"]);
    let idle = [
        ("reads from an idle client", "io", 20),
        ("writes to one who never reads", "io", 1),
        ("waits for the bell", "message", 1),
        ("waits for the letter", "message", 1),
        ("waits for either task", "task", 1),
    ];
    for (mark, kind, count) in idle {
        let parked = at(&tasks["parked"], mark);
        assert!(parked["kind"] == kind && parked["count"] == count, "{parked}");
    }
    assert!(report["period"]["recorded_ns"].as_u64() >= report["waits"][0]["max_ns"].as_u64(), "{}", report["period"]);
    scene.decode("check . --max 1h").says(3, &["FAILED", "restock"]);
}

#[test]
fn each_hang_has_its_line_after_an_exit_and_after_a_kill() {
    for end in ["exit", "kill"] {
        let scene = record_with(program().args(["hangs", end]));
        assert_hangs_are_named(&scene);
        let tasks = scene.json("tasks .").remove(0);
        assert_eq!(at(&tasks["parked"], "waits in the body of main")["kind"], "task");
        scene
            .decode("tasks .")
            .says(0, &["Forgetful, parked", "no waker left", "2 tasks at <tokio::time::sleep::Sleep"]);
    }
}

fn other<'a>(wait: &'a Value, mark: &str) -> &'a Value {
    &at(&wait["others"], mark)["role"]
}

#[test]
fn a_guard_that_is_held_over_an_await_leads_with_that_await() {
    let report = record("deadlock").report();
    assert_eq!(other(at(&report["waits"], "waits for the stock"), "sends under the lock"), "holder");
    let (lead, (file, line)) = (report["lead"].to_string(), marked("sends under the lock"));
    assert!(lead.contains(&format!("{file}:{line}.")) && lead.contains("Drop the guard before that await"), "{lead}");
}

#[test]
fn a_queue_names_what_its_holder_awaited_and_fails_max_wait() {
    let scene = record("lock_queue");
    let report = scene.report();
    let wait = at(&report["waits"], "queues for the prices");
    assert!(
        wait["finding"] == "queue" && wait["count"].as_u64() >= Some(30) && millis(&wait["max_ns"]) > 900,
        "{wait}"
    );
    assert_eq!(other(wait, "is awaited under the lock"), "holder");
    assert!(is_at(&report["first"], "queues for the prices"));
    scene.decode("check . --max-wait 500ms").says(3, &["FAILED"]);
    scene.decode("check . --max-wait 1h").says(0, &["ok", "But "]);
    scene.decode("export . --format perfetto -o trace").says(0, &[]);
    let trace = std::fs::read(scene.dir.path().join("trace")).unwrap();
    assert!(String::from_utf8_lossy(&trace).contains("quote"));
}

#[test]
fn a_blocking_wait_that_became_an_await_is_no_fix() {
    let (old, new) = (record("lock_queue blocking"), record("lock_queue"));
    let diff = new.decode(&format!("diff {} .", old.dir.path().display()));
    assert!(!diff.says(0, &["moved"]).out.contains("gone   cases::scenes::waits::quote"), "{}", diff.out);
}

#[test]
fn a_full_pool_names_its_jobs() {
    let report = record("full_pool").report();
    let wait = report["waits"].as_array().unwrap().iter().find(|wait| wait["finding"] == "pool").unwrap();
    assert!(is_at(wait, "fills the pool") || other(wait, "fills the pool") == "holder", "{wait}");
    assert!(millis(&wait["max_ns"]) > 200 && !wait["advice"].as_str().unwrap().starts_with("Move"), "{wait}");
}

#[test]
fn a_leak_is_found_though_the_end_of_main_wakes_it() {
    let report = record("leak").report();
    let wait = at(&report["waits"], "is left behind");
    assert!(wait["finding"] == "leak" && wait["count"].as_u64() > Some(2000), "{wait}");
}

#[test]
fn a_healthy_service_has_no_alarm_and_says_when_awaits_are_off() {
    let report = record("healthy").report();
    assert!(report["waits"] == serde_json::json!([]) && report["coverage"]["awaits_watched"] == true, "{report}");
    let blind = record_with(program().arg("lock_queue").env("POLLCATCH_AWAITS", "off"));
    blind.decode("report .").says(0, &["Awaits were not watched, because POLLCATCH_AWAITS=off"]);
    blind.decode("check . --max-wait 1h").says(1, &["cannot vouch"]);
}

#[test]
fn a_cause_names_the_tasks_that_it_delayed() {
    let report = record("victims").report();
    let victims = &at(&report["causes"], "computes")["victims"];
    let place = at(&victims["places"], "is woken and must wait");
    assert!(place["tasks"].as_u64() >= Some(10) && millis(&victims["max_ns"]) >= 140, "{victims}");
}

#[test]
fn a_poll_that_leaves_the_driver_unpolled_says_so() {
    let scene = record("frozen");
    assert!(millis(&at(&scene.report()["causes"], "leaves the driver unpolled")["driver_unpolled_ns"]) > 100);
    assert!(!scene.decode("report .").says(0, &["I/O driver"]).out.contains("workers were free"));
}
