//! Finds the line that blocks a Tokio runtime, and writes `profile.jfr`.

use std::error::Error;
use std::time::Duration;

fn accidentally_slow() {
    std::thread::sleep(Duration::from_millis(20));
}

async fn serve(requests: u32) {
    for request in 1..=requests {
        tokio::time::sleep(Duration::from_millis(1)).await;
        if request % 50 == 0 {
            accidentally_slow();
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let catcher = pollcatch::Catcher::builder("profile.jfr")
        .threshold(Duration::from_millis(5))
        .on_long_poll(|poll| println!("{poll}"))
        .start()?;

    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(runtime.spawn(serve(150)))?;

    catcher.stop()?;
    println!("\nNow try: cargo run --release -p pollcatch-decoder -- report profile.jfr");
    Ok(())
}
