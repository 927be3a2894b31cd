//! Custom events and the sample counter.

use crate::support::*;
use asprof::{Clock, Config, ErrorKind, Event, MAX_EVENT_LEN, Profiler};
use std::time::SystemTime;

fn now_ns() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64
}

#[test]
fn events_come_back_with_their_bytes_thread_and_time() {
    isolated(|| {
        static TEXT: Event<str> = Event::new("größe");
        static SPAN: Event<String> = Event::new("request");
        let profiler = Profiler::load().unwrap();
        let key = profiler.register_event("bytes").unwrap();
        key.emit(b"before any recording").unwrap();
        let recording = profiler.start(&Config::new("a.jfr")).unwrap();
        let every_byte: Vec<u8> = (0..MAX_EVENT_LEN).map(|index| index as u8).collect();
        let start = now_ns();
        key.emit(&every_byte).unwrap();
        recording.flush().unwrap();
        key.emit(&[]).unwrap();
        TEXT.emit("é").unwrap();
        let mut span = SPAN.span("GET".into());
        planted_sleep(ms(20));
        span.push_str(" /");
        drop(span);
        let end = now_ns();
        recording.stop().unwrap();

        let mut events = Vec::new();
        chunks("a.jfr", |chunk| {
            for event in chunk.user_events().map(Result::unwrap) {
                assert_eq!(event.thread_id, thread_id());
                // The library reads its two clocks one after the other, and may be descheduled in between.
                assert!((start - 500_000_000..end + 500_000_000).contains(&chunk.unix_ns(event.ticks)));
                events.push((event.name.to_string(), event.data.to_vec(), event.span.map(|took| took >= ms(20))));
            }
        });
        let expected = [
            ("bytes", &every_byte[..], None),
            ("bytes", &[], None),
            ("größe", "é".as_bytes(), None),
            ("request", b"GET /", Some(true)),
        ];
        assert_eq!(events, expected.map(|(name, data, span)| (name.to_string(), data.to_vec(), span)));
    });
}

#[test]
fn bad_names_and_long_payloads_are_errors() {
    isolated(|| {
        static BYTES: Event = Event::new("bytes");
        static SPAN: Event<String> = Event::new("span");
        let profiler = Profiler::load().unwrap();
        for name in ["", "a\0b", &"n".repeat(1025), "a/span.v1"] {
            assert_eq!(profiler.register_event(name).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        BYTES.emit(&[0; 2048]).unwrap();
        SPAN.span("x".repeat(2040)).finish().unwrap();
        for result in [
            profiler.register_event("a").unwrap().emit(&[0; 2049]),
            BYTES.emit(&[0; 2049]),
            SPAN.span("x".repeat(2041)).finish(),
        ] {
            assert!(result.unwrap_err().to_string().contains("2048 bytes"));
        }
    });
}

#[test]
fn the_mark_moves_for_samples_only_and_on_either_clock() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let key = profiler.register_event("own").unwrap();
        let recording = profiler.start(&Config::new("a.jfr").cpu(ms(3_600_000))).unwrap();
        let mark = profiler.sample_mark().unwrap();
        for _ in 0..10 {
            key.emit(b"x").unwrap();
        }
        assert_eq!(profiler.sample_mark(), Some(mark));
        recording.stop().unwrap();

        for clock in [Clock::Counter, Clock::Monotonic, Clock::Counter, Clock::Monotonic] {
            let _recording = profiler.start(&Config::new("a.jfr").cpu(ms(5)).clock(clock)).unwrap();
            let mark = profiler.sample_mark();
            planted_spin(ms(100));
            assert_ne!(profiler.sample_mark(), mark, "{clock:?}");
        }
    });
}

#[test]
#[ignore = "needs the JDK's jfr"]
fn the_jdk_prints_the_bytes_that_we_emitted() {
    let ended = isolated(|| {
        let profiler = Profiler::load().unwrap();
        let _recording = profiler.start(&Config::new("a.jfr").wall(ms(2))).unwrap();
        profiler.register_event("bytes").unwrap().emit(&Vec::from_iter(0..=255)).unwrap();
        hooked(|| planted_sleep(LONG));
    });
    let file = ended.dir.path().join("a.jfr");
    let printed = std::process::Command::new("jfr")
        .args(["-J-Dfile.encoding=UTF-8", "print", "--json", "--events", "profiler.UserEvent"])
        .arg(&file)
        .output()
        .unwrap();
    // It writes control characters as they are.
    let escape = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", c as u32) } else { c.into() };
    let printed: serde_json::Value =
        serde_json::from_str(&String::from_utf8(printed.stdout).unwrap().chars().map(escape).collect::<String>())
            .unwrap();
    let latin1 = |event: &serde_json::Value| {
        event["values"]["data"].as_str().unwrap().chars().map(|c| c as u8).collect::<Vec<u8>>()
    };
    let shown: Vec<Vec<u8>> = printed["recording"]["events"].as_array().unwrap().iter().map(latin1).collect();
    assert_eq!(shown, [Vec::from_iter(0..=255), payloads(&file, "tokio.PollcatchV1").remove(0)]);
}

struct Query<'a> {
    table: &'a str,
    rows: u16,
}

impl asprof::Payload for Query<'_> {
    fn encode(&self, out: &mut impl std::io::Write) -> std::io::Result<()> {
        self.table.encode(out).and_then(|()| self.rows.encode(out))
    }
}

#[test]
fn a_static_event_takes_payloads_that_borrow_and_needs_no_profiler() {
    static QUERY: asprof::Event<Query<'static>> = asprof::Event::new("app.QueryV1");
    static NOTE: asprof::Event<str> = asprof::Event::new("app.NoteV1");
    static BYTES: asprof::Event = asprof::Event::new("app.BytesV1");
    static PAIR: asprof::Event<[i16; 2]> = asprof::Event::new("app.PairV1");
    let ended = isolated(|| {
        let table = String::from("users");
        QUERY.record(&Query { table: &table, rows: 9 });
        assert!(!asprof::is_recording());
        let recording = asprof::Profiler::load().unwrap().start(&asprof::Config::new("a.jfr").events_only()).unwrap();
        assert!(asprof::is_recording());
        QUERY.record(&Query { table: &table, rows: 1 });
        QUERY.span(Query { table: &table, rows: 0 }).rows = 2;
        drop((
            NOTE.span(&*table),
            NOTE.span(table.clone()),
            BYTES.span(table.as_bytes()),
            BYTES.span(vec![7]),
            BYTES.span([8]),
        ));
        PAIR.emit(&[1, -1]).unwrap();
        planted_spin(ms(50));
        recording.stop().unwrap();
        assert!(!asprof::is_recording() && event_count("a.jfr", "jdk.ExecutionSample") == 0);
        assert_eq!(payloads("a.jfr", "app.QueryV1"), [b"users\x01\0", b"users\x02\0"]);
        assert_eq!(payloads("a.jfr", "app.NoteV1"), [b"users"; 2]);
        assert_eq!(payloads("a.jfr", "app.BytesV1"), [&b"users"[..], &[7], &[8]]);
        assert_eq!(payloads("a.jfr", "app.PairV1"), [[1, 0, 255, 255]]);
    });
    assert_eq!(ended.stderr, "");
}

#[test]
fn an_error_keeps_its_cause_and_a_recording_hands_over_each_file() {
    isolated(|| {
        let profiler = asprof::Profiler::load().unwrap();
        let error = profiler.start(&asprof::Config::new("missing/a.jfr")).unwrap_err();
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
        assert_eq!(cause.unwrap().kind(), std::io::ErrorKind::NotFound);

        let (send, files) = std::sync::mpsc::channel();
        let config = asprof::Config::new("a.jfr").rotate(asprof::Rotation::new().every(ms(100)));
        let recording = profiler.start(&config.on_file(move |file| send.send(chunks(file, |_| {})).unwrap())).unwrap();
        eventually("two rotations", || jfr_files(".").len() > 2);
        recording.stop().unwrap();
        assert_eq!(files.try_iter().collect::<Vec<_>>(), vec![1; jfr_files(".").len()]);
    });
}
