//! The settings of a `Catcher` that the program did not build itself.

use super::builder::CatcherBuilder;
use super::running::Catcher;
use crate::environment::variable;
use crate::warn::warn;
use pollcatch_analysis::text::{DEFAULT_THRESHOLD, check_threshold, parse_duration};
use std::path::PathBuf;
use std::time::Duration;

/// Reads a threshold as users type it.
pub(crate) fn parse_threshold(text: &str) -> Result<Duration, String> {
    check_threshold(parse_duration(text)?)
}

/// The settings that the environment gives, or else these, and the file that they name.
pub(crate) fn builder(threshold: Option<&str>, file: Option<&str>) -> (CatcherBuilder, PathBuf) {
    let from_environment = variable("POLLCATCH_THRESHOLD").map(|text| text.to_string_lossy().into_owned());
    let sources = [("POLLCATCH_THRESHOLD", from_environment.as_deref()), ("the `threshold` argument", threshold)];
    let threshold = sources.into_iter().find_map(|(source, text)| {
        parse_threshold(text?).map_err(|error| warn(format_args!("{source} is ignored: {error}"))).ok()
    });
    let file = variable("POLLCATCH_FILE").map_or_else(|| file.unwrap_or("pollcatch.jfr").into(), PathBuf::from);
    (Catcher::builder(&file).threshold(threshold.unwrap_or(DEFAULT_THRESHOLD)), file)
}
