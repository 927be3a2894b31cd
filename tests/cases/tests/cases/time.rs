use crate::support::*;
use serde_json::Value;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// A wait ends at its wake, and the program's clock runs on until the poll. A loaded machine widens that gap.
pub fn assert_planted_waits_are_counted(scene: &Scene) {
    let awaits = &scene.json("awaits .")[0]["awaits"];
    for (name, mark, kind, cancelled) in [
        ("timer", "awaits a timer", "timer", 0),
        ("io", "awaits the peer", "io", 0),
        ("message", "awaits a message", "message", 0),
        ("reply", "awaits a reply", "message", 0),
        ("permit", "awaits a permit", "permit", 0),
        ("task", "awaits a task", "task", 0),
        ("job", "awaits a job", "blocking", 0),
        ("timeout", "is cut short", "message", 6),
        ("select", "wins the select", "timer", 0),
    ] {
        let clock = scene.ran.out.lines().find_map(|line| line.strip_prefix(&format!("{name} "))).unwrap();
        let (found, clock_ns) = (at(awaits, mark), clock.parse::<u64>().unwrap() * 1000);
        assert!(
            found["kind"] == kind && found["count"] == 6 && found["cancelled"] == cancelled,
            "{name}: {}",
            found["text"]
        );
        assert!(
            (1_250_000_000..=clock_ns).contains(&number(&found["total_ns"])),
            "{name}: {clock_ns}, {}",
            found["text"]
        );
    }
    let loser = at(awaits, "loses the select");
    assert!(loser["cancelled"] == 6 && loser["total_ns"] == 0, "{loser}");
    let timers = awaits.as_array().unwrap().iter().filter(|it| it["kind"] == "timer" && it["own"] == true);
    assert_eq!(timers.count(), 3, "the timer of a timeout is no await of its own");
}

#[test]
fn every_kind_of_wait_is_one_wait_when_it_is_polled_again() {
    let awaits = &record("polled_again").json("awaits .")[0]["awaits"];
    for mark in ["awaits the peer", "is notified beside a heartbeat", "gets news beside a heartbeat"] {
        let found = at(awaits, mark);
        // Until a copy of a `select!` branch has been named, a wait there can be split in two. Later ones are whole.
        assert!(millis(&found["max_ns"]) > 450, "{mark}: {}", found["text"]);
    }
}

#[test]
fn every_kind_of_wait_is_counted_once() {
    let scene = record("planted");
    assert_planted_waits_are_counted(&scene);
    let folded = scene.decode("export . --awaits");
    let line = folded.says(0, &[]).out.lines().find(|line| line.contains("time::wins")).unwrap();
    assert!(line.rsplit(' ').next().unwrap().parse::<u64>().unwrap() >= 1_400_000, "{line}");
    scene.decode("report .").says(0, &["Where tasks waited:", "time.rs:"]);
}

#[test]
fn calls_in_a_row_come_before_the_lines_at_which_tasks_rest() {
    let awaits = record("in_a_row").json("awaits .").remove(0);
    let found = at(&awaits["awaits"], "awaits the peer");
    assert!(is_at(&found["callers"][0], "calls six times") && found["resting"] == false, "{found}");
    assert!(found["text"].to_string().contains("waits in a row"), "{found}");
}

#[test]
fn a_wait_for_an_actor_says_what_the_actor_was_doing() {
    let report = record("behind_an_actor").report();
    let waker = &at(&report["awaits"], "awaits the actor")["woken_by"];
    assert!(
        waker["function"].as_str().unwrap().ends_with("keeper") && is_at(&waker["awaited_at"][0], "tidies"),
        "{waker}"
    );
}

#[test]
fn futures_that_are_woken_and_not_polled_lead_with_both_lines() {
    let report = record("starved_buffer").report();
    assert!(is_at(&report["first"], "keeps the buffer unpolled"), "{}", report["lead"]);
    let unpolled = at(&report["unpolled"], "is woken in a buffer");
    assert!(is_at(&unpolled["task_awaited_at"], "keeps the buffer unpolled") && millis(&unpolled["max_ns"]) > 50);
    assert_eq!(record("starved_buffer fixed").report()["unpolled"], serde_json::json!([]));
}

#[test]
fn a_loop_of_retries_is_told_no_fix_that_does_not_fit() {
    let scene = record("retries");
    let report = scene.decode("report .");
    assert!(!report.says(0, &["time::ask"]).out.contains("spawn_blocking"), "{}", report.out);
    assert!(number(&at(&scene.report()["awaits"], "awaits the peer")["count"]) > 50);
}

#[test]
fn a_task_that_reconnects_with_no_pause_is_named_and_is_no_alarm() {
    let redial = |report: &serde_json::Value| {
        report["findings"].as_array().unwrap().iter().find(|finding| finding["kind"] == "redial").cloned()
    };
    let report = record("redials").report();
    let found = redial(&report).unwrap_or_else(|| panic!("{}", report["awaits"]));
    assert!(is_at(&report["awaits"][number(&found["index"]) as usize], "dials the peer"), "{found}");
    assert_eq!(found["alarm"], false);

    let fixed = record("redials fixed").report();
    assert!(number(&at(&fixed["awaits"], "dials the peer")["count"]) >= 100 && redial(&fixed).is_none(), "{fixed}");
}

#[test]
fn a_slow_await_in_requests_leads_and_fails_only_the_gates_that_ask() {
    let (old, new) = (record("requests 100"), record("requests 200"));
    let report = new.report();
    assert!(is_at(&report["first"], "is slow one time in ten"), "{}", report["lead"]);
    let (label, clock_us) = (&report["requests"][0], new.ran.out.trim().parse::<u64>().unwrap());
    assert!(label["label"] == "GET /price" && label["count"] == 400 && label["unfinished"] == 0, "{label}");
    assert!((8_000_000..=clock_us).contains(&(number(&label["total_ns"]) / 1000)), "{clock_us}, {label}");
    let slowest = &label["slowest"][0];
    let parts: u64 = ["running_ns", "queued_ns", "waiting_ns"].iter().map(|part| number(&slowest[part])).sum();
    assert!(slowest["duration_ns"] == parts && parts.abs_diff(number(&label["max_ns"])) < parts / 100, "{slowest}");
    assert!(is_at(&slowest["awaits"][0], "is slow one time in ten"), "{slowest}");

    let labelled = new.decode("awaits . --json --label=nothing");
    labelled.says(1, &["matches nothing"]);
    let only =
        decoder().args(["awaits", ".", "--json", "--label", "GET /price"]).current_dir(&new.dir).output().unwrap();
    let only: Value = serde_json::from_slice(&only.stdout).unwrap();
    assert!(
        only["awaits"].as_array().unwrap().iter().all(|it| is_at(it, "is slow one time in ten"))
            && only["awaits"][0]["in_request"] == true
    );

    new.decode("check . --max 5s").says(0, &["ok"]);
    new.decode("check . --max-request 150ms").says(3, &["FAILED: a request labelled GET /price took"]);
    new.decode("check . --max-request 20s").says(0, &["no request took 20.0 s"]);
    let gate = format!("check . --max 5s --baseline {}", old.dir.path().display());
    new.decode(&gate).says(3, &["have become slower", "requests::price"]);
    old.decode(&format!("diff {} .", new.dir.path().display())).says(0, &["Awaits: 1 better"]);
}

#[test]
fn every_request_before_a_kill_counts_once() {
    let check = |routes: u64| {
        let scene = record_with(program().args(["requests", "kill", &routes.to_string()]));
        assert_eq!(scene.ran.status, None);
        let report = scene.report();
        let found = at(&report["awaits"], "is slow one time in ten");
        assert!(found["count"] == 3 * routes && millis(&found["max_ns"]) >= 290, "{found}");
        let label = &report["requests"][0];
        assert!(label["count"] == 3 && millis(&label["slowest"][0]["duration_ns"]) >= 290, "{label}");
    };
    // The totals of so many routes do not fit a draft.
    std::thread::scope(|scope| {
        scope.spawn(|| check(600));
        check(1);
    });
}

#[test]
fn a_loop_of_short_waits_leads_and_a_profiled_future_names_it_too() {
    let scene = record("requests loop");
    let report = scene.report();
    assert!(is_at(&report["first"], "awaits the peer"), "{}", report["lead"]);
    let slowest = &report["requests"][0]["slowest"][0];
    let part = &slowest["awaits"][0];
    assert!(
        number(&part["count"]) > 25
            && is_at(&part["callers"][0], "asks in a loop")
            && millis(&slowest["running_ns"]) >= 3,
        "{slowest}"
    );
    scene.decode("report .").says(0, &["waits in a row", "requests::cart", "in one call"]);
    scene.ran.says(0, &["waits at cases::scenes::time::ask"]);
    assert!(is_at(&scene.json("futures .")[0]["awaits"][0], "awaits the peer"));
}

#[test]
fn a_request_that_has_not_ended_counts_with_the_time_that_it_has_taken() {
    let scene = record("requests hung");
    let report = scene.report();
    let label = &report["requests"][0];
    assert!(label["count"] == 1 && label["unfinished"] == 1 && millis(&label["max_ns"]) >= 1000, "{label}");
    assert_eq!(at(&report["awaits"], "loses the select")["unfinished"], 1);
    scene.decode("check . --max-request 1s").says(3, &["GET /hung"]);
    record("in_a_row").decode("check . --max-request 1s").says(1, &["no labelled request"]);
}
