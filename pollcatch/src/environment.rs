//! The environment variables that users set.

use crate::warn::warn;
use crate::{Catcher, CatcherBuilder};
use pollcatch_report::text::{DEFAULT_THRESHOLD, check_threshold, parse_duration, printable};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// An empty variable counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty())
}

/// A variable that is `on` or `off`.
pub(crate) fn switch(name: &str, default: bool) -> bool {
    let Some(value) = variable(name) else { return default };
    match value.to_string_lossy().trim().to_lowercase().as_str() {
        "off" | "0" | "false" | "no" => false,
        "on" | "1" | "true" | "yes" => true,
        other => {
            let stays = if default { "on" } else { "off" };
            warn(format_args!("{name}={} is neither `on` nor `off`, so it stays {stays}", printable(other)));
            default
        }
    }
}

/// Reads a threshold as users type it.
#[cfg_attr(not(any(feature = "tokio", has_tables)), allow(dead_code))]
pub(crate) fn parse_threshold(text: &str) -> Result<Duration, String> {
    check_threshold(parse_duration(text)?)
}

/// The settings that the environment gives, or else these, and the file that they name.
#[cfg_attr(not(any(feature = "tokio", has_tables)), allow(dead_code))]
pub(crate) fn builder(threshold: Option<&str>, file: Option<&str>) -> (CatcherBuilder, PathBuf) {
    let from_environment = variable("POLLCATCH_THRESHOLD").map(|text| text.to_string_lossy().into_owned());
    let sources = [("POLLCATCH_THRESHOLD", from_environment.as_deref()), ("the `threshold` argument", threshold)];
    let threshold = sources.into_iter().find_map(|(source, text)| {
        parse_threshold(text?).map_err(|error| warn(format_args!("{source} is ignored: {error}"))).ok()
    });
    let file = variable("POLLCATCH_FILE").map_or_else(|| file.unwrap_or("pollcatch.jfr").into(), PathBuf::from);
    (Catcher::builder(&file).threshold(threshold.unwrap_or(DEFAULT_THRESHOLD)), file)
}
