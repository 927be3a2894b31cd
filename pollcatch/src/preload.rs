//! What runs in a program that was built without us, once `pollcatch-preload` has been loaded into it.

use crate::catcher::{self, CatcherBuilder, from_environment};
use crate::environment::{self, switch, variable};
use crate::patch::{self, TokioCopy};
use crate::state::Flag;
use crate::sync::lock;
use crate::warn::warn;
use pollcatch_analysis::text::printable;
use pollcatch_tokio_abi::linked;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, Once};
use std::time::Duration;

/// An exit waits this long for a start that is under way.
const LONGEST_START: Duration = Duration::from_secs(10);

static BUILDER: Mutex<Option<CatcherBuilder>> = Mutex::new(None);
/// The process in which the first task was polled, or 0.
static STARTER: AtomicU32 = AtomicU32::new(0);
static IS_STARTING: LazyLock<Flag> = LazyLock::new(Flag::default);

/// Tells `pollcatch-decoder run` of this process, if that started it. `what` is `recorded`, `linked`, or why it is neither.
fn enrol(what: &str) -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or_default().display().to_string();
    let line = format!("{}\t{}\t{what}\n", std::process::id(), printable(&name));
    let roster = variable("POLLCATCH_ROSTER").and_then(|path| std::fs::File::options().append(true).open(path).ok());
    roster.is_some_and(|mut roster| roster.write_all(line.as_bytes()).is_ok())
}

fn give_up(reason: &str) {
    if !enrol(reason) {
        warn(format_args!("this program is not recorded, because {reason}"));
    }
}

/// Whether the program itself has a Tokio. That one is recorded, whatever its libraries have.
static PROGRAM_HAS_TOKIO: LazyLock<bool> = LazyLock::new(|| TokioCopy::in_program().is_some());
/// It is read only in a process that has a Tokio, so that no other warns of a bad value.
static IS_ON: LazyLock<bool> = LazyLock::new(|| switch("POLLCATCH", true));

/// Called on the main thread, before `main`.
pub fn on_load() {
    environment::keep();
    // A return from `main` runs the main thread's destructors before any exit handler. Any thread may load a Tokio later.
    thread_local!(static AT_EXIT: WaitForStart = const { WaitForStart });
    AT_EXIT.with(|_| {});
    if let Some(copy) = TokioCopy::in_program().filter(|_| *IS_ON) {
        prepare(copy);
    }
}

/// Called as any library begins to run its constructors. The first such call comes before `main`.
///
/// # Safety
///
/// `address` must be in the object whose constructors this thread is running.
pub unsafe fn on_library(address: u64) {
    environment::keep();
    if STARTER.load(Relaxed) != 0 || *PROGRAM_HAS_TOKIO {
        return;
    }
    // SAFETY: the caller's promise.
    match unsafe { TokioCopy::in_library(address, || *IS_ON) } {
        Some(copy) if patch::is_preloaded() => {
            enrol(&format!("{} has its second Tokio, and only the first is timed", printable(&copy.name())));
        }
        Some(copy) => prepare(copy),
        None => {}
    }
}

/// It starts no thread and takes no signal, since the program may never run a task, or may fork first.
fn prepare(copy: TokioCopy) {
    if copy.has(linked::has_pollcatch) {
        enrol("linked");
        return;
    }
    copy.choose();
    patch::set_preloaded(on_task);
    if let Err(reason) = patch::hook_tasks() {
        return give_up(reason);
    }
    let (mut builder, _) = from_environment::builder(None, None);
    if let Err(error) = catcher::warm_up(&mut builder) {
        return give_up(&error.to_string());
    }
    *lock(&BUILDER) = Some(builder);
    copy.call_before_exit(wait_for_start);
}

struct WaitForStart;

impl Drop for WaitForStart {
    fn drop(&mut self) {
        wait_for_start();
    }
}

/// A short program can end while async-profiler is loading. Its exit handlers must not run until that is done.
fn wait_for_start() {
    if STARTER.load(Relaxed) == std::process::id() {
        IS_STARTING.wait_until_clear(LONGEST_START);
    }
}

/// Called before a task is polled with no `Catcher` running. That task goes on at once, and is timed.
#[cold]
fn on_task() {
    static START: Once = Once::new();
    if START.is_completed() || asprof::is_forked_child() {
        return;
    }
    // A child that was forked during the start would wait for it for ever.
    let starter = STARTER.compare_exchange(0, std::process::id(), Relaxed, Relaxed);
    if starter.is_ok() || starter == Err(std::process::id()) {
        START.call_once(|| _ = std::panic::catch_unwind(start));
    }
}

fn start() {
    let Some(builder) = lock(&BUILDER).take() else { return };
    let done = |result: Result<(), asprof::Error>| {
        match result {
            Ok(()) => _ = enrol("recorded"),
            Err(error) => give_up(&error.to_string().replace('\n', " ")),
        }
        IS_STARTING.set(false);
    };
    IS_STARTING.set(true);
    if let Err(error) = catcher::start_in_background(builder, done) {
        done(Err(error));
    }
}
