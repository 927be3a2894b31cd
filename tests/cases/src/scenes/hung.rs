//! Programs for `dump`. Each prints a line once it has settled, and then stays as it is.

use super::{ms, variant};
use futures_util::future::{FutureExt, join_all};
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, RwLock, Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};

type Account = Arc<Mutex<u32>>;

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

async fn swap(first: Account, second: Account, both: Arc<tokio::sync::Barrier>) {
    let mut left = first.lock().await;
    both.wait().await;
    *left += *second.lock().await; // takes the second lock
}

async fn patient_swap(first: Account, second: Account, both: Arc<tokio::sync::Barrier>) {
    let _left = first.lock().await;
    both.wait().await;
    drop(timeout(HOUR, second.lock()).await); // has a way out
}

async fn audit(account: Account) {
    *account.lock().await += 1; // waits behind a deadlock
}

async fn touch(account: Account) {
    *account.lock().await += 1;
}

async fn abandons(account: Account) {
    let held = account.lock().await;
    let mut early = touch(Arc::clone(&account)).boxed();
    assert!(timeout(ms(5), &mut early).await.is_err());
    drop(held);
    touch(Arc::clone(&account)).await; // keeps a future unpolled
    early.await;
}

async fn twice(pool: &Semaphore) {
    let _first = pool.acquire().await;
    tokio::task::yield_now().await;
    drop(pool.acquire().await); // takes a second permit
}

async fn after_you(theirs: oneshot::Receiver<()>, ours: oneshot::Sender<()>) {
    theirs.await.unwrap(); // awaits the other's answer
    ours.send(()).unwrap();
}

async fn lets_go(account: Account) {
    let guard = account.lock().await;
    tokio::task::yield_now().await;
    if *guard == 0 {
        drop(guard);
    }
    sleep(HOUR).await; // holds nothing
}

async fn refresh(cache: Arc<RwLock<u8>>, mut origin: TcpStream) {
    let mut entry = cache.write().await;
    *entry = origin.read_u8().await.unwrap(); // holds a lock over a read
}

async fn feed(outbox: mpsc::Sender<u8>, done: oneshot::Sender<()>) {
    for item in 0..2 {
        outbox.send(item).await.unwrap(); // fills the channel
    }
    done.send(()).unwrap();
}

async fn drain(mut inbox: mpsc::Receiver<u8>, done: oneshot::Receiver<()>) {
    done.await.unwrap(); // reads only after the end
    inbox.recv().await;
}

async fn forgotten() {
    std::future::pending::<()>().await; // has no waker
}

#[crate::entry]
pub async fn hung() {
    for is_patient in [false, true] {
        let (a, b, both) = (Account::default(), Account::default(), Arc::new(tokio::sync::Barrier::new(2)));
        tokio::spawn(swap(Arc::clone(&a), Arc::clone(&b), Arc::clone(&both)));
        if is_patient {
            tokio::spawn(patient_swap(b, a, both));
        } else {
            tokio::spawn(swap(b, Arc::clone(&a), both));
            while a.try_lock().is_ok() {
                sleep(ms(1)).await;
            }
            tokio::spawn(audit(a));
        }
    }
    tokio::spawn(abandons(Account::default()));
    tokio::spawn(async {
        let pool = Semaphore::new(2);
        join_all([twice(&pool), twice(&pool)]).await;
    });
    tokio::spawn(async {
        let pool = Semaphore::new(2);
        stream::iter(0..2).map(|_| twice(&pool)).buffer_unordered(2).count().await;
    });
    let ((first, from_first), (second, from_second)) = (oneshot::channel(), oneshot::channel());
    tokio::spawn(after_you(from_first, second));
    tokio::spawn(after_you(from_second, first));
    let ((outbox, inbox), (done, is_done)) = (mpsc::channel(1), oneshot::channel());
    tokio::spawn(feed(outbox, done));
    tokio::spawn(drain(inbox, is_done));
    tokio::spawn(lets_go(Account::default()));
    tokio::spawn(forgotten());

    let (origin, cache) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(RwLock::new(0)));
    tokio::spawn(refresh(Arc::clone(&cache), TcpStream::connect(origin.local_addr().unwrap()).await.unwrap()));
    while cache.try_read().is_ok() {
        sleep(ms(1)).await;
    }
    tokio::spawn(async move { *cache.read().await });
    join_all((0..1000).map(|_| tokio::spawn(tokio::task::yield_now()))).await;
    for _ in 0..variant().parse().unwrap_or(0) {
        tokio::spawn(sleep(HOUR));
    }
    sleep(ms(300)).await;
    println!("{}", origin.local_addr().unwrap());
    sleep(HOUR).await; // is the body of main
}

/// Locks that are held over awaits, a pool, an actor and idle workers, none of which ever stops.
#[crate::entry]
pub async fn bustling() {
    let (account, pool) = (Account::default(), Arc::new(Semaphore::new(3)));
    let (outbox, mut inbox) = mpsc::channel::<oneshot::Sender<()>>(2);
    tokio::spawn(async move {
        while let Some(reply) = inbox.recv().await {
            sleep(ms(1)).await;
            reply.send(()).unwrap();
        }
    });
    for _ in 0..20 {
        let (account, pool, outbox) = (Arc::clone(&account), Arc::clone(&pool), outbox.clone());
        tokio::spawn(async move {
            loop {
                let _permit = pool.acquire().await;
                let mut guard = account.lock().await;
                let (reply, answer) = oneshot::channel();
                outbox.send(reply).await.unwrap();
                answer.await.unwrap();
                *guard = guard.wrapping_add(1);
            }
        });
    }
    let (_jobs, queue) = mpsc::channel::<()>(1);
    let queue = Arc::new(Mutex::new(queue));
    for queue in [Arc::clone(&queue), queue] {
        tokio::spawn(async move { while queue.lock().await.recv().await.is_some() {} });
    }
    println!("serving");
    sleep(HOUR).await;
}
