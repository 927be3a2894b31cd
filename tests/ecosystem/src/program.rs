//! Runs futures that depend on `will_wake`, and prints what each gave and how often its tasks were polled.
//!
//! It uses one thread, no socket and no timer that fires, so every run prints the same.

use futures::future::{FutureExt, LocalBoxFuture, join, join_all};
use futures::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;
use tokio::task::{JoinHandle, yield_now};

static POLLS: AtomicU64 = AtomicU64::new(0);

async fn counted<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|context| {
        POLLS.fetch_add(1, Relaxed);
        future.as_mut().poll(context)
    })
    .await
}

fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> JoinHandle<F::Output> {
    tokio::spawn(counted(future))
}

/// Gives the other tasks time to park. A task that spins is polled in each of these turns.
async fn settle() {
    for _ in 0..20 {
        yield_now().await;
    }
}

/// Polls the future again and again, with no wake of its own, as a busy `select!` does.
async fn pestered<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    for _ in 0..5 {
        tokio::select! {
            biased;
            output = &mut future => return output,
            () = yield_now() => {}
        }
    }
    future.await
}

/// Four workers share a channel, get four jobs, and then have nothing to do.
macro_rules! pool {
    ($channel:expr, |$receiver:ident| $receive:expr, |$sender:ident, $job:ident| $send:expr) => {
        async {
            let ($sender, receiver) = $channel;
            let worker = || {
                let $receiver = receiver.clone();
                spawn(async move {
                    let mut jobs = Vec::<u32>::new();
                    while let Ok(job) = pestered($receive).await {
                        jobs.push(job);
                    }
                    jobs
                })
            };
            let workers = [(); 4].map(|()| worker());
            settle().await;
            for $job in 0..4 {
                $send.await.unwrap();
            }
            settle().await;
            drop($sender);
            format!("{:?}", join_all(workers).await.into_iter().flatten().collect::<Vec<_>>())
        }
    };
}

macro_rules! queue {
    ($mutex:expr) => {
        async {
            let mutex = Arc::new($mutex);
            let guard = mutex.lock().await;
            let waiter = |number: u32| {
                let mutex = Arc::clone(&mutex);
                spawn(async move { pestered(mutex.lock()).await.push(number) })
            };
            let waiters = [1, 2, 3].map(waiter);
            settle().await;
            drop(guard);
            join_all(waiters).await;
            format!("{:?}", *mutex.lock().await)
        }
    };
}

async fn once_cell() -> String {
    let (cell, (release, released)) =
        (Arc::new(async_once_cell::OnceCell::new()), futures::channel::oneshot::channel());
    let its = Arc::clone(&cell);
    let filler = spawn(async move { *its.get_or_init(async { released.await.unwrap() }).await });
    let reader =
        |cell: Arc<async_once_cell::OnceCell<u32>>| spawn(async move { *pestered(cell.get_or_init(pending())).await });
    let readers = [(); 3].map(|()| reader(Arc::clone(&cell)));
    settle().await;
    release.send(7).unwrap();
    format!("{:?}", join_all(readers.into_iter().chain([filler])).await.into_iter().flatten().collect::<Vec<_>>())
}

async fn events() -> String {
    let event = event_listener::Event::new();
    let listeners = [(); 3].map(|()| spawn(pestered(event.listen())));
    let mut notified = Vec::new();
    for listener in listeners {
        settle().await;
        notified.push(event.notify(1));
        listener.await.unwrap();
    }
    format!("{notified:?}")
}

/// `want` wakes the waker that it replaces, and it is asked twice in each poll.
async fn wanted() -> String {
    let (mut giver, mut taker) = want::new();
    let task = spawn(poll_fn(move |context| {
        let _ = giver.poll_want(context);
        giver.poll_want(context)
    }));
    settle().await;
    taker.want();
    format!("{:?}", task.await.unwrap().is_ok())
}

/// A future keeps a waker unless it has one that matches. It runs in a task, in a child, and in the body of `main`.
async fn waker_list() -> String {
    async fn count_wakers() -> usize {
        let (kept, bell) = (Mutex::new(Vec::<Waker>::new()), tokio::sync::Notify::new());
        let keep = poll_fn(|context| {
            let mut kept = kept.lock().unwrap();
            if !kept.iter().any(|waker| waker.will_wake(context.waker())) {
                kept.push(context.waker().clone());
            }
            Poll::<()>::Pending
        });
        tokio::select! {
            biased;
            () = tokio::time::timeout(Duration::from_secs(3600), keep).map(drop) => {}
            () = bell.notified() => {}
            () = settle() => {}
        }
        kept.into_inner().unwrap().len()
    }
    let children: Vec<usize> = futures::stream::iter(0..2).map(|_| count_wakers()).buffered(2).collect().await;
    format!("{} {children:?} {}", spawn(count_wakers()).await.unwrap(), count_wakers().await)
}

async fn futures_own() -> String {
    let (mut sender, receiver) = futures::channel::mpsc::channel::<u32>(1);
    let (bell, rung) = futures::channel::oneshot::channel::<u32>();
    let (shared, lock) = (rung.shared(), Arc::new(tokio::sync::Mutex::new(0)));
    let child = move |number: u32| {
        let (shared, lock) = (shared.clone(), Arc::clone(&lock));
        async move {
            let mut total = lock.lock().await;
            *total += number + shared.await.unwrap();
            *total
        }
    };
    let totals = spawn(receiver.map(child).buffer_unordered(40).collect::<Vec<u32>>());
    for number in 0..35 {
        sender.send(number).await.unwrap();
    }
    settle().await;
    bell.send(1).unwrap();
    drop(sender);
    format!("{:?}", totals.await.unwrap())
}

#[derive(Clone)]
struct Spawner;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, future: F) {
        spawn(future);
    }
}

async fn echo(request: hyper::Request<Incoming>) -> hyper::Result<hyper::Response<Full<Bytes>>> {
    let body = request.into_body().collect().await?.to_bytes();
    settle().await;
    Ok(hyper::Response::new(Full::new(body)))
}

macro_rules! http {
    (|$server_io:ident| $serve:expr, |$client_io:ident| $handshake:expr) => {
        async {
            let (client, server) = tokio::io::duplex(4096);
            let ($client_io, $server_io) = (TokioIo::new(client), TokioIo::new(server));
            spawn($serve);
            let (mut sender, connection) = $handshake.await.unwrap();
            spawn(connection);
            let mut lengths = Vec::new();
            for len in [0, 100, 100_000] {
                sender.ready().await.unwrap();
                let request = hyper::Request::post("http://localhost/").body(Full::new(Bytes::from(vec![7; len])));
                let response = sender.send_request(request.unwrap()).await.unwrap();
                lengths.push(response.into_body().collect().await.unwrap().to_bytes().len());
                settle().await;
            }
            format!("{lengths:?}")
        }
    };
}

#[crate::entry(flavor = "current_thread")]
async fn all() {
    use hyper::client::conn as client;
    use hyper::server::conn as server;
    use hyper::service::service_fn;
    let parts: [(&str, LocalBoxFuture<'_, String>); 13] = [
        (
            "flume",
            pool!(flume::unbounded(), |receiver| receiver.recv_async(), |sender, job| sender.send_async(job))
                .boxed_local(),
        ),
        (
            "async-channel",
            pool!(async_channel::bounded(1), |receiver| receiver.recv(), |sender, job| sender.send(job)).boxed_local(),
        ),
        (
            "kanal",
            pool!(kanal::unbounded_async(), |receiver| receiver.recv(), |sender, job| sender.send(job)).boxed_local(),
        ),
        ("async-lock", queue!(async_lock::Mutex::new(Vec::new())).boxed_local()),
        ("futures' Mutex", queue!(futures::lock::Mutex::new(Vec::new())).boxed_local()),
        ("Tokio's Mutex", queue!(tokio::sync::Mutex::new(Vec::new())).boxed_local()),
        ("async-once-cell", once_cell().boxed_local()),
        ("event-listener", events().boxed_local()),
        ("want", wanted().boxed_local()),
        ("a list of wakers", waker_list().boxed_local()),
        ("futures", futures_own().boxed_local()),
        (
            "HTTP/1",
            http!(
                |io| server::http1::Builder::new().auto_date_header(false).serve_connection(io, service_fn(echo)),
                |client_io| client::http1::handshake(client_io)
            )
            .boxed_local(),
        ),
        (
            "HTTP/2",
            http!(
                |io| server::http2::Builder::new(Spawner)
                    .auto_date_header(false)
                    .serve_connection(io, service_fn(echo)),
                |client_io| client::http2::handshake(Spawner, client_io)
            )
            .boxed_local(),
        ),
    ];
    for (name, part) in parts {
        let result = counted(part).await;
        settle().await;
        println!("{name}: {result}, in {} polls", POLLS.swap(0, Relaxed));
    }
}

/// On this runtime, `block_on` has yet another kind of waker.
#[crate::entry(worker_threads = 1)]
async fn in_a_multi_thread_root() {
    let is_like_its_clone = poll_fn(|context| Poll::Ready(context.waker().clone().will_wake(context.waker())));
    println!("root: {:?}", join(is_like_its_clone, waker_list()).await);
}

pub fn run() {
    all();
    in_a_multi_thread_root();
}
