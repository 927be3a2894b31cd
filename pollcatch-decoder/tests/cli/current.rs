//! The kept recordings that have lines, in each output.

use crate::support::*;
use prost::encoding::{WireType, decode_key, decode_varint};

#[test]
fn it_opens_whole_with_lines_waits_and_its_process() {
    let report = &run(&["report", V3, "--json"]).json()[0];
    let cause = &report["causes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cause| cause["function"] == "make_fixture::read_config")
        .unwrap();
    assert!(cause["place"].as_str().unwrap().ends_with("examples/make_fixture.rs:17"), "{cause}");
    assert_eq!(
        (&cause["count"], &cause["unfinished"], &cause["waited_on"][0]["kind"]),
        (&4.into(), &1.into(), &"sleep".into())
    );
    assert_eq!(
        (&report["processes"][0]["host"], &report["excused"], &report["warnings"]),
        (&"shop-1".into(), &1.into(), &serde_json::json!([]))
    );
    assert_eq!(run(&["longpolls", V3, "--json"]).json().len(), 7);
    run(&["report", V3])
        .says(0, &["Stuck when the recording ended", "waited in a sleep", "fix: Use `tokio::time::sleep"]);
    run(&["events", V3, "--summary"]).says(0, &["app.Request"]);
}

#[test]
fn the_one_with_awaits_and_journals_opens_whole() {
    let report = &run(&["report", V4, "--json"]).json()[0];
    assert_eq!((&report["long_polls"], &report["warnings"]), (&10.into(), &serde_json::json!([])));
    let [computes, killed] = [0, 1].map(|rank| &report["causes"][rank]);
    assert_eq!(computes["victims"]["tasks"], 30);
    // This one is only in its process's journal.
    assert_eq!((&killed["total_ns"], &killed["line"]), (&950_341_664.into(), &9.into()));
    let waits = report["waits"]
        .as_array()
        .unwrap()
        .iter()
        .map(|wait| (wait["finding"].as_str().unwrap(), wait["line"].as_u64().unwrap()));
    assert_eq!(Vec::from_iter(waits), [("stuck", 12), ("stuck", 32), ("stuck", 26), ("stuck", 38), ("queue", 115)]);
    run(&["tasks", V4]).says(0, &["20 tasks at cases::scenes::waits::admit  src/scenes/waits.rs:41"]);
    run(&["futures", V4]).says(0, &["config: 3 completed, 1 cancelled"]);
    run(&["awaits", V4]).says(1, &["no profile of waiting"]);
}

#[test]
fn the_one_with_a_profile_of_waiting_opens_whole() {
    let report = &run(&["report", AWAITS_V2, "--json"]).json()[0];
    let (first, label) = (&report["awaits"][0], &report["requests"][0]);
    assert!(first["line"] == 28 && first["count"] == 250 && first["in_request"] == true, "{first}");
    assert!(
        label["label"] == "GET /cart" && label["count"] == 5 && label["slowest"][0]["awaits"][0]["count"] == 50,
        "{label}"
    );
    assert_eq!((&report["findings"][0]["kind"], &report["warnings"]), (&"await".into(), &serde_json::json!([])));
    run(&["futures", AWAITS_V2]).says(0, &["1 future waited 107 ms at cases::scenes::time::ask"]);
}

#[test]
fn the_one_with_a_draft_in_its_journal_opens_whole() {
    let report = &run(&["report", JOURNAL_V2, "--json"]).json()[0];
    let label = &report["requests"][0];
    // The third and slowest request is only in the draft.
    assert!(label["label"] == "GET /price/0" && label["count"] == 3, "{label}");
    assert_eq!((&report["awaits"][0]["count"], &report["warnings"]), (&3.into(), &serde_json::json!([])));
    run(&["report", JOURNAL_V2]).says(0, &["the slowest took 302 ms"]);
}

#[test]
fn the_one_with_a_proof_from_a_dump_opens_whole() {
    let report = &run(&["report", DUMP_V1, "--json"]).json()[0];
    assert!(report["findings"][0]["kind"] == "proof" && report["first"]["line"] == 159, "{report}");
    run(&["check", DUMP_V1, "--max", "1h"]).says(3, &["Deadlock: 2 tasks", "holds a tokio Mutex in `from`"]);
}

#[test]
fn a_label_of_short_polls_passes_a_check_and_a_misspelt_one_does_not() {
    run(&["check", V3, "--partial", "--max", "10ms", "--label", "short"]).says(0, &["ok"]);
    run(&["check", V3, "--partial", "--max", "10ms", "--label", "shrot"]).says(1, &["shrot"]);
}

#[test]
fn a_missing_or_damaged_debug_file_is_named_and_the_report_still_comes() {
    run(&["report", V3, "--debug", "no-such-file"]).says(0, &["--debug no-such-file", "read_config"]);
    run_on(b"\x7fELF and no more", &["report", V3, "--debug", "input"]).says(0, &["--debug input", "read_config"]);
}

#[test]
fn no_name_in_it_is_active_in_a_terminal() {
    for command in ["report", "longpolls", "export", "events"] {
        assert!(!run(&[command, V3]).says(0, &[]).out.contains(['\x1b', '\u{9b}', '\u{202e}']), "{command}");
    }
}

/// A protocol buffer's fields with this number: each one's value, or its bytes.
fn fields(mut message: &[u8], number: u32) -> Vec<(u64, &[u8])> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let ((tag, kind), value) = (decode_key(&mut message).unwrap(), decode_varint(&mut message).unwrap());
        let bytes = message.split_off(..if kind == WireType::Varint { 0 } else { value as usize }).unwrap();
        found.extend((tag == number).then_some((value, bytes)));
    }
    found
}

/// The numbers are those of Perfetto's `trace_packet.proto`, `track_event.proto` and `track_descriptor.proto`.
#[test]
fn a_perfetto_trace_declares_its_tracks_and_closes_its_slices() {
    let trace = decoder(&["export", V3, "--format", "perfetto"]).output().unwrap().stdout;
    let (mut open, mut slices, mut instants) = (std::collections::HashMap::new(), Vec::new(), 0);
    for (_, packet) in fields(&trace, 1) {
        assert_eq!(fields(packet, 10)[0].0, 1);
        for (_, track) in fields(packet, 60) {
            assert!(fields(track, 5).iter().all(|(parent, _)| open.contains_key(parent)));
            assert!(open.insert(fields(track, 1)[0].0, None).is_none());
        }
        for (_, event) in fields(packet, 11) {
            let (time, track) = (fields(packet, 8)[0].0, open.get_mut(&fields(event, 11)[0].0).unwrap());
            match fields(event, 9)[0].0 {
                1 => assert!(track.replace((time, fields(event, 23)[0].1)).is_none()),
                2 => slices.push(track.take().map(|(start, name)| (name, time - start)).unwrap()),
                kind => instants += (assert_eq!(kind, 3), 1).1,
            }
        }
    }
    let hash = run(&["longpolls", V3, "--json", "--label", "POST /login"]).json()[0]["duration_ns"].as_u64().unwrap();
    assert!(
        slices.contains(&(b"make_fixture::hash_password", hash))
            && slices.iter().any(|(name, _)| name == b"app.Request")
    );
    assert_eq!((slices.len(), instants, open.values().flatten().count()), (8, 1, 0));
}
