//! Live reports and counters.

use crate::support::*;
use pollcatch::{Catcher, CatcherBuilder, FutureExt, LongPoll};
use std::sync::mpsc;

fn listening(builder: CatcherBuilder) -> (Catcher, mpsc::Receiver<LongPoll>) {
    let (send, reports) = mpsc::channel();
    let on_long_poll = move |poll: &LongPoll| {
        assert_eq!(std::thread::current().name(), Some("pollcatch-live"));
        send.send(poll.clone()).unwrap();
    };
    (builder.on_long_poll(on_long_poll).start().unwrap(), reports)
}

#[inline(never)]
fn planted_hang(release: &mpsc::Receiver<()>) {
    release.recv().unwrap();
    std::hint::black_box(3);
}

#[test]
fn a_stuck_poll_is_reported_while_stuck_and_when_it_ends() {
    isolated(|| {
        let (catcher, reports) = listening(Catcher::builder("a.jfr"));
        let (release, released) = mpsc::channel();
        let runtime = runtime(2);
        runtime.spawn(async move { planted_hang(&released) }.catch_polls("hangs"));
        let (first, second) = (reports.recv().unwrap(), reports.recv().unwrap());
        for report in [&first, &second] {
            assert_eq!(
                (report.is_finished(), report.label(), report.function().as_deref()),
                (false, Some("hangs"), Some("it::catcher_live::planted_hang"))
            );
            assert!(
                report.stack().iter().any(|frame| frame.contains("planted_hang"))
                    && report.to_string().contains("so far")
            );
        }
        assert!(second.duration() >= first.duration().mul_f64(1.99));
        assert_eq!(pollcatch::counters().unwrap().stuck, 1);

        release.send(()).unwrap();
        let last = reports.iter().find(LongPoll::is_finished).unwrap();
        assert_eq!((last.started_at(), last.function()), (first.started_at(), first.function()));
        let counters = catcher.counters();
        assert_eq!(
            (counters.polls, counters.long_polls, counters.stuck, counters.long_poll_time),
            (1, 1, 0, last.duration())
        );
        catcher.stop().unwrap();
        assert_eq!(only_poll_in(&analyse("."), "planted_hang").duration_ns, last.duration().as_nanos() as u64);
        assert_eq!(pollcatch::counters(), None);
    });
}

#[test]
fn an_excused_poll_is_never_counted_as_stuck() {
    isolated(|| {
        let (catcher, reports) = listening(Catcher::builder("a.jfr"));
        hooked(|| {
            pollcatch::allow_blocking(|| {
                planted_sleep(ms(1300));
                catcher.flush().unwrap();
                assert_eq!(catcher.counters().stuck, 0);
            });
        });
        catcher.stop().unwrap();
        assert!(reports.iter().count() == 0 && only_poll_in(&analyse("."), "planted_sleep").was_stuck);
    });
}

#[test]
fn a_poll_has_its_spans_and_only_the_chosen_fields() {
    use tracing::Instrument;
    use tracing_subscriber::prelude::*;
    isolated(|| {
        tracing_subscriber::registry().with(pollcatch::SpanLayer::new(["request_id", "late", "long"])).init();
        let (catcher, reports) = listening(Catcher::builder("a.jfr"));
        let request =
            tracing::info_span!("request", request_id = "8f31", password = "secret", late = tracing::field::Empty);
        request.record("late", 7);
        let handler = async {
            drop(tracing::info_span!("over").entered());
            tracing::info_span!("query", long = "é".repeat(500)).in_scope(|| planted_sleep(LONG));
        };
        let runtime = runtime(1);
        runtime.block_on(runtime.spawn(handler.instrument(request))).unwrap();
        catcher.stop().unwrap();
        let expected = ["request request_id=8f31 late=7".to_string(), format!("query long={}", "é".repeat(48))];
        let report = reports.iter().find(|report| report.duration() > LONG / 2).unwrap();
        assert_eq!((report.spans(), report.span_field("request_id")), (expected.to_vec(), Some("8f31")));
        assert_eq!(
            only_poll_in(&analyse("."), "planted_sleep").spans.iter().map(ToString::to_string).collect::<Vec<_>>(),
            expected
        );
    });
}

#[test]
fn a_task_keeps_its_parents_fields_and_the_layer_turns_on_no_trace_span() {
    use tracing::Instrument;
    use tracing_subscriber::prelude::*;
    isolated(|| {
        let log = tracing_subscriber::fmt::layer().with_filter(tracing_subscriber::filter::LevelFilter::ERROR);
        tracing_subscriber::registry().with(log).with(pollcatch::SpanLayer::new(["request_id"])).init();
        assert!(tracing::trace_span!("detail").is_disabled());
        let (catcher, reports) = listening(Catcher::builder("a.jfr"));
        let child = tracing::info_span!("request", request_id = "8f31").in_scope(|| tracing::info_span!("job"));
        let runtime = runtime(1);
        runtime.block_on(runtime.spawn(async { planted_sleep(LONG) }.instrument(child))).unwrap();
        catcher.stop().unwrap();
        let report = reports.iter().find(|report| report.duration() > LONG / 2).unwrap();
        assert_eq!(report.spans(), ["request request_id=8f31", "job"]);
    });
}

#[test]
fn an_idle_runtime_stays_silent() {
    let ended = isolated(|| {
        let (catcher, reports) = listening(Catcher::builder("a.jfr"));
        runtime(2).block_on(async { tokio::time::sleep(ms(1500)).await });
        catcher.stop().unwrap();
        assert_eq!(reports.iter().count(), 0);
    });
    assert_eq!(ended.stderr, "");
}

#[test]
fn reports_are_limited_but_the_file_has_every_poll() {
    isolated(|| {
        let start = std::time::Instant::now();
        let (catcher, reports) = listening(Catcher::builder("a.jfr").threshold(ms(1)).reports_per_second(1));
        for _ in 0..200 {
            hooked(|| planted_sleep(ms(2)));
        }
        catcher.flush().unwrap();
        let counters = catcher.counters();
        catcher.stop().unwrap();
        let reported = reports.iter().filter(LongPoll::is_finished).count() as u64;
        assert!((1..=4 + start.elapsed().as_secs()).contains(&reported), "{reported}");
        assert!(counters.long_polls == 200 && counters.reports_skipped >= 200 - reported);
        assert_eq!(analyse(".").polls.len(), 200);
    });
}

#[test]
fn a_callback_that_panics_or_hangs_stops_nothing() {
    isolated(|| {
        let (send, calls) = mpsc::channel();
        let mut count = 0;
        let callback = move |_: &LongPoll| {
            count += 1;
            send.send(count).unwrap();
            assert!(count > 1, "the first call panics");
            std::thread::sleep(ms(1_000_000));
        };
        let catcher = Catcher::builder("a.jfr").on_long_poll(callback).start().unwrap();
        for _ in 0..4 {
            hooked(|| planted_sleep(ms(20)));
            catcher.flush().unwrap();
        }
        assert_eq!(calls.iter().take(2).collect::<Vec<_>>(), [1, 2]);
        catcher.stop().unwrap();
        assert_eq!(analyse(".").polls.len(), 4);
    });
}

#[test]
fn tracing_gets_long_polls_and_profiled_futures() {
    let ended = isolated(|| {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        runtime(1).block_on(async { planted_sleep(LONG) }.catch_polls("a\x1b[2Jb").profile("profiled"));
        catcher.stop().unwrap();
    });
    for expected in [
        "WARN pollcatch: poll of",
        "function=\"it::support::planted_sleep\" file=\"tests/it/support.rs\" line=",
        "waited_on=\"sleep\"",
        "INFO pollcatch::future: profiled: Completed after 1 polls",
    ] {
        assert!(ended.stderr.contains(expected), "{}", ended.stderr);
    }
    assert!(
        !ended.stderr.contains('\x1b') && ended.stderr.lines().all(|line| line.contains(" pollcatch")),
        "one line each"
    );
}
