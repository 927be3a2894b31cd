//! Side by side: no profiler, pollcatch, async-profiler-agent's hooks, dial9 and console-subscriber.
//!
//! Each job gets a fresh process. console-subscriber needs a build of its own, since it has Tokio trace everything.

use anyhow::{Context, Result, bail, ensure};
use benchmarks::{
    PLANTED_LINES, Server, median, ms, pin_to, planted_spin, sits_at, sits_in, this_program, wrk, yields,
};
use dial9::analysis::{TraceReader, analysis_events::Dial9Event};
use dial9::{Dial9HandleTokioExt, RecorderPerfExt, TokioAttachOptions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use tokio::runtime::{Builder, Runtime};

const TOOLS: [&str; 5] = ["none", "pollcatch", "agent", "dial9", "console"];
const PLANTED: usize = 200;
const LOAD_SECONDS: u64 = 2;

/// Runs the job on a runtime with one worker, under the tool, which writes in `dir`.
fn under(tool: &str, dir: &Path, with_io: bool, job: impl FnOnce(Runtime) -> Result<()>) -> Result<()> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1);
    // With a driver, every `yield_now` would make a system call.
    if with_io {
        builder.enable_all();
    }
    match tool {
        "none" => job(builder.build()?)?,
        "pollcatch" => {
            let catcher = pollcatch::Catcher::builder(dir.join("ours.jfr")).start()?;
            job(builder.build()?)?;
            catcher.stop()?;
        }
        "agent" => {
            let recording = benchmarks::start_agent(&mut builder, dir)?;
            job(builder.build()?)?;
            recording.stop()?;
        }
        #[cfg(feature = "console")]
        "console" => {
            console_subscriber::ConsoleLayer::builder().server_addr(([127, 0, 0, 1], 0)).init();
            job(builder.build()?)?;
        }
        "dial9" => {
            let writer = dial9::DiskBuffer::builder().base_path(dir).max_total_size(4 << 30).build()?;
            let recorder = dial9::recorder(writer)
                .with_cpu_profiling(Default::default())
                .with_sched_events(Default::default())
                .build();
            job(recorder
                .handle()
                .attach_tokio_runtime(builder, TokioAttachOptions::builder().task_tracking_enabled(true).build())?)?;
            recorder.graceful_shutdown(ms(60_000));
        }
        _ => bail!("unknown tool {tool}"),
    }
    Ok(())
}

fn time_yields(runtime: Runtime) -> Result<()> {
    // Long stretches, so that a tool's background work falls inside them.
    let rounds = (0..5).map(|_| runtime.block_on(runtime.spawn(yields(500_000))));
    println!("{}", median(rounds.collect::<Result<_, _>>()?));
    Ok(())
}

const SLEEP_LINE: u32 = line!() + 4;

/// A plain function would end in a tail call, which leaves the peers no frame to find.
async fn planted_sleep() {
    std::thread::sleep(ms(20));
}

fn plant(runtime: Runtime) -> Result<()> {
    for index in 0..PLANTED {
        runtime.block_on(runtime.spawn(async move {
            yields(2000).await;
            if index.is_multiple_of(2) { planted_sleep().await } else { planted_spin(ms(20)) }
        }))?;
    }
    Ok(())
}

/// Reads replies that take 20 ms, with a timeout, and prints how many of the reads fail.
fn timed_reads(runtime: Runtime) -> Result<()> {
    let (listener, mut failed) = (TcpListener::bind("127.0.0.1:0")?, 0);
    for _ in 0..PLANTED {
        let (mut client, mut server) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
        client.set_read_timeout(Some(ms(5000)))?;
        let read = runtime.spawn(async move { client.read(&mut [0]).is_err() });
        std::thread::sleep(ms(20));
        let _ = server.write(&[0]);
        failed += usize::from(runtime.block_on(read)?);
    }
    println!("{failed}");
    Ok(())
}

/// How many sleeps and spins have a long poll with the planted function in a stack, and how many with its line.
fn found(tool: &str, dir: &Path) -> Result<[[usize; 2]; 2]> {
    let functions = [("planted_sleep", SLEEP_LINE), ("planted_spin", PLANTED_LINES[1])];
    if tool != "dial9" {
        let polls = benchmarks::analyse(dir)?.polls;
        return Ok(functions.map(|(function, line)| {
            let long = || polls.iter().filter(|poll| poll.duration_ns > 10_000_000);
            [
                long().filter(|poll| sits_in(poll, function)).count(),
                long().filter(|poll| sits_at(poll, function, line)).count(),
            ]
        }));
    }
    let (mut starts, mut ends, mut samples) = (Vec::new(), Vec::new(), Vec::new());
    for file in benchmarks::files_in(dir)?.iter().filter(|file| file.to_string_lossy().contains(".bin")) {
        for event in TraceReader::new(&file.to_string_lossy())?.all_events {
            match event {
                Dial9Event::PollStartEvent(event) => starts.push(event.timestamp_ns),
                Dial9Event::PollEndEvent(event) => ends.push(event.timestamp_ns),
                Dial9Event::CpuSampleEvent(event) => samples.push(event),
                _ => {}
            }
        }
    }
    starts.sort_unstable();
    ends.sort_unstable();
    let long: Vec<_> = starts
        .iter()
        .zip(&ends)
        .map(|(&start, &end)| start..end)
        .filter(|poll| poll.end > poll.start + 10_000_000)
        .collect();
    ensure!(long.len() >= PLANTED, "dial9's trace was misread");
    // The addresses are this process's own.
    let is_in = |address: u64, function: &str, line: Option<u32>| {
        let mut found = false;
        backtrace::resolve(address as *mut _, |symbol| {
            found |= symbol.name().is_some_and(|name| name.to_string().contains(function))
                && line.is_none_or(|line| symbol.lineno() == Some(line))
        });
        found
    };
    let count = |function: &str, line: Option<u32>| {
        let hits: Vec<u64> = samples
            .iter()
            .filter(|sample| sample.callchain.iter().any(|&address| is_in(address, function, line)))
            .map(|sample| sample.timestamp_ns)
            .collect();
        long.iter().filter(|poll| hits.iter().any(|hit| poll.contains(hit))).count()
    };
    Ok(functions.map(|(function, line)| [count(function, None), count(function, Some(line))]))
}

fn run_job(tool: &str, job: &str) -> Result<()> {
    let dir = tempfile::tempdir()?;
    match job {
        "yield" => under(tool, dir.path(), false, time_yields)?,
        "reads" => under(tool, dir.path(), true, timed_reads)?,
        "serve" => {
            // The service and all of its tool's threads share one core, and wrk has another.
            pin_to(0);
            let router = shop::router()?;
            under(tool, dir.path(), true, |runtime| benchmarks::serve(&runtime, router))?;
            println!("{}", benchmarks::bytes_in(dir.path())?);
        }
        _ => {
            under(tool, dir.path(), true, plant)?;
            println!("{:?}", found(tool, dir.path())?);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let rounds: usize = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [tool, job] => return run_job(tool, job),
        [rounds] => rounds.parse()?,
        _ => 21,
    };
    let library = tempfile::tempdir()?;
    let console = std::env::var_os("CONSOLE_PEERS")
        .context("set CONSOLE_PEERS to this program, built with the feature `console`")?;
    let program =
        |tool: &str| if tool == "console" { Ok(Command::new(&console)) } else { this_program(library.path()) };
    let output = |tool: &str, job: &str| -> Result<String> {
        let output = program(tool)?.args([tool, job]).stderr(std::process::Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{tool} failed at {job}");
        Ok(String::from_utf8(output.stdout)?.trim().into())
    };
    // For each tool and round: nanoseconds a yield, requests a second, p99, and bytes.
    let mut results: [Vec<[f64; 4]>; TOOLS.len()] = Default::default();
    for round in 0..rounds {
        for index in (0..TOOLS.len()).map(|turn| (turn + round) % TOOLS.len()) {
            let nanos = output(TOOLS[index], "yield")?.parse()?;
            let server = Server::start(program(TOOLS[index])?.args([TOOLS[index], "serve"]))?;
            let url = format!("{}/health", server.url);
            let load = std::thread::spawn(move || {
                pin_to(1);
                // Each tool first looks up names, or opens files, once.
                wrk(&url, 32, LOAD_SECONDS).and_then(|_| wrk(&url, 32, LOAD_SECONDS))
            });
            let load = load.join().expect("wrk's thread does not panic")?;
            results[index].push([nanos, load.per_second, load.p99_us, server.stop()?.trim().parse()?]);
        }
    }
    println!(
        "{:10}{:>9}{:>9}{:>10}{:>17}{:>9}{:>12}  [function, line] for {} sleeps and as many spins; reads broken, of {PLANTED}",
        "",
        "yield ns",
        "added",
        "req/s",
        "vs none",
        "p99 us",
        "bytes",
        PLANTED / 2
    );
    for (tool, result) in TOOLS.iter().zip(&results) {
        let [nanos, per_second, p99, bytes] =
            [0, 1, 2, 3].map(|column| median(result.iter().map(|round| round[column]).collect()));
        let paired = || result.iter().zip(&results[0]);
        let added = median(paired().map(|(round, none)| round[0] - none[0]).collect());
        let changes: Vec<f64> = paired().map(|(round, none)| (round[1] / none[1] - 1.0) * 100.0).collect();
        let mean = changes.iter().sum::<f64>() / rounds as f64;
        // Two standard errors.
        let error = 2.0
            * (changes.iter().map(|change| (change - mean).powi(2)).sum::<f64>() / (rounds * (rounds - 1)) as f64)
                .sqrt();
        let change = format!("{mean:+.1}% ± {error:.1}%");
        println!(
            "{tool:10}{nanos:9.0}{added:9.0}{per_second:10.0}{change:>17}{p99:9.0}{bytes:12.0}  {}; {}",
            output(tool, "plant")?,
            output(tool, "reads")?
        );
    }
    Ok(())
}
