//! Finding the library, and libraries that misbehave.

use crate::support::*;
use asprof::{Config, ErrorKind, Profiler, Status};
use std::ffi::CString;
use std::sync::atomic::Ordering::SeqCst;

/// How many files that export the C API are mapped.
fn copies() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_copy = |line: &&str| {
        line.contains("r-xp") && ["libasyncProfiler", "bundled.so", "renamed.so"].iter().any(|name| line.contains(name))
    };
    maps.lines()
        .filter(is_copy)
        .filter_map(|line| line.split_whitespace().nth(4))
        .collect::<std::collections::BTreeSet<_>>()
        .len()
}

#[test]
fn a_preloaded_library_is_shared_with_its_recording() {
    let env = [
        ("LD_PRELOAD", real_library().into_os_string()),
        ("ASPROF_COMMAND", "start,quiet,wall=2ms,cstack=vm,file=a.jfr".into()),
    ];
    let ended = isolated_with(&env.each_ref().map(|(name, value)| (*name, &**value)), || {
        // No set-up call.
        hooked(|| planted_sleep(LONG));
        let profiler = Profiler::load().unwrap();
        assert_eq!(copies(), 1);
        assert!(matches!(profiler.status().unwrap(), Status::Running { .. }));
        assert_eq!(profiler.start(&Config::new("a.jfr")).unwrap_err().kind(), ErrorKind::AlreadyRunning);
        assert_eq!(profiler.execute("dump,collapsed,file=a.jfr").unwrap_err().kind(), ErrorKind::Refused);
        profiler.register_event("shared").unwrap().emit(b"x").unwrap();
        assert_eq!(in_forked_child(|| 7), 7);
    });
    only_poll_in(&analyse(&ended.dir), "planted_sleep");
    assert_eq!(payloads(ended.dir.path().join("a.jfr"), "shared"), [b"x"]);
}

#[test]
fn a_copy_that_another_wrapper_mapped_is_used_under_any_name() {
    isolated(|| {
        std::fs::copy(real_library(), "renamed.so").unwrap();
        let path = CString::new("./renamed.so").unwrap();
        // SAFETY: the path is a C string.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
        std::fs::remove_file("renamed.so").unwrap();
        assert!(asprof_sys::current().is_some());
        Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(5))).unwrap().stop().unwrap();
        assert_eq!(copies(), 1);
    });
}

#[test]
fn the_hooks_load_nothing_and_wake_when_it_is_loaded() {
    isolated(|| {
        hooked(|| planted_nap(ms(1)));
        assert_eq!(copies(), 0);
        assert_eq!(asprof::Event::<str>::new("early").emit("x").unwrap_err().kind(), ErrorKind::NotLoaded);
        let recording = Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(2))).unwrap();
        hooked(|| planted_sleep(LONG));
        recording.stop().unwrap();
        only_poll_in(&analyse("."), "planted_sleep");
    });
}

#[test]
fn the_bundled_copy_leaves_no_file_and_is_the_fallback_for_a_bad_asprof_lib() {
    for bad in ["/no/such/file.so".into(), stand_in("NO_EXECUTE")] {
        let ended = isolated_with(&[("ASPROF_LIB", bad.as_os_str()), ("TMPDIR", ".".as_ref())], || {
            Profiler::load().unwrap().status().unwrap();
            assert_eq!(count_entries("."), 0);
        });
        assert!(
            ended.stderr.contains("ASPROF_LIB failed") && ended.stderr.contains(bad.to_str().unwrap()),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn loading_keeps_the_programs_sigio_handler() {
    isolated(|| {
        let calls = handle_signal(libc::SIGIO);
        Profiler::load().unwrap();
        raise(libc::SIGIO);
        assert_eq!(calls.load(SeqCst), 1);
    });
}

#[test]
fn the_newer_functions_are_optional() {
    let ended = isolated_with(&[("ASPROF_LIB", stand_in("VERSION_3").as_os_str())], || {
        let profiler = Profiler::load().unwrap();
        assert_eq!(profiler.version().to_string(), "3.0");
        assert_eq!(profiler.sample_mark(), None);
        assert_eq!(profiler.register_event("a").unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(profiler.execute("list").unwrap_err().to_string(), "async-profiler: the stand-in fails");
        for _ in 0..3 {
            hooked(|| {});
        }
    });
    assert_eq!(ended.stderr.matches("not being recorded").count(), 1, "{}", ended.stderr);
}

#[test]
fn null_and_failure_from_the_library_are_errors() {
    isolated_with(&[("ASPROF_LIB", stand_in("FAILING").as_os_str())], || {
        let profiler = Profiler::load().unwrap();
        assert_eq!(profiler.sample_mark(), None);
        assert_eq!(profiler.register_event("a").unwrap_err().kind(), ErrorKind::Library);
        assert_eq!(profiler.start(&Config::new("a.jfr")).unwrap_err().to_string(), "async-profiler: unknown error");
    });
}

#[test]
fn a_failing_emit_warns_once() {
    let ended = isolated_with(&[("ASPROF_LIB", stand_in("EMIT_FAILS").as_os_str())], || {
        Profiler::load().unwrap();
        let get = asprof_sys::load().unwrap().get_thread_local_data.unwrap();
        for _ in 0..3 {
            // SAFETY: the stand-in's block is this thread's own.
            hooked(|| unsafe { (*get()).sample_counter += 1 });
        }
    });
    assert_eq!(ended.stderr.matches("emit fails").count(), 1, "{}", ended.stderr);
}
