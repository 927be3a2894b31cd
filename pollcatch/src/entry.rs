//! What `#[pollcatch::main]` runs.

use crate::catcher::{DEFAULT_THRESHOLD, check_threshold};
use crate::slot::Kind;
use crate::warn::warn;
use crate::{CatchPolls, Catcher};
use pollcatch_report::text::{parse_duration, printable};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use tokio::runtime::Builder;

/// Reads a threshold as users type it.
pub(crate) fn parse_threshold(text: &str) -> Result<Duration, String> {
    check_threshold(parse_duration(text)?).map_err(|error| error.to_string())
}

/// An empty variable counts as not set.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty())
}

fn is_switched_off() -> bool {
    let Some(switch) = variable("POLLCATCH") else { return false };
    match switch.to_string_lossy().trim().to_lowercase().as_str() {
        "off" | "0" | "false" | "no" => true,
        "on" | "1" | "true" | "yes" => false,
        other => {
            warn(format_args!("POLLCATCH={} is neither `on` nor `off`, so pollcatch stays on", printable(other)));
            false
        }
    }
}

/// Tells where the long polls are when `main` ends, even by a panic.
struct Running {
    catcher: Catcher,
    file: PathBuf,
}

impl Running {
    fn start(threshold: Option<&str>, file: Option<&str>) -> Option<Running> {
        let from_environment = variable("POLLCATCH_THRESHOLD").map(|text| text.to_string_lossy().into_owned());
        let sources = [("POLLCATCH_THRESHOLD", from_environment.as_deref()), ("the `threshold` argument", threshold)];
        let threshold = sources.into_iter().find_map(|(source, text)| {
            parse_threshold(text?).map_err(|error| warn(format_args!("{source} is ignored: {error}"))).ok()
        });
        let file = variable("POLLCATCH_FILE").map_or_else(|| file.unwrap_or("pollcatch.jfr").into(), PathBuf::from);
        let started = Catcher::builder(&file).threshold(threshold.unwrap_or(DEFAULT_THRESHOLD)).start();
        let advice = "POLLCATCH_FILE chooses the file, and POLLCATCH=off silences this";
        let failed =
            |error| warn(format_args!("the program runs on, but no long polls will be caught: {error}. ({advice}.)"));
        Some(Running { catcher: started.map_err(failed).ok()?, file })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        match self.catcher.finish().map(|()| self.catcher.counters().long_polls) {
            Ok(0) => {}
            Ok(count) => {
                let (polls, file) = (if count == 1 { "poll" } else { "polls" }, &self.file);
                warn(format_args!("caught {count} long {polls}; run: pollcatch-decoder report {file:?}"));
            }
            Err(error) if error.kind() == crate::ErrorKind::Closed => {}
            Err(error) => warn(format_args!("{error}")),
        }
    }
}

/// Starts a `Catcher` as the environment says, and gives `block_on` the builder and the wrapped root future.
pub fn run_main<F: Future>(
    mut builder: Builder,
    threshold: Option<&str>,
    file: Option<&str>,
    root: F,
    block_on: impl FnOnce(Builder, CatchPolls<F>) -> F::Output,
) -> F::Output {
    let running = if is_switched_off() { None } else { Running::start(threshold, file) };
    if running.is_some() {
        crate::instrument(&mut builder);
    }
    block_on(builder, CatchPolls::new(root, Kind::Root, "main", None))
}
