//! A shared library with a Tokio of its own, as a Python extension has. It is the example `plugin`.

use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;

fn parse_manifest() {
    std::thread::sleep(Duration::from_millis(300)); // blocks in the plugin
}

async fn refresh(cache: Arc<Mutex<()>>) {
    let _first = cache.lock().await;
    parse_manifest();
    let _second = cache.lock().await; // locks twice in the plugin
}

#[unsafe(no_mangle)]
extern "C" fn serve() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(refresh(Arc::default()));
    println!("{}", std::process::id());
    // It serves until its input ends.
    let _ = std::io::stdin().lines().count();
}

#[unsafe(no_mangle)]
extern "C" fn run_one_task() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(runtime.spawn(async {})).unwrap();
}

#[unsafe(no_mangle)]
extern "C" fn exit_in_first_task() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _ = runtime.block_on(runtime.spawn(async { std::process::exit(7) }));
}
