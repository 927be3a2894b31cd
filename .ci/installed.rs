//! The program that `.ci/installed` builds outside the checkout. That script knows the lines that block.

use std::time::Duration;

fn in_root() {
    std::thread::sleep(Duration::from_millis(250));
}

fn in_pollcatch_spawn() {
    std::thread::sleep(Duration::from_millis(260));
}

fn in_tokio_spawn() {
    std::thread::sleep(Duration::from_millis(270));
}

#[pollcatch::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    in_root();
    pollcatch::spawn(async { in_pollcatch_spawn() }).await?;
    tokio::spawn(async { in_tokio_spawn() }).await?;
    std::thread::sleep(Duration::from_millis(280));
    if let [from, to] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        std::fs::copy(from, to)?;
        println!("retried: {:?}", pollcatch::asprof::Profiler::load().map(|profiler| profiler.version()));
    }
    Ok(())
}
