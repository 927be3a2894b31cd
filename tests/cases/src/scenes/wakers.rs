//! Awaits that are easy to lose, and programs that we could slow down or break.

use super::{ms, variant};
use futures_util::future::{FutureExt, join_all};
use futures_util::stream::{self, StreamExt};
use std::pin::{Pin, pin};
use tokio::sync::{Mutex, mpsc};
use tokio::task::yield_now;
use tokio::time::{interval, sleep};

macro_rules! deadlocked {
    ($lock:ident) => {
        let $lock = Mutex::new(());
        let _first = $lock.lock().await;
    };
}

async fn in_join_all() {
    deadlocked!(lock);
    drop(lock.lock().await); // is stuck in join_all
}

async fn in_buffered(number: u32) {
    deadlocked!(lock);
    if number > 1 {
        drop(lock.lock().await); // is stuck in buffer_unordered
    }
}

async fn in_shared() {
    deadlocked!(lock);
    drop(lock.lock().await); // is stuck in a Shared
}

#[crate::entry(worker_threads = 2)]
pub async fn children() {
    if variant() != "fixed" {
        tokio::spawn(join_all((0..31).map(|_| in_join_all())));
        tokio::spawn(stream::iter(0..100).map(in_buffered).buffer_unordered(6).count());
        tokio::spawn(in_shared().shared());
    }
    sleep(ms(2000)).await;
}

async fn beside_a_heartbeat() {
    deadlocked!(lock);
    drop(lock.lock().await); // is stuck beside a heartbeat
}

async fn polled_twice() {
    deadlocked!(lock);
    drop(lock.lock().await); // is stuck and polled twice
}

#[crate::entry(worker_threads = 2)]
pub async fn heartbeat() {
    tokio::spawn(async {
        let (mut work, mut beats) = (pin!(beside_a_heartbeat()), interval(ms(50)));
        loop {
            tokio::select! { () = &mut work => break, _ = beats.tick() => {} }
        }
    });
    tokio::spawn(async {
        let (mut work, mut beats) = (pin!(polled_twice()), interval(ms(50)));
        std::future::poll_fn(|context| {
            if beats.poll_tick(context).is_ready() {
                context.waker().wake_by_ref();
            }
            let _ = work.as_mut().poll(context);
            work.as_mut().poll(context)
        })
        .await;
    });
    sleep(ms(2500)).await;
}

/// Its task is always running or woken.
#[crate::entry(worker_threads = 2)]
pub async fn never_parks() {
    tokio::spawn(async {
        let mut work = pin!(beside_a_heartbeat());
        loop {
            tokio::select! { biased; () = &mut work => break, () = yield_now() => {} }
            std::thread::sleep(ms(1));
        }
    });
    sleep(ms(2500)).await;
}

#[crate::entry(worker_threads = 2)]
pub async fn branches() {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..16).map(|_| mpsc::channel::<()>(1)).unzip();
    std::mem::forget(senders);
    let [
        mut a,
        mut b,
        mut c,
        mut d,
        mut e,
        mut f,
        mut g,
        mut h,
        mut i,
        mut j,
        mut k,
        mut l,
        mut m,
        mut n,
        mut o,
        mut p,
    ] = receivers.try_into().unwrap();
    tokio::spawn(async move {
        tokio::select! {
            _ = a.recv() => {}, _ = b.recv() => {}, _ = c.recv() => {}, _ = d.recv() => {},
            _ = e.recv() => {}, _ = f.recv() => {}, _ = g.recv() => {}, _ = h.recv() => {},
            _ = i.recv() => {}, _ = j.recv() => {}, _ = k.recv() => {}, _ = l.recv() => {},
            _ = m.recv() => {}, _ = n.recv() => {}, _ = o.recv() => {}, _ = p.recv() => {},
        }
    });
    sleep(ms(500)).await;
}

fn walk(depth: u32) -> Pin<Box<dyn Future<Output = u64> + Send>> {
    Box::pin(async move {
        if depth == 0 {
            yield_now().await;
            return 1;
        }
        let left = walk(depth - 1).await;
        let right = walk(depth - 1).await;
        left + right
    })
}

/// The walk has more distinct stacks than there can be sites.
#[crate::entry(worker_threads = 2)]
pub async fn recursion() {
    assert_eq!(tokio::spawn(walk(15)).await.unwrap(), 1 << 15);
    tokio::spawn(async {
        deadlocked!(lock);
        drop(lock.lock().await); // is stuck after a recursion
    });
    sleep(ms(2000)).await;
}

/// The memory that is the process's alone, in KiB, once the allocator has given back what it can.
fn anonymous_kib() -> u64 {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok()).unwrap()
}

/// It ends once a burst of tasks has left little behind, or fails after a minute.
#[crate::entry(worker_threads = 2)]
pub async fn burst() {
    async fn come_and_go(count: usize) {
        let barrier = std::sync::Arc::new(tokio::sync::Barrier::new(count));
        let wait = |barrier: std::sync::Arc<tokio::sync::Barrier>| async move { barrier.wait().await.is_leader() };
        let tasks: Vec<_> = (0..count).map(|_| tokio::spawn(wait(barrier.clone()))).collect();
        for task in tasks {
            task.await.unwrap();
        }
    }
    come_and_go(100).await;
    sleep(ms(500)).await;
    let before = anonymous_kib();
    // Their records take 48 MiB.
    come_and_go(400_000).await;
    for _ in 0..600 {
        if anonymous_kib() < before + 8 * 1024 {
            return;
        }
        sleep(ms(100)).await;
    }
    panic!("{before} KiB have become {}", anonymous_kib());
}

/// Its first task awaits with next to no stack left.
pub fn small_stacks() {
    /// What is left for Tokio's clone of the waker, and for ours. A debug build's frames are large.
    const LEFT: usize = if cfg!(debug_assertions) { 32 << 10 } else { 2 << 10 };

    fn lowest_address() -> usize {
        // SAFETY: the attributes are filled before they are read.
        unsafe {
            let (mut attributes, mut low, mut len) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
            libc::pthread_getattr_np(libc::pthread_self(), &mut attributes);
            libc::pthread_attr_getstack(&attributes, &mut low, &mut len);
            low.addr()
        }
    }

    fn near_the_end(lowest: usize, call: &mut dyn FnMut()) {
        let padding = std::hint::black_box([0u8; 128]);
        if padding.as_ptr().addr() - lowest > LEFT {
            near_the_end(lowest, call)
        } else {
            call()
        }
        std::hint::black_box(&padding);
    }

    let first = std::future::poll_fn(|context| {
        near_the_end(lowest_address(), &mut || drop(context.waker().clone()));
        std::task::Poll::Ready(())
    });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_stack_size(64 << 10).build().unwrap();
    runtime.block_on(runtime.spawn(first)).unwrap();
    println!("the first task has ended");
}
