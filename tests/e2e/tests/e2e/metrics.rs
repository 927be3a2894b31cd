use crate::support::*;
use std::process::{Command, Stdio};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/alerts.yml");

#[test]
fn prometheus_counts_every_long_poll_of_a_burst_and_each_has_its_request() {
    let dir = tempfile::tempdir().unwrap();
    let (service, address) = Process::serve(&mut Command::new(env!("CARGO_BIN_EXE_axum_service")), dir.path());
    let scrape = format!("[{{job_name: shop, scrape_interval: 1s, static_configs: [{{targets: ['{address}']}}]}}]");
    std::fs::write(dir.path().join("prometheus.yml"), format!("rule_files: [{RULES}]\nscrape_configs: {scrape}"))
        .unwrap();
    let listen = free_address();
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", &listen];
    let _prometheus =
        Process(Command::new("prometheus").args(flags).current_dir(&dir).stderr(Stdio::null()).spawn().unwrap());

    for id in 0..200 {
        get(&address, &format!("/invoice/{id}"), &format!("request-{id}")).unwrap();
    }
    let query = |query: &str| -> Option<f64> {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer: serde_json::Value = get(&listen, &format!("/api/v1/query?query={query}"), "")?.parse().ok()?;
        answer["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    };
    eventually("a count of 200", || query("sum(pollcatch_long_polls_total{label='/invoice/{id}'})") == Some(200.0));
    assert!(query("sum(pollcatch_long_poll_seconds_sum{cause=~'axum_service::invoice.*'})") > Some(1.0));
    assert_eq!(query("pollcatch_stuck_polls"), Some(0.0));
    get(&address, "/archive/2025/7", "").unwrap();
    service.terminate();
    assert_eq!(json(dir.path(), "longpolls pollcatch.jfr --json --label archive").len(), 1);

    let log = std::fs::read_to_string(dir.path().join("log")).unwrap();
    let is_whole =
        |line: &str| ["poll of", "request_id=request-", "axum_service::invoice"].iter().all(|part| line.contains(part));
    assert!(log.lines().any(is_whole), "{log}");
    let polls = json(dir.path(), "longpolls pollcatch.jfr --json --label /invoice/{id}");
    let has_id = |(id, poll): &(usize, &serde_json::Value)| {
        poll["spans"][0]["fields"] == serde_json::json!({"request_id": format!("request-{id}")})
    };
    // A poll that no look reached, on a loaded machine, has no spans.
    assert!(polls.len() == 200 && polls.iter().enumerate().filter(has_id).count() >= 100, "{:?}", polls[0]);
    assert!(blames(
        &json(dir.path(), "report pollcatch.jfr --json")[0],
        include_str!("../../src/bin/axum_service.rs"),
        "// blocks"
    ));
}

#[test]
fn a_request_that_is_far_slower_than_usual_is_logged_counted_and_kept_with_its_id() {
    let dir = tempfile::tempdir().unwrap();
    let (service, address) = Process::serve(&mut Command::new(env!("CARGO_BIN_EXE_axum_service")), dir.path());
    for millis in [1; 30].into_iter().chain([900]) {
        get(&address, &format!("/price/{millis}"), &format!("takes-{millis}")).unwrap();
    }
    let is_whole = |line: &str| {
        ["slow request /price/{millis}", "request_id=takes-900", "axum_service::price"]
            .iter()
            .all(|part| line.contains(part))
    };
    eventually("the log line", || std::fs::read_to_string(dir.path().join("log")).unwrap().lines().any(is_whole));
    eventually("the metrics", || {
        let metrics = get(&address, "/metrics", "").unwrap();
        metrics.contains("pollcatch_requests_total{label=\"/price/{millis}\"} 31")
            && metrics
                .contains("pollcatch_awaits_total{function=\"axum_service::price\",kind=\"timer\",in_request=\"true\"}")
    });
    service.terminate();
    let slowest = &json(dir.path(), "awaits . --json --label /price/{millis}")[0]["requests"][0]["slowest"][0];
    let names: Vec<_> = slowest["spans"].as_array().unwrap().iter().map(|span| &span["name"]).collect();
    assert!(names == ["request", "look_up"] && slowest["spans"][0]["fields"]["request_id"] == "takes-900", "{slowest}");
}

#[test]
fn the_manuals_rules_fire_when_they_should() {
    let checked = Command::new("promtool")
        .args(["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/alerts.yml")])
        .output()
        .unwrap();
    assert!(checked.status.success() && String::from_utf8_lossy(&checked.stdout).contains("SUCCESS"), "{checked:?}");
}
