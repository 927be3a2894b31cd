//! What a `Catcher` costs a service that is idle, one that is healthy, and one with five long polls a second.

use anyhow::Result;
use benchmarks::{bytes_in, ms, new_runtime, our_usage, planted_sleep};
use std::path::Path;
use std::time::{Duration, Instant};

/// Prints our threads' use of the machine over this time.
fn watch(what: &str, seconds: u64) -> Result<()> {
    let (cpu, sleeps) = our_usage()?;
    std::thread::sleep(Duration::from_secs(seconds));
    let (cpu_after, sleeps_after) = our_usage()?;
    let (share, wakes) =
        ((cpu_after - cpu).as_secs_f64() * 100.0 / seconds as f64, (sleeps_after - sleeps) as f64 / seconds as f64);
    println!("{what:12}{share:.3}% of a core, {wakes:.1} wake-ups a second");
    Ok(())
}

/// The same, with the bytes that were written to this folder.
fn watch_a_minute(what: &str, dir: &Path) -> Result<()> {
    let before = bytes_in(dir)?;
    watch(what, 60)?;
    println!("{:12}{} KB", "", (bytes_in(dir)? - before) / 1000);
    Ok(())
}

/// The share of a core that it takes to wake every 8 ms, and do nothing.
fn percent_to_wake(seconds: u64) -> Result<f64> {
    (0..seconds * 125).for_each(|_| std::thread::park_timeout(ms(8)));
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(counts.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e7 / seconds as f64)
}

/// The share of a poll of 5 ms that short interruptions take. The timer's signal and its handler are among them.
fn interrupted() -> f64 {
    pollcatch::before_poll_hook();
    let (start, mut last, mut lost) = (Instant::now(), Instant::now(), Duration::ZERO);
    while last - start < ms(5) {
        let before = std::mem::replace(&mut last, Instant::now());
        lost += Some(last - before).filter(|gap| (1..100).contains(&gap.as_micros())).unwrap_or_default();
    }
    pollcatch::after_poll_hook();
    lost.as_secs_f64() / (last - start).as_secs_f64()
}

fn percent_interrupted() -> f64 {
    (0..400).map(|_| interrupted()).sum::<f64>() * 100.0 / 400.0
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let without = percent_interrupted();
    let catcher = pollcatch::Catcher::builder(dir.path().join("healthy.jfr")).start()?;
    println!("samples     {:.2}% of a running thread's time", percent_interrupted() - without);
    let runtime = new_runtime(2)?;
    std::thread::sleep(ms(3000));
    watch("idle", 10)?;

    let tick = || async {
        loop {
            tokio::time::sleep(ms(1)).await;
        }
    };
    (0..100).for_each(|_| drop(runtime.spawn(tick())));
    std::thread::sleep(ms(3000));
    let sleeper = std::thread::spawn(|| percent_to_wake(20));
    watch("healthy", 20)?;
    println!("{:12}{:.3}% for a thread that only wakes as often", "", sleeper.join().expect("it does not panic")?);
    std::thread::sleep(ms(30_000));
    watch_a_minute("later", dir.path())?;

    runtime.spawn(async {
        loop {
            planted_sleep(ms(20));
            tokio::time::sleep(ms(179)).await;
        }
    });
    watch_a_minute("long polls", dir.path())?;
    watch_a_minute("next minute", dir.path())?;
    Ok(catcher.stop()?)
}
