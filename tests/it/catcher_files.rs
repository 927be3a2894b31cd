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
    assert!(!hang.finished && hang.duration_ns >= 999_000_000 && hang.spawned_at.is_some() == HAS_HOOKS);
}

#[test]
fn rotation_loses_no_poll_and_a_stuck_one_is_one_across_files() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").rotation(Rotation::new().every(ms(100))).start().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| hooked(|| planted_nap(ms(2500))));
            for _ in 0..100 {
                hooked(|| planted_sleep(ms(12)));
            }
        });
        catcher.stop().unwrap();
        assert!(jfr_files(".").len() > 3 && jfr_files(".").iter().all(|file| chunks(file, |_| {}) > 0));
        let findings = analyse(".");
        assert!(only_poll_in(&findings, "planted_nap").finished);
        assert_eq!(
            (findings.polls.len(), findings.coverage.polls_seen.total(), findings.coverage.lost()),
            (101, 101, 0)
        );
        for file in jfr_files(".") {
            let alone = tempfile::tempdir().unwrap();
            std::fs::copy(&file, alone.path().join("one.jfr")).unwrap();
            assert_eq!(analyse(&alone).coverage.losses(), [""; 0], "{file:?} does not stand alone");
        }
    });
}

#[test]
fn a_mode_that_the_user_set_outlasts_rotations() {
    use std::os::unix::fs::PermissionsExt;
    isolated(|| {
        let has_mode = || std::fs::metadata("a.jfr").is_ok_and(|file| file.permissions().mode() & 0o777 == 0o604);
        let catcher = Catcher::builder("a.jfr").rotation(Rotation::new().every(ms(100))).start().unwrap();
        // A change of mode can fall inside a rotation, and so reach only the old file.
        eventually("a mode that lasts", || {
            let _ = std::fs::set_permissions("a.jfr", PermissionsExt::from_mode(0o604));
            let files = jfr_files(".").len();
            eventually("rotations", || (hooked(|| planted_sleep(ms(12))), jfr_files(".").len() > files + 2).1);
            has_mode()
        });
        catcher.stop().unwrap();
        assert!(has_mode());
    });
}

#[test]
fn no_worker_writes_or_waits_for_a_rotation() {
    isolated(|| {
        let writes = || {
            let io = std::fs::read_to_string("/proc/thread-self/io").unwrap();
            io.lines().find(|line| line.starts_with("syscw")).unwrap().to_owned()
        };
        // SAFETY: a zeroed `rusage` is valid, and the call writes only that.
        let faults_and_sleeps = || unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
            (usage.ru_minflt + usage.ru_majflt, usage.ru_nvcsw)
        };
        let catcher = Catcher::builder("a.jfr").rotation(Rotation::new().every(ms(100))).start().unwrap();
        hooked(|| {});
        let (written, start, mut sleeps) = (writes(), std::time::Instant::now(), 0);
        while start.elapsed() < ms(2000) {
            let before = faults_and_sleeps();
            for _ in 0..1000 {
                hooked(|| {});
            }
            let after = faults_and_sleeps();
            // A page fault can wait for the disk or for the memory map.
            sleeps += if after.0 == before.0 { after.1 - before.1 } else { 0 };
        }
        assert_eq!(writes(), written);
        assert!(sleeps < 4 && jfr_files(".").len() > 4, "{sleeps} sleeps");
        catcher.stop().unwrap();
    });
}

#[test]
fn on_a_full_disk_the_service_is_told_and_recording_resumes() {
    static ERRORS: AtomicU32 = AtomicU32::new(0);
    static REPORTS: AtomicU32 = AtomicU32::new(0);
    isolated(|| {
        let builder = Catcher::builder("a.jfr").on_error(|_| _ = ERRORS.fetch_add(1, SeqCst)).on_long_poll(|poll| {
            _ = REPORTS.fetch_add(u32::from(poll.function().is_some_and(|name| name.ends_with("planted_nap"))), SeqCst)
        });
        let catcher = builder.start().unwrap();
        limit_file_size(2000);
        hooked(|| planted_nap(LONG));
        assert!(catcher.flush().is_err());
        eventually("the reports, and a failed new file", || {
            ERRORS.load(SeqCst) == 1 && REPORTS.load(SeqCst) == 1 && catcher.counters().write_errors >= 4
        });
        assert_eq!(catcher.counters().lost, 0);
        // Each try removes the last one's empty file, so for a moment there is only the cut one.
        eventually("the cut file and one new one", || jfr_files(".").len() == 2);

        limit_file_size(libc::RLIM_INFINITY);
        eventually("a new file", || catcher.flush().is_ok());
        hooked(|| planted_sleep(LONG));
        assert!(catcher.stop().unwrap_err().to_string().contains("disk may be full"));
        let findings = analyse(".");
        only_poll_in(&findings, "planted_sleep");
        only_poll_in(&findings, "planted_nap");
        assert_eq!((findings.coverage.lost(), findings.coverage.polls_seen.total()), (0, 2));
    });
}

#[test]
fn a_live_file_that_is_deleted_moved_emptied_or_stopped_is_told_of_and_replaced() {
    for (mishap, message) in
        [("rm", "was deleted"), ("mv", "was moved"), ("copytruncate", "was truncated"), ("stop", "not running")]
    {
        let ended = isolated_with(&[("MISHAP", mishap.as_ref())], || {
            let (catcher, mishap) = (Catcher::builder("a.jfr").start().unwrap(), std::env::var("MISHAP").unwrap());
            let inode = |file: &std::fs::File| std::os::unix::fs::MetadataExt::ino(&file.metadata().unwrap());
            let old = std::fs::File::options().write(true).open("a.jfr").unwrap();
            match &*mishap {
                "rm" => std::fs::remove_file("a.jfr").unwrap(),
                "mv" => std::fs::rename("a.jfr", "a.jfr.1").unwrap(),
                "stop" => drop(Profiler::load().unwrap().execute("stop").unwrap()),
                _ => old.set_len(0).unwrap(),
            }
            hooked(|| planted_nap(LONG));
            eventually("a new file", || {
                std::fs::File::open("a.jfr").is_ok_and(|new| inode(&new) != inode(&old)) && catcher.flush().is_ok()
            });
            hooked(|| planted_sleep(LONG));
            assert_eq!(catcher.stop().is_ok(), mishap == "mv");
            let _ = std::fs::rename("a.jfr.1", "moved.jfr");
            let findings = analyse(".");
            assert!(["planted_nap", "planted_sleep"].iter().all(|function| only_poll_in(&findings, function).finished));
        });
        assert!(ended.stderr.contains(message), "{}", ended.stderr);
    }
}

#[test]
fn the_file_can_be_read_as_soon_as_the_start_returns() {
    let ended = child(&[], || {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        raise(libc::SIGINT);
    });
    let coverage = analyse(&ended.dir).coverage;
    assert_eq!((coverage.threshold_ns, coverage.processes.len()), (Some(10_000_000), 1));
}

#[test]
fn processes_that_share_a_path_lose_nothing() {
    let shared = tempfile::tempdir().unwrap();
    let file = shared.path().join("a.jfr");
    let run = || {
        isolated_with(&[("SHARED_FILE", file.as_ref())], || {
            let rotation = Rotation::new().every(ms(300));
            let catcher = Catcher::builder(std::env::var("SHARED_FILE").unwrap()).rotation(rotation).start().unwrap();
            for _ in 0..50 {
                hooked(|| planted_sleep(ms(30)));
            }
            catcher.stop().unwrap();
        })
    };
    if std::env::var_os("TEST_CHILD").is_some() {
        run();
    }
    let said: String = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(run)).map(|thread| thread.join().unwrap().stderr).concat()
    });
    let findings = analyse(&shared);
    assert_eq!((findings.polls.len(), findings.coverage.processes.len(), findings.coverage.lost()), (200, 4, 0));
    assert!(said.contains("another process is recording"), "{said}");
}

#[test]
fn each_finished_file_reaches_the_callback_before_the_budget_deletes_it() {
    isolated(|| {
        std::fs::create_dir("kept").unwrap();
        let keep = |file: &std::path::Path| {
            std::thread::sleep(ms(150));
            std::fs::copy(file, std::path::Path::new("kept").join(file.file_name().unwrap())).unwrap();
        };
        let rotation = Rotation::new().every(ms(100)).budget(64 << 10);
        let catcher = Catcher::builder("a.jfr").rotation(rotation).on_file(keep).start().unwrap();
        for _ in 0..30 {
            hooked(|| planted_sleep(ms(30)));
        }
        catcher.stop().unwrap();
        eventually("the last file", || std::fs::exists("kept/a.jfr").unwrap() && analyse("kept").polls.len() == 30);
    });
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
            for _ in 0..100 {
                hooked(|| planted_sleep(ms(2)));
            }
            stop.store(true, SeqCst);
        });
        catcher.stop().unwrap();
        let findings = analyse(".");
        assert_eq!(findings.polls.len() as u64 + findings.coverage.lost(), 100);
        assert!(findings.polls.len() >= 25, "{} were recorded", findings.polls.len());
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
        assert!(resident_kib() < resident + 3000, "a slot for each would be over 10,000 KiB");
        assert_eq!(catcher.counters().polls, 20_500);
        catcher.stop().unwrap();
        eventually("our threads' end", || count_entries("/proc/self/task") == before);
    });
}

#[test]
#[ignore = "slow without --release"]
fn ten_million_short_tasks_leave_memory_flat() {
    isolated(|| {
        // The program's tables are read at the first stack, whenever that comes. Its lines are the largest.
        let catcher = Catcher::builder("a.jfr").lines(false).start().unwrap();
        let runtime = runtime(0);
        let thousands = |count: u32| {
            for _ in 0..count {
                for _ in 0..999 {
                    drop(runtime.spawn(async {}));
                }
                runtime.block_on(runtime.spawn(async {})).unwrap();
            }
            catcher.flush().unwrap();
            resident_kib()
        };
        let resident = thousands(1000);
        let grown = thousands(9000).saturating_sub(resident);
        assert!(grown < 16_000, "{grown} KiB");
        assert_eq!(catcher.counters().polls, 10_000_000);
        catcher.stop().unwrap();
    });
}
