//! `#[pollcatch::main]` and `#[pollcatch::test]`. The guarded tests here share this process, and run at once.

use crate::support::*;
use std::sync::Barrier;

#[pollcatch::main(worker_threads = 3, threshold = "20ms")]
async fn service() -> Result<usize, std::num::ParseIntError> {
    planted_nap(LONG);
    tokio::spawn(async { planted_sleep(LONG) }).await.unwrap();
    Ok(tokio::runtime::Handle::current().metrics().num_workers() + "4".parse::<usize>()?)
}

fn run_service(env: &[(&str, &str)], run: impl FnOnce()) -> Ended {
    isolated_with(&env.iter().map(|&(name, value)| (name, value.as_ref())).collect::<Vec<_>>(), run)
}

#[test]
fn main_covers_the_root_future_and_the_tasks() {
    let ended = run_service(&[], || assert_eq!(service(), Ok(7)));
    let findings = analyse(&ended.dir);
    assert_eq!(only_poll_in(&findings, "planted_nap").label.as_deref(), Some("main"));
    assert_eq!(only_poll_in(&findings, "planted_sleep").spawned_at.is_some(), HAS_HOOKS);
    assert_eq!(findings.coverage.threshold_ns, Some(20_000_000));
    assert!(ended.stderr.contains("report \"pollcatch.jfr\""), "{}", ended.stderr);
}

#[test]
fn main_reads_the_environment_and_runs_on_whatever_it_holds() {
    let cases: [(&[_], _, _); 5] = [
        (&[("POLLCATCH_THRESHOLD", " 1.5 S"), ("POLLCATCH_FILE", "my,file.jfr")], "", Some(1_500_000_000)),
        (&[("POLLCATCH", "OFF")], "", None),
        (&[("POLLCATCH_THRESHOLD", "5")], "needs a unit", Some(20_000_000)),
        (&[("POLLCATCH", "of")], "neither", Some(20_000_000)),
        (&[("POLLCATCH_FILE", "missing/a.jfr")], "the program runs on", None),
    ];
    for (env, warning, threshold_ns) in cases {
        let ended = run_service(env, || assert_eq!(service(), Ok(7)));
        assert_eq!(analyse(&ended.dir).coverage.threshold_ns, threshold_ns, "{env:?}");
        assert!(ended.stderr.contains(warning) && ended.stderr.is_empty() == warning.is_empty(), "{}", ended.stderr);
    }
}

#[pollcatch::main(flavor = "local", name = "named")]
async fn local_service() -> Option<String> {
    let name = std::rc::Rc::new(tokio::runtime::Handle::current().name().map(String::from));
    tokio::task::spawn_local(async move { (planted_sleep(LONG), (*name).clone()).1 }).await.unwrap()
}

#[test]
fn main_takes_tokios_arguments() {
    let ended = isolated(|| assert_eq!(local_service().as_deref(), Some("named")));
    only_poll_in(&analyse(&ended.dir), "planted_sleep");
}

#[pollcatch::main(flavor = "current_thread")]
async fn inner_service() {
    tokio::spawn(async { planted_spin(LONG) }).await.unwrap();
}

#[pollcatch::main]
async fn outer_service() {
    tokio::task::spawn_blocking(|| std::thread::spawn(inner_service).join().unwrap()).await.unwrap();
    planted_nap(LONG);
}

#[test]
fn a_second_main_joins_the_running_catcher() {
    let ended = isolated(|| {
        outer_service();
    });
    let findings = analyse(&ended.dir);
    assert!(["planted_spin", "planted_nap"].iter().all(|function| only_poll_in(&findings, function).finished));
    assert_eq!((jfr_files(&ended.dir).len(), ended.stderr.lines().count()), (1, 1), "{}", ended.stderr);
}

#[pollcatch::test]
#[should_panic(expected = "it::support::planted_sleep  tests/it/support.rs:")]
async fn a_test_whose_task_sleeps_fails_with_the_line() {
    tokio::spawn(async { planted_sleep(LONG) }).await.unwrap();
}

#[pollcatch::test(threshold = "1s")]
async fn a_test_may_have_a_large_future() {
    let large = [1u8; 600_000];
    tokio::task::yield_now().await;
    assert_eq!(large[599_999], 1);
}

#[pollcatch::test]
#[should_panic(expected = "it::support::planted_sleep")]
async fn a_test_that_blocks_fails_with_the_stack() {
    planted_sleep(LONG);
}

#[pollcatch::test(flavor = "multi_thread", worker_threads = 2)]
#[should_panic(expected = "it::support::planted_spin")]
async fn a_test_whose_task_spins_fails() {
    tokio::spawn(async { planted_spin(LONG) }).await.unwrap();
}

#[pollcatch::test(threshold = "100ms", allow = ["planted_nap"])]
#[should_panic(expected = "it::support::planted_sleep")]
async fn an_allowed_function_hides_no_other() {
    planted_nap(LONG);
    tokio::task::yield_now().await;
    planted_sleep(LONG);
}

#[pollcatch::test(threshold = "100ms", allow = ["planted_nap"])]
#[should_panic(expected = "it::support::planted_sleep")]
async fn a_long_allowed_call_hides_no_other_in_the_same_poll() {
    planted_nap(ms(1100));
    planted_sleep(ms(400));
}

#[pollcatch::test(threshold = "100ms", allow = ["support::planted_nap"], start_paused = true)]
async fn allowed_and_offloaded_calls_pass() -> Result<(), tokio::task::JoinError> {
    planted_nap(LONG);
    tokio::time::sleep(ms(1_000_000)).await;
    pollcatch::allow_blocking(|| planted_sleep(LONG));
    tokio::task::spawn_blocking(|| planted_sleep(LONG)).await?;
    assert!(pollcatch::counters().unwrap().polls >= 2);
    Ok(())
}

#[pollcatch::test(flavor = "multi_thread", worker_threads = 1)]
#[should_panic(expected = "it::support::planted_sleep")]
async fn a_poll_that_is_still_running_when_the_body_returns_fails_the_test() {
    let (started, has_started) = tokio::sync::oneshot::channel();
    tokio::spawn(async { (started.send(()), planted_sleep(LONG * 2)) });
    has_started.await.unwrap();
}

#[test]
#[cfg(not(tokio_unstable))]
fn a_test_whose_tasks_are_not_covered_does_not_pass() {
    isolated_with(&[("POLLCATCH_TASKS", "off".as_ref())], || {
        assert!(guarded("1s", async {}).unwrap_err().contains("not covered, because POLLCATCH_TASKS=off"));
    });
}

#[test]
fn tasks_that_take_short_turns_pass_on_a_crowded_core_and_long_polls_back_to_back_fail() {
    isolated(|| {
        pin_to_one_cpu();
        for _ in 0..3 {
            drop(std::thread::spawn(|| planted_spin(ms(100_000))));
        }
        let turns = |count: u32, each: u64| async move {
            for _ in 0..count {
                planted_spin(ms(each));
                tokio::task::yield_now().await;
            }
        };
        let pair =
            async { tokio::try_join!(tokio::spawn(turns(50, 1)), tokio::spawn(turns(50, 1))).map(drop).unwrap() };
        assert_eq!(guarded("10ms", pair), Ok(()));
        let message = guarded("10ms", async { tokio::spawn(turns(4, 30)).await.unwrap() }).unwrap_err();
        assert_eq!(message.matches("poll of").count(), 4, "{message}");
    });
}

fn guarded(threshold: &str, body: impl Future<Output = ()>) -> Result<(), String> {
    let builder = tokio::runtime::Builder::new_multi_thread();
    let run = || {
        pollcatch::__private::run_test(builder, "guarded", Some(threshold), None, &[], body, |mut builder, root| {
            builder.build().unwrap().block_on(root)
        })
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).map_err(|panic| *panic.downcast().unwrap())
}

#[test]
fn tests_that_run_at_once_each_answer_for_their_own_polls() {
    isolated(|| {
        static ALL_RUNNING: Barrier = Barrier::new(3);
        let test = |threshold: &'static str, work: fn()| {
            let meet = || tokio::task::spawn_blocking(|| _ = ALL_RUNNING.wait());
            std::thread::spawn(move || {
                guarded(threshold, async {
                    meet().await.unwrap();
                    tokio::spawn(async move { work() }).await.unwrap();
                    meet().await.unwrap();
                })
            })
        };
        let tests = [test("100ms", || planted_sleep(LONG)), test("100ms", || {}), test("1m", || planted_nap(LONG))];
        let [guilty, innocent, lenient] = tests.map(|test| test.join().unwrap());
        assert_eq!((innocent, lenient), (Ok(()), Ok(())));
        let message = guilty.unwrap_err();
        assert!(message.contains("planted_sleep") && !message.contains("planted_nap"), "{message}");
        assert!(guarded("10", async {}).unwrap_err().contains("needs a unit"));
        assert_eq!(pollcatch::counters(), None, "the last test stops the Catcher");
    });
}

#[test]
fn a_poll_that_was_merely_descheduled_passes() {
    isolated(|| {
        pin_to_one_cpu();
        let result = guarded("100ms", async {
            tokio::task::spawn_blocking(|| {
                for _ in 0..16 {
                    drop(std::thread::spawn(|| planted_spin(ms(100_000))));
                }
            })
            .await
            .unwrap();
            let start = std::time::Instant::now();
            // As brief as a page fault that waits for a lock.
            std::thread::sleep(std::time::Duration::from_micros(50));
            planted_spin(ms(50));
            assert!(start.elapsed() > ms(100), "the poll was long");
        });
        assert_eq!(result, Ok(()));
    });
}
