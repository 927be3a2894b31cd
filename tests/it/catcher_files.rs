//! A `Catcher` that is always on: kills, rotation, full disks, contention and memory.

use crate::support::*;
use asprof::{Profiler, Rotation};
use pollcatch::Catcher;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

#[test]
fn a_hang_is_in_the_file_after_kill_9() {
    let ended = child(&[], || {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        let runtime = runtime(2);
        runtime.block_on(runtime.spawn(async { planted_nap(LONG) })).unwrap();
        runtime.spawn(async { planted_sleep(ms(1_000_000)) });
        std::thread::sleep(ms(3000));
        raise(libc::SIGKILL);
    });
    assert_eq!(ended.status.signal(), Some(libc::SIGKILL));
    let findings = analyse(&ended.dir);
    assert!(only_poll_in(&findings, "planted_nap").finished);
    let hang = only_poll_in(&findings, "planted_sleep");
    assert!(!hang.finished && hang.duration_ns >= 999_000_000 && hang.spawned_at.is_some());
}

#[test]
fn rotation_loses_no_poll_and_a_stuck_one_is_one_across_files() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").rotation(Rotation::new().every(ms(100))).start().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| hooked(|| planted_nap(ms(2500))));
            (0..100).for_each(|_| hooked(|| planted_sleep(ms(12))));
        });
        catcher.stop().unwrap();
        assert!(jfr_files(".").len() > 3 && jfr_files(".").iter().all(|file| chunks(file, |_| {}) > 0));
        let findings = analyse(".");
        assert!(only_poll_in(&findings, "planted_nap").finished);
        assert_eq!(
            (findings.polls.len(), findings.coverage.polls_seen.total(), findings.coverage.lost()),
            (101, 101, 0)
        );
    });
}

#[test]
fn no_worker_writes_or_waits_for_a_rotation() {
    isolated(|| {
        let activity = || {
            let read = |file: &str| std::fs::read_to_string(format!("/proc/thread-self/{file}")).unwrap();
            let wanted = |line: &&str| line.starts_with("syscw") || line.starts_with("voluntary");
            (read("io") + &read("status"))
                .lines()
                .filter(wanted)
                .map(|line| line.split_whitespace().nth(1).unwrap().parse().unwrap())
                .collect::<Vec<u64>>()
        };
        let catcher = Catcher::builder("a.jfr").rotation(Rotation::new().every(ms(100))).start().unwrap();
        hooked(|| {});
        let (before, start) = (activity(), std::time::Instant::now());
        while start.elapsed() < ms(2000) {
            (0..1000).for_each(|_| hooked(|| {}));
        }
        let after = activity();
        assert_eq!(after[0], before[0], "writes");
        // A page fault can wait for the memory map while a thread starts.
        assert!(after[1] - before[1] < 4 && jfr_files(".").len() > 4, "sleeps: {before:?} {after:?}");
        catcher.stop().unwrap();
    });
}

#[test]
fn on_a_full_disk_the_service_is_told_and_recording_resumes() {
    static ERRORS: AtomicU32 = AtomicU32::new(0);
    static REPORTS: AtomicU32 = AtomicU32::new(0);
    isolated(|| {
        let builder = Catcher::builder("a.jfr")
            .on_error(|_| _ = ERRORS.fetch_add(1, SeqCst))
            .on_long_poll(|_| _ = REPORTS.fetch_add(1, SeqCst));
        let catcher = builder.start().unwrap();
        limit_file_size(2000);
        hooked(|| planted_nap(ms(20)));
        assert!(catcher.flush().is_err());
        eventually("the reports, and a failed new file", || {
            ERRORS.load(SeqCst) == 1 && REPORTS.load(SeqCst) == 1 && catcher.counters().write_errors >= 4
        });
        assert_eq!((catcher.counters().lost, jfr_files(".").len()), (1, 2));

        limit_file_size(libc::RLIM_INFINITY);
        eventually("a new file", || catcher.flush().is_ok());
        hooked(|| planted_sleep(LONG));
        assert!(catcher.stop().unwrap_err().to_string().contains("disk may be full"));
        let findings = analyse(".");
        only_poll_in(&findings, "planted_sleep");
        assert_eq!((findings.coverage.lost(), findings.coverage.polls_seen.total()), (1, 2));
    });
}

#[test]
fn a_live_file_that_is_deleted_is_told_of_and_replaced() {
    let ended = isolated(|| {
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        std::fs::remove_file("a.jfr").unwrap();
        eventually("a new file", || jfr_files(".").len() == 1 && catcher.flush().is_ok());
        hooked(|| planted_sleep(LONG));
        assert!(catcher.stop().is_err());
        only_poll_in(&analyse("."), "planted_sleep");
    });
    assert!(ended.stderr.contains("was deleted"), "{}", ended.stderr);
}

#[test]
fn a_recording_that_is_stopped_from_outside_does_not_look_healthy() {
    let ended = isolated(|| {
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        Profiler::load().unwrap().execute("stop").unwrap();
        hooked(|| planted_sleep(ms(20)));
        assert!(catcher.stop().is_err());
    });
    assert!(ended.stderr.contains("not reaching the file"), "{}", ended.stderr);
}

#[test]
fn under_contention_each_poll_is_recorded_or_counted_as_lost() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").threshold(ms(1)).start().unwrap();
        let (key, stop) = (Profiler::load().unwrap().register_event("noise").unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..32 {
                scope.spawn(|| (0..20_000).take_while(|_| !stop.load(SeqCst)).for_each(|_| key.emit(&[]).unwrap()));
            }
            (0..100).for_each(|_| hooked(|| planted_sleep(ms(2))));
            stop.store(true, SeqCst);
        });
        catcher.stop().unwrap();
        let findings = analyse(".");
        assert_eq!(findings.polls.len() as u64 + findings.coverage.lost(), 100);
    });
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))
        .unwrap()
        .trim()
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

#[test]
fn threads_that_come_and_go_leave_nothing_behind() {
    isolated(|| {
        let before = count_entries("/proc/self/task");
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        let threads = |count: u32| (0..count).for_each(|_| std::thread::spawn(|| hooked(|| {})).join().unwrap());
        threads(500);
        catcher.flush().unwrap();
        let resident = resident_kib();
        threads(20_000);
        assert!(resident_kib() < resident + 3000, "a slot for each would be 5,000 KiB");
        assert_eq!(catcher.counters().polls, 20_500);
        catcher.stop().unwrap();
        eventually("our threads' end", || count_entries("/proc/self/task") == before);
    });
}

#[test]
#[ignore = "slow without --release"]
fn ten_million_short_tasks_leave_memory_flat() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        let mut builder = tokio::runtime::Builder::new_current_thread();
        pollcatch::instrument(&mut builder);
        let runtime = builder.build().unwrap();
        let thousands = |count: u32| {
            for _ in 0..count {
                (0..999).for_each(|_| drop(runtime.spawn(async {})));
                runtime.block_on(runtime.spawn(async {})).unwrap();
            }
            catcher.flush().unwrap();
            resident_kib()
        };
        let resident = thousands(100);
        assert!(thousands(9900) < resident + 5000);
        assert_eq!(catcher.counters().polls, 10_000_000);
    });
}
