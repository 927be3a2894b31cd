//! Each command, on the kept recordings.

use crate::support::*;
use serde_json::json;

#[test]
fn every_format_version_opens_whole() {
    let v1 = run(&["longpolls", V1, "--json"]).json();
    assert_eq!(v1.iter().map(micros).collect::<Vec<_>>(), [30158, 20016]);
    assert!(sits_in(&v1[0], "read_config") && sits_in(&v1[1], "hash_password"));

    let ran = run(&["longpolls", V2, "--json"]);
    let v2 = ran.json();
    assert_eq!(v2.iter().map(micros).collect::<Vec<_>>(), [40318, 50349, 60342, 30005, 20316, 200317, 100028]);
    assert!(!ran.err.contains("warning"));
    let fields =
        |index: usize| json!(["label", "finished", "excused", "activity", "spawned_at"].map(|field| &v2[index][field]));
    assert_eq!(fields(3), json!(["POST /login", true, false, "on_cpu", null]));
    assert_eq!(fields(5), json!(["startup", true, true, "blocked", null]));
    assert_eq!(fields(6), json!(["hangs", false, false, "blocked", null]));
    assert!(v2[0]["samples"][0]["frames"][0].as_str().unwrap().starts_with("libc.so.6."));
}

#[test]
fn an_entry_has_the_older_decoders_shape() {
    let ran = run(&["longpolls", "--stack-depth", "1", V1, "25ms"]);
    let lines: Vec<&str> = ran.out.lines().collect();
    let shape = |line: &str| {
        line.split(|c: char| c.is_ascii_digit()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("N")
    };
    assert_eq!(
        lines.iter().map(|line| shape(line)).collect::<Vec<_>>(),
        [
            "[N.N] thread N - poll of Nus",
            " -   N: libc.so.N.__clock_nanosleep",
            " -  N more frame(s) (pass --stack-depth=N to show)",
            ""
        ]
    );
    assert_eq!(ran.err, "");
    run(&["longpolls", V2]).says(0, &["unfinished", "excused", "labelled hangs", "107 polls were seen"]);
    run(&["longpolls", V2, "1h"]).says(0, &["In the rest, no poll took 3600 s or more"]);
    run(&["longpolls", V1, "1h", "--include-non-pollcatch"]).says(0, &["sample with no pollcatch information"]);
}

#[test]
fn the_minimum_is_inclusive_and_is_read_as_people_type_it() {
    let count = |min: &[&str]| run(&[&["longpolls", "--json", V2], min].concat()).json().len();
    for min in [&["45ms"][..], &["45 ms"], &["45", "ms"], &["45MS"], &["0.045s"], &["45000µs"]] {
        assert_eq!(count(min), 4, "{min:?}");
    }
    let longest = run(&["longpolls", "--json", V2, "150ms"]).json()[0]["duration_ns"].as_u64().unwrap();
    assert_eq!([longest, longest + 1].map(|nanos| count(&[&format!("{nanos}ns")])), [1, 0]);
    run(&["longpolls", V2, "45"]).says(2, &["needs a unit", "45ms"]);
    run(&["longpolls", "5ms"]).says(2, &["name a recording"]);
    run(&["longpolls", "5ms", V2]).says(1, &["goes after the files"]);

    let dir = tempfile::tempdir().unwrap();
    std::fs::copy(V1, dir.path().join("5ms")).unwrap();
    assert_eq!(finish(decoder(&["longpolls", "--json", V2, "5ms"]).current_dir(&dir)).json().len(), 9);
}

#[test]
fn filters_select_by_label_thread_and_time() {
    let select = |filter: &[&str]| run(&[&["longpolls", "--json", V2], filter].concat()).json();
    let all = select(&[]);
    assert_eq!(select(&["--label", "GET /config", "--label", "hangs"]).len(), 4);
    assert_eq!(select(&["--label", "GET /config \r"]).len(), 3);
    assert_eq!(select(&["--thread", "stuck"]), all[6..]);
    assert_eq!(select(&["--thread", &all[0]["thread_id"].to_string()]), all[..6]);
    let inside_fourth =
        jiff::Timestamp::from_nanosecond(i128::from(all[3]["start_unix_ns"].as_i64().unwrap()) + 5_000_000).unwrap();
    assert_eq!(select(&["--since", &inside_fourth.to_string()]), all[3..]);
    assert_eq!(select(&["--until", &inside_fourth.to_string().replace('T', " ").replace('Z', "")]), all[..4]);
    run(&["report", V2, "--label", "nothing"]).says(0, &["that the filters select"]);
    run(&["report", V2, "--since", "yesterday"]).says(2, &["2026-12-25T06:00:00Z"]);
}

#[test]
fn the_report_ranks_causes_and_leaves_out_the_excused() {
    let report = &run(&["report", V2, "--json"]).json()[0];
    let causes = report["causes"].as_array().unwrap();
    let summary =
        |index: usize| json!(["function", "count", "unfinished", "activity"].map(|field| &causes[index][field]));
    assert_eq!(summary(0), json!(["make_fixture::read_config", 4, 1, "blocked"]));
    assert_eq!(summary(1), json!(["make_fixture::hash_password", 1, 0, "on_cpu"]));
    assert_eq!(
        ["total_ns", "p50_ns", "max_ns"].map(|field| (causes[0][field].as_f64().unwrap() / 1e7).round()),
        [25.0, 5.0, 10.0]
    );
    assert_eq!(json!([report["long_polls"], report["excused"], report["coverage"]["polls_seen"]]), json!([6, 1, 107]));

    let text = run(&["report", V2]);
    text.says(
        0,
        &[
            " UTC",
            " 1. make_fixture::read_config\n",
            "runtime frames",
            "labelled GET /config (3)",
            "Only wrapped futures",
        ],
    );
    assert!(!text.out.contains("lang_start") && !text.out.contains('\x1b'));
    assert!(finish(decoder(&["report", V2]).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR")).out.contains("\x1b[1m"));
    run(&["report", V1]).says(0, &["sampled polls only", "read_config"]);
}

#[test]
fn the_name_of_the_output_is_taken_at_its_word() {
    let dir = tempfile::tempdir().unwrap();
    finish(decoder(&["report", V2, "-o", "a.html"]).current_dir(&dir)).says(0, &[]);
    assert!(std::fs::read(dir.path().join("a.html")).unwrap().starts_with(b"<!doctype html>"));
    finish(decoder(&["export", V2, "-o", "a.svg"]).current_dir(&dir)).says(2, &["report --html"]);
}

#[test]
fn check_fails_passes_or_declines_to_vouch() {
    run(&["check", V2, "--max", "150ms"]).says(1, &["cannot vouch", "Only wrapped futures", "--partial"]);
    let check = |arguments: &[&str]| run(&[&["check", "--partial"], arguments].concat());
    check(&[V2, "--max", "55ms"]).says(3, &["2 polls", "read_config"]);
    check(&[V2, "--max", "150ms"]).says(0, &["ok"]);
    check(&[V2, "--max", "25ms", "--allow", "read_config"]).says(3, &["1 poll", "hash_password"]);
    check(&[V2, "--max", "25ms", "--allow", "read_config", "--allow", "make_fixture::hash_password"]).says(0, &["ok"]);
    check(&[V2, "--max", "5ms", "--allow", "make_fixture"]).says(1, &["cannot vouch", "threshold of 10.0 ms"]);
    check(&[V1, "--max", "1s"]).says(1, &["cannot vouch", "sampled polls only"]);
    check(&[V1, V2, "--max", "1s"]).says(1, &["cannot vouch", "without a `Catcher`"]);
    run_on(b"junk", &["check", V2, "input", "--max", "1s"]).says(1, &["cannot vouch", "could not be read"]);
    check(&[V2, "--max", "55ms", "--since", "2200-01-01"]).says(1, &["none of the recording", "--since"]);
    check(&[V2, "--max", "55ms", "--label", "typo"]).says(1, &["typo"]);
    check(&[V2]).says(2, &["--max"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_recording_without_polls_never_passes_for_one_without_long_polls() {
    let dir = tempfile::tempdir().unwrap();
    record(pollcatch::Catcher::builder(dir.path().join("a.jfr")), || {});
    let dir = dir.path().to_str().unwrap();
    run(&["check", dir, "--max", "1s"]).says(1, &["no polls were seen"]);
    for command in ["report", "longpolls", "export"] {
        let ran = run(&[command, dir]);
        assert!(!(ran.says(0, &["no polls were seen"]).out.clone() + &ran.err).contains("No poll took"));
    }
}

#[test]
fn folded_stacks_add_up_to_the_time_lost() {
    let ran = run(&["export", V2]);
    let sum = |out: &str| out.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum::<u64>();
    let total = run(&["report", V2, "--json"]).json()[0]["total_ns"].as_u64().unwrap() / 1000;
    assert!(
        sum(&ran.out).abs_diff(total) < 20 && ran.out.contains(";make_fixture::read_config;std::thread"),
        "{}",
        ran.out
    );
    assert!(sum(&run(&["export", V1, "--all-samples"]).out) > 10);
}

#[test]
#[ignore = "needs go"]
fn go_tool_pprof_reads_the_export() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("out.pb.gz");
    run(&["export", V2, "-o", file.to_str().unwrap()]).says(0, &[]);
    let pprof = |flags: &[&str]| {
        finish(std::process::Command::new("go").args(["tool", "pprof", "-symbolize=none"]).args(flags).arg(&file))
    };
    let top = pprof(&["-top", "-cum", "-unit=ms"]);
    let line = top
        .says(0, &["Type: long_polls"])
        .out
        .lines()
        .find(|line| line.ends_with("make_fixture::read_config"))
        .unwrap();
    assert_eq!(
        (line.split_whitespace().nth(3).unwrap().trim_end_matches("ms").parse::<f64>().unwrap() / 10.0).round(),
        25.0
    );
    pprof(&["-tags"]).says(0, &["GET /config"]);
}

#[test]
fn events_are_listed_by_name() {
    let events = run(&["events", V2, "--json", "--name", "app.Bytes", "--name", "app.Request"]).json();
    assert_eq!(
        json!([events[0]["payload_hex"], events[0]["payload_text"], events[0]["span_ns"], events[0]["thread_name"]]),
        json!(["00ff", null, null, "make_fixture"])
    );
    assert!(
        events.len() == 2
            && events[1]["span_ns"].is_u64()
            && events[1]["payload_text"].as_str().unwrap().starts_with("</script>")
    );
    run(&["events", V2]).says(0, &["(make_fixture) app.Bytes 0x00ff", "app.Request took"]);
    run(&["events", V2, "--name", "app.Nothing"]).says(0, &["The recording has: app.Bytes"]);
}

#[test]
fn futures_are_tabulated_with_their_stacks() {
    let rows = run(&["futures", V2, "--json"]).json();
    assert_eq!(
        json!([rows.len(), rows[0]["label"], rows[0]["completed"], rows[0]["cancelled"]]),
        json!([1, "config", 3, 1])
    );
    assert_eq!(["p50", "max"].map(|field| rows[0]["blocked_ns"][field].as_u64().unwrap() / 10_000_000), [4, 6]);
    assert!(sits_in(&rows[0], "read_config") && !sits_in(&rows[0], "hash_password"));
    run(&["futures", V2]).says(0, &["3 completed, 1 cancelled", "inside its polls:\n    make_fixture::read_config"]);
}

#[test]
fn a_side_file_adds_its_polls() {
    let recording = read(V2);
    let (start_ns, start_ticks, rate) =
        (header_field(&recording, 32), header_field(&recording, 48), header_field(&recording, 56));
    let record = |kind: u32, words: &[u64], last: u32| {
        let body: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).chain(last.to_le_bytes()).collect();
        [&(body.len() as u32 + 8).to_le_bytes()[..], &kind.to_le_bytes(), &body].concat()
    };
    let poll = |start: u64, thread: u32| record(0, &[start, start + rate / 100, 0], thread);
    let side = [record(1, &[0, 0, 1], 0), record(9, &[1], 2), poll(start_ticks + rate / 50, 7), poll(1, 8), vec![0; 4]]
        .concat();
    let ran = run_on(&side, &["longpolls", "--json", "--pr-file", "input", "--thread", "7", V2]);
    let polls = ran.says(0, &["1 polls of the side file fall outside", "at byte 128"]).json();
    assert_eq!(polls.len(), 1);
    assert!(
        micros(&polls[0]).abs_diff(10_000) <= 1
            && polls[0]["start_unix_ns"].as_u64().unwrap().abs_diff(start_ns + 20_000_000) < 1000
    );
    run_on(b"junk", &["longpolls", "--pr-file", "input", V1]).says(1, &["not a performance.pr"]);
}
