//! The program that `.ci/installed` builds outside the checkout.

use std::hint::black_box;
use std::time::Duration;

#[inline(never)]
fn in_root() {
    std::thread::sleep(Duration::from_millis(250));
    black_box(1);
}

#[inline(never)]
fn in_pollcatch_spawn() {
    std::thread::sleep(Duration::from_millis(250));
    black_box(2);
}

#[inline(never)]
fn in_tokio_spawn() {
    std::thread::sleep(Duration::from_millis(250));
    black_box(3);
}

#[pollcatch::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    in_root();
    pollcatch::spawn(async { in_pollcatch_spawn() }).await?;
    tokio::spawn(async { in_tokio_spawn() }).await?;
    if let [from, to] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        std::fs::copy(from, to)?;
        println!("retried: {:?}", pollcatch::asprof::Profiler::load().map(|profiler| profiler.version()));
    }
    Ok(())
}
