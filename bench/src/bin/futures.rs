//! The cost a poll of measuring one future, at each level, beside `future-profiler` and `FutureMonitor`.

use anyhow::Result;
use benchmarks::race;
use pollcatch::FutureExt;
use pollcatch::measure::{Basic, PerfEvent, PerfProbe, Wakes};
use std::task::Poll;
use std::time::{Duration, Instant};
use tokio_metrics::{FutureMonitor, TaskMonitor};

const POLLS: u32 = 50_000;

/// Wakes itself at every poll.
fn busy() -> impl Future<Output = ()> + Send {
    let mut left = POLLS;
    std::future::poll_fn(move |context| {
        left -= 1;
        context.waker().wake_by_ref();
        if left == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
}

/// `future-profiler`'s own times, without its printing.
struct Silent;

impl future_profiler::Profiler for Silent {
    fn new() -> Silent {
        Silent
    }

    fn prepare(&mut self) {}

    fn update(&mut self) {}

    fn finish(&self, _: &str, wake_time: Duration, sleep_time: Duration) {
        std::hint::black_box((wake_time, sleep_time));
    }

    fn error(&self, _: &str) {}
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let mut builder = TaskMonitor::builder();
    builder.publish_scheduling_delay();
    let monitor = builder.build();
    macro_rules! contender {
        ($future:expr) => {
            &mut || {
                let (future, start) = ($future, Instant::now());
                let _ = std::hint::black_box(runtime.block_on(runtime.spawn(future)));
                start.elapsed().as_nanos() as f64 / f64::from(POLLS)
            }
        };
    }
    let [bare, basic, profiler, monitored, wakes, scheduled, full, profiled, counted] = race(
        51,
        [
            contender!(busy()),
            contender!(busy().measure().level(Basic)),
            contender!(future_profiler::FutureProfiler::<_, _, Silent>::new("label", busy())),
            contender!(FutureMonitor::new().instrument(busy())),
            contender!(busy().measure().level(Wakes)),
            contender!(monitor.instrument(FutureMonitor::new().instrument(busy()))),
            contender!(busy().measure()),
            contender!(busy().profile("label")),
            contender!(busy().measure().level(Basic).probe(PerfProbe::new(PerfEvent::TaskClock))),
        ],
    );
    println!("a bare poll takes {bare:.0} ns; added to that:");
    let rows = [
        ("ours, Basic", basic, None),
        ("future-profiler", profiler, Some(basic)),
        ("FutureMonitor, no scheduling delay", monitored, Some(basic)),
        ("ours, Wakes", wakes, None),
        ("FutureMonitor in a TaskMonitor", scheduled, Some(wakes)),
        ("ours, Full", full, None),
        ("ours, Full, profile", profiled, None),
        ("ours, Basic with a perf probe", counted, None),
    ];
    for (name, nanos, ours) in rows {
        let ratio =
            ours.map(|ours| format!("   ours is {:.2} of it", (ours - bare) / (nanos - bare))).unwrap_or_default();
        println!("{name:36}{:6.0} ns{ratio}", nanos - bare);
    }
    Ok(())
}
