//! Other tools' recordings, which are not in the repository. `TEST_RECORDINGS` names their folder.

use crate::support::*;
use std::collections::BTreeMap;

fn path(name: &str) -> String {
    format!("{}/{name}", std::env::var("TEST_RECORDINGS").expect("TEST_RECORDINGS names the folder of recordings"))
}

/// Runs on the file plain, gzipped and zipped, which must all agree.
fn run_each_way(name: &str, arguments: &[&str]) -> Ran {
    let plain = read(&path(name));
    let ran = run_on(&plain, arguments);
    for packed in [gzip(&plain), agent_zip(&plain)] {
        assert_eq!(run_on(&packed, arguments).out, ran.out);
    }
    ran
}

#[test]
#[ignore = "needs TEST_RECORDINGS"]
fn planted_polls_come_back_with_their_thread_length_and_function() {
    for name in ["sampled-4.2.1", "chunks-4.2.1", "monotonic-4.5", "killed-4.2.1"] {
        let ran = run_each_way(&format!("{name}.jfr"), &["longpolls", "input", "4ms", "--json"]);
        let (polls, answers) = (ran.json(), std::fs::read_to_string(path(&format!("{name}.csv"))).unwrap());
        let answers: Vec<Vec<&str>> = answers.lines().skip(1).map(|line| line.split(',').collect()).collect();
        let killed = name.starts_with("killed");
        assert!(if killed { polls.len() >= answers.len() } else { polls.len() == answers.len() }, "{name}");
        assert_eq!(ran.err.contains("unfinished"), killed);
        for (poll, answer) in polls.iter().zip(answers) {
            let expected: u64 = answer[1].parse().unwrap();
            assert!(
                poll["thread_id"] == answer[0].parse::<u64>().unwrap()
                    && micros(poll).abs_diff(expected) <= expected / 1000
                    && sits_in(poll, answer[2]),
                "{name}: {answer:?}"
            );
        }
    }
    let report = &run(&["report", "--json", &path("chunks-4.2.1.jfr"), "4ms"]).json()[0];
    assert_eq!(report["causes"][0]["function"], "planted::plant_sleep50");
}

#[test]
#[ignore = "needs TEST_RECORDINGS"]
fn the_public_recordings_give_their_answers() {
    let files = [
        ("agent-test", "15.003104", 83),
        ("agent-test-nativemem", "9.997487", 235),
        ("kafka-async-profiler-2.9", "10.036829", 0),
        ("dd-trace-java", "9.123", 0),
    ];
    for (name, seconds, polls) in files {
        let name = format!("public/{name}.jfr");
        assert_eq!(run_each_way(&name, &["duration", "input"]).out.trim(), seconds);
        assert_eq!(run_each_way(&name, &["longpolls", "input", "--json"]).json().len(), polls, "{name}");
    }
    let one = run_each_way("public/agent-test.jfr", &["longpolls", "--zip", "input", "1ms"]);
    assert_eq!(
        one.says(0, &["] thread 1881 - poll of 10160us\n -   1: libc.so.6.clock_nanosleep\n"])
            .out
            .matches("poll of")
            .count(),
        1
    );

    let memory = |arguments: &[&str]| run_each_way("public/agent-test-nativemem.jfr", arguments).out;
    assert_eq!(memory(&["longpolls", "input", "10ms"]).matches("poll of").count(), 11);
    assert_eq!(memory(&["nativemem", "input"]).matches(" - malloc at 0x").count(), 3);
    assert_eq!(memory(&["nativemem", "--type", "free", "input"]).matches(" - free at 0x").count(), 46);
    assert_eq!(
        run_each_way("no-hooks-4.2.1.jfr", &["longpolls", "input"]).says(0, &["no polls were seen", "hooks"]).out,
        ""
    );
    for (name, samples) in [("kafka-async-profiler-2.9", "554 samples"), ("dd-trace-java", "113 samples")] {
        let file = path(&format!("public/{name}.jfr"));
        run(&["report", &file]).says(0, &[samples]);
        run(&["export", "--all-samples", &file]).says(0, &[";run"]);
    }
}

#[test]
#[ignore = "needs TEST_RECORDINGS and the JDK's jfr"]
fn event_counts_equal_the_jdks() {
    let names = "sampled-4.2.1 chunks-4.2.1 monotonic-4.5 no-hooks-4.2.1 public/agent-test public/agent-test-nativemem public/kafka-async-profiler-2.9 public/dd-trace-java";
    for file in names.split(' ').map(|name| path(&format!("{name}.jfr"))).chain([V1.into(), V2.into(), V3.into()]) {
        let summary = finish(std::process::Command::new("jfr").args(["summary", &file])).out;
        let rows = summary
            .lines()
            .skip_while(|line| !line.starts_with("==="))
            .skip(1)
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let is_event =
            |row: &Vec<&str>| row[1] != "0" && !["jdk.metadata", "jdk.checkpoint"].contains(&&*row[0].to_lowercase());
        let theirs: BTreeMap<String, u64> =
            rows.filter(is_event).map(|row| (row[0].into(), row[1].parse().unwrap())).collect();
        let (mut reader, mut ours) = (asprof_jfr::Reader::new(std::fs::File::open(&file).unwrap()), BTreeMap::new());
        while let Some(chunk) = reader.next_chunk().unwrap() {
            for (name, count) in chunk.event_counts().unwrap() {
                *ours.entry(name.to_string()).or_default() += count;
            }
        }
        assert!(!ours.is_empty());
        assert_eq!(ours, theirs, "{file}");
    }
}

#[test]
#[ignore = "needs TEST_RECORDINGS"]
fn a_side_file_is_placed_on_a_monotonic_clock_by_its_calibration() {
    let file = path("monotonic-4.5.jfr");
    let end = header_field(&read(&file), 48) + 500_000_000;
    let calibration =
        [&36u32.to_le_bytes()[..], &1u32.to_le_bytes(), &[0; 16], &1u64.to_le_bytes(), &1u32.to_le_bytes()].concat();
    let poll = [
        &36u32.to_le_bytes()[..],
        &[0; 4],
        &5u64.to_le_bytes(),
        &8_000_005u64.to_le_bytes(),
        &end.to_le_bytes(),
        &7u32.to_le_bytes(),
    ]
    .concat();
    run_on(&[poll, calibration].concat(), &["longpolls", "--pr-file", "input", "--thread", "7", &file])
        .says(0, &["thread 7 - poll of 4000us"]);
}
