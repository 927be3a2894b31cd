//! What `#[pollcatch::main]` runs.

use super::root::{Root, root_key};
use crate::catcher::{self, Catcher, from_environment};
use crate::environment::switch;
use crate::hot_path::{PollKind, awaits};
use crate::sync::lock;
use crate::tokio_hooks::instrument;
use crate::warn::warn;
use crate::wrap::CatchPolls;
use pollcatch_analysis::text::counted;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, Weak};
use tokio::runtime::Builder;

/// Tells where the long polls are when `main` ends, even by a panic.
struct Running {
    catcher: Catcher,
    file: PathBuf,
}

/// Every `#[pollcatch::main]` function that is running shares one, so the last to return stops it.
static RUNNING: Mutex<Weak<Running>> = Mutex::new(Weak::new());

impl Running {
    /// Joins the `Catcher` that is running, or starts one. `None` if it is not this module's to stop.
    fn join(threshold: Option<&str>, file: Option<&str>) -> Option<Arc<Running>> {
        if asprof::is_forked_child() {
            return None;
        }
        let mut shared = lock(&RUNNING);
        if let Some(running) = shared.upgrade() {
            return Some(running);
        }
        if catcher::counters().is_some() {
            return None;
        }
        let running = Arc::new(Running::start(threshold, file)?);
        *shared = Arc::downgrade(&running);
        Some(running)
    }

    fn start(threshold: Option<&str>, file: Option<&str>) -> Option<Running> {
        let (builder, file) = from_environment::builder(threshold, file);
        let started = builder.start();
        let advice = "POLLCATCH_FILE chooses the file, and POLLCATCH=off silences this";
        let failed =
            |error| warn(format_args!("the program runs on, but no long polls will be caught: {error}. ({advice}.)"));
        let catcher = started.map_err(failed).ok()?;
        let is_as_asked = catcher.path().file_name() == file.file_name();
        Some(Running { file: if is_as_asked { file } else { catcher.path().into() }, catcher })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        match self.catcher.finish().map(|()| self.catcher.counters()) {
            Ok(counters) => {
                // As the report counts them: with those that had not ended.
                let count = counters.long_polls + counters.stuck;
                let found = [
                    (count > 0).then(|| counted(count, "long poll")),
                    (counters.wait_findings > 0).then(|| "tasks that waited or piled up".into()),
                ];
                let found: Vec<String> = found.into_iter().flatten().collect();
                if !found.is_empty() {
                    warn(format_args!("caught {}; run: pollcatch-decoder report {:?}", found.join(" and "), self.file));
                }
            }
            Err(error) if error.kind() == asprof::ErrorKind::Closed => {}
            Err(error) => warn(format_args!("{error}")),
        }
    }
}

/// Starts a `Catcher` as the environment says, and gives `run` the builder and the wrapped root future.
pub fn run_main<F: Future>(
    mut builder: Builder,
    threshold: Option<&str>,
    file: Option<&str>,
    root: F,
    run: impl FnOnce(Builder, Pin<&mut dyn Future<Output = F::Output>>) -> F::Output,
) -> F::Output {
    if !switch("POLLCATCH", true) {
        return run(builder, pin!(CatchPolls::new(root, PollKind::Root, "main", None)));
    }
    let running = Running::join(threshold, file);
    instrument(&mut builder);
    let root = async {
        let key = root_key().await;
        let output = CatchPolls::new(Root::new(root, key), PollKind::Root, "main", None).await;
        if let Some(running) = running.as_ref().filter(|running| Arc::strong_count(running) == 1) {
            running.catcher.note_end_of_main(awaits::take_wakes());
        }
        output
    };
    run(builder, pin!(root))
}
