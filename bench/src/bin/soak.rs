//! The service under load for a long time, with 64 workers, threads that come and go, and rotation every 3 s.
//! A twin without a `Catcher` gets the same load at the same time. The argument is the minutes, 20 by default.

use anyhow::{Context, Result, ensure};
use benchmarks::{PLANTED_LINES, Server, ms, planted_sleep, sits_at, wrk};
use pollcatch::FutureExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use tracing_subscriber::prelude::*;

const BUDGET: u64 = 2 << 20;

fn serve(dir: Option<&Path>) -> Result<()> {
    static PLANTED: AtomicU64 = AtomicU64::new(0);
    static STOP: AtomicBool = AtomicBool::new(false);
    tracing_subscriber::registry().with(dir.map(|_| pollcatch::SpanLayer::new(["request_id"]))).init();
    let plant = || {
        async {
            let _span = tracing::info_span!("request", request_id = PLANTED.fetch_add(1, Relaxed)).entered();
            planted_sleep(ms(15));
        }
        .catch_polls("planted")
    };
    let rotation = asprof::Rotation::new().every(ms(3000)).budget(BUDGET);
    let catcher = dir.map(|dir| pollcatch::Catcher::builder(dir.join("soak.jfr")).rotation(rotation));
    let catcher = catcher.map(|catcher| catcher.on_long_poll(|poll| _ = poll.to_string()).start()).transpose()?;
    let runtime = benchmarks::new_runtime(64)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !STOP.load(Relaxed) {
                let _ = runtime.block_on(runtime.spawn(plant()));
                let _ = std::thread::scope(|scope| scope.spawn(|| runtime.block_on(plant())).join());
                std::thread::sleep(ms(70));
            }
        });
        let served =
            shop::router().map_err(Into::into).and_then(|router| benchmarks::serve(&runtime, shop::labelled(router)));
        STOP.store(true, Relaxed);
        served
    })?;
    drop(runtime);
    catcher.map(pollcatch::Catcher::stop).transpose()?;
    println!("{}", PLANTED.load(Relaxed));
    Ok(())
}

fn status(server: &Server, field: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id()))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.with_context(|| format!("no {field}"))?.parse()?)
}

fn main() -> Result<()> {
    let minutes: u64 = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [_, dir] => return serve(Some(dir.as_ref())),
        [role] if role == "twin" => return serve(None),
        [minutes] => minutes.parse()?,
        _ => 20,
    };
    let (live, kept) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let server = Server::start(std::process::Command::new(std::env::current_exe()?).arg("serve").arg(live.path()))?;
    let twin = Server::start(std::process::Command::new(std::env::current_exe()?).arg("twin"))?;
    // Links keep the files that the budget deletes, so that every planted poll can be looked for.
    let keep = |suffix: &str| -> Result<()> {
        for file in benchmarks::files_in(live.path())?.iter().filter(|file| file.to_string_lossy().ends_with(suffix)) {
            let _ = std::fs::hard_link(file, kept.path().join(file.file_name().context("no name")?));
        }
        Ok(())
    };

    let mut requests = 0.0;
    println!("minute  resident KiB  twin's KiB  descriptors  threads  disk KiB");
    for period in 1..=minutes * 6 {
        let load = |server: &Server| wrk(&format!("{}/health", server.url), 64, 10);
        let (ours, twins) = std::thread::scope(|scope| {
            let twins = scope.spawn(|| load(&twin));
            (load(&server), twins.join())
        });
        ensure!(matches!(twins, Ok(Ok(_))), "the twin's requests failed");
        requests += ours?.requests;
        keep("Z.jfr")?;
        let disk = benchmarks::bytes_in(live.path())?;
        ensure!(disk <= BUDGET, "{disk} bytes are over the budget");
        if period % 6 == 0 {
            std::thread::sleep(ms(200));
            println!(
                "{:6}{:14}{:12}{:13}{:9}{:10}",
                period / 6,
                status(&server, "VmRSS:")?,
                status(&twin, "VmRSS:")?,
                std::fs::read_dir(format!("/proc/{}/fd", server.process.id()))?.count(),
                status(&server, "Threads:")?,
                disk >> 10
            );
        }
    }
    twin.stop()?;
    let planted: usize = server.stop()?.trim().parse()?;
    keep(".jfr")?;
    let findings = benchmarks::analyse(kept.path())?;
    let is_planted = |poll: &&pollcatch_format::Poll| poll.label.as_deref() == Some("planted");
    let (found, with_stack) = findings.polls.iter().filter(is_planted).fold((0, 0), |(found, stacks), poll| {
        (found + 1, stacks + usize::from(sits_at(poll, "planted_sleep", PLANTED_LINES[0]) && !poll.spans.is_empty()))
    });
    let (files, polls, lost) =
        (benchmarks::files_in(kept.path())?.len(), findings.coverage.polls_seen.total(), findings.coverage.lost());
    println!(
        "{requests} requests, none failed; {polls} polls; {files} files; planted {planted}, found {found}, with the line and the span {with_stack}; lost {lost}"
    );
    ensure!(found == planted && lost == 0, "a planted poll was lost");
    Ok(())
}
