//! Every poll of every Tokio task is timed, with no flag and no call, and what is not covered is named.

use crate::support::*;
use pollcatch::{Catcher, FutureExt};
use pollcatch_format::Poll;
use pollcatch_read::Findings;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use tokio::task::{LocalSet, spawn_local, yield_now};

/// A poll's task, and a length that the poll includes.
fn timed(work: impl FnOnce()) -> (u64, Duration) {
    let start = Instant::now();
    work();
    (tokio::task::id().to_string().parse().unwrap(), start.elapsed())
}

#[track_caller]
fn assert_exact(poll: &Poll, (task, inner): (u64, Duration), outer: Duration) {
    let bounds = inner.mul_f64(0.998).as_nanos()..outer.mul_f64(1.002).as_nanos();
    assert!(
        poll.finished && poll.task_id == Some(task) && bounds.contains(&poll.duration_ns.into()),
        "{}",
        describe(poll)
    );
}

fn polls_of(findings: &Findings, task: u64) -> Vec<&Poll> {
    findings.polls.iter().filter(|poll| poll.task_id == Some(task)).collect()
}

#[test]
fn end_to_end_each_flavour_and_a_local_set_are_timed_whenever_they_were_built() {
    isolated(|| {
        let (early, mut truths) = (runtime(3), Vec::new());
        early.block_on(early.spawn(async {})).unwrap();
        let findings = catch(|| {
            let (late, single, local) = (runtime(2), runtime(0), LocalSet::new());
            let work = || async { timed(|| planted_spin(LONG)) };
            let mut note = |run: &dyn Fn() -> (u64, Duration), workers: u32| {
                let start = Instant::now();
                let truth = run();
                truths.push((truth, start, workers));
            };
            for (runtime, workers) in [(&early, 3), (&late, 2), (&single, 1)] {
                note(&|| runtime.block_on(runtime.spawn(work())).unwrap(), workers);
            }
            note(&|| local.block_on(&late, local.spawn_local(work())).unwrap(), 1);
            assert_eq!(pollcatch::counters().unwrap().workers_watched, 6);
            drop(late);
        });
        for (truth, start, workers) in truths {
            let [poll] = polls_of(&findings, truth.0)[..] else { panic!("{:?}", at_fault(&findings)) };
            assert_exact(poll, truth, start.elapsed());
            assert!(poll.workers == workers && sits_in(poll, "planted_spin"), "{poll:?}");
        }
        assert_eq!(findings.coverage.blind_spots(), [""; 0]);
    });
}

#[test]
fn polls_back_to_back_and_in_the_lifo_slot_are_listed_one_by_one() {
    isolated(|| {
        let (mut first, mut second, mut many) = Default::default();
        let findings = catch(|| {
            let runtime = runtime(1);
            let pair =
                async { (timed(|| planted_sleep(ms(60))), tokio::spawn(async { timed(|| planted_sleep(ms(40))) })) };
            (first, second) = runtime.block_on(async {
                let (first, second) = tokio::spawn(pair).await.unwrap();
                (first, second.await.unwrap())
            });
            let hundred = async {
                for _ in 0..100 {
                    planted_nap(ms(11));
                    yield_now().await;
                }
                timed(|| {}).0
            };
            many = runtime.block_on(runtime.spawn(hundred)).unwrap();
        });
        let ([one], [other]) = (&polls_of(&findings, first.0)[..], &polls_of(&findings, second.0)[..]) else {
            panic!()
        };
        assert!(one.duration_ns >= 59_900_000 && other.duration_ns >= 39_900_000);
        assert!(one.end_unix_ns() <= other.start_unix_ns + one.duration_ns as i64 / 2);
        // The last poll, which only returns, can be long for lack of a CPU.
        assert!((100..=101).contains(&polls_of(&findings, many).len()));
        assert_eq!(findings.coverage.polls_seen.tasks, 103);
    });
}

#[test]
fn a_local_sets_tasks_are_listed_one_by_one_inside_a_wrapped_future() {
    isolated(|| {
        let mut truths = Vec::new();
        let start = Instant::now();
        let findings = catch(|| {
            let body = async {
                planted_nap(LONG);
                let tasks: Vec<_> = (0..3).map(|_| spawn_local(async { timed(|| planted_sleep(LONG)) })).collect();
                for task in tasks {
                    truths.push(task.await.unwrap());
                }
            };
            runtime(0).block_on(LocalSet::new().run_until(body).catch_polls("root"));
        });
        for truth in truths {
            let [poll] = polls_of(&findings, truth.0)[..] else { panic!("{:?}", at_fault(&findings)) };
            assert_exact(poll, truth, start.elapsed() - LONG * 3);
        }
        let root = only_poll_in(&findings, "planted_nap");
        assert!(root.label.as_deref() == Some("root") && !sits_in(root, "planted_sleep"));
        assert_eq!(findings.coverage.caveats(), [""; 0]);
    });
}

#[test]
fn a_block_on_future_that_is_not_wrapped_is_named_as_not_timed_and_is_not_blamed() {
    isolated(|| {
        let findings = catch(|| {
            let work = || {
                let runtime = runtime(0);
                runtime.block_on(runtime.spawn(async { planted_spin(LONG / 2) })).unwrap();
                planted_sleep(LONG * 5);
            };
            std::thread::Builder::new().name("theirs".into()).spawn(work).unwrap().join().unwrap();
        });
        assert!(only_poll_in(&findings, "planted_spin").finished && findings.polls.len() == 1);
        assert!(findings.coverage.caveats()[0].contains("`block_on` on these threads: theirs."));
    });
}

#[test]
fn hooks_of_the_programs_own_do_not_list_a_poll_twice() {
    isolated(|| {
        let findings = catch(|| {
            let (runtime, local) = (runtime(0), LocalSet::new());
            let task = local.spawn_local(async { planted_sleep(LONG) });
            hooked(|| local.block_on(&runtime, task).unwrap());
        });
        assert!(only_poll_in(&findings, "planted_sleep").task_id.is_some());
        assert_eq!(findings.coverage.polls_seen.tasks, 1);
    });
}

#[test]
fn a_wait_that_signals_interrupt_is_one_poll() {
    isolated(|| {
        let sampling = asprof::Config::in_memory().wall(ms(20)).wall_batching(false);
        let catcher = Catcher::builder("a.jfr").sampling(sampling).start().unwrap();
        let (mut socket, peer) = UnixStream::pair().unwrap();
        std::thread::spawn(move || (std::thread::sleep(LONG * 2), drop(peer)));
        let (start, truth) = (Instant::now(), in_task(move || timed(|| assert_eq!(socket.read(&mut [0]).unwrap(), 0))));
        catcher.stop().unwrap();
        let findings = analyse(".");
        let [poll] = polls_of(&findings, truth.0)[..] else { panic!("{:?}", at_fault(&findings)) };
        assert_exact(poll, truth, start.elapsed());
    });
}

/// The pages of the program that are mapped without the right to write, with a checksum of each.
fn read_only_data() -> Vec<(String, u64)> {
    let (maps, program) = (std::fs::read_to_string("/proc/self/maps").unwrap(), std::env::current_exe().unwrap());
    let constant = maps.lines().filter(|line| line.contains(" r--p ") && line.ends_with(program.to_str().unwrap()));
    let summed = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        // SAFETY: the kernel says that these pages are readable, and nothing unmaps the program.
        let words = unsafe { std::slice::from_raw_parts(start as *const u64, (end - start) / 8) };
        (format!("{start:x}-{end:x}"), words.iter().fold(0, |sum: u64, word| sum.rotate_left(7) ^ word))
    };
    constant.map(summed).collect()
}

#[test]
fn pages_keep_their_protection_and_when_switched_off_nothing_is_written() {
    for switch in ["on", "off"] {
        let ended = isolated_with(&[("POLLCATCH_TASKS", switch.as_ref())], || {
            asprof::Profiler::load().unwrap().start(&asprof::Config::in_memory().events_only()).map(drop).unwrap();
            let (before, is_on) = (read_only_data(), std::env::var("POLLCATCH_TASKS").unwrap() == "on");
            let findings = catch(|| {
                in_task(|| planted_sleep(LONG));
                eventually("the counters", || pollcatch::counters().unwrap().uncovered.is_empty() == is_on);
            });
            let after = read_only_data();
            assert!(
                !before.is_empty() && before.iter().map(|(pages, _)| pages).eq(after.iter().map(|(pages, _)| pages))
            );
            assert_eq!((before != after, findings.polls.len()), (is_on, usize::from(is_on)));
            let blind_spots = findings.coverage.blind_spots().concat();
            assert_eq!(blind_spots.contains("Tasks are not covered, because POLLCATCH_TASKS=off"), !is_on);
        });
        assert_eq!(
            ended.stderr.matches("POLLCATCH_TASKS=off").count(),
            usize::from(switch == "off"),
            "{}",
            ended.stderr
        );
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_write_that_the_system_refuses_is_told_of() {
    let ended = isolated(|| {
        asprof::Profiler::load().unwrap().start(&asprof::Config::in_memory().events_only()).map(drop).unwrap();
        let before = read_only_data();
        let end = u64::from_str_radix(before.last().unwrap().0.split_once('-').unwrap().1, 16).unwrap();
        // A filter that refuses `mprotect` of the program, by the upper half of the address. Other mappings lie higher.
        let (load, jump) = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_K);
        install_filter(&mut [
            filter_step(load, 0, 0, 0),
            filter_step(jump | libc::BPF_JEQ, libc::SYS_mprotect as u32, 0, 3),
            filter_step(load, 20, 0, 0),
            filter_step(jump | libc::BPF_JGT, (end >> 32) as u32, 1, 0),
            filter_step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EACCES as u32, 0, 0),
            filter_step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ]);
        let findings = catch(|| in_task(|| planted_sleep(ms(30))));
        assert!(findings.coverage.blind_spots()[0].contains("refused a write") && before == read_only_data());
    });
    assert!(ended.stderr.contains("refused a write"), "{}", ended.stderr);
}

#[test]
#[cfg(tokio_unstable)]
fn tokios_own_hooks_serve_only_where_the_tables_do_not() {
    for switch in ["on", "off"] {
        isolated_with(&[("POLLCATCH_TASKS", switch.as_ref())], || {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            pollcatch::instrument(&mut builder);
            let runtime = builder.build().unwrap();
            let findings =
                catch(|| (runtime.block_on(runtime.spawn(async { planted_sleep(LONG) })).unwrap(), drop(runtime)).0);
            assert!(only_poll_in(&findings, "planted_sleep").spawned_at.as_ref().unwrap().starts_with(file!()));
            let (coverage, is_off) = (&findings.coverage, std::env::var("POLLCATCH_TASKS").unwrap() == "off");
            assert_eq!((coverage.polls_seen.total(), coverage.blind_spots().len()), (1, 0));
            assert_eq!(coverage.caveats().concat().contains("Tokio's own hooks"), is_off);
        });
    }
}

#[test]
fn a_tokio_in_a_library_that_is_loaded_later_is_named() {
    let ended = isolated(|| {
        let findings = catch(|| {
            in_task(|| {});
            let path = std::ffi::CString::new(stand_in("OTHER_TOKIO").to_str().unwrap()).unwrap();
            // SAFETY: the library runs no code as it is loaded.
            assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
            eventually("the warning", || pollcatch::counters().unwrap().uncovered == ["OTHER_TOKIO.so"]);
        });
        assert!(findings.coverage.blind_spots()[0].contains("another copy of Tokio are not covered: OTHER_TOKIO.so"));
    });
    assert_eq!(ended.stderr.matches("OTHER_TOKIO.so").count(), 1, "{}", ended.stderr);
}

#[test]
fn runtimes_that_come_and_go_leave_no_descriptor_even_for_a_moment() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").threshold(ms(60_000)).start().unwrap();
        catcher.flush().unwrap();
        let descriptors = count_entries("/proc/self/fd");
        for index in 0..100 {
            let runtime = runtime(index % 3);
            runtime.block_on(runtime.spawn(async { tokio::time::sleep(ms(1)).await })).unwrap();
        }
        // A runtime has three, and each of our threads may have a file open for a moment.
        assert!(count_entries("/proc/self/fd") < descriptors + 6 && catcher.counters().polls >= 100);
    });
}

#[test]
fn back_to_back_short_polls_are_a_busy_runtime_and_blame_no_function() {
    for (flavour, tasks) in [("multi", "1"), ("multi", "5"), ("current", "100"), ("local", "100")] {
        isolated_with(&[("FLAVOUR", flavour.as_ref()), ("TASKS", tasks.as_ref())], || {
            let (flavour, tasks) =
                (std::env::var("FLAVOUR").unwrap(), std::env::var("TASKS").unwrap().parse::<u32>().unwrap());
            let task = move || async move {
                for _ in 0..4000 / tasks {
                    note_short_poll();
                    planted_spin(Duration::from_micros(200));
                    note_short_poll();
                    yield_now().await;
                }
            };
            let findings = catch(|| {
                LocalSet::new().block_on(&runtime(usize::from(flavour == "multi")), async {
                    let spawn = |_| if flavour == "local" { spawn_local(task()) } else { tokio::spawn(task()) };
                    for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
                        task.await.unwrap();
                    }
                });
            });
            assert_none_blamed(&findings);
            let summary = pollcatch_analysis::causes::rank(findings.busy.iter().chain(&findings.polls), &[]);
            let is_busy = summary.busy.first().is_some_and(|place| place.key.title().ends_with("planted_spin"));
            // A worker that lacked a CPU for half of the 800 ms was not busy. One starved poll is no excuse.
            assert!(is_busy || summary.starvation.total_ns > 400_000_000, "{flavour} {tasks}: {:?}", summary.busy);
        });
    }
}

#[test]
fn an_idle_service_lets_the_watchdog_sleep_and_its_next_long_poll_has_a_stack() {
    isolated(|| {
        let switches = || {
            let tasks = std::fs::read_dir("/proc/self/task")
                .unwrap()
                .map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap());
            let status = tasks.into_iter().find(|status| status.contains("pollcatch-watch")).unwrap();
            status
                .lines()
                .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))
                .unwrap()
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        let findings = catch(|| {
            let runtime = runtime(2);
            runtime.block_on(runtime.spawn(async { tokio::time::sleep(ms(300)).await })).unwrap();
            eventually("a second without rounds", || {
                let before = switches();
                std::thread::sleep(ms(1000));
                switches() - before < 3
            });
            runtime.block_on(runtime.spawn(async { planted_sleep(LONG) })).unwrap();
        });
        only_poll_in(&findings, "planted_sleep");
    });
}

#[test]
#[ignore = "slow without --release"]
fn ten_million_short_polls_blame_no_function() {
    isolated(|| {
        let findings = catch(|| {
            let runtime = runtime(1);
            let task = || async {
                for _ in 0..100_000 {
                    note_short_poll();
                    yield_now().await;
                }
            };
            let tasks: Vec<_> = (0..100).map(|_| runtime.spawn(task())).collect();
            for task in tasks {
                runtime.block_on(task).unwrap();
            }
        });
        assert_none_blamed(&findings);
        assert_eq!(findings.coverage.polls_seen.tasks, 10_000_100);
    });
}
