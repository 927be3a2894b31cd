//! What holds from 4.0 on. The other modules need 4.1.

use crate::support::*;
use asprof::{Config, ErrorKind, Profiler, StackWalk, Version};

#[test]
fn the_version_is_the_one_under_test() {
    isolated(|| {
        let version = Profiler::load().unwrap().version().to_string();
        let bundled = include_str!("../../vendor/async-profiler/checksums.txt")
            .lines()
            .last()
            .unwrap()
            .split(' ')
            .next()
            .unwrap();
        assert_eq!(
            version,
            std::env::var("TEST_VERSION").unwrap_or(bundled.into()),
            "with ASPROF_LIB, set TEST_VERSION too"
        );
        assert_eq!(Profiler::load().unwrap().execute("version").unwrap(), version);
    });
}

#[test]
fn the_defaults_give_whole_stacks_on_a_plain_thread() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let recording = profiler.start(&Config::new("a.jfr")).unwrap();
        let work = move || {
            let before = profiler.sample_mark().unwrap();
            planted_spin(ms(200));
            assert_ne!(profiler.sample_mark().unwrap(), before);
        };
        std::thread::spawn(work).join().unwrap();
        recording.stop().unwrap();

        let mut whole = 0;
        chunks("a.jfr", |chunk| {
            for sample in chunk.samples() {
                let stack = chunk.stacks().get(sample.unwrap().stack).unwrap();
                whole += u32::from(
                    ["planted_spin", "thread_start"]
                        .iter()
                        .all(|name| stack.iter().any(|frame| frame.symbol().contains(name))),
                );
            }
        });
        assert!(whole >= 3, "{whole} whole stacks");
    });
}

#[test]
fn what_a_version_lacks_is_an_error_that_names_the_version_needed() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let start = |config: Config| profiler.start(&config).and_then(|recording| recording.stop());
        let config = || Config::new("a.jfr");
        let features = [
            (1, profiler.register_event("a").map(drop)),
            (1, pollcatch::Catcher::builder("c.jfr").start().map(drop)),
            (1, start(config().stack_walk(StackWalk::Vm))),
            (2, start(config().process_stats(ms(1000)))),
            (3, start(config().native_locks(ms(1)))),
            (3, profiler.metrics().map(drop)),
            (4, start(config().memory_limit(64 << 20))),
            (6, start(config().wall(ms(5)).wall_threads_except("a*"))),
        ];
        for (minor, result) in features {
            if profiler.version() >= Version::new(4, minor, 0) {
                result.unwrap();
            } else {
                let error = result.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unsupported);
                assert!(error.to_string().contains(&format!("4.{minor} or newer")), "{error}");
            }
        }
        assert_eq!(start(config().wall(ms(5)).wall_threads([1])).is_ok(), profiler.version() < Version::new(4, 6, 0));
        assert_eq!(profiler.execute("meminfo").is_ok(), profiler.version() < Version::new(4, 3, 0));
        assert_eq!(profiler.execute("check,event=ctimer").is_ok(), profiler.version() < Version::new(4, 4, 0));
    });
}

#[test]
fn the_hooks_record_or_warn_once() {
    let ended = isolated(|| {
        let profiler = Profiler::load().unwrap();
        let recording = profiler.start(&Config::new("a.jfr").wall(ms(2))).unwrap();
        for _ in 0..2 {
            hooked(|| planted_sleep(LONG));
        }
        recording.stop().unwrap();
    });
    let has_events = settings(ended.dir.path().join("a.jfr"))["version"] != "4.0";
    assert_eq!(analyse(&ended.dir).polls.len(), if has_events { 2 } else { 0 });
    assert_eq!(ended.stderr.matches("4.1 or newer").count(), usize::from(!has_events), "{}", ended.stderr);
}
