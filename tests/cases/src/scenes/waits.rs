//! Tasks that are slow or stuck though no poll is long.

use super::{compute, die_after, ms, variant};
use std::pin::Pin;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Notify, Semaphore, mpsc, oneshot, watch};
use tokio::time::sleep;

async fn restock(shelf: &Mutex<u32>) {
    *shelf.lock().await += 1; // queues behind its own future
}

async fn abandon_a_waiter(shelf: Arc<Mutex<u32>>) {
    let mut earlier = Box::pin(restock(&shelf));
    tokio::select! {
        biased;
        () = &mut earlier => {}
        () = std::future::ready(()) => restock(&shelf).await,
    }
}

async fn ask(questions: mpsc::Sender<u32>, _answers: mpsc::Receiver<u32>) {
    for question in 0.. {
        questions.send(question).await.unwrap(); // waits for room to ask
    }
}

async fn answer(mut questions: mpsc::Receiver<u32>, answers: mpsc::Sender<u32>) {
    while let Some(question) = questions.recv().await {
        answers.send(question).await.unwrap(); // waits for room to answer
    }
}

async fn admit(listener: TcpListener, places: Arc<Semaphore>) {
    loop {
        let place = places.clone().acquire_owned().await.unwrap(); // waits for a free place
        let (mut client, _) = listener.accept().await.unwrap();
        tokio::spawn(async move {
            let _ = client.read_u8().await; // reads from an idle client
            drop(place);
        });
    }
}

async fn publish(mut subscriber: TcpStream) {
    loop {
        subscriber.write_all(&[0; 1 << 16]).await.unwrap(); // writes to one who never reads
    }
}

async fn either(bell: Arc<Notify>, letter: oneshot::Receiver<()>) {
    let ring = async {
        bell.notified().await; // waits for the bell
    };
    let post: Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(async {
        letter.await.unwrap(); // waits for the letter
    });
    tokio::select! { () = ring => {}, () = post => {} }
}

async fn supervise() {
    let (first, second) = (tokio::spawn(sleep(ms(600_000))), tokio::spawn(sleep(ms(600_000))));
    tokio::select! { _ = first => {}, _ = second => {} } // waits for either task
}

async fn sell(stock: Arc<Mutex<()>>, sales: mpsc::Sender<()>) {
    let _stock = stock.lock().await; // waits for the stock
    sales.send(()).await.unwrap(); // sends under the lock
}

/// The lock was free when its holder took it.
#[crate::entry(worker_threads = 2)]
pub async fn deadlock() {
    let (stock, (sales, _unread)) = (Arc::default(), mpsc::channel(1));
    for _ in 0..4 {
        tokio::spawn(sell(Arc::clone(&stock), sales.clone()));
        sleep(ms(50)).await;
    }
    sleep(ms(2000)).await;
    super::die();
}

struct Forgetful;

impl Future for Forgetful {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut std::task::Context<'_>) -> std::task::Poll<()> {
        std::task::Poll::Pending
    }
}

/// Every kind of hang at once, until the process dies as the variant says.
#[crate::entry(worker_threads = 2)]
pub async fn hangs() {
    let shelf = Arc::new(Mutex::new(0));
    let guard = shelf.clone().lock_owned().await;
    let abandoned = tokio::spawn(abandon_a_waiter(shelf));
    let ((to_answer, questions), (to_ask, answers)) = (mpsc::channel(2), mpsc::channel(2));
    tokio::spawn(ask(to_answer, answers));
    tokio::spawn(answer(questions, to_ask));

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, mut clients) = (listener.local_addr().unwrap(), Vec::new());
    clients.push(TcpStream::connect(address).await.unwrap());
    tokio::spawn(publish(listener.accept().await.unwrap().0));
    tokio::spawn(admit(listener, Arc::new(Semaphore::new(20))));
    for _ in 0..25 {
        clients.push(TcpStream::connect(address).await.unwrap());
    }
    let (_sender, letter) = oneshot::channel();
    tokio::spawn(either(Arc::default(), letter));
    tokio::spawn(supervise());
    tokio::spawn(Forgetful);
    sleep(ms(500)).await;
    drop(guard);
    die_after(4000);
    abandoned.await.unwrap(); // waits in the body of main
}

async fn fetch_price() {
    sleep(ms(30)).await; // is awaited under the lock
}

async fn quote(prices: Arc<Mutex<()>>, blocking: Arc<std::sync::Mutex<()>>) {
    if variant() == "blocking" {
        let _prices = blocking.lock().unwrap();
        return std::thread::sleep(ms(30));
    }
    let _prices = prices.lock().await; // queues for the prices
    fetch_price().await;
}

#[crate::entry(worker_threads = 2)]
pub async fn lock_queue() {
    let (prices, blocking) = (Arc::default(), Arc::default());
    let quotes: Vec<_> = (0..40).map(|_| tokio::spawn(quote(Arc::clone(&prices), Arc::clone(&blocking)))).collect();
    for quote in quotes {
        quote.await.unwrap();
    }
}

fn render_page() {
    std::thread::sleep(ms(1500)); // fills the pool
}

#[crate::entry(worker_threads = 2)]
pub async fn full_pool() {
    let render = || async { tokio::task::spawn_blocking(render_page).await.unwrap() };
    let pages: Vec<_> = (0..700).map(|_| tokio::spawn(render())).collect();
    sleep(ms(300)).await;
    tokio::spawn(async { tokio::fs::metadata(".").await.unwrap() }).await.unwrap();
    for page in pages {
        page.await.unwrap();
    }
}

async fn follow(mut settings: watch::Receiver<()>) {
    let _ = settings.changed().await; // is left behind
}

/// The end of `main` drops the sender, which wakes them all.
#[crate::entry(worker_threads = 2)]
pub async fn leak() {
    let (settings, _) = watch::channel(());
    let mut ticks = tokio::time::interval(ms(10));
    for _ in 0..300 {
        ticks.tick().await;
        for _ in 0..20 {
            drop(tokio::spawn(follow(settings.subscribe())));
        }
    }
}

/// A steady crowd, timers, messages and a lock that nobody waits long for.
#[crate::entry(worker_threads = 2)]
pub async fn healthy() {
    let ((settings, _), count) = (watch::channel(()), Arc::new(Mutex::new(0)));
    for _ in 0..2000 {
        drop(tokio::spawn(follow(settings.subscribe())));
    }
    for _ in 0..250 {
        let count = count.clone();
        tokio::spawn(async move { *count.lock().await += 1 }).await.unwrap();
        sleep(ms(10)).await;
    }
}

async fn ping(mut bell: watch::Receiver<()>) {
    bell.changed().await.unwrap(); // is woken and must wait
}

#[crate::entry(flavor = "current_thread")]
pub async fn victims() {
    for _ in 0..3 {
        let (bell, _) = watch::channel(());
        let pings: Vec<_> = (0..10).map(|_| tokio::spawn(ping(bell.subscribe()))).collect();
        sleep(ms(50)).await;
        tokio::spawn(async move { (bell.send(()), compute(ms(150)), drop(bell)) }).await.unwrap().0.unwrap();
        for ping in pings {
            ping.await.unwrap();
        }
    }
}

/// The worker that has the driver runs the task that its timer woke, and the other sleeps on.
#[crate::entry(worker_threads = 2)]
pub async fn frozen() {
    let freeze = async {
        for _ in 0..4 {
            sleep(ms(100)).await;
            std::thread::sleep(ms(200)); // leaves the driver unpolled
        }
    };
    tokio::spawn(freeze).await.unwrap();
}
