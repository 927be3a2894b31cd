//! What each tool costs an axum service: CPU time for each request, latency at a fixed rate, memory and disk.
//!
//! Every tool's service runs all the time, and they get the load in short turns, so that drift touches all alike.

use crate::Tools;
use anyhow::{Context, Result, ensure};
use benchmarks::{Server, bytes_in, cpu_time, mean_and_error, median, pin_to};
use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const CONNECTIONS: usize = 32;
const REQUEST: &[u8] = b"GET /health HTTP/1.1\r\nHost: shop\r\n\r\n";
/// A turn at full load is about 30 ms.
const BATCHES_IN_TURN: usize = 100;
const CPU_ROUNDS: usize = 600;
const LATENCY_ROUNDS: usize = 41;
const LATENCY_TURN: Duration = Duration::from_millis(400);
/// What a tool does only once, such as looking up its first lines, is over by then.
const FIRST_SECONDS: Duration = Duration::from_secs(2);
/// Longer than pollcatch keeps its indexes of lines.
const REST: Duration = Duration::from_secs(65);

struct Service {
    server: Server,
    connections: Vec<TcpStream>,
    dir: tempfile::TempDir,
}

fn read_reply(connection: &mut TcpStream) -> std::io::Result<()> {
    let mut reply = [0; 512];
    let len = connection.read(&mut reply)?;
    if reply[..len].ends_with(b"ok") { Ok(()) } else { Err(ErrorKind::InvalidData.into()) }
}

impl Service {
    fn start(command: &mut Command) -> Result<Service> {
        let dir = tempfile::tempdir()?;
        let server = Server::start(command.current_dir(&dir))?;
        let connect = |_| TcpStream::connect(server.url.trim_start_matches("http://"));
        Ok(Service { connections: (0..CONNECTIONS).map(connect).collect::<Result<_, _>>()?, server, dir })
    }

    /// Each batch is a request on every connection.
    fn load(&mut self, batches: usize) -> Result<()> {
        for connection in &mut self.connections {
            connection.write_all(REQUEST)?;
        }
        for batch in 1..=batches {
            for connection in &mut self.connections {
                read_reply(connection)?;
                if batch < batches {
                    connection.write_all(REQUEST)?;
                }
            }
        }
        Ok(())
    }

    fn cpu_us(&self) -> f64 {
        cpu_time(self.server.process.id()).as_secs_f64() * 1e6
    }

    /// In microseconds, from when each request was due. So a stall counts for every request that it delays.
    fn p99_at(&mut self, per_second: f64) -> Result<f64> {
        for connection in &self.connections {
            connection.set_nonblocking(true)?;
        }
        let (start, mut latencies, mut in_flight) = (Instant::now(), Vec::new(), VecDeque::new());
        let (count, mut sent) = ((per_second * LATENCY_TURN.as_secs_f64()) as usize, 0);
        while latencies.len() < count {
            let due = start + Duration::from_secs_f64(sent as f64 / per_second);
            if sent < count && in_flight.len() < CONNECTIONS && Instant::now() >= due {
                self.connections[sent % CONNECTIONS].write_all(REQUEST)?;
                in_flight.push_back(due);
                sent += 1;
            }
            let Some(oldest) = in_flight.front() else { continue };
            match read_reply(&mut self.connections[latencies.len() % CONNECTIONS]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                read => read?,
            }
            latencies.push(oldest.elapsed());
            in_flight.pop_front();
        }
        for connection in &self.connections {
            connection.set_nonblocking(false)?;
        }
        latencies.sort_unstable();
        Ok(latencies[count * 99 / 100].as_secs_f64() * 1e6)
    }

    fn megabytes(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.server.process.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(kib.context("no such field")?.parse::<f64>()? * 1024.0 / 1e6)
    }
}

/// Gives each service a turn in each round, and returns each one's results. The first to go changes from round to round.
fn take_turns(
    services: &mut [Service],
    rounds: usize,
    mut turn: impl FnMut(usize, &mut Service) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let count = services.len();
    let mut results = vec![Vec::new(); count];
    for round in 0..rounds {
        for index in (0..count).map(|step| (step + round) % count) {
            results[index].push(turn(index, &mut services[index])?);
        }
    }
    Ok(results)
}

fn ratios(its: &[f64], bare: &[f64]) -> Vec<f64> {
    its.iter().zip(bare).map(|(its, bare)| its / bare).collect()
}

pub fn compare(tools: &Tools) -> Result<()> {
    let (mut services, mut first_cpu_us) = (Vec::new(), Vec::new());
    pin_to(1);
    for tool in &tools.names {
        let mut service = Service::start(&mut tools.command(tool, "serve")?)?;
        let (start, mut requests) = (Instant::now(), 0);
        while start.elapsed() < FIRST_SECONDS {
            service.load(BATCHES_IN_TURN)?;
            requests += BATCHES_IN_TURN * CONNECTIONS;
        }
        first_cpu_us.push(service.cpu_us() / requests as f64);
        services.push(service);
    }

    // A turn is charged with all since the last, so work that a tool defers counts too.
    let mut spent_us: Vec<f64> = services.iter().map(Service::cpu_us).collect();
    let cpu_us = take_turns(&mut services, CPU_ROUNDS, |index, service| {
        service.load(BATCHES_IN_TURN)?;
        let before = std::mem::replace(&mut spent_us[index], service.cpu_us());
        Ok((spent_us[index] - before) / (BATCHES_IN_TURN * CONNECTIONS) as f64)
    })?;
    let (bare_us, _) = mean_and_error(&cpu_us[0]);
    let half_load = 1e6 / bare_us / 2.0;

    let bytes =
        |services: &[Service]| services.iter().map(|service| bytes_in(service.dir.path())).collect::<Result<Vec<_>>>();
    let (start, bytes_before) = (Instant::now(), bytes(&services)?);
    let p99_us = take_turns(&mut services, LATENCY_ROUNDS, |_, service| service.p99_at(half_load))?;
    let (minutes, bytes_after) = (start.elapsed().as_secs_f64() / 60.0, bytes(&services)?);
    std::thread::sleep(REST);

    println!("A request takes {bare_us:.2} us of CPU. Half of full load is {half_load:.0} requests a second.");
    for (index, (tool, service)) in tools.names.iter().zip(&services).enumerate() {
        let added: Vec<f64> =
            cpu_us[index].iter().zip(&cpu_us[0]).map(|(its, bare)| (its - bare) * 100.0 / bare_us).collect();
        let (percent, error) = mean_and_error(&added);
        println!(
            "{tool:10}CPU {percent:+.1}% ± {error:.1}%, {:+.0}% at first; p99 {:.0} us, {:.2}x; {:.1} MB at rest, {:.1} at the peak; {:.0} KB a minute",
            (first_cpu_us[index] / first_cpu_us[0] - 1.0) * 100.0,
            median(p99_us[index].clone()),
            median(ratios(&p99_us[index], &p99_us[0])),
            service.megabytes("VmRSS:")?,
            service.megabytes("VmHWM:")?,
            bytes_after[index].saturating_sub(bytes_before[index]) as f64 / 1000.0 / minutes,
        );
    }
    for service in services {
        service.server.stop()?;
    }
    Ok(())
}

/// The instructions of the busiest thread, of those whose counts callgrind has left in this folder.
fn most_instructions(dir: &Path) -> Result<u64> {
    let mut most = 0;
    for file in benchmarks::files_in(dir)? {
        let text = std::fs::read_to_string(file)?;
        if let Some(total) = text.lines().find_map(|line| line.strip_prefix("totals: ")) {
            most = most.max(total.parse()?);
        }
    }
    Ok(most)
}

/// The instructions that the worker runs outside the kernel, by callgrind. Two runs of different lengths cancel the start.
pub fn count_instructions(tools: &Tools) -> Result<()> {
    /// Enough that the worker is the busiest thread.
    const BATCHES: usize = 1000;
    for tool in &tools.names[..2] {
        let mut totals = Vec::new();
        for batches in [BATCHES, 2 * BATCHES] {
            let (plain, counts) = (tools.command(tool, "serve")?, tempfile::tempdir()?);
            // callgrind fails on a signal handler that changes stacks. On a kernel that seems this old, we take no samples.
            let mut command = Command::new("setarch");
            command.args(["--uname-2.6", "valgrind", "--quiet", "--tool=callgrind", "--separate-threads=yes"]);
            command.arg(format!("--callgrind-out-file={}", counts.path().join("thread").display()));
            command.arg(plain.get_program()).args(plain.get_args());
            let mut service = Service::start(command.env("POLLCATCH_LINES", "off"))?;
            service.load(batches)?;
            service.server.stop()?;
            totals.push(most_instructions(counts.path())?);
        }
        ensure!(totals[1] > totals[0], "callgrind counted no requests");
        println!("{tool:10}{} instructions a request", (totals[1] - totals[0]) / (BATCHES * CONNECTIONS) as u64);
    }
    Ok(())
}
