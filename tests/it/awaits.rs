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
        if kept.len() > 50
            && let Some(item) = Some(kept.swap_remove(random.usize(..kept.len()))).filter(|_| random.bool())
        {
            Waker::wake(item);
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
        let (token, mut random) = (Arc::new(()), fastrand::Rng::with_seed(21));
        let start = || Catcher::builder("stress.jfr").start().unwrap();
        for round in 0..4 {
            let (runtime, lock, catcher) = (runtime(2 + round), Arc::default(), start());
            // An output that nobody takes lives until its task is freed.
            let spawn = |seed| {
                runtime.spawn(chores(helpers.clone(), Arc::clone(&lock), seed).map({
                    let token = token.clone();
                    move |()| token
                }))
            };
            let tasks: Vec<_> = (0..300).map(|_| spawn(random.u64(..))).collect();
            runtime.block_on(async {
                for task in tasks {
                    if random.bool() {
                        task.abort();
                    }
                    let _ = tokio::time::timeout(ms(100_000), task).await.expect("a wake was lost");
                }
            });
            let counters = catcher.counters();
            assert!(counters.polls > 150 && counters.workers_watched >= 2 && pollcatch::tasks().parked().is_some());
            // These tasks and their wakers outlive one `Catcher`, and meet the next.
            let late: Vec<_> = (0..100).map(|_| spawn(random.u64(..))).collect();
            drop(catcher);
            let _next = start();
            for task in late.into_iter().take(50) {
                let _ =
                    runtime.block_on(async { tokio::time::timeout(ms(100_000), task).await }).expect("a wake was lost");
            }
        }
        drop(helpers);
        for thread in threads {
            thread.join().unwrap();
        }
        assert_eq!(Arc::strong_count(&token), 1);
        // No record outlasts its task.
        let _catcher = start();
        assert_eq!(pollcatch::tasks().parked(), Some(0));
    });
}

#[test]
fn a_future_that_wakes_the_waker_which_it_replaces_still_parks() {
    isolated(|| {
        let (_catcher, polls) = (Catcher::builder("want.jfr").start().unwrap(), Arc::new(AtomicU32::new(0)));
        let (counted, mut stored) = (polls.clone(), None::<Waker>);
        let fussy = future::poll_fn(move |context| {
            counted.fetch_add(1, SeqCst);
            if !stored.as_ref().is_some_and(|stored| stored.will_wake(context.waker()))
                && let Some(item) = stored.replace(context.waker().clone())
            {
                Waker::wake(item);
            }
            Poll::<()>::Pending
        });
        runtime(0).block_on(async {
            tokio::spawn(future::join(fussy, tokio::time::sleep(ms(20))));
            tokio::time::sleep(ms(300)).await;
        });
        assert_eq!(polls.load(SeqCst), 2, "once at its start, and once for the timer");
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
        for _ in 0..3 {
            drop(runtime.spawn(wants_the_key(key.clone())));
        }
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
fn polls_map_no_memory_for_their_tasks_and_waits() {
    isolated(|| {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        let key = Arc::new(tokio::sync::Mutex::new(()));
        let (runtime, _guard) = (runtime(1), key.blocking_lock());
        // The worker has set itself up before this poll begins.
        let forbid = async { filter_calls(&[libc::SYS_mmap], libc::SECCOMP_RET_KILL_PROCESS) };
        runtime.block_on(runtime.spawn(forbid)).unwrap();
        for _ in 0..10_000 {
            drop(runtime.spawn(wants_the_key(key.clone())));
        }
        runtime.block_on(runtime.spawn(async { tokio::time::sleep(ms(1)).await })).unwrap();
        let parked = "10000 tasks at it::awaits::wants_the_key";
        eventually(parked, || pollcatch::tasks().to_string().contains(parked));
    });
}

async fn wants_a_foreign_key(key: Arc<async_lock::Mutex<()>>) {
    drop(key.lock().await);
}

#[test]
fn awaits_inside_our_own_wrappers_are_seen_and_counted_once() {
    isolated(|| {
        use pollcatch::FutureExt as _;
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        let (key, foreign) = (Arc::new(tokio::sync::Mutex::new(())), Arc::new(async_lock::Mutex::new(())));
        let (runtime, _guards) = (runtime(0), (key.blocking_lock(), foreign.lock_blocking()));
        runtime.spawn(wants_the_key(key.clone()).measure());
        runtime.spawn(wants_a_foreign_key(foreign.clone()).profile("foreign"));
        runtime.block_on(tokio::task::yield_now());
        let listed = pollcatch::tasks().to_string();
        let parts = [
            "2 of 2 tasks parked",
            "1 task at it::awaits::wants_the_key ",
            "1 task at it::awaits::wants_a_foreign_key ",
        ];
        assert!(parts.iter().all(|part| listed.contains(part)) && !listed.contains("measured"), "{listed}");
    });
}

#[test]
fn a_warm_poll_that_clones_and_wakes_allocates_nothing() {
    isolated(|| {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        let (runtime, lock, rounds) = (runtime(0), Arc::new(tokio::sync::Mutex::new(())), Arc::new(AtomicU32::new(0)));
        for _ in 0..3 {
            let (lock, rounds) = (lock.clone(), rounds.clone());
            let work = async move {
                loop {
                    let _guard = lock.lock().await;
                    let mut is_first = true;
                    let by_hand = future::poll_fn(|context| {
                        if !std::mem::take(&mut is_first) {
                            return Poll::Ready(());
                        }
                        let clone = context.waker().clone();
                        clone.wake();
                        Poll::Pending
                    });
                    by_hand.await;
                    rounds.fetch_add(1, SeqCst);
                }
            };
            runtime.spawn(FuturesUnordered::from_iter([work]).count());
        }
        // A stall of the machine makes a wait long, and the stack that ends such a wait is new once.
        let allocations = runtime.block_on(async {
            let mut counts = Vec::with_capacity(10);
            for batch in 1..=10 {
                let before = crate::hooks::allocations();
                while rounds.load(SeqCst) < batch * 2000 {
                    tokio::task::yield_now().await;
                }
                counts.push(crate::hooks::allocations() - before);
            }
            counts
        });
        assert!(allocations[0] > 0 && allocations.iter().filter(|&&count| count == 0).count() >= 6, "{allocations:?}");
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
