//! Plants long polls among millions of short ones, and checks each against the program's own clock.
//!
//! The argument is the threshold in milliseconds, 10 by default.

use anyhow::{Result, ensure};
use benchmarks::{PLANTED_LINES, median, ms, new_runtime, planted_sleep, planted_spin, sits_at};
use pollcatch_analysis::PollExt;
use pollcatch_analysis::frames::{culprit, with_place};
use pollcatch_stacks::Stack;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};
use tokio::task::{LocalSet, yield_now};

const KINDS: [&str; 5] = ["planted_sleep", "planted_spin", "planted_mutex", "planted_pipe", "planted_socket"];
const EACH: usize = 170;

struct Planted {
    kind: usize,
    thread: u64,
    middle_unix_ns: i64,
    length: Duration,
}

const LINES: [u32; 5] = [PLANTED_LINES[0], PLANTED_LINES[1], line!() + 3, line!() + 7, line!() + 11];

fn planted_mutex(mutex: &Mutex<()>) {
    drop(mutex.lock());
}

fn planted_pipe(pipe: &mut std::io::PipeReader) -> Result<()> {
    Ok(pipe.read_exact(&mut [0])?)
}

fn planted_socket(socket: &mut TcpStream) -> Result<()> {
    Ok(socket.read_exact(&mut [0])?)
}

/// Blocks once. Another thread ends the wait, a set time after it has begun.
async fn plant(index: usize, threshold: Duration, is_idle: bool) -> Result<Planted> {
    let tenths = [11, 11, 13, 11, 15, 11, 25];
    let (kind, length) = (index % 5, threshold * tenths[index % 7] / 10);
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
    if is_idle {
        tokio::time::sleep(ms(2)).await;
    }

    let start = Instant::now();
    // SAFETY: it has no preconditions.
    let (thread, since_epoch) = (unsafe { libc::gettid() } as u64, SystemTime::UNIX_EPOCH.elapsed()?);
    begin.send(())?;
    match kind {
        0 => planted_sleep(length),
        1 => planted_spin(length),
        2 => planted_mutex(&mutex),
        3 => planted_pipe(&mut pipe)?,
        _ => planted_socket(&mut socket)?,
    }
    let length = start.elapsed();
    // So that closing the descriptors is no part of this poll.
    tokio::time::sleep(ms(1)).await;
    Ok(Planted { kind, thread, middle_unix_ns: (since_epoch + length / 2).as_nanos() as i64, length })
}

async fn plant_many(threshold: Duration, is_idle: bool) -> Result<Vec<Planted>> {
    let mut planted = Vec::new();
    for index in 0..EACH {
        planted.push(plant(index, threshold, is_idle).await?);
    }
    Ok(planted)
}

/// Sleeps or spins for just over the threshold.
fn plant_at_once(index: usize, threshold: Duration) -> Result<Planted> {
    let (kind, start) = (index % 2, Instant::now());
    // SAFETY: it has no preconditions.
    let (thread, since_epoch) = (unsafe { libc::gettid() } as u64, SystemTime::UNIX_EPOCH.elapsed()?);
    if kind == 0 {
        planted_sleep(threshold * 11 / 10)
    } else {
        planted_spin(threshold * 11 / 10)
    }
    let length = start.elapsed();
    Ok(Planted { kind, thread, middle_unix_ns: (since_epoch + length / 2).as_nanos() as i64, length })
}

async fn back_to_back(threshold: Duration) -> Result<Vec<Planted>> {
    let mut planted = Vec::with_capacity(EACH);
    for index in 0..EACH {
        planted.push(plant_at_once(index, threshold)?);
        yield_now().await;
    }
    Ok(planted)
}

/// Each of a pair is a task of its own, and the worker runs the second straight after the first.
async fn in_lifo_slots(threshold: Duration) -> Result<Vec<Planted>> {
    let mut planted = Vec::new();
    for pair in 0..EACH / 2 {
        let second = async move { plant_at_once(pair / 2, threshold) };
        let (first, second) =
            tokio::spawn(async move { (plant_at_once(pair, threshold), tokio::spawn(second)) }).await?;
        planted.extend([first?, second.await??]);
    }
    Ok(planted)
}

fn run(place: &str, threshold: Duration, is_idle: bool) -> Result<Vec<Planted>> {
    let (runtime, busy) = (
        new_runtime(if ["current-thread", "LocalSet"].contains(&place) { 0 } else { 2 })?,
        Arc::new(AtomicBool::new(!is_idle)),
    );
    for _ in 0..2 * runtime.metrics().num_workers() {
        let busy = Arc::clone(&busy);
        runtime.spawn(async move {
            while busy.load(Relaxed) {
                yield_now().await;
            }
        });
    }
    let (local, work) = (LocalSet::new(), plant_many(threshold, is_idle));
    let planted = match place {
        "back to back" => runtime.block_on(runtime.spawn(back_to_back(threshold))),
        "LIFO slot" => runtime.block_on(runtime.spawn(in_lifo_slots(threshold))),
        "LocalSet" => local.block_on(&runtime, local.spawn_local(work)),
        _ => runtime.block_on(runtime.spawn(work)),
    };
    busy.store(false, Relaxed);
    planted?
}

fn main() -> Result<()> {
    let threshold = ms(std::env::args().nth(1).map_or(Ok(10), |millis| millis.parse())?);
    let (mut all, mut all_right) = (0, 0);
    println!("{:26}planted  listed once  right line  error in length: median, worst", "");
    for (place, is_idle) in ["multi-thread", "current-thread", "LocalSet", "back to back", "LIFO slot"]
        .into_iter()
        .flat_map(|place| [(place, true), (place, false)])
    {
        let dir = tempfile::tempdir()?;
        let catcher = pollcatch::Catcher::builder(dir.path().join("planted.jfr")).threshold(threshold).start()?;
        let planted = run(place, threshold, is_idle)?;
        catcher.stop()?;

        let (polls, mut right, mut errors) = (benchmarks::analyse(dir.path())?.polls, 0, Vec::new());
        for truth in &planted {
            let is_it = |poll: &&pollcatch_format::Poll| {
                poll.thread_id == truth.thread
                    && (poll.start_unix_ns..poll.end_unix_ns()).contains(&truth.middle_unix_ns)
            };
            let (kind, length) = (KINDS[truth.kind], truth.length);
            let [poll] = polls.iter().filter(is_it).collect::<Vec<_>>()[..] else {
                eprintln!("  {kind} of {length:.1?} is not listed once");
                continue;
            };
            let holds = |other: &&Planted| {
                other.thread == truth.thread && (poll.start_unix_ns..poll.end_unix_ns()).contains(&other.middle_unix_ns)
            };
            ensure!(planted.iter().filter(holds).count() == 1, "a listed poll spans two planted ones");
            errors.push((poll.duration_ns as f64 / length.as_nanos() as f64 - 1.0).abs() * 100.0);
            if sits_at(poll, kind, LINES[truth.kind]) {
                right += 1;
            } else {
                let place =
                    |(stack, nanos): (Stack, u64)| (culprit(&stack, &[]).map(|(at, _)| with_place(&stack[at])), nanos);
                let found: Vec<_> = poll.blame().stacks().into_iter().map(place).collect();
                eprintln!("  {kind} of {length:.1?} lacks its line, and has {found:?}");
            }
        }
        ensure!(!errors.is_empty(), "nothing was listed");
        let (load, once, worst) =
            (if is_idle { "idle" } else { "saturated" }, errors.len(), errors.iter().copied().fold(0.0, f64::max));
        println!("{place:16}{load:10}{EACH:7}{once:13}{right:12}  {:.2}%, {worst:.2}%", median(errors));
        (all, all_right) = (all + EACH, all_right + right);
    }
    println!("{:.1}% have the right line", all_right as f64 * 100.0 / all as f64);
    Ok(())
}
