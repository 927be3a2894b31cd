//! Finds the function that blocks a Tokio runtime, and writes `profile.jfr`.

use std::error::Error;
use std::time::Duration;

#[inline(never)]
fn accidentally_slow() {
    std::thread::sleep(Duration::from_millis(10));
    // Work after the call keeps the compiler from making it a jump, which would leave this function no frame.
    std::hint::black_box(());
}

async fn serve(requests: u32) {
    for request in 1..=requests {
        tokio::task::yield_now().await;
        if request % 50_000 == 0 {
            accidentally_slow();
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let catcher = pollcatch::Catcher::builder("profile.jfr")
        .threshold(Duration::from_millis(5))
        .on_long_poll(|poll| println!("{poll}"))
        .start()?;

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    pollcatch::instrument(&mut builder);
    let runtime = builder.build()?;
    runtime.block_on(runtime.spawn(serve(150_000)))?;

    let polls = catcher.counters().polls;
    catcher.stop()?;
    println!("\n{polls} polls were seen. Now try: cargo run --release -p pollcatch-decoder -- report profile.jfr");
    Ok(())
}
