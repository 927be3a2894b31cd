//! Wakers behave as they do without us, and the process itself can ask where its tasks wait.

use crate::support::*;
use futures_util::future::{self, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use pollcatch::Catcher;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Poll, Waker};

type Errand = (Waker, Arc<AtomicBool>, u64);

/// It is ready once another thread has cloned, dropped and woken its waker in ways that the seed picks.
fn errand(helpers: &[mpsc::Sender<Errand>], seed: u64) -> impl Future<Output = ()> + use<> {
    let (helper, is_done) = (helpers[seed as usize % helpers.len()].clone(), Arc::new(AtomicBool::new(false)));
    future::poll_fn(move |context| match is_done.load(SeqCst) {
        true => Poll::Ready(()),
        false => {
            helper.send((context.waker().clone(), is_done.clone(), seed)).map_or(Poll::Ready(()), |()| Poll::Pending)
        }
    })
}

fn help(errands: mpsc::Receiver<Errand>) {
    // Some wakers outlive their tasks, their runtime and the `Catcher`.
    let mut kept: Vec<Waker> = Vec::new();
    for (waker, is_done, seed) in errands {
        let mut random = fastrand::Rng::with_seed(seed);
        kept.extend(vec![waker.clone(); random.usize(..3)]);
        is_done.store(true, SeqCst);
        if random.bool() {
            waker.wake()
        } else {
            waker.wake_by_ref()
        }
        if kept.len() > 50 {
            Some(kept.swap_remove(random.usize(..kept.len())))
                .filter(|_| random.bool())
                .into_iter()
                .for_each(Waker::wake);
        }
    }
}

async fn chores(helpers: Vec<mpsc::Sender<Errand>>, lock: Arc<tokio::sync::Mutex<()>>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..8 {
        let kind = random.u8(..7);
        let mut next = || errand(&helpers, random.u64(..));
        match kind {
            0 => next().await,
            1 => _ = future::join_all((0..9).map(|_| next())).await,
            2 => _ = future::select(next(), future::pending::<()>()).await,
            3 => _ = (0..4).map(|_| next()).collect::<FuturesUnordered<_>>().count().await,
            4 => _ = Some(next().shared()).map(|shared| future::join(shared.clone(), shared)).unwrap().await,
            5 => _ = (lock.lock().await, next().await),
            _ if seed.is_multiple_of(5) => std::panic::resume_unwind(Box::new(())),
            _ => tokio::task::yield_now().await,
        }
    }
}

#[test]
fn stress_no_wake_is_lost_and_no_task_is_leaked() {
    isolated(|| {
        let (helpers, threads): (Vec<_>, Vec<_>) = (0..3)
            .map(|_| mpsc::channel())
            .map(|(sender, errands)| (sender, std::thread::spawn(|| help(errands))))
            .unzip();
        let (mut catcher, token, mut random) = (None, Arc::new(()), fastrand::Rng::with_seed(21));
        for round in 0..6 {
            let (runtime, lock) = (runtime(round % 4), Arc::default());
            // An output that nobody takes lives until its task is freed.
            let spawn = |seed| {
                runtime.spawn(chores(helpers.clone(), Arc::clone(&lock), seed).map({
                    let token = token.clone();
                    move |()| token
                }))
            };
            let tasks: Vec<_> = (0..300).map(|_| spawn(random.u64(..))).collect();
            catcher = catcher.take().is_none().then(|| Catcher::builder("stress.jfr").start().unwrap());
            runtime.block_on(async {
                for task in tasks {
                    random.bool().then(|| task.abort());
                    let _ = tokio::time::timeout(ms(100_000), task).await.expect("a wake was lost");
                }
            });
            (0..100).for_each(|_| drop(spawn(random.u64(..))));
        }
        drop(helpers);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(Arc::strong_count(&token), 1);
        assert!(analyse(".").coverage.polls_seen.tasks > 300);
    });
}

#[test]
fn a_future_that_wakes_the_waker_which_it_replaces_still_parks() {
    isolated(|| {
        let (_catcher, polls) = (Catcher::builder("want.jfr").start().unwrap(), Arc::new(AtomicU32::new(0)));
        let (counted, mut stored) = (polls.clone(), None::<Waker>);
        let fussy = future::poll_fn(move |context| {
            counted.fetch_add(1, SeqCst);
            if !stored.as_ref().is_some_and(|stored| stored.will_wake(context.waker())) {
                stored.replace(context.waker().clone()).into_iter().for_each(Waker::wake);
            }
            Poll::<()>::Pending
        });
        runtime(0).block_on(async {
            tokio::spawn(future::join(fussy, tokio::time::sleep(ms(20))));
            tokio::time::sleep(ms(300)).await;
        });
        assert!((1..=4).contains(&polls.load(SeqCst)), "{polls:?}");
    });
}

async fn wants_the_key(key: Arc<tokio::sync::Mutex<()>>) {
    drop(key.lock().await);
}

#[test]
fn tasks_and_on_wait_answer_while_every_worker_is_blocked() {
    isolated(|| {
        let (told, findings) = mpsc::channel();
        let _catcher =
            Catcher::builder("a.jfr").on_wait(move |found| _ = told.send(found.to_string())).start().unwrap();
        let (runtime, key, barrier) = (runtime(1), Arc::new(tokio::sync::Mutex::new(())), Arc::new(Barrier::new(2)));
        let (_guard, its) = (key.blocking_lock(), barrier.clone());
        (0..3).for_each(|_| drop(runtime.spawn(wants_the_key(key.clone()))));
        runtime.spawn(async move { (its.wait(), its.wait()) });
        barrier.wait();
        let listed = pollcatch::tasks().to_string();
        assert!(listed.contains("3 tasks at it::awaits::wants_the_key  tests/it/awaits.rs:"), "{listed}");
        assert!(findings.recv_timeout(ms(60_000)).unwrap().contains("wants_the_key"));
        assert_eq!(pollcatch::counters().unwrap().stuck_tasks, 3);
        barrier.wait();
    });
}

#[test]
fn a_hung_test_fails_with_its_tasks_lines() {
    let ended = child(&[], || {
        let root = async {
            let key = Arc::new(tokio::sync::Mutex::new(()));
            let _guard = key.lock().await;
            tokio::spawn(wants_the_key(key.clone())).await.unwrap();
        };
        let builder = tokio::runtime::Builder::new_current_thread();
        pollcatch::__private::run_test(builder, "hung", None, Some("1s"), &[], root, |mut builder, root| {
            builder.build().unwrap().block_on(root)
        });
    });
    assert!(!ended.status.success() && ended.stderr.contains("wants_the_key  tests/it/awaits.rs:"), "{}", ended.stderr);
}
