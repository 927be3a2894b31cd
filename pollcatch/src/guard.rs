//! What `#[pollcatch::test]` runs. The tests of a process share one `Catcher`, and each owns its threads' polls.

use crate::catcher::DEFAULT_THRESHOLD;
use crate::entry::parse_threshold;
use crate::slot::Kind;
use crate::{Activity, CatchPolls, Catcher, LongPoll, hooks, lock};
use pollcatch_report::text::Nanos;
use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tempfile::TempDir;
use tokio::runtime::Builder;

struct Test {
    name: &'static str,
    threshold: Duration,
    allowed: &'static [&'static str],
    polls: Vec<LongPoll>,
}

/// The running tests, by scope. The writer's thread takes this lock, so it is never held while waiting for that.
static TESTS: Mutex<BTreeMap<u64, Test>> = Mutex::new(BTreeMap::new());
/// It runs while any test does.
static CATCHER: Mutex<Option<(Catcher, TempDir)>> = Mutex::new(None);

impl Test {
    /// Whether the poll is over the threshold by its own doing. `None` if too little of it was seen to say.
    fn blames(&self, long: &LongPoll) -> Option<bool> {
        let poll = &long.poll;
        let allowed = poll.time_inside(self.allowed);
        let threshold = self.threshold.as_nanos() as u64;
        if poll.blamed_ns().saturating_sub(allowed) < threshold {
            return Some(false);
        }
        // The estimate leaves out time descheduled, and is given a tenth for its own error.
        let own = poll.blocked_ns? + poll.cpu_ns?;
        Some(
            poll.activity != Activity::Descheduled
                && own.saturating_sub(poll.excused_ns + allowed) >= threshold / 10 * 9,
        )
    }

    fn shown(&self, long: &LongPoll) -> LongPoll {
        let mut long = long.clone();
        long.poll.hide_stacks_inside(self.allowed);
        long
    }
}

fn collect(scope: u64, poll: &LongPoll) {
    let mut tests = lock(&TESTS);
    let Some(test) = tests.get_mut(&scope) else { return };
    if !poll.is_finished() && test.blames(poll) == Some(true) {
        // The test may never end, and the harness holds back `eprintln!` until it does.
        crate::warn::warn(format_args!("the test {} is stuck in a {}", test.name, test.shown(poll)));
    }
    test.polls.retain(|earlier| (earlier.thread_id(), earlier.started_at()) != (poll.thread_id(), poll.started_at()));
    test.polls.push(poll.clone());
}

fn least_threshold() -> Option<Duration> {
    lock(&TESTS).values().map(|test| test.threshold).min()
}

/// A test's membership, which ends on drop if the test panics.
struct Guard {
    scope: u64,
    outer_scope: u64,
    lost_before: u64,
}

impl Guard {
    fn join(test: Test) -> Result<Guard, Box<dyn Error>> {
        static SCOPES: AtomicU64 = AtomicU64::new(1);
        let mut shared = lock(&CATCHER);
        let (catcher, _) = match &mut *shared {
            Some(running) => running,
            None => {
                let folder = tempfile::Builder::new().prefix("pollcatch-test-").tempdir()?;
                let mut builder = Catcher::builder(folder.path().join("test.jfr")).reports_per_second(0);
                builder.tap = Some(collect);
                shared.insert((builder.start()?, folder))
            }
        };
        let scope = SCOPES.fetch_add(1, Relaxed);
        lock(&TESTS).insert(scope, test);
        catcher.set_threshold(least_threshold().unwrap_or(DEFAULT_THRESHOLD));
        Ok(Guard { scope, outer_scope: hooks::set_scope(scope), lost_before: catcher.counters().lost })
    }

    fn leave(&self) -> Option<(Test, Result<(), String>)> {
        hooks::set_scope(self.outer_scope);
        let mut shared = lock(&CATCHER);
        let (catcher, _) = shared.as_ref().filter(|_| lock(&TESTS).contains_key(&self.scope))?;
        let flushed = catcher.flush().map_err(|error| error.to_string()).and_then(|()| {
            match catcher.counters().lost - self.lost_before {
                0 => Ok(()),
                lost => Err(format!("{lost} records of long polls were lost; raise the threshold")),
            }
        });
        let test = lock(&TESTS).remove(&self.scope)?;
        match least_threshold() {
            Some(threshold) => catcher.set_threshold(threshold),
            None => *shared = None,
        }
        Some((test, flushed))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Gives `block_on` the builder and the wrapped body, and panics if one of their polls blocked.
#[track_caller]
pub fn run_test<F: Future>(
    mut builder: Builder,
    name: &'static str,
    threshold: Option<&str>,
    allowed: &'static [&'static str],
    body: F,
    block_on: impl FnOnce(Builder, CatchPolls<F>) -> F::Output,
) -> F::Output {
    let body = CatchPolls::new(body, Kind::Root, name, None);
    let threshold = match threshold.map_or(Ok(DEFAULT_THRESHOLD), parse_threshold) {
        Ok(threshold) => threshold,
        Err(error) => panic!("#[pollcatch::test] has a bad threshold: {error}"),
    };
    if !cfg!(target_os = "linux") {
        crate::warn::warn_once!("#[pollcatch::test] checks for blocking on Linux only; here the tests run unchecked");
        return block_on(builder, body);
    }
    let guard = match Guard::join(Test { name, threshold, allowed, polls: Vec::new() }) {
        Ok(guard) => guard,
        Err(error) => panic!("#[pollcatch::test] cannot watch this test: {error}"),
    };
    let scope = guard.scope;
    crate::instrument(builder.on_thread_start(move || _ = hooks::set_scope(scope)));
    let output = block_on(builder, body);

    let Some((test, flushed)) = guard.leave() else { return output };
    let mut blamed = String::new();
    for poll in &test.polls {
        match test.blames(poll) {
            Some(true) => blamed += &format!("\n{}", test.shown(poll)),
            Some(false) => {}
            None => eprintln!("pollcatch: not judged, because the watchdog was held up too: {poll}"),
        }
    }
    assert!(
        blamed.is_empty(),
        "the test {name} blocked its runtime for {} or more:{blamed}\nMove the call to `spawn_blocking`, or excuse it \
         with `allow = [\"function\"]` or `pollcatch::allow_blocking`.",
        Nanos(threshold.as_nanos() as u64)
    );
    if let Err(error) = flushed {
        panic!("#[pollcatch::test] cannot vouch for this test: {error}");
    }
    output
}
