//! Polls of many lengths and kinds, as the variant lists them.

use super::{compute, ms, variant};
use std::thread::sleep;

fn read_row(millis: u64) {
    sleep(ms(millis));
}

fn write_row(millis: u64) {
    sleep(ms(millis));
}

/// The first number is how long a last poll runs without ending. Each three after it are a kind and two lengths.
#[crate::entry(worker_threads = 2)]
pub async fn medley() {
    let numbers: Vec<u64> = variant().split(',').map(|number| number.parse().unwrap()).collect();
    for poll in numbers[1..].chunks(3) {
        let (kind, first, second) = (poll[0] % 6, poll[1], poll[2]);
        let poll = async move {
            match kind {
                0 => read_row(first),
                1 => compute(ms(first)),
                2 => (read_row(first), write_row(second)).1,
                3 => (compute(ms(first)), write_row(second)).1,
                4 => tokio::task::block_in_place(|| read_row(first)),
                _ => {}
            }
        };
        tokio::spawn(poll).await.unwrap();
    }
    tokio::spawn(async { write_row(100) }).await.unwrap();
    if numbers[0] > 0 {
        // Its runtime is never dropped, so the poll outlasts the recording.
        std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(runtime.spawn(async { read_row(600_000) }))
        });
        tokio::time::sleep(ms(numbers[0])).await;
    }
}
