//! What a million parked tasks cost in memory, and whether a snapshot of them delays a worker.

use anyhow::{Context, Result};
use benchmarks::{ms, this_program};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

const TASKS: u64 = 1_000_000;

fn resident_bytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}

/// The longest time between two polls of a task that only yields.
async fn longest_gap(length: Duration) -> Duration {
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < length {
        let before = Instant::now();
        tokio::task::yield_now().await;
        longest = longest.max(before.elapsed());
    }
    longest
}

fn contend(name: &str) -> Result<()> {
    let (dir, start) = (tempfile::tempdir()?, Instant::now());
    let catcher =
        (name != "bare").then(|| pollcatch::Catcher::builder(dir.path().join("a.jfr")).start()).transpose()?;
    print!("{name:12}started in {:.1?}; bytes a task, in each generation:", start.elapsed());
    let (runtime, mut before) = (benchmarks::new_runtime(1)?, None);
    for generation in 0..3 {
        let gate = Arc::new(Semaphore::new(0));
        let park = |tasks: u64| -> Result<u64> {
            let gates = (0..tasks).map(|_| Arc::clone(&gate));
            gates.for_each(|gate| drop(runtime.spawn(async move { gate.acquire().await.is_ok() })));
            runtime.block_on(runtime.spawn(async {}))?;
            std::thread::sleep(ms(1500));
            resident_bytes()
        };
        // The first task brings what is paid once, such as the index of lines.
        let before = *before.get_or_insert(park(1)?);
        print!(" {}", (park(TASKS)? - before) / TASKS);
        if generation == 2 {
            let (gap, start) = (runtime.spawn(longest_gap(ms(2000))), Instant::now());
            let parked = catcher.as_ref().and_then(|_| pollcatch::tasks().parked()).unwrap_or(0);
            println!("; listed {parked} in {:.1?}; longest gap {:.1?}", start.elapsed(), runtime.block_on(gap)?);
        }
        gate.close();
        while runtime.metrics().num_alive_tasks() > 0 {
            std::thread::sleep(ms(10));
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Some(name) = std::env::args().nth(1) {
        return contend(&name);
    }
    let library = tempfile::tempdir()?;
    for (name, tasks) in [("bare", "on"), ("no tables", "off"), ("everything", "on")] {
        this_program(library.path())?.arg(name).env("POLLCATCH_TASKS", tasks).status()?;
    }
    Ok(())
}
