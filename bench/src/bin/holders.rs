//! How often a lock's true holder is named, among eight idle threads and a busy one, for each kind of lock.

use anyhow::Result;
use benchmarks::{ms, new_runtime, planted_sleep, planted_spin};
use std::sync::{Arc, Mutex, RwLock, mpsc};

const WAITS: usize = 50;

/// Runs its argument while it holds a lock.
type Locker = Arc<dyn Fn(&dyn Fn()) + Send + Sync>;

fn lockers() -> [(&'static str, Locker); 5] {
    let (mutex, rw_lock) = (Mutex::new(()), RwLock::new(()));
    let (other_mutex, other_rw_lock) = (parking_lot::Mutex::new(()), parking_lot::RwLock::new(()));
    let pthread = Box::into_raw(Box::new(libc::PTHREAD_MUTEX_INITIALIZER)) as usize;
    // SAFETY: the mutex is initialised and never freed, and each thread unlocks what it locked.
    let with_pthread = move |work: &dyn Fn()| unsafe {
        (libc::pthread_mutex_lock(pthread as _), work(), libc::pthread_mutex_unlock(pthread as _)).1
    };
    [
        ("std Mutex", Arc::new(move |work| (mutex.lock(), work()).1)),
        ("std RwLock", Arc::new(move |work| (rw_lock.write(), work()).1)),
        ("parking_lot Mutex", Arc::new(move |work| (other_mutex.lock(), work()).1)),
        ("parking_lot RwLock", Arc::new(move |work| (other_rw_lock.write(), work()).1)),
        ("pthread mutex", Arc::new(with_pthread)),
    ]
}

fn main() -> Result<()> {
    (0..8).for_each(|_| drop(std::thread::spawn(|| std::thread::sleep(ms(u32::MAX.into())))));
    std::thread::spawn(|| planted_spin(ms(u32::MAX.into())));
    println!("{:20}{:10}waits  first  in three", "", "holder");
    for (name, locker) in lockers() {
        for (how, hold) in [("sleeps", planted_sleep as fn(_)), ("computes", planted_spin)] {
            let dir = tempfile::tempdir()?;
            let (catcher, runtime) = (pollcatch::Catcher::builder(dir.path().join("a.jfr")).start()?, new_runtime(1)?);
            let ((has_it, held), its) = (mpsc::channel(), Arc::clone(&locker));
            let holder = std::thread::Builder::new().name("holder".into()).spawn(move || {
                for _ in 0..WAITS {
                    its(&|| (has_it.send(()), hold(ms(40))).1);
                    std::thread::sleep(ms(20));
                }
            })?;
            for () in held {
                let locker = Arc::clone(&locker);
                runtime.block_on(runtime.spawn(async move { locker(&|| {}) }))?;
            }
            let _ = holder.join();
            catcher.stop()?;
            let polls = benchmarks::analyse(dir.path())?.polls;
            let among = |most: usize| {
                let names = |poll: &&pollcatch_format::Poll| {
                    poll.holders.iter().take(most).any(|holder| &*holder.thread_name == "holder")
                };
                polls.iter().filter(names).count()
            };
            println!("{name:20}{how:10}{:5}{:7}{:10}", polls.len(), among(1), among(3));
        }
    }
    Ok(())
}
