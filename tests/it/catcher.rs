//! What a `Catcher` records, and whom it blames.

use crate::support::*;
use asprof::{Clock, Config, ErrorKind, Profiler};
use pollcatch::{Activity, Catcher, FutureExt, allow_blocking};
use pollcatch_analysis::PollExt;
use pollcatch_format::Source;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

#[test]
fn a_task_that_yields_often_and_blocks_once_is_caught_on_any_clock() {
    for (file_clock, own_clock) in
        [("counter", ""), ("monotonic", ""), ("counter", "monotonic"), ("monotonic", "monotonic")]
    {
        isolated_with(&[("FILE_CLOCK", file_clock.as_ref()), ("POLLCATCH_CLOCK", own_clock.as_ref())], || {
            let clock =
                if std::env::var("FILE_CLOCK").unwrap() == "monotonic" { Clock::Monotonic } else { Clock::Counter };
            let catcher = Catcher::builder("a.jfr").sampling(Config::in_memory().clock(clock)).start().unwrap();
            let (runtime, start) = (runtime(2), Instant::now());
            let task = async {
                for _ in 0..1000 {
                    tokio::task::yield_now().await;
                }
                let start = Instant::now();
                planted_sleep(LONG);
                (start.elapsed(), tokio::task::id().to_string(), thread_id())
            };
            let (task, line) = (runtime.spawn(task), line!());
            let (inner, task_id, thread) = runtime.block_on(task).unwrap();
            drop(runtime);
            let outer = start.elapsed();
            catcher.stop().unwrap();

            let findings = analyse(".");
            let poll = only_poll_in(&findings, "planted_sleep");
            let least = inner.mul_f64(0.995);
            assert!(
                (least.as_nanos()..outer.mul_f64(1.005).as_nanos()).contains(&poll.duration_ns.into()),
                "{poll:?} {inner:?}"
            );
            assert_eq!((poll.thread_id, poll.thread_name.as_deref()), (thread, Some("worker")));
            assert_eq!(poll.source, Source::Catcher);
            assert_eq!(poll.task_id.unwrap().to_string(), task_id);
            if HAS_HOOKS {
                assert!(poll.spawned_at.as_ref().unwrap().starts_with(&format!("{}:{line}:", file!())));
            }
            let is_monotonic =
                [std::env::var("FILE_CLOCK"), std::env::var("POLLCATCH_CLOCK")].contains(&Ok("monotonic".into()));
            assert!(!is_monotonic || settings("a.jfr")["clock"] == "monotonic");
            assert_eq!((poll.finished, poll.excused, poll.activity), (true, false, Activity::Blocked));
            let coverage = &findings.coverage;
            assert_eq!(
                (coverage.polls_seen.tasks, coverage.threshold_ns, coverage.lost(), coverage.sampled_polls),
                (1001, Some(10_000_000), 0, 0)
            );
        });
    }
}

#[test]
fn end_to_end_a_running_thread_is_sampled_by_its_timer() {
    isolated(|| {
        // A new thread starts in async-profiler's code.
        let findings = catch(|| std::thread::spawn(|| hooked(|| planted_spin(LONG))).join().unwrap());
        let poll = only_poll_in(&findings, "planted_spin");
        assert!(poll.activity == Activity::OnCpu && !poll.stack().unwrap().is_cut(), "{poll:?}");
    });
}

#[test]
fn a_poll_that_moves_on_is_sampled_again_and_its_longest_call_leads() {
    isolated(|| {
        let findings = catch(|| hooked(|| (planted_nap(LONG), planted_sleep(LONG * 4)).1));
        let poll = only_poll_in(&findings, "planted_nap");
        assert!(poll.stack().unwrap().iter().any(|frame| frame.symbol.contains("planted_sleep")));
    });
}

#[test]
fn wrapped_futures_are_caught_on_any_executor() {
    isolated(|| {
        let findings = catch(|| {
            let future = async { planted_sleep(LONG) }.catch_polls("by hand");
            assert!(std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_ready());

            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let local = tokio::task::LocalSet::new();
            local.spawn_local(async { planted_nap(LONG) }.catch_polls("local"));
            runtime.block_on(local);
            runtime.block_on(async { pollcatch::spawn(async { planted_spin(LONG) }).await.unwrap() });
        });
        assert_eq!(only_poll_in(&findings, "planted_sleep").label.as_deref(), Some("by hand"));
        assert_eq!(only_poll_in(&findings, "planted_nap").label.as_deref(), Some("local"));
        let spawned = only_poll_in(&findings, "planted_spin");
        assert!(spawned.spawned_at.as_ref().unwrap().starts_with(file!()) && spawned.task_id.is_some());
    });
}

#[test]
fn a_nested_poll_is_one_with_the_label_that_took_most_of_it() {
    isolated(|| {
        let findings = catch(|| {
            let handler = async {
                async { planted_nap(ms(20)) }.catch_polls("brief").await;
                async { async { planted_sleep(LONG * 3) }.catch_polls("innermost").await }.catch_polls("middle").await;
                async { planted_nap(ms(20)) }.catch_polls("last").await;
            };
            let runtime = runtime(1);
            runtime.block_on(runtime.spawn(handler.catch_polls("outer"))).unwrap();
            let own_work = async {
                async { planted_nap(ms(20)) }.catch_polls("brief").await;
                planted_spin(LONG * 2);
            };
            runtime.block_on(runtime.spawn(own_work.catch_polls("outer"))).unwrap();
        });
        let poll = only_poll_in(&findings, "planted_sleep");
        assert_eq!(poll.label.as_deref(), Some("innermost"));
        assert!(poll.duration_ns > 785_000_000 && poll.spawned_at.is_some() == HAS_HOOKS);
        assert_eq!(only_poll_in(&findings, "planted_spin").label.as_deref(), Some("outer"));
        assert_eq!(findings.coverage.polls_seen.total(), 2);
    });
}

#[test]
fn allowed_calls_excuse_only_their_own_time() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").threshold(ms(100)).start().unwrap();
        hooked(|| allow_blocking(|| allow_blocking(|| planted_spin(LONG))));
        hooked(|| {
            allow_blocking(|| planted_nap(LONG * 3));
            planted_sleep(LONG);
        });
        catcher.flush().unwrap();
        assert_eq!((catcher.counters().excused, catcher.counters().long_polls), (1, 1));
        catcher.stop().unwrap();
        let findings = analyse(".");
        assert!(only_poll_in(&findings, "planted_spin").excused);
        let causes = pollcatch_analysis::causes::rank(&findings.polls, &[]).causes;
        assert_eq!(
            causes.iter().map(|cause| &*cause.key.culprit.as_ref().unwrap().function).collect::<Vec<_>>(),
            ["it::support::planted_sleep"]
        );
        assert!(causes[0].lengths.total < only_poll_in(&findings, "planted_nap").duration_ns - 740_000_000);
    });
}

#[test]
fn spawn_blocking_and_block_in_place_are_not_blamed_but_the_new_worker_is() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").threshold(ms(200)).start().unwrap();
        let runtime = runtime(1);
        runtime.block_on(runtime.spawn_blocking(|| planted_spin(LONG))).unwrap();
        runtime.block_on(runtime.spawn(async { tokio::task::block_in_place(|| planted_nap(LONG * 2)) })).unwrap();
        runtime.block_on(runtime.spawn(async { planted_sleep(LONG * 2) })).unwrap();
        drop(runtime);
        catcher.stop().unwrap();
        let findings = analyse(".");
        assert!(!findings.polls.iter().any(|poll| sits_in(poll, "planted_spin")));
        let in_place = only_poll_in(&findings, "planted_nap");
        assert!(
            in_place.excused && in_place.excused_ns > 0,
            "the hand-off shows even where the stack does not: {in_place:?}"
        );
        assert!(!only_poll_in(&findings, "planted_sleep").excused);
    });
}

#[test]
fn periodic_sampling_runs_beside_it() {
    isolated(|| {
        let catcher =
            Catcher::builder("a.jfr").sampling(Config::new("unused.jfr").cpu(ms(5)).wall(ms(10))).start().unwrap();
        planted_spin(ms(100));
        in_task(|| planted_sleep(LONG));
        catcher.stop().unwrap();
        assert!(only_poll_in(&analyse("."), "planted_sleep").is_caught());
        assert!(
            event_count("a.jfr", "jdk.ExecutionSample") > 5 && event_count("a.jfr", "profiler.WallClockSample") > 10
        );
        assert!(payloads("a.jfr", "tokio.PollcatchV1").is_empty() && jfr_files(".").len() == 1);
    });
}

#[test]
fn if_no_task_ran_the_file_says_that_no_polls_were_seen() {
    isolated(|| {
        let findings = catch(|| {
            let runtime = tokio::runtime::Runtime::new().unwrap();
            runtime.block_on(async { planted_sleep(ms(30)) });
        });
        assert!(findings.coverage.summary().concat().contains("no polls were seen"));
    });
}

#[test]
#[cfg(tokio_unstable)]
fn an_overwritten_after_hook_is_not_taken_for_a_stuck_poll() {
    for flavour in ["current", "multi"] {
        let ended = isolated_with(&[("FLAVOUR", flavour.as_ref()), ("POLLCATCH_TASKS", "off".as_ref())], || {
            let findings = catch(|| {
                use tokio::runtime::Builder;
                let is_multi = std::env::var("FLAVOUR").unwrap() == "multi";
                let mut builder = if is_multi { Builder::new_multi_thread() } else { Builder::new_current_thread() };
                pollcatch::instrument(builder.enable_time());
                let runtime = builder.on_after_task_poll(|_| {}).build().unwrap();
                for _ in 0..3 {
                    runtime.block_on(runtime.spawn(async {})).unwrap();
                }
                runtime.block_on(async { tokio::time::sleep(ms(1500)).await });
                assert_eq!(pollcatch::counters().unwrap().stuck, 0);
            });
            assert!(
                findings.polls.iter().all(|poll| poll.finished && poll.duration_ns < 1_000_000_000),
                "{findings:?}"
            );
        });
        assert_eq!(ended.stderr.matches("on_after_task_poll").count(), 1);
    }
}

#[test]
fn bad_settings_and_a_second_start_are_errors() {
    isolated(|| {
        for threshold in [ms(0), std::time::Duration::MAX] {
            assert_eq!(
                Catcher::builder("a.jfr").threshold(threshold).start().unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }
        assert_eq!(Catcher::builder("missing/a.jfr").start().unwrap_err().kind(), ErrorKind::Io);
        let findings = catch(|| {
            let again = [
                Catcher::builder("a.jfr").start().map(drop),
                Profiler::load().unwrap().start(&Config::new("a.jfr")).map(drop),
            ];
            assert!(again.into_iter().all(|result| result.unwrap_err().to_string().contains("already running")));
            hooked(|| planted_sleep(LONG));
        });
        only_poll_in(&findings, "planted_sleep");
        assert_eq!(jfr_files(".").len(), 1);
    });
}

#[test]
fn the_tower_layer_labels_each_request() {
    use tower_layer::Layer;
    use tower_service::Service;

    struct Slow;
    impl Service<u32> for Slow {
        type Response = u32;
        type Error = ();
        type Future = std::pin::Pin<Box<dyn Future<Output = Result<u32, ()>>>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, request: u32) -> Self::Future {
            planted_nap(LONG);
            Box::pin(async move { (planted_sleep(LONG), Ok(request)).1 })
        }
    }

    isolated(|| {
        let layer =
            pollcatch::tower::CatchPollsLayer::new(|request: &u32| pollcatch::intern_label(&format!("GET /{request}")));
        let findings = catch(|| assert_eq!(runtime(1).block_on(layer.layer(Slow).call(7)), Ok(7)));
        for function in ["planted_nap", "planted_sleep"] {
            assert_eq!(only_poll_in(&findings, function).label.as_deref(), Some("GET /7"));
        }
        let labels: Vec<&str> = (0..5000).map(|index| pollcatch::intern_label(&index.to_string())).collect();
        assert_eq!((labels[4000], labels[4999]), ("4000", "(other)"));
    });
}
