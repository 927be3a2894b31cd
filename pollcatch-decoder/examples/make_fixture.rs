//! Writes a recording with every kind of payload, to keep in `tests/recordings` when a format gains a version.
//!
//! The file names its host and the paths of its sources. To keep those out, build with `--remap-path-prefix`, copy the
//! program to `/srv`, and run it under `unshare --uts` with another host name.

use pollcatch::asprof::{Config, Event};
use pollcatch::{Catcher, FutureExt};
use std::error::Error;
use std::hint::black_box;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

const HOSTILE: &str = "</script><img src=x onerror=\"document.title='owned'\">\x1b[2J;\n\u{9b}\u{202e}";

#[inline(never)]
fn read_config(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
    black_box(1);
}

#[inline(never)]
fn hash_password(millis: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(millis) {}
}

#[inline(never)]
#[unsafe(export_name = "make_fixture::bad <img src=x onerror=document.title=7>;\x1b[2J</script>")]
fn badly_named(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
    black_box(2);
}

fn poll(future: impl Future) {
    let _ = std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()));
}

fn main() -> Result<(), Box<dyn Error>> {
    // Neither the libraries' paths nor the machine belong in a file that is kept.
    let plain = Config::in_memory().library_list(false).system_info(false).cpu_load(false);
    let catcher = Catcher::builder("catcher.jfr").sampling(plain).start()?;
    for millis in [40, 50, 60] {
        poll(async { read_config(millis) }.catch_polls("GET /config").profile("config"));
    }
    catcher.flush()?;
    poll(async { hash_password(30) }.catch_polls("POST /login"));
    poll(async { badly_named(20) }.catch_polls(HOSTILE));
    poll(async { pollcatch::allow_blocking(|| read_config(200)) }.catch_polls("startup"));
    poll(std::future::pending::<()>().profile("config"));
    for _ in 0..100 {
        poll(async {}.catch_polls("short"));
    }
    Event::<[u8]>::new("app.Bytes").emit(&[0, 255])?;
    Event::<String>::new("app.Request").span(HOSTILE.into()).finish()?;
    std::thread::Builder::new()
        .name("stuck".into())
        .spawn(|| poll(async { read_config(60_000) }.catch_polls("hangs")))?;
    std::thread::sleep(Duration::from_millis(100));
    Ok(catcher.stop()?)
}
