//! Polls that sleep on a futex, each for its own reason.

use super::{compute, die_after, ms};
use std::sync::{Arc, Condvar, Mutex, RwLock, mpsc};
use std::thread;

#[crate::entry(worker_threads = 2)]
pub async fn futexes() {
    let from_channel = async {
        let (sender, receiver) = mpsc::channel::<Mutex<()>>();
        let _ = receiver.recv_timeout(ms(300)); // blocks on a channel
        drop(sender);
    };
    tokio::spawn(from_channel).await.unwrap();
    let signalled = async {
        let (ready, signal) = (Mutex::new(()), Condvar::new());
        drop(signal.wait_timeout(ready.lock().unwrap(), ms(300))); // blocks on a condition variable
    };
    tokio::spawn(signalled).await.unwrap();
    let joined = async {
        let helper = thread::spawn(|| thread::sleep(ms(300)));
        helper.join().unwrap(); // joins a thread
    };
    tokio::spawn(joined).await.unwrap();
}

fn reindex(index: &Mutex<u32>, has_lock: mpsc::Sender<()>) {
    let _index = index.lock().unwrap();
    has_lock.send(()).unwrap();
    thread::sleep(ms(500)); // works under the lock
}

fn search(index: &Mutex<u32>) -> u32 {
    *index.lock().unwrap() // waits for the worker's lock
}

#[crate::entry(worker_threads = 2)]
pub async fn held() {
    for _ in 0..3 {
        let (index, (has_lock, locked)) = (Arc::new(Mutex::new(0)), mpsc::channel());
        let its = index.clone();
        let holder = tokio::spawn(async move { reindex(&its, has_lock) });
        tokio::task::spawn_blocking(move || locked.recv()).await.unwrap().unwrap();
        tokio::spawn(async move { search(&index) }).await.unwrap();
        holder.await.unwrap();
    }
}

fn price(stock: &RwLock<u32>) -> u32 {
    *stock.read().unwrap() // reads again
}

#[crate::entry(worker_threads = 2)]
pub async fn reads_twice() {
    let total = async {
        let stock = Arc::new(RwLock::new(0));
        let (its, first) = (stock.clone(), stock.read().unwrap());
        thread::Builder::new().name("restocker".into()).spawn(move || *its.write().unwrap() += 1).unwrap();
        while stock.try_read().is_ok() {
            compute(ms(1));
        }
        die_after(2000);
        *first + price(&stock)
    };
    tokio::spawn(total).await.unwrap();
}
