//! Side by side: no profiler, pollcatch, async-profiler-agent's hooks, dial9 and console-subscriber.
//!
//! Each job gets a fresh process. console-subscriber needs a build of its own, since it has Tokio trace everything.
//! One argument runs one part: `polls`, `requests`, `instructions` or `catching`.

mod requests;
mod workloads;

use anyhow::{Result, bail, ensure};
use axum::Router;
use axum::routing::get;
use benchmarks::{PLANTED_LINES, ms, pin_to, planted_spin, sits_at, sits_in, this_program, yields};
use dial9::analysis::{TraceReader, analysis_events::Dial9Event};
use dial9::{Dial9HandleTokioExt, RecorderPerfExt, TokioAttachOptions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use tokio::runtime::{Builder, Runtime};

const PLANTED: usize = 200;

/// Runs the job on a runtime with this many workers, under the tool, which writes in `dir`.
fn under(tool: &str, dir: &Path, workers: usize, with_io: bool, job: impl FnOnce(Runtime) -> Result<()>) -> Result<()> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(workers);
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
        "reads" => under(tool, dir.path(), 1, true, timed_reads),
        "polls" => {
            pin_to(0);
            under(tool, dir.path(), 1, false, |runtime| workloads::answer(&runtime, &workloads::ONE_WORKER))
        }
        "primitives" => {
            under(tool, dir.path(), 2, false, |runtime| workloads::answer(&runtime, &workloads::TWO_WORKERS))
        }
        "serve" => {
            // The service and all of its tool's threads share one core, and the load has another.
            pin_to(0);
            let router = shop::labelled(Router::new().route("/health", get(async || "ok")));
            under(tool, &std::env::current_dir()?, 1, true, |runtime| benchmarks::serve(&runtime, router))
        }
        _ => {
            under(tool, dir.path(), 1, true, plant)?;
            println!("{:?}", found(tool, dir.path())?);
            Ok(())
        }
    }
}

/// The commands that run a job under each tool.
struct Tools {
    names: Vec<&'static str>,
    library: tempfile::TempDir,
}

impl Tools {
    fn command(&self, tool: &str, job: &str) -> Result<Command> {
        let mut command = match std::env::var_os("CONSOLE_PEERS").filter(|_| tool == "console") {
            Some(program) => Command::new(program),
            None => this_program(self.library.path())?,
        };
        command.args([tool, job]);
        Ok(command)
    }

    fn output(&self, tool: &str, job: &str) -> Result<String> {
        let output = self.command(tool, job)?.stderr(std::process::Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{tool} failed at {job}");
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }
}

fn main() -> Result<()> {
    let part = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [tool, job] => return run_job(tool, job),
        [part] => Some(part.clone()),
        _ => None,
    };
    let mut tools = Tools { names: vec!["none", "pollcatch", "agent", "dial9"], library: tempfile::tempdir()? };
    tools.names.extend(std::env::var_os("CONSOLE_PEERS").map(|_| "console"));
    let is_wanted = |name: &str| part.as_ref().is_none_or(|part| part == name);
    if is_wanted("polls") {
        workloads::compare(&tools, "polls", &workloads::ONE_WORKER)?;
        workloads::compare(&tools, "primitives", &workloads::TWO_WORKERS)?;
    }
    if is_wanted("requests") {
        requests::compare(&tools)?;
    }
    if is_wanted("instructions") {
        requests::count_instructions(&tools)?;
    }
    if is_wanted("catching") {
        println!("[function, line] for {} sleeps and as many spins; reads broken, of {PLANTED}", PLANTED / 2);
        for tool in &tools.names {
            println!("{tool:10}{}; {}", tools.output(tool, "plant")?, tools.output(tool, "reads")?);
        }
    }
    Ok(())
}
