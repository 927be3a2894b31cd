//! The environment variables that users set.

use crate::warn::warn;
use pollcatch_analysis::text::printable;
use std::ffi::OsString;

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
