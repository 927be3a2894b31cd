//! How true the profile of waiting is, and how well `check --baseline` tells a slower await. Its argument is the decoder.

use anyhow::{Context, Result, ensure};
use benchmarks::{analyse, ms, new_runtime};
use pollcatch::FutureExt;
use pollcatch_analysis::waits::Waits;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, Semaphore, mpsc, oneshot};
use tokio::time::sleep;

const KINDS: [&str; 9] = ["timer", "io", "message", "reply", "lock", "permit", "room", "task", "job"];
const LENGTHS_MS: [u64; 8] = [2, 3, 5, 10, 20, 50, 100, 500];
const REPEATS: usize = 4;
/// Each ordered pair of these runs is compared.
const RUNS: usize = 15;
const SLOWER_RUNS: usize = 3;

/// Runs `work` on another thread, once this time has passed.
fn later(length: Duration, work: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        std::thread::sleep(length);
        work();
    });
}

/// The program's own clock around one await, which has the label.
async fn timed(label: &'static str, wait: impl Future) -> Duration {
    let timed = async {
        let start = Instant::now();
        wait.await;
        start.elapsed()
    };
    timed.catch_polls(label).await
}

async fn wait_for(kind: &str, length: Duration, label: &'static str) -> Result<Duration> {
    let (sender, mut receiver) = mpsc::channel(1);
    Ok(match kind {
        "timer" => timed(label, sleep(length)).await,
        "io" => {
            let (ours, mut theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            later(length, move || _ = theirs.write(&[1]));
            timed(label, tokio::net::UnixStream::from_std(ours)?.read_u8()).await
        }
        "message" => {
            later(length, move || drop(sender));
            timed(label, receiver.recv()).await
        }
        "reply" => {
            let (sender, reply) = oneshot::channel();
            later(length, move || _ = sender.send(()));
            timed(label, reply).await
        }
        "lock" => {
            let lock = Arc::new(Mutex::new(()));
            let guard = Arc::clone(&lock).try_lock_owned()?;
            later(length, move || drop(guard));
            timed(label, lock.lock()).await
        }
        "permit" => {
            let limit = Arc::new(Semaphore::new(1));
            let permit = Arc::clone(&limit).try_acquire_owned()?;
            later(length, move || drop(permit));
            timed(label, limit.acquire()).await
        }
        "room" => {
            sender.try_send(())?;
            later(length, move || _ = receiver.try_recv());
            timed(label, sender.send(())).await
        }
        "task" => timed(label, tokio::spawn(sleep(length))).await,
        _ => timed(label, tokio::task::spawn_blocking(move || std::thread::sleep(length))).await,
    })
}

fn planted(dir: &Path) -> Result<()> {
    let (catcher, runtime) = (pollcatch::Catcher::builder(dir.join("a.jfr")).start()?, new_runtime(2)?);
    let label = |kind: &str, millis: u64| pollcatch::intern_label(&format!("{kind} {millis}"));
    let mut clocks = [[0.0; LENGTHS_MS.len()]; KINDS.len()];
    for (kind, clocks) in KINDS.into_iter().zip(&mut clocks) {
        for (millis, clock) in LENGTHS_MS.into_iter().zip(clocks) {
            for _ in 0..REPEATS {
                *clock += runtime.block_on(runtime.spawn(wait_for(kind, ms(millis), label(kind, millis))))??.as_nanos()
                    as f64;
            }
        }
    }
    catcher.stop()?;
    let mut waits = Waits::default();
    for snapshot in analyse(dir)?.snapshots {
        waits.add(snapshot);
    }
    let totals: Vec<_> = waits.awaits().into_iter().filter(|total| total.is_in_request).collect();
    let counted: u64 = totals.iter().map(|total| total.count()).sum();
    println!(
        "{counted} of {} waits were counted. Errors, for each of {LENGTHS_MS:?} ms and in all:",
        KINDS.len() * LENGTHS_MS.len() * REPEATS
    );
    let by_label: Vec<_> = totals.iter().flat_map(|total| total.labels.ranked()).collect();
    for (kind, clocks) in KINDS.into_iter().zip(clocks) {
        let recorded = LENGTHS_MS.map(|millis| {
            by_label
                .iter()
                .filter(|(its, _)| **its == *label(kind, millis))
                .map(|&(_, nanos)| nanos as f64)
                .sum::<f64>()
        });
        print!("{kind:8}");
        for (recorded, clock) in recorded.into_iter().zip(clocks).chain([(recorded.iter().sum(), clocks.iter().sum())])
        {
            print!("{:+8.2}%", (recorded / clock - 1.0) * 100.0);
        }
        println!();
    }
    Ok(())
}

async fn price(number: u64, slow_ms: u64) {
    sleep(ms(if number.is_multiple_of(20) { slow_ms } else { 2 })).await;
}

/// Records 1,000 requests, of which one in twenty is slow.
fn record_service(file: PathBuf, slow_ms: u64) -> Result<PathBuf> {
    let catcher = pollcatch::Catcher::builder(&file).start()?;
    new_runtime(2)?.block_on(async {
        for number in 0..1000 {
            tokio::spawn(price(number, slow_ms).catch_polls("GET /price"));
            sleep(ms(1)).await;
        }
        sleep(ms(2 * slow_ms)).await;
    });
    catcher.stop()?;
    Ok(file)
}

fn baselines(decoder: &str, dir: &Path) -> Result<()> {
    let record = |run: usize| record_service(dir.join(format!("run-{run}.jfr")), if run < RUNS { 20 } else { 40 });
    let files: Vec<PathBuf> = (0..RUNS + SLOWER_RUNS).map(record).collect::<Result<_>>()?;
    let (mut false_failures, mut caught) = (0, 0);
    for (run, new) in files.iter().enumerate() {
        for old in files[..RUNS].iter().filter(|old| *old != new) {
            let status = Command::new(decoder).arg("check").arg(new).arg("--baseline").arg(old).output()?.status.code();
            ensure!(matches!(status, Some(0 | 3)), "check could not judge {new:?}");
            *if run < RUNS { &mut false_failures } else { &mut caught } += usize::from(status == Some(3));
        }
    }
    println!("--baseline failed {false_failures} of {} pairs of like runs", RUNS * (RUNS - 1));
    println!("--baseline caught {caught} of {} doublings of p99", RUNS * SLOWER_RUNS);
    Ok(())
}

fn main() -> Result<()> {
    let decoder = std::env::args().nth(1).context("give the path of the decoder")?;
    planted(tempfile::tempdir()?.path())?;
    baselines(&decoder, tempfile::tempdir()?.path())
}
