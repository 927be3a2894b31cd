//! Programs whose time goes to waiting.

use super::{ms, variant};
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{interval, sleep, timeout};

/// A peer on a thread of its own. It answers each byte after that many milliseconds, times two.
pub fn peer() -> UnixStream {
    let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    std::thread::spawn(move || {
        let mut byte = [0];
        while std::io::Read::read_exact(&mut theirs, &mut byte).is_ok() {
            std::thread::sleep(ms(2 * u64::from(byte[0])));
            let _ = std::io::Write::write_all(&mut theirs, &byte);
        }
    });
    ours.set_nonblocking(true).unwrap();
    UnixStream::from_std(ours).unwrap()
}

pub async fn ask(peer: &mut UnixStream, millis: u64) {
    peer.write_u8((millis / 2) as u8).await.unwrap();
    peer.read_u8().await.unwrap(); // awaits the peer
}

fn later(length: Duration, work: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        std::thread::sleep(length);
        work();
    });
}

async fn wait_for(kind: &str, length: Duration) {
    let (sender, mut receiver) = mpsc::channel::<()>(1);
    match kind {
        "timer" => sleep(length).await, // awaits a timer
        "io" => ask(&mut peer(), length.as_millis() as u64).await,
        "message" => {
            later(length, move || drop(sender));
            receiver.recv().await; // awaits a message
        }
        "reply" => {
            let (sender, reply) = oneshot::channel();
            later(length, move || _ = sender.send(()));
            reply.await.unwrap(); // awaits a reply
        }
        "permit" => {
            let limit = Arc::new(Semaphore::new(1));
            let held = Arc::clone(&limit).try_acquire_owned().unwrap();
            later(length, move || drop(held));
            drop(limit.acquire().await); // awaits a permit
        }
        "task" => tokio::spawn(async move { sleep(length).await }).await.unwrap(), // awaits a task
        "job" => tokio::task::spawn_blocking(move || std::thread::sleep(length)).await.unwrap(), // awaits a job
        "timeout" => drop(timeout(length, never(&mut receiver)).await),
        _ => tokio::select! {
            () = wins(length) => {}
            () = loses() => {}
        },
    }
}

async fn never(receiver: &mut mpsc::Receiver<()>) {
    receiver.recv().await; // is cut short
}

async fn wins(length: Duration) {
    sleep(length).await; // wins the select
}

pub async fn loses() {
    tokio::sync::Notify::new().notified().await; // loses the select
}

/// Prints each kind of wait with the microseconds that it took by the program's own clock.
#[crate::entry]
pub async fn planted() {
    let kinds = ["timer", "io", "message", "reply", "permit", "task", "job", "timeout", "select"];
    let tasks = kinds.map(|kind| {
        tokio::spawn(async move {
            let began = Instant::now();
            for millis in [500, 20, 100, 250, 500, 30] {
                wait_for(kind, ms(millis)).await;
            }
            println!("{kind} {}", began.elapsed().as_micros());
        })
    });
    for task in tasks {
        task.await.unwrap();
    }
}

async fn with_heartbeat(work: impl Future) {
    let (mut work, mut beats) = (std::pin::pin!(work), interval(ms(100)));
    beats.tick().await;
    loop {
        tokio::select! { _ = &mut work => break, _ = beats.tick() => {} }
    }
}

async fn be_notified() {
    let bell = Arc::new(tokio::sync::Notify::new());
    let ringer = Arc::clone(&bell);
    later(ms(500), move || ringer.notify_one());
    bell.notified().await; // is notified beside a heartbeat
}

async fn get_news() {
    let (sender, mut news) = mpsc::channel::<()>(1);
    later(ms(500), move || drop(sender));
    news.recv().await; // gets news beside a heartbeat
}

/// Each of these futures can clone its waker at another address when it is polled again.
#[crate::entry]
pub async fn polled_again() {
    for _ in 0..8 {
        let tasks = [
            tokio::spawn(with_heartbeat(async { ask(&mut peer(), 500).await })),
            tokio::spawn(with_heartbeat(be_notified())),
            tokio::spawn(with_heartbeat(get_news())),
        ];
        for task in tasks {
            task.await.unwrap();
        }
    }
}

async fn board() {
    let mut peer = peer();
    for _column in 0..6 {
        ask(&mut peer, 20).await; // calls six times
    }
}

#[crate::entry]
pub async fn in_a_row() {
    for _ in 0..10 {
        tokio::spawn(board());
        sleep(ms(50)).await;
    }
    sleep(ms(1000)).await;
}

async fn tidy() {
    for _ in 0..6 {
        sleep(ms(50)).await; // tidies
    }
}

async fn keeper(mut inbox: mpsc::Receiver<oneshot::Sender<()>>) {
    let mut chores = interval(ms(500));
    loop {
        tokio::select! {
            Some(done) = inbox.recv() => done.send(()).unwrap_or(()),
            _ = chores.tick() => tidy().await,
        }
    }
}

#[crate::entry]
pub async fn behind_an_actor() {
    let (outbox, inbox) = mpsc::channel(256);
    tokio::spawn(keeper(inbox));
    for _ in 0..100 {
        let outbox = outbox.clone();
        tokio::spawn(async move {
            let (done, receipt) = oneshot::channel();
            outbox.send(done).await.unwrap();
            receipt.await.unwrap(); // awaits the actor
        });
        sleep(ms(20)).await;
    }
}

async fn look_up() {
    for _ in 0..3 {
        sleep(ms(15)).await; // is woken in a buffer
    }
}

#[crate::entry]
pub async fn starved_buffer() {
    let export = async {
        let mut items = stream::iter(0..40)
            .map(|item| async move {
                sleep(ms(item % 4 * 20)).await;
                look_up().await;
            })
            .buffer_unordered(4);
        while items.next().await.is_some() {
            if variant() != "fixed" {
                sleep(ms(150)).await; // keeps the buffer unpolled
            }
        }
    };
    let _ = timeout(ms(2500), tokio::spawn(export)).await;
}

#[crate::entry]
pub async fn redials() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().count());
    let (dials, pause) = if variant() == "fixed" { (120, ms(50)) } else { (1000, ms(0)) };
    let client = async move {
        for _ in 0..dials {
            let mut link = TcpStream::connect(address).await.unwrap(); // dials the peer
            link.read_u8().await.unwrap_err();
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    };
    tokio::spawn(client).await.unwrap();
}

#[crate::entry]
pub async fn retries() {
    let is_fixed = variant() == "fixed";
    tokio::spawn(async move {
        let mut peer = peer();
        loop {
            ask(&mut peer, 0).await;
            if is_fixed {
                sleep(ms(100)).await;
            }
        }
    });
    sleep(ms(1500)).await;
}
