//! A hang is told from a long wait by whether anything still moves.

use crate::support::*;
use serde_json::Value;

fn role<'a>(wait: &'a Value, mark: &str) -> &'a Value {
    &at(&wait["others"], mark)["role"]
}

#[test]
fn healthy_programs_that_wait_a_lot_raise_no_hang_and_no_leak() {
    std::thread::scope(|scope| {
        for number in 0..16 {
            scope.spawn(move || {
                let scene = record_with(program().args(["patient", &number.to_string()]).env("TEST_ALARMS", "0"));
                assert_eq!(scene.ran.status, Some(0), "{number}: {:?}", scene.ran);
                let report = scene.report();
                let waits = report["waits"].as_array().unwrap();
                assert!(waits.iter().all(|wait| wait["finding"] == "queue"), "{number}: {waits:#?}");
                assert!(number != 0 || waits.is_empty(), "{waits:#?}");
                assert_eq!(report["coverage"]["awaits_watched"], true);
                scene.decode("check . --max 1h").says(0, &["ok"]);
            });
        }
    });
}

#[test]
fn each_stall_raises_the_alarm_while_it_lasts() {
    let scenes = [
        "pool_taken_twice bb8",
        "unanswered",
        "clients_give_up",
        "blocks_in_place_for_good",
        "guard_over_a_query",
        "lock_in_a_job",
    ];
    std::thread::scope(|scope| {
        for scene in scenes {
            scope.spawn(move || {
                assert_eq!(
                    record_with(program().args(scene.split(' ')).env("TEST_ALARMS", "0")).ran.status,
                    Some(4),
                    "{scene}"
                )
            });
        }
    });
}

#[test]
fn a_blocking_lock_in_a_job_is_stuck() {
    let scene = record("lock_in_a_job");
    assert!(is_at(&scene.report()["first"], "locks in a job"), "{}", scene.decode("report .").out);
    scene.decode("check . --max 1h").says(3, &["FAILED", "blocking_lock"]);
}

#[test]
fn tasks_with_no_waker_are_a_leak_unless_they_can_be_aborted() {
    record("left_without_wakers")
        .decode("report .")
        .says(0, &["5 tasks of cases::scenes::stalls::keep_session", "can never end"]);
    assert_eq!(record("left_without_wakers owned").report()["waits"], serde_json::json!([]));
}

#[test]
fn a_pool_that_is_taken_twice_leads_with_the_second_taking() {
    for name in ["bb8", "deadpool", "tower"] {
        let scene = record(&format!("pool_taken_twice {name}"));
        let (report, again) = (scene.report(), format!("takes again from {name}"));
        assert!(is_at(&report["first"], &again), "{}", scene.decode("report .").out);
        let wait = at(&report["waits"], &again);
        assert!(wait["finding"] == "stuck" && wait["kind"] == "permit" && wait["count"] == 2, "{wait}");
        assert_eq!(role(wait, &format!("takes from {name}")), "holder");
        scene.decode("check . --max-wait 1s").says(3, &["FAILED", name]);
    }
}

#[test]
fn a_read_that_outlasts_its_history_leads_and_its_callers_are_victims() {
    let scene = record("unanswered");
    let report = scene.report();
    assert!(is_at(&report["first"], "is never answered"), "{}", scene.decode("report .").out);
    assert_eq!(role(at(&report["waits"], "is never answered"), "waits for the download"), "waiter");
    scene.decode("check . --max-wait 1s").says(3, &["FAILED", "download"]);
    scene.decode("check . --max-wait 1s --allow download").says(0, &["ok"]);
}

#[test]
fn a_cancelled_wait_is_no_progress() {
    let scene = record("clients_give_up");
    assert_eq!(at(&scene.report()["waits"], "gives up on the lock")["finding"], "stuck");
    scene.decode("check . --max 1h").says(3, &["FAILED", "look_up"]);
}

#[test]
fn a_block_in_place_that_never_returns_is_not_excused() {
    let scene = record("blocks_in_place_for_good");
    assert!(is_at(&scene.report()["first"], "never returns from its place"), "{}", scene.decode("report .").out);
    scene.decode("check . --max 1s").says(3, &["FAILED", "count_peers"]);
}

#[test]
fn a_parked_task_may_hold_a_maps_guard() {
    let (file, line) = marked("queries under a guard");
    record("guard_over_a_query").decode("report .").says(0, &[&format!("{file}:{line} may hold it")]);
}
