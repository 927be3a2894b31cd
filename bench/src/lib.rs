//! What the benchmarks share. `docs/performance.md` has their methods and results.

use anyhow::{Context, Result, ensure};
use pollcatch_analysis::PollExt;
use pollcatch_format::Poll;
use pollcatch_read::{Analysis, Findings};
use std::hint::black_box;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tokio::runtime::{Builder, Runtime};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The mean, and two standard errors of it.
pub fn mean_and_error(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (mean, 2.0 * (squares / (count * (count - 1.0))).sqrt())
}

/// The CPU time of all of a process's threads.
pub fn cpu_time(process_id: u32) -> Duration {
    // SAFETY: a zeroed time is valid, and each call writes only its output.
    unsafe {
        let (mut clock, mut time) = (0, std::mem::zeroed::<libc::timespec>());
        assert!(
            libc::clock_getcpuclockid(process_id as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
        );
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// Runs `work` this many times, and returns the nanoseconds for each.
#[inline(always)]
pub fn time(count: u32, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..count).for_each(|_| work());
    start.elapsed().as_nanos() as f64 / f64::from(count)
}

/// The median of each contender over rounds in which they take turns, so that drift touches all alike.
pub fn race<const N: usize>(rounds: usize, mut contenders: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(|_| contenders.each_mut().map(|run| run())).collect();
    std::array::from_fn(|index| median(rounds.iter().map(|round| round[index]).collect()))
}

/// Yields this many times, and returns the nanoseconds for each.
pub async fn yields(count: u32) -> f64 {
    let start = Instant::now();
    for _ in 0..count {
        tokio::task::yield_now().await;
    }
    start.elapsed().as_nanos() as f64 / f64::from(count)
}

/// This program again, with the library where async-profiler-agent looks for it, so that both load one copy.
pub fn this_program(library_dir: &Path) -> Result<Command> {
    let library = library_dir.join("libasyncProfiler.so");
    if !library.exists() {
        std::fs::copy(std::env::var_os("ASPROF_LIB").unwrap_or(env!("BUNDLED_LIBRARY").into()), &library)?;
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.env("ASPROF_LIB", library).env("LD_LIBRARY_PATH", library_dir);
    Ok(command)
}

/// The lines on which the next two functions block.
pub const PLANTED_LINES: [u32; 2] = [line!() + 3, line!() + 7];

pub fn planted_sleep(length: Duration) {
    std::thread::sleep(length);
}

pub fn planted_spin(length: Duration) {
    spin(length);
}

fn spin(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        (0..2000).for_each(|round| _ = black_box(round));
    }
}

/// A runtime with every driver, and this many workers. With 0, it is a current-thread runtime.
pub fn new_runtime(workers: usize) -> Result<Runtime> {
    let mut builder = if workers == 0 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    Ok(builder.worker_threads(workers.max(1)).enable_all().build()?)
}

/// The CPU time of the `Catcher`'s and the library's threads, and how often they have slept.
pub fn our_usage() -> Result<(Duration, u64)> {
    let (mut nanos, mut sleeps) = (0, 0);
    for task in std::fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        let read = |name: &str| std::fs::read_to_string(task.join(name)).unwrap_or_default();
        if ["pollcatch", "async-profiler", "asprof"].iter().any(|ours| read("comm").starts_with(ours)) {
            nanos += read("schedstat").split(' ').next().unwrap_or_default().parse::<u64>()?;
            let status = read("status");
            let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            sleeps += count.unwrap_or_default().trim().parse::<u64>()?;
        }
    }
    Ok((Duration::from_nanos(nanos), sleeps))
}

/// Runs a program, and returns its seconds and its peak resident megabytes. That peak starts from this process's own.
#[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
pub fn measure(command: &mut Command) -> (f64, f64) {
    let start = Instant::now();
    let process = command.stdout(Stdio::null()).spawn().expect("the program starts");
    // SAFETY: a zeroed `rusage` is valid, and both outputs are writable.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        libc::wait4(process.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0, "{command:?}");
    (start.elapsed().as_secs_f64(), usage.ru_maxrss as f64 * 1024.0 / 1e6)
}

pub fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() { files.extend(files_in(&path)?) } else { files.push(path) }
    }
    files.sort();
    Ok(files)
}

pub fn bytes_in(dir: &Path) -> Result<u64> {
    Ok(files_in(dir)?.iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum())
}

pub fn analyse(dir: &Path) -> Result<Findings> {
    let mut analysis = Analysis::default();
    for file in files_in(dir)? {
        let mut reader = asprof_jfr::Reader::new(std::fs::File::open(file)?);
        while let Some(chunk) = reader.next_chunk()? {
            analysis.add_chunk(&chunk)?;
        }
    }
    Ok(analysis.finish())
}

pub fn sits_in(poll: &Poll, function: &str) -> bool {
    poll.samples.iter().any(|sample| sample.stack.iter().any(|frame| frame.symbol.contains(function)))
}

/// Whether the stack that took most of the poll has this function, at this line.
pub fn sits_at(poll: &Poll, function: &str, line: u32) -> bool {
    poll.stack().is_some_and(|stack| stack.iter().any(|frame| frame.symbol.contains(function) && frame.line == line))
}

/// Serves on a loopback port, which it prints, until standard input closes.
pub fn serve(runtime: &Runtime, router: axum::Router) -> Result<()> {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    println!("http://{}", listener.local_addr()?);
    runtime.spawn(axum::serve(listener, router).into_future());
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// A child that runs [`serve`].
pub struct Server {
    pub process: Child,
    pub url: String,
    output: BufReader<std::process::ChildStdout>,
}

impl Server {
    pub fn start(command: &mut Command) -> Result<Server> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut output, mut url) = (BufReader::new(process.stdout.take().context("no output")?), String::new());
        output.read_line(&mut url)?;
        ensure!(url.starts_with("http://127.0.0.1:"), "the server did not start");
        Ok(Server { process, url: url.trim().into(), output })
    }

    /// Returns the rest of its output.
    pub fn stop(mut self) -> Result<String> {
        // Waiting closes its standard input.
        ensure!(self.process.wait()?.success(), "the server failed");
        Ok(std::io::read_to_string(self.output)?)
    }
}

pub struct Load {
    pub requests: f64,
    pub per_second: f64,
    pub p99_us: f64,
}

/// Runs wrk, and fails if any request did.
pub fn wrk(url: &str, connections: u32, seconds: u64) -> Result<Load> {
    let flags = format!("--latency --timeout 20s --threads 1 --connections {connections} --duration {seconds}s");
    let text = String::from_utf8(Command::new("wrk").args(flags.split(' ')).arg(url).output().context("wrk")?.stdout)?;
    ensure!(!text.contains("Socket errors") && !text.contains("Non-2xx"), "requests failed:\n{text}");
    let word = |key: &str, index: usize| {
        text.lines().find(|line| line.contains(key)).and_then(|line| line.split_whitespace().nth(index))
    };
    let p99 = word("  99%", 1).context("no latency")?;
    Ok(Load {
        requests: word("requests in", 0).context("no count")?.parse()?,
        per_second: word("Requests/sec", 1).context("no rate")?.parse()?,
        p99_us: pollcatch_analysis::text::parse_duration(p99).map_err(anyhow::Error::msg)?.as_secs_f64() * 1e6,
    })
}

/// Keeps this thread, and whatever it starts, on one CPU.
pub fn pin_to(cpu: usize) {
    // SAFETY: a zeroed set is valid, and the call gets its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

/// Sets async-profiler-agent's hooks, and records with that agent's defaults, without its uploader.
#[cfg(feature = "peers")]
pub fn start_agent(builder: &mut Builder, dir: &Path) -> Result<asprof::Recording> {
    use async_profiler_agent::pollcatch as agent;
    builder.on_before_task_poll(|_| agent::before_poll_hook()).on_after_task_poll(|_| agent::after_poll_hook());
    let config =
        asprof::Config::new(dir.join("agent.jfr")).cpu(ms(100)).cpu_engine(asprof::CpuEngine::Auto).wall(ms(1000));
    Ok(asprof::Profiler::load()?
        .start(&config.stack_walk(asprof::StackWalk::Dwarf).log_level(asprof::LogLevel::Error))?)
}

/// Two tasks wake each other, so that every poll parks. Returns the nanoseconds for each poll.
pub async fn parks(count: u32) -> f64 {
    let (pair, start) = (std::sync::Arc::new([tokio::sync::Notify::new(), tokio::sync::Notify::new()]), Instant::now());
    let its = std::sync::Arc::clone(&pair);
    tokio::spawn(async move {
        for _ in 0..count / 2 {
            its[0].notified().await;
            its[1].notify_one();
        }
    });
    for _ in 0..count / 2 {
        pair[0].notify_one();
        pair[1].notified().await;
    }
    start.elapsed().as_nanos() as f64 / f64::from(count)
}

/// Answers each line of standard input with the times of a poll that yields and of one that parks.
pub fn answer_rounds(runtime: &Runtime) -> Result<()> {
    const POLLS: u32 = 20_000;
    // Threads that the first task starts must not inherit the pinning.
    runtime.block_on(runtime.spawn(async {}))?;
    pin_to(0);
    for _ in std::io::stdin().lines() {
        let times = [runtime.block_on(runtime.spawn(yields(POLLS)))?, runtime.block_on(runtime.spawn(parks(POLLS)))?];
        println!("{} {}", times[0], times[1]);
    }
    Ok(())
}
