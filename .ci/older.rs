//! A plain Tokio program with a queue and a long poll, for the oldest Rust and Tokio that `run` takes.

use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;

async fn quote(prices: Arc<Mutex<()>>) {
    let _prices = prices.lock().await;
    tokio::time::sleep(Duration::from_millis(30)).await;
}

async fn export() {
    std::thread::sleep(Duration::from_millis(300));
}

#[tokio::main]
async fn main() {
    let prices = Arc::default();
    for task in (0..40).map(|_| tokio::spawn(quote(Arc::clone(&prices)))).collect::<Vec<_>>() {
        task.await.unwrap();
    }
    tokio::spawn(export()).await.unwrap();
}
