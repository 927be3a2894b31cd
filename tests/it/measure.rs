//! Measuring and profiling one future. Load can only lengthen a time, so the bounds from above are sums.

use crate::hooks::allocations_in;
use crate::support::*;
use pollcatch::FutureExt;
use pollcatch::measure::{Basic, Outcome, PerfEvent, PerfProbe, Probe, Stats, Wakes};
use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_millis(30);
const BLOCK: Duration = Duration::from_millis(50);
const IDLE: Duration = Duration::from_millis(70);
const QUEUE: Duration = Duration::from_millis(90);

type Mailbox = Arc<Mutex<Option<Waker>>>;

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Spins, waits for a wake, and blocks.
async fn known_amounts(mailbox: Mailbox) {
    planted_spin(SPIN);
    let mut waited = false;
    std::future::poll_fn(|context| {
        *mailbox.lock().unwrap() = Some(context.waker().clone());
        if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    planted_sleep(BLOCK);
}

/// Leaves the future idle, then queued, and polls it the second time on another thread.
fn drive<F: Future<Output: Send> + Send>(make: impl FnOnce(Mailbox) -> F) -> (F::Output, Duration) {
    let (mailbox, start) = (Mailbox::default(), Instant::now());
    let mut future = pin!(make(mailbox.clone()));
    assert!(poll_once(future.as_mut()).is_pending());
    std::thread::sleep(IDLE);
    mailbox.lock().unwrap().take().unwrap().wake();
    std::thread::sleep(QUEUE);
    let Poll::Ready(output) = std::thread::scope(|scope| scope.spawn(|| poll_once(future)).join().unwrap()) else {
        panic!("pending")
    };
    (output, start.elapsed())
}

#[track_caller]
fn assert_known(stats: &Stats, elapsed: Duration, extra_cpu: Duration) {
    let slack = ms(1);
    assert_eq!(stats.polls(), 2);
    assert!(stats.cpu() >= SPIN + extra_cpu - slack && stats.cpu() < SPIN + extra_cpu + ms(25), "{stats:?}");
    assert!(
        stats.blocked() >= BLOCK - slack && stats.longest_poll() >= BLOCK && stats.longest_poll() < stats.busy(),
        "{stats:?}"
    );
    assert!(
        stats.idle() >= IDLE - slack && stats.scheduled() >= QUEUE - slack && stats.total() <= elapsed + slack,
        "{stats:?}"
    );
}

#[test]
fn each_known_amount_comes_back_alone_nested_and_across_threads() {
    let (((), stats), elapsed) = drive(|mailbox| known_amounts(mailbox).measure());
    assert_known(&stats, elapsed, ms(0));

    let ((inner, outer), elapsed) =
        drive(|mailbox| async { (planted_spin(SPIN), known_amounts(mailbox).measure().await.1).1 }.measure());
    assert_known(&inner, elapsed, ms(0));
    assert_known(&outer, elapsed, SPIN);
}

#[test]
fn the_cheaper_levels_measure_their_part() {
    let (((), wakes), _) = drive(|mailbox| known_amounts(mailbox).measure().level(Wakes));
    assert!(wakes.scheduled() >= QUEUE - ms(1) && wakes.busy() >= SPIN + BLOCK - ms(1));
    let (((), basic), elapsed) = drive(|mailbox| known_amounts(mailbox).measure().level(Basic));
    assert!(basic.idle() >= IDLE + QUEUE - ms(1) && basic.total() <= elapsed + ms(1));

    let (report, reported) = std::sync::mpsc::channel();
    drive(|mailbox| {
        known_amounts(mailbox).profile("basic").level(Basic).on_report(move |basic| report.send(basic).unwrap())
    });
    let report = reported.recv().unwrap();
    assert_eq!((report.cpu(), report.blocked(), report.scheduled(), report.polls()), (None, None, None, 2));
}

#[test]
fn queueing_behind_another_task_shows_on_tokio_and_nothing_need_be_send() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let stats = tokio::task::LocalSet::new().block_on(&runtime, async {
        let (wake, woken) = tokio::sync::oneshot::channel();
        let not_send = std::rc::Rc::new(7);
        let measured = tokio::task::spawn_local(async move { (woken.await, not_send) }.measure());
        tokio::task::spawn_local(async { (wake.send(()), planted_sleep(QUEUE)) });
        measured.await.unwrap().1
    });
    assert!(stats.scheduled() >= QUEUE - ms(1), "{stats:?}");
}

#[test]
fn the_future_is_not_boxed_and_one_waker_serves_every_poll() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let polls = |future: Pin<&mut dyn Future<Output = ()>>| {
        let mut future = Some(future);
        runtime.block_on(std::future::poll_fn(|context| {
            let mut future = future.take().unwrap();
            Poll::Ready(allocations_in(|| (0..100).for_each(|_| _ = future.as_mut().poll(context))))
        }))
    };
    let pending = std::future::pending::<()>;
    polls(pin!(async { pending().measure().await.0 }));
    assert_eq!(polls(pin!(async { pending().measure().level(Basic).await.0 })), 0);
    assert_eq!(polls(pin!(async { pending().measure().await.0 })), 1);
}

struct Log<'a>(char, &'a RefCell<String>);

impl Log<'_> {
    fn note(&self, step: char) {
        self.1.borrow_mut().extend([step, self.0, ' ']);
    }
}

impl Probe for Log<'_> {
    type Output = char;

    fn prepare(&mut self) {
        self.note('p');
    }

    fn update(&mut self) {
        self.note('u');
    }

    fn finish(self) -> char {
        (self.note('f'), self.0).1
    }

    fn cancelled(self) -> char {
        (self.note('c'), self.0).1
    }
}

#[test]
fn probes_compose_and_every_ending_is_reported_once() {
    type Reports = Vec<(Outcome, (char, char))>;
    fn run(future: impl Future<Output = u8>) -> (Option<u8>, Reports, String) {
        let (log, reports) = (RefCell::default(), RefCell::new(Vec::new()));
        let profiled = future
            .profile("x")
            .probe((Log('1', &log), Log('2', &log)))
            .on_report(|report| reports.borrow_mut().push((report.outcome(), *report.probes())));
        let output = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| poll_once(pin!(profiled))));
        (if let Ok(Poll::Ready(output)) = output { Some(output) } else { None }, reports.take(), log.take())
    }
    let ended = |outcome| vec![(outcome, ('1', '2'))];
    assert_eq!(run(async { 7 }), (Some(7), ended(Outcome::Completed), "p1 p2 u2 u1 f1 f2 ".into()));
    assert_eq!(run(std::future::pending()), (None, ended(Outcome::Cancelled), "p1 p2 u2 u1 c1 c2 ".into()));
    assert_eq!(
        run(async { std::panic::resume_unwind(Box::new(())) }),
        (None, ended(Outcome::Panicked), "p1 p2 u2 u1 c1 c2 ".into())
    );

    let log = RefCell::default();
    drop(async {}.measure().probe(Log('1', &log)));
    assert_eq!(log.take(), "c1 ");
}

#[test]
fn a_counter_that_cannot_be_opened_gives_its_reason() {
    isolated(|| {
        let no_descriptors = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the limit is a valid value.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &no_descriptors) }, 0);
        let Poll::Ready((7, stats)) = poll_once(pin!(async { 7 }.measure().probe(PerfProbe::instructions()))) else {
            panic!("pending")
        };
        assert!(stats.probes().get().unwrap_err().to_string().starts_with("cannot count instructions"));
    });
}

#[test]
#[ignore = "needs permission for perf events"]
fn nested_futures_each_get_their_own_count_from_one_counter_a_thread() {
    isolated(|| {
        let (probe, descriptors) = (|| PerfProbe::new(PerfEvent::TaskClock), count_entries("/proc/self/fd"));
        let ((inner, outer), _) = drive(|mailbox| {
            let outer = async {
                planted_spin(SPIN);
                known_amounts(mailbox).measure().probe(probe()).await.1
            };
            outer.measure().probe(probe())
        });
        let [inner, outer] = [inner, outer].map(|stats| Duration::from_nanos(stats.probes().get().unwrap()));
        assert!(inner >= SPIN - ms(2) && outer >= inner + SPIN - ms(2), "{inner:?} {outer:?}");
        eventually("the other thread's counter to close", || count_entries("/proc/self/fd") == descriptors + 1);
    });
}
