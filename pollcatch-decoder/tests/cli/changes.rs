//! `diff`, `check --baseline` and reports over many processes, on recordings made here.

use crate::support::*;
use pollcatch::asprof::{Config, Event};
use pollcatch::{Catcher, FutureExt};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

fn steady(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

fn mended(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

fn added(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

fn grown(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

fn serve(path: &std::path::Path, calls: [(fn(u64), u64); 3]) -> String {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    record(Catcher::builder(path), || {
        std::thread::scope(|scope| {
            for (call, millis) in calls {
                scope.spawn(move || {
                    for _ in 0..16 {
                        let _ = std::pin::pin!(async { call(millis) }.catch_polls(""))
                            .poll(&mut Context::from_waker(Waker::noop()));
                        std::thread::sleep(Duration::from_millis(170 - millis));
                    }
                });
            }
        });
    });
    path.to_str().unwrap().into()
}

#[test]
fn a_rerun_is_the_same_and_an_edit_shows_each_change() {
    let dir = tempfile::tempdir().unwrap();
    let [old, rerun] = ["a/old.jfr", "b/c/rerun.jfr"]
        .map(|name| serve(&dir.path().join(name), [(steady, 60), (mended, 60), (grown, 50)]));
    let new = serve(&dir.path().join("new.jfr"), [(steady, 60), (added, 60), (grown, 160)]);
    let changes = |new: &str| {
        let diff = &run(&["diff", &old, new, "--json"]).json()[0];
        let word = |value: &serde_json::Value| Some(value.as_str()?.rsplit("::").next()?.to_string());
        let named = diff["causes"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|cause| Some(word(&cause["function"])? + " " + &word(&cause["change"])?));
        Vec::from_iter(std::collections::BTreeSet::from_iter(named))
    };
    assert_eq!(changes(&rerun), ["grown same", "mended same", "steady same"]);
    assert_eq!(changes(&new), ["added new", "grown worse", "mended gone", "steady same"]);

    run(&["check", &rerun, "--baseline", &old, "--partial"]).says(0, &["ok"]);
    let failed = run(&["check", &new, "--baseline", &old, "--partial"]);
    failed.says(3, &["new    cli::changes::added", "worse  cli::changes::grown"]);
    let verdict: serde_json::Value =
        run(&["check", &new, "--baseline", &old, "--partial", "--json"]).says(3, &[]).out.parse().unwrap();
    assert_eq!(verdict["result"], "failed");

    let brief = tempfile::tempdir().unwrap();
    let brief = brief.path().join("brief.jfr");
    record(Catcher::builder(&brief), || (pollcatch::before_poll_hook(), pollcatch::after_poll_hook()).1);
    let brief = brief.to_str().unwrap();
    run(&["diff", brief, &old]).says(0, &["unsure cli::changes::steady", "too little to tell"]);
    run(&["check", &old, "--baseline", brief, "--partial"]).says(1, &["baseline is too short"]);

    run(&["report", dir.path().to_str().unwrap()])
        .says(0, &["3 processes on 1 host", "seen in 3 of 3", "seen in 2 of 3", "seen in 1 of 3"]);
}

fn compute() {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(400) {}
}

fn compute_in_span() {
    static WORK: Event<u8> = Event::new("app.WorkV1");
    let _span = WORK.span(1);
    compute();
}

#[test]
fn a_profile_without_polls_gives_its_hottest_functions_and_a_span_its_samples() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a.jfr");
    record(Catcher::builder(&path).sampling(Config::in_memory().cpu(Duration::from_millis(4))), || {
        (compute(), compute_in_span()).1
    });
    let path = path.to_str().unwrap();
    run(&["report", path]).says(0, &["The hottest functions"]);
    let share_in_span = |arguments: &[&str]| {
        let folded = run(&[&["export", path], arguments].concat()).out;
        let count = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap();
        folded.lines().filter(|line| line.contains("compute_in_span")).map(count).sum::<f64>()
            / folded.lines().map(count).sum::<f64>()
    };
    assert!(share_in_span(&["--span", "app.WorkV1"]) > 0.95 && share_in_span(&["--all-samples"]) < 0.95);
}
