//! A test that runs out of time. It is here because a dump needs this package's debug types.

use tokio::sync::Mutex;

async fn lock_both(first: &Mutex<()>, second: &Mutex<()>) {
    let _held = first.lock().await;
    tokio::task::yield_now().await;
    drop(second.lock().await);
}

#[pollcatch::test(threshold = "1m", timeout = "1s")]
#[should_panic(expected = "Deadlock: 2 tasks wait for each other")]
async fn it_fails_with_the_cycle() {
    static LOCKS: [Mutex<()>; 2] = [const { Mutex::const_new(()) }; 2];
    let tasks = [0, 1].map(|first| tokio::spawn(lock_both(&LOCKS[first], &LOCKS[1 - first])));
    for task in tasks {
        task.await.unwrap();
    }
}
