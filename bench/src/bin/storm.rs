//! 512 workers, all in polls of 12 ms with four causes. Then `report` on the recording, and on one ten times as long.
//! The argument is the decoder.

use anyhow::{Context, Result, ensure};
use benchmarks::{measure, ms, new_runtime, our_usage};
use pollcatch_analysis::causes::rank;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const WORKERS: usize = 512;

async fn block(cause: usize, polls: u64) {
    for _ in 0..polls {
        match cause {
            0 => read_config(),
            1 => query_orders(),
            2 => render_invoice(),
            _ => send_mail(),
        }
        // The timer spreads the tasks over the workers. It may be due at once, so it does not always end the poll.
        tokio::time::sleep(ms(0)).await;
        tokio::task::yield_now().await;
    }
}

fn read_config() {
    std::thread::sleep(ms(12));
}

fn query_orders() {
    std::thread::park_timeout(ms(12));
}

fn render_invoice() {
    let (_sender, receiver) = std::sync::mpsc::channel::<()>();
    let _ = receiver.recv_timeout(ms(12));
}

fn send_mail() {
    let (mutex, condition) = (std::sync::Mutex::new(()), std::sync::Condvar::new());
    drop(mutex.lock().map(|guard| condition.wait_timeout(guard, ms(12))));
}

fn storm(dir: &Path, polls_each: u64) -> Result<()> {
    let rotation = asprof::Rotation::new().budget(4 << 30);
    let catcher = pollcatch::Catcher::builder(dir.join("storm.jfr")).rotation(rotation).start()?;
    let (runtime, start) = (new_runtime(WORKERS)?, Instant::now());
    let tasks: Vec<_> = (0..WORKERS).map(|task| runtime.spawn(block(task % 4, polls_each))).collect();
    tasks.into_iter().try_for_each(|task| runtime.block_on(task))?;
    let (seconds, cpu) = (start.elapsed().as_secs_f64(), our_usage()?.0.as_secs_f64());
    catcher.flush()?;
    let (counters, status) = (catcher.counters(), std::fs::read_to_string("/proc/self/status")?);
    catcher.stop()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?.trim();
    println!(
        "{} planted in {seconds:.0} s: {} counted, {} excused, {} lost; our threads took {:.0}% of a core; the process peaked at {peak}",
        polls_each * WORKERS as u64,
        counters.long_polls,
        counters.excused,
        counters.lost,
        cpu * 100.0 / seconds
    );
    if counters.long_polls < 1_000_000 {
        for cause in rank(&benchmarks::analyse(dir)?.polls, &[]).causes.iter().take(6) {
            println!("  {}: {} polls, {} samples", cause.key.title(), cause.lengths.count, cause.samples);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [dir, polls_each] = &arguments[..] {
        return storm(dir.as_ref(), polls_each.parse()?);
    }
    let decoder = arguments.first().context("usage: storm PATH-OF-THE-DECODER")?;
    for polls_each in ["633", "6330"] {
        let dir = tempfile::tempdir()?;
        // In a process of its own, since a child's peak memory starts from its parent's.
        ensure!(Command::new(std::env::current_exe()?).arg(dir.path()).arg(polls_each).status()?.success());
        let (seconds, megabytes) = measure(Command::new(decoder).arg("report").arg(dir.path()));
        println!("  report: {seconds:.1} s in {megabytes:.0} MB");
    }
    Ok(())
}
