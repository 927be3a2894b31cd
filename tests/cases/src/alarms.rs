//! Says when the gauges that the alert `Stuck` reads first leave zero. Only the build with pollcatch has this.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// With `TEST_ALARMS=SECONDS`, it starts a `Catcher`, and lets that grow so old before the scene begins. The first alarm
/// then ends the process with the status 4.
pub fn watch() -> Option<pollcatch::Catcher> {
    let age = Duration::from_secs(std::env::var("TEST_ALARMS").ok()?.parse().unwrap());
    let catcher = pollcatch::Catcher::builder("pollcatch.jfr").start().unwrap();
    sleep(age);
    let began = Instant::now();
    std::thread::spawn(move || {
        while pollcatch::counters().is_none_or(|counters| counters.stuck + counters.stuck_tasks == 0) {
            sleep(Duration::from_millis(20));
        }
        println!("alarm after {:?}", began.elapsed());
        std::process::exit(4);
    });
    Some(catcher)
}
