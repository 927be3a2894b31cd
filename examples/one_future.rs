//! Shows where a request's time went, and writes `futures.jfr` for `pollcatch-decoder futures`.

use pollcatch::FutureExt;
use pollcatch::measure::PerfProbe;
use std::error::Error;
use std::time::{Duration, Instant};

#[inline(never)]
fn render() {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(8) {}
}

async fn request(upstream: Duration) {
    tokio::time::sleep(upstream).await;
    std::thread::sleep(Duration::from_millis(4));
    render();
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // Measuring needs no profiler.
    let ((), stats) = request(Duration::from_millis(20)).measure().probe(PerfProbe::instructions()).await;
    println!(
        "CPU {:.1?}, blocked {:.1?}, idle {:.1?}, queued {:.1?}",
        stats.cpu(),
        stats.blocked(),
        stats.idle(),
        stats.scheduled()
    );
    match stats.probes().get() {
        Ok(count) => println!("{count} instructions"),
        Err(reason) => println!("no instruction count: {reason}"),
    }

    let config = asprof::Config::new("futures.jfr").wall(Duration::from_millis(1));
    let recording = asprof::Profiler::load()?.start(&config)?;
    for upstream in [5, 10, 500].map(Duration::from_millis) {
        let profiled = request(upstream).profile("GET /page").on_report(|report| println!("{report}"));
        let _ = tokio::time::timeout(Duration::from_millis(100), profiled).await;
    }
    recording.stop()?;
    println!("\nNow try: cargo run --release -p pollcatch-decoder -- futures futures.jfr");
    Ok(())
}
