//! What runs in a program that was built without us, once `pollcatch-preload` has been loaded into it.

use crate::environment::{self, switch, variable};
use crate::tasks;
use crate::warn::warn;
use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Tells `pollcatch-decoder run` of this process, if that started it. `what` is `recorded`, `linked`, or why it is neither.
fn enrol(what: &str) -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or_default().display().to_string();
    let line = format!("{}\t{}\t{what}\n", std::process::id(), pollcatch_report::text::printable(&name));
    let roster = variable("POLLCATCH_ROSTER").and_then(|path| std::fs::File::options().append(true).open(path).ok());
    roster.is_some_and(|mut roster| roster.write_all(line.as_bytes()).is_ok())
}

fn give_up(reason: &str) {
    if !enrol(reason) {
        warn(format_args!("this program is not recorded, because {reason}"));
    }
}

/// Called before `main`. It starts no thread and takes no signal, since the program may never run a task, or fork first.
pub fn on_load() {
    if !tasks::program_has(pollcatch_report::linked::has_tokio) || !switch("POLLCATCH", true) {
        return;
    } else if tasks::program_has(pollcatch_report::linked::has_pollcatch) {
        enrol("linked");
        return;
    }
    tasks::IS_PRELOADED.store(true, Relaxed);
    tasks::stand_in().unwrap_or_else(give_up);
}

/// Called before a task is polled with no `Catcher` running. The first tasks wait for the start, so that none is missed.
#[cold]
pub(crate) fn on_task() {
    static START: Once = Once::new();
    let start = || match environment::builder(None, None).0.start() {
        // The process's exit stops it.
        Ok(catcher) => _ = (std::mem::ManuallyDrop::new(catcher), enrol("recorded")),
        Err(error) => give_up(&error.to_string().replace('\n', " ")),
    };
    // A child that was forked during the start would wait for it for ever.
    static STARTER: AtomicU32 = AtomicU32::new(0);
    let is_starter = || {
        STARTER
            .compare_exchange(0, std::process::id(), Relaxed, Relaxed)
            .err()
            .is_none_or(|id| id == std::process::id())
    };
    if !START.is_completed() && !asprof::is_forked_child() && is_starter() {
        START.call_once(|| _ = std::panic::catch_unwind(start));
    }
}
