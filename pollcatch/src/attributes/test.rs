//! What `#[pollcatch::test]` runs. The tests of a process share one `Catcher`, and each owns its threads' polls.

use super::deadline::Deadline;
use super::root::{Root, root_key};
use crate::catcher::from_environment::parse_threshold;
use crate::catcher::{Catcher, tasks_of};
use crate::export::LongPoll;
use crate::export::sink::Sink;
use crate::hot_path::records::Record;
use crate::hot_path::{PollKind, slots};
use crate::os;
use crate::sync::lock;
use crate::tokio_hooks::instrument;
use crate::wrap::CatchPolls;
use pollcatch_analysis::causes::Places;
use pollcatch_analysis::text::{DEFAULT_THRESHOLD, Nanos, parse_duration};
use pollcatch_analysis::{Verdict, blame};
use std::collections::BTreeMap;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use tempfile::TempDir;
use tokio::runtime::Builder;

struct Test {
    name: &'static str,
    threshold: Duration,
    allowed: &'static [&'static str],
    began: SystemTime,
    threads: Vec<u64>,
    /// Its polls that are at fault.
    polls: Vec<LongPoll>,
}

/// The running tests, by number. The dispatcher's thread takes this lock, so it is never held while waiting for that.
static TESTS: Mutex<BTreeMap<u64, Test>> = Mutex::new(BTreeMap::new());
/// It runs while any test does.
static CATCHER: Mutex<Option<(Catcher, TempDir)>> = Mutex::new(None);

/// The sink that gives each poll to the test whose thread it was on.
#[derive(Default)]
struct Judge(Places);

impl Sink for Judge {
    fn poll(&mut self, long: &LongPoll) {
        let mut tests = lock(&TESTS);
        let owns = |test: &&mut Test| {
            test.threads.contains(&long.thread_id()) && long.started_at() + long.duration() >= test.began
        };
        let Some(test) = tests.values_mut().find(owns).filter(|_| long.counts() || long.poll.was_stuck) else { return };
        test.polls
            .retain(|earlier| (earlier.thread_id(), earlier.started_at()) != (long.thread_id(), long.started_at()));
        let judged = long.judged(&blame(&long.poll, test.threshold.as_nanos() as u64, test.allowed), &mut self.0);
        if judged.verdict == Verdict::AtFault {
            if !judged.is_finished() {
                // The test may never end, and the harness holds back `eprintln!` until it does.
                crate::warn::warn(format_args!("the test {} is stuck in a {judged}", test.name));
            }
            test.polls.push(judged);
        }
    }
}

/// Makes the calling thread's polls this test's.
fn adopt_thread(number: u64) {
    if let Some(test) = lock(&TESTS).get_mut(&number) {
        test.threads.push(os::Thread::current().id.into());
    }
}

/// The hangs among one test's tasks that a dump of this process proves. It finds none without debug types.
#[cfg(target_os = "linux")]
fn proofs(is_ours: impl Fn(&Record) -> bool, threads: &[u64]) -> String {
    use pollcatch_inspect::{DumpSource, Link, words};
    let records = crate::hot_path::records::all().filter(|record| is_ours(record));
    let addresses: std::collections::HashSet<u64> =
        records.filter_map(|record| Some(record.key()?.address())).collect();
    let Ok(dump) = pollcatch_inspect::dump(&DumpSource::Process(std::process::id()), &[], &[]) else {
        return String::new();
    };
    let is_of_test = |link: &Link| {
        let task = &dump.tasks[link.task];
        addresses.contains(&task.address) || task.thread_id.is_some_and(|id| threads.contains(&id.into()))
    };
    let mut text = String::new();
    for proof in dump.proofs.iter().filter(|proof| proof.at_fault.iter().any(is_of_test)) {
        let lines = words::of_proof(proof, &dump);
        let lines: Vec<_> = lines.iter().map(|line| pollcatch_analysis::text::printable(line)).collect();
        text += &format!("\n\n{}", lines.join("\n    "));
    }
    text
}

#[cfg(not(target_os = "linux"))]
fn proofs(_: impl Fn(&Record) -> bool, _: &[u64]) -> String {
    String::new()
}

/// What to say of a test that has run out of time: where its tasks wait, and any poll that has not ended.
fn hang(number: u64, timeout: Duration) -> String {
    if let Some((catcher, _)) = &*lock(&CATCHER) {
        let _ = catcher.flush();
    }
    let Some((name, threads, polls)) =
        lock(&TESTS).get(&number).map(|test| (test.name, test.threads.clone(), test.polls.clone()))
    else {
        return String::new();
    };
    let slots = slots::all().into_iter().filter(|slot| threads.contains(&slot.thread_id.load(Relaxed).into()));
    let runtimes: Vec<u32> = slots.flat_map(|slot| [slot.runtime().number as u32, slot.root_number()]).collect();
    let is_ours = |record: &Record| runtimes.contains(&record.runtime.load(Relaxed));
    let (tasks, proofs) = (tasks_of(is_ours), proofs(is_ours, &threads));
    let polls: String = polls.iter().filter(|poll| !poll.is_finished()).map(|poll| format!("\n\n{poll}")).collect();
    format!("the test {name} did not end within {}. {tasks}{polls}{proofs}", Nanos(timeout.as_nanos() as u64))
}

fn least_threshold() -> Option<Duration> {
    lock(&TESTS).values().map(|test| test.threshold).min()
}

/// A test's membership, which ends on drop if the test panics.
struct TestGuard {
    number: u64,
    lost_before: u64,
}

impl TestGuard {
    fn join(test: Test) -> Result<TestGuard, Box<dyn Error>> {
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        let mut shared = lock(&CATCHER);
        let (catcher, _) = match &mut *shared {
            Some(running) => running,
            None => {
                let folder = tempfile::Builder::new().prefix("pollcatch-test-").tempdir()?;
                let mut builder = Catcher::builder(folder.path().join("test.jfr")).reports_per_second(0);
                builder.takes_snapshots = false;
                builder.sinks.push(Box::new(Judge::default()));
                shared.insert((builder.start()?, folder))
            }
        };
        let number = NUMBERS.fetch_add(1, Relaxed);
        lock(&TESTS).insert(number, test);
        adopt_thread(number);
        catcher.set_threshold(least_threshold().unwrap_or(DEFAULT_THRESHOLD));
        Ok(TestGuard { number, lost_before: catcher.counters().lost })
    }

    fn leave(&self) -> Option<(Test, Result<(), String>)> {
        let mut shared = lock(&CATCHER);
        let (catcher, _) = shared.as_ref().filter(|_| lock(&TESTS).contains_key(&self.number))?;
        let flushed = catcher.flush().map_err(|error| error.to_string()).and_then(|()| {
            match catcher.counters().lost - self.lost_before {
                0 => Ok(()),
                lost => Err(format!("{lost} records of long polls were lost; raise the threshold")),
            }
        });
        let test = lock(&TESTS).remove(&self.number)?;
        match least_threshold() {
            Some(threshold) => catcher.set_threshold(threshold),
            None => *shared = None,
        }
        Some((test, flushed))
    }
}

impl Drop for TestGuard {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Calls `run` as [`run_main`](super::run_main) does, and panics if a poll of the body or of a task blocked.
#[track_caller]
pub fn run_test<F: Future>(
    mut builder: Builder,
    name: &'static str,
    threshold: Option<&str>,
    timeout: Option<&str>,
    allowed: &'static [&'static str],
    body: F,
    run: impl FnOnce(Builder, Pin<&mut dyn Future<Output = F::Output>>) -> F::Output,
) -> F::Output {
    let mut body = pin!(async {
        let key = root_key().await;
        CatchPolls::new(Root::new(body, key), PollKind::Root, name, None).await
    });
    let timeout = match timeout.map(parse_duration).transpose() {
        Ok(timeout) => timeout,
        Err(error) => panic!("#[pollcatch::test] has a bad timeout: {error}"),
    };
    let threshold = match threshold.map_or(Ok(DEFAULT_THRESHOLD), parse_threshold) {
        Ok(threshold) => threshold,
        Err(error) => panic!("#[pollcatch::test] has a bad threshold: {error}"),
    };
    if !cfg!(target_os = "linux") {
        crate::warn::warn_once!("#[pollcatch::test] checks for blocking on Linux only; here the tests run unchecked");
        return run(builder, body);
    }
    let guard = match TestGuard::join(Test {
        name,
        threshold,
        allowed,
        began: SystemTime::now(),
        threads: Vec::new(),
        polls: Vec::new(),
    }) {
        Ok(guard) => guard,
        Err(error) => panic!("#[pollcatch::test] cannot watch this test: {error}"),
    };
    let number = guard.number;
    instrument(builder.on_thread_start(move || adopt_thread(number)));
    // Dropping the runtime waits for the polls that are still running, so those are judged too.
    let deadline = timeout.map(|timeout| Deadline::start(timeout, move || hang(number, timeout)));
    let guarded = poll_fn(|context| {
        if let Some(deadline) = &deadline {
            deadline.check(context.waker());
        }
        body.as_mut().poll(context)
    });
    let output = run(builder, pin!(guarded));
    drop(deadline);

    let Some((test, flushed)) = guard.leave() else { return output };
    let blamed: String = test.polls.iter().map(|poll| format!("\n{poll}")).collect();
    assert!(
        blamed.is_empty(),
        "the test {name} blocked its runtime for {} or more:{blamed}\nMove the call to `spawn_blocking`, or excuse it \
         with `allow = [\"function\"]` or `pollcatch::allow_blocking`.",
        Nanos(threshold.as_nanos() as u64)
    );
    let uncovered = crate::patch::hook_tasks().err().filter(|_| !cfg!(tokio_unstable));
    if let Some(error) =
        flushed.err().or(uncovered.map(|reason| format!("its tasks are not covered, because {reason}")))
    {
        panic!("#[pollcatch::test] cannot vouch for this test: {error}");
    }
    output
}
