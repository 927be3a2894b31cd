//! Tasks that run for too long, or only seem to.

use super::{compute, ms, variant};
use std::thread::sleep;
use tokio::runtime::Builder;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, block_in_place, spawn_blocking, spawn_local, yield_now};

/// Prints what the recording must list: a task, and the least that its poll took.
fn confess(millis: u64) {
    println!("{} {millis}", tokio::task::id());
}

/// A large future with a large alignment, whose table has other offsets.
#[repr(align(256))]
struct Aligned([u8; 3000]);

#[crate::entry(worker_threads = 2)]
pub async fn everywhere() {
    let first = tokio::spawn(async {
        sleep(ms(160)); // blocks and then spawns
        confess(160);
        // It runs in the worker's LIFO slot.
        [tokio::spawn(async {
            sleep(ms(140)); // blocks straight afterwards
            confess(140);
        })]
    });
    let [second] = first.await.unwrap();
    second.await.unwrap();
    let repeated = tokio::spawn(async {
        let aligned = Aligned([1; 3000]);
        for _ in 0..20 {
            yield_now().await;
            sleep(ms(11));
            confess(11);
        }
        aligned.0[std::process::id() as usize % 3000]
    });
    repeated.await.unwrap();
    let library = || {
        sleep(ms(100));
        let runtime = Builder::new_current_thread().build().unwrap();
        LocalSet::new().block_on(&runtime, async {
            let local = spawn_local(async {
                sleep(ms(150)); // blocks a local set
                confess(150);
            });
            let plain = tokio::spawn(async {
                compute(ms(250));
                confess(250);
            });
            local.await.and(plain.await).unwrap();
        });
    };
    spawn_blocking(library).await.unwrap();
}

/// Two tasks hand a ball to each other, and work for a millisecond each time. With `slip`, the last turn takes 20 ms.
///
/// It has one worker, since with two the ball can be back before its sender has parked, and then a poll is truly long.
#[crate::entry(worker_threads = 1)]
pub async fn turns() {
    let ((serve, mut served), (answer, mut answered)) = (mpsc::channel::<u32>(1), mpsc::channel(1));
    tokio::spawn(async move {
        while let Some(ball) = served.recv().await {
            compute(ms(1));
            answer.send(ball).await.unwrap();
        }
    });
    let player = tokio::spawn(async move {
        for ball in 0..50 {
            serve.send(ball).await.unwrap();
            answered.recv().await;
        }
        compute(ms(if variant() == "slip" { 20 } else { 0 }));
    });
    player.await.unwrap();
}

#[crate::entry(worker_threads = 2)]
pub async fn in_place() {
    tokio::spawn(async { block_in_place(|| sleep(ms(400))) }).await.unwrap();
    let both = std::sync::Arc::new(std::sync::Barrier::new(2));
    let hold = |both: std::sync::Arc<std::sync::Barrier>| async move {
        both.wait();
        sleep(ms(300)); // holds every worker
    };
    for task in [tokio::spawn(hold(both.clone())), tokio::spawn(hold(both))] {
        task.await.unwrap();
    }
}

/// Freeing the index takes tens of milliseconds.
#[crate::entry]
pub async fn slow_drop() {
    let build = || (0..2_000_000).map(|number: u32| number.to_string()).collect::<std::collections::LinkedList<_>>();
    let index = spawn_blocking(build).await.unwrap();
    tokio::spawn(async move { drop(index) }).await.unwrap();
}

#[crate::entry(worker_threads = 1)]
pub async fn restless() {
    let task = || async {
        for _ in 0..1000 {
            compute(ms(1) / 5);
            yield_now().await;
        }
    };
    for task in [(); 5].map(|()| tokio::spawn(task())) {
        task.await.unwrap();
    }
}
