//! Healthy programs that wait a lot.

use super::stalls::Database;
use super::time::{ask, peer};
use super::{ms, variant};
use std::sync::Arc;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::spawn;
use tokio::sync::{Barrier, Mutex, Notify, RwLock, Semaphore, broadcast, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

/// Spawns that many tasks, each with a clone of the value.
fn crowd<T: Clone, F: Future<Output = ()> + Send + 'static>(count: usize, shared: &T, task: impl Fn(T) -> F) {
    for _ in 0..count {
        spawn(task(shared.clone()));
    }
}

async fn shared_receiver() {
    let (jobs, queue) = mpsc::channel(8);
    crowd(8, &Arc::new(Mutex::new(queue)), |queue| async move { while queue.lock().await.recv().await.is_some() {} });
    while jobs.send(()).await.is_ok() {
        sleep(ms(250)).await;
    }
}

async fn long_queue() {
    crowd(400, &Arc::new(Semaphore::new(2)), |limit| async move {
        let _permit = limit.acquire().await;
        sleep(ms(30)).await;
    });
}

async fn slow_reader() {
    let (sender, mut receiver) = mpsc::channel(1);
    crowd(32, &sender, |sender| async move { while sender.send(()).await.is_ok() {} });
    while receiver.recv().await.is_some() {
        sleep(ms(50)).await;
    }
}

async fn rate_limit() {
    crowd(100, &Arc::new(Mutex::new(())), |turn| async move {
        let _turn = turn.lock().await;
        sleep(ms(50)).await;
    });
}

async fn busy_pool() {
    crowd(200, &bb8::Pool::builder().max_size(2).build(Database).await.unwrap(), |pool| async move {
        let _connection = pool.get().await;
        sleep(ms(50)).await;
    });
}

async fn readers_and_writers() {
    let table = Arc::new(RwLock::new(0));
    crowd(20, &table, |table| async move {
        loop {
            let _table = table.read().await;
            sleep(ms(20)).await;
        }
    });
    loop {
        *table.write().await += 1;
        sleep(ms(100)).await;
    }
}

async fn ramp_up() {
    let mut clients = Vec::new();
    loop {
        let (client, mut served) = UnixStream::pair().unwrap();
        spawn(async move { served.read_u8().await });
        clients.push(client);
        sleep(ms(10)).await;
    }
}

async fn slow_peer() {
    let mut peer = peer();
    loop {
        ask(&mut peer, 500).await;
    }
}

async fn subscribers() {
    let (news, _) = broadcast::channel::<()>(1);
    crowd(200, &news, |news| async move { news.subscribe().recv().await.unwrap_or(()) });
}

async fn watchers() {
    let (config, seen) = watch::channel(0);
    crowd(200, &seen, |mut seen| async move { while seen.changed().await.is_ok() {} });
    for version in 0..10 {
        config.send(version).unwrap();
        sleep(ms(10)).await;
    }
    config.closed().await;
}

async fn late_party() {
    crowd(3, &Arc::new(Barrier::new(4)), |party| async move { _ = party.wait().await });
}

async fn until_shutdown() {
    crowd(200, &Arc::new(Notify::new()), |shutdown| async move { shutdown.notified().await });
}

async fn supervisor() {
    let mut children = JoinSet::new();
    for _ in 0..20 {
        children.spawn(async {
            let mut ticks = interval(ms(200));
            loop {
                ticks.tick().await;
            }
        });
    }
    children.join_next().await;
}

async fn long_job() {
    tokio::task::spawn_blocking(|| std::thread::sleep(ms(3200))).await.unwrap();
}

async fn blocks_on_a_channel() {
    let (_sender, receiver) = std::sync::mpsc::channel::<()>();
    let _ = tokio::task::block_in_place(|| receiver.recv_timeout(ms(3200)));
}

async fn slow_actor() {
    let (requests, mut inbox) = mpsc::unbounded_channel::<oneshot::Sender<()>>();
    crowd(20, &requests, |requests| async move {
        loop {
            let (reply, answer) = oneshot::channel();
            if requests.send(reply).is_err() || answer.await.is_err() {
                break;
            }
        }
    });
    while let Some(reply) = inbox.recv().await {
        sleep(ms(80)).await;
        let _ = reply.send(());
    }
}

/// The variant is the number of the program.
#[crate::entry]
pub async fn patient() {
    match variant().parse().unwrap() {
        0 => spawn(shared_receiver()),
        1 => spawn(long_queue()),
        2 => spawn(slow_reader()),
        3 => spawn(rate_limit()),
        4 => spawn(busy_pool()),
        5 => spawn(readers_and_writers()),
        6 => spawn(ramp_up()),
        7 => spawn(slow_peer()),
        8 => spawn(subscribers()),
        9 => spawn(watchers()),
        10 => spawn(late_party()),
        11 => spawn(until_shutdown()),
        12 => spawn(supervisor()),
        13 => spawn(long_job()),
        14 => spawn(blocks_on_a_channel()),
        15 => spawn(slow_actor()),
        other => panic!("there is no program {other}"),
    };
    sleep(ms(3000)).await;
}
