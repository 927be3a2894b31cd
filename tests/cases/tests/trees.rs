//! Random trees of combinators, whose leaves say where they are parked. `tasks()` and a dump must both agree.
//!
//! It is here because a dump needs this package's debug types.
#![cfg(target_os = "linux")]

use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use futures_util::task::AtomicWaker;
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;
use tokio::sync::{Notify, mpsc, oneshot};

/// A dump takes far longer than a listing, so only some of the trees are dumped.
const DUMPED_ONE_IN: u64 = 4;

static PARKED: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

/// A leaf has one from its first poll until it ends or is dropped.
struct Parked(&'static str);

impl Parked {
    fn at(name: &'static str) -> Parked {
        PARKED.lock().unwrap().insert(name);
        Parked(name)
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        PARKED.lock().unwrap().remove(self.0);
    }
}

type Release = Box<dyn FnMut()>;
type Leaf = fn() -> (BoxFuture<'static, ()>, Release);

/// Defines two leaves that wait in the same way. Each primitive outlives its future, so that wakers can be left behind.
macro_rules! leaves {
    ($($first:ident $second:ident: $shared:ident = $make:expr => $wait:expr, $release:expr;)*) => {
        $(leaves!(@one $first, $shared, $make, $wait, $release); leaves!(@one $second, $shared, $make, $wait, $release);)*
        const LEAVES: &[Leaf] = &[$($first, $second),*];
    };
    (@one $name:ident, $shared:ident, $make:expr, $wait:expr, $release:expr) => {
        fn $name() -> (BoxFuture<'static, ()>, Release) {
            let $shared = &*Box::leak(Box::new($make));
            let future = async move {
                let _parked = Parked::at(stringify!($name));
                let _ = $wait.await;
            };
            (future.boxed(), Box::new(move || _ = $release))
        }
    };
}

fn locked<T>(receiver: T) -> tokio::sync::Mutex<T> {
    tokio::sync::Mutex::new(receiver)
}

leaves! {
    permit_a permit_b: permits = tokio::sync::Semaphore::new(0) => permits.acquire(), permits.add_permits(1);
    notify_a notify_b: bell = Notify::new() => bell.notified(), bell.notify_one();
    mpsc_a mpsc_b: ends = { let (sender, receiver) = mpsc::unbounded_channel(); (sender, locked(receiver)) } =>
        ends.1.try_lock().unwrap().recv(), ends.0.send(());
    oneshot_a oneshot_b: ends = { let (sender, receiver) = oneshot::channel(); (Mutex::new(Some(sender)), locked(receiver)) } =>
        (&mut *ends.1.try_lock().unwrap()), ends.0.lock().unwrap().take().map(|sender| sender.send(()));
    flume_a flume_b: ends = flume::unbounded() => ends.1.recv_async(), ends.0.send(());
    foreign_a foreign_b: permits = async_lock::Semaphore::new(0) => permits.acquire(), permits.add_permits(1);
    by_hand_a by_hand_b: flag = (AtomicBool::new(false), AtomicWaker::new()) =>
        std::future::poll_fn(|context| {
            flag.1.register(context.waker());
            if flag.0.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
        }),
        (flag.0.store(true, SeqCst), flag.1.wake());
}

struct Grower {
    random: fastrand::Rng,
    unused: Vec<Leaf>,
    releases: Vec<Release>,
}

impl Grower {
    fn grow(&mut self, depth: u32) -> BoxFuture<'static, ()> {
        if depth == 0 || self.random.u8(..6) == 0 {
            let (future, release) = self.unused.swap_remove(self.random.usize(..self.unused.len()))();
            self.releases.push(release);
            return future;
        }
        let kind = self.random.u8(..5);
        let left = self.grow(depth - 1);
        if kind == 0 {
            let limit = Duration::from_secs(self.random.u64(1..4));
            return async move { _ = tokio::time::timeout(limit, left).await }.boxed();
        }
        let right = self.grow(depth - 1);
        match kind {
            1 => async move {
                tokio::select! { () = left => {}, () = right => {} }
            }
            .boxed(),
            2 => async move { _ = tokio::join!(left, right) }.boxed(),
            3 => FuturesUnordered::from_iter([left, right]).count().map(drop).boxed(),
            _ => async move {
                left.await;
                right.await;
            }
            .boxed(),
        }
    }
}

/// The leaves that the listing names, and those that it names as certain.
fn listed(listing: &str) -> [BTreeSet<&str>; 2] {
    let rows = listing.lines().filter_map(|line| line.split_once(" at trees::"));
    let leaves = rows.map(|(start, rest)| (rest.split([' ', ':']).next().unwrap(), !start.ends_with("perhaps")));
    let leaves: Vec<(&str, bool)> = leaves.filter(|(name, _)| name.ends_with("_a") || name.ends_with("_b")).collect();
    [false, true]
        .map(|least| leaves.iter().filter(|&&(_, is_certain)| is_certain >= least).map(|&(name, _)| name).collect())
}

/// The leaves that a dump of this process finds polled.
fn dumped() -> BTreeSet<String> {
    let dump = pollcatch_inspect::dump(&pollcatch_inspect::DumpSource::Process(std::process::id()), &[], &[]).unwrap();
    let awaits = dump.tasks.iter().flat_map(|task| task.awaits.iter()).filter(|wait| wait.is_polled());
    let names = awaits.filter_map(|wait| wait.site.place.function.strip_prefix("trees::")?.split(':').next());
    names.filter(|name| name.ends_with("_a") || name.ends_with("_b")).map(String::from).collect()
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[test]
fn tasks_names_no_await_as_certain_that_has_ended_and_misses_none() {
    let dir = tempfile::tempdir().unwrap();
    let _catcher = pollcatch::Catcher::builder(dir.path().join("a.jfr")).start().unwrap();
    let (mut parked_in_all, mut certain_in_all) = (0, 0);
    for seed in 0..std::env::var("TEST_TREES").map_or(40, |count| count.parse().unwrap()) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let mut grower = Grower { random: fastrand::Rng::with_seed(seed), unused: LEAVES.into(), releases: Vec::new() };
        let task = runtime.spawn(grower.grow(3));
        while !task.is_finished() {
            // A paused clock moves only once every task has parked.
            runtime.block_on(async { tokio::time::sleep(ms(grower.random.u64(1..700))).await });
            runtime.block_on(async { tokio::time::sleep(ms(1)).await });
            let (listing, parked) = (pollcatch::tasks().to_string(), PARKED.lock().unwrap().clone());
            let [named, certain] = listed(&listing);
            assert!(parked.is_subset(&named) && certain.is_subset(&parked), "seed {seed}, {parked:?}:\n{listing}");
            if seed % DUMPED_ONE_IN == 0 {
                assert!(dumped().iter().eq(&parked), "seed {seed}: {parked:?}, {:?}", dumped());
            }
            parked_in_all += parked.len();
            certain_in_all += certain.len();
            if !grower.releases.is_empty() {
                grower.releases.swap_remove(grower.random.usize(..grower.releases.len()))();
            }
        }
    }
    assert!(parked_in_all > 100 && certain_in_all * 2 > parked_in_all, "{certain_in_all} of {parked_in_all}");
}
