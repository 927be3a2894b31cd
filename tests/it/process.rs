//! Threads, exit, fork and child programs. CI also runs the `exit_` tests under valgrind.

use crate::support::*;
use asprof::{Config, ErrorKind, Profiler, Rotation};
use pollcatch::Catcher;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

#[test]
fn thirty_two_threads_get_right_answers_or_clean_errors() {
    isolated(|| {
        let recorded = AtomicU32::new(0);
        let work = |thread: u64| {
            let mut random = fastrand::Rng::with_seed(thread);
            let profiler = Profiler::load().unwrap();
            for step in 0..200 {
                let name = format!("event.{}", random.u8(..50));
                match random.u8(..8) {
                    0 | 1 => assert_eq!(
                        profiler.execute("threads,sched,version,dot").unwrap(),
                        profiler.version().to_string()
                    ),
                    2 => assert!(profiler.execute("status").unwrap().starts_with("Profil")),
                    3 => match profiler.start(&Config::new(format!("{thread}-{step}.jfr")).wall(ms(5))) {
                        Ok(recording) => {
                            recording.flush().and_then(|()| recording.stop()).unwrap();
                            recorded.fetch_add(1, SeqCst);
                        }
                        Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyRunning),
                    },
                    _ => profiler.register_event(&name).unwrap().emit(name.as_bytes()).unwrap(),
                }
            }
        };
        std::thread::scope(|scope| (0..32).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        let files = jfr_files(".");
        assert!(!files.is_empty() && files.len() == recorded.into_inner() as usize);
        for file in files {
            assert_eq!(
                chunks(file, |chunk| chunk
                    .user_events()
                    .map(Result::unwrap)
                    .for_each(|event| assert_eq!(event.name.as_bytes(), event.data))),
                2
            );
        }
    });
}

#[test]
fn exit_with_no_stop_leaves_a_whole_file() {
    let ended = isolated(|| {
        std::mem::forget(
            Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(5)).rotate(Rotation::new())).unwrap(),
        );
        planted_sleep(ms(200));
    });
    assert!(event_count(ended.dir.path().join("a.jfr"), "profiler.WallClockSample") > 0);
}

#[test]
fn exit_with_a_catcher_keeps_its_last_poll() {
    let ended = isolated(|| {
        std::mem::forget(Catcher::builder("a.jfr").start().unwrap());
        hooked(|| planted_sleep(LONG));
    });
    assert_eq!(chunks(ended.dir.path().join("a.jfr"), |_| {}).min(1), 1);
    let findings = analyse(&ended.dir);
    assert_eq!((findings.polls.len(), findings.polls[0].finished, findings.coverage.polls_seen.hooks), (1, true, 1));
}

#[test]
fn exit_inside_a_long_poll_keeps_that_poll() {
    let ended = isolated(|| {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        hooked(|| {
            planted_sleep(LONG);
            std::process::exit(0);
        });
    });
    assert!(analyse(&ended.dir).polls.iter().any(|poll| poll.finished && poll.duration_ns > 240_000_000));
}

#[test]
fn exit_races_with_every_call() {
    for _ in 0..6 {
        let ended = isolated(|| {
            let profiler = Profiler::load().unwrap();
            std::mem::forget(profiler.start(&Config::new("a.jfr").wall(ms(20))).unwrap());
            for thread in 0..4 {
                std::thread::spawn(move || {
                    for round in 0.. {
                        let result = match thread {
                            0 => profiler.execute("status").map(drop),
                            _ => profiler
                                .register_event(&format!("{thread}.{}", round % 5000))
                                .and_then(|key| key.emit(b"x")),
                        };
                        hooked(std::thread::yield_now);
                        assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Closed));
                    }
                });
            }
            planted_sleep(ms(50));
        });
        assert_eq!(ended.stderr, "");
        assert_eq!(chunks(ended.dir.path().join("a.jfr"), |_| {}), 1);
    }
}

static LATE_POLLS: AtomicU32 = AtomicU32::new(0);

fn poll_late() {
    hooked(|| _ = Profiler::load().unwrap().sample_mark());
    LATE_POLLS.fetch_add(1, SeqCst);
}

/// A pthread key whose destructor polls, in two rounds.
fn polling_key() -> libc::pthread_key_t {
    extern "C" fn destructor(value: *mut c_void) {
        poll_late();
        if value.addr() >= 1 << 16 {
            set_key(value.addr() as u16 as libc::pthread_key_t, 1);
        }
    }
    let mut key = 0;
    // SAFETY: `key` is writable, and the destructor reads its argument only as a number.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(destructor)) }, 0);
    key
}

fn set_key(key: libc::pthread_key_t, value: usize) {
    // SAFETY: the key exists, and its value is never dereferenced.
    unsafe { libc::pthread_setspecific(key, std::ptr::without_provenance(value)) };
}

#[test]
fn exit_of_a_thread_may_poll_from_any_destructor() {
    struct PollOnDrop;
    impl Drop for PollOnDrop {
        fn drop(&mut self) {
            poll_late();
        }
    }
    thread_local!(static LOCAL: PollOnDrop = const { PollOnDrop });

    isolated(|| {
        let earlier = polling_key();
        let profiler = Profiler::load().unwrap();
        let keys = [earlier, polling_key()];
        let exits = || {
            for polls_first in [true, false] {
                let thread = std::thread::spawn(move || {
                    for key in keys {
                        set_key(key, 1 << 16 | key as usize);
                    }
                    if polls_first {
                        LOCAL.with(|_| hooked(|| {}));
                        // Left unpaired.
                        pollcatch::before_poll_hook();
                    }
                });
                thread.join().unwrap();
            }
        };
        let recording = profiler.start(&Config::new("a.jfr").wall(ms(5))).unwrap();
        exits();
        recording.stop().unwrap();
        let catcher = Catcher::builder("b.jfr").start().unwrap();
        exits();
        catcher.stop().unwrap();
        assert_eq!(LATE_POLLS.load(SeqCst), 18);
        assert!(analyse(".").polls.iter().all(|poll| poll.finished));
    });
}

#[test]
fn a_forked_child_is_refused_and_leaves_the_parents_file_whole() {
    extern "C" fn leave_a_trace() {
        std::fs::write("handler-ran", "").unwrap();
    }

    isolated(|| {
        // SAFETY: the handler has the type that `atexit` calls.
        unsafe { libc::atexit(leave_a_trace) };
        let profiler = Profiler::load().unwrap();
        let key = profiler.register_event("busy").unwrap();
        let config = Config::new("a.jfr")
            .wall(ms(1))
            .native_memory(1 << 16)
            .native_frees(false)
            .rotate(Rotation::new().budget(1 << 40));
        let mut recording = Some(profiler.start(&config).unwrap());
        // Keeps the library's locks held for much of the time.
        let stop = std::sync::atomic::AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..300_000).take_while(|_| !stop.load(SeqCst)) {
                    key.emit(b"parent").and(profiler.status().map(drop)).unwrap();
                }
            });
            for _ in 0..20 {
                let status = in_forked_child(|| {
                    let guard = recording.take().unwrap();
                    let results = [
                        Profiler::load().map(drop),
                        profiler.execute("stop").map(drop),
                        profiler.register_event("x").map(drop),
                        key.emit(b"child"),
                        guard.flush(),
                        guard.stop(),
                    ];
                    assert!(results.into_iter().all(|result| result.unwrap_err().kind() == ErrorKind::Closed));
                    // Enough for the library's malloc hook to fill and write a buffer.
                    for _ in 0..20_000 {
                        hooked(|| drop(std::hint::black_box(Vec::<u8>::with_capacity(65_537))));
                    }
                    42
                });
                assert_eq!(status, 42);
                std::fs::remove_file("handler-ran").unwrap();
            }
            stop.store(true, SeqCst);
        });
        recording.unwrap().stop().unwrap();
        assert_eq!(
            chunks("a.jfr", |chunk| assert!(chunk.allocations().all(|call| call.unwrap().size != Some(65_537)))),
            1
        );
        assert!(payloads("a.jfr", "busy").iter().all(|payload| payload == b"parent"));
    });
}

#[test]
fn a_forked_child_loads_libraries_and_runs_their_exit_handlers() {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, object: *const u8) -> i32;
    }
    extern "C" fn leave_a_trace(_: *mut c_void) {
        std::fs::write("handler-ran", "").unwrap();
    }
    static ANOTHER_OBJECT: u8 = 0;

    isolated(|| {
        // SAFETY: the handler has the type that is called, and the object is only compared.
        unsafe { __cxa_atexit(leave_a_trace, std::ptr::null_mut(), &ANOTHER_OBJECT) };
        let recording = Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(5))).unwrap();
        // SAFETY: the library has no constructors.
        let load = || i32::from(unsafe { libc::dlopen(c"LATE.so".as_ptr(), libc::RTLD_NOW) }.is_null());
        assert_eq!((in_forked_child(load), std::fs::exists("handler-ran").unwrap()), (0, true));
        recording.stop().unwrap();
        assert_eq!(chunks("a.jfr", |_| {}), 1);
    });
}

#[test]
fn a_forked_child_may_drop_the_catcher() {
    isolated(|| {
        let mut catcher = Some(Catcher::builder("a.jfr").on_long_poll(|_| {}).start().unwrap());
        hooked(|| {
            let status = in_forked_child(|| {
                planted_nap(ms(30));
                pollcatch::after_poll_hook();
                assert_eq!(pollcatch::counters(), None);
                assert_eq!(catcher.take().unwrap().stop().unwrap_err().kind(), ErrorKind::Closed);
                5
            });
            assert_eq!(status, 5);
        });
        hooked(|| planted_sleep(LONG));
        catcher.unwrap().stop().unwrap();
        only_poll_in(&analyse("."), "planted_sleep");
    });
}

#[test]
fn a_child_forked_before_the_load_has_a_profiler_of_its_own() {
    isolated(|| {
        hooked(|| {});
        assert_eq!(
            in_forked_child(|| Profiler::load()
                .and_then(|profiler| profiler.start(&Config::new("a.jfr"))?.stop())
                .map_or(1, |()| 0)),
            0
        );
        assert_eq!(chunks("a.jfr", |_| {}), 1);
    });
}

#[test]
fn child_programs_inherit_no_descriptor() {
    isolated(|| {
        let inherited = || {
            String::from_utf8(std::process::Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout)
                .unwrap()
        };
        let before = inherited().lines().count();
        let config = Config::new("a.jfr").cpu(ms(10)).wall(ms(5)).rotate(Rotation::new().every(ms(100)));
        let recording = Profiler::load().unwrap().start(&config).unwrap();
        eventually("a rotation", || jfr_files(".").len() > 1);
        // The library opens each file itself, and there is a moment before we mark it.
        eventually("a child with no more descriptors", || inherited().lines().count() == before);
        recording.stop().unwrap();
        let _recording = Profiler::load().unwrap().start(&Config::new("b.jfr").wall(ms(5))).unwrap();
        planted_sleep(ms(50));
        assert_eq!(inherited().lines().count(), before, "{}", inherited());
    });
}
