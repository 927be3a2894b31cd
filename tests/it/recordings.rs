//! Typed options, files, rotation and failed writes.

use crate::support::*;
use asprof::{Clock, Config, CpuEngine, ErrorKind, LogLevel, Profiler, Rotation, StackWalk, Status, Version};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;

fn record(config: &Config, work: impl FnOnce()) {
    let recording = Profiler::load().unwrap().start(config).unwrap();
    work();
    recording.stop().unwrap();
}

#[test]
fn each_timer_samples_the_cpu() {
    isolated(|| {
        for (engine, name) in [(CpuEngine::ThreadTimer, "ctimer"), (CpuEngine::ProcessTimer, "itimer")] {
            record(&Config::new("a.jfr").cpu(ms(5)).cpu_engine(engine), || planted_spin(ms(100)));
            assert_eq!(settings("a.jfr")["engine"], name);
            assert!(event_count("a.jfr", "jdk.ExecutionSample") > 0);
        }
        record(&Config::new("a.jfr").cpu(ms(5)).cpu_engine(CpuEngine::Auto), || planted_spin(ms(100)));
        assert!(event_count("a.jfr", "jdk.ExecutionSample") > 0);
    });
}

#[test]
#[ignore = "needs permission for perf events"]
fn perf_events_are_sampled() {
    isolated(|| {
        let touch_pages = || drop(std::hint::black_box(vec![1u8; 64 << 20]));
        record(
            &Config::new("a.jfr").perf_event("page-faults", 2).perf_user_only(true).perf_record_cpu(true),
            touch_pages,
        );
        assert_eq!(settings("a.jfr")["event"], "page-faults");
        assert!(event_count("a.jfr", "jdk.ExecutionSample") > 0);

        // A child's exit must not disable the parent's events.
        record(&Config::new("b.jfr").cpu(ms(1)).cpu_engine(CpuEngine::PerfEvents).perf_user_only(true), || {
            assert_eq!(in_forked_child(|| 0), 0);
            planted_spin(ms(100));
        });
        assert!(event_count("b.jfr", "jdk.ExecutionSample") > 20);
    });
}

#[test]
fn options_reach_the_library() {
    isolated(|| {
        let config = Config::new("a.jfr")
            .wall(std::time::Duration::from_micros(1500))
            .wall_batching(false)
            .stack_walk(StackWalk::Dwarf)
            .stack_depth(77)
            .clock(Clock::Monotonic)
            .chunk_size(1 << 20)
            .chunk_time(ms(7000))
            .system_info(false)
            .library_list(false)
            .cpu_load(false)
            .log_level(LogLevel::Debug);
        let by_name = Profiler::load().unwrap().version() >= Version::new(4, 6, 0);
        let config =
            if by_name { config.wall_threads_named("recordings*") } else { config.wall_threads([thread_id() as u32]) };
        record(&config, || planted_sleep(LONG));
        let settings = settings("a.jfr");
        for (name, value) in [
            ("wall", "1500000"),
            ("cstack", "dwarf"),
            ("jstackdepth", "77"),
            ("clock", "monotonic"),
            ("chunksize", "1048576"),
            ("chunktime", "7"),
        ] {
            assert_eq!(settings[name], value);
        }
        for absent in ["profiler.WallClockSample", "jdk.NativeLibrary", "jdk.OSInformation"] {
            assert_eq!(event_count("a.jfr", absent), 0);
        }
        chunks("a.jfr", |chunk| {
            let sampled = |thread: u64| chunk.samples().any(|sample| sample.unwrap().thread_id == thread);
            assert!(sampled(thread_id()) && !sampled(std::process::id().into()));
        });
    });
}

#[test]
fn native_memory_and_locks_are_recorded() {
    isolated(|| {
        record(&Config::new("a.jfr").native_memory(0), || drop(std::hint::black_box(vec![1u8; 123_457])));
        let mut found = false;
        chunks("a.jfr", |chunk| {
            let calls: Vec<_> = chunk.allocations().map(Result::unwrap).collect();
            let malloc = calls.iter().find(|call| call.size == Some(123_457)).unwrap();
            assert!(calls.iter().any(|call| call.size.is_none() && call.address == malloc.address));
            found =
                chunk.stacks().get(malloc.stack).unwrap().iter().any(|frame| frame.symbol().contains("it::recordings"));
        });
        assert!(found);

        let locks = Config::new("b.jfr").native_locks(ms(0));
        if Profiler::load().unwrap().version() < Version::new(4, 3, 0) {
            return assert!(Profiler::load().unwrap().start(&locks).is_err());
        }
        static mut MUTEX: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
        // SAFETY: the mutex is initialised, and each thread unlocks what it locked.
        let hold = || unsafe {
            libc::pthread_mutex_lock(&raw mut MUTEX);
            planted_sleep(ms(20));
            libc::pthread_mutex_unlock(&raw mut MUTEX);
        };
        record(&locks, || std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(hold)))));
        assert!(event_count("b.jfr", "profiler.NativeLock") > 0);
    });
}

#[test]
fn text_output_comes_from_an_in_memory_recording() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        assert_eq!(profiler.status().unwrap(), Status::Idle);
        let recording = profiler.start(&Config::in_memory().cpu(ms(5))).unwrap();
        assert!(matches!(profiler.status().unwrap(), Status::Running { .. }));
        assert_eq!(recording.flush().unwrap_err().kind(), ErrorKind::InvalidInput);
        planted_spin(ms(100));
        assert!(profiler.metrics().ok().is_none_or(|metrics| metrics.samples().unwrap() > 0));
        drop(recording);
        assert_eq!(profiler.status().unwrap(), Status::Idle);
        assert!(profiler.collapsed().unwrap().contains("planted_spin"));
        let page = profiler.flame_graph("a,stop<script>").unwrap();
        assert!(page.contains("a&#44;stop&#60;script&#62;") && page.contains("planted_spin"));
    });
}

#[test]
fn any_path_works() {
    isolated(|| {
        for name in
            [&b"a,b,stop.jfr"[..], b"100%p %{HOME}.jfr", b"\xff\xfe", b"no-extension", b"http:.html", b"new\nline"]
        {
            let path = OsStr::from_bytes(name);
            record(&Config::new(path), || {});
            assert_eq!(chunks(path, |_| {}), 1);
        }
        assert_eq!(count_entries("."), 6);
    });
}

#[test]
fn a_bad_path_is_an_error_up_front_and_the_next_start_works() {
    isolated(|| {
        // SAFETY: the path is a C string.
        assert_eq!(unsafe { libc::mkfifo(c"fifo".as_ptr(), 0o600) }, 0);
        for (path, cause) in [
            ("missing/a.jfr", "create its folder"),
            ("fifo", "regular"),
            ("/dev/full", "regular"),
            (".", "regular"),
            ("a\0b", "NUL"),
            ("", "empty"),
        ] {
            let error = Profiler::load().unwrap().start(&Config::new(path)).unwrap_err();
            assert!(error.kind() == ErrorKind::Io && error.to_string().contains(cause), "{error}");
        }
        record(&Config::new("a.jfr"), || {});
        assert_eq!(chunks("a.jfr", |_| {}), 1);
    });
}

#[test]
fn a_failed_start_loses_no_file() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        fs::write("old.jfr", "precious").unwrap();
        // The library fails this one only after it has opened the file.
        assert_eq!(
            profiler
                .start(&Config::new("old.jfr").perf_event("page-faults", 1).perf_target_cpu(32_000))
                .unwrap_err()
                .kind(),
            ErrorKind::Library
        );
        // And this one before. A link is written through, so it has no backup.
        std::os::unix::fs::symlink("old.jfr", "link").unwrap();
        assert_eq!(profiler.start(&Config::new("link").perf_target_cpu(0)).unwrap_err().kind(), ErrorKind::Library);
        record(&Config::new("a.jfr"), || {
            for path in ["old.jfr", "a.jfr"] {
                assert_eq!(profiler.start(&Config::new(path)).unwrap_err().kind(), ErrorKind::AlreadyRunning);
            }
        });
        assert_eq!(fs::read("old.jfr").unwrap(), b"precious");
        assert_eq!((chunks("a.jfr", |_| {}), count_entries(".")), (1, 3));
    });
}

#[test]
fn the_programs_signal_handlers_are_kept() {
    isolated(|| {
        handle_signal(libc::SIGPROF);
        let calls = handle_signal(libc::SIGVTALRM);
        let start = |config: Config| Profiler::load().unwrap().start(&config).unwrap_err().kind();
        assert_eq!(start(Config::new("a.jfr").wall(ms(5)).wall_signal(libc::SIGVTALRM)), ErrorKind::Refused);
        assert_eq!(start(Config::new("a.jfr").cpu_engine(CpuEngine::ProcessTimer)), ErrorKind::Refused);
        record(&Config::new("a.jfr").cpu(ms(5)).wall(ms(5)), || planted_spin(ms(100)));
        assert!(
            event_count("a.jfr", "jdk.ExecutionSample") > 0 && event_count("a.jfr", "profiler.WallClockSample") > 0
        );
        for item in [libc::SIGPROF, libc::SIGVTALRM] {
            raise(item);
        }
        assert_eq!(calls.load(SeqCst), 2);
    });
}

#[test]
fn a_stop_neither_waits_nor_kills_whatever_became_of_sigio() {
    isolated(|| {
        Profiler::load().unwrap();
        for disposition in [libc::SIG_IGN, libc::SIG_DFL] {
            // SAFETY: neither disposition has a handler, and a zeroed set is valid.
            unsafe {
                let mut sigio = std::mem::zeroed();
                libc::sigaddset(&mut sigio, libc::SIGIO);
                libc::pthread_sigmask(libc::SIG_BLOCK, &sigio, std::ptr::null_mut());
                record(&Config::new("a.jfr").wall(ms(3_600_000)), || {
                    planted_sleep(ms(50));
                    libc::signal(libc::SIGIO, disposition);
                });
            }
            assert_eq!(chunks("a.jfr", |_| {}), 1);
        }
    });
}

#[test]
fn a_stop_right_after_a_start_does_not_wait_out_a_long_interval() {
    isolated(|| {
        for _ in 0..300 {
            record(&Config::in_memory().wall(ms(86_400_000)), || {});
        }
        assert_eq!(Profiler::load().unwrap().status().unwrap(), Status::Idle);
    });
}

#[test]
fn the_deepest_flame_graph_fits_whatever_the_callers_stack() {
    fn descend(depth: u32) {
        if depth == 0 {
            planted_spin(ms(100))
        } else {
            descend(std::hint::black_box(depth - 1))
        }
        std::hint::black_box(depth);
    }
    isolated(|| {
        record(&Config::in_memory().cpu(ms(20)).stack_depth(16_384), || descend(3000));
        let small = std::thread::Builder::new().stack_size(64 << 10);
        assert!(
            small
                .spawn(|| Profiler::load().unwrap().flame_graph("deep"))
                .unwrap()
                .join()
                .unwrap()
                .unwrap()
                .contains("descend")
        );
    });
}

#[test]
fn a_hundred_starts_and_stops_leave_valid_files_and_nothing_else() {
    isolated(|| {
        let cycle = |index: usize| {
            let config = Config::new(format!("{index}.jfr")).cpu(ms(10)).wall(ms(10));
            record(&if index.is_multiple_of(2) { config.rotate(Rotation::new()) } else { config }, || {
                planted_sleep(ms(1))
            });
            assert_eq!(chunks(format!("{index}.jfr"), |_| {}), 1);
        };
        let threads = count_entries("/proc/self/task");
        record(&Config::new("warm.jfr").wall(ms(1)), || planted_sleep(LONG));
        let descriptors = count_entries("/proc/self/fd");
        for item in 0..100 {
            cycle(item);
        }
        eventually("the threads' end", || count_entries("/proc/self/task") == threads);
        assert_eq!(count_entries("/proc/self/fd"), descriptors);
    });
}

#[test]
fn rotation_by_time_keeps_the_old_file_and_every_chunk_whole() {
    isolated(|| {
        fs::write("app.jfr", "from the last run").unwrap();
        fs::create_dir("elsewhere").unwrap();
        let here = std::env::current_dir().unwrap();
        record(&Config::new("app.jfr").wall(ms(5)).rotate(Rotation::new().every(ms(100))), || {
            std::env::set_current_dir("elsewhere").unwrap();
            eventually("rotations", || jfr_files(&here).len() >= 5);
        });
        let files = jfr_files(&here);
        assert_eq!(fs::read(&files[0]).unwrap(), b"from the last run");
        assert!(files[1..].iter().all(|file| chunks(file, |_| {}) == 1));
        assert!(files.last().unwrap().ends_with("app.jfr") && count_entries(".") == 0);
    });
}

#[test]
fn rotation_by_size_keeps_to_the_budget() {
    isolated(|| {
        fs::write("app.notes.jfr", "not ours").unwrap();
        let key = Profiler::load().unwrap().register_event("filler").unwrap();
        let mut seen = std::collections::BTreeSet::new();
        record(&Config::new("app.jfr").rotate(Rotation::new().file_size(64 << 10).budget(512 << 10)), || {
            eventually("more files than the budget holds", || {
                for _ in 0..4 {
                    key.emit(&[7; 2000]).unwrap();
                }
                seen.extend(jfr_files("."));
                seen.len() > 14
            });
        });
        let rotated: Vec<_> =
            jfr_files(".").into_iter().filter(|file| file.to_str().unwrap().ends_with("Z.jfr")).collect();
        assert!(!rotated.is_empty() && rotated.iter().all(|file| chunks(file, |_| {}) == 1));
        assert!(rotated.iter().map(|file| fs::metadata(file).unwrap().len()).sum::<u64>() <= 448 << 10);
        assert!(fs::exists("app.notes.jfr").unwrap());
    });
}

#[test]
fn a_write_that_fails_at_any_point_is_an_error() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let key = profiler.register_event("filler").unwrap();
        let attempt = || {
            let recording = profiler.start(&Config::new("a.jfr").cpu(ms(1_000_000)).cpu_load(false))?;
            for _ in 0..5 {
                key.emit(&[7; 1000])?;
            }
            recording.flush()?;
            recording.stop()
        };
        attempt().unwrap();
        let len = fs::metadata("a.jfr").unwrap().len();
        for limit in (0..len).step_by(397).chain(len - 40..len) {
            limit_file_size(limit);
            let result = attempt();
            limit_file_size(libc::RLIM_INFINITY);
            match result {
                Err(error) => assert!(error.kind() == ErrorKind::Io && error.to_string().contains("disk may be full")),
                // The size varies a little, so this file may have fitted.
                Ok(()) => assert_eq!((chunks("a.jfr", |_| {}), payloads("a.jfr", "filler").len()), (2, 5)),
            }
            assert_eq!(profiler.status().unwrap(), Status::Idle);
        }
        attempt().unwrap();
    });
}

#[test]
fn a_guard_never_stops_someone_elses_recording() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let first = profiler.start(&Config::new("a.jfr")).unwrap();
        profiler.execute("stop").unwrap();
        let second = profiler.start(&Config::new("b.jfr")).unwrap();
        assert_eq!(first.flush().unwrap_err().kind(), ErrorKind::NotRunning);
        drop(first);
        second.flush().unwrap();
        second.stop().unwrap();
        assert_eq!(chunks("b.jfr", |_| {}), 2);
    });
}
