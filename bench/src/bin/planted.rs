//! Plants long polls among millions of short ones, and checks each against the program's own clock.

use anyhow::{Result, ensure};
use benchmarks::{ms, planted_sleep, planted_spin, sits_in};
use pollcatch::FutureExt;
use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};
use tokio::task::{LocalSet, yield_now};

const KINDS: [&str; 5] = ["planted_sleep", "planted_spin", "planted_mutex", "planted_pipe", "planted_socket"];
const EACH: usize = 170;

struct Planted {
    function: &'static str,
    thread: u64,
    middle_unix_ns: i64,
    length: Duration,
}

#[inline(never)]
fn planted_mutex(mutex: &Mutex<()>) {
    drop(black_box(mutex.lock()));
}

#[inline(never)]
fn planted_pipe(pipe: &mut std::io::PipeReader) -> Result<()> {
    Ok(black_box(pipe.read_exact(&mut [0]))?)
}

#[inline(never)]
fn planted_socket(socket: &mut TcpStream) -> Result<()> {
    Ok(black_box(socket.read_exact(&mut [0]))?)
}

/// Blocks once, for 12 ms or more. Another thread ends the wait, a set time after it has begun.
async fn plant(index: usize) -> Result<Planted> {
    let (function, length) = (KINDS[index % 5], ms([12, 12, 13, 12, 15, 12, 25][index % 7]));
    let (mut pipe, mut pipe_end) = std::io::pipe()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut socket, mut socket_end) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    let (mutex, (begin, begun), (ready, is_ready)) =
        (Arc::new(Mutex::new(())), mpsc::channel(), tokio::sync::oneshot::channel());
    let held = Arc::clone(&mutex);
    std::thread::spawn(move || {
        let _guard = held.lock();
        let _ = (ready.send(()), begun.recv());
        std::thread::sleep(length);
        let _ = (pipe_end.write(&[0]), socket_end.write(&[0]));
    });
    is_ready.await?;
    for _ in 0..500 {
        yield_now().await;
    }

    let start = Instant::now();
    // SAFETY: it has no preconditions.
    let (thread, since_epoch) = (unsafe { libc::gettid() } as u64, SystemTime::UNIX_EPOCH.elapsed()?);
    begin.send(())?;
    match index % 5 {
        0 => planted_sleep(length),
        1 => planted_spin(length),
        2 => planted_mutex(&mutex),
        3 => planted_pipe(&mut pipe)?,
        _ => planted_socket(&mut socket)?,
    }
    let length = start.elapsed();
    // So that closing the descriptors is no part of this poll.
    yield_now().await;
    Ok(Planted { function, thread, middle_unix_ns: (since_epoch + length / 2).as_nanos() as i64, length })
}

async fn plant_many() -> Result<Vec<Planted>> {
    let mut planted = Vec::new();
    for index in 0..EACH {
        planted.push(plant(index).await?);
    }
    Ok(planted)
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let catcher = pollcatch::Catcher::builder(dir.path().join("planted.jfr")).start()?;
    let mut planted = Vec::new();
    for saturated in [false, true] {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        pollcatch::instrument(&mut builder);
        let (runtime, busy) = (builder.build()?, Arc::new(AtomicBool::new(saturated)));
        for _ in 0..2 * runtime.metrics().num_workers() {
            let busy = Arc::clone(&busy);
            runtime.spawn(async move {
                while busy.load(Relaxed) {
                    yield_now().await;
                }
            });
        }
        planted.extend(runtime.block_on(runtime.spawn(plant_many()))??);
        planted.extend(runtime.block_on(plant_many().catch_polls("root"))?);
        let local = LocalSet::new();
        planted.extend(local.block_on(&runtime, local.spawn_local(plant_many().catch_polls("local")))??);
        busy.store(false, Relaxed);
    }
    catcher.stop()?;

    let findings = benchmarks::analyse(dir.path())?;
    let (mut once, mut right_length, mut right_stack, mut errors) = (0, 0, 0, Vec::new());
    for truth in &planted {
        let is_it = |poll: &&pollcatch_report::Poll| {
            poll.thread_id == truth.thread && (poll.start_unix_ns..poll.end_unix_ns()).contains(&truth.middle_unix_ns)
        };
        if let [poll] = findings.polls.iter().filter(is_it).collect::<Vec<_>>()[..] {
            let error = (poll.duration_ns as f64 / truth.length.as_nanos() as f64 - 1.0).abs();
            once += 1;
            right_length += usize::from(error <= 0.02);
            right_stack += usize::from(sits_in(poll, truth.function));
            errors.push(error * 100.0);
        }
    }
    let (all, worst) = (planted.len(), errors.iter().copied().fold(0.0, f64::max));
    println!(
        "async-profiler {}: {all} planted among {} polls; listed once {once}, within 2% {right_length} (median {:.2}%, worst {worst:.2}%), right stack {right_stack}",
        asprof::Profiler::load()?.version(),
        findings.coverage.polls_seen.total(),
        benchmarks::median(errors),
    );
    ensure!(once == all && right_length == all && right_stack * 1000 >= all * 995, "a target was missed");
    Ok(())
}
