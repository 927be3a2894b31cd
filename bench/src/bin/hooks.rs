//! The hook pair beside async-profiler-agent's, `emit` beside the bare C call, and a span with and without our layer.

use anyhow::{Context, Result, ensure};
use async_profiler_agent::pollcatch as agent;
use benchmarks::{ms, race, time};
use std::hint::black_box;
use tracing_subscriber::prelude::*;

const CALLS: u32 = 200_000;
const ROUNDS: usize = 301;

#[inline(always)]
fn counter() -> u64 {
    // SAFETY: either instruction only reads a register that every process may read.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        let ticks = std::arch::x86_64::_rdtsc();
        #[cfg(target_arch = "aarch64")]
        let ticks;
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks);
        ticks
    }
}

/// Through pointers, as a runtime calls them.
fn pair(before: fn(), after: fn()) -> f64 {
    let (before, after) = black_box((before, after));
    time(CALLS, || {
        before();
        after();
    })
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    if std::env::args().len() == 1 {
        ensure!(benchmarks::this_program(dir.path())?.arg("measure").status()?.success());
        return Ok(());
    }
    let profiler = asprof::Profiler::load()?;
    let mut ours = || pair(pollcatch::before_poll_hook, pollcatch::after_poll_hook);
    let mut theirs = || pair(agent::before_poll_hook, agent::after_poll_hook);
    let mut read = || time(CALLS, || _ = black_box(counter()));

    let recording = profiler.start(&asprof::Config::new(dir.path().join("hooks.jfr")).cpu(ms(100)).wall(ms(1000)))?;
    let [one_read, alone, agent] = race(ROUNDS, [&mut read, &mut ours, &mut theirs]);
    println!("one counter read       {one_read:6.1} ns");
    println!("async-profiler-agent   {agent:6.1} ns");
    println!("our hooks alone        {alone:6.1} ns   {:.2} of the agent's", alone / agent);

    let library = asprof_sys::load()?;
    let (register, emit) = library.register_jfr_event.zip(library.emit_jfr_event).context("no user events")?;
    let (key, payload) = (profiler.register_event("bench")?, [7; 16]);
    // SAFETY: the name is a C string, and the process is not exiting.
    let raw_key = unsafe { register(c"bench".as_ptr()) };
    // SAFETY: the payload has that length.
    let mut bare = || time(5000, || _ = black_box(unsafe { emit(raw_key, payload.as_ptr(), payload.len()) }));
    let [bare, safe] = race(ROUNDS, [&mut bare, &mut || time(5000, || _ = black_box(key.emit(&payload)))]);
    println!("bare C emit            {bare:6.1} ns");
    println!("our emit               {safe:6.1} ns   {:.2} of it", safe / bare);
    println!(
        "is_recording           {:6.1} ns",
        race(ROUNDS, [&mut || time(CALLS, || _ = black_box(asprof::is_recording()))])[0]
    );
    recording.stop()?;

    let catcher = pollcatch::Catcher::builder(dir.path().join("catcher.jfr")).start()?;
    let [two_reads, caught] = race(ROUNDS, [&mut || time(CALLS, || _ = black_box((counter(), counter()))), &mut ours]);
    println!("two counter reads      {two_reads:6.1} ns");
    println!("our hooks, Catcher on  {caught:6.1} ns   {:+.1} ns", caught - two_reads);
    ensure!(catcher.counters().polls == u64::from(CALLS) * ROUNDS as u64);

    let enter = |subscriber: &tracing::Dispatch| {
        tracing::dispatcher::with_default(subscriber, || {
            let span = tracing::info_span!("request", request_id = 7);
            time(CALLS / 10, || drop(span.enter()))
        })
    };
    let (plain, ours) = (
        tracing_subscriber::registry().into(),
        tracing_subscriber::registry().with(pollcatch::SpanLayer::new(["request_id"])).into(),
    );
    let [plain, ours] = race(ROUNDS, [&mut || enter(&plain), &mut || enter(&ours)]);
    println!("entering a span        {plain:6.1} ns");
    println!("with SpanLayer         {ours:6.1} ns   {:+.1} ns", ours - plain);
    Ok(catcher.stop()?)
}
