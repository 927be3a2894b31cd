//! Labelled futures. Only the build with pollcatch has these.

use crate::scenes::time::{ask, loses, peer};
use crate::scenes::{compute, die, ms, variant};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::UnixStream;
use tokio::time::sleep;

async fn cart(peer: &mut UnixStream) {
    compute(ms(3));
    for _item in 0..50 {
        ask(peer, 2).await; // asks in a loop
    }
}

async fn price(number: u64, slow_ms: u64) {
    sleep(ms(if number.is_multiple_of(10) { slow_ms } else { 2 })).await; // is slow one time in ten
}

/// The variant is `loop`, `hung`, `kill` and a number of routes, or the milliseconds of each tenth request.
#[crate::entry]
pub async fn requests() {
    use pollcatch::FutureExt;
    let times = Arc::new(Mutex::new(Vec::new()));
    match variant().as_str() {
        "loop" => {
            for _ in 0..5 {
                tokio::spawn(async { cart(&mut peer()).await }.catch_polls("GET /cart")).await.unwrap();
            }
            let report = move |report: pollcatch::measure::Report| println!("{}", report.awaits()[0]);
            cart(&mut peer()).profile("one cart").on_report(report).await;
        }
        "hung" => {
            tokio::spawn(loses().catch_polls("GET /hung"));
            sleep(ms(1200)).await;
        }
        "kill" => {
            let routes: u32 = std::env::args().nth(3).unwrap().parse().unwrap();
            // The second round is written at once. At that age, the next write is due only after the kill.
            for (slow_ms, rest_ms) in [(200, 32_000), (150, 2200), (300, 5500)] {
                let labels = (0..routes).map(|route| pollcatch::intern_label(&format!("GET /price/{route}")));
                let requests = labels.map(|label| tokio::spawn(price(0, slow_ms).catch_polls(label)));
                futures_util::future::join_all(requests).await;
                sleep(ms(rest_ms)).await;
            }
            die();
        }
        millis => {
            let (slow_ms, mut all) = (millis.parse().unwrap(), Vec::new());
            for number in 0..400 {
                let times = Arc::clone(&times);
                all.push(tokio::spawn(async move {
                    let began = Instant::now();
                    price(number, slow_ms).catch_polls("GET /price").await;
                    times.lock().unwrap().push(began.elapsed());
                }));
                sleep(ms(4)).await; // paces the load
            }
            futures_util::future::join_all(all).await;
            println!("{}", times.lock().unwrap().iter().sum::<Duration>().as_micros());
        }
    }
}
