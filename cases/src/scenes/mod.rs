//! Ordinary code, with no hint to the optimiser. The tests find a line by the comment at its end.

mod polls;

use std::time::{Duration, Instant};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn compute(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {} // computes
}

/// The argument after the scene's name.
fn variant() -> String {
    std::env::args().nth(2).unwrap_or_default()
}

pub fn run() {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "everywhere" => polls::everywhere(),
        "turns" => polls::turns(),
        "in_place" => polls::in_place(),
        "restless" => polls::restless(),
        other => panic!("there is no scene {other:?}"),
    }
}
