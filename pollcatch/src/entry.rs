//! What `#[pollcatch::main]` runs.

use crate::awaits::Root;
use crate::environment::{self, switch};
use crate::poll::Kind;
use crate::warn::warn;
use crate::{CatchPolls, Catcher, lock};
use pollcatch_report::text::counted;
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
        let mut shared = (!asprof::is_forked_child()).then(|| lock(&RUNNING))?;
        let start = || crate::counters().is_none().then(|| Running::start(threshold, file))?.map(Arc::new);
        shared.upgrade().or_else(start).inspect(|running| *shared = Arc::downgrade(running))
    }

    fn start(threshold: Option<&str>, file: Option<&str>) -> Option<Running> {
        let (builder, file) = environment::builder(threshold, file);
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
            Err(error) if error.kind() == crate::ErrorKind::Closed => {}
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
    let is_on = switch("POLLCATCH", true);
    let running = is_on.then(|| Running::join(threshold, file)).flatten();
    if is_on {
        crate::instrument(&mut builder);
    }
    let root = async {
        let output = CatchPolls::new(Root::new(root), Kind::Root, "main", None).await;
        running
            .iter()
            .filter(|running| Arc::strong_count(running) == 1)
            .for_each(|running| running.catcher.note_parting());
        output
    };
    run(builder, pin!(root))
}
