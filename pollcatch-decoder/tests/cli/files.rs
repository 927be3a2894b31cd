//! Files as users have them, and outputs that fail.

use crate::support::*;
use std::fs;

fn count(bytes: &[u8]) -> (usize, String) {
    let ran = run_on(bytes, &["longpolls", "--json", "input"]);
    (ran.json().len(), ran.err.lines().filter(|line| line.starts_with("warning")).collect())
}

#[test]
fn archives_are_known_by_their_content_in_files_and_streams() {
    let (plain, expected) = (read(V2), run(&["longpolls", "--json", V2]).out);
    let (head, tail) = plain.split_at(1000);
    for bytes in [
        gzip(&plain),
        [gzip(head), gzip(tail)].concat(),
        agent_zip(&plain),
        zip(&[("a.gz", &gzip(&plain))]),
        gzip(&agent_zip(&plain)),
        plain,
    ] {
        for source in [&["input"][..], &["-"], &["."], &["--zip", "input"]] {
            assert_eq!(run_on(&bytes, &[&["longpolls", "--json"], source].concat()).out, expected);
        }
    }
}

#[test]
fn a_folder_gives_its_recordings_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().to_str().unwrap();
    fs::create_dir(dir.path().join("deeper")).unwrap();
    fs::write(dir.path().join("notes.txt"), "text").unwrap();
    run(&["report", path]).says(1, &["holds no recordings"]);
    fs::copy(V2, dir.path().join("deeper/b.jfr")).unwrap();
    fs::write(dir.path().join("empty.jfr"), "").unwrap();
    let ran = run(&["longpolls", "--json", path]);
    assert_eq!((ran.says(0, &["empty.jfr: at byte 0"]).json().len(), ran.err.matches("warning").count()), (7, 1));
}

#[test]
fn chunks_may_come_joined_apart_reordered_or_twice() {
    let (v1, v2) = (read(V1), read(V2));
    let (first, rest) = v2.split_at(first_chunk_len(&v2));
    assert_eq!(count(&[&v2[..], &v1].concat()), (9, String::new()));
    assert_eq!(count(rest), (4, String::new()));
    assert_eq!(
        run_on(&[rest, first].concat(), &["longpolls", "--json", "-"])
            .json()
            .iter()
            .filter(|poll| sits_in(poll, "make_fixture::"))
            .count(),
        7
    );
    let (polls, warning) = count(&[&v2[..], &v2].concat());
    assert!(polls == 7 && warning.contains("count once"));
}

#[test]
fn whatever_is_whole_is_used_and_a_warning_says_what_was_not() {
    let (v1, v2) = (read(V1), read(V2));
    let second = first_chunk_len(&v2);
    let mut damaged = v2.clone();
    damaged[header_field(&v2, 16) as usize + 5] = 99;
    let cut = &v2[..second + 3000];
    let cases = [
        ([&v2[..], b"\n"].concat(), 7, format!("input: at byte {}: bytes that are not a chunk", v2.len())),
        ([&v2[..], b"junk", &v1].concat(), 9, "not a chunk".into()),
        (cut.to_vec(), 3, format!("at byte {second}: the last chunk is unfinished")),
        ([cut, &v1].concat(), 5, "unfinished".into()),
        (v2[..second + 20].to_vec(), 3, "unfinished".into()),
        (damaged, 4, "at byte 0: the chunk is damaged".into()),
        ([gzip(&v2), gzip(&v1)[..100].to_vec()].concat(), 7, "cannot read".into()),
    ];
    for (bytes, polls, expected) in cases {
        let (found, warning) = count(&bytes);
        assert!(found == polls && warning.contains(&expected), "{found} polls, {warning:?}, not {polls}, {expected:?}");
    }
}

#[test]
fn input_with_nothing_whole_is_an_error_that_names_the_file() {
    let cases: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (b"hello, world", "not a JFR recording"),
        (b"FLR\0\0\x01\0\0", "version 2"),
        (&read(V1)[..5000], "unfinished or cut short"),
        (&zip(&[("metadata.json", b"{}")]), "no JFR recording"),
        (&agent_zip(&read(V1))[..500], "zip is damaged"),
    ];
    for (bytes, cause) in cases {
        run_on(bytes, &["report", "input"]).says(1, &["error: input: ", cause]);
    }
    run(&["report", V2, "missing.jfr"]).says(1, &["missing.jfr"]);
}

#[test]
fn a_closed_pipe_is_quiet_but_keeps_the_verdict() {
    for (arguments, status) in [(&["longpolls", V1][..], 0), (&["events", V2], 0), (&["check", V2, "--max", "20ms"], 3)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(finish(decoder(arguments).stdout(writer)).says(status, &[]).err, "");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_failed_write_is_an_error_and_no_recording_is_overwritten() {
    for command in ["longpolls", "report", "export", "events", "futures", "duration"] {
        finish(decoder(&[command, V2]).stdout(fs::File::create("/dev/full").unwrap())).says(1, &["cannot write"]);
    }
    run_on(&read(V2), &["export", "input", "-o", "input"]).says(1, &["would be lost"]);
}
