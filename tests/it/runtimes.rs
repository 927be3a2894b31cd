//! Every runtime is covered without a compiler flag, and one that is not is named.

use crate::support::*;
use pollcatch::Catcher;
use pollcatch_report::Source;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{LocalSet, spawn_local, yield_now};

fn plain(is_multi_thread: bool) -> Runtime {
    let mut builder = if is_multi_thread { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.thread_name("theirs").worker_threads(3).enable_all().build().unwrap()
}

#[test]
fn watch_covers_either_flavour_and_a_local_set_from_any_thread() {
    isolated(|| {
        let early = plain(true);
        pollcatch::watch(early.handle());
        let findings = catch(|| {
            eventually("the workers are found", || pollcatch::counters().unwrap().workers_watched == 3);
            early.block_on(early.spawn(async { planted_sleep(LONG) })).unwrap();

            let runtime = plain(false);
            std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| pollcatch::watch(runtime.handle()))));
            LocalSet::new().block_on(&runtime, async {
                tokio::time::sleep(ms(20)).await;
                spawn_local(async { planted_nap(LONG) }).await.unwrap();
                tokio::time::sleep(ms(20)).await;
                tokio::spawn(async { planted_spin(LONG) }).await.unwrap();
            });
            assert_eq!(pollcatch::counters().unwrap().workers_watched, 4);
        });
        for function in ["planted_sleep", "planted_nap", "planted_spin"] {
            let poll = only_poll_in(&findings, function);
            assert!(
                poll.source == Source::Watched
                    && poll.least_ns <= Some(poll.duration_ns)
                    && poll.duration_ns > LONG.as_nanos() as u64 / 2,
                "{poll:?}"
            );
        }
        assert_eq!(findings.coverage.blind_spots(), [""; 0]);
    });
}

#[test]
fn instrument_sees_a_first_task_and_keeps_the_programs_own_hooks() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    isolated(|| {
        let findings = catch(|| {
            let runtime = instrumented_current_thread();
            runtime.block_on(runtime.spawn(async { planted_sleep(LONG) })).unwrap();

            let mut multi = Builder::new_multi_thread();
            multi
                .worker_threads(1)
                .on_thread_start(|| _ = CALLS.fetch_or(1, SeqCst))
                .on_thread_park(|| _ = CALLS.fetch_or(2, SeqCst));
            pollcatch::instrument(&mut multi);
            let runtime = multi.build().unwrap();
            eventually("the program's hooks", || CALLS.load(SeqCst) == 3);
            std::thread::sleep(ms(50));
            runtime.block_on(runtime.spawn(async { planted_nap(LONG) })).unwrap();
        });
        assert!(["planted_sleep", "planted_nap"].iter().all(|function| only_poll_in(&findings, function).finished));
    });
}

#[test]
fn a_runtime_that_never_parks_is_covered_and_its_last_poll_is_not_stuck() {
    isolated(|| {
        let findings = catch(|| {
            let runtime = instrumented_current_thread();
            runtime.block_on(runtime.spawn(async { planted_sleep(LONG) })).unwrap();
        });
        assert!(only_poll_in(&findings, "planted_sleep").finished && findings.coverage.saw_polls());
    });
}

#[test]
fn a_task_is_not_blamed_for_the_wait_that_follows_block_on() {
    isolated(|| {
        let findings = catch(|| {
            let runtime = instrumented_current_thread();
            runtime.block_on(runtime.spawn(async { planted_spin(LONG / 2) })).unwrap();
            planted_sleep(LONG * 8);
        });
        let poll = only_poll_in(&findings, "planted_spin");
        assert!(poll.finished && poll.duration_ns - poll.starved_ns < LONG.as_nanos() as u64 * 4, "{}", describe(poll));
    });
}

#[test]
fn a_thread_that_has_left_block_on_is_not_blamed() {
    isolated(|| {
        let findings = catch(|| {
            let runtime = plain(false);
            pollcatch::watch(runtime.handle());
            runtime.block_on(async { tokio::time::sleep(ms(20)).await });
            planted_sleep(ms(1300));
            planted_spin(LONG);
            runtime.block_on(async { tokio::time::sleep(ms(20)).await });
            assert_eq!(pollcatch::counters().unwrap().stuck, 0);
        });
        assert!(!findings.polls.iter().any(|poll| sits_in(poll, "planted")), "{:?}", causes(&findings));
    });
}

#[test]
fn runtimes_that_come_and_go_leak_nothing() {
    isolated(|| {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        let cycle = |index: u32| {
            let runtime = plain(index.is_multiple_of(2));
            pollcatch::watch(runtime.handle());
            runtime.block_on(async { tokio::time::sleep(ms(1)).await });
            eventually("the probes' end", || {
                runtime.block_on(async { (yield_now().await, Handle::current().metrics().num_alive_tasks()).1 }) == 0
            });
        };
        let is_let_go = || pollcatch::counters().unwrap().workers_watched == 0;
        cycle(0);
        eventually("the first runtime's end", is_let_go);
        std::thread::sleep(ms(200));
        let descriptors = count_entries("/proc/self/fd");
        (0..100).for_each(cycle);
        eventually("every runtime's end", is_let_go);
        // A runtime has three. The watchdog closes one of its own for a moment, to open another.
        eventually("their descriptors' end", || count_entries("/proc/self/fd") < descriptors + 3);
    });
}

#[test]
fn a_runtime_that_nothing_watches_is_named_until_it_is() {
    let ended = isolated(|| {
        let findings = catch(|| {
            let (watched, theirs) = (runtime(1), plain(true));
            watched.block_on(watched.spawn_blocking(|| {})).unwrap();
            eventually("the warning", || pollcatch::counters().unwrap().uncovered == ["theirs"]);
            pollcatch::watch(theirs.handle());
            eventually("its end", || pollcatch::counters().unwrap().uncovered.is_empty());
        });
        assert!(
            findings.coverage.blind_spots()[0].contains("not watched: theirs. To cover them, call `pollcatch::watch(")
        );
    });
    assert_eq!(ended.stderr.matches("not watched: theirs").count(), 1, "{}", ended.stderr);
}

#[test]
fn back_to_back_short_polls_are_a_busy_runtime_and_blame_no_function() {
    for (flavour, tasks) in [("multi", "1"), ("multi", "5"), ("current", "100"), ("local", "100"), ("unparked", "100")]
    {
        isolated_with(&[("FLAVOUR", flavour.as_ref()), ("TASKS", tasks.as_ref())], || {
            let (flavour, tasks) =
                (std::env::var("FLAVOUR").unwrap(), std::env::var("TASKS").unwrap().parse::<u32>().unwrap());
            let task = move || async move {
                for _ in 0..4000 / tasks {
                    planted_spin(Duration::from_micros(200));
                    yield_now().await;
                }
            };
            let findings = catch(|| {
                let runtime = match &*flavour {
                    "multi" => runtime(1),
                    "unparked" => instrumented_current_thread(),
                    _ => plain(false),
                };
                if flavour != "unparked" {
                    pollcatch::watch(runtime.handle());
                    runtime.block_on(async { tokio::time::sleep(ms(20)).await });
                }
                LocalSet::new().block_on(&runtime, async {
                    let spawn = |_| if flavour == "local" { spawn_local(task()) } else { tokio::spawn(task()) };
                    for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
                        task.await.unwrap();
                    }
                });
            });
            assert_none_blamed(&findings);
            let summary = pollcatch_report::causes::rank(findings.busy.iter().chain(&findings.polls), &[]);
            // On a loaded machine, the worker may lack a CPU for most of the time instead.
            let is_busy = summary.busy.first().is_some_and(|place| place.key.title().ends_with("planted_spin"));
            assert!(is_busy || summary.starvation.polls > 0, "{flavour} {tasks}: {:?}", summary.busy);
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
                    yield_now().await;
                }
            };
            let tasks: Vec<_> = (0..100).map(|_| runtime.spawn(task())).collect();
            tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        });
        assert_none_blamed(&findings);
    });
}

#[test]
#[ignore = "slow without --release"]
fn short_tasks_that_are_spawned_from_outside_a_runtime_that_never_parks_blame_no_function() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").lines(false).start().unwrap();
        let runtime = instrumented_current_thread();
        for _ in 0..1000 {
            (0..999).for_each(|_| drop(runtime.spawn(async {})));
            runtime.block_on(runtime.spawn(async {})).unwrap();
        }
        catcher.stop().unwrap();
        assert_none_blamed(&analyse("."));
    });
}
