//! Writes `crowd.jfr` for the browser tests: more polls than a page holds, on 64 threads.

use pollcatch::{Catcher, FutureExt};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

fn read_row() {
    std::thread::sleep(Duration::from_millis(12));
}

fn write_row() {
    std::thread::sleep(Duration::from_millis(15));
}

/// Half of it is a wait, and half is work.
fn send_mail() {
    std::thread::sleep(Duration::from_millis(100));
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(100) {}
}

fn main() -> Result<(), pollcatch::Error> {
    let catcher = Catcher::builder("crowd.jfr").start()?;
    let poll =
        |work: fn()| _ = std::pin::pin!(async { work() }.catch_polls("")).poll(&mut Context::from_waker(Waker::noop()));
    std::thread::scope(|scope| {
        for _ in 0..63 {
            scope.spawn(move || (0..850).for_each(|turn| poll(if turn % 20 == 0 { write_row } else { read_row })));
        }
    });
    std::thread::scope(|scope| _ = scope.spawn(|| poll(send_mail)));
    catcher.stop()
}
