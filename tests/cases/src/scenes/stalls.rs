//! Programs that work for a while, and then make no more progress.

use super::time::{ask, peer};
use super::{die, ms, variant};
use dashmap::DashMap;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Barrier, Mutex, Notify, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

/// A test that waits for an alarm gets a minute.
fn lifetime(millis: u64) -> u64 {
    if std::env::var_os("TEST_ALARMS").is_some() { 60_000 } else { millis }
}

async fn linger(millis: u64) {
    sleep(ms(lifetime(millis))).await;
}

pub struct Database;

impl bb8::ManageConnection for Database {
    type Connection = ();
    type Error = Infallible;

    async fn connect(&self) -> Result<(), Infallible> {
        Ok(())
    }

    async fn is_valid(&self, _: &mut ()) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut ()) -> bool {
        false
    }
}

async fn with_bb8(pool: bb8::Pool<Database>) {
    let _first = pool.get().await.unwrap(); // takes from bb8
    sleep(ms(20)).await;
    let _second = pool.get().await.unwrap(); // takes again from bb8
}

async fn with_deadpool(pool: deadpool::unmanaged::Pool<()>) {
    let _first = pool.get().await.unwrap(); // takes from deadpool
    sleep(ms(20)).await;
    let _second = pool.get().await.unwrap(); // takes again from deadpool
}

async fn with_tower(mut limited: impl tower::Service<(), Error = Infallible> + Clone) {
    let mut other = limited.clone();
    let _first = limited.ready().await.unwrap(); // takes from tower
    sleep(ms(20)).await;
    let _second = other.ready().await.unwrap(); // takes again from tower
}

/// The variant names the crate.
#[crate::entry]
pub async fn pool_taken_twice() {
    let bb8 = bb8::Pool::builder().max_size(2).build(Database).await.unwrap();
    let deadpool = deadpool::unmanaged::Pool::from([(), ()]);
    let tower = tower::limit::ConcurrencyLimit::new(tower::service_fn(|()| async { Ok(()) }), 2);
    for _ in 0..10 {
        match variant().as_str() {
            "bb8" => tokio::spawn(with_bb8(bb8.clone())),
            "deadpool" => tokio::spawn(with_deadpool(deadpool.clone())),
            _ => tokio::spawn(with_tower(tower.clone())),
        };
    }
    linger(2500).await;
}

async fn download(link: &mut UnixStream) {
    link.read_u8().await.unwrap(); // is never answered
}

async fn downloader(mut jobs: mpsc::UnboundedReceiver<oneshot::Sender<()>>) {
    let (mut link, mut server) = UnixStream::pair().unwrap();
    tokio::spawn(async move {
        for _ in 0..20 {
            sleep(ms(15)).await;
            server.write_u8(1).await.unwrap();
        }
        pending::<()>().await;
    });
    while let Some(done) = jobs.recv().await {
        download(&mut link).await;
        let _ = done.send(());
    }
}

#[crate::entry]
pub async fn unanswered() {
    let (jobs, queue) = mpsc::unbounded_channel();
    tokio::spawn(downloader(queue));
    for _ in 0..40 {
        let (done, finished) = oneshot::channel();
        jobs.send(done).unwrap();
        tokio::spawn(async move {
            let _ = finished.await; // waits for the download
        });
        sleep(ms(10)).await;
    }
    linger(5000).await;
}

async fn look_up(table: &Mutex<()>) {
    drop(table.lock().await); // gives up on the lock
}

#[crate::entry]
pub async fn clients_give_up() {
    let table = Arc::new(Mutex::new(()));
    let guard = Arc::clone(&table).lock_owned().await;
    tokio::spawn(async move {
        let _guard = guard;
        pending::<()>().await;
    });
    for _ in 0..lifetime(3000) / 100 {
        let table = Arc::clone(&table);
        tokio::spawn(async move { timeout(ms(200), look_up(&table)).await });
        sleep(ms(100)).await;
    }
}

fn count_peers(peers: &Mutex<Vec<u32>>) -> usize {
    let runtime = tokio::runtime::Handle::current();
    tokio::task::block_in_place(|| runtime.block_on(async { peers.lock().await.len() })) // never returns from its place
}

#[crate::entry]
pub async fn blocks_in_place_for_good() {
    tokio::spawn(async {
        let peers = Mutex::new(Vec::new());
        let _guard = peers.lock().await;
        ask(&mut peer(), 10).await;
        println!("{}", count_peers(&peers));
    });
    linger(2500).await;
    die()
}

#[crate::entry(worker_threads = 2)]
pub async fn guard_over_a_query() {
    let cache: Arc<DashMap<u32, u32>> = Arc::new(DashMap::from_iter([(1, 0)]));
    let (shared, (taken, is_taken)) = (Arc::clone(&cache), oneshot::channel());
    tokio::spawn(async move {
        let _entry = shared.get(&1);
        taken.send(()).unwrap();
        Notify::new().notified().await; // queries under a guard
    });
    is_taken.await.unwrap();
    tokio::spawn(async move {
        cache.insert(1, 2); // writes to the map
    });
    std::thread::sleep(ms(lifetime(2500)));
    die()
}

fn save_index(index: &Mutex<Vec<u32>>) {
    index.blocking_lock().push(1); // locks in a job
}

#[crate::entry]
pub async fn lock_in_a_job() {
    tokio::spawn(async {
        let index = Arc::new(Mutex::new(Vec::new()));
        let (_guard, shared) = (index.lock().await, Arc::clone(&index));
        tokio::task::spawn_blocking(move || save_index(&shared)).await.unwrap();
    });
    linger(4000).await;
    die()
}

async fn keep_session() {
    sleep(ms(1)).await;
    pending::<()>().await;
}

/// With the variant `owned`, the tasks can still be aborted.
#[crate::entry]
pub async fn left_without_wakers() {
    let mut handles: Vec<_> = (0..5).map(|_| tokio::spawn(keep_session())).collect();
    handles.retain(|_| variant() == "owned");
    sleep(ms(3000)).await;
}

async fn transfer(from: Arc<Mutex<u32>>, to: Arc<Mutex<u32>>, both: Arc<Barrier>) {
    let mut from = from.lock().await;
    both.wait().await;
    let mut to = to.lock().await; // crosses the other transfer
    (*from, *to) = (*to, *from);
}

/// It hangs until it is killed.
#[crate::entry]
pub async fn crossed() {
    let (a, b, both) = (Arc::default(), Arc::default(), Arc::new(Barrier::new(2)));
    tokio::spawn(transfer(Arc::clone(&a), Arc::clone(&b), Arc::clone(&both)));
    let other = tokio::spawn(transfer(b, a, both));
    println!("{}", std::process::id());
    other.await.unwrap();
}
