//! Writes `old.jfr` and `new.jfr` for the browser tests. They have a cause of each kind of change, each under a span.

use pollcatch::{Catcher, FutureExt, SpanLayer};
use std::task::{Context, Waker};
use std::thread::sleep;
use std::time::Duration;
use tracing_subscriber::prelude::*;

/// A function, how often it is called, and the milliseconds that it takes.
type Load = (fn(Duration), u32, u64);

const PERIOD: Duration = Duration::from_millis(200);

fn steady(length: Duration) {
    sleep(length);
}

fn mended(length: Duration) {
    sleep(length);
}

fn added(length: Duration) {
    sleep(length);
}

fn grown(length: Duration) {
    sleep(length);
}

fn shrunk(length: Duration) {
    sleep(length);
}

fn cpu_time() -> Duration {
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(counts.split(' ').next().unwrap().parse().unwrap())
}

/// It counts CPU time, so that a busy machine cannot leave it too little to be at fault.
fn stray(length: Duration) {
    let start = cpu_time();
    while cpu_time() - start < length {
        for _ in 0..1_000_000 {}
    }
}

fn serve((call, times, millis): Load) {
    let length = Duration::from_millis(millis);
    for request_id in 0..times {
        let request = async { tracing::info_span!("request", request_id).in_scope(|| call(length)) };
        let _ = std::pin::pin!(request.catch_polls("")).poll(&mut Context::from_waker(Waker::noop()));
        sleep(PERIOD - length);
    }
}

fn record(path: &str, loads: &[Load]) -> Result<(), pollcatch::Error> {
    let catcher = Catcher::builder(path).start()?;
    std::thread::scope(|scope| loads.iter().for_each(|&load| _ = scope.spawn(move || serve(load))));
    catcher.stop()
}

fn main() -> Result<(), pollcatch::Error> {
    tracing_subscriber::registry().with(SpanLayer::new(["request_id"])).init();
    record("old.jfr", &[(steady, 16, 80), (mended, 16, 80), (grown, 16, 50), (shrunk, 16, 180)])?;
    record("new.jfr", &[(steady, 16, 80), (added, 16, 80), (grown, 16, 180), (shrunk, 16, 50), (stray, 1, 60)])
}
